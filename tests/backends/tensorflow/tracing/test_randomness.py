"""Every op of `tf.random` draws by the seed, from the distribution that TensorFlow draws from."""

import keras
import numpy as np
import pytest
import scipy.stats
import tensorflow as tf

import keras_fed as kf
from keras_fed.backends.common.loops.randomness import seed_states
from keras_fed.backends.tensorflow.tracing import control_flow, randomness
from keras_fed.errors import ModelError
from tests import reference
from tests.backends.tensorflow.nets import Net
from tests.models import QUIET, compiled, equals_keras, id_clients, keras3_only

LABELS = [[0], [3], [11]]
COUNTS = [9, 1, 4, 4, 2, 7, 1, 1, 3, 5]


def seeded(function):
    """The function's outputs as a function of a client's seed and the number of its batch."""
    graph = control_flow.runnable_graph(tf.function(function, autograph=False).get_concrete_function().graph)

    @tf.function(input_signature=[tf.TensorSpec((), tf.int64)] * 2, autograph=False)
    def run(seed, batch):
        return graph.emit({}, graph.outputs, graph.effects(), randomness.stateless_draws(graph, seed, batch))

    return run


def flat(outputs):
    return tf.concat([tf.cast(tf.reshape(part, [-1]), tf.float32) for part in tf.nest.flatten(outputs)], 0)


def in_loop():
    def body(i, total):
        return i + 1, total + tf.cond(i % 2 == 0, lambda: tf.random.normal([2]), lambda: tf.random.uniform([2]))

    return tf.while_loop(lambda i, _: i < 6, body, (0, tf.zeros(2)))[1]


def unigram(unique, **settings):
    return tf.random.fixed_unigram_candidate_sampler(LABELS, 1, 4, unique, 12, num_reserved_ids=2, **settings)


DRAWS = {
    "shuffle": lambda: tf.random.shuffle(tf.reshape(tf.range(10), [5, 2])),
    "categorical": lambda: tf.random.categorical([[0.0, 1.0, 2.0], [2.0, 0.0, -1.0]], 2),
    "gamma": lambda: tf.random.gamma([2], [0.5, 3.0, 9.0], beta=2.0),
    "poisson": lambda: tf.random.poisson([2], [0.5, 30.0]),
    "bounded normal": lambda: tf.raw_ops.ParameterizedTruncatedNormal(
        shape=[2, 3], means=[0.0, 5.0], stdevs=1.0, minvals=[-1.0, 5.0], maxvals=7.0
    ),
    "box": lambda: tf.image.sample_distorted_bounding_box([20, 30, 3], [[[0.2, 0.2, 0.6, 0.7]]]),
    "uniform candidates": lambda: tf.random.uniform_candidate_sampler(LABELS, 1, 5, True, 12),
    "log-uniform candidates": lambda: tf.random.log_uniform_candidate_sampler(LABELS, 1, 8, True, 12),
    "repeated candidates": lambda: tf.random.log_uniform_candidate_sampler(LABELS, 1, 3, False, 12),
    "unigram candidates": lambda: unigram(True, unigrams=COUNTS, distortion=0.75),
    "branches in a loop": in_loop,
    "case": lambda: tf.switch_case(tf.random.uniform((), 0, 2, tf.int32), [lambda: tf.random.normal([2]), in_loop]),
}


SLOW = ("uniform candidates", "repeated candidates", "unigram candidates", "case")


@pytest.mark.parametrize(
    "draw",
    [pytest.param(draw, id=name, marks=pytest.mark.slow if name in SLOW else ()) for name, draw in DRAWS.items()],
)
def test_draws_follow_the_seed_and_have_tensorflows_distribution(draw):
    run, numbers = seeded(lambda: flat(draw())), tf.range(1000, dtype=tf.int64)
    ours = tf.function(lambda seed: tf.map_fn(lambda batch: run(seed, batch)[0], numbers, tf.float32), autograph=False)
    theirs = tf.function(lambda: tf.map_fn(lambda _: flat(draw()), numbers, tf.float32), autograph=False)()
    first, again, other = (ours(tf.constant(seed, tf.int64)).numpy() for seed in (1, 1, 2))
    assert (first == again).all() and (first != other).any()
    for mine, tensorflows in zip(first.T.round(4), theirs.numpy().T.round(4), strict=True):
        assert scipy.stats.ks_2samp(mine, tensorflows, method="asymp").statistic < 0.1  # by chance, 1 in 10,000


def test_unigram_counts_may_come_from_a_file(tmp_path):
    (tmp_path / "words").write_text("".join(f"word {i},{count}\n" for i, count in enumerate(COUNTS)))
    _, expected, _ = seeded(lambda: unigram(False, vocab_file=str(tmp_path / "words")))(0, 0)
    np.testing.assert_allclose(expected, 4 * np.array([[0], [1], [5]]) / 37, rtol=1e-6)


