"""`engine="tff"`: the local engine's course of a round, with a TFF computation in place of its threads."""

from __future__ import annotations

import copy
import weakref
from collections.abc import Sequence

from keras_fed.aggregation import Aggregator, Mean, PerWeight
from keras_fed.algorithms import payloads
from keras_fed.algorithms.algorithm import overrides
from keras_fed.backends.contract import Program
from keras_fed.backends.tensorflow.loops.compiled_loop import CompiledLoop
from keras_fed.client.trainer import ClientTrainer
from keras_fed.client.trainer_cache import TrainerCache
from keras_fed.data.batches.batching import ClientBatches
from keras_fed.engines.contract import Engine, Job, Runner
from keras_fed.engines.local import LocalRunner
from keras_fed.engines.tff.loop import TFFLoop
from keras_fed.errors import ArgumentError, ModelError
from keras_fed.tff import _internals as tff_backend


class TFF(Engine):
    """The engine that runs clients on the executor of TensorFlow Federated."""

    def __init__(self) -> None:
        tff_backend.library('engine="tff"')

    def _start(self, cache: TrainerCache) -> Runner:
        config = cache.config
        if config.local:
            raise ArgumentError(
                'engine="tff" cannot keep `local_weights`, since clients in TFF have no state. Use "local".'
            )
        if payloads.declared(config.algorithm) or overrides(config.algorithm, "end"):
            raise ArgumentError(
                f'engine="tff" cannot run {type(config.algorithm).__name__}, since its clients exchange only weights '
                'and their changes. Use "local".'
            )
        if config.jit_compile is True:
            raise ArgumentError(
                'engine="tff" cannot do `jit_compile=True`: its executor runs plain graphs. Leave it out.'
            )
        return _TFFRunner(cache)


class _TFFRunner(LocalRunner):
    """The local runner, with a `TFFLoop` in place of the compiled one."""

    def __init__(self, cache: TrainerCache) -> None:
        super().__init__(cache)
        self._loops: weakref.WeakKeyDictionary[ClientTrainer, dict[bool, TFFLoop]] = weakref.WeakKeyDictionary()

    def _executing(
        self, trainer: ClientTrainer, group: Sequence[ClientBatches], aggregator: Aggregator, job: Job
    ) -> ClientTrainer:
        if trainer.plan.why_plain or not isinstance(trainer.loop, CompiledLoop):
            raise ModelError(f'engine="tff" needs the step as one graph, but {trainer.plan.why_plain}. Use "local".')
        needs_each = bool(job.task.transforms or job.details.update_bytes)
        loops = self._loops.setdefault(trainer, {})
        if needs_each not in loops:
            loops[needs_each] = TFFLoop(
                trainer.plan, trainer.loop, {} if needs_each else _averaged(trainer, aggregator)
            )
        through_tff = copy.copy(trainer)
        through_tff.loop = loops[needs_each]
        return through_tff

    def _divide(self, trainer: ClientTrainer, group: Sequence[ClientBatches]) -> tuple[list[list[ClientBatches]], int]:
        return [list(group)], 1

    def describe(self, program: Program) -> str:
        return "Each round is a computation on the executor of TensorFlow Federated."


def _averaged(trainer: ClientTrainer, aggregator: Aggregator) -> dict[int, str]:
    """The dense weights of which only the mean need come back, each with its weighting."""
    rules = aggregator.rules if type(aggregator) is PerWeight else {}
    return {i: rule.weighting for i, rule in rules.items() if type(rule) is Mean and not trainer.plan.weights[i].sparse}
