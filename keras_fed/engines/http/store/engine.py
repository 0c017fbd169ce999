"""`kf.engines.TaskStore`: the engine for real clients, whose workers connect to it."""

from __future__ import annotations

import math
import os
import re
import socket
import threading
import time
import warnings
from collections.abc import Collection, Sequence
from typing import TYPE_CHECKING, Any

from keras_fed import keras_internals
from keras_fed.client.trainer_cache import TrainerCache
from keras_fed.core.run import Run
from keras_fed.core.store_client import is_loopback
from keras_fed.core.token_file import TokenFile, Unreadable
from keras_fed.data.clients import Clients
from keras_fed.data.examples import Elsewhere
from keras_fed.engines.contract import Engine, Runner
from keras_fed.engines.http.protocol.wire import Limits
from keras_fed.engines.http.store import status
from keras_fed.engines.http.store.runner import StoreRunner
from keras_fed.engines.http.store.secure import StoreTransport
from keras_fed.engines.http.store.study.record import FORMAT, Study
from keras_fed.engines.http.store.task_queue import TaskQueue
from keras_fed.errors import ArgumentError, ArgumentTypeError, ClientWarning, EngineError, gist, require
from keras_fed.plumbing import checks

if TYPE_CHECKING:
    import pandas as pd

Path = str | os.PathLike[str]


