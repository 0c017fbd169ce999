"""Each rule against a dense NumPy statement of it."""

import functools

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import keras_fed as kf
from keras_fed.aggregation import Clipped, HeatCorrected, Mean, Median, RowMean, Rule, RuleContext, Sum, TrimmedMean
from keras_fed.core.rows import Entries, sum_by_sorting, sum_in_buffer
from keras_fed.errors import ArgumentError
from tests import reference
from tests.models import QUIET, first_weight, id_clients, lookup, pair, pooled, scalar, sgd, towards

HEAT = np.array([50.0, 60, 70, 80, 90, 100])


def trimmed(values):
    cut = len(values) // 5
    return np.sort(values, axis=0)[cut : len(values) - cut].mean(axis=0)


# Of one row: its number, its readers' changes and weights, and the cohort's weight.
STATEMENTS = {
    Mean(): lambda r, d, n, total: n @ d / total,
    RowMean(): lambda r, d, n, total: n @ d / n.sum(),
    Sum(): lambda r, d, n, total: d.sum(axis=0),
    HeatCorrected(): lambda r, d, n, total: n @ d / total * 100 / HEAT[r],
    Median(): lambda r, d, n, total: np.median(d, axis=0),
    TrimmedMean(): lambda r, d, n, total: trimmed(d),
}


@pytest.mark.parametrize("rule", STATEMENTS, ids=lambda rule: rule.name)
@given(st.integers(1, 12), st.integers(0, 10**6))
def test_partial_results_merged_in_any_grouping_equal_the_dense_statement(rule, clients, seed):
    rng = np.random.default_rng(seed)
    reads, changes, sizes = (
        rng.random((clients, 6)) < rng.random(),
        rng.normal(size=(clients, 6, 2)),
        rng.integers(1, 9, clients),
    )
    expected = np.zeros((6, 2))
    for row in np.flatnonzero(reads.any(axis=0)):
        expected[row] = STATEMENTS[rule](row, changes[reads[:, row], row], sizes[reads[:, row]], sizes.sum())

    for groups in np.zeros(clients), rng.integers(0, 4, clients):
        parts = []
        for group in np.unique(groups):
            client, row = np.nonzero(reads & (groups == group)[:, None])
            parts.append(rule.start_partial(Entries(row, changes[client, row], sizes[client].astype(float)), None, 6))
        cut, context = rng.integers(1, len(parts) + 1), RuleContext(sizes.sum(), HEAT, 100)
        ours = rule.finish_partials([*rule.merge_partials(parts[:cut]), *parts[cut:]], context)
        np.testing.assert_allclose(ours.to_dense(6), expected, atol=1e-12)


def test_the_buffer_and_sorted_ids_give_the_same_bits():
    rng = np.random.default_rng(0)
    part = Entries(rng.integers(0, 50, 90), rng.normal(size=(90, 3)).astype("float32"), rng.integers(1, 9, 90) * 1.0)
    reference.assert_same_bits(sum_in_buffer(part, part.weight, 60), sum_by_sorting(part, part.weight))


def test_a_table_travels_by_rows_however_many_are_read(capsys):
    fed = kf.FederatedModel.from_keras(lookup())
    for ids, said, bytes_up in (
        ([3], "read 10% of table/embeddings.", 8),
        (range(10), "read 100% of table/embeddings.", 80),
    ):
        assert fed.fit([pair(ids, ids)], verbose=0).history["upload_bytes"] == [bytes_up]
        fed.summary()
        assert said in " ".join(capsys.readouterr().out.split())


class Largest(Rule):
    def aggregate(self, rows, values, weight):
        moved, first = np.unique(rows, return_index=True)
        return moved, np.maximum.reduceat(values, first)


@pytest.mark.parametrize(
    "rule, row_1, row_2",
    [
        pytest.param(Mean("uniform"), 6 / 3, 3 / 3, marks=pytest.mark.slow),
        pytest.param(RowMean("uniform"), 3, 3, marks=pytest.mark.slow),
        ("sum", 6, 3),
        ("heat_corrected", 14 / 5 * 10 / 4, 3 / 5 * 10 / 6),
        pytest.param(HeatCorrected("uniform"), 6 / 3 * 4 / 2, 3 / 3 * 4 / 2, marks=pytest.mark.slow),
        ("median", 3, 3),
        (Largest(), 4, 3),
        (Clipped("sum", 2.5), 4.5, 2.5),
    ],
)
def test_rules_in_a_round(rule, row_1, row_2):
    """The last client takes no part, but has heat."""
    clients = [pair([1], [2]), pair([1] * 3, [4] * 3), pair([2], [3]), pair([2] * 5, [0] * 5)]
    fed = kf.FederatedModel.from_keras(lookup(), aggregation=rule)
    fed.fit(clients, client_sampler=lambda *_: [0, 1, 2], verbose=0)
    assert first_weight(fed.model)[:4] == pytest.approx([0, row_1, row_2, 0])


def test_heat_is_counted_once():
    loads = []
    clients = kf.Clients.from_function(range(5), lambda i: (loads.append(i), pair([i], [1]))[1])
    fed = kf.FederatedModel.from_keras(lookup(), aggregation="heat_corrected")
    for _ in range(2):
        fed.fit(clients, rounds=2, clients_per_round=1, verbose=0)
    assert len(loads) == 5 + 4


@pytest.mark.parametrize(
    "rule, holds", [pytest.param("median", True, marks=pytest.mark.slow), ("trimmed_mean", True), ("mean", False)]
)
def test_the_median_holds_against_a_fifth_of_garbage_and_the_mean_does_not(rule, holds):
    honest = [towards(label) for label in np.linspace(0.9, 1.1, 8)]
    fed = kf.FederatedModel.from_keras(scalar(), aggregation=rule)
    fed.fit([*honest, towards(1e6), towards(*[3e5] * 30)], rounds=3, verbose=0)
    assert (abs(first_weight(fed.model)[0] - 1) < 0.1) == holds


@pytest.mark.parametrize("decay", [pytest.param(None, marks=pytest.mark.slow), 2.0])
def test_clipping_bounds_the_whole_update_with_the_shrinkage_of_unread_rows(decay):
    optimizer = functools.partial(sgd, weight_decay=decay)
    model, clients = pooled(optimizer=optimizer()), id_clients()
    changes = reference.local_changes(model, clients, optimizer, batch_size=4)
    norms = np.array([np.sqrt(sum(np.square(part).sum() for part in change)) for change in changes])
    bound, sizes = np.median(norms), np.array([len(y) for _, y in clients])
    shares = sizes / sizes.sum() * np.minimum(1, bound / norms)
    expected = [w + np.tensordot(shares, same, 1) for w, *same in zip(model.get_weights(), *changes, strict=True)]
    kf.FederatedModel.from_keras(model, aggregation=Clipped("mean", bound)).fit(clients, batch_size=4, **QUIET)
    reference.assert_close(model.get_weights(), expected, 1e-6)


def test_what_a_rule_of_ones_own_returns_is_checked():
    class Twice(Rule):
        def aggregate(self, rows, values, weight):
            return rows, values

    fed = kf.FederatedModel.from_keras(lookup(), aggregation=Twice())
    with pytest.raises(ArgumentError, match=r"Twice must return.*each once.*\[1, 1\]"):
        fed.fit([pair([1], [1])] * 2, verbose=0)
    assert not first_weight(fed.model).any()
