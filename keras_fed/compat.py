"""All that differs between Keras 2 and Keras 3, and every use of their private attributes. Not public."""

import collections
import contextlib
import functools
import importlib
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import keras
import tensorflow as tf

from keras_fed.errors import ModelError

KERAS3 = int(keras.__version__.split(".")[0]) >= 3
AUTOGRAPH = not KERAS3  # whether `model.fit` converts Python control flow


def require_tensorflow_backend() -> None:
    backend = keras.backend.backend()
    if backend != "tensorflow":
        raise ModelError(
            f"keras_fed needs the TensorFlow backend of Keras, but this process uses {backend!r}. "
            "Set the environment variable KERAS_BACKEND=tensorflow before Keras is imported."
        )


# ---- Variables ---------------------------------------------------------------------------------


def tf_variable(variable: Any) -> tf.Variable:
    """The `tf.Variable` that holds a Keras variable's value, without a cast. Of mirrored ones, the first."""
    held = _held(variable)
    return getattr(held, "_primary", held)


def replicas(variable: Any) -> tuple[tf.Variable, ...]:
    """One per device of the strategy that it was made under."""
    held = _held(variable)
    return held.values if hasattr(held, "_primary") else (held,)


def _held(variable: Any) -> Any:
    return getattr(variable, "_value" if KERAS3 else "_variable", variable)


def is_variable(value: Any) -> bool:
    return isinstance(value, (tf.Variable, keras.Variable) if KERAS3 else tf.Variable)


def path(variable: Any) -> str:
    return getattr(variable, "path", None) or variable.name.removesuffix(":0")


def distinct(variables: Sequence[Any]) -> list[Any]:
    """Each variable once. Keras 2 also lists vocabularies among the weights; those are dropped."""
    first: dict[int, Any] = {}
    for variable in filter(is_variable, variables):
        first.setdefault(id(tf_variable(variable)), variable)
    return list(first.values())


def metrics(model: keras.Model) -> list[Any]:
    """The model's metrics, with those that Keras 3 bundles at `compile` taken out of their bundle."""
    bundle: Any = getattr(model, "_compile_metrics", None)
    return [inner for metric in model.metrics for inner in (metric.metrics if metric is bundle else [metric])]


def state_of(metric: Any) -> list[Any]:
    """Keras 3 does not track the plain `tf.Variable`s of a metric."""
    return distinct([*metric.variables, *vars(metric).values()])


def metric_variables(model: keras.Model) -> list[Any]:
    return distinct([v for metric in metrics(model) for v in state_of(metric)])


def weights(model: keras.Model) -> list[Any]:
    """The model's weights, less what Keras 2 counts among them: metric state, and tf-idf weights of open size."""
    state = {id(v) for v in metric_variables(model)}
    listed = model.weights if KERAS3 or model.built else [v for layer in model.layers for v in layer.weights]
    untracked = [v for v in held_variables(model) if isinstance(v, tf.Variable) and v.trainable] if KERAS3 else []
    sized = (v for v in distinct([*listed, *untracked]) if v.trainable or None not in tuple(v.shape))
    return [v for v in sized if id(v) not in state]


def variables(model: keras.Model) -> list[Any]:
    """In Keras 3 these include the state of seed generators. Keras 2 has none there, and raises if it is unbuilt."""
    return model.variables if KERAS3 else []


def weights_of(layer: Any) -> list[Any]:
    """Those of a layer and of all inside it, which need not be built."""
    names = (
        ("_trainable_variables", "_non_trainable_variables")
        if KERAS3
        else ("_trainable_weights", "_non_trainable_weights")
    )
    return distinct([v for own in layers(layer) for name in names for v in vars(own).get(name, ())])


def stored_weights(model: keras.Model) -> list[Any]:
    """The model's weights, in an order that freezing layers does not change."""
    listed = weights(model)
    known = set(map(id, listed))
    return distinct([*(weight for weight in weights_of(model) if id(weight) in known), *listed])


def set_trainable(weight: Any, trainable: bool) -> None:
    """In Keras 2 only layers can be frozen."""
    if KERAS3 and weight.trainable != trainable:
        weight.trainable = trainable


def held_variables(model: keras.Model) -> list[Any]:
    """Those in its layers' attributes. Some are no weights: an RNN's states, and in Keras 3 any `tf.Variable`."""
    values = [value for layer in layers(model) for value in vars(layer).values()]
    return distinct([item for value in values for item in (value if isinstance(value, list) else [value])])


