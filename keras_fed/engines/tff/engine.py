"""`engine="tff"`: the local engine's course of a round, with a TFF computation in place of its threads."""

from __future__ import annotations

import copy
import weakref
from collections.abc import Sequence

from keras_fed._backend import tff as tff_backend
from keras_fed.aggregation.choice import Rules
from keras_fed.client.trainer import ClientTrainer
from keras_fed.compiler.compiled_loop import CompiledLoop
from keras_fed.data.batching import ClientBatches
from keras_fed.engines.contract import Engine, Federation, Runner
from keras_fed.engines.local import LocalRunner
from keras_fed.engines.tff.loop import TFFLoop
from keras_fed.errors import ArgumentError, ModelError


class TFF(Engine):
    def __init__(self) -> None:
        tff_backend.library('engine="tff"')

    def _start(self, federation: Federation) -> Runner:
        options = federation.sites.main.options
        if options.recipe.has_local:
            raise ArgumentError(
                'engine="tff" cannot keep `local_weights`, since clients in TFF have no state. Use "local".'
            )
        if options.jit_compile is True:
            raise ArgumentError(
                'engine="tff" cannot do `jit_compile=True`: its executor runs plain graphs. Leave it out.'
            )
        return _TFFRunner(federation)


class _TFFRunner(LocalRunner):
    def __init__(self, federation: Federation) -> None:
        super().__init__(federation)
        self._loops: weakref.WeakKeyDictionary[ClientTrainer, TFFLoop] = weakref.WeakKeyDictionary()

    def _executing(self, worker: ClientTrainer, rules: Rules) -> ClientTrainer:
        if not isinstance(worker.loop, CompiledLoop):
            raise ModelError(f'engine="tff" needs the step as one graph, but {worker.plan.why_plain}. Use "local".')
        if worker not in self._loops:
            self._loops[worker] = TFFLoop(worker.plan, worker.loop, rules)
        through_tff = copy.copy(worker)
        through_tff.loop = self._loops[worker]
        return through_tff

    def _divide(self, worker: ClientTrainer, group: Sequence[ClientBatches]) -> tuple[list[list[ClientBatches]], int]:
        return [list(group)], 1

    def describe(self, worker: ClientTrainer) -> str:
        return "Each round is a computation on the executor of TensorFlow Federated."
