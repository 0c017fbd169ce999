"""The type of `Callback.fed`."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, Protocol

from keras_fed.core.run import Run

if TYPE_CHECKING:
    import numpy as np
    import pandas as pd

    from keras_fed.data.clients import Clients
    from keras_fed.server.summary import PlanEntry

    ClientsLike = Clients | Mapping[Any, Any] | Sequence[Any]


class Federation(Run, Protocol):
    """The members of `kf.FederatedModel` that a callback can use while a call runs. That class documents them.

    `model.py` imports the callbacks, so they cannot import it. mypy checks that the two agree where `fit` hands the
    federation to the callbacks.
    """

    @property
    def plan(self) -> list[PlanEntry]: ...

    def summary(self) -> None: ...

    def evaluate(
        self, clients: ClientsLike, *, batch_size: int | str = 32, callbacks: Any = None, verbose: int | str = "auto"
    ) -> dict[str, Any]: ...

    def evaluate_clients(self, clients: ClientsLike, *, batch_size: int | str = 32) -> pd.DataFrame: ...

    def reconstruct(
        self,
        clients: ClientsLike,
        *,
        local_epochs: int = 1,
        batch_size: int | str = 32,
        shuffle: bool = True,
        verbose: int | str = "auto",
    ) -> dict[str, Any]: ...

    def predict(self, x: Any, *, client: Any = None, **kwargs: Any) -> Any: ...

    def get_local_weights(self, client: Any) -> list[np.ndarray]: ...

    def set_local_weights(self, client: Any, weights: Sequence[Any]) -> None: ...

    def save(self, path: str | os.PathLike[str]) -> None: ...

    def export(
        self,
        path: str | os.PathLike[str],
        format: str = "tf_saved_model",
        *,
        client: Any = None,
        quantize: str | None = None,
        batch_size: int | None = None,
    ) -> None: ...
