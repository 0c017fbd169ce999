"""Which weights are found to be sparse. Every model is also held against plain Keras."""

import keras
import numpy as np
import pytest
import scipy.sparse
import tensorflow as tf

import keras_fed as kf
from keras_fed.errors import DensifiedWarning, ModelError
from tests import zoo
from tests.models import QUIET, compiled, equals_keras, id_clients, keras3_only, pooled, sgd
from tests.tiers import quick, slow

TABLE = (30, 4)


class Own(keras.Model):
    """`read(table, ids)` gives (examples, ids, 4)."""

    def __init__(self, read, **settings):
        super().__init__()
        self.table = self.add_weight(name="table", shape=TABLE, initializer="uniform", **settings)
        self.read, self.head = read, keras.layers.Dense(1)

    def call(self, ids):
        return self.head(tf.reduce_mean(self.read(self.table, ids), 1))


def both(table, ids):
    """Sparse and dense gradients of one table."""
    one_hot = tf.sparse.from_dense(tf.one_hot(ids[:, 0], 30))
    return tf.gather(table, ids) + tf.sparse.sparse_dense_matmul(one_hot, tf.convert_to_tensor(table))[:, None]


def segment_mean(table, ids):
    segments = tf.repeat(tf.range(tf.shape(ids)[0]), 3)
    return tf.reshape(tf.sparse.segment_mean(table, tf.reshape(ids, [-1]), segments), [-1, 1, 4])


def positions(table, ids):
    tokens = tf.gather(table, ids) * 2.0
    return tokens + tf.gather(table, 25 + tf.range(tf.shape(tokens)[1]))


SPARSE = {
    "scaled first": lambda table, ids: tf.gather(table * 2.0, ids),
    "squashed first": lambda table, ids: tf.gather(tf.tanh(table), ids),
    "max_norm": lambda table, ids: tf.nn.embedding_lookup(tf.convert_to_tensor(table), ids, max_norm=0.05),
    "nested function": lambda table, ids: tf.function(tf.gather)(tf.convert_to_tensor(table), ids),
    "gather and product": both,
    "gather and segments": lambda table, ids: tf.gather(table, ids) + segment_mean(table, ids),
    "positions by the shape of rows": positions,
    "modulo its size": lambda table, ids: tf.gather(table, (ids * 7) % tf.shape(table)[0]),
    "ids of other examples": lambda table, ids: tf.gather(table, ids) - tf.gather(table, tf.reverse(ids, [0]) + 1),
    "custom gradient": lambda t, ids: tf.custom_gradient(lambda x: (x, lambda g: g * tf.abs(x)))(tf.gather(t, ids) + 0),
}
DENSE = {
    "centred": (lambda table, ids: tf.gather(table - tf.reduce_mean(table, 0), ids), "all its rows"),
    "plus its total": (lambda table, ids: tf.gather(table, ids) + 0.01 * tf.reduce_sum(table), "every row"),
    "sliced too": (lambda table, ids: tf.gather(table, ids) + table[29], "all its rows"),
    "by column": (lambda table, ids: tf.transpose(tf.gather(table, ids % 4, axis=1), [1, 2, 0])[..., :4], "whole"),
    "ids from Python": (
        lambda table, ids: tf.gather(table, tf.ensure_shape(tf.numpy_function(abs, [ids], tf.int32), ids.shape)),
        "PyFunc",
    ),
    "ids from itself": (
        lambda table, ids: tf.gather(table, tf.argmax(tf.gather(table, ids), -1)),
        "weights that training changes",
    ),
}


@pytest.mark.parametrize("name", quick(SPARSE, "scaled first", "gather and segments"))
def test_row_reads_are_sparse(name):
    entry = equals_keras(
        Own(SPARSE[name]), id_clients(), lambda: keras.optimizers.Adam(0.01), jit_compile=False, loss="mse"
    )
    assert entry[TABLE].sparse, entry[TABLE].reason


@pytest.mark.parametrize("name", quick(DENSE, "centred", "plus its total", "by column"))
def test_other_uses_are_dense_with_a_reason(name):
    read, reason = DENSE[name]
    entry = equals_keras(Own(read), id_clients(), jit_compile=False, loss="mse")[TABLE]
    assert not entry.sparse and reason in entry.reason


def regularized(regularizer):
    return pooled(table=keras.layers.Embedding(*TABLE, embeddings_regularizer=regularizer))


@pytest.mark.parametrize(
    "regularizer, optimizer",
    [
        (keras.regularizers.L2(0.1), sgd),
        slow(keras.regularizers.L2(0.0), keras.optimizers.SGD),
        slow(keras.regularizers.L1L2(0.0, 0.5), lambda: sgd(momentum=0.9, nesterov=True, clipnorm=0.1)),
        slow(keras.regularizers.L2(0.5), lambda: sgd(global_clipnorm=0.1, weight_decay=0.1)),
        slow(lambda w: tf.reduce_mean(tf.square(w)) + 0.1 * tf.nn.l2_loss(w), sgd),
        (None, lambda: sgd(weight_decay=0.5)),
        slow(None, lambda: keras.optimizers.AdamW(0.01, weight_decay=1.0)),
    ],
)
def test_l2_and_weight_decay_stay_sparse_and_exact(regularizer, optimizer):
    entry = equals_keras(regularized(regularizer), id_clients(), optimizer)[TABLE]
    assert entry.sparse and "shrink" in entry.reason


