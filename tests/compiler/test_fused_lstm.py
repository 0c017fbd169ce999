"""An LSTM that runs as one op gives what Keras's loop gives."""

import keras
import numpy as np
import pytest

import keras_fed as kf
from tests.models import compiled, equals_keras, keras3_only

layers = keras.layers
pytestmark = keras3_only


def with_gaps(sizes=(5, 3)):
    """Zeros, which are masked, stand anywhere in a sequence, and one sequence has nothing else."""
    rng = np.random.default_rng(0)
    clients = [(rng.integers(1, 30, (n, 6)) * (rng.random((n, 6)) < 0.6), rng.normal(size=n)) for n in sizes]
    clients[0][0][0] = 0
    return clients


def encoder_and_decoder(mask_zero):
    ids = keras.Input((6,), dtype="int32")
    embedded = layers.Embedding(30, 4, mask_zero=mask_zero, embeddings_initializer="he_normal")(ids)
    both_ways = layers.Bidirectional(layers.LSTM(2, return_sequences=True))(embedded)
    last, *states = layers.LSTM(3, return_state=True, use_bias=False, go_backwards=True)(both_ways)
    decoded = layers.LSTM(3, return_sequences=True)(embedded, initial_state=states)
    joined = layers.Concatenate()([last, keras.ops.reshape(decoded, (-1, 18)), keras.ops.reshape(both_ways, (-1, 24))])
    return compiled(keras.Model(ids, layers.Dense(1)(joined)))


@pytest.mark.parametrize("mask_zero", [False, True])
def test_states_directions_and_masks_equal_keras(mask_zero):
    assert equals_keras(encoder_and_decoder(mask_zero), with_gaps(), rounds=1)[(30, 4)].sparse


@pytest.mark.parametrize("settings, fused", [({}, True), ({"activation": "relu"}, False)])
def test_only_the_usual_lstm_is_fused(settings, fused):
    model = compiled(keras.Sequential([keras.Input((6,)), layers.Embedding(30, 4), layers.LSTM(1, **settings)]))
    fed = kf.FederatedModel.from_keras(model)
    fed.evaluate(with_gaps(), verbose=0)
    (program,) = fed._server.cache._programs
    assert any(node.type == "BlockLSTM" for node in program.plan.step.graph.nodes) == fused
    assert "inner_loop" not in vars(model.layers[-1])
