"""The step that the plain loop calls on PyTorch."""

from __future__ import annotations

import contextlib
import inspect
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import keras
import numpy as np
import torch

from keras_fed import keras_internals
from keras_fed.algorithms.algorithm import overrides
from keras_fed.backends.common.loops.checked_step import CheckedStep
from keras_fed.backends.common.tracing import flat_logs
from keras_fed.backends.torch import batches
from keras_fed.errors import ModelError


def runs_eagerly(model: keras.Model) -> bool:
    return bool(model.run_eagerly)


@contextlib.contextmanager
def seeded(seed: int) -> Iterator[None]:
    """Has PyTorch's own generators, from which unseeded dropout draws, follow a client's seed until the block ends."""
    if torch.accelerator.is_available():
        with torch.random.fork_rng(range(torch.accelerator.device_count())):
            torch.manual_seed(seed >> 32)
            yield
        return
    state = torch.default_generator.get_state()
    torch.default_generator.manual_seed(seed >> 32)
    try:
        yield
    finally:
        torch.default_generator.set_state(state)


class TorchStep(CheckedStep):
    """The `PlainStep` of PyTorch. A client works on copies of the parameters' memory, which it changes in place."""

    def _list_variables(self) -> None:
        super()._list_variables()
        # Keras does not tell PyTorch of the layers in a list, so each layer is asked.
        modules = (module for layer in keras_internals.layers(self._model) for module in layer.modules())
        self._modules = list({id(module): module for module in modules}.values())
        known = {id(keras_internals.raw_value(v)) for v in (*self._model.variables, *self._weights)}
        self._untracked = [
            (module, name, tensor)
            for module in self._modules
            if not isinstance(module, torch.nn.ParameterDict)
            for listing in (torch.nn.Module.named_buffers, torch.nn.Module.named_parameters)
            for name, tensor in listing(module, recurse=False)
            if id(tensor) not in known
        ]

    def _keep(self, variable: Any) -> torch.Tensor:
        parameter = variable.value
        kept, parameter.data, parameter.grad = parameter.data, parameter.data.clone(), None
        return kept

    def _put_back(self, variable: Any, kept: torch.Tensor) -> None:
        variable.value.data, variable.value.grad = kept, None

    def _run(self, arrays: Sequence[np.ndarray]) -> Mapping[str, Any]:
        with self._as_client_optimizers(), keras_internals.watching_take(self._check_ids):
            batch = batches.from_arrays(self._signature, arrays)
            with torch.set_grad_enabled(self._training):
                return flat_logs(keras_internals.run_step(self._model, self._training, batch))

    def _check_ids(self, table: Any, rows: int, ids: Any) -> None:
        """Ends the step at an id out of range. PyTorch's own error lacks the id, and makes a GPU unusable."""
        if self._note_ids(table, rows, keras.ops.convert_to_numpy(ids).astype(np.int64)):
            raise IndexError("an id is out of range")

    @contextlib.contextmanager
    def _lent(self, seed: int) -> Iterator[None]:
        modes = [module.training for module in self._modules]
        untracked = [tensor.detach().clone() for _, _, tensor in self._untracked]
        try:
            for module in self._modules:
                vars(module)["training"] = self._training
            with super()._lent(seed), seeded(seed), keras_internals.attributes(self._model, **self._torch_optimizers()):
                yield
        finally:
            for module, mode in zip(self._modules, modes, strict=True):
                vars(module)["training"] = mode
            written = self._restore_untracked(untracked)
        if written:
            raise ModelError(
                f"The step changes the PyTorch tensor {written[0]}, which is not among model.weights, so clients "
                "could not share what it learns. Keep that state in a Keras weight, as "
                "keras.layers.BatchNormalization does, or set track_running_stats=False."
            )

    def _restore_untracked(self, values: Sequence[torch.Tensor]) -> list[str]:
        """Restores the buffers and parameters that are no weights. Returns the names of those that had changed."""
        written = []
        for (module, name, tensor), value in zip(self._untracked, values, strict=True):
            if not torch.equal(getattr(module, name), value):
                tensor.data, tensor.grad = value, None
                setattr(module, name, tensor)
                written.append(f"{type(module).__name__}.{name}")
        return written

    def _torch_optimizers(self) -> dict[str, torch.optim.Optimizer]:
        """Returns, by attribute, a copy without state of each `torch.optim` optimizer that the model holds."""
        copies = {}
        for name, held in vars(self._model).items() if self._training else ():
            if not isinstance(held, torch.optim.Optimizer):
                continue
            algorithm = self._config.algorithm
            if self._config.only_local or overrides(algorithm, "gradients", "last_gradients", "end"):
                raise ModelError(
                    f"{'reconstruct' if self._config.only_local else type(algorithm).__name__} acts through "
                    f"model.optimizer, but the model keeps the PyTorch optimizer {name!r}. Train with model.optimizer."
                )
            settings = {k: v for k, v in held.defaults.items() if k in inspect.signature(type(held)).parameters}
            copies[name] = type(held)([dict(group) for group in held.param_groups], **settings)
        return copies