def baked_in(model: keras.Model) -> list[Any]:
    """What a trace holds by value though the model can replace it: normalization statistics and vocabularies."""
    kinds = (tf.__internal__.EagerTensor, tf.lookup.StaticHashTable)
    return [value for layer in layers(model) for value in vars(layer).values() if isinstance(value, kinds)]


def resources(model: keras.Model) -> list[Any]:
    """What a SavedModel must hold beside variables: hash tables, their files, and SavedModels that layers wrap."""
    held = [item for layer in layers(model) for value in vars(layer).values() for item in _items(value)]
    kinds = (tf.saved_model.experimental.TrackableResource, tf.saved_model.Asset)
    return [item for item in held if isinstance(item, kinds) or hasattr(item, "tensorflow_git_version")]


def _items(value: Any) -> list[Any]:
    if isinstance(value, dict | list | tuple):
        return [item for own in (value.values() if isinstance(value, dict) else value) for item in _items(own)]
    return [value]


def other_optimizers(model: keras.Model) -> dict[str, Any]:
    """Those that a custom step keeps in attributes of its own."""
    return {name: value for name, value in vars(model).items() if is_optimizer(value) and name != "optimizer"}


def is_seed_state(variable: Any) -> bool:
    return tf_variable(variable).name.rsplit("/")[-1].startswith(("seed_generator_state", "StateVar"))


def stand_in(weight: Any, rows: int) -> Any:
    """A variable that an optimizer takes for `weight`, but with another number of rows."""
    shape, dtype = (rows, *weight.shape[1:]), tf_variable(weight).dtype.name
    if not KERAS3:
        return tf.Variable(tf.zeros(shape, dtype), name=path(weight))
    variable = keras.Variable("zeros", shape=shape, dtype=dtype, name=weight.name)
    variable._path = weight.path
    return variable


@contextlib.contextmanager
def resizable(row_counts: Sequence[int]) -> Iterator[dict[int, int]]:
    """Variables made here with one of these row counts can later hold any number of rows.

    Yields a mapping from the `id` of each such `tf.Variable` to the row count that it was made with.
    """
    made: dict[int, int] = {}
    created = []

    def create(next_creator: Callable[..., tf.Variable], **kwargs: Any) -> tf.Variable:
        value = kwargs["initial_value"]
        value = tf.convert_to_tensor(value() if callable(value) else value, kwargs.get("dtype"))
        kwargs["initial_value"] = value
        if not value.shape.rank or value.shape[0] not in row_counts:
            return next_creator(**kwargs)
        variable = next_creator(**{**kwargs, "shape": tf.TensorShape([None, *value.shape[1:]])})
        made[id(variable)] = value.shape[0]
        created.append((variable, variable.shape))
        variable._shape = value.shape  # optimizers size their slots by it
        return variable

    with tf.variable_creator_scope(create):
        yield made
    for variable, shape in created:
        variable._shape = shape


# ---- Models ------------------------------------------------------------------------------------


def use_eager_classes(model: keras.Model) -> None:
    """When TFF makes a layer in a graph, Keras 2 turns its whole class into that of TensorFlow 1, until the next."""
    if not KERAS3:
        for layer in layers(model):
            layer.__new__(type(layer))


def strategy(made: Any) -> Any:
    """The distribution strategy that a model or an optimizer was made under, or None."""
    found = vars(made).get("_distribute_strategy") or vars(made).get("_distribution_strategy")
    return None if type(found).__name__ == "_DefaultDistributionStrategy" else found


def is_compiled(model: keras.Model) -> bool:
    return bool(model.compiled if KERAS3 else model._is_compiled)


def compile_arguments(model: keras.Model) -> dict[str, Any]:
    return dict(model._compile_config.config) if is_compiled(model) else {}


def compile_state(model: keras.Model) -> tuple[Any, ...]:
    """Objects that `compile` replaces."""
    return getattr(model, "optimizer", None), getattr(model, "_compile_config", None)


def overrides(model: keras.Model, method: str) -> bool:
    return getattr(getattr(model, method), "__func__", None) is not getattr(keras.Model, method)


def layers(model: Any) -> list[Any]:
    """The model and every layer in it, at any depth."""
    return list(model._flatten_layers())


