"""The step that the plain loop calls on JAX: op by op, or compiled for each shape of batch."""

from __future__ import annotations

import collections
import contextlib
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import keras
import numpy as np

from keras_fed import keras_internals
from keras_fed.backends.common import batches as batch_forms
from keras_fed.backends.common.loops.checked_step import CheckedStep
from keras_fed.backends.common.loops.gradient_transform import Pairs
from keras_fed.backends.common.tracing import Untraceable, flat_logs, users_code
from keras_fed.backends.jax import batches
from keras_fed.plumbing.muting import muted


def runs_eagerly(model: keras.Model) -> bool:
    return bool(model.run_eagerly or jax.config.jax_disable_jit)


class JaxStep(CheckedStep):
    """The `PlainStep` of JAX. It hands the values of the model's variables to the stateless step, and assigns them."""

    _compiled: Callable[..., Any] | None = None
    _is_traceable = True  # until the first trace has failed
    _has_run = False

    def _list_variables(self) -> None:
        super()._list_variables()
        model = self._model
        self._read = [
            *self._variables,
            *keras_internals.loss_variables(model),
            *keras_internals.metric_variables(model),
        ]
        self._compiled = None

    def _keep(self, variable: Any) -> jax.Array:
        return variable.value

    def _keeps_optimizers(self) -> bool:
        return self._is_traced or super()._keeps_optimizers()

    @property
    def _is_traced(self) -> bool:
        return self._is_traceable and not self._eager and self._model.jit_compile

    def _run(self, arrays: Sequence[np.ndarray]) -> Mapping[str, Any]:
        if self._is_traced:
            try:
                with users_code():
                    return self._run_compiled(batches.padded_columns(self._signature, arrays))
            except Untraceable:
                self._is_traceable = self._has_run  # once it has run, only this batch is at fault
        logs = self._step(batches.from_arrays(self._signature, arrays))
        jax.effects_barrier()
        return logs

    def _run_compiled(self, columns: Mapping[str, Any]) -> Mapping[str, Any]:
        if self._compiled is None:
            held = [fresh.optimizer for fresh in self._optimizers.values()] + self._held_optimizers
            self._inputs = keras_internals.distinct([*self._read, *(v for each in held for v in each.variables)])
            self._compiled = jax.jit(self._pure_step)
        transform = self._transform
        of_algorithm = (transform.state, transform.round, self._examples) if transform else None
        logs, changed, carry = self._compiled([v.value for v in self._inputs], of_algorithm, columns)
        jax.effects_barrier()  # for `_report`
        for i, value in changed.items():
            self._inputs[i].assign(value)
        if transform:
            transform.state = carry
        self._has_run = True
        return logs

    def _pure_step(self, values: list[jax.Array], of_algorithm: Any, columns: Mapping[str, Any]) -> Any:
        """Takes a step from these values of all variables. Returns the logs, the values that change, and the carry.

        The variables themselves hold the values meanwhile, since one `StatelessScope` does not see those of another.
        """
        with keras_internals.holding(self._inputs, values), contextlib.ExitStack() as scopes:
            if self._transform:
                carry, round_index, size = of_algorithm
                scopes.enter_context(keras_internals.attributes(self._transform, state=carry, round=round_index))
                scopes.enter_context(keras_internals.attributes(self, _examples=size))
            logs = self._step(batch_forms.nest(self._signature, columns))
            changed = {i: v.value for i, v in enumerate(self._inputs) if v.value is not values[i]}
            numbers = collections.OrderedDict(item for item in logs.items() if not isinstance(item[1], str))
            return numbers, changed, self._transform and self._transform.state

    def _step(self, batch: Any) -> dict[str, Any]:
        groups = [self._model.trainable_variables, self._model.non_trainable_variables, self._model.metrics_variables]
        if self._training:
            groups.insert(2, self._optimizer.variables if self._optimizer else [])
        with (
            self._as_client_optimizers(),
            keras_internals.watching_take(self._check_ids),
            keras_internals.marking_labels(self._check_labels),
        ):
            state = tuple([variable.value for variable in group] for group in groups)
            logs, state = keras_internals.run_step(self._model, self._training, batch, state)
            for group, values in zip(groups, state, strict=True):
                for variable, value in zip(group, values, strict=True):
                    variable.assign(value)
        return flat_logs(logs)

    def _check_ids(self, table: Any, rows: int, ids: Any) -> None:
        """Notes ids out of range, for which JAX would return NaN."""
        whole = ids.astype(jnp.int32) if ids.dtype.itemsize < 4 else ids
        _report(functools.partial(self._note_ids, table, rows), ids, (whole >= rows) | (whole + rows < 0))

    def _check_labels(self, labels: Any, classes: int) -> Any:
        """Notes labels out of range, for which JAX's loss would be zero."""
        _report(functools.partial(self._note_labels, classes), labels, (labels < 0) | (labels >= classes))
        return labels

    def _intercept(self, optimizer: Any) -> Callable[[Pairs], None]:
        """A `LossScaleOptimizer` does not call `apply` on JAX, so its `stateless_apply` is intercepted."""
        if not keras_internals.is_loss_scaled(optimizer):
            return super()._intercept(optimizer)
        stock = optimizer.stateless_apply

        def step(optimizer_variables: Any, grads: Any, trainable_variables: Any) -> tuple[list[Any], list[Any]]:
            weights = keras_internals.built_for(optimizer)
            pairs = zip([*weights, *optimizer.variables], [*trainable_variables, *optimizer_variables], strict=True)
            with keras.StatelessScope(list(pairs)):
                self._on_gradients(list(zip(grads, weights, strict=True)))
                return [v.value for v in weights], [v.value for v in optimizer.variables]

        def apply(pairs: Pairs) -> None:
            weights, given = keras_internals.built_for(optimizer), {id(v): g for g, v in pairs}
            state, gradients = [v.value for v in optimizer.variables], [given.get(id(v)) for v in weights]
            with muted("Gradients do not exist"):
                values, state = stock(state, gradients, [v.value for v in weights])
            for variable, value in zip([*weights, *optimizer.variables], [*values, *state], strict=True):
                variable.assign(value)

        vars(optimizer)["stateless_apply"] = step
        return apply


def _report(note: Callable[[np.ndarray], Any], values: Any, wrong: Any) -> None:
    """Gives `note` the values if any is wrong. In a trace, that happens when the step runs."""
    if not isinstance(values, jax.core.Tracer):
        note(np.asarray(values))
        return
    report = functools.partial(jax.debug.callback, lambda values: note(np.asarray(values)) and None, values)
    jax.lax.cond(jnp.any(wrong), report, lambda: None)
