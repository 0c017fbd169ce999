import collections

import numpy as np
import pytest

import keras_fed as kf
from keras_fed import samplers
from keras_fed.errors import ArgumentError, DataError
from tests.models import scalar, towards


class Examples:
    labels = np.array([0, 0, 0, 0, 0, 0, 0, 1, 1, 2])
    lengths = np.array([9, 1, 8, 2, 7, 3, 6, 4, 5, 50])

    def __len__(self):
        return 10


def batches(sampler, size=4, seed=0):
    return [list(batch) for batch in sampler(Examples(), size, np.random.default_rng(seed))]


def drawn(sampler, seed=0):
    return list(np.concatenate(batches(sampler, seed=seed)))


def test_sequential_random_and_subset():
    assert batches(samplers.Sequential(max_examples=6)) == [[0, 1, 2, 3], [4, 5]]
    assert sorted(drawn(samplers.Random())) == list(range(10)) != drawn(samplers.Random())
    assert len(set(drawn(samplers.Random(max_examples=7)))) == 7
    assert len(set(repeated := drawn(samplers.Random(replace=True)))) < len(repeated) == 10
    assert drawn(samplers.Subset(slice(-2, None), shuffle=False)) == [8, 9]
    assert sorted(drawn(samplers.Subset(lambda examples: examples.lengths < 4))) == [1, 3, 5]


def test_weighted_draws_in_proportion():
    counts = np.bincount([i for seed in range(400) for i in drawn(samplers.Weighted(lambda e: e.labels), seed)])
    assert counts / 4000 == pytest.approx([0] * 7 + [0.25, 0.25, 0.5], abs=0.025)
    assert sorted(drawn(samplers.Weighted(Examples.labels, replace=False))) == [7, 8, 9]


def test_class_balanced_batches_have_each_class_equally():
    assert [sorted(Examples.labels[at]) for at in batches(samplers.ClassBalanced(max_examples=9), 3)] == [[0, 1, 2]] * 3


def test_buckets():
    def lengths(sampler):
        return sorted(sorted(Examples.lengths[at]) for at in batches(sampler))

    assert lengths(samplers.BucketByLength()) == [[1, 2, 3, 4], [5, 6, 7, 8], [9, 50]]
    assert lengths(samplers.BucketByLength([3, 7, 10])) == [[1, 2], [3, 4, 5, 6], [7, 8, 9], [50]]
    with pytest.raises(ArgumentError, match="rising"):
        samplers.BucketByLength([7, 3])


def test_in_fit_a_cap_is_the_clients_weight_and_errors_name_the_client():
    fed = kf.FederatedModel.from_keras(scalar())
    history = fed.fit([towards(*[6] * 9), towards(0)], sampler=samplers.Random(max_examples=2), verbose=0).history
    assert history["num_examples"] == [3] and fed.model.get_weights()[0] == 4
    with pytest.raises(DataError, match=r"Client 'a': Weighted got -1\.0 for example 1"):
        fed.fit({"a": towards(1, -1)}, sampler=samplers.Weighted(lambda examples: examples.labels), verbose=0)


def shares(sampler, ids="abcd", rounds=2000):
    counts = collections.Counter(client for index in range(rounds) for client in sampler(index, list(ids)))
    return [counts[client] / rounds for client in ids]


def test_uniform_and_weighted_clients():
    assert shares(samplers.UniformClients(0.5)) == pytest.approx([0.5] * 4, abs=0.04)
    # Of two draws, "c" misses both with the chance 2 * (1/4 * 1/3).
    weighted = samplers.WeightedClients(2, {"a": 1, "b": 1, "c": 2, "d": 0})
    assert shares(weighted) == pytest.approx([7 / 12, 7 / 12, 5 / 6, 0], abs=0.04)
    assert sorted(samplers.WeightedClients(2, {"a": 1e-9, "b": 1})(0, ["a", "b"])) == ["a", "b"]
    with pytest.raises(ArgumentError, match="Client 'e' has the weight None"):
        weighted(0, list("abe"))


def test_round_robin_repeats_nobody_before_all_have_had_a_turn():
    turns = [client for index in range(7) for client in samplers.RoundRobinClients(3)(index, range(7))]
    assert all(len(set(turns[start : start + 7])) == 7 for start in range(15)) and turns[:7] != list(range(7))


def test_poisson_cohorts_are_binomial():
    sizes = np.array([len(samplers.PoissonClients(0.1)(index, range(100))) for index in range(2000)])
    assert (sizes.mean(), sizes.var()) == pytest.approx((10, 9), rel=0.08)


def test_in_fit_sizes_come_from_the_clients_and_no_cohort_is_too_small():
    clients = [towards(), towards(1, 1, 1), towards(1)]
    fed = kf.FederatedModel.from_keras(scalar())
    sizes = fed.fit(clients, rounds=200, client_sampler=samplers.WeightedClients(1), verbose=0).history["num_examples"]
    assert sizes.count(3) / 200 == pytest.approx(0.75, abs=0.1)
    assert (
        min(
            fed.fit(clients[1:], rounds=20, client_sampler=samplers.PoissonClients(0.1), verbose=0).history[
                "num_clients"
            ]
        )
        == 1
    )
