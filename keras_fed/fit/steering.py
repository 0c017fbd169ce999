"""Keeps callbacks from steering a private run by metrics that have no noise, which epsilon does not cover."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import keras

from keras_fed import keras_internals
from keras_fed.backends.common import optimizers
from keras_fed.callbacks.callback import MetricsContext
from keras_fed.data import digest
from keras_fed.data.clients import Clients
from keras_fed.errors import ArgumentError
from keras_fed.fit.context_reads import SINGLE_CLIENTS
from keras_fed.inspection import reachable_state
from keras_fed.inspection.trace_key import TraceKey
from keras_fed.server.server import Server

_COVERED = ("epsilon", "clip_norm", "learning_rate", "lr")  # the metrics that are noised, or do not come from data
_LOGGERS = (keras.callbacks.CSVLogger, keras.callbacks.History)


class Steering:
    """Watches the callbacks of one private fit. Each may read the training metrics or change the run, not both.

    A callback that has read them and then makes a change gets an error, and the change is taken back. If it passes what
    it has read to another callback through a Python variable, that one counts as having read it too.

    Args:
        amount: The function that gives clients their `local_epochs` or `local_steps`, if there is one.
    """

    def __init__(
        self, server: Server, callbacks: Sequence[Any], clients: Clients, validation: Clients | None, amount: Any
    ) -> None:
        self._server, self._callbacks, self._amount = server, callbacks, amount
        self._clients, self._validation = clients, validation
        self._overwritten: set[str] = set()  # the covered names under which a transform has put other values
        self._key = TraceKey.of(server.model)
        self._has_read: dict[int, str] = {}  # by `id` of a callback, the first uncovered metric that it has read
        for callback in callbacks:
            stock = keras.callbacks.EarlyStopping | keras.callbacks.ReduceLROnPlateau
            chooses = isinstance(callback, stock) or getattr(callback, "save_best_only", False)
            if chooses and not self._is_covered(name := getattr(callback, "monitor", "epsilon")):
                raise _refusal(callback, f"goes by {name!r}")

    def tell(self, callback: Any, hook: str, *args: Any) -> None:
        """Calls one hook of a callback, and watches what it reads and changes. The last argument is the logs."""
        *first, logs = args
        if type(callback) is keras.callbacks.TerminateOnNaN:  # the loss of a round that sampled nobody is NaN
            logs = {}
        if _only_logs(callback) or _ignores(callback, hook):
            getattr(callback, hook)(*first, logs)
            return
        watched = _WatchedLogs(logs, self._on_read(callback, "val_" * hook.startswith("on_test")))
        with self._watching(callback):
            getattr(callback, hook)(*first, watched)
        logs.clear()
        logs.update(dict.items(watched))

    def transform(self, callback: Any, metrics: dict[str, Any], context: MetricsContext) -> Any:
        """Calls `transform_metrics`. Returns its result, or the metrics if it has changed them in place."""
        on_read = self._on_read(callback, "val_" * (context.phase == "val"))
        watched = _WatchedLogs(metrics, on_read)
        with self._watching(callback):
            result = callback.transform_metrics(watched, context)
            for name in vars(context).keys() & SINGLE_CLIENTS:  # cached there once it has been read
                on_read(f"context.{name}")
        result = dict(dict.items(watched)) if result is None or result is watched else result
        if id(callback) in self._has_read and context.phase == "train" and isinstance(result, Mapping):
            changed = (name for name, value in result.items() if value is not metrics.get(name))
            self._overwritten |= {name for name in changed if name in _COVERED or str(name).startswith("val_")}
        return result

    @functools.cached_property
    def _is_held_out(self) -> bool:
        return self._validation is not None and not _share_data(self._clients, self._validation)

    def _is_covered(self, name: str) -> bool:
        """Returns whether a decision by the metric of this name leaves the privacy guarantee intact."""
        return name not in self._overwritten and (name in _COVERED or (name.startswith("val_") and self._is_held_out))

    def _on_read(self, callback: Any, prefix: str = "") -> Callable[[Any], None]:
        """Returns the function that notes it when this callback reads a metric that epsilon does not cover."""

        def on_read(name: Any) -> None:
            if not self._is_covered(f"{prefix}{name}"):
                self._has_read.setdefault(id(callback), f"{prefix}{name}")

        return on_read

    @contextlib.contextmanager
    def _watching(self, callback: Any) -> Iterator[None]:
        """Wraps one call of a callback. If it has read an uncovered metric, its changes are undone and refused."""
        if not self._key.is_current():
            self._key = TraceKey.of(self._server.model)
        before = _Controls(self._server, self._key)
        others = [each for each in (*self._callbacks, self._amount) if each is not callback and _may_act(each)]
        reached = list(map(reachable_state.snapshot, others))

        def on_evaluation(clients: Clients) -> None:
            if _share_data(self._clients, clients):
                self._on_read(callback)("an evaluation of the training clients")

        with contextlib.ExitStack() as stack:
            stack.callback(setattr, self._server.records, "on_evaluation", None)
            self._server.records.on_evaluation = on_evaluation
            for history in self._callbacks:  # a callback can also read the metrics in `model.history`
                if isinstance(history, keras.callbacks.History) and history is not callback:
                    stack.callback(setattr, history, "history", history.history)
                    history.history = _WatchedLogs(history.history, self._on_read(callback))
            yield
        if (read := self._has_read.get(id(callback))) is None:
            return
        change = before.take_back()
        for other, was in zip(others, reached, strict=True):
            if reachable_state.snapshot(other) != was:
                self._has_read.setdefault(id(other), read)
        if self._amount is not None and id(self._amount) in self._has_read:
            change = change or "changed a variable that the function for `local_epochs` or `local_steps` reads"
        if change:
            raise _refusal(callback, f"has read {read!r} and then {change}")


def _may_act(item: Any) -> bool:
    return item is not None and not _only_logs(item)


def _only_logs(callback: Any) -> bool:
    """Returns whether this is a stock callback that passes the metrics on and changes nothing."""
    ours = type(callback).__module__.startswith("keras_fed.")
    return ours or type(callback) in _LOGGERS


def _ignores(callback: Any, hook: str) -> bool:
    """Returns whether the hook is still Keras's empty one. `on_train_batch_*` calls `on_batch_*`, so both must be."""
    hooks = {hook, hook.replace("train_batch", "batch")}
    base = keras.callbacks.Callback
    return all(getattr(getattr(callback, name), "__func__", None) is getattr(base, name) for name in hooks)