def declared_inputs(model: keras.Model) -> Any:
    """The nest of `keras.Input`s that the user gave the model, or None if they gave none."""
    if not KERAS3:
        declared = model._is_graph_network and getattr(model, "_has_explicit_input_shape", True)
        return model._nested_inputs if declared else None
    if not isinstance(model, keras.Sequential):
        return getattr(model, "_inputs_struct", None)
    inputs = getattr(model._functional, "_inputs_struct", None)
    # A Sequential that was built by a call makes up an Input with the shape of that very batch.
    return None if inputs is None or any(i.shape[0] is not None for i in tf.nest.flatten(inputs)) else inputs


def input_kind(tensor: Any) -> str:
    if KERAS3:
        return "sparse" if tensor.sparse else "ragged" if getattr(tensor, "ragged", False) else "dense"
    return {tf.SparseTensorSpec: "sparse", tf.RaggedTensorSpec: "ragged"}.get(type(tensor.type_spec), "dense")


def is_optional(tensor: Any) -> bool:
    return KERAS3 and bool(getattr(tensor._keras_history.operation, "optional", False))


def sharing_objects() -> contextlib.AbstractContextManager[Any]:
    """Makes a layer that nested models share one object again when a config is read."""
    from keras.src.saving.serialization_lib import ObjectSharingScope

    return ObjectSharingScope()


def board_writer(callback: keras.callbacks.TensorBoard, phase: str) -> Any:
    return getattr(callback, f"_{phase}_writer")


def run_step(model: keras.Model, training: bool, batch: Any) -> Any:
    """The model's own step.

    Keras 3 weighs the loss of each of several outputs by the static size of the batch, and where a trace has none it
    counts a short batch like a full one. Here it gets the real size.
    """
    step, losses = model.train_step if training else model.test_step, getattr(model, "_compile_loss", None)
    if losses is None:
        return step(batch)

    def weigh(update: Callable[..., Any], value: Any, sample_weight: Any = None) -> Any:
        first = next(part for part in tf.nest.flatten(batch) if part is not None)
        return update(value, sample_weight=tf.shape(first)[0] if sample_weight is None else sample_weight)

    def build(*args: Any) -> None:
        own_build(*args)
        patch()

    def patch() -> None:
        for tracker in losses.metrics:
            patches.enter_context(attributes(tracker, update_state=functools.partial(weigh, tracker.update_state)))

    own_build = losses.build
    with contextlib.ExitStack() as patches:
        patch()
        patches.enter_context(attributes(losses, build=build))
        return step(batch)


@contextlib.contextmanager
def attributes(holder: Any, **values: Any) -> Iterator[None]:
    """Sets attributes for a while, unseen by Keras's tracking of layers and variables."""
    before = {name: vars(holder)[name] for name in values if name in vars(holder)}
    vars(holder).update(values)
    try:
        yield
    finally:
        for name in values.keys() - before.keys():
            del vars(holder)[name]
        vars(holder).update(before)


# ---- Copies in another process -----------------------------------------------------------------


def is_graph_part(value: Any) -> bool:
    """Whether it is one of Keras's objects that refer to one another, whose whole state is in its attributes."""
    if isinstance(value, type):
        return False
    if KERAS3:
        kinds = keras.Operation, keras.metrics.Metric, keras.losses.Loss, keras.Variable, keras.KerasTensor
        return isinstance(value, kinds) or is_optimizer(value) or _named(value) == "keras.src.ops.node.Node"
    parts = ("keras.src.engine.node.Node", "keras.src.engine.keras_tensor.")
    return isinstance(value, keras.layers.Layer) or is_optimizer(value) or _named(value).startswith(parts)


def is_functional(value: Any) -> bool:
    return any(kind.__name__ == "Functional" for kind in type(value).__mro__)


def blank(kind: type, functional: bool) -> Any:
    """An object without attributes. A subclass of Model turns functional only when it is first given inputs."""
    if functional and not is_functional(object.__new__(kind)):
        importlib.import_module(keras.Model.__module__).inject_functional_model_class(kind)
    return object.__new__(kind)


def _named(value: Any) -> str:
    return f"{type(value).__module__}.{type(value).__name__}"


def reduced(value: Any) -> Any:
    """For pickle, how to make those of Keras's helpers that it gets wrong by itself. None for all else."""
    name = _named(value)
    plain = next((kind for kind in (list, dict, set, tuple) if isinstance(value, kind)), None)
    if plain and name.startswith("keras.src.utils.tracking."):
        return type(value), (plain(value),), vars(value)
    if plain and name.endswith(("data_structures._DictWrapper", "data_structures._TupleWrapper")):
        return type(value), (value.__wrapped__,)
    if name.endswith(".AutoCastVariable"):
        return type(value), (value._variable,)
    return (type(value), ()) if name.endswith(".DynamicBackend") else None


