"""Bad input gets an error that names the client, the input, the value and the fix, and changes nothing."""

import keras
import numpy as np
import pandas as pd
import pytest

import keras_fed as kf
from keras_fed.errors import DataError, ModelError
from tests import reference, zoo
from tests.frameworks import BACKEND, tf
from tests.models import compiled, id_clients, keras3_only, pooled, scalar, towards


def good(**changes):
    x = {"movie": np.array([1, 2]), "price": np.ones((2, 3)), **changes}
    return {name: value for name, value in x.items() if value is not None}, np.ones(2)


@pytest.fixture(scope="module")
def fed():
    inputs = {"movie": keras.Input((), dtype="int32", name="movie"), "price": keras.Input((3,), name="price")}
    joined = keras.layers.Concatenate()(
        [keras.layers.Embedding(50, 2, name="movies")(inputs["movie"]), inputs["price"]]
    )
    return kf.FederatedModel.from_keras(compiled(keras.Model(inputs, keras.layers.Dense(1)(joined))))


BAD_DATA = [
    (good(movie=np.array([1, 170])), "input 'movie' has id 170, but layer 'movies' has 50 rows. Raise input_dim"),
    (good(movie=np.array([1, -170])), "input 'movie' has id -170, but layer 'movies'"),
    (good(movie=np.array([1, 2**32 + 1])), "input 'movie' holds 4294967297, which the model's dtype int32 cannot hold"),
    (good(movie=np.array([1, 2.5])), "input 'movie' holds 2.5"),
    (good(movie=np.array([1, np.nan])), "input 'movie' holds nan"),
    (good(movie=np.array(["up", "heat"])), "input 'movie' holds text, such as 'up', but the model takes numbers"),
    (good(price=np.ones((2, 4))), r"input 'price' has shape \(2, 4\), but the model takes \(None, 3\)"),
    (good(price=None, prices=np.ones((2, 3))), "input 'price' is missing.*Did you mean 'prices'"),
    (good(price=np.ones((3, 3))), "input 'movie' has 2, input 'price' has 3, y has 2"),
    ((*good(), np.ones(5)), "sample_weight has 5"),
    ((good()[0], np.ones((2, 3))), r"y is float32 of shape \(None, 3\)"),
    ((good()[0], np.array(["a", "b"])), "y is string"),
    ((good()[0],), "y is missing"),
    ((np.ones((2, 4)), np.ones(2)), r"takes the 2 inputs \['movie', 'price'\]"),
    ((*good(), None, None), "got 4 items"),
    (None, "but got None"),
    (iter([good()]), "but got <list_iterator"),
]
if BACKEND == "tensorflow":
    BAD_DATA += [
        (tf.data.Dataset.from_tensors(good()).repeat(), "never ends"),
        (tf.data.Dataset.from_tensor_slices(good()), r"\.batch\("),
    ]


@pytest.mark.parametrize("call", ["fit", "evaluate"])
@pytest.mark.parametrize("data, message", BAD_DATA, ids=[message for _, message in BAD_DATA])
def test_data_that_does_not_fit(fed, call, data, message):
    before, round_before = fed.model.get_weights(), fed.round
    with pytest.raises(DataError, match=f"Client 'u17'.*{message}"):
        getattr(fed, call)({"u1": good(), "u17": data, "u2": good()}, verbose=0)
    reference.assert_same_bits(fed.model.get_weights(), before)
    assert fed.round == round_before


