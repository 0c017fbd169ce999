"""Lets Keras's objects be pickled attribute by attribute, and repairs their copies in another process."""

import collections
import importlib
import threading
from collections.abc import Mapping
from typing import Any

import keras

from keras_fed.keras_internals.optimizers import is_optimizer
from keras_fed.keras_internals.version import KERAS3


def is_graph_part(value: Any) -> bool:
    """Returns whether this is a layer or another Keras object that is copied by its attributes, cycles included."""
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
    """Returns an instance without attributes.

    Keras gives a subclass of `Model` its functional base class only when it is first made with inputs. In a new
    process that has not happened yet, so `functional` asks for it.
    """
    if functional and not is_functional(object.__new__(kind)):
        importlib.import_module(keras.Model.__module__).inject_functional_model_class(kind)
    return object.__new__(kind)


def _named(value: Any) -> str:
    return f"{type(value).__module__}.{type(value).__name__}"


def reduced(value: Any) -> Any:
    """Returns the `__reduce__` value for one of Keras's wrappers that pickle gets wrong, or None for other values."""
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
    """Returns the attributes to copy. Traces, history and locks belong to this process, and are left out."""
    left = ("train_function", "test_function", "predict_function", "train_tf_function", "history")
    state = vars(part) | {name: None for name in left if name in vars(part)}
    if "_self_unconditional_dependency_names" in state:  # TensorFlow's tracking also refers to the traces
        kept = [
            dependency
            for dependency in state["_self_unconditional_checkpoint_dependencies"]
            if dependency.name not in left
        ]
        state["_self_unconditional_checkpoint_dependencies"] = kept
        state["_self_unconditional_dependency_names"] = {dependency.name: dependency.ref for dependency in kept}
    if (counts := state.get("_obj_reference_counts_dict")) is not None:  # and so does Keras 2's
        state["_obj_reference_counts_dict"] = others = type(counts)()
        gone = {id(vars(part).get(name)) for name in left}
        others.update((held, count) for held, count in counts.items() if id(held) not in gone)
    return {name: value for name, value in state.items() if name not in ("_thread_local", "_metrics_lock")}


def settle_copies(parts: Mapping[int, Any]) -> None:
    """Updates the `id`s that Keras has stored inside copied objects, and gives them new locks.

    Args:
        parts: The copies, by the `id`s of their originals.
    """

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
