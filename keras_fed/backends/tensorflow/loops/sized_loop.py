"""Keeps tables sparse for a step that must know the size of its batch, by tracing the step once for each size."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from keras_fed.backends.common.plan import ModelPlan
from keras_fed.backends.tensorflow import devices
from keras_fed.backends.tensorflow.loops.compiled_loop import CompiledLoop
from keras_fed.backends.tensorflow.sparsity.row_finder import GraphRowFinder
from keras_fed.backends.tensorflow.tracing import metrics
from keras_fed.backends.tensorflow.tracing.graph import Output
from keras_fed.backends.tensorflow.tracing.metrics import GraphMetricState
from keras_fed.backends.tensorflow.tracing.trace import Untraceable
from keras_fed.core.task import Task
from keras_fed.errors import ModelError


class SizedLoop(CompiledLoop):
    """Runs clients in pieces of one batch size each. The loops of all sizes work on the same copies of the variables.

    Args:
        plan_of: Returns the plan for batches of one size.
    """

    threads = False  # each new size traces the model again, which threads cannot do at once
    one_size = True

    def __init__(
        self,
        plan: ModelPlan,
        state: GraphMetricState,
        plain_numbers: Sequence[Output],
        plan_of: Callable[[int], ModelPlan],
    ) -> None:
        super().__init__(plan, state, plain_numbers)
        self._plan_of = plan_of
        self._sizes: dict[int, tuple[CompiledLoop, GraphRowFinder]] = {}
        self._round: tuple[Task, Sequence[Any]] | None = None

    def describe(self) -> str:
        return f"Steps are compiled without XLA, once for each size of batch: {self.plan.why_plain}."

    def start_round(self, task: Task, batch_size: int, metric_start: Sequence[Any]) -> None:
        self._round = task, metric_start
        for loop, _ in self._sizes.values():
            loop.note_round(task, metric_start)

    def of_size(self, size: int) -> tuple[CompiledLoop, GraphRowFinder]:
        """Returns the loop and the row finder for batches of one size, and compiles them on first use."""
        if size not in self._sizes:
            with devices.apart(self.plan.model):
                self._sizes[size] = self._compile(size)
        return self._sizes[size]

    def _compile(self, size: int) -> tuple[CompiledLoop, GraphRowFinder]:
        try:
            plan = self._plan_of(size)
        except Untraceable as error:  # the client fails as it would on the plain loop
            raise (error.__cause__ or error) from None
        assert plan.step is not None
        loop = CompiledLoop(plan, *metrics.of_step(plan.model, plan.step))
        if _form(loop) != _form(self):
            raise ModelError(
                f"On a batch of {size} the step uses other weights, rows or metrics than on other batches, so its "
                'tables cannot stay sparse. Make it treat all sizes alike, or pass aggregation="dense".'
            )
        loop.handles = self.handles
        if self._round is not None:
            loop.note_round(*self._round)
        return loop, GraphRowFinder(plan, loop.columns)


def _form(loop: CompiledLoop) -> tuple[Any, ...]:
    """Returns what must be the same for two loops to take turns on one client."""
    plan = loop.plan
    tables = [(plan.positions(t), bool(t.hidden_ids), bool(t.why_dense), t.drawn, t.has_proxy_row) for t in plan.tables]
    variables = [(variable.shape.as_list(), variable.dtype) for variable in loop.graph.private]
    return tables, variables, loop.returned, loop.metrics.names, loop.metrics.size
