"""`LazyAdam` with moments for only the rows that have moved gives what it gives with whole ones."""

import numpy as np
import pytest

import keras_fed as kf
from keras_fed.server.weights import lazy_moments
from tests import reference
from tests.models import QUIET, id_clients, keras3_only, pooled

ROWS = 1000


def run(by_row, monkeypatch, tmp_path, **settings):
    """With a round that is taken back, a save and a load, and a change of settings."""
    monkeypatch.setattr(lazy_moments, "_MIN_BYTES", 0 if by_row else 2**40)
    model, clients = pooled(rows=ROWS), id_clients()
    model.set_weights([np.random.default_rng(0).normal(size=w.shape) for w in model.get_weights()])
    fed = kf.FederatedModel.from_keras(model, server_optimizer=kf.optimizers.LazyAdam(0.1, **settings))
    in_turn = {"client_sampler": lambda number, ids: [number % 3], **QUIET}
    fed.fit(clients, **in_turn)
    with pytest.raises(ZeroDivisionError):
        fed.fit(clients, callbacks=[kf.callbacks.MetricsTransform(lambda metrics: 1 / 0)], **in_turn)
    fed.fit(clients, **in_turn)
    fed.save(tmp_path / "run.kfed")
    monkeypatch.setattr(lazy_moments, "_MIN_BYTES", 0)  # whole moments, as older checkpoints have, stay whole
    fed = kf.FederatedModel.load(tmp_path / "run.kfed")
    fed.fit(clients, rounds=2, **in_turn)
    fed._server.optimizer.given.beta_1 = 0.5
    fed.fit(clients, rounds=2, **in_turn)
    return fed.model.get_weights(), [
        len(slot.numpy()) for slot in fed._server.optimizer._built.slots() if slot.shape[1:] == (4,)
    ]


@pytest.mark.slow
@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"amsgrad": True, "global_clipnorm": 0.01, "weight_decay": 0.1},
        pytest.param({"gradient_accumulation_steps": 2}, marks=keras3_only),
    ],
)
def test_moments_by_row_equal_whole_ones(settings, monkeypatch, tmp_path):
    ours, lengths = run(True, monkeypatch, tmp_path, **settings)
    theirs, whole = run(False, monkeypatch, tmp_path, **settings)
    reference.assert_close(ours, theirs, 1e-7)
    assert set(whole) == {ROWS} and sorted(lengths)[1] <= 20  # clients read 15 rows
