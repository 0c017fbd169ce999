"""What the probes find out about a model. The expected values are the same on every backend, as checkpoints need."""

import keras
import numpy as np
import pytest
from keras import layers

from keras_fed import backends, keras_internals
from keras_fed.backends.probes_contract import NO_ROW
from keras_fed.data.batches.signature import Signature
from keras_fed.data.columns import ColumnSpec
from keras_fed.keras_internals import ops
from tests.adaptation.models import needs_tensorflow
from tests.frameworks import BACKEND
from tests.models import compiled, keras3_only
from tests.tiers import quick

pytestmark = keras3_only

IDS = np.array([[1, 2], [7, 0], [30, 4]], "int32")


def signature(shape=(2,), dtype="int32", kind="dense"):
    specs = {"x": ColumnSpec(kind, np.dtype(dtype), shape), "y": ColumnSpec("dense", np.dtype("int32"), ())}
    return Signature(("x", "y", None), specs)


class Reading(keras.Model):
    def __init__(self, read, *parts):
        super().__init__()
        self.read, self.parts = read, list(parts)
        self.table = self.add_weight(name="table", shape=(10, 3))
        self.seeds = keras.random.SeedGenerator(0)

    def call(self, x):
        return self.read(self, x)

    def take(self, ids):
        return ops.take(self.table, ids, axis=0)


def reads(model, batch, form=None, training=False, **options):
    traced = backends.active().probes.trace_ids(model, form or signature(), [model.table], training)
    assert set(traced.columns(traced.reads[0])) == set(batch)
    return sorted(rows.tolist() for rows in traced.rows(traced.reads[0], batch, **options))


def encoded(mode):
    return lambda: Reading(lambda m, x: ops.matmul(m.parts[0](x), m.table), layers.CategoryEncoding(10, mode))


CASES = {
    "computed": (lambda: Reading(lambda m, x: m.take(x[:, 0] % 5 + 1) + m.take(x[:, 1])), [[2, 0, 4], [2, 3, 1]]),
    "cast": (lambda: Reading(lambda m, x: ops.take(ops.cast(m.table, "float16"), x, axis=0)), [[1, 2, 7, 0, 30, 4]]),
    "listed": (
        lambda: Reading(lambda m, x: m.take(ops.take(np.int32([9, 8, 7]), x[:, 1], axis=0))),
        [[7, 9, NO_ROW + 10]],
    ),
    "one-hot": (lambda: Reading(lambda m, x: ops.matmul(ops.one_hot(x + 1, 10), m.table)), [[2, 3, 8, 1, 31, 5]]),
    "multi-hot": (encoded("multi_hot"), [[1, 2, 7, 0, 30, 4]]),
    "count": (encoded("count"), [[1, 2, 7, 0, 30, 4]]),
    "drawn": (
        lambda: Reading(lambda m, x: m.take(x + keras.random.randint((2,), 0, 5, seed=m.seeds))),
        [[1, 2, 7, 0, 30, 4]],
    ),
}


@pytest.mark.parametrize("case", quick(CASES, "computed", "one-hot"))
def test_ids_lead_to_these_rows_even_out_of_range(case):
    make, expected = CASES[case]
    assert reads(make(), {"x": IDS}) == expected


def test_a_sparse_input_reads_the_rows_of_its_columns():
    model = Reading(lambda m, x: ops.matmul(x, m.table))
    assert reads(model, {"x": np.float32([[4, 1], [9, 2]])}, signature((10,), "float32", "sparse")) == [[4, 9]]


class ByLabel(Reading):
    def compute_loss(self, x=None, y=None, y_pred=None, sample_weight=None, training=True):
        return ops.sum(self.take(y + 2))


class OwnStep(Reading):
    def train_step(self, *state_and_data):
        self.take(state_and_data[-1][1] + 2)
        return super().train_step(*state_and_data)


