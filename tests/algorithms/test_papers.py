"""Algorithms against their papers, with partial participation and unequal clients."""

import keras
import numpy as np
import pytest

import keras_fed as kf
from keras_fed.algorithms import FedNova, Scaffold
from tests import methods, papers
from tests.models import sgd
from tests.papers import COHORTS, RATE, ROWS, SIZES, START, local_sgd, shares


def trained(algorithm, optimizer=None, eager=False, **options):
    fed = kf.FederatedModel.from_keras(papers.model(optimizer, run_eagerly=eager), algorithm=algorithm, **options)
    fed.history = fed.fit(papers.clients(), verbose=0, **papers.FIT).history
    return fed


def table_of(fed):
    return next(entry for entry in fed.plan if entry.shape == (ROWS, 1))


def scaffold(corrected=1, uniform=False, **settings):
    """Algorithm 1 of Karimireddy et al. (2020), with option II. Clients not yet seen have the mean size."""
    x, c, c_i, seen = START.copy(), np.zeros(ROWS + 1), np.zeros((len(SIZES), ROWS + 1)), []
    for cohort in COHORTS:
        dy = []
        for i in cohort:
            change, steps = local_sgd(x, i, lambda _, drift=corrected * (c - c_i[i]): drift, **settings)
            dy.append(change)
            c_i[i] += -c - change / (steps * RATE)
        x = x + (np.mean(dy, axis=0) if uniform else shares(cohort) @ dy)
        seen = sorted({*seen, *cohort})
        c = c_i.mean(axis=0) if uniform else shares(seen) @ c_i[seen] * len(seen) / len(SIZES)
    return x


@pytest.mark.parametrize("eager", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_scaffold_is_its_paper_and_sends_tables_whole(eager):
    fed = trained(Scaffold(), eager=eager, aggregation=kf.aggregation.Mean("uniform"))
    assert papers.vector(fed.model) == pytest.approx(scaffold(uniform=True), abs=1e-5)
    assert not table_of(fed).sparse and "Scaffold can move rows that are not read" in table_of(fed).reason
    numbers = [fed.history[name][0] / 3 / 4 for name in ("upload_bytes", "download_bytes")]
    assert numbers == [2 * (ROWS + 1) + 3, 2 * (ROWS + 1) + 2]  # with those by which the mean is kept


@pytest.mark.parametrize("aggregation", ["auto", pytest.param("dense", marks=pytest.mark.slow)])
def test_scaffold_can_leave_tables_sparse_and_uncorrected(aggregation):
    fed = trained(Scaffold(correct_tables=False), sgd(RATE, momentum=0.5), aggregation=aggregation)
    expected = scaffold(corrected=np.arange(ROWS + 1) == ROWS, momentum=0.5)
    assert papers.vector(fed.model) == pytest.approx(expected, abs=1e-5)
    assert table_of(fed).sparse == (aggregation == "auto")


@pytest.mark.parametrize(
    "settings",
    [
        pytest.param({}, marks=pytest.mark.slow),
        pytest.param({"momentum": 0.9}, marks=pytest.mark.slow),
        {"momentum": 0.5, "nesterov": True},
        pytest.param({"decay": 0.3}, marks=pytest.mark.slow),
    ],
    ids=str,
)
def test_fednova_is_its_paper_and_keeps_tables_sparse(settings):
    """Equation 11 of Wang et al. (2020)."""
    x = START.copy()
    for cohort in COHORTS:
        changes, a = map(np.array, zip(*(local_sgd(x, i, **settings) for i in cohort), strict=True))
        x = x + (shares(cohort) @ a) * (shares(cohort) @ (changes / a[:, None]))
    fed = trained(FedNova(), sgd(RATE, **{"weight_decay" if k == "decay" else k: v for k, v in settings.items()}))
    assert papers.vector(fed.model) == pytest.approx(x, abs=2e-5) and table_of(fed).sparse


@pytest.mark.parametrize("eager", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_an_algorithm_of_ones_own_is_its_paper(eager):
    x, h, g, alpha = START.copy(), 0, np.zeros((len(SIZES), ROWS + 1)), 0.3
    for cohort in COHORTS:
        changes = np.array([local_sgd(x, i, lambda w, i=i, x=x: alpha * (w - x) - g[i])[0] for i in cohort])
        g[cohort] -= alpha * changes
        h = h - alpha * changes.sum(axis=0) / len(SIZES)
        x = x + changes.mean(axis=0) - h / alpha
    fed = trained(methods.FedDyn(alpha), eager=eager, aggregation=kf.aggregation.Mean("uniform"))
    assert papers.vector(fed.model) == pytest.approx(x, abs=1e-5) and not table_of(fed).sparse


@pytest.mark.parametrize("algorithm", [Scaffold(), FedNova()], ids=repr)
def test_algorithms_that_count_steps_refuse_other_optimizers(algorithm):
    with pytest.raises(
        kf.errors.ArgumentError, match=rf"{type(algorithm).__name__} .* is Adam\. Use keras.optimizers.SGD"
    ):
        trained(algorithm, keras.optimizers.Adam())


def test_scaffold_refuses_rules_that_go_by_readers_unless_tables_are_uncorrected():
    with pytest.raises(kf.errors.ModelError, match=r"'row_mean' goes by the readers.*correct_tables=False"):
        trained(Scaffold(), aggregation="row_mean")
    assert table_of(trained(Scaffold(correct_tables=False), aggregation="row_mean")).rule == "row_mean"
