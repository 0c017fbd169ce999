"""Lists what a Keras model holds, tells how it was compiled, and runs its step."""

import contextlib
import functools
import sys
from collections.abc import Callable
from typing import Any

import keras
import numpy as np

from keras_fed.keras_internals.operations import tree
from keras_fed.keras_internals.optimizers import is_optimizer
from keras_fed.keras_internals.variables import PLAIN_VARIABLES, attributes, distinct, is_variable
from keras_fed.keras_internals.version import KERAS3, ON_TENSORFLOW
from keras_fed.plumbing.frameworks import loaded_tensorflow

if not KERAS3:
    from keras_fed.keras_internals import keras2
if not ON_TENSORFLOW:
    from keras.src.backend.common import tensor_attributes

SAVE_COUNTERS = ("_batches_seen_since_last_saving",)  # a ModelCheckpoint counts towards a numeric `save_freq` in it
_SHARED = "_keras_fed_shared"
_TRACES = ("train_function", "test_function", "predict_function", "train_tf_function")
# Attributes that Keras changes by itself, and that have no effect on a traced step.
_BOOKKEEPING = {
    *_TRACES,
    # Set by a call.
    *("built", "_built", "_called", "_losses", "_loss_ids", "_losses_override", "_thread_local", "_build_shapes_dict"),
    *("_build_input_shape", "_saved_model_inputs_spec", "_saved_model_arg_spec", "_parent_path", "_path"),
    # Set by `fit`, `evaluate` and `predict`.
    *("stop_training", "stop_evaluating", "stop_predicting", "_eval_epoch_iterator", "_eval_data_handler"),
    *("_call_result", "_allow_sum_over_batch_size", "_weight_decay_by_var_key", "_jax_state", "_jax_state_synced"),
    # Made from the arguments of `compile` at the first step.
    *("_compile_config", "_compile_loss", "_compile_metrics", "compiled_loss", "compiled_metrics", "_num_labels"),
    # Indexes of what other attributes hold, and the wiring of a functional model, which is fixed.
    *("_tracker", "_obj_reference_counts_dict", "_inbound_nodes", "_outbound_nodes", "_inbound_nodes_value"),
    *("_outbound_nodes_value", "_nodes", "_nodes_by_depth", "_operations_by_depth", "_network_nodes", "_auto_config"),
    *("_call_signature", "_call_spec", "_layer_call_argspecs", "_tensor_usage_count", "_auto_get_config"),
    # An optimizer's indexes, and its rate, which no trace holds by value.
    *("_trainable_variables_indices", "_index_dict", "_exclude_from_weight_decay_cache", "_learning_rate"),
}


def layers(model: Any) -> list[Any]:
    """Returns the model and every layer in it, at any depth."""
    return list(model._flatten_layers())


def metrics(model: keras.Model) -> list[Any]:
    """Returns the model's metrics one by one. Keras 3 lists those given to `compile` as a single bundle."""
    bundle: Any = getattr(model, "_compile_metrics", None)
    return [inner for metric in model.metrics for inner in (metric.metrics if metric is bundle else [metric])]


def state_of(metric: Any) -> list[Any]:
    """Returns a metric's variables, including plain `tf.Variable`s, which Keras 3 does not track."""
    return distinct([*metric.variables, *vars(metric).values()])


def metric_variables(model: keras.Model) -> list[Any]:
    return distinct([v for metric in metrics(model) for v in state_of(metric)])


def weights(model: keras.Model) -> list[Any]:
    """Returns the model's weights, without the metric state and tf-idf weights of open size that Keras 2 lists."""
    state = {id(v) for v in metric_variables(model)}
    listed = model.weights if KERAS3 or model.built else [v for layer in model.layers for v in layer.weights]
    untracked = [v for v in held_variables(model) if isinstance(v, PLAIN_VARIABLES) and v.trainable] if KERAS3 else []
    sized = (v for v in distinct([*listed, *untracked]) if v.trainable or None not in tuple(v.shape))
    return [v for v in sized if id(v) not in state]


def model_variables(model: keras.Model) -> list[Any]:
    """Returns the list in which Keras 3 has the state of seed generators. It is empty for Keras 2, which has none."""
    return model.variables if KERAS3 else []


def weights_of(layer: Any) -> list[Any]:
    """Returns the weights of a layer and of all layers inside it. They need not be built."""
    names = (
        ("_trainable_variables", "_non_trainable_variables")
        if KERAS3
        else ("_trainable_weights", "_non_trainable_weights")
    )
    return distinct([v for inner in layers(layer) for name in names for v in vars(inner).get(name, ())])


def stored_weights(model: keras.Model) -> list[Any]:
    """Returns the model's weights, in an order that freezing layers does not change."""
    listed = weights(model)
    known = set(map(id, listed))
    return distinct([*(weight for weight in weights_of(model) if id(weight) in known), *listed])