def test_reported_loss_includes_the_penalty_on_unread_rows():
    model, clients = regularized(keras.regularizers.L2(2.0)), id_clients([9])
    start = model.get_weights()
    fed = kf.FederatedModel.from_keras(model)
    assert fed.evaluate(clients, verbose=0)["loss"] == pytest.approx(model.evaluate(*clients[0], verbose=0), rel=1e-5)
    ours = fed.fit(clients, batch_size=4, **QUIET).history["loss"]
    model.set_weights(start)
    assert ours == pytest.approx(model.fit(*clients[0], batch_size=4, **QUIET).history["loss"], rel=1e-5)


@pytest.mark.parametrize(
    "regularizer, optimizer, reason",
    [
        (keras.regularizers.L1(0.01), sgd, "other than L2"),
        (keras.regularizers.L2(0.1), lambda: keras.optimizers.Adam(0.01), "plain SGD"),
        slow(keras.regularizers.L2(0.5), lambda: sgd(clipvalue=0.01), "clipvalue"),
    ],
)
def test_unread_rows_that_move_otherwise_make_a_table_dense(regularizer, optimizer, reason):
    entry = equals_keras(regularized(regularizer), id_clients(), optimizer, jit_compile=False)[TABLE]
    assert not entry.sparse and reason in entry.reason


def test_ftrl_makes_a_table_dense():
    fed = kf.FederatedModel.from_keras(regularized(None), client_optimizer=keras.optimizers.Ftrl(0.1))
    (entry,) = (entry for entry in fed.plan if entry.shape == TABLE)
    assert not entry.sparse and "Ftrl" in entry.reason


def test_a_frozen_table_of_ids_feeds_a_sparse_one():
    class Remapped(Own):
        def __init__(self):
            super().__init__(tf.gather)
            self.map = self.add_weight(name="map", shape=(20,), dtype="int32", initializer="zeros", trainable=False)
            self.map.assign(np.arange(29, 9, -1))

        def call(self, ids):
            return super().call(tf.gather(self.map, ids))

    plan = equals_keras(Remapped(), id_clients(), loss="mse")
    assert plan[TABLE].sparse and not plan[(20,)].sparse and plan[(20,)].rule == "frozen"


def test_plan_of_a_model_with_declared_inputs_needs_no_data(capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "140")
    fed = kf.FederatedModel.from_keras(pooled(), aggregation="row_mean")
    assert [(e.shape, e.sparse, e.rule) for e in fed.plan] == [
        (TABLE, True, "row_mean"),
        ((4, 1), False, "mean"),
        ((1,), False, "mean"),
    ]
    fed.summary()
    line = next(line for line in capsys.readouterr().out.splitlines() if "table/embeddings" in line)
    assert line.split()[1:7] == ["(30,", "4)", "sparse", "row_mean", "16", "B"] and "input 'ids'" in line


def test_plan_of_a_subclassed_model_asks_for_data():
    with pytest.raises(ModelError, match=r"fed\.build\(clients\)"):
        kf.FederatedModel.from_keras(Own(tf.gather), loss="mse").summary()


def test_a_lookup_in_a_loop_says_how_to_make_it_sparse():
    case = zoo.CASES["lookup_in_loop"]()
    fed = kf.FederatedModel.from_keras(case.model)
    fed.build(case.clients)
    assert "inside a loop" in fed.plan[0].reason


@keras3_only
def test_sparse_data_for_a_dense_input_warns_with_its_cost():
    wide = keras.Input((1_000_000,), name="words")
    fed = kf.FederatedModel.from_keras(compiled(keras.Model(wide, keras.layers.Dense(1)(wide))))
    x = scipy.sparse.csr_matrix(([1.0, 1.0], ([0, 1], [5, 999_999])), (2, 1_000_000))
    with pytest.warns(DensifiedWarning, match=r"'words'.*8\.0 MB.*sparse=True"):
        fed.fit([(x, np.ones(2))], batch_size=2, verbose=0)


def test_a_sparse_input_is_never_densified():
    """One dense batch would take 4 GB, and the whole kernel 4 MB."""
    wide = keras.Input((2**20,), sparse=True)
    fed = kf.FederatedModel.from_keras(compiled(keras.Model(wide, keras.layers.Dense(1, use_bias=False)(wide))))
    x = scipy.sparse.csr_matrix((np.ones(1000), (np.arange(1000), 1000 * (1 + np.arange(1000) % 7))), (1000, 2**20))
    history = fed.fit([(x, np.ones(1000))], batch_size=1000, verbose=0).history
    assert (history["download_bytes"], history["upload_bytes"]) == ([7 * 4], [7 * (4 + 4)])
