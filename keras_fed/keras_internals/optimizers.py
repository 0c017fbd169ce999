"""Reaches the state and settings of Keras optimizers, most of which are private to Keras.

A *slot* is a variable that an optimizer keeps for one weight, such as its momentum. Functions that return variables
return their `storage`.
"""

import contextlib
import contextvars
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any

import keras
import numpy as np

from keras_fed.keras_internals.operations import ops
from keras_fed.keras_internals.variables import (
    attributes,
    copy_value,
    distinct,
    dtype_of,
    is_variable,
    stand_in,
    storage,
)
from keras_fed.keras_internals.version import KERAS3
from keras_fed.plumbing.frameworks import loaded_tensorflow

APPLY = "apply" if KERAS3 else "apply_gradients"  # the method that every way to take a step ends in
_RESIZABLE = contextvars.ContextVar[tuple[Collection[int], Any]](
    "the arguments of resizable_moments", default=((), None)
)


def is_optimizer(value: Any) -> bool:
    return isinstance(value, keras.optimizers.Optimizer) or is_loss_scaled(value)


def stock_class(optimizer: Any) -> type:
    """Returns an optimizer's class, or the public one if Keras has replaced that by its own subclass for PyTorch."""
    kind = type(optimizer)
    is_replaced = kind.__module__.startswith("keras.src.backend.torch.optimizers.")
    return getattr(keras.optimizers, kind.__name__, kind) if is_replaced else kind


def get_optimizer(identifier: Any) -> Any:
    return keras.optimizers.get(identifier, **({} if KERAS3 else {"use_legacy_optimizer": False}))


def is_loss_scaled(optimizer: Any) -> bool:
    return isinstance(optimizer, keras.mixed_precision.LossScaleOptimizer)


def loss_scale_variable(optimizer: Any) -> Any:
    """Returns the variable with the present scale of a built `LossScaleOptimizer`, or None if the scale is fixed."""
    if not is_loss_scaled(optimizer):
        return None
    held = (
        getattr(optimizer, "dynamic_scale", None)
        if KERAS3
        else getattr(optimizer._loss_scale, "current_loss_scale", None)
    )
    return None if held is None else storage(held)


def scales_once_built(optimizer: Any) -> bool:
    """Returns whether the optimizer scales the loss by a constant until it is built, as Keras 3's does."""
    return KERAS3 and is_loss_scaled(optimizer)


def optimizer_map(optimizer: Any) -> Callable[[Any], Any] | None:
    """Returns the function by which a `MultiOptimizer` gives each variable its optimizer, or None for any other."""
    return getattr(optimizer, "_optimizer_map", None)


def wrap_loss_scale(like: Any, inner: Any) -> Any:
    config = {key: value for key, value in like.get_config().items() if key != "inner_optimizer"}
    return keras.mixed_precision.LossScaleOptimizer(inner, **config)


def applied_pairs(*args: Any, **kwargs: Any) -> list[tuple[Any, Any]]:
    """Returns the (gradient, variable) pairs in the arguments of a call of the `APPLY` method."""
    if not KERAS3:
        return list(args[0] if args else kwargs["grads_and_vars"])
    given = dict(zip(("grads", "trainable_variables"), args, strict=False), **kwargs)
    return list(zip(given["grads"], given["trainable_variables"], strict=True))


def apply_pairs(method: Callable[..., Any], pairs: list[tuple[Any, Any]]) -> None:
    """Calls an optimizer's `APPLY` method."""
    method(*(map(list, zip(*pairs, strict=True)) if KERAS3 else [pairs]))


def scaled_like_gradients(optimizer: Any, value: Any) -> Any:
    """Returns the value at the scale of the gradients that the optimizer gets. Keras 3 leaves the loss scale in."""
    return optimizer.scale_loss(value) if KERAS3 else value


