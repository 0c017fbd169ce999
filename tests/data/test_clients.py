import keras
import numpy as np
import pandas as pd
import pytest
import scipy.sparse

import keras_fed as kf
from keras_fed.errors import ArgumentError, DataError
from keras_fed.keras_internals import ops
from tests.data.forms import sparse_tensor
from tests.frameworks import BACKEND, tf
from tests.models import compiled, sgd


@pytest.fixture
def frame():
    return pd.DataFrame({"user": [7, 3, 7, 9, 3, 7], "a": [1, 2, 3, 4, 5, 6], "b": 0.5, "y": [6.0, 5, 4, 3, 2, 1]})


@pytest.mark.parametrize("kind", [int, str, float])
def test_a_frame_gives_a_client_per_id_and_ids_keep_their_type(frame, kind):
    clients = kf.Clients.from_dataframe(frame.astype({"user": kind}), client="user", label="y")
    assert list(clients) == [kind(7), kind(3), kind(9)] and {type(key) for key in clients} == {kind}
    x, y = clients[kind(7)]
    assert list(x) == ["user", "a", "b"] and list(x["a"]) == [1, 3, 6] and list(y) == [6, 4, 1]
    assert len(clients[kind(9)][1]) == 1


def test_clients_are_read_only(frame):
    with pytest.raises(TypeError):
        kf.Clients([(1, 2)])[0] = None


class Summing(keras.Model):
    def __init__(self, prepare):
        super().__init__()
        self.prepare, self.dense = prepare, keras.layers.Dense(1, kernel_initializer="ones")

    def call(self, x):
        return self.dense(self.prepare(x))


def by_name():
    inputs = [keras.Input((1,), name="user"), keras.Input((), name="a")]
    return keras.Model(inputs, Summing(lambda x: x[0] + x[1][:, None])(inputs))


@pytest.mark.parametrize(
    "build, columns",
    [
        (lambda: keras.Sequential([keras.Input((2,)), keras.layers.Dense(1, kernel_initializer="ones")]), ["a", "b"]),
        pytest.param(
            lambda: keras.Sequential([keras.layers.Dense(1, kernel_initializer="ones")]),
            ["a", "b"],
            marks=pytest.mark.slow,
        ),
        pytest.param(lambda: Summing(lambda x: x[:, :2]), ["a", "b"], marks=pytest.mark.slow),
        (lambda: Summing(lambda x: ops.cast(x["user"][:, None], "float32")), ["user"]),
        (by_name, ["user", "a"]),
    ],
)
def test_a_model_takes_columns_by_name_or_as_a_matrix_without_the_client(frame, build, columns):
    fed = kf.FederatedModel.from_keras(compiled(build(), sgd(0.0)))
    loss = fed.fit(kf.Clients.from_dataframe(frame, client="user", label="y"), verbose=0).history["loss"]
    predicted = frame[columns].sum(axis=1)
    assert loss == pytest.approx([((predicted - frame["y"]) ** 2).mean()])
    np.testing.assert_allclose(fed.predict(frame.drop(columns="y")).ravel(), predicted)


def test_columns_that_a_model_ignores_may_hold_anything(frame):
    frame = frame.assign(when=pd.Timestamp("2020-01-01"), title=["a", None] * 3, year=pd.array([1, None] * 3, "Int64"))
    fed = kf.FederatedModel.from_keras(compiled(Summing(lambda x: x["b"][:, None])))
    assert fed.evaluate(kf.Clients.from_dataframe(frame, client="user", label="y"), verbose=0)["num_examples"] == 6


@pytest.mark.parametrize(
    "change, message",
    [
        (lambda f: f.rename(columns={"user": "users"}), "no column 'user'.*Did you mean 'users'"),
        (lambda f: f.assign(user=[1, 2, None, 4, 5, 6]), "'user'.*no value.*row 2"),
        (lambda f: f.assign(y=[1, 2, 3, 4, np.nan, 6]), "'y'.*no value.*row 4"),
    ],
)
def test_a_broken_frame_is_refused(frame, change, message):
    with pytest.raises(DataError, match=message):
        kf.Clients.from_dataframe(change(frame), client="user", label="y")


def as_numbers(value):
    value = tf.sparse.to_dense(value) if BACKEND == "tensorflow" and isinstance(value, tf.SparseTensor) else value
    value = value.toarray() if scipy.sparse.issparse(value) else getattr(value, "values", value)
    return [int(np.ravel(item)[0]) for item in value]


def test_split_keeps_examples_whole_and_uses_each_once():
    n = np.arange(1, 21)
    x = {
        "frame": pd.DataFrame({"n": n}, index=n[::-1]),
        "scipy": scipy.sparse.coo_matrix(n[:, None]),
        "sequences": [np.full(i, i) for i in n],
        "several": (ops.convert_to_tensor(n), n),
        "sparse": sparse_tensor(n[:, None]),
    }
    x |= {"ragged": tf.ragged.constant(n[:, None].tolist())} if BACKEND == "tensorflow" else {}
    train, test = kf.Clients({"c": (x, n, n)}).split_examples(0.25)
    for x, y, weight in train["c"], test["c"]:
        for value in weight, *x.pop("several"), *x.values():
            assert as_numbers(value) == list(y)
    assert len(test["c"][1]) == 5 and sorted([*train["c"][1], *test["c"][1]]) == list(n)


def test_split_is_seeded_by_client_and_leaves_everyone_an_example():
    clients = kf.Clients(
        {key: (np.arange(n), np.arange(n)) for key, n in {"a": 30, "b": 30, "one": 1, "none": 0}.items()}
    )
    (train, test), again, other = (clients.split_examples(0.5, seed=seed) for seed in (0, 0, 1))
    assert list(test["a"][0]) == list(again[1]["a"][0]) != list(other[1]["a"][0]) and list(test["a"][0]) != list(
        test["b"][0]
    )
    assert [len(part[key][0]) for key in ("one", "none") for part in (train, test)] == [1, 0, 0, 0]
    with pytest.raises(ArgumentError, match="fraction"):
        clients.split_examples(10)


def test_split_of_a_dataset_that_reshuffles_never_leaks():
    dataset = (
        tf.data.Dataset.from_tensor_slices((np.arange(12), np.arange(12))).shuffle(12).batch(4, drop_remainder=True)
    )
    train, test = (np.concatenate([x for x, _ in part[0]]) for part in kf.Clients([dataset]).split_examples(0.25))
    assert len(test) == 3 and sorted([*train, *test]) == list(range(12))


def test_split_of_a_dataset_keeps_sparse_and_ragged_inputs_whose_batches_had_one_size():
    n = np.arange(1, 9)
    x = {"sparse": tf.sparse.from_dense(n[:, None]), "ragged": tf.ragged.constant([[i] * i for i in n])}
    dataset = tf.data.Dataset.from_tensor_slices((x, n)).batch(4, drop_remainder=True)
    train, test = (list(part[0]) for part in kf.Clients([dataset]).split_examples(0.25, last=True))
    assert [len(y) for _, y in train] == [4, 2] and list(test[0][1]) == [7, 8]
    for x, y in train + test:
        assert as_numbers(x["sparse"]) == list(x["ragged"].row_lengths()) == list(y)
