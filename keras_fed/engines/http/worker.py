"""`kf.run_worker`: joins a store, and does its tasks until it closes."""

from __future__ import annotations

import contextlib
import os
import threading
import time
import warnings
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import keras

from keras_fed.compiler import preparation
from keras_fed.core import checks
from keras_fed.core.task import Sampler
from keras_fed.data.clients import Clients
from keras_fed.engines.http.connection import Connection, Unreachable
from keras_fed.engines.http.state_store import ClientStateStore
from keras_fed.engines.http.task_handler import TaskHandler
from keras_fed.engines.http.wire import Message, Refusal
from keras_fed.errors import ArgumentError, ClientWarning, EngineError, Error, gist

_PASSING = ("stale", "unknown")  # the round has gone on without this worker, or the store has been started again


def run_worker(
    url: str,
    model: keras.Model,
    data: Any,
    *,
    token: str,
    validation_data: Any = None,
    sampler: Sampler | None = None,
    custom_objects: Mapping[str, Any] | None = None,
    directory: str | os.PathLike[str] | None = None,
    cafile: str | os.PathLike[str] | None = None,
    insecure: bool = False,
    patience: float = 3600,
    verbose: int | str = "auto",
) -> None:
    """Runs one real client: fetches tasks from a `kf.engines.TaskStore`, and returns when that closes.

    It needs the extra `deploy`, and accepts no connection.

    Args:
        url: The store's.
        model: Made and compiled like the server's. Its weights and client optimizer come from the server.
        data: One client's, as for `fit`, or a `kf.Clients` of one client. It never leaves this process.
        token: What `keras-fed token` printed. It says which client this is.
        validation_data: What `store.clients(validation=True)` stands for.
        sampler: If the server's `fit` uses a sampler function of your own, the same function, since code is never sent.
        custom_objects: Likewise your own algorithm and update transforms, by the names of their classes or functions.
        directory: Where to keep local weights and other state, so that they outlast this process.
        cafile: Certificates to trust, in place of the public authorities.
        insecure: Allow plain HTTP beyond loopback.
        patience: Seconds for which the store may be out of reach before this raises.
        verbose: 0 for silence. Otherwise it prints a line per task.
    """

    def say(text: str) -> None:
        if verbose:
            print(text, flush=True)

    preparation.prepare(model, None, None, None)
    if sampler is not None:
        checks.function("sampler", sampler, "(examples, batch_size, rng) -> batches of indices", 3)
    custom_objects = checks.custom_objects(custom_objects)
    states = ClientStateStore(None if directory is None else checks.path("directory", directory))
    both = {
        "data": _one("data", data),
        "validation_data": None if validation_data is None else _one("validation_data", validation_data),
    }
    patience = checks.number("patience", patience, 0, ends="[]")
    with contextlib.closing(Connection(url, token, cafile, insecure, patience, say)) as connection:
        handler = TaskHandler(model, both, sampler, custom_objects, states)
        introduction = handler.introduction()
        try:
            while True:
                _session(connection, introduction, handler, say)
        except Refusal as refusal:
            if refusal.code != "closed":
                raise EngineError(f"The store at {url} refused this worker. {refusal}") from None
    say("The store has closed")


def _one(name: str, data: Any) -> Clients:
    if isinstance(data, Clients) and len(data) != 1:
        raise ArgumentError(f"A worker is one client, but `{name}` holds {len(data)}. Pass one's data, as clients[id].")
    return data if isinstance(data, Clients) else Clients({0: data})


def _session(connection: Connection, introduction: Message, handler: TaskHandler, say: Callable[[str], None]) -> None:
    """Returns when the store no longer knows this worker."""
    joined = connection.call("join", introduction) or Message()
    client, poll = joined.field("client", str), Message({"session": joined.field("session", str)})
    say(f"Joined as {client!r}")
    while True:
        try:
            if (task := connection.call("poll", poll)) is not None:
                began = time.monotonic()
                with _renewing(connection, task.fields["lease"], joined.fields["lease_seconds"] / 4):
                    done = _answer(connection, handler, client, task)
                say(f"Round {task.fields['round']}: {task.fields['kind']} - {done} - {time.monotonic() - began:.2f}s")
        except Refusal as refusal:
            if refusal.code not in _PASSING:
                raise
            if refusal.code == "unknown":
                return
            say("The round has gone on without this worker")


def _answer(connection: Connection, handler: TaskHandler, client: str, message: Message) -> str:
    task = message.fields
    path = f"tasks/{task['lease']}/result"
    try:
        result = handler.perform(client, message, connection)
    except Refusal:
        raise
    except Exception as error:
        # An error's text can quote the data, so the server gets only that of errors which do not.
        told = gist(error) if type(error) in (EngineError, FloatingPointError) else type(error).__name__
        with contextlib.suppress(Refusal, Unreachable):
            connection.once(path, Message({"error": told, "leaving": isinstance(error, Error)}).encode())
        if isinstance(error, Error):
            raise
        warnings.warn(f"Round {task['round']} failed here ({gist(error)}).", ClientWarning, stacklevel=2)
        return "failed"
    try:
        connection.call(path, result)
    except Refusal as refusal:
        if refusal.code != "not_finite":
            raise
        warnings.warn(f"Round {task['round']} left this client out. {refusal}", ClientWarning, stacklevel=2)
        return "failed"
    return f"{result.fields['examples']:,} examples"


@contextlib.contextmanager
def _renewing(connection: Connection, lease: str, interval: float) -> Iterator[None]:
    """Keeps the lease while a task runs. If the store closes meanwhile, that is not missed."""
    done = threading.Event()

    def renew() -> None:
        while not done.wait(min(interval, 2)):
            try:
                connection.once(f"tasks/{lease}/renew")
            except Refusal as refusal:
                if refusal.code == "closed":
                    connection.ended = refusal
                    return
            except (Unreachable, EngineError, RuntimeError):
                continue

    threading.Thread(target=renew, name="keras_fed_lease", daemon=True).start()
    try:
        yield
    finally:
        done.set()