def _refusal(callback: Any, what: str) -> ArgumentError:
    return ArgumentError(
        f"With `privacy`, the callback {type(callback).__name__} {what}. The metrics of the training clients have no "
        "noise, so epsilon does not cover what they decide. Go by a `val_` metric of held-out `validation_data`, by "
        "`epsilon` or by the round, and do any logging in a callback of its own."
    )


def _share_data(clients: Clients, validation: Clients) -> bool:
    """Returns whether a validation client has the very arrays of a training client, or both have equal data."""
    if clients._is_elsewhere:
        return clients[clients._ids[0]].validation == validation[validation._ids[0]].validation
    if clients._is_lazy or validation._is_lazy:
        return clients._data is validation._data

    def identities(population: Clients) -> set[Any]:
        return {tuple(map(id, data[:2])) if isinstance(data, tuple) else id(data) for data in population.values()}

    if not identities(clients).isdisjoint(identities(validation)):
        return True
    ours = digest.of_population(clients) if len(clients) == len(validation) else None
    return ours is not None and ours == digest.of_population(validation)


class _Controls:
    """A record of all that a callback can change of a run, from before its call."""

    def __init__(self, server: Server, key: TraceKey) -> None:
        self._model = model = server.model
        held = model.optimizer, server.optimizer.given, *keras_internals.other_optimizers(model).values()
        rates = [keras_internals.rate_setting(inner) for optimizer in held for inner in optimizers.inside(optimizer)]
        variables = keras_internals.distinct(
            [*keras_internals.weights(model), *keras_internals.held_variables(model), *rates]
        )
        self._store, self._held = server.weights, server.weights.hold(variables)
        self._stops, self._key = model.stop_training, key

    def take_back(self) -> str | None:
        """Restores the variables and `stop_training`, and returns what had been changed in words, or None."""
        changed = self._store.put_back(self._held)
        stops, self._model.stop_training = self._model.stop_training, self._stops
        if changed:
            return f"set {keras_internals.path(changed[0])!r}"
        if stops != self._stops:
            return "set `stop_training`"
        is_as_before = self._key.is_current() or self._key == TraceKey.of(self._model)
        return None if is_as_before else "changed the model's settings"


class _WatchedLogs(dict[str, Any]):
    """A copy of a dict that reports the key of each value that is read."""

    def __init__(self, content: Mapping[str, Any], on_read: Callable[[Any], None]) -> None:
        super().__init__(content)
        self._on_read = on_read

    def __getitem__(self, key: str) -> Any:
        value = super().__getitem__(key)
        self._on_read(key)
        return value

    def __iter__(self) -> Iterator[str]:  # with this, `dict(logs)` and `**logs` go through `__getitem__`
        return super().__iter__()

    def get(self, key: str, default: Any = None) -> Any:
        return self[key] if key in self else default  # noqa: SIM401

    def pop(self, key: str, *default: Any) -> Any:
        self.get(key)
        return super().pop(key, *default)

    def copy(self) -> dict[str, Any]:
        return dict(self)

    def items(self) -> Any:
        return self.copy().items()

    def values(self) -> Any:
        return self.copy().values()

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (self.copy(),)