class TaskStore(Engine):
    """Serves tasks to the workers that `kf.run_worker` starts. It listens from its creation until it is closed.

    It needs the extra `deploy`. Closing it, or leaving its `with`, gives the workers the final weights and lets them
    return. If an exception ends the `with`, they wait for a store to come back.

    Args:
        tokens: The file that `keras-fed token` writes. Changes to it take effect at once.
        study: A folder for the record of runs and events. With it, operators can watch and stop runs. It needs the
            extra `study`.
        host: The address to listen on. Any but loopback needs `certfile`, or `insecure=True`.
        port: The port to listen on. With 0 the store picks a free one, which `url` shows.
        certfile: A certificate for TLS, in PEM.
        keyfile: Its key, unless that is in `certfile`.
        insecure: Allow plain HTTP beyond loopback, as behind a proxy that does the TLS.
        browser_origins: The origins of the web pages whose workers may join, such as "https://app.example". It
            needs the TensorFlow backend.
        lease: Seconds after which a worker that has not been heard from is left out.
        deadline: Seconds after which a round goes on without the clients that have not finished. It also limits how
            long closing waits for workers to fetch the final weights.
        approval_deadline: Seconds after which a run begins without the standing sites that have yet to approve it.
        max_body_bytes: The size of the largest request.
        max_rows: The most rows of one embedding table in a request or an update.
        max_examples: The most examples that a client may claim.
        max_requests_per_second: The limit for each client.
    """

    def __init__(
        self,
        *,
        tokens: Path,
        study: Path | None = None,
        host: str = "127.0.0.1",
        port: int = 8470,
        certfile: Path | None = None,
        keyfile: Path | None = None,
        insecure: bool = False,
        browser_origins: Sequence[str] = (),
        lease: float = 60,
        deadline: float = 600,
        approval_deadline: float = math.inf,
        max_body_bytes: int = 2**30,
        max_rows: int = 10**7,
        max_examples: int = 10**8,
        max_requests_per_second: float = 1000,
    ) -> None:
        uvicorn, _, _ = (require(name, "deploy", "A TaskStore") for name in ("uvicorn", "starlette", "safetensors"))
        from keras_fed.engines.http.store.app import App

        self._limits = Limits(
            checks.number("deadline", deadline, 0),
            checks.whole_number("max_body_bytes", max_body_bytes),
            checks.whole_number("max_rows", max_rows),
            checks.whole_number("max_examples", max_examples),
            checks.number("max_requests_per_second", max_requests_per_second, 1, ends="[)"),
            checks.number("approval_deadline", approval_deadline, 0, ends="[]"),
        )
        if origins := _origins(browser_origins):
            keras_internals.require_tensorflow_backend(
                "`browser_origins`, for which the store compiles the step for web pages,",
                "Python workers may still run on any backend.",
            )
        lease, self._tokens = checks.number("lease", lease, 0), TokenFile(checks.path("tokens", tokens))
        self._study = Study(None if study is None else checks.path("study", study))
        self._task_queue = TaskQueue(lease, self._limits, self._study, takes_pages=bool(origins))
        if not (is_loopback(host) or certfile or insecure):
            raise ArgumentError(
                f"On {host!r} the store can be reached from other machines, and without TLS its tokens and updates can "
                "be read and changed on the way. Pass `certfile=` and `keyfile=`, or `insecure=True` to go without."
            )
        config = uvicorn.Config(
            App(self._task_queue, self._tokens, self._limits, origins, self._operator_routes()).starlette(),
            ssl_certfile=certfile,
            ssl_keyfile=keyfile,
            log_config=None,
            access_log=False,
            lifespan="off",
            ws="none",
            timeout_keep_alive=75,
            timeout_graceful_shutdown=2,
        )
        try:
            config.load()
        except (OSError, AssertionError) as error:
            raise ArgumentError(
                f"`certfile` and `keyfile` must be a certificate and its key, in PEM ({gist(error)})."
            ) from error
        listener = _listen(host, checks.whole_number("port", port, 0))
        self._url = f"http{'s' * bool(certfile)}://{f'[{host}]' if ':' in host else host}:{listener.getsockname()[1]}"
        self._server = uvicorn.Server(config)
        self._thread = threading.Thread(
            target=self._server.run, args=([listener],), name="keras_fed_store", daemon=True
        )
        self._study.tell("store_opened", f"The store has opened at {self._url}", format=FORMAT)
        self._thread.start()

    def _operator_routes(self) -> list[Any]:
        if self._study.folder is None:
            return []
        for name in "prometheus_client", "plotly":
            require(name, "study", "A TaskStore with `study`")
        from keras_fed.engines.http.store.study import routes, view

        return routes.OperatorRoutes(view.StudyView(self._task_queue, self._with_token), self._tokens).routes()

    @property
    def url(self) -> str:
        return self._url

    def clients(
        self, wait_for: int = 1, *, timeout: float = 600, validation: bool = False, verbose: int | str = "auto"
    ) -> Clients:
        """Returns the clients whose workers have joined, for `fit` and `evaluate`. Later ones take part too.

        Args:
            wait_for: How many must have joined before this returns.
            timeout: Seconds to wait for them.
            validation: Whether the result stands for the workers' `validation_data`, in place of their `data`.
            verbose: 0 for silence. Otherwise a line shows which clients are still missing.
        """
        wait_for, timeout = (
            checks.whole_number("wait_for", wait_for),
            checks.number("timeout", timeout, 0, ends="[)"),
        )
        task_queue, line, end = self._task_queue, status.WaitingLine(), time.monotonic() + timeout
        while len(joined := sorted(task_queue.present().intersection(self._joined()))) < wait_for:
            if time.monotonic() >= end or not task_queue.is_open:
                line.end()
                refused = "".join(f" {c!r} was refused: {why}" for c, why in list(task_queue.refused.items())[:3])
                raise EngineError(
                    f"{len(joined)} of {wait_for} workers joined {self.url} within {timeout:g} s"
                    f"{f': {joined}' * bool(joined):.300}.{refused} Start the others, or raise `timeout`."
                )
            if task_queue.has_untold_refusals():
                line.end()
                task_queue.tell_refusals()
            if verbose:
                line.show(self._waiting_for(joined, wait_for))
            with task_queue.changed:
                task_queue.changed.wait(0.5)
        line.end(f"{len(joined):,} of {wait_for:,} workers have joined")
        return _Joined(self, self._joined(), validation)

    def status(self) -> pd.DataFrame:
        """Returns what each client is doing, by id. It may be called from any thread, and after the store closes.

        The columns are `state` ("connected", "training", "waiting", "declined", "silent", "refused" or "finished"),
        `why` it takes no part, `last_heard`, `rounds_done`, `rounds_failed`, `last_failure` and `has_final_model`. For
        a standing site, `approval` says where it stands on the run that it was `asked_for`.
        """
        return status.frame(self._task_queue.statuses(self._with_token()))

    def publish(self, fed: Run) -> None:
        """Chooses the run whose model the sites get when the store closes. It is needed after several runs."""
        server: Any = getattr(fed, "_server", None)
        if server is None:
            raise ArgumentTypeError(f"`fed` must be a kf.FederatedModel. Received: {fed!r}.")
        if getattr(server.runner, "_task_queue", None) is not self._task_queue:
            raise ArgumentError("`fed` has another engine than this store. Make or load it with `engine=store`.")
        if not self._task_queue.is_open:
            raise EngineError("The store has closed, and its sites are gone. Call `publish` inside its `with`.")
        server.runner.final.states = server.state.clients
        if server.runner.final.offer is None and self._task_queue.has_sites:
            server.runner.final.offer = server.runner.offer()
        self._task_queue.final.published = server.runner.final

    def close(self) -> None:
        """Ends the run. It returns once the workers have fetched the final weights, or after `deadline` seconds."""
        self._stop(finished=True)

    def __enter__(self) -> TaskStore:
        return self

    def __exit__(self, kind: Any, *_: object) -> None:
        self._stop(finished=kind is None)

    def __repr__(self) -> str:
        return f"<TaskStore at {self.url}>"

    def _stop(self, finished: bool) -> None:
        if self._task_queue.is_open:
            self._task_queue.close(finished, min(5, self._task_queue.lease))
            self._server.should_exit = True
            self._thread.join(10)
            self._study.tell("store_closed", "The store has closed" if finished else "The store's script has failed")
            final, workers = self._task_queue.final, [m.introduction for m in self._task_queue.members().values()]
            if finished and final.is_used and not final.chosen and any(w.wants_final and not w.site for w in workers):
                warnings.warn(f"The sites got no model. {final.why_none()}", ClientWarning, stacklevel=3)

    def _joined(self) -> list[str]:
        return sorted(self._task_queue.members().keys() & self._with_token())

    def _with_token(self) -> set[str]:
        """Returns the clients that have a token. While the file cannot be read, all that have joined count."""
        try:
            return self._tokens.clients()
        except Unreadable:
            return set(self._task_queue.members())

    def _waiting_for(self, joined: list[str], wanted: int) -> str:
        refused, wrong = self._task_queue.refused, self._task_queue.wrong_tokens
        missing = [f"{c}{' (refused)' * (c in refused)}" for c in sorted(self._with_token().difference(joined))]
        whom = status.named(missing) if missing else "clients that have no token yet"
        tries = f" - {wrong:,} tried with a wrong token" if wrong else ""
        return f"{len(joined):,} of {wanted:,} workers have joined {self.url} - waiting for {whom}{tries}"

    def _start(self, cache: TrainerCache) -> Runner:
        return StoreRunner(cache, self._task_queue)

    def _transport(self, runner: StoreRunner) -> StoreTransport:
        return StoreTransport(runner, self._task_queue)


