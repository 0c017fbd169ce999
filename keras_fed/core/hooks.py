"""Finds a misspelt hook in a user's subclass of one of the public base classes, or of Keras's callbacks."""

import difflib
import inspect
import types
from collections.abc import Iterator
from typing import Any

from keras_fed.errors import ArgumentTypeError


def check_spelling(item: Any) -> None:
    """Raises if the item's class has what looks like a hook or a flag of its base class, but nothing would use it.

    A helper is no such thing: it is private, or the class's own code names it, or it is not made like the hook.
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
    """Returns the attributes and the text that the item's methods, and functions that it holds, mention."""
    members = (member for holder in (item, *type(item).__mro__) for member in vars(holder).values())
    return {name for member in members for name in _names_in(member)}


def _meant(name: str, value: Any, hooks: dict[str, Any], writes_hooks: bool) -> list[str]:
    """Those of the hooks and flags that this attribute looks like, the likeliest first."""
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
    """The function behind a method, a property or a decorator."""
    inner: Any = value.fget if isinstance(value, property) else getattr(value, "func", value)
    inner = inspect.unwrap(inner)
    return inner if inspect.isfunction(inner) else None


def _names_in(value: Any) -> Iterator[str]:
    """The attributes and the text that a method's code mentions."""
    function = _function(value)
    waiting: list[Any] = [function.__code__] if function else []
    while waiting:
        if isinstance(found := waiting.pop(), types.CodeType):
            waiting += [*found.co_names, *found.co_consts]
        elif isinstance(found, str):
            yield found