@pytest.mark.parametrize(
    "arguments, kind, message",
    [
        ({"clients": []}, ValueError, "no clients"),
        ({"clients": good()}, TypeError, r"Pass \[\(x, y\)\]"),
        ({"clients": pd.DataFrame()}, TypeError, "from_dataframe"),
        ({"clients_per_round": 3}, ValueError, "is 3, but there are only 2 clients"),
        ({"clients_per_round": 1.5}, ValueError, "fraction"),
        ({"clients_per_round": 0}, ValueError, "at least 1"),
        ({"clients_per_round": 1, "min_clients": 2}, ValueError, "at most 1"),
        ({"clients_per_round": 1, "client_sampler": lambda *_: [0]}, ValueError, "only one"),
        ({"client_sampler": lambda *_: [0, 5]}, ValueError, "returned 5, which is no client's id"),
        ({"client_sampler": lambda *_: [1, 1]}, ValueError, "client 1 2 times"),
        ({"sampler": lambda *_: [[0, 2]]}, ValueError, "Client 0: the sampler returned index 2"),
        ({"sampler": lambda *_: [0, 1]}, ValueError, "Client 0: the sampler returned the batch 0"),
        ({"rounds": 2.5}, TypeError, "`rounds`"),
        ({"batch_size": 0}, ValueError, "`batch_size`"),
        ({"class_weight": [1, 2]}, TypeError, "`class_weight`"),
        ({"validation_data": [good(movie=np.array([1, 99]))]}, ValueError, "id 99"),
    ],
)
def test_bad_arguments(fed, arguments, kind, message):
    before = fed.model.get_weights()
    with pytest.raises(kind, match=message) as caught:
        fed.fit(**{"clients": [good(), good()], "verbose": 0, **arguments})
    assert isinstance(caught.value, kf.Error)
    reference.assert_same_bits(fed.model.get_weights(), before)


def test_an_error_in_a_later_round_keeps_the_rounds_before():
    fed = kf.FederatedModel.from_keras(scalar())
    with pytest.raises(DataError, match="Client 1"):
        fed.fit([towards(3), (np.ones((1, 2)), np.ones(1))], rounds=2, client_sampler=lambda r, _: [r], verbose=0)
    assert fed.round == 1 and fed.model.get_weights()[0] == 3


def test_no_loss():
    model = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1)])
    with pytest.raises(ModelError, match=r"no loss.*`loss=`"):
        kf.FederatedModel.from_keras(model)
    with pytest.raises(ModelError, match=r"no loss.*`loss=`"):
        kf.FederatedModel.from_keras(model, client_optimizer="sgd").fit([towards(1)], verbose=0)


@keras3_only
def test_a_penalty_is_a_loss():
    dense = keras.layers.Dense(1, use_bias=False, kernel_initializer="ones", activity_regularizer="l2")
    fed = kf.FederatedModel.from_keras(keras.Sequential([keras.Input((1,)), dense]), client_optimizer="sgd")
    assert fed.fit([towards(1)], verbose=0).history["loss"] == pytest.approx([0.01])


def test_ids_that_a_float_input_would_round():
    model = keras.Sequential(
        [keras.Input((1,), name="key"), keras.layers.Embedding(2**24 + 9, 1), keras.layers.Flatten()]
    )
    with pytest.raises(DataError, match=r"Client 0: input 'key'.*float32.*int64"):
        kf.FederatedModel.from_keras(compiled(model)).fit([(np.array([2**24 + 1]), np.ones(1))], verbose=0)


@pytest.mark.parametrize("options", [{"aggregation": "dense"}, {"run_eagerly": True}])
def test_an_id_out_of_range_raises_for_dense_tables_too(options):
    fed = kf.FederatedModel.from_keras(pooled(run_eagerly=options.pop("run_eagerly", False)), **options)
    with pytest.raises(DataError, match=r"Client 3.*77"):
        fed.fit([*id_clients(), (np.full((32, 3), 77), np.ones(32))], verbose=0)


@pytest.mark.parametrize("position", [0, 2])
def test_a_wrong_shape_for_a_model_without_declared_inputs(position):
    case = zoo.CASES["learned_ids"]()
    fed = kf.FederatedModel.from_keras(case.model)
    fed.build(case.clients)
    case.clients[position] = (np.ones((4, 7)), np.ones((4, 1)))
    with pytest.raises(DataError, match=rf"Client {position}: .*\(None, 7\)"):
        fed.fit(case.clients, verbose=0)


@keras3_only
def test_another_backend_is_refused_with_the_way_to_switch(monkeypatch):
    model = scalar()
    monkeypatch.setattr(keras.backend, "backend", lambda: "openvino")
    with pytest.raises(ModelError, match="KERAS_BACKEND=tensorflow"):
        kf.FederatedModel.from_keras(model)
