"""The quick forms of the recurrent layers give what Keras's loop gives."""

import keras
import numpy as np
import pytest

import keras_fed as kf
from tests.backends.tensorflow.loops.test_xla import note
from tests.models import compiled, equals_keras, keras3_only

layers = keras.layers
pytestmark = keras3_only


def with_gaps(sizes=(5, 3)):
    """Zeros, which are masked, stand anywhere in a sequence, and one sequence has nothing else."""
    rng = np.random.default_rng(0)
    clients = [(rng.integers(1, 30, (n, 6)) * (rng.random((n, 6)) < 0.6), rng.normal(size=n)) for n in sizes]
    clients[0][0][0] = 0
    return clients


def encoder_and_decoder(kind, mask_zero):
    ids = keras.Input((6,), dtype="int32")
    embedded = layers.Embedding(30, 4, mask_zero=mask_zero, embeddings_initializer="he_normal")(ids)
    both_ways = layers.Bidirectional(kind(2, bias_initializer="he_normal", return_sequences=True))(embedded)
    last, *states = kind(3, return_state=True, use_bias=False, go_backwards=True)(both_ways)
    decoded = kind(3, return_sequences=True)(embedded, initial_state=states)
    joined = layers.Concatenate()([last, keras.ops.reshape(decoded, (-1, 18)), keras.ops.reshape(both_ways, (-1, 24))])
    return compiled(keras.Model(ids, layers.Dense(1)(joined)))


@pytest.mark.slow
@pytest.mark.parametrize("mask_zero", [False, True])
@pytest.mark.parametrize("kind", [layers.LSTM, layers.GRU, layers.SimpleRNN])
def test_states_directions_and_masks_equal_keras(kind, mask_zero):
    assert equals_keras(encoder_and_decoder(kind, mask_zero), with_gaps(), rounds=1)[(30, 4)].sparse


@pytest.mark.slow
@pytest.mark.parametrize("settings, xla", [({}, True), ({"reset_after": False}, False)])
def test_the_usual_gru_runs_under_xla(settings, xla, capsys):
    stack = [keras.Input((6,), dtype="int32"), layers.Embedding(30, 4), layers.GRU(3, **settings), layers.Dense(1)]
    model = compiled(keras.Sequential(stack))
    equals_keras(model, with_gaps(), rounds=1)
    assert ("compiled with XLA" in note(model, with_gaps(), capsys)) == xla


@pytest.mark.parametrize(
    "settings, fused", [({}, True), pytest.param({"activation": "relu"}, False, marks=pytest.mark.slow)]
)
def test_only_the_usual_lstm_is_fused(settings, fused):
    model = compiled(keras.Sequential([keras.Input((6,)), layers.Embedding(30, 4), layers.LSTM(1, **settings)]))
    fed = kf.FederatedModel.from_keras(model)
    fed.evaluate(with_gaps(), verbose=0)
    (program,) = fed._server.cache._programs
    assert any(node.type == "BlockLSTM" for node in program.plan.step.graph.nodes) == fused
    assert "inner_loop" not in vars(model.layers[-1])
