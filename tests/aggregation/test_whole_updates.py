"""Rules over whole updates, aggregators of one's own, and the statistics of updates."""

import numpy as np
import pytest
import scipy.optimize

import keras_fed as kf
from keras_fed.aggregation import Clipped, GeometricMedian, Krum
from keras_fed.errors import ArgumentError, RoundError
from tests import methods, papers
from tests.models import QUIET, first_weight, scalar, sgd, towards
from tests.papers import RATE, SIZES, START

COHORTS = [0, 1, 2, 3, 4], [0, 1, 2, 4], [1, 2, 3, 4]


def trained(aggregation, decay=0, cohorts=COHORTS, callbacks=()):
    fed = kf.FederatedModel.from_keras(papers.model(sgd(RATE, weight_decay=decay or None)), aggregation=aggregation)
    fit = {**papers.FIT, "rounds": len(cohorts), "client_sampler": lambda i, _: cohorts[i]}
    fed.fit(papers.clients(), verbose=0, callbacks=list(callbacks), **fit)
    return papers.vector(fed.model)


def krum(changes, faulty, keep):
    """Section 4 of Blanchard et al. (2017)."""
    distances = ((changes[:, None] - changes) ** 2).sum(axis=2)
    scores = [np.sort(np.delete(row, i))[: len(changes) - faulty - 2].sum() for i, row in enumerate(distances)]
    return changes[np.argsort(scores)[:keep]].mean(axis=0)


@pytest.mark.parametrize(
    "faulty, keep, decay, cohorts",
    [
        pytest.param(0, 1, 0, COHORTS, marks=pytest.mark.slow),
        (0, 2, 3.0, COHORTS),
        pytest.param(1, 1, 0, COHORTS[:1], marks=pytest.mark.slow),
    ],
)
def test_krum_is_its_paper(faulty, keep, decay, cohorts):
    expected = papers.rounds(lambda changes, _: krum(changes, faulty, keep), cohorts=cohorts, decay=decay)
    assert trained(Krum(faulty, keep), decay, cohorts) == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize("weighting, decay", [pytest.param("uniform", 0, marks=pytest.mark.slow), ("examples", 1.0)])
