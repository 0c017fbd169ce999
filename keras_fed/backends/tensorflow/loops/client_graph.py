"""The graph that the compiled loop runs: for each client its start, its epochs and its results."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import tensorflow as tf

from keras_fed.backends.common.loops import loss_scale
from keras_fed.backends.common.plan import ModelPlan
from keras_fed.backends.tensorflow.loops import safe_ops, xla
from keras_fed.backends.tensorflow.loops.client_variables import specs_of
from keras_fed.backends.tensorflow.loops.step import LocalStep
from keras_fed.backends.tensorflow.loops.summing import Summing
from keras_fed.backends.tensorflow.tracing import feeds, randomness, replicas
from keras_fed.backends.tensorflow.tracing.metrics import GraphMetricState
from keras_fed.core.update import Key


@dataclasses.dataclass
class Arguments:
    """The arguments of the traced function, as tensors or as their specs."""

    batches: list[Any]  # as `feeds.arguments` returns them
    bounds: Any  # per client and epoch: its first batch, the first that is not full, and the end
    seeds: Any  # per client
    spans: list[Any]  # per table and client: where its rows start and end, and how many rows it has room for
    rows: list[Any]  # per sparse weight: all clients' rows, end to end
    start: list[Any]  # per variable that every client starts from the same value
    down: list[Any]  # per payload that the server sends
    states: list[Any]  # per dense local weight, then per payload that stays on the client; with an entry per client
    metric_start: list[Any]  # per metric variable
    summing: list[Any]  # as `Summing.arguments` returns them

    def flat(self) -> list[Any]:
        return [item for field in vars(self).values() for item in (field if isinstance(field, list) else [field])]

    def like(self, flat: list[Any]) -> Arguments:
        """Returns the items of `flat` in the structure of these arguments."""
        return Arguments(*tf.nest.pack_sequence_as(list(vars(self).values()), flat))


class _Client(NamedTuple):
    """One client's share of the traced function's arguments."""

    given: Arguments
    seed: tf.Tensor
    bounds: tf.Tensor
    spans: dict[Any, list[tf.Tensor]]  # by table
    states: dict[Key, tf.Tensor]
    payloads: dict[Key, tf.Tensor]


class StepForm(NamedTuple):
    """How a graph runs full batches. Knowing their size spares their steps all arithmetic on shapes."""

    full_size: int | None  # None if they run like any other batch
    use_xla: bool


class ClientGraph:
    """Writes the bodies of the compiled loop's functions. Each takes a `StepForm` and a flat list of tensors.

    `all_clients` runs whole clients. The other three run one client in several calls: `begin_client`, `take_piece`
    for each piece, and `end_client`. They take the `Arguments` of that client, followed by some more tensors.

    Attributes:
        specs: The specs of the `Arguments`.
        restarted: The variables whose values are in `Arguments.start`.
        state_keys: The keys of `Arguments.states`.
        ending_keys: The keys of the payloads that a client returns.
        private: Every variable that the graph writes to.
    """

    def __init__(self, plan: ModelPlan, step: LocalStep, metrics: GraphMetricState, sums: bool = False) -> None:
        self._plan, self._step, self._metrics, self._plain = plan, step, metrics, step.fetches
        self._variables = variables = step.variables
        self._down, self._kept = plan.payloads_by("down"), plan.payloads_by("client")
        self.restarted = variables.restarted(metrics.variables) + variables.optimizer_state
        self.state_keys, self.ending_keys = [*variables.local, *self._kept], list(plan.payloads_by("up", "client"))
        local = [variables.of_weight(i) for i in variables.local]
        self.summing = Summing(plan, variables.returned, sums)
        self.specs = Arguments(
            batches=feeds.argument_specs(step.specs),
            bounds=tf.TensorSpec((None, None, 3), tf.int64),
            seeds=tf.TensorSpec((None,), tf.int64),
            spans=[tf.TensorSpec((None, 3), tf.int64) for _ in step.tables],
            rows=specs_of(variables.compact.values()),
            start=specs_of(self.restarted),
            down=specs_of(self._down.values()),
            states=specs_of([*local, *self._kept.values()], None),
            metric_start=specs_of(metrics.variables),
            summing=self.summing.specs,
        )
        self.private = [
            *self.restarted,
            *variables.compact.values(),
            *(variable for variable, _ in variables.slots),
            *variables.transform.carry,
            *local,
            *variables.seed_states,
            *metrics.variables,
        ]

    def all_clients(self, form: StepForm, flat: list[tf.Tensor]) -> list[tf.Tensor]:
        """Runs the clients in turn. Returns their weights, their payloads, their metrics, and then any sums."""
        given, variables = self.specs.like(flat), self._variables
        count = tf.size(given.seeds, tf.int64)
        empty = []
        for i in variables.returned:
            variable = variables.of_weight(i)
            dtype = tf.as_dtype(self._plan.weights[i].dtype) if i in variables.transform.ending else variable.dtype
            shape = (
                variable.shape
                if i in variables.compact
                else (None if i in self.summing.positions else 1, *variable.shape)
            )
            empty.append(replicas.collector(dtype, count, shape))
        for spec in map(self._plan.payloads.__getitem__, self.ending_keys):
            empty.append(replicas.collector(tf.as_dtype(spec.dtype), count, (1, *spec.shape)))
        empty.append(replicas.collector(tf.float64, count, (1, self._metrics.size)))

        def one_client(i: tf.Tensor, carried: list[Any]) -> list[Any]:
            results = self._whole_client(form, self._client(given, i))
            running, kept = self.summing.add(carried[1], results, self.before(given), given.summing, slice(i, i + 1))
            return [replicas.collect(carried[0], i, kept), running]

        filled, running = replicas.repeat(0, count, one_client, [empty, self.summing.zeros()])
        return [*(array.concat() for array in filled), *running]

    def before(self, given: Arguments) -> list[tf.Tensor | None]:
        """Returns what each returned weight starts from, or None where the function returns the change itself."""
        variables, start = self._variables, dict(zip(map(id, self.restarted), given.start, strict=True))
        values = dict(zip([*variables.compact, *variables.local], [*given.rows, *given.states], strict=False))
        values |= dict.fromkeys(variables.transform.ending)
        return [values[i] if i in values else start[id(variables.of_weight(i))] for i in variables.returned]

    def begin_client(self, form: StepForm, flat: list[tf.Tensor]) -> list[tf.Tensor]:
        """Also takes a dynamic loss scale, if any. Returns the starting weights that the algorithm's `end` needs."""
        client, scales = self._only_client(flat)
        self._start(client)
        for scale in scales:
            loss_scale.start_from(self._variables.optimizer, scale)
        return list(self._weights_for_end().values())

    def take_piece(self, form: StepForm, flat: list[tf.Tensor]) -> list[tf.Tensor]:
        """Also takes the pair (first step, continues an epoch) and the sums so far. Returns the new sums."""
        client, (position, *sums) = self._only_client(flat)
        sums = [tf.ensure_shape(total, value.shape) for total, value in zip(sums, self._plain, strict=True)]
        return self._epochs(form, client, sums, position[0], position[1] > 0)

    def end_client(self, form: StepForm, flat: list[tf.Tensor]) -> list[tf.Tensor]:
        """Also takes the dynamic loss scale, the sums and the result of `begin_client`.

        Returns what `all_clients` does, but no sums. With a dynamic loss scale, `loss_scale.retry` comes first.
        """
        (client, more), optimizer = self._only_client(flat), self._variables.optimizer
        self._variables.finish_training()
        retry = loss_scale.retry(optimizer, more.pop(0)) if loss_scale.is_dynamic(optimizer) else ()
        at_start = dict(zip(self._variables.transform.ending, more[len(self._plain) :], strict=True))
        return [*retry, *self._outputs(client, at_start, more[: len(self._plain)])]

    def zero_sums(self) -> list[tf.Tensor]:
        """Returns a zero for each plain number, which is a log of the step that is not a metric."""
        return [tf.zeros(value.shape, tf.float64) for value in self._plain]

    def _client(self, given: Arguments, number: Any) -> _Client:
        tables = self._step.tables
        spans = {table: tf.unstack(tf.gather(s, number)) for table, s in zip(tables, given.spans, strict=True)}
        states = dict(zip(self.state_keys, (tf.gather(s, number) for s in given.states), strict=True))
        payloads = dict(zip(self._down, given.down, strict=True)) | {key: states[key] for key in self._kept}
        return _Client(given, tf.gather(given.seeds, number), tf.gather(given.bounds, number), spans, states, payloads)

    def _only_client(self, flat: list[tf.Tensor]) -> tuple[_Client, list[tf.Tensor]]:
        """Splits `flat` into the arguments of one client and the tensors that follow them."""
        count = len(self.specs.flat())
        return self._client(self.specs.like(flat[:count]), 0), flat[count:]

    def _whole_client(self, form: StepForm, client: _Client) -> list[tf.Tensor]:
        optimizer = self._variables.optimizer

        def train() -> list[tf.Tensor]:
            sums = self._epochs(form, client, self.zero_sums())
            self._variables.finish_training()
            return sums

        def attempt(again: tf.Tensor, scale: tf.Tensor, sums: list[tf.Tensor]) -> tuple[Any, ...]:
            self._start(client)
            loss_scale.start_from(optimizer, scale)
            sums = train()
            return *loss_scale.retry(optimizer, scale), sums

        self._start(client)
        at_start = self._weights_for_end()
        if not loss_scale.is_dynamic(optimizer):
            return self._outputs(client, at_start, train())
        # The client runs again, from a lower loss scale, for as long as it skips too many steps.
        first = tf.constant(True), loss_scale.current(optimizer), self.zero_sums()
        _, _, sums = tf.while_loop(lambda again, *_: again, attempt, first, parallel_iterations=1)
        return self._outputs(client, at_start, sums)

    def _start(self, client: _Client) -> None:
        """Sets every variable to the value that the client starts from."""
        variables, (given, seed, _, spans, states, payloads) = self._variables, client
        for variable, value in zip(self.restarted, given.start, strict=True):
            variable.assign(value, read_value=False)
        for (i, variable), values in zip(variables.compact.items(), given.rows, strict=True):
            table = self._plan.weights[i].table
            start, end, room = spans[table]
            # The next client's rows are padding that costs no copy. A table that is summed must be padded with zeros.
            rows = values[start : end if table and table.needs_norm else start + room]
            variable.assign(xla.padded(rows, room), read_value=False)
        variables.start_slots(lambda table: spans[table][2])
        for i in variables.local:
            variables.of_weight(i).assign(states[i], read_value=False)
        randomness.reseed(variables.seed_states, seed)
        variables.start_training(payloads)

    def _weights_for_end(self) -> dict[int, tf.Tensor]:
        transform = self._variables.transform
        return transform.weights() if transform.ending else {}

    def _epochs(
        self, form: StepForm, client: _Client, sums: list[tf.Tensor], first_step: Any = 0, continues: Any = None
    ) -> list[tf.Tensor]:
        """Takes a client's steps. Returns the last epoch's sums of the plain numbers, weighted by batch size.

        For a piece of a client, `first_step` is the number of steps in earlier pieces, `continues` says whether its
        first epoch is the rest of the previous piece's last, and `sums` are those that the previous piece returned.
        """
        step, (given, seed, bounds, *_) = self._step, client
        first_batch = bounds[0, 0] - first_step
        fixed = step.fixed_specs(form.full_size) if form.full_size else None

        def take_step(
            batch: feeds.BatchTensors, size: Any, number: tf.Tensor, sums: list[Any], guards: Any = None
        ) -> list[Any]:
            numbers = step.emit(batch, size, seed, number - first_batch, guards is not None, guards)
            return [s + tf.cast(n, tf.float64) * tf.cast(size, tf.float64) for s, n in zip(sums, numbers, strict=True)]

        def step_in_graph(specs: Sequence[tf.TensorSpec], number: tf.Tensor, sums: list[Any]) -> list[Any]:
            batch = feeds.PackedBatch(specs, given.batches, number)
            return take_step(batch, batch.size, number, sums)

        def step_in_xla(batch: feeds.BatchTensors, number: tf.Tensor, state: list[Any]) -> list[Any]:
            *sums, was_valid = state
            verdicts = [was_valid]
            guards = safe_ops.guarded(xla.unchecked(self._plan, step.nodes()), verdicts)
            sums = take_step(batch, form.full_size, number, sums, guards)
            return [*sums, functools.reduce(tf.logical_and, verdicts)]

        def reset_metrics() -> None:
            for variable, value in zip(self._metrics.variables, given.metric_start, strict=True):
                variable.assign(value, read_value=False)

        def epoch(number: tf.Tensor, sums: list[tf.Tensor]) -> list[tf.Tensor]:
            if continues is None:
                reset_metrics()
                sums = [tf.zeros_like(total) for total in sums]
            else:
                is_new = (number > 0) | ~continues
                replicas.when(is_new, reset_metrics)
                sums = [tf.where(is_new, tf.zeros_like(total), total) for total in sums]
            first, middle, end = tf.unstack(tf.gather(bounds, number))
            if fixed and form.use_xla:
                state = [*sums, tf.constant(True)]
                *sums, valid = xla.run_blocks(fixed, given.batches, first, middle, step_in_xla, state)
                safe_ops.assertion([valid])
            elif fixed:
                sums = replicas.repeat(first, middle, functools.partial(step_in_graph, fixed), sums)
            return replicas.repeat(middle, end, functools.partial(step_in_graph, step.specs), sums)

        return replicas.repeat(0, tf.shape(bounds, tf.int64)[0], epoch, sums)

    def _outputs(self, client: _Client, at_start: dict[int, tf.Tensor], sums: list[tf.Tensor]) -> list[tf.Tensor]:
        """Returns the weights that the client ends with, its payloads and its metrics.

        For a weight that goes through the algorithm's `end`, it returns the change and not the weight.
        """
        variables = self._variables
        changes, payloads = variables.transform.end(variables.optimizer, at_start, client.payloads)
        results, spans = [], client.spans
        for i in variables.returned:
            value = changes[i] if i in changes else tf.convert_to_tensor(variables.of_weight(i))
            table = self._plan.weights[i].table
            results.append(value[: spans[table][1] - spans[table][0]] if table in spans else value[None])
        results += [payloads[key][None] for key in self.ending_keys]
        return [*results, self._metrics.vector(client.given.metric_start, sums)[None]]
