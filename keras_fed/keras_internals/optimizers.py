"""The state and settings of Keras optimizers."""

import contextlib
import contextvars
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from keras_fed.keras_internals.variables import attributes, distinct, is_variable, resizable, stand_in, tf_variable
from keras_fed.keras_internals.version import KERAS3

APPLY = "apply" if KERAS3 else "apply_gradients"  # the method that every way to take a step ends in
_RESIZABLE = contextvars.ContextVar[Collection[int]]("weights with resizable moments", default=())


def is_optimizer(value: Any) -> bool:
    return isinstance(value, keras.optimizers.Optimizer) or is_loss_scaled(value)


def get_optimizer(identifier: Any) -> Any:
    return keras.optimizers.get(identifier, **({} if KERAS3 else {"use_legacy_optimizer": False}))


def is_loss_scaled(optimizer: Any) -> bool:
    return isinstance(optimizer, keras.mixed_precision.LossScaleOptimizer)


def loss_scale_variable(optimizer: Any) -> tf.Variable | None:
    """What holds the present scale of a built `LossScaleOptimizer`, unless that is fixed."""
    if not is_loss_scaled(optimizer):
        return None
    held = (
        getattr(optimizer, "dynamic_scale", None)
        if KERAS3
        else getattr(optimizer._loss_scale, "current_loss_scale", None)
    )
    return None if held is None else tf_variable(held)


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
    for held in optimizer, getattr(optimizer, "inner_optimizer", None):
        if isinstance(getattr(held, "_u_product_counter", None), int):
            counter = tf.Variable(1, False, dtype=tf.int64)
            vars(held).update(_u_product_count=counter, _u_product_counter=_Counter(counter))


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


def plain_attributes(optimizer: Any) -> dict[str, Any]:
    """The numbers, flags and text among an optimizer's attributes, less Keras's own bookkeeping."""
    return {
        name: value
        for name, value in vars(optimizer).items()
        if isinstance(value, bool | int | float | str | None | np.number)
        and name.lstrip("_") not in ("built", "name")
        and not name.startswith(("_self_", "_lock"))
    }


def config_without_rate(optimizer: Any) -> dict[str, Any]:
    """The optimizer's config with a placeholder for its rate, since a schedule of the user's may have no config."""
    with attributes(optimizer, _learning_rate=0.01):
        config = optimizer.get_config()
    return {**config, **({"learning_rate": 0.01} if "learning_rate" in config else {})}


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


def carry_over(old: Any, new: Any) -> None:
    """Copies the state that both have. `new` was built for the weights of `old` and perhaps some more, so each of
    its lists of slots starts with those."""
    for name, value in vars(old).items():
        ours = vars(new).get(name)
        pairs = [(value, ours)]
        if isinstance(value, list) and isinstance(ours, list):
            pairs = list(zip(value, ours, strict=False))
        elif isinstance(value, dict) and isinstance(ours, dict):
            pairs = [(held, ours.get(key)) for key, held in value.items()]
        for source, target in () if name in ("_variables", "_trainable_variables", "_learning_rate") else pairs:
            if is_variable(source) and is_variable(target) and source is not target:
                tf_variable(target).assign(tf_variable(source))


def rate_setting(optimizer: Any) -> Any:
    """The learning rate as the user gave it: a variable, a schedule or a function."""
    return optimizer._learning_rate


def called_rate(optimizer: Any) -> float | None:
    """The rate if it comes from a function without arguments, which a trace would call only once."""
    rate = rate_setting(optimizer)
    is_function = callable(rate) and not isinstance(rate, keras.optimizers.schedules.LearningRateSchedule)
    return float(rate()) if is_function else None


