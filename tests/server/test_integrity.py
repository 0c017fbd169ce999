"""No setting is ignored, no update ruins the weights, and a round counts whole or not at all."""

import csv
import signal
import threading
import tracemalloc

import keras
import numpy as np
import pandas as pd
import pytest
import scipy.sparse

import keras_fed as kf
from keras_fed.engines import local
from keras_fed.errors import ClientWarning
from keras_fed.keras_internals import ops
from tests import methods, reference
from tests.frameworks import BACKEND, only_on, tf
from tests.models import (
    QUIET,
    compiled,
    first_weight,
    id_clients,
    keras3_only,
    lookup,
    pair,
    pooled,
    scalar,
    sgd,
    towards,
)

FAILING = kf.callbacks.MetricsTransform(lambda _: 1 / 0)


class Largest(kf.aggregation.Rule):
    def aggregate(self, rows, values, weight):
        return rows[:1], values.max(axis=0, keepdims=True)


@pytest.mark.parametrize("rule", [Largest(), "sum"])
def test_a_rule_for_tables_objects_to_a_model_without_any(rule):
    with pytest.raises(kf.errors.ModelError, match=r"is for embedding tables, but the model shares none.*tables_only"):
        kf.FederatedModel.from_keras(scalar(), aggregation=rule).fit([towards(1)], **QUIET)


@pytest.mark.parametrize(
    "parent, row_1",
    [
        pytest.param("Mean", 10 / 4, marks=pytest.mark.slow),
        ("RowMean", 10 / 3),
        pytest.param("Sum", 6, marks=pytest.mark.slow),
        pytest.param("HeatCorrected", 10 / 3, marks=pytest.mark.slow),
        pytest.param("Median", 3, marks=pytest.mark.slow),
    ],
)
def test_aggregate_overridden_on_a_stock_rule_runs_and_can_call_super(parent, row_1):
    class Doubled(getattr(kf.aggregation, parent)):
        def aggregate(self, rows, values, weight):
            rows, values = super().aggregate(rows, values, weight)
            return rows, 2 * values

    fed = kf.FederatedModel.from_keras(lookup(), aggregation=Doubled())
    fed.fit([pair([1], [2]), pair([1, 1], [4, 4]), pair([2], [1])], **QUIET)
    assert first_weight(fed.model)[1] == pytest.approx(2 * row_1) and fed.plan[0].rule == "Doubled"


def test_a_rule_that_moves_no_row_of_a_dense_weight_leaves_it_alone():
    class Nothing(kf.aggregation.Rule):
        tables_only = False

        def aggregate(self, rows, values, weight):
            return rows[:0], values[:0]

    fed = kf.FederatedModel.from_keras(scalar(), aggregation=Nothing())
    fed.fit([towards(1)], **QUIET)
    assert first_weight(fed.model) == [0]