def test_more_unique_candidates_than_classes_is_an_error_and_no_endless_search():
    with pytest.raises(tf.errors.InvalidArgumentError, match="13 unique candidates from 12"):
        seeded(lambda: tf.random.uniform_candidate_sampler(LABELS, 1, 13, True, 12))(0, 0)


def test_ops_that_were_given_one_seed_draw_alike():
    a, b, c = seeded(lambda: [tf.random.shuffle(tf.range(20) + i, seed=s) - i for i, s in enumerate((7, 7, 8))])(0, 0)
    assert a.numpy().tolist() == b.numpy().tolist() != c.numpy().tolist()


class NoisyCell(keras.layers.SimpleRNNCell):
    def call(self, x, states, training=False):
        return super().call(x + 1e-9 * tf.random.normal(tf.shape(x)), states, training=training)


def test_a_loop_that_draws_keeps_its_gradients():
    stack = [keras.Input((3,), dtype="int32"), keras.layers.Embedding(30, 3), keras.layers.RNN(NoisyCell(1))]
    equals_keras(compiled(keras.Sequential(stack)), id_clients((4,)), rounds=1)


def sampled(ids, table):
    rows = tf.gather(table, ids) * tf.gather(table, tf.random.shuffle(ids)) + in_loop()[0]
    labels = tf.cast(ids[:, :1], tf.int64)
    return tf.nn.sampled_softmax_loss(tf.convert_to_tensor(table), tf.zeros(30), labels, rows[:, 0] / 9, 5, 30)


@pytest.mark.slow
def test_same_seed_gives_the_same_bits():
    found = []
    for global_seed in 1, 2:
        model = Net(sampled)
        keras.utils.set_random_seed(global_seed)
        kf.FederatedModel.from_keras(model).fit(id_clients([5] * 6), rounds=2, **QUIET)
        found.append(reference.weights(model))
    reference.assert_same_bits(*found)


@pytest.mark.parametrize("eager", [False, True])
def test_on_the_plain_loop_draws_follow_the_seed_and_differ_between_clients_and_steps(eager):
    def draws(seed, global_seed):
        def noisy(ids, table):
            int(ids.shape[0])  # which takes the plain loop
            noise = tf.random.uniform(())
            tf.numpy_function(seen.append, [noise], [])
            return tf.gather(table, ids) * noise

        seen, model = [], compiled(Net(noisy), run_eagerly=eager)
        keras.utils.set_random_seed(global_seed)
        kf.FederatedModel.from_keras(model, seed=seed).fit(id_clients([2, 2]), batch_size=1, **QUIET)
        return list(map(float, seen[-4:]))

    first = draws(0, 1)
    assert len(set(first)) == 4 and first == draws(0, 2) != draws(1, 1)


def test_a_sampler_that_would_learn_from_other_clients_is_refused():
    def learned(ids, table):
        drawn = tf.random.learned_unigram_candidate_sampler(tf.cast(ids, tf.int64), 3, 3, False, 30)
        return tf.gather(table, ids) * tf.gather(table, drawn.sampled_candidates)

    with pytest.raises(ModelError, match=r"LearnedUnigramCandidateSampler.*fixed_unigram"):
        kf.FederatedModel.from_keras(Net(learned)).build(id_clients())


def test_the_state_of_a_tensorflow_generator_is_found_by_its_name():
    """A variable has no link to its generator, so only the name that TensorFlow gives it identifies it."""
    state, counter = tf.random.Generator.from_seed(0).state, tf.Variable([0, 0, 0], dtype=tf.int64)
    assert [id(v) for v in seed_states(keras.Sequential(), [counter, state])] == [id(state)]


@keras3_only
def test_the_states_of_keras_generators_are_found_by_their_name():
    """That of a layer, one in a closure, and the global one."""
    model = keras.Sequential([keras.Input((2,)), keras.layers.Dense(2), keras.layers.Dropout(0.5)])
    own = keras.random.SeedGenerator(1)

    def draw():
        return model(keras.random.normal((1, 2), seed=own) + keras.random.normal((1, 2)), training=True)

    traced = tf.function(draw, autograph=False).get_concrete_function()
    by_handle = {id(v.handle): v for v in traced.variables}  # which come in no fixed order
    used = [by_handle[id(tensor)] for tensor in traced.captured_inputs if id(tensor) in by_handle]
    found = [id(v) for v in seed_states(model, used)]
    assert found[:2] == [id(model.layers[-1].seed_generator.state.value), id(own.state.value)] and len(found) == 3
