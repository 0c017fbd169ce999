"""Users' transforms and aggregators, and what clients keep, from round to round and through a checkpoint."""

import functools

import numpy as np
import pytest

import keras_fed as kf
from keras_fed.errors import ArgumentError, CheckpointError, CheckpointWarning
from tests.engines.stores import serving
from tests.models import QUIET, first_weight, lookup, pair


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