def held_variables(model: keras.Model) -> list[Any]:
    """Returns the variables in the layers' attributes. Some, such as an RNN's states, are not among the weights."""
    values = [value for layer in layers(model) for value in vars(layer).values()]
    lists = [value if isinstance(value, list) else [value] for value in values]
    # A list of scalars holds no variables, and may be a long vocabulary.
    return distinct([item for items in lists if items and not np.isscalar(items[0]) for item in items])


def held_by(layer: Any) -> list[Any]:
    """Returns the values in a layer's attributes, with lists, tuples and dicts taken apart."""
    return [item for value in vars(layer).values() for item in _items(value)]


def loss_variables(model: keras.Model) -> list[Any]:
    """Returns the variables in the attributes of the model's losses, such as a factor that a callback anneals."""
    losses = tree.flatten(compile_arguments(model).get("loss"))
    return distinct([value for loss in losses for value in getattr(loss, "__dict__", {}).values()])


def settings_of(holder: Any) -> dict[str, Any]:
    """Returns the attributes of a layer, weight, loss, metric or other object, without Keras's bookkeeping."""
    if is_variable(holder):
        return {name: getattr(holder, name, None) for name in ("trainable", "regularizer", "constraint")}
    return {
        name: value
        for name, value in own_attributes(holder).items()
        if name not in _BOOKKEEPING and not name.startswith("_self_") and not isinstance(value, keras.callbacks.History)
    }


def submodules(holder: Any) -> dict[str, Any] | None:
    """Returns the dict in which a PyTorch module keeps the attributes that are layers, or None for other objects."""
    is_module = isinstance(holder, getattr(sys.modules.get("torch.nn"), "Module", ()))
    return holder._modules if is_module else None


def own_attributes(holder: Any) -> dict[str, Any]:
    """Returns an object's attributes as other backends would list them: with its `submodules`, and without its mode."""
    held = getattr(holder, "__dict__", {})
    if (layers := submodules(holder)) is None:
        return held
    return {name: v for name, v in (held | layers).items() if name not in ("training", "_modules", "_torch_params")}


def is_symbolic(value: Any) -> bool:
    """Returns whether this is a tensor of the functional API, of a trace, or of a graph such as PyTorch's tape."""
    if type(value).__name__.endswith("KerasTensor"):
        return True
    if not ON_TENSORFLOW and keras.ops.is_tensor(value):
        is_tracer = isinstance(value, getattr(sys.modules.get("jax.core"), "Tracer", ()))
        return is_tracer or getattr(value, "is_meta", False) or getattr(value, "grad_fn", None) is not None
    if (tf := loaded_tensorflow()) is None or tf.nest.is_nested(value):
        return False
    return any(map(tf.is_symbolic_tensor, tf.nest.flatten(value, expand_composites=True)))


def forget_traces(model: keras.Model) -> None:
    """Makes the model's own `predict`, `evaluate` and `fit` trace it again."""
    for name in _TRACES:
        if getattr(model, name, None) is not None:
            setattr(model, name, None)


def model_resources(model: keras.Model) -> list[Any]:
    """Returns what a SavedModel must hold besides variables: hash tables, their files, and wrapped SavedModels."""
    tf = loaded_tensorflow()
    held = [item for layer in layers(model) for item in held_by(layer)]
    kinds = (tf.saved_model.experimental.TrackableResource, tf.saved_model.Asset)
    return [item for item in held if isinstance(item, kinds) or hasattr(item, "tensorflow_git_version")]


def _items(value: Any) -> list[Any]:
    if isinstance(value, dict | list | tuple):
        return [item for held in (value.values() if isinstance(value, dict) else value) for item in _items(held)]
    return [value]


def other_optimizers(model: keras.Model) -> dict[str, Any]:
    """Returns, by attribute, the optimizers that a model with its own step holds besides `model.optimizer`."""
    return {name: value for name, value in vars(model).items() if is_optimizer(value) and name != "optimizer"}


def use_eager_classes(model: keras.Model) -> None:
    """Switches the classes of the model's layers back to their behaviour under TensorFlow 2.

    When TFF makes a layer in a graph, Keras 2 gives that layer's whole class the base class for TensorFlow 1. It stays
    until another instance is made.
    """
    if not KERAS3:
        for layer in layers(model):
            layer.__new__(type(layer))


def is_compiled(model: keras.Model) -> bool:
    return bool(model.compiled if KERAS3 else model._is_compiled)


def compile_arguments(model: keras.Model) -> dict[str, Any]:
    return dict(model._compile_config.config) if is_compiled(model) else {}


def compile_state(model: keras.Model) -> tuple[Any, ...]:
    """Returns objects that every `compile` replaces, so that their identity shows a new one."""
    return getattr(model, "optimizer", None), getattr(model, "_compile_config", None)


def overrides(model: keras.Model, method: str) -> bool:
    """Returns whether the model has its own version of this method of `keras.Model`."""
    return getattr(getattr(model, method), "__func__", None) is not getattr(keras.Model, method)


