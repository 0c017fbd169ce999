"""`kf.run_worker`: checks its arguments, and sets up a worker from them."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import keras

from keras_fed.client import preparation
from keras_fed.core.task import Sampler
from keras_fed.data.clients import Clients
from keras_fed.engines.http.worker.audit import AuditLog
from keras_fed.engines.http.worker.connection import Connection
from keras_fed.engines.http.worker.consent import Consent
from keras_fed.engines.http.worker.loop import WorkerLoop
from keras_fed.engines.http.worker.mapped_weights import MappedWeights
from keras_fed.engines.http.worker.state_store import ClientStateStore
from keras_fed.engines.http.worker.task_handler import TaskHandler
from keras_fed.errors import ArgumentError, ArgumentTypeError
from keras_fed.plumbing import checks

Path = str | os.PathLike[str]


def run_worker(
    url: str,
    model: keras.Model | Callable[[], keras.Model],
    data: Any,
    *,
    token: str,
    validation_data: Any = None,
    min_examples: int | None = None,
    min_count: int = 10,
    accept: Callable[[dict[str, Any]], bool] | None = None,
    update_transforms: Sequence[Any] = (),
    require_secure: bool | int = False,
    audit: Path | None = None,
    final_weights: bool = True,
    sampler: Sampler | None = None,
    seed: int | None = None,
    custom_objects: Mapping[str, Any] | None = None,
    directory: Path | None = None,
    cafile: Path | None = None,
    insecure: bool = False,
    patience: float = 3600,
    verbose: int | str = "auto",
) -> keras.Model | None:
    """Runs one real client: does the tasks of a `kf.engines.TaskStore` until that closes, and returns the final model.

    It needs the extra `deploy`, and accepts no connection.

    Args:
        url: The store's URL.
        model: Made and compiled like the server's. Its weights and client optimizer come from the server, but a task
            that would loosen its clipping or freezing is declined. If this is a function that returns such a model,
            its large embedding tables take no memory.
        data: One client's data, as for `fit`, or a `kf.Clients` of one client. It never leaves this process.
        token: What `keras-fed token` printed. It says which client this is.
        validation_data: The data that the server's `store.clients(validation=True)` stands for.
        min_examples: Decline any task that would use fewer distinct examples. By default that is 20, or all of them if
            there are fewer.
        min_count: In `kf.describe`, withhold whatever rests on fewer examples, even if the server asks for less.
        accept: Gets a dict that describes each task, and returns whether to take it.
        update_transforms: Applied to each update after those that the server asks for.
        require_secure: Decline any task without secure aggregation. A number also declines one whose sum could be
            over fewer clients than that.
        audit: A file to which a line of JSON is appended for each request, before it is sent.
        final_weights: Whether to fetch the final weights when the store closes.
        sampler: The site's own sampler. It declines to train without it, so give the server's `fit` the same.
        seed: Shuffling, dropout and noise derive from it, as from that of `from_keras` in a simulation. By default
            they are this worker's secret.
        custom_objects: Your own algorithm and update transforms by name, since code is never sent.
        directory: Where to keep local weights and other state, for each run, so that they outlast this process.
        cafile: Certificates to trust, in place of the public authorities.
        insecure: Allow plain HTTP beyond loopback.
        patience: Seconds for which the store may be out of reach before this raises.
        verbose: 0 for silence. Otherwise it prints a line per task.

    Returns:
        The model, with the final global weights and this client's local ones. None if it did not get them, and then, as
        after an error, the model that was passed in is as it was.
    """

    def say(text: str) -> None:
        if verbose:
            print(text, flush=True)

    consent, custom_objects = (
        Consent.of(min_examples, accept, update_transforms, require_secure, sampler, min_count),
        checks.custom_objects(custom_objects),
    )
    seed = None if seed is None else checks.whole_number("seed", seed, 0)
    if not isinstance(final_weights, bool):
        raise ArgumentTypeError(f"`final_weights` must be True or False. Received: {final_weights!r}.")
    folder = None if directory is None else checks.path("directory", directory)
    log = None if audit is None else AuditLog(checks.path("audit", audit))
    both = {
        "data": _one("data", data),
        "validation_data": None if validation_data is None else _one("validation_data", validation_data),
    }
    patience = checks.number("patience", patience, 0, ends="[]")
    large = MappedWeights(folder) if callable(model) and not hasattr(model, "weights") else None
    with contextlib.closing(Connection(url, token, cafile, insecure, patience, say, log)) as connection:
        built = prepared(model, large)
        handler = TaskHandler(built, both, custom_objects, ClientStateStore(folder), consent, large, seed)
        return built if WorkerLoop(connection, handler, final_weights, say).run() else None


def prepared(model: Any, large: MappedWeights | None) -> keras.Model:
    """Returns a worker's model, checked and compiled. With `large`, `model` is the function that builds it."""
    built = model if large is None else _made_by(model, large)
    preparation.check(built)
    preparation.prepare(built, None, None, None)
    return built


def _made_by(function: Callable[[], Any], large: MappedWeights) -> keras.Model:
    """Calls the function that builds a site's model, without allocating its large weights."""
    checks.function("model", function, "without arguments that returns the model, or the keras.Model itself", 0)
    with large.building():
        model = function()
    if not isinstance(model, keras.Model):
        raise ArgumentTypeError(f"The function given as `model` must return a keras.Model. It returned {model!r}.")
    large.settle(model)
    return model


def _one(name: str, data: Any) -> Clients:
    """Returns an argument's data as a `Clients` of one client."""
    if isinstance(data, Clients) and len(data) != 1:
        raise ArgumentError(f"A worker is one client, but `{name}` holds {len(data)}. Pass one's data, as clients[id].")
    return data if isinstance(data, Clients) else Clients({0: data})
