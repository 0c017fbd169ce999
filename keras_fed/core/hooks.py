"""Finds a misspelt hook in a user's subclass of one of the public base classes, or of Keras's callbacks."""

import difflib
import inspect
import types
from typing import Any

from keras_fed.errors import ArgumentTypeError
from keras_fed.plumbing import bytecode


def check_spelling(item: Any) -> None:
    """Raises if the item's class has a member that looks like a hook or flag of its base class, and is never used.

    A helper is accepted if it is private, if the class's own code names it, or if its signature is unlike the hook's.
    """
    classes = type(item).__mro__[:-1]
    stock = [kind for kind in classes if kind.__module__.startswith(("keras_fed.", "keras."))]
    known = {name: value for kind in stock for name, value in vars(kind).items() if not name.startswith("_")}
    own = {name: value for kind in reversed(classes) if kind not in stock for name, value in vars(kind).items()}
    writes_hooks = any(inspect.isfunction(known.get(name)) for name in own)
    for name, value in own.items():
        if name.startswith("_") or name in known:
            continue
        if any(name in _names_in(other) for other in own.values() if other is not value):
            continue
        holder = next(kind for kind in classes if name in vars(kind))
        written = {each for kind in classes[: classes.index(holder) + 1] for each in vars(kind)}
        left = {hook: original for hook, original in known.items() if hook not in written}
        for meant in _meant(name, value, left, writes_hooks):
            raise ArgumentTypeError(
                f"keras_fed never uses {holder.__name__}.{name}. Did you mean {meant!r}? If it is a helper, begin its "
                "name with an underscore."
            )


def mentioned_by(item: Any) -> set[str]:
    """Returns the names and strings in the code of the item's methods, and of functions that it holds."""
    members = (member for holder in (item, *type(item).__mro__) for member in vars(holder).values())
    return {name for member in members for name in _names_in(member)}


def _meant(name: str, value: Any, hooks: dict[str, Any], writes_hooks: bool) -> list[str]:
    """Returns the hooks and flags that this attribute looks like, the likeliest first."""
    if isinstance(value, bool):
        return difflib.get_close_matches(name, [flag for flag in hooks if isinstance(hooks[flag], bool)], cutoff=0.85)
    if (function := _function(value)) is None or isinstance(value, property):
        return []
    signature = inspect.signature(function)
    methods = {hook: list(inspect.signature(f).parameters) for hook, f in hooks.items() if inspect.isfunction(f)}
    if name.startswith("on_") and any(hook.startswith("on_") for hook in hooks):  # Keras calls a round an epoch
        return difflib.get_close_matches(name.replace("round", "epoch"), methods, cutoff=0.8)
    methods = {hook: parameters for hook, parameters in methods.items() if not hook.startswith(("on_", "set_"))}
    near = difflib.get_close_matches(name, methods, cutoff=0.8)
    alike = [
        hook for hook, parameters in methods.items() if parameters == list(signature.parameters) and parameters[2:]
    ]
    return [hook for hook in near if not writes_hooks or _takes(signature, len(methods[hook]))] + alike


def _takes(signature: inspect.Signature, count: int) -> bool:
    try:
        signature.bind(*range(count))
    except TypeError:
        return False
    return True


def _function(value: Any) -> types.FunctionType | None:
    """Returns the function behind a method, a property or a decorator, or None."""
    inner: Any = value.fget if isinstance(value, property) else getattr(value, "func", value)
    inner = inspect.unwrap(inner)
    return inner if inspect.isfunction(inner) else None


def _names_in(value: Any) -> set[str]:
    """Returns the attributes, global variables and strings in a method's code. Other values have none."""
    function = _function(value)
    return bytecode.names(function.__code__) | bytecode.strings(function.__code__) if function else set()
