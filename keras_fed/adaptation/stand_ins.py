"""Lets a model be called before its preprocessing layers are adapted, and notes what those layers get."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import keras
import tensorflow as tf

from keras_fed import keras_internals
from keras_fed.adaptation import layers
from keras_fed.keras_internals import preprocessing as backend


class Stop(BaseException):
    """The call can go no further until some layer is adapted. Keras would rewrite or swallow an `Exception`."""


@dataclasses.dataclass
class LayerCall:
    """One call of a layer. It has no output if it failed."""

    layer: Any
    graph: tf.Graph
    input: Any
    output: Any = None


class Recording(NamedTuple):
    """The calls of a model's adaptable layers and embeddings.

    Attributes:
        blocking: The unadapted layers that have been called and whose vocabulary settles the shape of later weights.
    """

    calls: list[LayerCall]
    blocking: list[Any]


@contextlib.contextmanager
def standing_in(model: keras.Model, whole_step: bool = False) -> Iterator[Recording]:
    """Unadapted layers give placeholder results. No weight is built whose shape could depend on those.

    A call of the model that meets this limit returns early, or with `whole_step` raises `Stop`.
    """
    recording, building = Recording([], []), list[Any]()

    @contextlib.contextmanager
    def build(layer: Any) -> Iterator[None]:
        if recording.blocking and not isinstance(layer, (*layers.LOOKUPS, keras.layers.Discretization)):
            raise Stop
        building.append(layer)
        try:
            yield
        finally:
            building.pop()

    def record(layer: Any, blocks: bool, call: Callable[..., Any], inputs: Any, *args: Any, **kwargs: Any) -> Any:
        noted = LayerCall(layer, tf.compat.v1.get_default_graph(), inputs)
        if not building:
            recording.calls.append(noted)
        if blocks:
            recording.blocking.append(layer)
        noted.output = call(inputs, *args, **kwargs)
        return noted.output

    def stop_at(space: keras.utils.FeatureSpace, *_: Any) -> None:
        recording.blocking.extend(layers.adaptable(space))
        raise Stop

    def return_early(call: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        recording.blocking.clear()
        try:
            return call(*args, **kwargs)
        except Stop:
            return tf.zeros(())
        except Exception:
            if not recording.blocking:  # else it may be the placeholder that does not fit
                raise
            return tf.zeros(())

    with contextlib.ExitStack() as stack:
        for layer in keras_internals.layers(model):
            if isinstance(layer, keras.utils.FeatureSpace):
                if not backend.is_complete(layer):
                    stack.enter_context(backend.until_encoding(layer, _plain(stop_at, layer)))
            elif not layer.built:
                has_layers = len(keras_internals.layers(layer)) > 1 and not isinstance(layer, layers.KINDS)
                stack.enter_context(backend.building_late(layer, has_layers, functools.partial(build, layer)))
            if isinstance(layer, keras.layers.Embedding):
                stack.enter_context(keras_internals.attributes(layer, call=_plain(record, layer, False, layer.call)))
        for layer in layers.adaptable(model):
            is_open = not layers.is_adapted(layer)
            if is_open:
                stack.enter_context(_placeholder(layer))
            blocks = is_open and layers.width_is_open(layer)
            stack.enter_context(keras_internals.attributes(layer, call=_plain(record, layer, blocks, layer.call)))
        if not whole_step:
            stack.enter_context(
                keras_internals.attributes(model, call=_plain(return_early, backend.converted(model.call)))
            )
        yield recording


def _placeholder(layer: Any) -> contextlib.AbstractContextManager[Any]:
    if isinstance(layer, keras.layers.Normalization):
        return backend.uncast(layer)
    if isinstance(layer, keras.layers.Discretization):
        return keras_internals.attributes(layer, bin_boundaries=[float(i) for i in range(layer.num_bins - 1)])
    return backend.any_vocabulary(backend.lookup_of(layer))


def _plain(function: Callable[..., Any], *first: Any) -> Callable[..., Any]:
    """`functools.partial`, as a function that AutoGraph leaves alone."""

    def bound(*args: Any, **kwargs: Any) -> Any:
        return function(*first, *args, **kwargs)

    return tf.autograph.experimental.do_not_convert(bound)
