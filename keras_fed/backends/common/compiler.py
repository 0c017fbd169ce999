"""Chooses the loop that runs a model's step, from what a backend finds out about that step."""

from __future__ import annotations

import dataclasses
import functools
import inspect
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import keras
import numpy as np

from keras_fed import backends, keras_internals
from keras_fed.backends.common import batches, dense_tables, diagnostics, metrics
from keras_fed.backends.common.loops.plain_step import PlainStep
from keras_fed.backends.common.plain_loop import PlainLoop
from keras_fed.backends.common.plan import ModelPlan, plan_from_analysis, plan_without_analysis
from keras_fed.backends.common.row_finder import RowFinder
from keras_fed.backends.common.sparsity import StepAnalysis
from keras_fed.backends.common.tracing import HiddenUpdate, Untraceable
from keras_fed.backends.config import Config
from keras_fed.backends.contract import Loop, Program
from keras_fed.data.batches.client_batches import ClientBatches
from keras_fed.data.batches.packed_batches import PackedBatches
from keras_fed.data.batches.signature import Signature
from keras_fed.keras_internals import preprocessing
from keras_fed.plumbing.muting import muted

_EAGER = "run_eagerly is on, which runs the step on whole weights"

Sample = Sequence[np.ndarray] | None  # the arrays of one batch, if there is data


