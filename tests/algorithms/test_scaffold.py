"""SCAFFOLD ends at the optimum of those who take part, whatever becomes of the others."""

import keras
import numpy as np
import pytest

import keras_fed as kf
from keras_fed.aggregation import Clipped, Krum, Mean
from keras_fed.algorithms import FedNova, Scaffold
from keras_fed.errors import ArgumentError, ClientWarning
from keras_fed.updates import Clip, GaussianNoise
from tests import methods, papers
from tests.engines.http.stores import serving
from tests.models import QUIET, first_weight, scalar, sgd

FULL = {"local_steps": 4, "batch_size": "all", **QUIET}


def site(size, x, optimum):
    """Its loss has the curvature `2 * x**2`. Where those differ, FedAvg misses the joint optimum."""
    return np.full((size, 1), x, "float32"), np.full((size, 1), x * optimum, "float32")


SITES = {"a": site(40, 1.0, 1.0), "b": site(20, 1.5, -2.0), "c": site(24, 0.5, 8.0), "d": site(30, 1.2, 4.0)}


def optimum(sites, uniform=False):
    """By least squares, in which an example counts once, or with `uniform` a site does."""
    scaled = [np.hstack(site) / len(site[0]) ** (uniform / 2) for site in sites.values() if len(site[0])]
    x, y = np.concatenate(scaled).T
    return pytest.approx([x @ y / (x @ x)], abs=2e-3)


def only(names):
    return {name: SITES[name] for name in names}


def federation(rate=0.05, **options):
    return kf.FederatedModel.from_keras(scalar(sgd(rate)), algorithm=Scaffold(), jit_compile=False, **options)


def after(fed, sites, rounds=30, **fit):
    fed.fit(sites, rounds=rounds, **FULL, **fit)
    return first_weight(fed.model)


@pytest.mark.parametrize("uniform", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_it_follows_the_population_and_the_rules_weighting(uniform):
    fed = federation(aggregation=Mean("uniform" if uniform else "examples"))
    for sites in [
        only("abc"),
        only("abd"),  # one leaves as another joins
        {**only("abd"), "a": site(5, 2.0, 3.0)},
        {**only("abd"), "b": site(0, 1.0, 0.0)},
        SITES,
    ]:
        assert after(fed, sites, 70, clients_per_round=2) == optimum(sites, uniform)


def test_a_client_that_is_never_heard_of_again_stops_steering():
    fed = federation()
    after(fed, SITES, 5)
    assert after(fed, SITES, 45, client_sampler=lambda *_: ["a", "b", "c"]) == optimum(only("abc"))


@pytest.mark.slow
def test_clients_that_take_turns_in_calls_of_one_round_settle_in():
    fed = federation()
    for names in ["ab", "cd"] * 40:
        weight = after(fed, only(names), 1)
    assert weight == optimum(SITES)


@pytest.mark.slow
def test_under_secure_aggregation_and_across_a_save(tmp_path):
    fed = federation(secure=kf.privacy.SecureAggregation(2))
    assert after(fed, SITES) == optimum(SITES)
    fed.save(tmp_path / "run.kfed")
    loaded = kf.FederatedModel.load(tmp_path / "run.kfed")
    assert after(loaded, SITES, 1) == optimum(SITES)
    assert after(loaded, only("ab")) == optimum(only("ab"))


@pytest.mark.slow
def test_a_run_goes_on_with_workers_that_lack_its_state(tmp_path):
    fed = federation()
    after(fed, only("ab"), 5)
    fed.save(tmp_path / "run.kfed")
    with serving(tmp_path, {name: (scalar(sgd(0.05)), data, {}) for name, data in only("ab").items()}) as store:
        fed = kf.FederatedModel.load(tmp_path / "run.kfed", engine=store)
        assert after(fed, store.clients(2), 20) == optimum(only("ab"))


def test_a_round_at_a_rate_of_zero_changes_nothing_later():
    paused = federation(keras.optimizers.schedules.PiecewiseConstantDecay([0, 1], [0.05, 0.0, 0.05]))
    straight = federation()
    for fed, cohorts in (paused, ["ab", "bc", "ad", "bc"]), (straight, ["ab", "ad", "bc"]):
        after(fed, SITES, len(cohorts), client_sampler=lambda r, _, cohorts=cohorts: list(cohorts[r]))
    assert first_weight(paused.model) == first_weight(straight.model)


@pytest.mark.slow
def test_a_client_that_fails_now_and_then_keeps_its_say():
    def flaky(update, context):
        if context.client == "c" and context.round % 3:
            raise ConnectionError
        return update

    with pytest.warns(ClientWarning, match="left out client 'c'"):
        assert after(federation(update_transforms=flaky), SITES, 50) == optimum(SITES)


@pytest.mark.parametrize(
    "algorithm, options, name",
    [
        (Scaffold(), {"aggregation": "median"}, "the rule 'median'"),
        (FedNova(), {"aggregation": Krum(0)}, "the rule 'krum'"),
        (FedNova(), {"aggregation": Clipped("mean", 1.0)}, "Clipped"),
        (FedNova(), {"aggregation": methods.Shortest()}, "the rule 'Shortest'.*accepts_payloads"),
        (FedNova(), {"update_transforms": Clip(1.0)}, "the transform Clip"),
        (Scaffold(), {"update_transforms": GaussianNoise(1.0)}, "the transform GaussianNoise"),
        (Scaffold(False), {"aggregation": {"dense": "trimmed_mean"}}, "the rule 'trimmed_mean' for '.*kernel"),
    ],
)
def test_a_protection_that_a_payload_would_get_round_is_refused(algorithm, options, name):
    with pytest.raises(ArgumentError, match=f"cannot be used with {name}"):
        kf.FederatedModel.from_keras(papers.model(), algorithm=algorithm, **options).fit(papers.clients(), **QUIET)


@pytest.mark.slow
def test_only_the_rules_of_the_weights_that_it_corrects_have_a_say():
    def train(algorithm, rules):
        fed = kf.FederatedModel.from_keras(papers.model(), algorithm=algorithm, aggregation=rules, jit_compile=False)
        fed.fit(papers.clients(), **QUIET)
        return [entry.rule for entry in fed.plan]

    assert sorted(train(Scaffold(False), {"table": "median"})) == ["mean", "median"]
    with pytest.raises(ArgumentError, match="needs one weighting"):
        train(Scaffold(), {"table": Mean("uniform")})