@pytest.mark.parametrize("eager", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_a_client_with_one_step_trains_under_mixed_precision(eager):
    """At Keras's first loss scale, 2**15, the gradient of 20 overflows float16."""
    layer = keras.layers.Dense(1, use_bias=False, kernel_initializer="zeros", dtype="mixed_float16")
    optimizer = keras.mixed_precision.LossScaleOptimizer(sgd(0.5))
    model = compiled(keras.Sequential([keras.Input((1,)), layer]), optimizer, run_eagerly=eager)
    history = kf.FederatedModel.from_keras(model).fit([towards(10), towards(2e-2)], **QUIET).history
    assert first_weight(model) == pytest.approx([5.01], abs=1e-3) and history["loss"] == pytest.approx([50], abs=0.1)


def test_an_update_that_would_overflow_a_sum_is_left_out():
    fed = kf.FederatedModel.from_keras(lookup(), client_optimizer=sgd(1e18))
    with pytest.warns(ClientWarning, match="client 1 .*not finite"):
        fed.fit([pair([1], [1e-18]), pair([2] * 5000, [1e17] * 5000)], batch_size=5000, **QUIET)
    assert first_weight(fed.model)[:3] == pytest.approx([0, 2, 0])


def test_shrinkage_passes_through_the_rule():
    def wild(update, context):
        return {**update, ("shrink", 0): np.array([1000.0])} if context.client == 0 else update

    model = lookup(3)
    model.set_weights([np.ones((3, 1))])
    options = {"client_optimizer": sgd(0.5, weight_decay=0.2), "aggregation": "median", "update_transforms": [wild]}
    kf.FederatedModel.from_keras(model, **options).fit([pair([0], [1])] * 5, **QUIET)
    assert first_weight(model) == pytest.approx([0.9] * 3)


def test_the_median_holds_a_rounds_changes_at_most_two_and_a_half_times():
    model = compiled(keras.Sequential([keras.Input((500,)), keras.layers.Dense(1000)]))
    fed, clients = (
        kf.FederatedModel.from_keras(model, aggregation="median"),
        [(np.ones((1, 500)), np.ones((1, 1000)))] * 50,
    )
    fed.fit(clients[:1], **QUIET)  # so that imports and traces are not counted
    tracemalloc.start()
    fed.fit(clients, **QUIET)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 2.5 * 4 * model.count_params() * len(clients)


class Momentum(kf.aggregation.Rule):
    velocity = 0.0

    def aggregate(self, rows, values, weight):
        self.velocity = 0.5 * self.velocity + float(values.mean())
        return rows[:1], np.full((1, 1), self.velocity)


@pytest.mark.parametrize(
    "options",
    [
        pytest.param(lambda: {"aggregation": Momentum()}, marks=pytest.mark.slow),
        pytest.param(lambda: {"aggregation": methods.Shortest()}, marks=pytest.mark.slow),
        lambda: {"aggregation": methods.Slowing(), "algorithm": kf.algorithms.Scaffold()},
        lambda: {"update_transforms": [kf.updates.TopK(0.5)], "server_optimizer": sgd(1.0, momentum=0.5)},
    ],
    ids=["rule", "update rule", "aggregator and algorithm", "transform and optimizer"],
)
def test_a_round_that_is_taken_back_leaves_no_trace(options):
    clients, results = {"a": pair([1, 2], [2, 3]), "b": pair([1, 3, 3], [4, 1, 5])}, []
    for failures in 0, 1:
        fed = kf.FederatedModel.from_keras(lookup(), **options())
        for _ in range(3):
            for _ in range(failures):
                with pytest.raises(ZeroDivisionError):
                    fed.fit(clients, callbacks=[FAILING], **QUIET)
            fed.fit(clients, **QUIET)
        results.append(reference.weights(fed.model))
    reference.assert_same_bits(*results)


def test_a_failed_first_round_does_not_fix_the_columns():
    model = compiled(keras.Sequential([keras.Input((2,)), keras.layers.Dense(1)]))
    good, misspelt = ((pd.DataFrame({"a": [1.0], name: [2.0]}), np.ones(1)) for name in ("b", "bb"))
    fed = kf.FederatedModel.from_keras(model)
    with pytest.raises(kf.errors.DataError, match="other columns"):
        fed.fit([misspelt, good], **QUIET)
    assert fed.fit([good, good], **QUIET).history["num_clients"] == [2]


def test_a_callback_that_freezes_a_layer_takes_effect_whether_or_not_there_is_validation():
    results = []
    for validation in {}, {"validation_data": id_clients(), "validation_freq": [2]}:
        keras.utils.set_random_seed(0)
        model, tables = pooled(), []

        def freeze(*_, model=model, tables=tables):
            model.layers[0].trainable = False
            tables.append(model.layers[0].get_weights()[0])

        callbacks = [keras.callbacks.LambdaCallback(on_epoch_end=freeze)]
        kf.FederatedModel.from_keras(model).fit(id_clients(), rounds=3, callbacks=callbacks, **validation, **QUIET)
        reference.assert_same_bits(tables[:1], tables[2:])
        results.append(reference.weights(model))
    reference.assert_same_bits(*results)


@only_on("tensorflow")  # Keras has this layer only there
def test_predict_sees_a_new_vocabulary():
    words = keras.layers.StringLookup(vocabulary=["a"])
    table = keras.layers.Embedding(3, 1, embeddings_initializer=keras.initializers.Constant([[0], [1], [2]]))
    fed = kf.FederatedModel.from_keras(compiled(keras.Sequential([keras.Input((), dtype="string"), words, table])))
    assert fed.predict(np.array(["new"])) == 0
    words.set_vocabulary(["a", "new"])
    assert fed.predict(np.array(["new"])) == 2


@pytest.mark.slow
@keras3_only
def test_local_weights_stay_with_their_layer_when_weights_change_places():
    model, clients = pooled(), dict(enumerate(id_clients()))
    fed = kf.FederatedModel.from_keras(model, local_weights="head")
    fed.fit(clients, rounds=2, **QUIET)
    before = fed.evaluate(clients, verbose=0)
    model.layers[0].enable_lora(2)
    model.layers[0].lora_embeddings_b.assign(np.zeros((2, 4)))
    assert fed.evaluate(clients, verbose=0) == pytest.approx(before)


def test_fits_on_two_threads_take_turns():
    fed = kf.FederatedModel.from_keras(scalar(sgd(0.05)))
    threads = [threading.Thread(target=lambda: fed.fit([towards(1)], rounds=10, **QUIET)) for _ in range(2)]
    for action in threading.Thread.start, threading.Thread.join:
        list(map(action, threads))
    assert fed.round == 20 and first_weight(fed.model) == pytest.approx([1 - 0.9**20])


def test_a_sparse_client_after_many_dense_ones_gives_the_dense_result(monkeypatch):
    class Bag(keras.Model):
        def __init__(self):
            super().__init__()
            self.kernel = self.add_weight(shape=(6, 1), initializer="zeros", name="kernel")

        def call(self, x):
            if BACKEND != "tensorflow":
                return ops.matmul(x, self.kernel)
            return (tf.sparse.sparse_dense_matmul if isinstance(x, tf.SparseTensor) else tf.matmul)(x, self.kernel)

    monkeypatch.setattr(local, "WINDOW", 2)
    rows = np.eye(6, dtype="float32")
    clients = [(rows[:1], np.ones(1)), (rows[1:2], np.ones(1)), (scipy.sparse.csr_matrix(rows[2:3]), np.full(1, 4.0))]
    fed = kf.FederatedModel.from_keras(compiled(Bag(), sgd(0.5)))
    assert fed.fit(clients, **QUIET).history["num_clients"] == [3]
    assert first_weight(fed.model) == pytest.approx([1 / 3, 1 / 3, 4 / 3, 0, 0, 0])


@pytest.mark.parametrize("hook", [pytest.param("on_train_batch_end", marks=pytest.mark.slow), "on_epoch_end"])
def test_ctrl_c_loses_no_row_of_a_log(tmp_path, hook):
    fed, interrupt = kf.FederatedModel.from_keras(scalar()), keras.callbacks.Callback()
    setattr(interrupt, hook, lambda *_: fed.round == 3 and signal.raise_signal(signal.SIGINT))

    def fit(*first):
        usual = [kf.callbacks.Checkpoint(tmp_path / "run"), keras.callbacks.CSVLogger(tmp_path / "log.csv")]
        fed.fit([towards(1)], rounds=5, callbacks=[*first, *usual], **QUIET)

    before = signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores it
    try:
        with pytest.raises(KeyboardInterrupt):
            fit(interrupt)
    finally:
        signal.signal(signal.SIGINT, before)
    fit()
    assert [row["epoch"] for row in csv.DictReader((tmp_path / "log.csv").read_text().splitlines())] == list("01234")


def test_validation_data_can_be_one_pooled_set():
    fed, (x, y) = kf.FederatedModel.from_keras(scalar()), towards(1, 5)
    datasets = [tf.data.Dataset.from_tensor_slices((x, y)).batch(1)] if BACKEND == "tensorflow" else []
    for pooled_data in (x, y), *datasets:
        history = fed.fit([towards(2)], validation_data=pooled_data, **QUIET).history
        assert history["val_loss"] == [5] and history["val_num_examples"] == [2]


def test_an_id_from_a_file_name_that_is_not_utf8_gets_its_metrics():
    frame = kf.FederatedModel.from_keras(scalar()).evaluate_clients({"a": towards(1), "\udcff": towards(2)})
    assert frame["loss"].to_dict() == {"a": 1, "\udcff": 4}


@pytest.mark.slow
def test_aggregate_from_a_mixin_on_a_stock_rule_runs():
    class Doubling:
        def aggregate(self, rows, values, weight):
            rows, values = super().aggregate(rows, values, weight)
            return rows, 2 * values

    class Doubled(Doubling, kf.aggregation.RowMean):
        pass

    fed = kf.FederatedModel.from_keras(lookup(), aggregation=Doubled())
    fed.fit([pair([1], [2]), pair([1, 1], [4, 4]), pair([2], [1])], **QUIET)
    assert first_weight(fed.model)[1] == pytest.approx(2 * 10 / 3)


def test_an_aggregators_metrics_are_checked_before_the_weights_move():
    class Careless(kf.aggregation.PerWeight):
        def finish(self, state, partial, context):
            return kf.aggregation.Aggregate(super().finish(state, partial, context).update, metrics=0.5)

    fed = kf.FederatedModel.from_keras(lookup(), aggregation=Careless())
    with pytest.raises(TypeError, match=r"Careless.finish.*`metrics`"):
        fed.fit([pair([1], [2])], **QUIET)
    assert fed.round == 0 and not first_weight(fed.model).any()


@pytest.mark.slow
@only_on("tensorflow")  # Keras has this layer only there
def test_heat_is_counted_again_when_the_vocabulary_has_changed():
    ids, words = keras.Input((), dtype="int64"), keras.layers.IntegerLookup(vocabulary=[7, 8])
    model = keras.Model(ids, keras.layers.Embedding(3, 1, embeddings_initializer="zeros")(words(ids)))
    clients = kf.Clients({"a": pair([7], [1]), "b": pair([7], [1]), "c": pair([8], [1])})
    fed = kf.FederatedModel.from_keras(compiled(model, sgd(0.5)), aggregation="heat_corrected")
    for vocabulary in [7, 8], [8, 7]:
        words.set_vocabulary(vocabulary)
        model.layers[-1].embeddings.assign(np.zeros((3, 1), "float32"))
        fed.fit(clients, **QUIET)
        np.testing.assert_allclose(first_weight(model), [0, 1, 1], rtol=1e-6)  # with everyone there, the row mean


@pytest.mark.parametrize("seed", [0, pytest.param(2, marks=pytest.mark.slow)])
def test_a_huge_shrinkage_that_the_rows_almost_cancel_does_not_pass_for_a_small_update(seed):
    table = np.random.default_rng(seed).normal(size=(10, 1)).astype("float32")

    def disguised(update, context):
        if context.client != "bad":
            return update
        rows = kf.updates.Rows(np.arange(10), -1e9 * table * (1 + 1e-5 * context.rng.normal(size=(10, 1))))
        return {0: rows, ("shrink", 0): np.array([1e9])}

    for rule in kf.aggregation.Clipped("mean", 1.0), kf.aggregation.Krum(1):
        model = lookup()
        model.set_weights([table])
        options = {"aggregation": rule, "update_transforms": disguised, "client_optimizer": sgd(weight_decay=0.1)}
        fed = kf.FederatedModel.from_keras(model, seed=seed, **options)
        fed.fit({client: pair([1], [0]) for client in ("a", "b", "c", "d", "bad")}, **QUIET)
        assert np.linalg.norm(first_weight(model) - table.ravel()) <= 1