@dataclasses.dataclass(frozen=True)
class LoopChoice:
    """Makes programs and plans, as the contract's `Compiler` does, from the parts that a backend supplies.

    Attributes:
        analyse: Takes the model, the signature, whether it trains, the config and a `Sample`. It traces the step, or
            raises `Untraceable`. The analysis has a flow `graph`, and its `step` has the `logs` of `MetricState`.
        finder: Makes the row finder for a plan and the columns that its loop uses.
        loop: Makes the loop for a step that was traced.
    """

    plain_step: Callable[[keras.Model, Signature, bool, Config], PlainStep]
    analyse: Callable[..., StepAnalysis]
    finder: Callable[[ModelPlan, Sequence[str]], RowFinder]
    loop: Callable[..., Loop]

    def compile_program(
        self, model: keras.Model, config: Config, signature: Signature, training: bool, samples: Sequence[ClientBatches]
    ) -> Program:
        """Compiles the model's step. If tracing fails, the step is tried on a batch of `samples`."""

        def on_a_batch(function: Callable[[PackedBatches], Any]) -> Any:
            try:
                return diagnostics.on_any(
                    samples[:8], lambda c: function(PackedBatches.pack([c.first_batch()], signature, signature.specs))
                )
            except diagnostics.AllFailed as failed:
                raise diagnostics.explain(samples[0], failed.first) from failed.first

        sample, size = on_a_batch(lambda b: self._prepare(model, signature, b.arrays(0))), samples[0].first_batch().size
        plan, why_plain = self._plan(model, config, signature, training, sample, int(size))
        if plan is not None and (not plan.why_plain or plan.sparse_tables()):
            return self._traced_program(plan)
        step = self.plain_step(model, signature, training, config)
        logs = on_a_batch(step.try_out)
        plan = plan or plan_without_analysis(model, signature, training, config, str(why_plain))
        dense_tables.check(plan, functools.partial(self._plan_of_evaluation, model, config, signature, sample))
        state = metrics.of_model(model, logs)
        return Program(plan, state, functools.partial(PlainLoop, plan, state, step), self.finder)

    def plan_without_data(
        self, model: keras.Model, config: Config, signatures: Iterable[Signature]
    ) -> ModelPlan | None:
        """Returns the plan for training on the first of these kinds of batch that the model takes."""
        for signature in signatures:
            if backends.active().compiler.runs_eagerly(model) and not config.needs_tables:
                return plan_without_analysis(model, signature, True, config, _EAGER)
            if not _succeeds(functools.partial(self._prepare, model, signature, None)):
                continue
            if (plan := self._plan(model, config, signature, True, None, 1)[0]) is not None:
                return plan
        return None

    def accepts(self, model: keras.Model, signature: Signature) -> bool:
        """Whether the model can be called on these inputs. The call builds an unbuilt model."""
        with muted():
            return _succeeds(functools.partial(self._call, model, signature))

    def _call(self, model: keras.Model, signature: Signature) -> None:
        _build_moments(model, signature)
        keras_internals.call_abstractly(model, keras.utils.unpack_x_y_sample_weight(batches.symbolic(signature))[0])

    def _prepare(self, model: keras.Model, signature: Signature, sample: Sample) -> Sample:
        """Builds the model as `model.fit` does before its first step. Returns the sample."""
        batches.check_kinds(signature)
        _build_moments(model, signature)
        keras_internals.build_for(model, batch := batches.symbolic(signature, sample))
        if keras.backend.backend() == "jax" and _lacks_loss(model, keras.utils.unpack_x_y_sample_weight(batch)[0]):
            raise diagnostics.no_loss()  # on JAX, Keras would train on a loss of zero
        return sample

    def _traced_program(self, plan: ModelPlan) -> Program:
        analysis: Any = plan.analysis
        state = metrics.of_model(plan.model, plan.step.logs, analysis.graph)
        return Program(plan, state, functools.partial(self.loop, plan, state), self.finder)

    def _plan(
        self, model: keras.Model, config: Config, signature: Signature, training: bool, sample: Sample, size: int
    ) -> tuple[ModelPlan | None, str | None]:
        """Returns the plan, or None if the step cannot be traced, and any reason to use the plain loop."""
        why_plain = _EAGER if backends.active().compiler.runs_eagerly(model) else None
        if why_plain and not config.needs_tables:
            return None, why_plain
        try:
            return self._analysed(model, config, signature, training, why_plain, sample), why_plain
        except Untraceable as error:
            if why_plain:
                return None, why_plain
            may_need_size = not isinstance(error, HiddenUpdate)
            return self._untraced(model, config, signature, training, size if may_need_size else None, str(error))

    def _untraced(
        self, model: keras.Model, config: Config, signature: Signature, training: bool, size: int | None, error: str
    ) -> tuple[ModelPlan | None, str]:
        """Returns what `_plan` does after a failed trace. Unless `size` is None, knowing that batch size may help."""
        return None, f"the step could not be traced ({error})"

    def _analysed(
        self,
        model: keras.Model,
        config: Config,
        signature: Signature,
        training: bool,
        why_plain: str | None,
        sample: Any,
    ) -> ModelPlan:
        analysis = self.analyse(model, signature, training, config, sample)
        # A trace of JAX holds the state of any other optimizer as constants, so it cannot show that one is used.
        is_blind = training and keras.backend.backend() == "jax" and keras_internals.overrides(model, "train_step")
        for name, optimizer in keras_internals.other_optimizers(model).items():
            if is_blind or any(map(analysis.changes, keras_internals.optimizer_variables(optimizer))):
                why_plain = why_plain or f"the step uses the optimizer {name!r} and not model.optimizer"
        return plan_from_analysis(model, signature, analysis, training, config, why_plain)

    def _plan_of_evaluation(
        self, model: keras.Model, config: Config, signature: Signature, sample: Sample
    ) -> ModelPlan | None:
        try:
            analysis = self.analyse(model, signature, False, config, sample)
        except Untraceable:
            return None
        return plan_from_analysis(model, signature, analysis, False, config)


def _build_moments(model: keras.Model, signature: Signature) -> None:
    """Builds the `Normalization` layers outside of any trace, whose tensors they would keep."""
    if preprocessing.has_unbuilt_normalization(model):
        backends.active().probes.output_lengths(model, signature, {})


def _lacks_loss(model: keras.Model, inputs: Any) -> bool:
    """Returns whether neither `compile`, nor a method of the user's, nor any layer gives the model a loss."""
    has_own = any(keras_internals.overrides(model, name) for name in ("compute_loss", "train_step", "test_step"))
    if has_own or getattr(model, "loss", None) is not None:
        return False

    def losses(x: Any) -> list[Any]:
        mode = {"training": True} if "training" in inspect.signature(model.call).parameters else {}
        state = model.trainable_variables, model.non_trainable_variables
        return model.stateless_call(*state, x, return_losses=True, **mode)[2]

    return not keras_internals.call_abstractly(losses, inputs)


def _succeeds(function: Callable[[], Any]) -> bool:
    try:
        function()
    except MemoryError:
        raise
    except Exception:
        return False
    return True
