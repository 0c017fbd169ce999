"""Lets a model be traced before its layers are adapted, by having them give placeholder results."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import keras

from keras_fed import keras_internals
from keras_fed.keras_internals import ops, preprocessing


class Stop(BaseException):
    """Ends a call that can go no further until a layer is adapted. Keras would rewrite or swallow an `Exception`."""


@dataclasses.dataclass
class RecordedCall:
    """One call of a layer, as it was seen during tracing. It has no output if it failed."""

    layer: Any
    trace: Any  # which tells the calls in a branch, a loop or a nested function from the others
    input: Any
    output: Any = None


class Recording(NamedTuple):
    """The calls of a model's adaptable layers and embeddings.

    Attributes:
        blocking: The unadapted layers that were called, and whose vocabulary decides the shape of later weights.
    """

    calls: list[RecordedCall]
    blocking: list[Any]


@contextlib.contextmanager
def standing_in(
    model: keras.Model,
    outside: Callable[[], Any],
    current_trace: Callable[[], Any],
    whole_step: bool = False,
    also: Sequence[Any] = (),
) -> Iterator[Recording]:
    """Returns a scope in which unadapted layers give placeholder results, and the calls of layers are recorded.

    No weight is built whose shape could depend on a placeholder. A call of the model that reaches such a weight returns
    early, or with `whole_step` raises `Stop`.

    Args:
        outside: Returns a scope that leaves the trace, so that a layer is built with real values.
        current_trace: Returns an object that stands for the innermost trace.
        also: Further layers whose calls are to be recorded.
    """
    recording, building = Recording([], []), list[Any]()

    @contextlib.contextmanager
    def build(layer: Any) -> Iterator[None]:
        if recording.blocking and not isinstance(layer, (*preprocessing.LOOKUPS, keras.layers.Discretization)):
            raise Stop
        building.append(layer)
        try:
            with outside():
                yield
        finally:
            building.pop()

    def record(layer: Any, blocks: bool, call: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        noted = RecordedCall(layer, current_trace(), args[0] if args else kwargs.get("inputs", kwargs.get("sequences")))
        if not building:
            recording.calls.append(noted)
        if blocks:
            recording.blocking.append(layer)
        noted.output = call(*args, **kwargs)
        return noted.output

    def stop_at(space: keras.utils.FeatureSpace, *_: Any) -> None:
        recording.blocking.extend(preprocessing.adaptable(space))
        raise Stop

    def return_early(call: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        recording.blocking.clear()
        try:
            return call(*args, **kwargs)
        except Stop:
            return ops.zeros(())
        except Exception:
            if not recording.blocking:  # otherwise a placeholder's shape may be the cause
                raise
            return ops.zeros(())

    with contextlib.ExitStack() as stack:
        for layer in keras_internals.layers(model):
            if isinstance(layer, keras.utils.FeatureSpace):
                if not preprocessing.is_complete(layer):
                    stack.enter_context(preprocessing.until_encoding(layer, bound(stop_at, layer)))
            elif not layer.built:
                has_layers = len(keras_internals.layers(layer)) > 1 and not isinstance(layer, preprocessing.KINDS)
                stack.enter_context(preprocessing.building_late(layer, has_layers, functools.partial(build, layer)))
            if isinstance(layer, keras.layers.Embedding) or any(layer is other for other in also):
                stack.enter_context(keras_internals.attributes(layer, call=bound(record, layer, False, layer.call)))
        for layer in preprocessing.adaptable(model):
            is_open = not preprocessing.is_adapted(layer)
            if is_open:
                stack.enter_context(_placeholder(layer))
            blocks = is_open and preprocessing.width_is_open(layer)
            stack.enter_context(keras_internals.attributes(layer, call=bound(record, layer, blocks, layer.call)))
        if not whole_step:
            stack.enter_context(
                keras_internals.attributes(model, call=bound(return_early, preprocessing.converted(model.call)))
            )
        yield recording


def _placeholder(layer: Any) -> contextlib.AbstractContextManager[Any]:
    """Returns a scope in which this unadapted layer can be called."""
    if isinstance(layer, keras.layers.Normalization):
        return preprocessing.uncast(layer)
    if isinstance(layer, keras.layers.Discretization):
        return keras_internals.attributes(layer, bin_boundaries=[float(i) for i in range(layer.num_bins - 1)])
    return preprocessing.any_vocabulary(preprocessing.lookup_of(layer))


def bound(function: Callable[..., Any], *first: Any) -> Callable[..., Any]:
    """Returns `functools.partial(function, *first)` as a plain function that AutoGraph leaves alone."""

    def call(*args: Any, **kwargs: Any) -> Any:
        return function(*first, *args, **kwargs)

    return preprocessing.unconverted(call)
