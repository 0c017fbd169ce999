"""Which weights are found to be sparse. Every model is also held against plain Keras."""

import keras
import numpy as np
import pytest
import scipy.sparse

import keras_fed as kf
from keras_fed.errors import DataError, DensifiedWarning, ModelError
from tests import zoo
from tests.backends.tables import NO_XLA, TABLE, Own, check_dense, check_sparse, ops, take
from tests.frameworks import BACKEND, only_on
from tests.models import QUIET, compiled, equals_keras, id_clients, keras3_only, pooled, sgd
from tests.tiers import quick, slow


def positions(table, ids):
    tokens = take(table, ids) * 2.0
    return tokens + take(table, 25 + ops.arange(ops.shape(tokens)[1]))


SPARSE = {
    "scaled first": lambda table, ids: take(table * 2.0, ids),
    "squashed first": lambda table, ids: take(ops.tanh(table), ids),
    "divided by what is zero in padding": lambda table, ids: take(ops.square(table) / table, ids),
    "positions by the shape of rows": positions,
    "modulo its size": lambda table, ids: take(table, (ids * 7) % ops.shape(table)[0]),
    "ids of other examples": lambda table, ids: take(table, ids) - take(table, ops.flip(ids, 0) + 1),
    "ids from the size of the batch": lambda table, ids: take(table, ids + ops.shape(ids)[0]),
}
DENSE = {
    "centred": (lambda table, ids: take(table - ops.mean(table, 0), ids), "all its rows"),
    "plus its total": (lambda table, ids: take(table, ids) + 0.01 * ops.sum(table), "every row"),
    "sliced too": (lambda table, ids: take(table, ids) + table[29], "all its rows"),
    "by column": (lambda table, ids: ops.transpose(ops.take(table, ids % 4, axis=1), [1, 2, 0])[..., :4], "whole"),
    "times its own transpose": (lambda t, ids: take(ops.matmul(t, ops.transpose(t)), ids)[..., :4], ""),
    "ids from itself": (lambda t, ids: take(t, ops.argmax(take(t, ids), -1)), "weights that training changes"),
}


@pytest.mark.parametrize("name", quick(SPARSE, "scaled first"))
def test_row_reads_are_sparse(name):
    check_sparse(SPARSE[name])


@pytest.mark.parametrize("name", quick(DENSE, "centred", "plus its total", "by column"))
def test_other_uses_are_dense_with_a_reason(name):
    check_dense(*DENSE[name])


def regularized(regularizer):
    return pooled(table=keras.layers.Embedding(*TABLE, embeddings_regularizer=regularizer))


@pytest.mark.parametrize(
    "regularizer, optimizer",
    [
        (keras.regularizers.L2(0.1), sgd),
        slow(keras.regularizers.L2(0.0), keras.optimizers.SGD),
        slow(keras.regularizers.L1L2(0.0, 0.5), lambda: sgd(momentum=0.9, nesterov=True, clipnorm=0.1)),
        slow(keras.regularizers.L2(0.5), lambda: sgd(global_clipnorm=0.1, weight_decay=0.1)),
        slow(lambda w: ops.mean(ops.square(w)) + 0.05 * ops.sum(w * w), sgd),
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
    entry = equals_keras(regularized(regularizer), id_clients(), optimizer, **NO_XLA)[TABLE]
    assert not entry.sparse and reason in entry.reason


def test_ftrl_makes_a_table_dense():
    fed = kf.FederatedModel.from_keras(regularized(None), client_optimizer=keras.optimizers.Ftrl(0.1))
    (entry,) = (entry for entry in fed.plan if entry.shape == TABLE)
    assert not entry.sparse and "Ftrl" in entry.reason


def test_a_frozen_table_of_ids_feeds_a_sparse_one():
    class Remapped(Own):
        def __init__(self):
            super().__init__(take)
            self.map = self.add_weight(name="map", shape=(20,), dtype="int32", initializer="zeros", trainable=False)
            self.map.assign(np.arange(29, 9, -1))

        def call(self, ids):
            return super().call(take(self.map, ids))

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
        kf.FederatedModel.from_keras(Own(take), loss="mse").summary()


@only_on("tensorflow", "jax")  # PyTorch runs a loop turn by turn, so that the table stays sparse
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
    fix = "KERAS_BACKEND=tensorflow" if BACKEND == "torch" else "sparse=True"
    with pytest.warns(DensifiedWarning, match=rf"'words'.*8\.0 MB.*{fix}"):
        fed.fit([(x, np.ones(2))], batch_size=2, verbose=0)


@only_on("tensorflow", "jax")
def test_a_sparse_input_is_never_densified():
    """One dense batch would take 4 GB, and the whole kernel 4 MB."""
    wide = keras.Input((2**20,), sparse=True)
    fed = kf.FederatedModel.from_keras(compiled(keras.Model(wide, keras.layers.Dense(1, use_bias=False)(wide))))
    x = scipy.sparse.csr_matrix((np.ones(1000), (np.arange(1000), 1000 * (1 + np.arange(1000) % 7))), (1000, 2**20))
    history = fed.fit([(x, np.ones(1000))], batch_size=1000, verbose=0).history
    assert (history["download_bytes"], history["upload_bytes"]) == ([7 * 4], [7 * (4 + 4)])


@only_on("jax", "torch")
@pytest.mark.parametrize("name", ["tied_weights", "lookup_in_loop"])
def test_an_id_out_of_range_raises_where_the_weight_is_no_sparse_table(name):
    case = zoo.CASES[name]()
    case.clients[2][0][5, 1] = 500
    with pytest.raises(DataError, match=r"Client 2: .* has id 500, but layer .* has 97 rows"):
        kf.FederatedModel.from_keras(case.model).fit(case.clients, batch_size=4, verbose=0)
