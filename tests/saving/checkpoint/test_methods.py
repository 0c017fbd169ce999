"""Users' transforms and aggregators, and what clients keep, from round to round and through a checkpoint."""

import collections
import functools
import queue
import threading

import numpy as np
import pytest

import keras_fed as kf
from keras_fed.errors import ArgumentError, CheckpointError
from tests import methods, papers
from tests.engines.http.stores import serving
from tests.models import QUIET, first_weight, lookup, pair, scalar, sgd, towards


class EveryOther(kf.updates.Transform):
    """Holds an update back, and sends it with the next."""

    def encode(self, update, state, context):
        return (update + state, {}) if state else (update * 0, dict(update))


def times(factor, update, context):
    return update * factor


def scaling(factor):
    def scale(update, context):
        return update * factor

    return scale


@pytest.mark.parametrize("on_a_worker", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_a_transform_can_clear_its_state(tmp_path, on_a_worker):
    data = pair([1], [1])
    workers = {"a": (lookup(), data, {"custom_objects": {"EveryOther": EveryOther}})} if on_a_worker else {}
    with serving(tmp_path, workers) as store:
        engine, clients = (store, store.clients(1)) if on_a_worker else ("local", {"a": data})
        fed, row = kf.FederatedModel.from_keras(lookup(), update_transforms=EveryOther(), engine=engine), []
        for _ in range(4):
            fed.fit(clients, **QUIET)
            row.append(first_weight(fed.model)[1])
    assert row == pytest.approx([0, 2, 2, 0])


def test_what_a_client_keeps_here_replaces_what_its_worker_held(tmp_path):
    data, path = pair([1], [1]), tmp_path / "run.kfed"
    known = {"custom_objects": {"EveryOther": EveryOther}}
    with serving(tmp_path, {"a": (lookup(), data, known)}) as store:
        fed = kf.FederatedModel.from_keras(lookup(), update_transforms=EveryOther(), engine=store)
        fed.fit(store.clients(1), **QUIET)
        fed.save(path)
    fed = kf.FederatedModel.load(path, **known)
    fed.fit({"a": data}, **QUIET)
    fed.save(path)
    fed = kf.FederatedModel.load(path, **known)
    fed.fit({"a": data}, **QUIET)
    assert first_weight(fed.model)[1] == pytest.approx(2)


def test_two_transforms_of_one_name_are_not_taken_for_one(tmp_path):
    both = [scaling(2), scaling(3)]
    fed = kf.FederatedModel.from_keras(lookup(), update_transforms=both)
    fed.save(tmp_path / "run.kfed")
    with pytest.raises(CheckpointError, match=r'several transforms called scale.*"update_transforms"'):
        kf.FederatedModel.load(tmp_path / "run.kfed", custom_objects={"scale": both[0]})
    fed = kf.FederatedModel.load(tmp_path / "run.kfed", custom_objects={"update_transforms": both})
    fed.fit([pair([1], [1])], **QUIET)
    assert first_weight(fed.model)[1] == pytest.approx(6)


def test_a_partial_is_refused_with_workers_since_its_arguments_would_not_reach_them(tmp_path):
    with serving(tmp_path) as store, pytest.raises(ArgumentError, match="'partial' is not a name of its own"):
        kf.FederatedModel.from_keras(lookup(), update_transforms=functools.partial(times, 2), engine=store)


def test_a_stock_aggregator_that_holds_objects_is_loaded_as_the_error_says(tmp_path):
    def rule():
        return kf.aggregation.PerWeight({0: kf.aggregation.Sum()})

    kf.FederatedModel.from_keras(lookup(), aggregation=rule()).save(tmp_path / "run.kfed")
    with pytest.raises(CheckpointError, match=r"custom_objects=\{'PerWeight': PerWeight\(...\)\}"):
        kf.FederatedModel.load(tmp_path / "run.kfed")
    fed = kf.FederatedModel.load(tmp_path / "run.kfed", custom_objects={"PerWeight": rule()})
    fed.fit([pair([1], [1]), pair([1], [2])], **QUIET)
    np.testing.assert_allclose(first_weight(fed.model)[1], 3)


class Heavy(kf.aggregation.UpdateRule):
    """Momentum, in which the last step counts less the longer it was."""

    def __init__(self, keep=0.5):
        self.keep, self.steps = keep, []

    def aggregate(self, updates, weight):
        step = sum(updates.values()) / len(updates)
        if self.steps:
            step = self.steps[-1] * (self.keep / (1 + self.steps[-1].norm())) + step
        self.steps = [step]
        return step


@pytest.mark.slow
def test_an_update_that_a_rule_keeps_is_resumed_as_an_update_with_its_norm(tmp_path):
    def script(rounds, *callbacks):
        fed = kf.FederatedModel.from_keras(papers.model(sgd(papers.RATE, weight_decay=1.0)), aggregation=Heavy())
        fed.fit(papers.clients(), verbose=0, callbacks=list(callbacks), **{**papers.FIT, "rounds": rounds})
        return papers.vector(fed.model)

    script(1, kf.callbacks.Checkpoint(tmp_path))
    np.testing.assert_array_equal(script(3, kf.callbacks.Checkpoint(tmp_path)), script(3))


def checkpointed(folder, rounds, accept_changes=False, **method):
    fed = kf.FederatedModel.from_keras(scalar(), jit_compile=False, **method)
    checkpoint = kf.callbacks.Checkpoint(folder, accept_changes=accept_changes)
    fed.fit([towards(1)], rounds=rounds, callbacks=[checkpoint], **QUIET)
    return first_weight(fed.model)[0]


class Remembering(kf.aggregation.UpdateRule):
    def __init__(self):
        self.past, self.counts = collections.deque(maxlen=2), collections.defaultdict(int)
        self.random, self.code, self.lock = np.random.default_rng(0), np.sign, threading.Lock()

    def aggregate(self, updates, weight):
        self.past.append(self.random.uniform())
        self.counts["rounds"] += 1
        return next(iter(updates.values())) * (sum(self.past) / self.counts["rounds"])


def test_a_rule_resumes_with_its_deque_its_counts_and_its_generator(tmp_path):
    checkpointed(tmp_path, 2, aggregation=Remembering())
    draws, weight = np.random.default_rng(0).uniform(size=4), 0
    for i in range(4):
        weight += (1 - weight) * draws[max(i - 1, 0) : i + 1].sum() / (i + 1)
    assert checkpointed(tmp_path, 4, aggregation=Remembering()) == pytest.approx(weight)


def test_state_that_cannot_be_stored_is_refused_before_the_first_round(tmp_path):
    rule = Heavy()
    rule.seen = queue.Queue()
    with pytest.raises(CheckpointError, match=r"cannot store Heavy.seen, which is a Queue"):
        checkpointed(tmp_path, 2, aggregation=rule)
    assert not rule.steps


def test_a_changed_setting_of_a_method_takes_effect_and_its_state_stays(tmp_path):
    checkpointed(tmp_path, 1, aggregation=Heavy(0.5), algorithm=methods.FedDyn(0.1))
    method = {"aggregation": Heavy(0.9), "algorithm": methods.FedDyn(0.2)}
    with pytest.raises(CheckpointError, match=r"`algorithm.alpha` was 0.1 and is now 0.2; `aggregation.keep` was 0.5"):
        checkpointed(tmp_path, 1, **method)
    checkpointed(tmp_path, 1, accept_changes=True, **method)
    assert (method["aggregation"].keep, method["algorithm"].alpha, len(method["aggregation"].steps)) == (0.9, 0.2, 1)