def apply_unscaled(optimizer: Any, pairs: list[tuple[Any, Any]], rate: tf.Tensor | None) -> None:
    """A step by gradients that have no loss scale in them, which moves no other variables than those in the pairs."""
    changed: dict[str, Any] = {} if rate is None else {"_learning_rate": lambda: rate}
    if KERAS3:
        changed["loss_scale_factor"] = None
    if KERAS3 and optimizer.use_ema:  # it would average, and overwrite, all that it was built for
        averages = optimizer._model_variables_moving_average
        changed["_model_variables_moving_average"] = [averages[slot_index(optimizer, v)] for _, v in pairs]
        changed["_trainable_variables"] = [variable for _, variable in pairs]
    with attributes(optimizer, **changed):
        optimizer.apply_gradients(pairs)


def rate_of(source: Any, lent_to: Any) -> contextlib.AbstractContextManager[None]:
    """For a while, `lent_to.learning_rate` is that of `source`."""
    return attributes(lent_to, _learning_rate=source._learning_rate)


def count_and_rate(original: Any, copy: Any) -> list[tuple[tf.Variable, tf.Variable]]:
    """The variables in which an optimizer shows its step count and its rate, each with the copy's."""
    rate = vars(original).get("_current_learning_rate", original._learning_rate)  # Keras 2's, for a schedule
    pairs = [(original._iterations, copy._iterations), (rate, copy._learning_rate)]
    return [(tf_variable(held), tf_variable(other)) for held, other in pairs if is_variable(held)]


def slot_index(optimizer: Any, variable: Any) -> int:
    return optimizer._get_variable_index(variable) if KERAS3 else optimizer._index_dict[optimizer._var_key(variable)]


def slots_of(optimizer: Any, variable: Any) -> dict[str, tf.Variable]:
    """What a built optimizer keeps for this variable, by the attribute that lists it."""
    index = slot_index(optimizer, variable)
    return {
        name: tf_variable(held[index])
        for name, held in vars(optimizer).items()
        if isinstance(held, list)
        and name not in ("_variables", "_trainable_variables")
        and not name.startswith("_self_")
        if index < len(held) and is_variable(held[index])
    }


def counters(optimizer: Any) -> dict[str, tf.Variable]:
    """The `scalar_state` without the rates."""
    return {name: tf_variable(held) for name, held in scalar_state(optimizer).items() if "learning_rate" not in name}


def adam_slots(optimizer: Any) -> tuple[list[Any], list[Any], list[Any]]:
    """For each weight of a built Adam: its first moment, its second, and with `amsgrad` the largest second so far."""
    return optimizer._momentums, optimizer._velocities, getattr(optimizer, "_velocity_hats", [])


@contextlib.contextmanager
def resizable_moments(weights: Collection[int]) -> Iterator[None]:
    """In here, `add_slot` starts the moments of the weights with these `id`s with one row, and room to grow."""
    token = _RESIZABLE.set(weights)
    try:
        yield
    finally:
        _RESIZABLE.reset(token)


