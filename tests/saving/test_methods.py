"""Users' transforms and aggregators, and what clients keep, from round to round and through a checkpoint."""

import collections
import functools

import numpy as np
import pytest

import keras_fed as kf
from keras_fed.errors import ArgumentError, CheckpointError, CheckpointWarning
from tests import methods, papers
from tests.engines.stores import serving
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


@pytest.mark.parametrize("on_a_worker", [False, True])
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
    with pytest.warns(CheckpointWarning, match="start again"):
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


def test_an_update_that_a_rule_keeps_is_resumed_as_an_update_with_its_norm(tmp_path):
    def script(rounds, *callbacks):
        fed = kf.FederatedModel.from_keras(papers.model(sgd(papers.RATE, weight_decay=1.0)), aggregation=Heavy())
        fed.fit(papers.clients(), verbose=0, callbacks=list(callbacks), **{**papers.FIT, "rounds": rounds})
        return papers.vector(fed.model)

    script(1, kf.callbacks.Checkpoint(tmp_path))
    np.testing.assert_array_equal(script(3, kf.callbacks.Checkpoint(tmp_path)), script(3))


def checkpointed(folder, rounds, **method):
    fed = kf.FederatedModel.from_keras(scalar(), **method)
    fed.fit([towards(1)], rounds=rounds, callbacks=[kf.callbacks.Checkpoint(folder)], **QUIET)


def test_attributes_that_cannot_be_stored_are_named_on_the_first_save_and_on_resuming(tmp_path):
    rule = Heavy()
    rule.seen, rule.code = collections.defaultdict(int), np.sign
    with pytest.warns(CheckpointWarning, match=r"\['seen'\] of Heavy cannot be saved") as caught:
        checkpointed(tmp_path, 2, aggregation=rule)
    assert [warning.category for warning in caught].count(CheckpointWarning) == 1
    with pytest.warns(CheckpointWarning, match=r"\['seen'\] of Heavy could not be saved"):
        checkpointed(tmp_path, 2, aggregation=rule)


def test_resuming_says_which_value_of_a_changed_setting_holds(tmp_path):
    checkpointed(tmp_path, 1, aggregation=Heavy(0.5), algorithm=methods.FedDyn(0.1))
    rule, algorithm = Heavy(0.9), methods.FedDyn(0.2)
    with (
        pytest.warns(CheckpointWarning, match="Heavy.keep is 0.5 in the checkpoint, and 0.9 .* the stored value"),
        pytest.warns(CheckpointWarning, match="FedDyn.alpha is 0.1 in the checkpoint, and 0.2 .* the script's value"),
    ):
        checkpointed(tmp_path, 1, aggregation=rule, algorithm=algorithm)
    assert (rule.keep, algorithm.alpha) == (0.5, 0.2)