def attributes_of(part: Any) -> dict[str, Any]:
    """Less what belongs to its process."""
    left = ("train_function", "test_function", "predict_function", "train_tf_function", "history")
    state = vars(part) | {name: None for name in left if name in vars(part)}
    if "_self_unconditional_dependency_names" in state:  # where TensorFlow holds the same functions again
        kept = [own for own in state["_self_unconditional_checkpoint_dependencies"] if own.name not in left]
        state["_self_unconditional_checkpoint_dependencies"] = kept
        state["_self_unconditional_dependency_names"] = {own.name: own.ref for own in kept}
    if (counts := state.get("_obj_reference_counts_dict")) is not None:  # and where Keras 2 does
        state["_obj_reference_counts_dict"] = others = type(counts)()
        gone = {id(vars(part).get(name)) for name in left}
        others.update((own, count) for own, count in counts.items() if id(own) not in gone)
    return {name: value for name, value in state.items() if name not in ("_thread_local", "_metrics_lock")}


def settle_copies(parts: Mapping[int, Any]) -> None:
    """`parts` are copies, by the `id`s of their originals, which Keras has noted in several places."""

    def renewed(old: Any) -> Any:
        return str(id(parts[int(old)])) if old is not None and int(old) in parts else old

    for part in parts.values():
        state = vars(part)
        if KERAS3 and (tracker := state.get("_tracker")):
            tracker.stored_ids = {name: set(map(id, store)) for name, (_, store) in tracker.config.items()}
        if not KERAS3 and isinstance(part, keras.layers.Layer):
            state |= {"_thread_local": threading.local(), "_metrics_lock": threading.Lock()}
        if "_tensor_usage_count" in state:
            state["_tensor_usage_count"] = collections.Counter(
                {renewed(k): n for k, n in part._tensor_usage_count.items()}
            )
        if "flat_input_ids" in state:
            state |= {name: list(map(renewed, state[name])) for name in ("flat_input_ids", "flat_output_ids")}
            state["_keras_inputs_ids_and_indices"] = [(renewed(k), i) for k, i in part._keras_inputs_ids_and_indices]


# ---- Optimizers --------------------------------------------------------------------------------

APPLY = "apply" if KERAS3 else "apply_gradients"  # the method that every way to take a step ends in


def is_optimizer(value: Any) -> bool:
    return isinstance(value, keras.optimizers.Optimizer) or is_loss_scaled(value)


def get_optimizer(identifier: Any) -> Any:
    return keras.optimizers.get(identifier, **({} if KERAS3 else {"use_legacy_optimizer": False}))


def is_loss_scaled(optimizer: Any) -> bool:
    return isinstance(optimizer, keras.mixed_precision.LossScaleOptimizer)


def scales_once_built(optimizer: Any) -> bool:
    """Until it is built, Keras 3's loss scaling goes by a constant."""
    return KERAS3 and is_loss_scaled(optimizer)


def optimizer_map(optimizer: Any) -> Callable[[Any], Any] | None:
    """For a `MultiOptimizer`, the function that gives each variable its optimizer."""
    return getattr(optimizer, "_optimizer_map", None)


def wrap_loss_scale(like: Any, inner: Any) -> Any:
    config = {key: value for key, value in like.get_config().items() if key != "inner_optimizer"}
    return keras.mixed_precision.LossScaleOptimizer(inner, **config)


def applied_pairs(*args: Any, **kwargs: Any) -> list[tuple[Any, Any]]:
    """The (gradient, variable) pairs in the arguments of a call of the `APPLY` method."""
    if not KERAS3:
        return list(args[0] if args else kwargs["grads_and_vars"])
    given = dict(zip(("grads", "trainable_variables"), args, strict=False), **kwargs)
    return list(zip(given["grads"], given["trainable_variables"], strict=True))


def apply_pairs(method: Callable[..., Any], pairs: list[tuple[Any, Any]]) -> None:
    """Calls an optimizer's `APPLY` method."""
    method(*(map(list, zip(*pairs, strict=True)) if KERAS3 else [pairs]))


def scaled_like_gradients(optimizer: Any, value: tf.Tensor) -> tf.Tensor:
    """Keras 3 hands an optimizer gradients that still have the loss scale in them."""
    return optimizer.scale_loss(value) if KERAS3 else value