def declared_inputs(model: keras.Model) -> Any:
    """Returns the nest of `keras.Input`s that the user gave the model, or None if they gave none."""
    if not KERAS3:
        declared = model._is_graph_network and getattr(model, "_has_explicit_input_shape", True)
        return model.input if declared else None
    if not isinstance(model, keras.Sequential):
        return model.input if isinstance(model, keras.Function) else None
    inputs = None if model._functional is None else model._functional.input
    # A Sequential that was built by a call makes up an Input with the shape of that very batch.
    return None if inputs is None or any(i.shape[0] is not None for i in tree.flatten(inputs)) else inputs


def outputs(model: keras.Model) -> Any:
    """Returns the nest of symbolic outputs of a functional or built Sequential model."""
    return getattr(model, "_functional", model).output


def input_kind(tensor: Any) -> str:
    """Returns whether a `keras.Input` is "dense", "sparse" or "ragged"."""
    if KERAS3:
        return "sparse" if tensor.sparse else "ragged" if getattr(tensor, "ragged", False) else "dense"
    return keras2.input_kind(tensor)


def is_optional(tensor: Any) -> bool:
    """Returns whether a `keras.Input` was made with `optional=True`."""
    return KERAS3 and bool(getattr(tensor._keras_history.operation, "optional", False))


def sharing_objects() -> contextlib.AbstractContextManager[Any]:
    """Returns a scope for writing or reading a config, in which a layer that nested models share stays one object."""
    from keras.src.saving.serialization_lib import ObjectSharingScope

    return ObjectSharingScope()


def batch_counters(model: keras.Model) -> list[Any]:
    """Returns the variables in which Keras 2's TensorBoard callback looks up the step of a batch's metrics."""
    return [] if KERAS3 else [model._train_counter]


def tensorboard_writer(callback: keras.callbacks.TensorBoard, phase: str) -> Any:
    """Returns the callback's summary writer for the phase "train" or "val"."""
    return callback._train_writer if phase == "train" else callback._val_writer


def mark_shared(tensor: Any) -> None:
    """Marks an input whose length is not the size of the batch, for `run_step`. Keras attaches masks in this way."""
    if ON_TENSORFLOW:
        setattr(tensor, _SHARED, True)
    else:
        tensor_attributes.set_tensor_attr(tensor, _SHARED, True)  # a tracer of JAX takes no attributes


def _is_shared(tensor: Any) -> bool:
    return hasattr(tensor, _SHARED) if ON_TENSORFLOW else bool(tensor_attributes.get_tensor_attr(tensor, _SHARED))


def run_step(model: keras.Model, training: bool, batch: Any, state: Any = None) -> Any:
    """Runs the model's own `train_step` or `test_step`, with each reported loss weighted by the true batch size.

    Keras 3 gets that weight wrong in two cases. For the loss of each of several outputs it takes the static size, so
    that in a trace without one a short batch counts like a full one. For the total loss it takes the length of the
    first input, which may be one that all examples share.

    Args:
        state: What the step takes before the batch on JAX.
    """
    step = model.train_step if training else model.test_step
    step = step if state is None else functools.partial(step, state)
    losses: Any = getattr(model, "_compile_loss", None)
    parts = [part for part in _flatten(batch) if part is not None]
    first = next(part for part in parts if not _is_shared(part))

    def weigh(update: Callable[..., Any], value: Any, sample_weight: Any = None) -> Any:
        return update(value, sample_weight=_length(first) if sample_weight is None else sample_weight)

    def reweigh(update: Callable[..., Any], value: Any, sample_weight: Any = None) -> Any:
        return update(value, sample_weight=None if sample_weight is None else _length(first))

    def build(*args: Any) -> None:
        keras_build(*args)
        patch()

    def patch() -> None:
        for tracker in losses.metrics:
            patches.enter_context(attributes(tracker, update_state=functools.partial(weigh, tracker.update_state)))

    with contextlib.ExitStack() as patches:
        if _is_shared(parts[0]) and (total := getattr(model, "_loss_tracker", None)) is not None:
            patches.enter_context(attributes(total, update_state=functools.partial(reweigh, total.update_state)))
        if losses is not None and ON_TENSORFLOW:
            keras_build = losses.build
            patch()
            patches.enter_context(attributes(losses, build=build))
        return step(batch)


def map_batch(function: Callable[[Any], Any], batch: Any) -> Any:
    return (loaded_tensorflow().nest if ON_TENSORFLOW else tree).map_structure(function, batch)


def _flatten(batch: Any) -> list[Any]:
    return (loaded_tensorflow().nest if ON_TENSORFLOW else tree).flatten(batch)


def _length(tensor: Any) -> Any:
    """Returns the size of the first axis. On TensorFlow it is a tensor, since a trace may serve any size."""
    return loaded_tensorflow().shape(tensor)[0] if ON_TENSORFLOW else tensor.shape[0]