class _Joined(Clients):
    """The clients whose workers have joined a store. Their data is elsewhere."""

    def __init__(self, store: TaskStore, ids: list[str], validation: bool) -> None:
        super().__init__(dict.fromkeys(ids, Elsewhere(store._task_queue, validation)))
        self._store, self._validation, self._latest = store, validation, self

    def _current(self) -> Clients:
        """Returns the clients as they are now, with those that have joined or left since."""
        ids = self._store._joined()
        if ids and ids != list(self._latest):
            self._latest = _Joined(self._store, ids, self._validation)
        return self._latest


def _origins(given: Any) -> list[str]:
    """Validates origins, and writes them as browsers do: in lower case, with no final slash or default port."""
    if isinstance(given, str) or not isinstance(given, Collection):
        raise ArgumentTypeError(
            f'`browser_origins` must be a list, such as ["https://app.example"]. Received: {given!r}.'
        )
    origins = []
    for origin in given:
        parts = re.fullmatch(r"(https?)://([a-z0-9._-]+|\[[0-9a-f:]+\])(:\d+)?/?", str(origin).lower())
        if parts is None:
            raise ArgumentError(
                "Each of `browser_origins` must be a scheme and a host, with or without a port, such as "
                f'"https://app.example". It has no path or wildcard, and is in ASCII. Received: {origin!r}.'
            )
        scheme, host, port = parts.groups("")
        origins.append(f"{scheme}://{host}{'' if (scheme, port) in (('http', ':80'), ('https', ':443')) else port}")
    return origins


def _listen(host: str, port: int) -> socket.socket:
    try:
        listener = socket.create_server(
            (host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET, backlog=2048
        )
    except (OSError, OverflowError) as error:
        raise EngineError(
            f"The store cannot listen on {host}:{port} ({gist(error)}). Choose another `port` or `host`."
        ) from error
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # otherwise each small response waits 40 ms
    return listener
