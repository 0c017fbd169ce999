import dp_accounting
import keras
import numpy as np
import pytest

import keras_fed as kf
from keras_fed.keras_internals import ops
from keras_fed.privacy import GaussianDP, RowSelection, row_selection
from keras_fed.privacy.ledger import Ledger
from keras_fed.privacy.secret_random import SecretRandom
from keras_fed.server.weights import table_memory
from tests.models import compiled, first_weight, lookup, pair, scalar, sgd, towards
from tests.privacy.test_gaussian_dp import KEY

# Under a multiplier of 1, rows 1 and 2 score 30 / sqrt(2), and row 3 scores 1, against a threshold of 3.72.
CLIENTS = [pair([1, 2], [1, 1])] * 30 + [pair([3], [1])]


def private(model, noise=2.0, selection=1.0, clip=1.0, key=KEY, **options):
    privacy = GaussianDP(clip, noise, 1e-5, select_rows=RowSelection(selection), key=key)
    return kf.FederatedModel.from_keras(model, privacy=privacy, **options)


def accounted(selections, rounds):
    accountant = dp_accounting.rdp.RdpAccountant()
    accountant.compose(dp_accounting.GaussianDpEvent(1.0), selections)
    return accountant.compose(dp_accounting.GaussianDpEvent(2.0), rounds).get_epsilon(1e-5)


def moved(model):
    return np.flatnonzero(first_weight(model)).tolist()


def epsilon_after(fed, clients=CLIENTS, **fit):
    return fed.fit(clients, verbose=0, **fit).history["epsilon"][-1]


def test_a_selection_is_one_gaussian_event_beside_the_rounds():
    ledger = Ledger()
    ledger.merge([["a", 0.01, 1, 1000]])
    assert kf.privacy.accountant.epsilon(ledger.rounds(), 1e-6) == pytest.approx(2.437, abs=1e-3)
    ledger.record(1, 5)
    assert kf.privacy.accountant.epsilon(ledger.rounds(), 1e-6) == pytest.approx(2.595, abs=1e-3)
    run = {"delta": 1e-6, "rate": 0.01, "rounds": 1000, "select_rows": RowSelection(5)}
    assert kf.privacy.noise_multiplier_for(2.595, **run) == pytest.approx(1, abs=1e-3)
    with pytest.raises(kf.errors.ArgumentError, match="alone costs"):
        kf.privacy.noise_multiplier_for(0.5, **run)


def test_a_clients_scores_have_norm_one_over_all_tables_whatever_it_names():
    candidates = {0: range(4), 1: range(2, 5)}
    reads = {
        0: row_selection.RowReaders(np.array([0, 0, 0, 3, -1, 4, 3]), np.array([0, 0, 0, 0, 0, 0, 2])),
        1: row_selection.RowReaders(np.array([1, 2, 4]), np.array([0, 0, 0])),
    }
    row_selection.add_scores(scores := row_selection.no_scores(candidates), candidates, reads, 3)
    assert scores[0].tolist() == [0.5, 0, 0, 1.5] and scores[1].tolist() == [0.5, 0, 0.5]


@pytest.mark.parametrize("score, share", [(0, 1e-4), (3.72 * 5, 0.5), (2.72 * 5, 0.1587)])
def test_every_score_gets_noise_and_passes_at_the_threshold(score, share):
    passed, is_noise = row_selection.select(np.full(10**6, score), 5.0, SecretRandom(bytes(32)))
    assert len(passed) == pytest.approx(share * 10**6, abs=4 * (share * 10**6) ** 0.5) and is_noise == (not score)


@pytest.mark.parametrize(
    "aggregation, eager",
    [
        ("auto", False),
        pytest.param("dense", False, marks=pytest.mark.slow),
        pytest.param("auto", True, marks=pytest.mark.slow),
    ],
)
def test_frozen_rows_and_their_shrinkage_are_left_out_before_clipping(aggregation, eager):
    """Decay takes each row to 0, and the step adds label less value. So rows 0 and 1 change by (3, -4), or (0, -4)."""
    model = lookup(4, run_eagerly=eager)
    model.set_weights([np.float32([[0], [4], [100], [7]])])
    fed = private(model, noise=0.0, client_optimizer=sgd(0.5, weight_decay=2.0), aggregation=aggregation)
    fed.fit([pair([0], [3])] * 15 + [pair([1], [4])] * 15 + [pair([3], [500])], verbose=0)
    assert first_weight(model) == pytest.approx([15 * 0.6 / 31, 4 - (15 * 0.8 + 15 + 1) / 31, 100, 7])
    assert first_weight(model)[2:].tolist() == [100, 7]


@pytest.mark.parametrize(
    "optimizer",
    [
        pytest.param(lambda: sgd(1.0, momentum=0.9), marks=pytest.mark.slow),
        keras.optimizers.Adam,
        pytest.param(kf.optimizers.LazyAdam, marks=pytest.mark.slow),
    ],
)
def test_frozen_rows_stay_under_a_server_optimizer_with_state(optimizer):
    fed = private(lookup(), server_optimizer=optimizer())
    fed.fit(CLIENTS, rounds=3, clients_per_round=0.05, verbose=0)
    assert moved(fed.model) == [1, 2]


