"""A model where clients run it: turns their data into schedules, and keeps a worker that fits them."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import re
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import keras
import tensorflow as tf

from keras_fed import _seeds, compat
from keras_fed.analysis import optimizers, plan, tables, trace
from keras_fed.analysis.plan import Plan
from keras_fed.client.compiled import CompiledLoop
from keras_fed.client.plain import PlainLoop, PlainStep, runs_eagerly
from keras_fed.client.worker import RowSource, Worker
from keras_fed.data import examples
from keras_fed.data.batching import Batches, Batching, Schedule
from keras_fed.data.inputs import Inputs
from keras_fed.data.signature import Signature
from keras_fed.errors import DataError, DensifiedWarning, Error, ModelError, gist

_KEPT_WORKERS = 4
_EAGER = "run_eagerly is on, which runs the step on whole weights"
# What TensorFlow's kernels say of data that does not fit a model, as opposed to a client that breaks down.
_MISFIT = re.compile(
    r"is not in \[|out of range|valid range|must be in the range|out of bounds|Incompatible shapes|size-incompatible"
    r"|Input to reshape|logits and labels must|Dimension.* must be equal|must be broadcastable"
)


@dataclasses.dataclass(frozen=True)
class Task:
    """What every client of a cohort is to do."""

    training: bool
    round: int
    seed: int
    batching: Batching


class Site:
    """Args:
    wants_dense: Whether the user has asked for a weight to travel whole.
    needs_readers: Whether some rule needs to know who reads which row, even where the step runs eagerly.
    """

    def __init__(
        self, model: keras.Model, wants_dense: Callable[[Any], bool], needs_readers: bool, jit_compile: bool | str
    ) -> None:
        self._jit_compile = jit_compile
        self.model, self._wants_dense, self._needs_readers = model, wants_dense, needs_readers
        self._inputs = Inputs.of(model)
        self._tables_settled = self._inputs.declared is not None or self._inputs.single
        self._took_table = False  # so that `predict` reads a DataFrame as the clients' tables were read
        self._client_column: str | None = None
        self._workers: list[Worker] = []
        self._current: dict[bool, tuple[Signature, set[Any]]] = {}
        self._checked: list[Worker] = []
        self._settings = self._model_settings()

    def refresh(self) -> None:
        """Starts a call of the user's: the model may have been changed, and the data may be of another form."""
        self._current.clear()
        if not _same(self._settings, self._model_settings()):
            self._workers.clear()

    def worker_of(self, made: Plan) -> Worker | None:
        """The worker of this plan, if a round would still go by it."""
        current = _same(self._settings, self._model_settings())
        return next((worker for worker in self._workers if worker.plan is made and current), None)

    def plan_without_data(self, signatures: Iterable[Signature]) -> Plan | None:
        """The plan for training on the first of these kinds of batch that the model takes."""
        why_plain = _EAGER if runs_eagerly(self.model) else None
        for signature in signatures:
            if why_plain and not self._needs_readers:
                return plan.without_step(self.model, signature, True, why_plain)
            with contextlib.suppress(Exception):
                return self._analyse(signature, True, why_plain)
        return None

    def prediction_inputs(self, x: Any) -> Any:
        """`x` in a form that `model.predict` takes, where it is one that only clients' data may have."""
        if isinstance(x, tf.data.Dataset | Iterator | keras.utils.Sequence):
            return x
        if examples.is_frame(x) and self._took_table:
            x = examples.Table(dict(x.items()), self._client_column)
        matched = self._inputs.match("x", (x,))
        schedule = Batching(max(matched.size, 1)).of_examples("x", matched, 0)
        if not matched.size:
            return x
        parts = Batches.pack([schedule], matched.signature, matched.columns).parts
        specs = [spec for _, spec in matched.signature.parts()]
        tensors = [tf.constant(p.values.reshape(p.shapes[0]), spec.dtype) for p, spec in zip(parts, specs, strict=True)]
        return keras.utils.unpack_x_y_sample_weight(matched.signature.assemble(tensors))[0]

    def _model_settings(self) -> tuple[list[Any], list[Any]]:
        """What a trace depends on, as (objects, plain values)."""
        model = self.model
        weights = compat.weights(model)
        hooks = [getattr(weight, name, None) for weight in weights for name in ("regularizer", "constraint")]
        used = {id(o): o for o in (optimizers.stepping(model.optimizer, weight) for weight in weights) if o is not None}
        values = [runs_eagerly(model), [item.trainable for item in (*compat.layers(model), *weights)]]
        return [*compat.compile_state(model), *weights, *hooks], [*values, *map(optimizers.settings, used.values())]

    def schedule(self, client: Any, data: Any, task: Task) -> Schedule:
        seed = _seeds.stable_hash(task.seed, task.round, client)
        if isinstance(data, tf.data.Dataset):
            return task.batching.of_batches(client, self._read(client, data), seed)
        return task.batching.of_examples(client, self._inputs.match(client, data), seed)

    def _read(self, client: Any, dataset: tf.data.Dataset) -> Iterator[Any]:
        if any(
            spec is not None and getattr(spec, "shape", None) == () for spec in tf.nest.flatten(dataset.element_spec)
        ):
            raise DataError(f"Client {client!r}: its tf.data.Dataset yields single examples. Call .batch(size) on it.")
        for batch in dataset:
            try:
                yield self._inputs.match(client, batch)
            except DataError as error:
                raise DataError(f"{error} A tf.data.Dataset must be batched: call .batch(size) if it is not.") from None

    def look_at(self, clients: Sequence[tuple[Any, Any]]) -> None:
        """Settles from some (id, data) pairs what a model without declared inputs takes lists and tables for."""
        if self._inputs.declared is None and not self._current:
            self._inputs = dataclasses.replace(self._inputs, nests=examples.lists_are_nests(clients))
        for client, data in clients:
            x = None if isinstance(data, tf.data.Dataset) else examples.unpack(client, data)[0]
            if not isinstance(x, examples.Table):
                return
            self._took_table, self._client_column = True, x.client
            if not self._tables_settled and (matched := self._inputs.match(client, data)).size:
                self._inputs = dataclasses.replace(self._inputs, single=not self._accepts(matched.signature))
                self._tables_settled = True
            if self._tables_settled:
                return

    def _accepts(self, signature: Signature) -> bool:
        """Whether the model can be called on these inputs."""

        def call(*parts: tf.Tensor) -> None:
            self.model(keras.utils.unpack_x_y_sample_weight(signature.assemble(parts))[0])

        with warnings.catch_warnings(action="ignore"):
            try:
                if runs_eagerly(self.model):
                    call(*(tf.zeros([size or 1 for size in p.shape], p.dtype) for _, p in signature.parts()))
                else:
                    tf.function(call, autograph=compat.AUTOGRAPH).get_concrete_function(
                        *(p for _, p in signature.parts())
                    )
            except Exception:
                return False
        return True

    def worker(self, schedules: Sequence[Schedule], task: Task, source: RowSource) -> Worker:
        """A worker for these clients, none of them empty, and for all that this call has seen before."""
        signature, seen = self._current.get(task.training, (schedules[0].signatures()[0], set()))
        widening = []
        for schedule in schedules:
            for own in schedule.signatures():
                key = tuple(own.specs.items())
                if key not in seen and (wider := signature.covering(own)) is not signature:
                    widening.append(own)
                    signature = wider
                seen.add(key)
        self._current[task.training] = signature, seen
        size = task.batching.batch_size
        worker = next((w for w in self._workers if _serves(w.plan, signature, task.training)), None)
        if worker is None:
            worker = self._make_worker(signature, task.training, size, schedules[0], widening)
            self._workers = [*self._workers[1 - _KEPT_WORKERS :], worker]
            self._settings = self._model_settings()
        self._checked = [known for known in self._workers if known in self._checked]
        for schedule in () if worker in self._checked else schedules:
            try:
                worker.check_metrics(schedule, size, source)
            except Error:
                raise
            except Exception:  # the round itself will report this client
                continue
            self._checked.append(worker)
            break
        return worker

    def _make_worker(
        self, signature: Signature, training: bool, batch_size: int, first: Schedule, widening: list[Signature]
    ) -> Worker:
        model = self.model
        _check_labels(model, signature, training)
        for own in [first.signatures()[0], *widening] if widening and not runs_eagerly(model) else ():
            if not self._accepts(own) and self._accepts(first.signatures()[0]):
                raise DataError(
                    f"Client {own.source!r}: the model cannot take its data, where {own}. For client "
                    f"{first.client!r}, {first.signatures()[0]}. Give the inputs that shape and type."
                )
        why_plain = _EAGER if runs_eagerly(model) else None
        analysed = None
        if not why_plain or self._needs_readers:
            try:
                analysed = self._analyse(signature, training, why_plain)
            except Error:
                raise
            except Exception as error:
                why_plain = why_plain or f"the step could not be traced for batches of any size ({gist(error)})"
        if analysed is not None and not why_plain:
            _warn_if_densified(analysed, batch_size)
            return Worker(analysed, CompiledLoop(analysed, self._jit_compile))
        step = PlainStep(model, signature, training)
        try:
            logs = step.try_out(Batches.pack([first.first_batch()], signature, signature.specs))
        except Error:
            raise
        except Exception as error:
            raise _misfit(model, first, error) from error
        analysed = analysed or plan.without_step(model, signature, training, str(why_plain))
        return Worker(analysed, PlainLoop(analysed, step, logs))

    def _analyse(self, signature: Signature, training: bool, why_plain: str | None = None) -> Plan:
        step = trace.trace(self.model, signature, training)
        return plan.from_step(self.model, signature, step, training, self._wants_dense, why_plain)

    def raise_if_misfit(self, schedule: Schedule, error: BaseException) -> None:
        """Tells data that does not fit the model from a client that broke down."""
        if isinstance(error, tf.errors.InvalidArgumentError | ValueError) and _MISFIT.search(gist(error)):
            raise _misfit(self.model, schedule, error) from error


