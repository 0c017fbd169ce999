"""`kf.FederatedModel`, which checks the user's arguments and hands each call to the room that does the work."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import keras
import numpy as np

from keras_fed import keras_internals
from keras_fed.algorithms import Algorithm, FedAvg
from keras_fed.backends.config import Config
from keras_fed.client import preparation
from keras_fed.core.run import RunIdentity
from keras_fed.core.task import ALL, Batching, Sampler, Sampling
from keras_fed.data.clients import Clients, as_clients, is_one_client
from keras_fed.data.datasets import is_dataset
from keras_fed.engines import choice
from keras_fed.engines.secure.checks import single_clients
from keras_fed.errors import ArgumentError, ArgumentTypeError, DataError
from keras_fed.fit import loop, preconditions, progress
from keras_fed.fit.listeners import Listeners
from keras_fed.fit.validation import Validation
from keras_fed.inspection import description
from keras_fed.inspection.trace_key import TraceKey
from keras_fed.plumbing import checks
from keras_fed.privacy import GaussianDP, SecureAggregation
from keras_fed.saving.checkpoint import archive, runs, series
from keras_fed.saving.export import formats
from keras_fed.server import adapt, evaluation, ownership, personal, prediction, summary
from keras_fed.server.sampling import Cohorts
from keras_fed.server.server import Server
from keras_fed.server.setup import rule_choice
from keras_fed.server.setup.local_choice import LocalChoice
from keras_fed.server.setup.local_work import Amount, LocalWork
from keras_fed.server.summary import PlanEntry
from keras_fed.updates.transform import checked_transforms

if TYPE_CHECKING:
    import pandas as pd

ClientsLike = Clients | Mapping[Any, Any] | Sequence[Any]


class FederatedModel:
    """A Keras model that is trained by clients. Make one with `FederatedModel.from_keras`."""

    def __init__(self, _server: Server) -> None:
        if not isinstance(_server, Server):
            raise ArgumentTypeError("Wrap a model with FederatedModel.from_keras(model).")
        self._server = _server
        _server.cache.holds_global_weights = True
        self._predicts_with: TraceKey | None = None

    @classmethod
    def from_keras(
        cls,
        model: keras.Model,
        *,
        loss: Any = None,
        metrics: Any = None,
        client_optimizer: Any = None,
        server_optimizer: Any = None,
        aggregation: Any = "auto",
        algorithm: Algorithm | None = None,
        update_transforms: Sequence[Any] = (),
        local_weights: Any = None,
        privacy: GaussianDP | None = None,
        secure: SecureAggregation | None = None,
        engine: Any = "local",
        jit_compile: bool | str = "auto",
        seed: int = 0,
        name: str | None = None,
    ) -> FederatedModel:
        """Wraps a model. It is not copied: it holds the global weights from here on.

        Args:
            model: A Sequential, functional or subclassed model, built or not.
            loss: As for `model.compile`. Giving this, `metrics` or `client_optimizer` compiles the model again,
                with the rest of its settings as they were.
            metrics: As for `model.compile`.
            client_optimizer: A Keras optimizer or its name. Each client gets a fresh copy in every round.
            server_optimizer: Gets the aggregated change as a negative gradient. The default, `SGD(1.0)`, is FedAvg.
            aggregation: A rule, by name or from `kf.aggregation`, or a dict from layers or their names to rules.
            algorithm: One from `kf.algorithms`, or your own. The default is `FedAvg()`.
            update_transforms: Applied in order to each client's update, on the client: objects from `kf.updates`, or
                functions `(update, context) -> update`.
            local_weights: Layers, layer names or variables that stay with each client and never reach the server.
            privacy: A `kf.privacy.GaussianDP`.
            secure: A `kf.privacy.SecureAggregation`, with which the server gets only sums over groups of clients.
            engine: Where clients run: `"local"` on threads of this process, `"ray"`, `"tff"`, or an object from
                `kf.engines`.
            jit_compile: Whether XLA runs clients' steps. `"auto"` decides from the ops in the step.
            seed: Sampling, shuffling and dropout derive from it, the round and the client's id.
            name: What people call the run. It is saved with it, and shown to sites.
        """
        engine = choice.resolve(engine)
        if jit_compile not in ("auto", True, False):
            raise ArgumentError(f'`jit_compile` must be "auto", True or False. Received: {jit_compile!r}.')
        if not isinstance(algorithm, Algorithm | None):
            raise ArgumentTypeError(
                f"`algorithm` must be an object such as kf.algorithms.FedProx(0.01). Received: {algorithm!r}."
            )
        if not isinstance(privacy, GaussianDP | None):
            raise ArgumentTypeError(f"`privacy` must be a kf.privacy.GaussianDP(...). Received: {privacy!r}.")
        if not isinstance(secure, SecureAggregation | None):
            raise ArgumentTypeError(f"`secure` must be a kf.privacy.SecureAggregation(...). Received: {secure!r}.")
        if not isinstance(name, str | None):
            raise ArgumentTypeError(f"`name` must be text. Received: {name!r}.")
        seed, transforms = checks.whole_number("seed", seed, 0), checked_transforms(update_transforms)
        rule_choice.check_payloads(algorithm or FedAvg(), aggregation, transforms)
        optimizer = preparation.optimizer("server_optimizer", server_optimizer)
        preparation.check(model)
        run = RunIdentity(name=name, model_as_given=description.training(model))
        preparation.prepare(model, loss, metrics, client_optimizer)
        config = Config(
            algorithm=algorithm or FedAvg(),
            local=LocalChoice(model, local_weights),
            jit_compile=jit_compile,
            run=run,
            seed=seed,
            update_transforms=transforms,
            server_optimizer=optimizer or keras.optimizers.SGD(1.0, name="server"),
            aggregation=aggregation,
            privacy=privacy,
            secure=secure,
        )
        return cls(Server(model, config, engine))

    @classmethod
    def load(
        cls,
        path: str | os.PathLike[str],
        *,
        model: keras.Model | None = None,
        custom_objects: Mapping[str, Any] | None = None,
        engine: Any = "local",
        grow: bool = False,
    ) -> FederatedModel:
        """Loads a run that `save` wrote. It then trains exactly as it would have without the break.

        Args:
            path: The file, or the folder of a `Checkpoint` callback for its newest whole checkpoint.
            model: A new copy of the model, built or not, if its config is not enough to rebuild it. It gets the
                stored weights, vocabularies and compile settings, but keeps those that you have changed since.
            custom_objects: Your own layers, losses, metrics, schedules, rules, algorithms and transforms, by name.
            engine: As for `from_keras`. A checkpoint does not depend on the engine that it was trained with.
            grow: Whether `model` has rows for more ids than the stored one. They come after the stored rows, and keep
                their initial values.
        """
        engine, source = choice.resolve(engine), checks.path("path", path)
        preparation.check(model, optional=True)
        if grow and model is None:
            raise ArgumentError("`grow=True` needs the larger model. Make it, and pass it as `model=`.")
        custom_objects = checks.custom_objects(custom_objects)
        newest = series.newest(source) if source.is_dir() else None
        server = runs.load(newest[1] if newest else archive.read(source), model, custom_objects, engine, bool(grow))
        server.records.keep_with(series.home(source), loaded=True)
        return cls(server)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes the whole run into one file, such as `"run.kfed"`. A save that fails leaves the old file as it was."""
        with self._server.turn:
            runs.save(self._server, checks.path("path", path))

    def export(
        self,
        path: str | os.PathLike[str],
        format: str = "tf_saved_model",
        *,
        client: Any = None,
        quantize: str | None = None,
        batch_size: int | None = None,
    ) -> None:
        """Writes the model for inference, in a form that does not need keras_fed.

        Args:
            format: `"tf_saved_model"` for a folder that TensorFlow Serving takes, `"litert"` for a `.tflite` file, or
                `"keras"` for a `.keras` file. On JAX and PyTorch, Keras's `model.export` writes the model, so it may
                be any format which that has there, such as `"onnx"`, or `"torch"` for a `.pt2` file.
            client: The id of the client whose local weights go in, which a run with local weights needs. The ids of
                other clients are left out.
            quantize: For LiteRT on TensorFlow, `"int8"` or `"float16"` stores the weights in that type.
            batch_size: Fixes the size of batches, as browsers and recurrent layers under LiteRT need.
        """
        batch_size = None if batch_size is None else checks.whole_number("batch_size", batch_size)
        with self._server.turn:
            formats.write(self._server, checks.path("path", path), format, client, quantize, batch_size)

    @property
    def model(self) -> keras.Model:
        """The model that was wrapped. It holds the global weights."""
        return self._server.model

    @property
    def run_id(self) -> str:
        """The id of this run. It is saved with the run, and a run that is loaded or resumed has it again."""
        return self._server.config.run.id

    @property
    def name(self) -> str | None:
        """The name that `from_keras` was given."""
        return self._server.config.run.name

    @property
    def round(self) -> int:
        """The number of rounds completed, which is also the number of the next."""
        return self._server.round

    @property
    def plan(self) -> list[PlanEntry]:
        """How each weight is trained, in the order of `model.weights`."""
        return summary.entries(self._server, self._server.plan())

    def adapt(self, clients: ClientsLike, min_clients: int | None = None) -> None:
        """Fits every preprocessing layer in the model that has not been adapted, as Keras would on the pooled data.

        Args:
            clients: As for `fit`. They need no labels.
            min_clients: A vocabulary keeps only tokens that at least so many clients have. The default is 2 for real
                workers, and 1 in a simulation.
        """
        population = as_population("clients", clients)
        with self._call():
            self._server.check_groups(population)
            adapt.adapt(self._server, population, min_clients)

    def build(self, clients: ClientsLike) -> None:
        """Builds the model and its plan from the first client that has examples, without training."""
        with self._call():
            self._server.build(as_population("clients", clients), self._server.cache.adapter.trial_batching())

    def summary(self) -> None:
        """Prints each weight with its rule, what travels of it and why, and the traffic so far."""
        print(summary.text(self._server))

    def fit(
        self,
        clients: ClientsLike,
        *,
        rounds: int = 1,
        clients_per_round: int | float | None = None,
        local_epochs: Amount = 1,
        local_steps: Amount | None = None,
        batch_size: int | str = 32,
        shuffle: bool = True,
        sampler: Sampler | None = None,
        client_sampler: Callable[[int, Sequence[Any]], Any] | None = None,
        class_weight: Mapping[int, float] | None = None,
        validation_data: Any = None,
        validation_freq: int | Collection[int] = 1,
        validation_clients_per_round: int | float | None = None,
        min_clients: int = 1,
        callbacks: Any = None,
        verbose: int | str = "auto",
    ) -> keras.callbacks.History:
        """Runs more rounds, and returns their history.

        Args:
            clients: A `kf.Clients`, a dict or a list.
            rounds: How many more to run.
            clients_per_round: A count, a fraction, or None for all.
            local_epochs: Passes of each client over its examples. Metrics are those of the last. A function
                `(round_index, client_id) -> int` gives each client its own number.
            local_steps: In place of that, how many batches each client trains on, going round its examples as often as
                that takes. It can be such a function too.
            batch_size: For training and validation, or `"all"` for one full batch. A `tf.data.Dataset` keeps its own
                batches.
            shuffle: Whether each client shuffles its examples for every epoch.
            sampler: `(examples, batch_size, rng) -> batches of indices`, in place of `shuffle`.
            client_sampler: `(round_index, client_ids) -> ids`, in place of `clients_per_round`.
            class_weight: As for `model.fit`.
            validation_data: Clients that are evaluated after a round, or one `(x, y)` or dataset. The metrics get
                the prefix `val_`.
            validation_freq: Validate after every so many rounds, or after the listed numbers of rounds.
            validation_clients_per_round: A count or a fraction of `validation_data`, sampled anew each time.
            min_clients: A round in which fewer clients finish raises an error. With 0, a round in which nobody finishes
                changes nothing, and a task store waits until a worker is there.
            callbacks: Keras callbacks, to which a round is an epoch of one batch.
            verbose: 0 for silence, 1 or `"auto"` for a progress bar, 2 for a line per round.
        """
        population = self._clients("clients", clients, training=True, keeping=True)
        if client_sampler is not None and clients_per_round is not None:
            raise ArgumentError("`client_sampler` replaces `clients_per_round`. Pass only one of them.")
        min_clients = checks.whole_number("min_clients", min_clients, 0)
        sampling = Sampling(population._sorted_ids, clients_per_round, client_sampler, min_clients)
        if sampler is not None:
            checks.function("sampler", sampler, "(examples, batch_size, rng) -> batches of indices", 3)
        batching = Batching(_batch_size(batch_size), 1, bool(shuffle), sampler, _class_weight(class_weight))
        work = LocalWork.of(batching, local_epochs, local_steps)
        is_keyed = self._server.cache.adapter.is_one_keyed_client(validation_data)
        if is_keyed or is_dataset(validation_data) or is_one_client(validation_data):
            validation_data = {"validation_data": validation_data}
        held_out = None
        if validation_data is not None:
            listed = population._ids if as_clients(clients)._listed is not None else ()
            held_out = self._evaluated("validation_data", validation_data, population, listed)
        server, listeners = self._server, self._listeners(callbacks)
        validation = Validation.of(held_out, validation_freq, validation_clients_per_round, server.config)
        with server.turn:
            cohorts = Cohorts(population, server.aggregation.sampling(sampling), server.config.seed)
            fit = loop.Fit(server, listeners, population, cohorts, work, validation, sampling)
            return fit.run(self, checks.whole_number("rounds", rounds, 0), _verbosity(verbose))

    def evaluate(
        self, clients: ClientsLike, *, batch_size: int | str = 32, callbacks: Any = None, verbose: int | str = "auto"
    ) -> dict[str, Any]:
        """Returns the metrics of the global model on all clients' data taken together, and `num_examples`."""
        population, listeners = self._evaluated("clients", clients), self._listeners(callbacks)
        verbosity, size = _verbosity(verbose), _batch_size(batch_size)
        with self._call():
            listeners.attach(self, verbose=verbosity, epochs=1, steps=1)
            results = loop.evaluate(self._server, listeners, population, size, self.round, "evaluate")
        if verbosity:
            print(progress.result_line("Evaluated", len(population), results))
        return results

    def evaluate_clients(self, clients: ClientsLike, *, batch_size: int | str = 32) -> pd.DataFrame:
        """Returns the metrics and `num_examples` of each client, by id. A client without examples has NaN metrics."""
        if self._server.config.secure is not None:
            raise single_clients("`evaluate_clients`")
        population, server = self._evaluated("clients", clients), self._server
        with self._call():
            frame = evaluation.evaluate(server, population, _batch_size(batch_size), True).per_client(population._ids)
            if not server.config.local:
                return frame
            return frame.assign(untrained=ownership.untrained(server.state.clients, population._ids))

    def reconstruct(
        self,
        clients: ClientsLike,
        *,
        local_epochs: int = 1,
        batch_size: int | str = 32,
        shuffle: bool = True,
        verbose: int | str = "auto",
    ) -> dict[str, Any]:
        """Fits these clients' local weights from their initial values, with the global weights frozen.

        This is Federated Reconstruction (Singhal et al., 2021), for clients that took no part in training. `evaluate`
        and `fit` then use the result. Returns the metrics of the last epoch.
        """
        population, verbosity = self._clients("clients", clients, keeping=True), _verbosity(verbose)
        ownership.check_types("clients", population, self._server.state.clients)
        batching = Batching(_batch_size(batch_size), checks.whole_number("local_epochs", local_epochs), bool(shuffle))
        with self._call():
            preconditions.check_reconstruction(self._server, batching.epochs)
            results = evaluation.reconstruct(self._server, population, batching).metrics
        if verbosity:
            print(progress.result_line("Reconstructed", len(population), results))
        return results

    def predict(self, x: Any, *, client: Any = None, **kwargs: Any) -> Any:
        """Returns `model.predict(x)`, for `x` in any form that a client's inputs may have.

        Args:
            client: The id of the client whose local weights to use, which a run with local weights needs.
        """
        server = self._server
        with server.turn:
            if self._predicts_with != TraceKey.of(self.model):  # or Keras would reuse its trace of the unchanged model
                keras_internals.forget_traces(self.model)
            inputs = server.cache.adapter.prediction_inputs(x)
            with personal.in_model(server, client, inputs):
                predictions = prediction.run(self.model, inputs, {"verbose": 0, **kwargs})
            self._predicts_with = TraceKey.of(self.model)
        return predictions

    def get_local_weights(self, client: Any) -> list[np.ndarray]:
        """Returns copies of one client's local weights, in the order of `model.weights`."""
        with self._server.turn:
            return personal.get(self._server, client)

    def set_local_weights(self, client: Any, weights: Sequence[Any]) -> None:
        """Gives a client, known or new, these local weights: a list like that of `get_local_weights`."""
        with self._server.turn:
            personal.put(self._server, client, weights)

    def __repr__(self) -> str:
        return f"<FederatedModel of {self.model.name!r} after {self.round} rounds>"

    @contextlib.contextmanager
    def _call(self) -> Iterator[None]:
        """Waits for other threads' calls to end, and takes note of what the user has changed since the last call."""
        with self._server.turn:
            self._server.start_call()
            yield

    def _listeners(self, callbacks: Any) -> Listeners:
        return Listeners(callbacks, sums_only=self._server.config.secure is not None)

    def _clients(
        self, name: str, given: Any, training: bool = False, keeping: bool = False, beside: Sequence[Any] = ()
    ) -> Clients:
        """Converts an argument to `Clients`, under the ids by which their local weights and state are stored.

        Args:
            training: Whether they run the algorithm and the update transforms.
            keeping: Whether this call stores local weights or state for them.
            beside: For validation clients, the ids of the training clients, if those were given as a list.
        """
        if self._server.cache.adapter.is_one_keyed_client(given):
            raise ArgumentTypeError(
                f"`{name}` must have one entry per client. Received the data itself, as a dict with the keys 'x' and "
                "'y'. Pass it in a list: [data]."
            )
        clients, server = as_population(name, given), self._server
        if ownership.keeps_state(server.config, training):
            with server.turn:
                clients = server.list_ids.identified(name, clients, server.state.clients, keeping, beside)
        server.check_groups(clients)
        return clients

    def _evaluated(self, name: str, given: Any, training: Clients | None = None, beside: Sequence[Any] = ()) -> Clients:
        """Converts an argument to `Clients`, and checks that they can be evaluated with the stored local weights."""
        clients = self._clients(name, given, beside=beside)
        personal.check_evaluable(self._server, name, clients, training)
        return clients


def as_population(name: str, given: Any) -> Clients:
    """Converts an argument to `Clients`, with the workers that have joined by now. Raises if there are none."""
    clients = as_clients(given)._current()
    if not len(clients):
        raise DataError(f"`{name}` holds no clients. Pass a list, a dict or a kf.Clients with at least one.")
    return clients


def _batch_size(given: Any) -> int:
    if not isinstance(given, str):
        return checks.whole_number("batch_size", given)
    if given != "all":
        raise ArgumentTypeError(f'`batch_size` must be a whole number of at least 1, or "all". Received: {given!r}.')
    return ALL


def _class_weight(given: Any) -> dict[int, float] | None:
    try:
        return None if given is None else {int(label): float(weight) for label, weight in given.items()}
    except (AttributeError, TypeError, ValueError):
        raise ArgumentTypeError(
            f"`class_weight` must be a dict from class numbers to weights, such as {{0: 1.0, 1: 5.0}}. Received: "
            f"{given!r}."
        ) from None


def _verbosity(verbose: Any) -> int:
    if verbose not in ("auto", 0, 1, 2):
        raise ArgumentError(f'`verbose` must be "auto", 0, 1 or 2. Received: {verbose!r}.')
    return 1 if verbose == "auto" else int(verbose)