def test_a_round_draws_noise_for_and_reads_only_the_selected_rows(monkeypatch):
    fed, sizes = private(lookup(10**5), selection=0.0, client_optimizer=sgd(weight_decay=0.1)), []
    fed.fit(CLIENTS, verbose=0)
    normal, rows = SecretRandom.normal, table_memory.GlobalRows.rows
    monkeypatch.setattr(SecretRandom, "normal", lambda *a: sizes.append(a[1:]) or normal(*a))
    monkeypatch.setattr(table_memory.GlobalRows, "rows", lambda *a: rows(*a) if len(a[2]) < 100 else 1 / 0)
    monkeypatch.delattr(table_memory.GlobalRows, "squared_norm")
    assert fed.fit(CLIENTS, verbose=0).history["num_failed"] == [0]
    assert sizes == [((3, 1), pytest.approx(2 / 31))] and moved(fed.model) == [1, 2, 3]


def test_rows_are_selected_once_through_undo_other_clients_and_loading(tmp_path, capsys):
    fed, others = private(lookup()), [pair([7], [1])] * 30
    with pytest.raises(ZeroDivisionError):
        epsilon_after(fed, callbacks=[kf.callbacks.MetricsTransform(lambda _: 1 / 0)])
    assert not moved(fed.model)
    fed.save(tmp_path / "run.kfed")
    assert epsilon_after(fed, others) == pytest.approx(accounted(1, 2)) and moved(fed.model) == [1, 2]
    loaded = kf.FederatedModel.load(tmp_path / "run.kfed")
    assert epsilon_after(loaded, others) == pytest.approx(accounted(1, 3)) and moved(loaded.model) == [1, 2]
    fed.summary()
    assert "2 of the 10 rows" in capsys.readouterr().out


@pytest.mark.slow
def test_a_selection_that_a_crash_loses_still_counts_and_a_saved_one_is_resumed(tmp_path):
    crash = kf.callbacks.MetricsTransform(lambda _: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        epsilon_after(private(lookup()), callbacks=[crash, kf.callbacks.Checkpoint(tmp_path)])
    for rounds in 1, 2:
        epsilon = epsilon_after(private(lookup()), rounds=rounds, callbacks=[kf.callbacks.Checkpoint(tmp_path)])
        assert epsilon == pytest.approx(accounted(2, 1 + rounds))
    with pytest.raises(kf.errors.CheckpointError, match="privacy"):
        epsilon_after(private(lookup(), selection=2.0), rounds=2, callbacks=[kf.callbacks.Checkpoint(tmp_path)])


def test_a_grown_table_has_a_counted_selection_among_its_new_rows_alone(tmp_path):
    epsilon_after(fed := private(lookup()))
    fed.save(tmp_path / "run.kfed")
    grown = kf.FederatedModel.load(tmp_path / "run.kfed", model=lookup(14), grow=True)
    assert epsilon_after(grown, [pair([7, 12], [1, 1])] * 30, rounds=2) == pytest.approx(accounted(2, 3))
    assert moved(grown.model) == [1, 2, 12]


@pytest.mark.slow
def test_a_table_that_a_callback_unfreezes_is_selected_then():
    ids, table = keras.Input((), dtype="int32"), keras.layers.Embedding(10, 1, embeddings_initializer="zeros")
    model = compiled(keras.Model(ids, keras.layers.Dense(1)(table(ids))))
    table.trainable = False
    thaw = keras.callbacks.LambdaCallback(on_epoch_end=lambda *_: setattr(table, "trainable", True))
    assert epsilon_after(private(model), rounds=3, callbacks=[thaw]) == pytest.approx(accounted(1, 3))
    assert np.flatnonzero(table.get_weights()[0]).tolist() == [1, 2]


class Chained(keras.Model):
    """Its second table is looked up by what the first has learnt."""

    def __init__(self):
        super().__init__()
        self.tables = [keras.layers.Embedding(10, 1, embeddings_initializer="zeros") for _ in range(2)]

    def call(self, ids):
        first = self.tables[0](ids)
        return first + self.tables[1](ops.cast(first[:, 0] > 0, "int32"))


def test_a_table_whose_ids_are_unknown_gets_noise_on_every_row(capsys):
    epsilon_after(fed := private(compiled(Chained())))
    assert [np.count_nonzero(table) for table in fed.model.get_weights()] == [2, 10]
    fed.summary()
    assert "All rows of" in capsys.readouterr().out


@pytest.mark.parametrize(
    "options", [{}, pytest.param({"server_optimizer": "adam", "aggregation": "dense"}, marks=pytest.mark.slow)]
)
def test_too_few_readers_give_a_warning_and_a_frozen_table(options):
    with pytest.warns(kf.errors.SettingWarning, match="kept 0 of 10 rows"):
        fed = private(lookup(), selection=5.0, client_optimizer=sgd(weight_decay=0.1), **options)
        epsilon_after(fed, [pair([i % 10], [1]) for i in range(20)])
    assert not moved(fed.model)


def test_what_cannot_take_effect_is_refused_before_anything_is_spent():
    with pytest.raises(kf.errors.ModelError, match="needs an embedding table"):
        private(scalar()).fit([towards(1)], verbose=0)
    for optimizer, cause in (sgd(1.0, weight_decay=0.1), "weight decay"), ("ftrl", "Ftrl"):
        with pytest.raises(kf.errors.ArgumentError, match=f"{cause} would move them"):
            epsilon_after(fed := private(lookup(), server_optimizer=optimizer))
        assert not fed._server.records.ledger.rounds()
    with pytest.raises(kf.errors.ArgumentError, match=r"more than 186 readers .* only 31 clients"):
        epsilon_after(private(lookup(), selection=50.0))
    with pytest.raises(kf.errors.ArgumentTypeError, match="RowSelection"):
        GaussianDP(1.0, 1.0, 1e-5, select_rows=True)