def build_optimizer(optimizer: Any, variables: Sequence[Any]) -> None:
    (optimizer.inner_optimizer if is_loss_scaled(optimizer) and not KERAS3 else optimizer).build(list(variables))
    for held in optimizer, getattr(optimizer, "inner_optimizer", None):
        if isinstance(getattr(held, "_u_product_counter", None), int):
            counter = ops.tf.Variable(1, False, dtype="int64")  # only Keras 2 comes here
            vars(held).update(_u_product_count=counter, _u_product_counter=_Counter(counter))


class _Counter:
    """Replaces the Python number in which Keras 2's Nadam counts its steps. In a graph, that would count traces."""

    def __init__(self, variable: Any) -> None:
        self._variable = variable

    def __eq__(self, other: Any) -> Any:
        return ops.equal(self._variable, other)

    def __iadd__(self, steps: int) -> "_Counter":
        self._variable.assign_add(steps)
        return self


def outside_trace() -> contextlib.AbstractContextManager[Any]:
    """Returns a scope in which slots are set once, at once, although Keras builds the optimizer inside a trace."""
    return loaded_tensorflow().init_scope() if keras.backend.backend() == "tensorflow" else contextlib.nullcontext()


def is_built(optimizer: Any) -> bool:
    return bool(optimizer.built if KERAS3 else getattr(optimizer, "_built", False))


def plain_attributes(optimizer: Any) -> dict[str, Any]:
    """Returns the numbers, flags and text among an optimizer's attributes, without Keras's own bookkeeping."""
    return {
        name: value
        for name, value in vars(optimizer).items()
        if isinstance(value, bool | int | float | str | None | np.number)
        and name.lstrip("_") not in ("built", "name")
        and not name.startswith(("_self_", "_lock"))
    }


def config_without_rate(optimizer: Any) -> dict[str, Any]:
    """Returns the optimizer's config with a placeholder for its rate, since a user's schedule may have no config."""
    with attributes(optimizer, _learning_rate=0.01):
        config = optimizer.get_config()
    return {**config, **({"learning_rate": 0.01} if "learning_rate" in config else {})}


def scalar_state(optimizer: Any) -> dict[str, Any]:
    """Returns an optimizer's counters and rates by attribute, with those of the optimizer that it wraps."""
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
    """Copies the state that two optimizers have in common from `old` to `new`.

    `new` was built for the weights of `old` and perhaps some more, so each of its lists of slots starts with those.
    """
    for name, value in vars(old).items():
        ours = vars(new).get(name)
        pairs = [(value, ours)]
        if isinstance(value, list) and isinstance(ours, list):
            pairs = list(zip(value, ours, strict=False))
        elif isinstance(value, dict) and isinstance(ours, dict):
            pairs = [(held, ours.get(key)) for key, held in value.items()]
        for source, target in () if name in ("_variables", "_trainable_variables", "_learning_rate") else pairs:
            if is_variable(source) and is_variable(target) and source is not target:
                copy_value(source, target)


def rate_setting(optimizer: Any) -> Any:
    """Returns the learning rate as the user gave it: a variable, a schedule or a function."""
    return optimizer._learning_rate


def called_rate(optimizer: Any) -> float | None:
    """Returns the rate if it comes from a function without arguments, which a trace would call only once."""
    rate = rate_setting(optimizer)
    is_function = callable(rate) and not isinstance(rate, keras.optimizers.schedules.LearningRateSchedule)
    return float(rate()) if is_function else None


def apply_unscaled(optimizer: Any, pairs: list[tuple[Any, Any]], rate: Any) -> None:
    """Takes a step by gradients that have no loss scale in them, and moves only the variables in the pairs."""
    changed: dict[str, Any] = {} if rate is None else {"_learning_rate": lambda: rate}
    if KERAS3:
        changed["loss_scale_factor"] = None
    if KERAS3 and optimizer.weight_decay and not any(decays(optimizer, variable) for _, variable in pairs):
        changed["weight_decay"] = None  # on PyTorch, Keras fails if no variable decays
    if KERAS3 and optimizer.use_ema:  # it would average, and overwrite, all that it was built for
        averages = optimizer._model_variables_moving_average
        changed["_model_variables_moving_average"] = [averages[slot_index(optimizer, v)] for _, v in pairs]
        changed["_trainable_variables"] = [variable for _, variable in pairs]
    with attributes(optimizer, **changed):
        optimizer.apply_gradients(pairs)