@pytest.mark.parametrize("kind", [ByLabel] + [OwnStep] * (BACKEND != "tensorflow"))
def test_a_table_that_only_training_reads_is_found_and_nothing_changes(kind):
    model = compiled(kind(lambda m, x: keras.random.normal((1,), seed=m.seeds) + ops.cast(x[:, 0], "float32")))
    before = [variable.numpy().copy() for variable in (model.table, model.seeds.state)]
    assert backends.active().probes.trace_ids(model, signature(), [model.table]).unused == {0}
    assert reads(model, {"y": np.int32([3, 5])}, training=True) == [[5, 7]]
    np.testing.assert_equal([model.table.numpy(), model.seeds.state.numpy()], before)


@needs_tensorflow
def test_a_lookup_can_be_cut_short_or_fixed():
    model = Reading(lambda m, x: m.take(m.parts[0](x)), lookup := layers.IntegerLookup(vocabulary=[30, 7, 1]))
    traced = backends.active().probes.trace_ids(model, signature(), [model.table])
    (found,) = traced.lookups(each := traced.reads[0])
    assert traced.is_table(found, lookup.lookup_table) and traced.columns_of(found) == ["x"]
    np.testing.assert_equal(traced.vocabulary(found), ([30, 7, 1], [1, 2, 3]))
    assert traced.rows(each, {"x": IDS})[0].tolist() == [3, 0, 2, 0, 1, 0]
    assert traced.rows(each, {"x": IDS}, highest={found: 2})[0].tolist() == [0, 0, 2, 0, 1, 0]
    assert traced.rows(each, {"x": IDS}, fixed={found: 5})[0].tolist() == [5] * 6


def test_a_prediction_reads_these_rows_unless_it_may_read_any():
    def rows(read, unknown=False):
        model, x = Reading(read), ops.convert_to_tensor(np.int32([1] * 99 + [6]))
        return backends.active().probes.rows_for_prediction(model, x, model.table, [model.table] * unknown)

    assert rows(lambda m, x: m.take(x + 1)).tolist() == [2, 7]
    assert rows(lambda m, x: m.take(x) + ops.sum(m.table)) is None
    assert rows(lambda m, x: m.take(ops.argmax(m.take(x), axis=1)), unknown=True) is None
    assert rows(lambda m, x: m.take(x + keras.random.randint((), 0, 2, seed=m.seeds))) is None


def test_a_layer_depends_on_its_own_columns_and_weights_in_the_order_of_their_use():
    a, b = keras.Input((2,), name="a"), keras.Input((None,), dtype="int32", name="b")
    dense, norm, scale = layers.Dense(2, kernel_initializer="ones"), layers.BatchNormalization(), layers.Normalization()
    model = keras.Model([a, b], [layers.Embedding(5, 1)(b), scale(norm(dense(a)))])
    specs = {"a": ColumnSpec("dense", np.dtype("float32"), (2,)), "b": ColumnSpec("dense", np.dtype("int32"), (None,))}
    traced = backends.active().probes.trace_layers(model, Signature((["a", "b"], None, None), specs))
    calls = traced.calls_of([scale])
    assert traced.columns(calls) == ["a"] and calls[0].dense_shape == (None, 2)
    expected = [dense.kernel, dense.bias, norm.moving_mean, norm.moving_variance, norm.gamma, norm.beta]
    assert list(map(id, map(keras_internals.storage, traced.weights(calls)))) == [
        id(keras_internals.storage(weight)) for weight in expected
    ]
    (got,) = traced.reader(calls)([np.float32([[1, 2], [3, 4], [0, 0]])])
    np.testing.assert_allclose(got, np.float32([[3, 3], [7, 7], [0, 0]]) / np.sqrt(1.001), rtol=1e-6)


def test_a_large_table_that_a_probe_builds_gets_its_initial_values():
    model = Reading(lambda m, x: m.parts[0](x), table := layers.Embedding(2**16, 2, embeddings_initializer="ones"))
    assert backends.active().probes.output_lengths(model, signature(), {"x": 3}) == {3}
    assert table.embeddings.numpy().min() == 1