def _same(ours: tuple[list[Any], list[Any]], theirs: tuple[list[Any], list[Any]]) -> bool:
    return list(map(id, ours[0])) == list(map(id, theirs[0])) and ours[1] == theirs[1]


def _serves(made: Plan, signature: Signature, training: bool) -> bool:
    if made.training != training or made.signature.structure != signature.structure:
        return False
    try:
        return made.signature.covering(signature) is made.signature
    except DataError:
        return False


def _check_labels(model: keras.Model, signature: Signature, training: bool) -> None:
    own = any(compat.overrides(model, name) for name in ("compute_loss", "train_step" if training else "test_step"))
    if signature.structure[1] is None and getattr(model, "loss", None) is not None and not own:
        raise DataError(
            f"Client {signature.source!r} has no labels, but the model's loss needs them. "
            "Give each client's data as (x, y), or name a column with `label=`."
        )


def _misfit(model: keras.Model, schedule: Schedule, error: BaseException) -> Error:
    if re.search("No loss (to compute|found)", str(error)):
        return no_loss()
    return DataError(
        f"Client {schedule.client!r}: the model cannot take its data, where {schedule.signatures()[0]}. {gist(error)}. "
        "Check the shapes and dtypes of inputs and labels, and the range of ids and classes, against the model."
    )


def no_loss() -> ModelError:
    return ModelError(
        "The model has no loss. Call model.compile(optimizer=..., loss=...) first, or pass `loss=` to from_keras."
    )


def _warn_if_densified(made: Plan, batch_size: int) -> None:
    assert made.step is not None
    specs = made.signature.specs
    for name in tables.densified_inputs(made.step, [name for name, spec in specs.items() if spec.kind == "sparse"]):
        size = functools.reduce(
            lambda total, n: total * (n or 1), specs[name].shape, batch_size * specs[name].dtype.itemsize
        )
        warnings.warn(
            f"The data of {name} is sparse, but the model makes it dense, which takes {size / 2**20:,.1f} MB for each "
            f"batch of {batch_size}, and its weights then travel whole. Declare it as keras.Input(..., sparse=True), "
            "and give it a Dense layer of its own before joining it with other inputs.",
            DensifiedWarning,
            stacklevel=2,
        )