def rate_of(source: Any, lent_to: Any) -> contextlib.AbstractContextManager[None]:
    """Returns a scope in which `lent_to` has the learning rate of `source`."""
    return attributes(lent_to, _learning_rate=source._learning_rate)


def count_and_rate(original: Any, copy: Any) -> list[tuple[Any, Any]]:
    """Returns the variables with an optimizer's step count and rate, each paired with that of its copy."""
    rate = vars(original).get("_current_learning_rate", original._learning_rate)  # Keras 2's, for a schedule
    pairs = [(original._iterations, copy._iterations), (rate, copy._learning_rate)]
    return [(storage(held), storage(other)) for held, other in pairs if is_variable(held)]


def slot_index(optimizer: Any, variable: Any) -> int:
    return optimizer._get_variable_index(variable) if KERAS3 else optimizer._index_dict[optimizer._var_key(variable)]


def slots_of(optimizer: Any, variable: Any) -> dict[str, Any]:
    """Returns a built optimizer's slots for this variable, by the name of the attribute that lists each."""
    index = slot_index(optimizer, variable)
    return {
        name: storage(held[index])
        for name, held in vars(optimizer).items()
        if isinstance(held, list)
        and name not in ("_variables", "_trainable_variables")
        and not name.startswith("_self_")
        if index < len(held) and is_variable(held[index])
    }


def counters(optimizer: Any) -> dict[str, Any]:
    """Returns the `scalar_state` without the rates."""
    return {name: storage(held) for name, held in scalar_state(optimizer).items() if "learning_rate" not in name}


def adam_slots(optimizer: Any) -> tuple[list[Any], list[Any], list[Any]]:
    """Returns a built Adam's first moments, its second moments, and with `amsgrad` the largest second ones so far."""
    return optimizer._momentums, optimizer._velocities, getattr(optimizer, "_velocity_hats", [])


@contextlib.contextmanager
def resizable_moments(weights: Collection[int], resizable: Callable[[Sequence[int]], Any]) -> Iterator[None]:
    """Has `add_slot` start the moments of the weights with these `id`s with one row, and room to grow.

    Args:
        resizable: The backend's `Steps.resizable`.
    """
    token = _RESIZABLE.set((weights, resizable))
    try:
        yield
    finally:
        _RESIZABLE.reset(token)


