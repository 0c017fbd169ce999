import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

import keras_fed as kf
from keras_fed.partition import IID, ByColumn, Dirichlet, Shards, SizeSkew

Y = np.arange(6000) % 10


@given(st.sampled_from([IID, Dirichlet, Shards, SizeSkew]), st.integers(1, 6), st.integers(40, 90), st.integers(0, 99))
def test_every_example_is_used_once_and_the_seed_decides(kind, clients, count, seed):
    parts, again = (kind(clients, seed=seed)(Y[:count], Y[:count]) for _ in range(2))
    order = np.concatenate(list(parts.values()))
    assert list(parts) == list(range(clients)) and sorted(order) == list(range(count)) and all(map(len, parts.values()))
    assert list(order) == list(np.concatenate(list(again.values())))
    assert list(order) != list(np.concatenate(list(kind(clients, seed=seed + 1)(Y[:count], Y[:count]).values())))


def test_iid_clients_are_equal():
    assert sorted(map(len, IID(4)(Y[:10]).values())) == [2, 2, 3, 3]


@pytest.mark.parametrize("alpha", [0.2, 5.0])
def test_dirichlet_shares_have_the_variance_of_their_distribution(alpha):
    y = np.arange(200_000) % 200
    shares = np.array([np.bincount(y[at], minlength=200) for at in Dirichlet(10, alpha)(y, y).values()]) / 1000
    assert shares.var() == pytest.approx(0.1 * 0.9 / (10 * alpha + 1), rel=0.15)


def test_shards_give_each_client_two_pure_shards_also_from_one_hot_labels():
    for at in Shards(100)(Y, np.eye(10)[Y]).values():
        assert sorted(np.unique(Y[at], return_counts=True)[1]) in ([30, 30], [60])


def test_size_skew_is_log_normal():
    sizes = np.array(list(map(len, SizeSkew(2000, 0.7, min_examples=5)(np.zeros(10**6)).values())))
    assert sizes.min() > 5 and np.log(sizes - 5).std() == pytest.approx(0.7, rel=0.06)


def test_by_column():
    clients = kf.Clients.from_arrays(
        pd.DataFrame({"site": ["b", "a", "b"], "v": [1, 2, 3]}), [4, 5, 6], partitioner=ByColumn("site")
    )
    assert {key: (list(x["v"]), y) for key, (x, y) in clients.items()} == {"b": ([1, 3], [4, 6]), "a": ([2], [5])}


@pytest.mark.parametrize(
    "partitioner, y, message",
    [
        (IID(21), Y[:20], "at least 21 examples, but there are 20"),
        (Shards(7, 3), Y[:20], "at least 21 examples"),
        (SizeSkew(3, min_examples=7), Y[:20], "at least 21 examples"),
        (Dirichlet(15, 0.001), Y[:20], "Raise `alpha`"),
        (Dirichlet(2), None, "goes by class"),
        (ByColumn("site"), None, "no named columns"),
    ],
)
def test_a_request_that_cannot_be_met_says_so(partitioner, y, message):
    with pytest.raises(kf.Error, match=message):
        partitioner(Y[:20], y)