def add_slot(stock: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """In place of an Adam's `stock` method `add_variable_from_reference`."""
    names = ("reference_variable", "name") if KERAS3 else ("model_variable", "variable_name")
    weight, name = (args[i] if i < len(args) else kwargs.pop(key, None) for i, key in enumerate(names))
    if id(weight) not in _RESIZABLE.get() or name not in ("momentum", "velocity", "velocity_hat", "m", "v", "vhat"):
        return stock(weight, name, *args[2:], **kwargs)
    one_row = stand_in(weight, (1, *weight.shape[1:]))
    with resizable([1]):
        return stock(one_row, name, *args[2:], **kwargs)


def share_rate(source: Any, target: Any) -> None:
    vars(target)["_learning_rate"] = source._learning_rate
    if hasattr(source, "_current_learning_rate"):
        target._current_learning_rate = source._current_learning_rate


def prepare_rate(optimizer: Any) -> None:
    """Keras 2 makes a variable for a schedule that was set later in the next step, where a trace cannot."""
    if not KERAS3:
        optimizer._compute_current_learning_rate()


def fix_rate(optimizer: Any, rate: float) -> None:
    """For a copy of the user's optimizer, whose own schedule no longer counts."""
    if is_variable(setting := rate_setting(optimizer)):
        tf_variable(setting).assign(rate)
    else:
        vars(optimizer)["_learning_rate"] = tf.Variable(rate, False)


def iterations(optimizer: Any) -> tf.Variable:
    """Keras 2's loss scaling has no count of its own."""
    return tf_variable(
        (optimizer.inner_optimizer if is_loss_scaled(optimizer) and not KERAS3 else optimizer)._iterations
    )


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


def moving_average(optimizer: Any, variable: Any) -> tf.Variable | None:
    """Where an optimizer that was built with `use_ema` keeps the average of this variable."""
    return _slot(optimizer, "_model_variables_moving_average", variable)


def start_copies(optimizer: Any, variable: Any) -> None:
    """Sets the slots that begin from the variable: its moving average, the schedule-free iterate, and Ftrl's sum."""
    if isinstance(optimizer, keras.optimizers.Ftrl):
        _center_ftrl(optimizer, variable)
    slots = [moving_average(optimizer, variable)]
    if isinstance(optimizer, getattr(keras.optimizers, "ScheduleFreeAdamW", ())):
        slots.append(_slot(optimizer, "_momentums", variable))
    for slot in slots:
        if slot is not None:
            slot.assign(tf_variable(variable), read_value=False)


def _center_ftrl(optimizer: Any, variable: Any) -> None:
    """Ftrl computes a weight from its slots alone, which Keras starts as if the weight were zero."""
    linear, squares = _slot(optimizer, "_linears", variable), _slot(optimizer, "_accumulators", variable)
    if linear is not None and squares is not None:
        rate = tf.cast(optimizer.learning_rate, linear.dtype)
        pull = tf.math.divide_no_nan(tf.pow(squares, -optimizer.learning_rate_power), rate)
        linear.assign(-pull * tf_variable(variable), read_value=False)


def _slot(optimizer: Any, name: str, variable: Any) -> tf.Variable | None:
    """None if the optimizer has no such slots, or was not built for this variable."""
    slots = getattr(optimizer, name, None)
    if not slots:
        return None
    try:
        return tf_variable(slots[slot_index(optimizer, variable)])
    except KeyError:
        return None


def complete_accumulation(optimizer: Any) -> None:
    """Has `finalize_variable_values` first take a step along the mean of any gradients that are still accumulated."""
    if not (steps := getattr(optimizer, "gradient_accumulation_steps", None)):
        return

    def last_step(waiting: tf.Tensor) -> None:
        totals = list(map(tf_variable, optimizer._accumulated_gradients))
        for total in totals:
            total.assign(total * (steps / tf.cast(waiting, total.dtype)))
        iterations(optimizer).assign_add(steps - 1 - waiting)
        pairs = [(tf.zeros_like(t), v) for t, v in zip(totals, optimizer._trainable_variables, strict=True)]
        # The class's own method, since an algorithm has seen these gradients already.
        apply_pairs(getattr(type(optimizer), APPLY).__get__(optimizer), [p for p in pairs if not _is_overwritten(p[1])])

    def finalize(variables: Sequence[Any]) -> None:
        if is_built(optimizer):
            waiting = iterations(optimizer) % steps
            tf.cond(waiting > 0, lambda: last_step(waiting), lambda: None)
        type(optimizer).finalize_variable_values(optimizer, variables)

    optimizer.finalize_variable_values = finalize


def _is_overwritten(variable: Any) -> bool:
    """Float8 training passes new values of its scales in place of their gradients."""
    return bool(getattr(variable, "overwrite_with_gradient", False))


def clear_accumulators_by_value(optimizer: Any) -> None:
    """Keras clears accumulated gradients by their declared shape, which a resizable variable does not keep."""
    if getattr(optimizer, "gradient_accumulation_steps", None):

        def clear() -> None:
            for total in map(tf_variable, optimizer._accumulated_gradients):
                total.assign(tf.zeros_like(total))

        optimizer._backend_reset_gradient_accumulators = clear
