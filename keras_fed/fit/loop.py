"""The loops of `fit` and `evaluate`, which call the server and the callbacks' hooks in Keras's order."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import keras

from keras_fed.callbacks.federation import Federation
from keras_fed.core.task import Batching, Sampling
from keras_fed.data.clients import Clients
from keras_fed.data.lazy import Lazy, ReadAhead
from keras_fed.engines.http.store.runner import StoreRunner
from keras_fed.engines.http.store.study.record import StopRequested
from keras_fed.engines.local import WINDOW
from keras_fed.fit import best_local_weights, preconditions
from keras_fed.fit.history import History
from keras_fed.fit.listeners import Listeners
from keras_fed.fit.progress import Progress
from keras_fed.fit.study_log import StudyLog
from keras_fed.fit.validation import Validation
from keras_fed.plumbing import interrupts
from keras_fed.saving.checkpoint import attributes, csv_log, run_description
from keras_fed.server import evaluation, ownership
from keras_fed.server.round import RoundSettings
from keras_fed.server.sampling import Cohorts
from keras_fed.server.server import Server
from keras_fed.server.setup.local_work import LocalWork
from keras_fed.server.transaction import Transaction


@dataclasses.dataclass(frozen=True)
class Fit:
    """One call of `fit`, with its checked arguments."""

    server: Server
    listeners: Listeners
    clients: Clients
    cohorts: Cohorts
    work: LocalWork
    validation: Validation
    sampling: Sampling

    @property
    def batching(self) -> Batching:
        return self.work.batching

    def run(self, fed: Federation, rounds: int, verbose: int) -> keras.callbacks.History:
        """Runs the rounds and returns their history. With a `Checkpoint`, it resumes first and runs what is left."""
        csv_log.check(self.listeners.all)
        checkpoint, server = self.listeners.checkpoint, self.server
        if checkpoint is None:
            return self._logged(fed, rounds, verbose)
        if ownership.keeps_state(server.config, training=True) or server.groups is not None:
            attributes.check_ids(self.clients._ids)
        population = run_description.of_population(self.clients, server.config.privacy is not None)

        def described() -> run_description.Description:
            return run_description.of_fit(self.sampling, self.work, self.listeners.all) | population

        with checkpoint._resuming(server, rounds, described, self.listeners.all, verbose) as left:
            self.server.records.keep_with(checkpoint.directory)
            return self._logged(fed, left, verbose)

    def _logged(self, fed: Federation, rounds: int, verbose: int) -> keras.callbacks.History:
        with (log := StudyLog(self.server)).fitting(rounds, verbose):
            return self._run(fed, rounds, verbose, log)

    def _run(self, fed: Federation, rounds: int, verbose: int, log: StudyLog) -> keras.callbacks.History:
        server, listeners = self.server, self.listeners
        preconditions.check_fit(server, self.clients, self.work, rounds)
        best_local_weights.add(server, listeners.all)
        server.start_fit(self.clients, self.work, self.cohorts.min_clients)
        server.weights.begin_fit()
        history = next((c for c in listeners.all if isinstance(c, keras.callbacks.History)), None)
        if history is None:
            history = History()
            listeners.all.append(history)
        progress = Progress() if verbose else None
        if progress is not None:
            listeners.all.append(progress)
        if rounds and not server.model.built and self.cohorts.known_ahead:  # callbacks may look at the weights at once
            server.build(self.clients, self.batching, self.cohorts(server.round))
        listeners.attach(fed, verbose=verbose, epochs=server.round + rounds, steps=1, rounds=rounds)
        server.model.stop_training = False
        listeners.guard(server, self.clients, self.validation.clients, self.work.function)
        logs: dict[str, Any] = {}
        listeners.tell("on_train_begin", {})
        with self._following_workers(progress), self._sampler(server.round, server.round + rounds) as sample:
            settings = RoundSettings(
                sample, self.work, self.cohorts.min_clients, listeners.details, self.cohorts.repeats
            )
            scheduler = preconditions.SchedulerWatch(server, listeners.all)
            with contextlib.suppress(StopRequested):  # while a round waited for its sites
                for _ in range(rounds):
                    log.begin_round()
                    logs = self._round(server.round, settings, scheduler)
                    log.end_round(logs)
                    if server.model.stop_training or log.is_stopped:
                        break
        server.weights.end_fit()
        server.records.end_fit()
        listeners.tell("on_train_end", logs)
        return history

    def _following_workers(self, progress: Progress | None) -> contextlib.AbstractContextManager[None]:
        """Returns a context in which a task store tells the progress bar for whom it waits."""
        server = self.server
        if not isinstance(server.runner, StoreRunner):
            return contextlib.nullcontext()
        return server.runner.fitting(
            self.clients, progress.waiting if progress else None, lambda: (server.round, server.state.clients)
        )

    @contextlib.contextmanager
    def _sampler(self, first: int, end: int) -> Iterator[Callable[[int], tuple[Clients, Sequence[Any]]]]:
        """Yields the function for `RoundSettings.sample`. If it can, that loads the next cohort while one trains."""
        if not (self.clients._prefetches and self.server.runner.loads_here and self.cohorts.known_ahead):
            yield self._sample_now
            return
        with contextlib.closing(ReadAhead(self.clients)) as loader:
            loaded = self.clients._like(Lazy(self.clients._ids, loader.load))

            def sample(index: int) -> tuple[Clients, Sequence[Any]]:
                self.server.count_heat(self.clients, self.batching)
                cohort = self.cohorts(index)
                if len(cohort) <= WINDOW:  # a larger one is loaded in parts, to keep memory flat
                    for coming in range(index if index == first else index + 1, min(index + 2, end)):
                        loader.expect(ahead if len(ahead := self.cohorts(coming)) <= WINDOW else [])
                return loaded, cohort

            yield sample

    def _sample_now(self, index: int) -> tuple[Clients, Sequence[Any]]:
        clients, cohort = self.cohorts.sample(index)
        self.server.count_heat(clients, self.batching)
        return clients, cohort

    def _round(self, index: int, settings: RoundSettings, scheduler: preconditions.SchedulerWatch) -> dict[str, Any]:
        """Runs one round with its hooks and its validation, and returns the logs. An error takes the round back."""
        listeners = self.listeners
        listeners.round = index
        listeners.tell("on_epoch_begin", index, {})
        scheduler.check()
        listeners.tell("on_train_batch_begin", 0, {})
        self._look_at_model()
        validates = self.validation.is_due(index)
        transaction = Transaction(self.server, undoable=listeners.transforming or validates)
        logs: dict[str, Any] | None = None
        try:
            with transaction:
                logs = listeners.transform(transaction.run(settings), index, "train")
                listeners.tell("on_train_batch_end", 0, dict(logs))
                if validates:
                    self._look_at_model()
                    clients, cohort = self.validation.sample(index)
                    results = evaluate(self.server, listeners, clients, self.batching.batch_size, index, "val", cohort)
                    logs |= {f"val_{name}": value for name, value in results.items()}
        except KeyboardInterrupt:
            if transaction.report is not None:  # the round stands, so logs and checkpoints must not miss it
                self._end_round(index, logs or listeners.transform(transaction.report, index, "train"))
            raise
        self._end_round(index, logs)
        return logs

    def _end_round(self, index: int, logs: dict[str, Any]) -> None:
        """Calls `on_epoch_end`. A first Ctrl-C waits for it, so that logs and checkpoints are complete."""
        with interrupts.deferred(insistent=True):
            self.listeners.tell("on_epoch_end", index, logs)

    def _look_at_model(self) -> None:
        if self.listeners.may_change_model:
            self.server.look_at_model()


def evaluate(
    server: Server,
    listeners: Listeners,
    clients: Clients,
    batch_size: int,
    index: int,
    phase: str,
    cohort: Sequence[Any] | None = None,
) -> dict[str, Any]:
    """Evaluates the clients, or only `cohort`, between the callbacks' test hooks. Returns the transformed metrics."""
    listeners.round = index
    listeners.tell("on_test_begin", {})
    listeners.tell("on_test_batch_begin", 0, {})
    report = evaluation.evaluate(server, clients, batch_size, listeners.details.metrics, cohort)
    logs = listeners.transform(report, index, phase)
    listeners.tell("on_test_batch_end", 0, dict(logs))
    listeners.tell("on_test_end", dict(logs))
    return logs
