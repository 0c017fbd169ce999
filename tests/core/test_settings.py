"""The names under which built-in methods are stored are part of the checkpoint format, and of the wire protocol."""

import inspect

import pytest

import keras_fed as kf
from keras_fed import aggregation, algorithms, privacy, samplers, updates
from keras_fed.core import settings
from tests.models import QUIET, first_weight, scalar, towards

# By class: arguments to make one with, and its stored names. A name here must never change.
STORED = {
    algorithms.FedAvg: ((), ""),
    algorithms.FedNova: ((), ""),
    algorithms.FedProx: ((0.1,), "mu"),
    algorithms.FedSGD: ((), ""),
    algorithms.Scaffold: ((), "correct_tables"),
    aggregation.Clipped: (("mean", 1.0), "rule norm"),
    aggregation.GeometricMedian: ((), "weighting"),
    aggregation.HeatCorrected: ((), "weighting"),
    aggregation.Krum: ((1,), "weighting faulty keep"),
    aggregation.Mean: ((), "weighting"),
    aggregation.Median: ((), "weighting"),
    aggregation.PerWeight: ((), "rules _weighting _unmerged_bytes"),
    aggregation.RowMean: ((), "weighting"),
    aggregation.Rule: ((), "weighting"),
    aggregation.Sum: ((), "weighting"),
    aggregation.SumRule: ((), "weighting"),
    aggregation.TrimmedMean: ((), "weighting trim"),
    aggregation.UpdateRule: ((), "weighting"),
    updates.Clip: ((1.0,), "norm"),
    updates.GaussianNoise: ((1.0,), "stddev"),
    updates.Quantize: ((), "bits"),
    updates.TopK: ((0.5,), "fraction"),
    privacy.AdaptiveClip: ((), "quantile initial learning_rate count_stddev"),
    privacy.GaussianDP: ((1.0, 1.0, 1e-5), "clip_norm noise_multiplier delta select_rows key"),
    privacy.RowSelection: ((), "noise_multiplier"),
    privacy.SecureAggregation: ((), "group_size min_survivors min_readers"),
    samplers.BucketByLength: ((), "boundaries"),
    samplers.ClassBalanced: ((), "max_examples"),
    samplers.PoissonClients: ((0.5,), "rate"),
    samplers.Random: ((), "max_examples replace"),
    samplers.RoundRobinClients: ((1,), "clients_per_round shuffle"),
    samplers.Sequential: ((), "max_examples"),
    samplers.Subset: (([0],), "indices shuffle"),
    samplers.UniformClients: ((1,), "clients_per_round"),
    samplers.Weighted: (([1.0],), "max_examples weights replace"),
    samplers.WeightedClients: ((1,), "clients_per_round weights"),
}


@pytest.mark.parametrize("kind", STORED, ids=lambda kind: kind.__name__)
def test_every_setting_is_declared_and_keeps_its_stored_name(kind):
    arguments, names = STORED[kind]
    item = kind(*arguments)
    assert set(settings.by_stored_name(item)) == set(settings.declared(kind)) == set(names.split())
    assert set(vars(item)) == set(settings.declared(kind).values())


def test_the_table_has_every_built_in_method():
    public = [getattr(p, name) for p in (aggregation, algorithms, privacy, samplers, updates) for name in p.__all__]
    bases = aggregation.Aggregator, aggregation.Rule, algorithms.Algorithm, updates.Transform
    methods = {
        kind
        for kind in filter(inspect.isclass, public)
        if issubclass(kind, bases) or "__call__" in dir(kind) or kind.__module__.startswith("keras_fed.privacy")
    }
    assert methods - STORED.keys() == {aggregation.Aggregator, algorithms.Algorithm, updates.Transform}


def test_a_run_goes_on_after_an_attribute_has_been_renamed(tmp_path, monkeypatch):
    clients = [towards(label) for label in (1, 2, 3, 10, 100)]

    def fit(rounds):
        fed = kf.FederatedModel.from_keras(scalar(), aggregation=aggregation.TrimmedMean(0.4))
        return fed, fed.fit(clients, rounds=rounds, callbacks=[kf.callbacks.Checkpoint(tmp_path / "run")], **QUIET)

    fit(1)[0].save(tmp_path / "run.kfed")

    # The module as a later release might have it.
    module = inspect.getmodule(aggregation.TrimmedMean)
    source = inspect.getsource(module).replace("self.trim", "self._share").replace('trim="trim"', 'trim="_share"')
    exec(compile(source, module.__file__, "exec"), later := {"__name__": module.__name__})
    monkeypatch.setattr(aggregation, "TrimmedMean", later["TrimmedMean"])
    assert "trim" not in vars(aggregation.TrimmedMean())

    loaded = kf.FederatedModel.load(tmp_path / "run.kfed")
    loaded.fit(clients, **QUIET)
    resumed, history = fit(2)
    assert history.epoch[-1] == 1 and first_weight(resumed.model) == first_weight(loaded.model) == [3]
