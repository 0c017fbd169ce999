"""Carries out one task on a worker's model and data."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import math
import secrets
import warnings
from collections.abc import Iterator, Mapping
from typing import Any

import keras
import numpy as np

from keras_fed.adaptation import layers
from keras_fed.adaptation.request import Summarizer
from keras_fed.backends.config import Config
from keras_fed.client.data_adapter import DataAdapter
from keras_fed.client.results import ClientResults, Failure
from keras_fed.client.state import NO_STATE, ClientState
from keras_fed.client.trainer_cache import TrainerCache
from keras_fed.core.run import RunIdentity
from keras_fed.core.task import Batching, Task
from keras_fed.data.batches.signature import Signature
from keras_fed.data.clients import Clients
from keras_fed.data.statistics import flat_columns
from keras_fed.engines import remote
from keras_fed.engines.contract import Job
from keras_fed.engines.http.protocol import adapted_layers, descriptions, joining, results, tasks
from keras_fed.engines.http.protocol.wire import Declined, Message
from keras_fed.engines.http.worker import describing, secure
from keras_fed.engines.http.worker.connection import Connection
from keras_fed.engines.http.worker.consent import Consent, describe
from keras_fed.engines.http.worker.lent_model import LentModel
from keras_fed.engines.http.worker.mapped_weights import MappedWeights
from keras_fed.engines.http.worker.other_backend import OtherBackend
from keras_fed.engines.http.worker.secret_draws import SecretDraws
from keras_fed.engines.http.worker.site_executor import SiteExecutor, StoreWeights
from keras_fed.engines.http.worker.state_store import ClientStateStore
from keras_fed.engines.round_result import Details
from keras_fed.engines.secure.members import Unaggregated
from keras_fed.engines.secure.work import AdaptWork, MemberWork, ModelWork, ReadingWork
from keras_fed.errors import ClientWarning
from keras_fed.inspection import description

_NO_EXAMPLES = Message({"examples": 0})


class TaskHandler:
    """Turns a worker's tasks into jobs of one client for a `SiteExecutor`, and their results into messages.

    Args:
        data: The worker's "data" and "validation_data", each as one client.
        large: Makes the large weights without memory, if the model was given as a function.
        seed: The site's seed, or None for a new secret in each task.

    Attributes:
        lent: The model as the site gave it, to check tasks against and to restore.
        is_unadapted: Whether the model was given without its vocabularies, which must then come from the server.
    """

    def __init__(
        self,
        model: keras.Model,
        data: Mapping[str, Clients | None],
        custom_objects: Mapping[str, Any],
        states: ClientStateStore,
        consent: Consent,
        large: MappedWeights | None,
        seed: int | None,
    ) -> None:
        self.model, self._data, self._seed, self.states = model, data, seed, states
        self._custom_objects, self._adapter = custom_objects, DataAdapter(model)
        self._setup: Any = None
        self._drawing: Any = SecretDraws(model).during_task if seed is None else contextlib.nullcontext
        self._consent, self.large = consent, large
        self._counts: dict[tuple[str, ...], dict[str, bytes]] = {}  # what it remembers, by run, kind and data
        self.lent = LentModel(model, keeps_values=large is None)
        self.is_unadapted = layers.hinders_calls(model)
        self._adapted: str | None = None  # the version of the server's `AdaptedLayers` that the model has

    @property
    def names(self) -> dict[str, list[str]]:
        """The order of the columns in each input or label that is a matrix, by its place in the data."""
        return self._adapter.names

    def introduction(self) -> Message:
        """Returns the body of `join`. An unadapted model cannot be built yet, so it is described as it was made."""
        as_made = description.of(self.model) if self.is_unadapted else None
        forms = self._forms(build=not self.is_unadapted)
        self._empty = not any(forms.values())
        model = {"model": as_made or description.of(self.model), "unadapted": self.is_unadapted}
        terms = {"custom_objects": list(self._custom_objects), "require_secure": bool(self._consent.secure_floor)}
        return Message({**model, **forms, "names": self._adapter.names, **terms})

    def _forms(self, build: bool) -> dict[str, Any]:
        """Returns the forms of the worker's data. With `build`, also builds the model on it, to show that they fit."""
        executor, forms = remote.RemoteExecutor(TrainerCache(self.model, Config(jit_compile=False), self._adapter)), {}
        for name, training in ("data", True), ("validation_data", False):
            task, failures = Task(training, 0, 0, self._adapter.trial_batching()), list[Failure]()
            clients = self._as_client(name, "this worker")
            with self._building():
                group = executor.load(task, clients, list(clients), failures)
                _raise_any(failures)
                if group and build:
                    executor.cache.trainer(group, task)
            found = group[0].signatures() if group else []
            forms[name] = joining.describe(functools.reduce(Signature.covering, found) if found else None)
        return forms

    @contextlib.contextmanager
    def _building(self) -> Iterator[None]:
        """Returns the context for any code that may create the model's weights."""
        if self.large is None:
            yield
            return
        with self.large.building():
            yield
        self.large.settle(self.model)

    def take_adapted(self, path: str, connection: Connection) -> None:
        """Fetches what the server's layers have learnt. Once all are adapted, builds the model and compares it."""
        answer = connection.call(f"{path}/adapted") or Message()
        with self._building():
            servers = adapted_layers.take(answer, self.model)
        if servers is not None:
            adapted_layers.require_same({"vocabularies": servers["vocabularies"]}, self.model)
            self._forms(build=True)
            adapted_layers.require_same(servers, self.model)

    def describe(self, fields: Mapping[str, Any]) -> dict[str, Any]:
        return describe(fields, self.model)

    def _next_seed(self) -> int:
        """Returns the seed for a task.

        A secret seed is never used twice. Two tasks would have the same noise, which their difference would cancel.
        """
        return secrets.randbits(128) if self._seed is None else self._seed

    def perform(self, client: str, message: Message, connection: Connection) -> Message:
        """Does a task, and returns its result. Raises `Declined` if the site does not take it."""
        if message.fields["kind"] == descriptions.KIND:
            return describing.DescribeHandler(self._consent, self._columns).perform(client, message, connection)
        if self._empty:  # without data, its model has not been compared with the server's
            if "secure" in message.fields:
                return self._securely(client, message.fields, MemberWork(), connection)
            return _NO_EXAMPLES
        fields, is_survey = message.fields, message.fields["kind"] == "adapt"
        self._consent.check_task(fields, self.model)
        self._adapter.names = {**self._adapter.names, **fields["names"]}
        # A model that could be built gets its moments as weights, except in a survey, which fetches none.
        if (self.is_unadapted or is_survey) and fields["adapted"] != self._adapted:
            self.take_adapted(f"tasks/{fields['lease']}", connection)
            self._adapted = fields["adapted"]
        with self._drawing():
            return (self._survey if is_survey else self._perform)(client, message, connection)

    def _columns(self, name: str) -> flat_columns.Columns:
        """Returns the columns of the "data" or "validation_data", without named ones that the model does not read."""

        def read(parts: tuple[Any, Any, Any]) -> list[str]:
            return describing.read_by(self._adapter.matched("here", parts), list(parts[0]))

        clients = self._as_client(name, "here")
        return flat_columns.of("here", clients["here"], clients._collation, read) if clients else {}

    def _survey(self, client: str, message: Message, connection: Connection) -> Message:
        """Does one pass of `adapt`."""
        summarize = functools.partial(self._summarized, client, message)
        if "secure" in message.fields:
            return self._securely(client, message.fields, AdaptWork(summarize), connection)
        count, arrays = summarize()
        return Message({"examples": count}, arrays)

    def _summarized(self, client: str, message: Message) -> tuple[int, dict[str, np.ndarray]]:
        """Returns the number of examples, and the statistics that a pass of `adapt` asks for."""
        task, survey = tasks.read_survey(message, self._next_seed())
        clients = self._as_client(message.fields["data"], client)
        if clients._collation.collate is not None:  # given one example at a time, `collate` adds no padding
            task = dataclasses.replace(task, batching=Batching(1))
        executor = SiteExecutor(TrainerCache(self.model, Config(), self._adapter), self._consent)
        failures: list[Failure] = []
        with self._building():
            group = executor.load(task, clients, list(clients), failures)
            _raise_any(failures)
            if not group:
                return 0, {}
            arrays = Summarizer(self.model, survey.request, survey.weights).arrays(group[0])
        return group[0].size, arrays

    def _perform(self, client: str, message: Message, connection: Connection) -> Message:
        """Does a task that runs the model's step."""
        fields = message.fields
        if (setup := tasks.setup_of(message)) != self._setup:
            self.lent.note()
            self._setup = None  # the model is changed even if this raises
            config = tasks.adopt(message, self.model, self._custom_objects)
            self._executor = SiteExecutor(TrainerCache(self.model, config, self._adapter), self._consent)
            self._setup = setup
        executor = self._executor
        if fields["kind"] in tasks.LEARNING:
            self.lent.check_not_loosened(executor.cache.config.algorithm if fields["kind"] == "train" else None)
        task = tasks.read(message, self._next_seed(), self._consent.sampler, self._custom_objects)
        if task.returns_update:
            task = dataclasses.replace(task, site_transforms=self._consent.transforms)
        executor.other_backend = other = OtherBackend.of(fields)
        executor.server = store = StoreWeights(
            connection, f"tasks/{fields['lease']}", fields["layout"], bool(task.transforms), self.lent.note, other
        )
        executor.cache.start_call()
        remote.Rates(self.model).set(fields["rates"])
        clients = self._as_client(fields["data"], client)
        job = Job(task, clients, list(clients), executor)
        if fields["kind"] == "reads" and "secure" in fields:
            return self._securely(client, fields, ReadingWork(executor, job), connection)
        if fields["kind"] == "reads":
            failures: list[Failure] = []
            readings = list(executor.readings(job, failures))
            _raise_any(failures)
            if not readings:
                return _NO_EXAMPLES
            return results.of_reading(readings[0] if other is None else other.reading(readings[0]))
        if fields["payloads"]:
            job = dataclasses.replace(job, task=dataclasses.replace(task, payloads=store.payloads()))
        state = self._state_for(fields)
        job = dataclasses.replace(job, states={client: state or NO_STATE})
        run = functools.partial(self._run, client, fields)
        if "secure" in fields:
            return self._securely(client, fields, ModelWork(executor, job, run), connection)
        found, version = run(job)
        if found is None:
            return _NO_EXAMPLES
        result = results.of_results(found, job.task)
        more: dict[str, Any] = {"local_version": version} if version else {}
        more |= {"lost_state": True} if state is None and task.returns_update else {}
        return dataclasses.replace(result, fields={**result.fields, **more})

    def _state_for(self, fields: Mapping[str, Any]) -> ClientState | None:
        """Returns the state that a task starts from, or None if it is lost.

        Training can then start afresh, as a newcomer does. Evaluation with local weights cannot, and is declined.
        """
        state = self.states.get(fields["local_weights"]["start"])
        fix = "To keep it when the worker is started again, give run_worker the same `directory` each time"
        if state is None and fields["kind"] == "evaluate" and fields["setup"]["local"]:
            raise Declined("the site has lost its local weights. Call fed.fit or fed.reconstruct first", f" {fix}.")
        if state is None and fields["kind"] == "train":
            warnings.warn(
                f"{tasks.label(fields)} starts afresh here, since this worker has lost its local weights or other "
                f"state of its earlier rounds. {fix}.",
                ClientWarning,
                stacklevel=2,
            )
        return state

    def _securely(self, client: str, fields: Mapping[str, Any], work: MemberWork, connection: Connection) -> Message:
        memory = self._counts.setdefault((fields["run"], fields["kind"], fields["data"]), {})
        return secure.take_part(fields, client, work, connection, self._consent.secure_floor, memory)

    def _run(self, client: str, fields: Mapping[str, Any], job: Job) -> tuple[ClientResults | None, str | None]:
        """Runs the job. Returns its results, or None without examples, and the version of any state that it kept."""
        on_server, keep_all = Unaggregated(fields["by_readers"]), Details(update_bytes=math.inf)
        result = self._executor.run(dataclasses.replace(job, aggregator=lambda _: on_server, details=keep_all))
        _raise_any(result.failures)
        if not result.kept:
            return None, None
        if not (job.task.training and client in result.states):
            return result.kept[0], None
        run = RunIdentity(fields["run"], fields["run_name"])
        return result.kept[0], self.states.put(run, result.states[client], fields["local_weights"]["keep"])

    def _as_client(self, name: str, client: str) -> Clients:
        data = self._data[name]
        return Clients({}) if data is None else data._like({client: data[data._ids[0]]})


def _raise_any(failures: list[Failure]) -> None:
    if failures:
        raise failures[0].error