def add_slot(stock: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Makes a slot by Adam's `stock` method `add_variable_from_reference`, but as `resizable_moments` asks."""
    names = ("reference_variable", "name") if KERAS3 else ("model_variable", "variable_name")
    weight, name = (args[i] if i < len(args) else kwargs.pop(key, None) for i, key in enumerate(names))
    weights, resizable = _RESIZABLE.get()
    if id(weight) not in weights or name not in ("momentum", "velocity", "velocity_hat", "m", "v", "vhat"):
        return stock(weight, name, *args[2:], **kwargs)
    one_row = stand_in(weight, (1, *weight.shape[1:]))
    with resizable([1]):
        return stock(one_row, name, *args[2:], **kwargs)


def share_rate(source: Any, target: Any) -> None:
    vars(target)["_learning_rate"] = source._learning_rate
    if hasattr(source, "_current_learning_rate"):
        target._current_learning_rate = source._current_learning_rate


def prepare_rate(optimizer: Any) -> None:
    """Makes the variable for a newly set schedule. Keras 2 would do that in the next step, where a trace cannot."""
    if not KERAS3:
        optimizer._compute_current_learning_rate()


def fix_rate(optimizer: Any, rate: float) -> None:
    """Sets a constant rate, in place of any schedule. Only for a copy of the user's optimizer."""
    if is_variable(setting := rate_setting(optimizer)):
        storage(setting).assign(rate)
    else:
        vars(optimizer)["_learning_rate"] = (keras.Variable if KERAS3 else ops.tf.Variable)(
            rate, dtype="float32", trainable=False
        )


def iterations(optimizer: Any) -> Any:
    """Returns the variable that counts steps. For Keras 2's loss scaling, that is the inner optimizer's."""
    return storage((optimizer.inner_optimizer if is_loss_scaled(optimizer) and not KERAS3 else optimizer)._iterations)


def decays(optimizer: Any, weight: Any) -> bool:
    """Returns whether the optimizer's weight decay reaches this weight."""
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


def moving_average(optimizer: Any, variable: Any) -> Any:
    """Returns the slot with this variable's moving average, or None unless the optimizer was built with `use_ema`."""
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
            copy_value(variable, slot)


def _center_ftrl(optimizer: Any, variable: Any) -> None:
    """Makes Ftrl start from the variable. It computes a weight from its slots alone, which Keras starts for zero."""
    linear, squares = _slot(optimizer, "_linears", variable), _slot(optimizer, "_accumulators", variable)
    if linear is not None and squares is not None:
        dtype = dtype_of(linear).name
        rate = ops.cast(optimizer.learning_rate, dtype)
        pull = ops.cast(ops.divide_no_nan(squares**-optimizer.learning_rate_power, rate), dtype)
        linear.assign(-pull * storage(variable))


def _slot(optimizer: Any, name: str, variable: Any) -> Any:
    """Returns the variable's slot in the list with this name, or None if the optimizer has no such slot for it."""
    slots = getattr(optimizer, name, None)
    if not slots:
        return None
    try:
        return storage(slots[slot_index(optimizer, variable)])
    except KeyError:
        return None


def complete_accumulation(optimizer: Any) -> None:
    """Has `finalize_variable_values` first take a step along the mean of any gradients that are still accumulated."""
    if not (steps := getattr(optimizer, "gradient_accumulation_steps", None)):
        return

    def last_step(waiting: Any) -> None:
        totals = list(map(storage, optimizer._accumulated_gradients))
        for total in totals:
            total.assign(total * (steps / ops.cast(waiting, dtype_of(total).name)))
        iterations(optimizer).assign_add(steps - 1 - waiting)
        zeros = (ops.zeros_like(ops.convert_to_tensor(total)) for total in totals)
        pairs = list(zip(zeros, optimizer._trainable_variables, strict=True))
        # The class's own method, since an algorithm has seen these gradients already.
        apply_pairs(getattr(type(optimizer), APPLY).__get__(optimizer), [p for p in pairs if not _is_overwritten(p[1])])

    def finalize(variables: Sequence[Any]) -> None:
        if is_built(optimizer):
            waiting = iterations(optimizer) % steps
            _only_if(waiting > 0, lambda: last_step(waiting), optimizer)
        type(optimizer).finalize_variable_values(optimizer, variables)

    optimizer.finalize_variable_values = finalize


def _only_if(condition: Any, step: Callable[[], None], optimizer: Any) -> None:
    """Takes a step of the optimizer if a tensor is true. A branch in JAX cannot assign, so there it is taken back."""
    if keras.backend.backend() != "jax":
        ops.cond(condition, step, lambda: None)
        return
    before = [(variable, variable.value) for variable in (*optimizer.variables, *optimizer._trainable_variables)]
    step()
    for variable, value in before:
        variable.assign(ops.where(condition, variable.value, value))


def _is_overwritten(variable: Any) -> bool:
    """Returns whether the variable's gradient is its new value, as for the scales of float8 training."""
    return bool(getattr(variable, "overwrite_with_gradient", False))


def clear_accumulators_by_value(optimizer: Any) -> None:
    """Has the optimizer clear accumulated gradients by their present shape, since the declared one may be outdated."""
    if getattr(optimizer, "gradient_accumulation_steps", None):

        def clear() -> None:
            for total in map(storage, optimizer._accumulated_gradients):
                total.assign(ops.zeros_like(total))

        optimizer._backend_reset_gradient_accumulators = clear