def test_the_geometric_median_has_the_least_sum_of_distances(weighting, decay):
    def least(changes, cohort):
        weights = np.take(SIZES, cohort) if weighting == "examples" else np.ones(len(cohort))
        return scipy.optimize.minimize(
            lambda z: weights @ np.linalg.norm(changes - z, axis=1), changes.mean(axis=0), tol=1e-12
        ).x

    expected = papers.rounds(least, cohorts=COHORTS, decay=decay)
    assert trained(GeometricMedian(weighting), decay) == pytest.approx(expected, abs=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("rule", [Krum(2), GeometricMedian()], ids=["krum", "geometric median"])
def test_they_hold_against_garbage_of_any_size(rule):
    fed = kf.FederatedModel.from_keras(scalar(), aggregation=rule)
    fed.fit([*map(towards, np.linspace(0.9, 1.1, 7)), towards(1e17), towards(*[3e5] * 30)], **QUIET)
    assert 0.9 < first_weight(fed.model)[0] < 1.1 and fed.plan[0].rule == rule.name


def test_krum_says_how_many_clients_it_needs():
    fed = kf.FederatedModel.from_keras(scalar(), aggregation=Krum(1))
    with pytest.raises(ArgumentError, match=r"Krum\(faulty=1, keep=1\) needs 5 clients in a round, but has 4"):
        fed.fit([towards(1)] * 9, clients_per_round=4)
    with pytest.raises(RoundError, match="needs 5 clients in a round, but has 4"):
        fed.fit([towards(1)] * 4 + [towards()], **QUIET)
    with pytest.raises(ArgumentError, match="cannot be named for a layer"):
        kf.FederatedModel.from_keras(papers.model(), aggregation={"table": Krum(1)})


def test_a_rule_of_ones_own_gets_clipped_updates_and_weights_by_id():
    class Watch(kf.aggregation.UpdateRule):
        def aggregate(self, updates, weight):
            assert weight == {"a": 1, "b": 2} and [update.norm() for update in updates.values()] == [1, 2]
            return updates["b"] - updates["a"]

    fed = kf.FederatedModel.from_keras(scalar(), aggregation=Clipped(Watch(), 2))
    fed.fit({"b": towards(9, 9), "a": towards(-1)}, **QUIET)
    assert first_weight(fed.model) == [3]


def test_an_aggregator_of_ones_own_has_state_and_metrics():
    fed = kf.FederatedModel.from_keras(scalar(), aggregation=methods.Slowing())
    history = fed.fit([towards(6), towards(10)], rounds=2, **QUIET).history
    assert history["seen"] == [2, 4] and first_weight(fed.model) == [5] and fed.plan[0].rule == "Slowing"


class Statistics(kf.callbacks.Callback):
    def transform_metrics(self, metrics, context):
        self.frame = context.updates


@pytest.mark.parametrize("decay", [pytest.param(0, marks=pytest.mark.slow), 2.0])
def test_the_context_has_each_norm_and_its_cosine_to_the_aggregate(decay):
    trained("mean", decay, COHORTS[1:2], [seen := Statistics()])
    changes = np.array([papers.local_sgd(START, i, decay=decay)[0] for i in COHORTS[1]])
    norms, mean = np.linalg.norm(changes, axis=1), papers.shares(COHORTS[1]) @ changes
    assert list(seen.frame.index) == COHORTS[1] and seen.frame["norm"].to_numpy() == pytest.approx(norms, abs=1e-5)
    assert seen.frame["cosine"].to_numpy() == pytest.approx(changes @ mean / norms / np.linalg.norm(mean), abs=1e-5)


def test_statistics_are_computed_only_when_asked_for_and_large_updates_kept_only_on_request(monkeypatch):
    class Other(kf.callbacks.Callback):
        def transform_metrics(self, metrics, context):
            return {**metrics, "worst": context.clients["loss"].max()}

    fed, seen = kf.FederatedModel.from_keras(scalar()), Statistics()
    with monkeypatch.context() as patch:
        patch.setattr("keras_fed.server.reports.inner_products", None)
        assert fed.fit([towards(2)], callbacks=[Other()], **QUIET).history["worst"] == [4]
    monkeypatch.setattr("keras_fed.fit.listeners._KEPT_UPDATE_BYTES", 1)
    with pytest.raises(ArgumentError, match="Set `needs_updates = True`"):
        fed.fit([towards(5)], callbacks=[seen], **QUIET)
    seen.needs_updates = True
    fed.fit([towards(5)], callbacks=[seen], **QUIET)
    assert seen.frame.loc[0].to_dict() == {"norm": 3, "cosine": 1}


def test_updates_are_not_kept_for_a_callback_that_does_not_name_them():
    def elsewhere(context):
        return context.updates

    class Indirect(kf.callbacks.Callback):
        def transform_metrics(self, metrics, context):
            metrics["norm"] = elsewhere(context)["norm"].max()

    class Late(kf.callbacks.Callback):
        def transform_metrics(self, metrics, context):
            metrics["norm"] = self.longest(context) if context.round else 0

        def longest(self, context):
            return context.updates["norm"].max()

    fed = kf.FederatedModel.from_keras(scalar(sgd(0.25)))
    with pytest.raises(ArgumentError, match=r"outside the callback's own methods. Set `needs_updates = True`"):
        fed.fit([towards(4)], callbacks=[Indirect()], **QUIET)
    assert fed.fit([towards(4)], rounds=2, callbacks=[Late()], **QUIET).history["norm"] == [0, 1]


def test_a_rule_that_drops_the_weight_decay_of_a_table_is_refused():
    class ByPosition(kf.aggregation.UpdateRule):
        def aggregate(self, updates, weight):
            return {key: change for key, change in updates[0].items() if isinstance(key, int)}

    with pytest.raises(ArgumentError, match=r"ByPosition returned .* without the key \('shrink', \d\)"):
        trained(ByPosition(), decay=1.0)


def test_a_rule_has_the_context_of_the_round_while_it_aggregates():
    class Watch(kf.aggregation.UpdateRule):
        def aggregate(self, updates, weight):
            seen.append((self.context.round, self.context.weights[0].trained))
            return updates[0]

    seen, rule = [], Watch()
    kf.FederatedModel.from_keras(scalar(), aggregation=rule).fit([towards(1)], rounds=2, **QUIET)
    assert seen == [(0, True), (1, True)] and not hasattr(rule, "context")


def test_a_class_as_a_rule_and_a_product_of_updates_are_refused_with_the_fix():
    with pytest.raises(TypeError, match=r"Pass an instance: Shortest\(...\)"):
        kf.FederatedModel.from_keras(scalar(), aggregation=methods.Shortest)
    update = kf.updates.Update({0: np.ones(2)})
    with pytest.raises(TypeError, match=r"only by a number, not by this Update. Use update.map"):
        update * update