def build_optimizer(optimizer: Any, variables: Sequence[Any]) -> None:
    (optimizer.inner_optimizer if is_loss_scaled(optimizer) and not KERAS3 else optimizer).build(list(variables))
    for own in optimizer, getattr(optimizer, "inner_optimizer", None):
        if isinstance(getattr(own, "_u_product_counter", None), int):
            counter = tf.Variable(1, False, dtype=tf.int64)
            vars(own).update(_u_product_count=counter, _u_product_counter=_Counter(counter))


class _Counter:
    """Keras 2's Nadam counts steps in a Python number, which in a graph counts how often it was traced."""

    def __init__(self, variable: tf.Variable) -> None:
        self._variable = variable

    def __eq__(self, other: Any) -> Any:
        return tf.equal(self._variable, other)

    def __iadd__(self, steps: int) -> "_Counter":
        self._variable.assign_add(steps)
        return self


def is_built(optimizer: Any) -> bool:
    return bool(optimizer.built if KERAS3 else getattr(optimizer, "_built", False))


def scalar_state(optimizer: Any) -> dict[str, Any]:
    """An optimizer's own counters and rates, by attribute, and those of the optimizer that it wraps."""
    holders = {"": optimizer, "scale.": vars(optimizer).get("_loss_scale")}
    found = {
        prefix + name: value
        for prefix, holder in holders.items()
        for name, value in getattr(holder, "__dict__", {}).items()
        if is_variable(value)
    }
    if is_loss_scaled(optimizer):
        found.update({f"inner.{name}": value for name, value in scalar_state(optimizer.inner_optimizer).items()})
    return found


def optimizer_variables(optimizer: Any) -> list[Any]:
    return distinct([*optimizer.variables, *scalar_state(optimizer).values()])


def rate_setting(optimizer: Any) -> Any:
    """The learning rate as the user gave it: a variable, a schedule or a function."""
    return optimizer._learning_rate


def slot_index(optimizer: Any, variable: Any) -> int:
    return optimizer._get_variable_index(variable) if KERAS3 else optimizer._index_dict[optimizer._var_key(variable)]


def share_rate(source: Any, target: Any) -> None:
    vars(target)["_learning_rate"] = source._learning_rate
    if hasattr(source, "_current_learning_rate"):
        target._current_learning_rate = source._current_learning_rate


def fix_rate(optimizer: Any, rate: float) -> None:
    """For a copy of the user's optimizer, whose own schedule no longer counts."""
    if is_variable(setting := rate_setting(optimizer)):
        tf_variable(setting).assign(rate)
    else:
        vars(optimizer)["_learning_rate"] = tf.Variable(rate, False)


def iterations(optimizer: Any) -> tf.Variable:
    return tf_variable(optimizer._iterations)


def decays(optimizer: Any, weight: Any) -> bool:
    """Whether the optimizer's weight decay reaches this weight."""
    if not optimizer.weight_decay:
        return False
    if not KERAS3:
        return bool(optimizer._use_weight_decay(weight))
    pattern = getattr(optimizer, "_exclude_from_weight_decay_pattern", None)
    excluded = optimizer._var_key(weight) in getattr(optimizer, "_exclude_from_weight_decay", ())
    return not excluded and not (pattern and pattern.search(weight.name))


def exempt_from_decay(optimizer: Any, variables: Sequence[Any]) -> None:
    if variables:
        optimizer.exclude_from_weight_decay(var_list=list(variables))


def reset_exemptions(optimizer: Any, variables: Sequence[Any]) -> None:
    """Makes exactly these exempt from decay, even after the optimizer has been built."""
    state = vars(optimizer)
    state["_exclude_from_weight_decay"] = (set if KERAS3 else list)(map(optimizer._var_key, variables))
    state |= {"_exclude_from_weight_decay_pattern": None, "_exclude_from_weight_decay_names": []}
    state["_exclude_from_weight_decay_cache"] = {}


def start_averages(optimizer: Any, variables: Sequence[Any]) -> None:
    """Keras 2 starts the averages of `use_ema` at the weights, where Keras 3 starts them at zero."""
    if not KERAS3 and optimizer.use_ema:
        for average, variable in zip(optimizer._model_variables_moving_average, variables, strict=True):
            average.assign(tf_variable(variable))


def clear_accumulators_by_value(optimizer: Any) -> None:
    """Keras clears accumulated gradients by their declared shape, which a resizable variable does not keep."""
    if getattr(optimizer, "gradient_accumulation_steps", None):

        def clear() -> None:
            for total in map(tf_variable, optimizer._accumulated_gradients):
                total.assign(tf.zeros_like(total))

        optimizer._backend_reset_gradient_accumulators = clear
