"""Finds out before the first round whether a callback's `transform_metrics` will ask for single clients.

This has to be known ahead, for two reasons. `context.updates` needs a round's updates, which are otherwise summed and
dropped as they arrive. And a run with secure aggregation should be refused before its clients have done any work.
`Callback.needs_updates` can declare it, but that is optional, and a trial call could have side effects. So this module
looks at the names in the callback's code.

A wrong answer never gives a wrong result. `server.reports.Report` raises an error that names the fix when it is asked
for something that it does not have.
"""

import inspect
import types
from typing import Any, NamedTuple

from keras_fed.callbacks.callback import Callback
from keras_fed.plumbing import bytecode

SINGLE_CLIENTS = frozenset({"clients", "updates"})  # the attributes of a context that show single clients


class ContextReads(NamedTuple):
    """Which of `SINGLE_CLIENTS` a callback reads.

    Attributes:
        surely: Those that `transform_metrics` takes directly of its `context`. That is reason enough to refuse a run.
        perhaps: Those that any of its methods names, of whatever object. That is reason enough to keep data.
    """

    surely: frozenset[str]
    perhaps: frozenset[str]


def of(callback: Any) -> ContextReads:
    """Returns what a callback that has a `transform_metrics` reads of its context."""
    classes = [kind for kind in type(callback).__mro__ if kind not in Callback.__mro__]
    members = [member for holder in (callback, *classes) for member in vars(holder).values()]
    functions = [inspect.unwrap(member) for member in members if isinstance(member, types.FunctionType | staticmethod)]
    codes = filter(inspect.iscode, (getattr(function, "__code__", None) for function in functions))
    named = {name for code in codes for name in bytecode.names(code)}

    method, taken = callback.transform_metrics, frozenset[str]()
    if inspect.ismethod(method) and inspect.isfunction(method.__func__):
        for context in list(inspect.signature(method).parameters)[-1:]:
            taken = bytecode.attributes_read(method.__func__.__code__, context)
    return ContextReads(SINGLE_CLIENTS & taken, SINGLE_CLIENTS & named)
