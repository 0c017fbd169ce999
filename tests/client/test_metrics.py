"""Metrics merge by state."""

import operator

import keras
import numpy as np
import pytest

import keras_fed as kf
from keras_fed.errors import ModelError
from keras_fed.keras_internals import ops
from tests.models import column, compiled, identity


def scores(metric, *clients, **settings):
    """The same result from `fit` and `evaluate`, for (scores, labels) pairs."""
    fed = kf.FederatedModel.from_keras(identity(metrics=[metric], **settings))
    data = [(column(*predicted), column(*labels)) for predicted, labels in clients]
    result = fed.evaluate(data, verbose=0)[metric.name]
    assert fed.fit(data, verbose=0).history[metric.name] == [result]
    return result


def test_accuracy_is_that_of_the_pooled_examples():
    assert scores(keras.metrics.BinaryAccuracy(), ([1], [1]), ([1, 1, 1], [0, 0, 0])) == 0.25


def test_precision_is_that_of_the_pooled_examples():
    assert scores(keras.metrics.Precision(), ([1], [1]), ([1] * 10, [1] + [0] * 9)) == pytest.approx(2 / 11)


@pytest.mark.parametrize("run_eagerly", [False, True])
def test_auc_is_that_of_the_pooled_examples(run_eagerly):
    clients = ([0.1, 0.4], [0, 1]), ([0.6, 0.9], [0, 1])
    assert scores(keras.metrics.AUC(), *clients, run_eagerly=run_eagerly) == pytest.approx(0.75)


def test_evaluate_equals_keras_on_the_pooled_data():
    metrics = [keras.metrics.F1Score(), keras.metrics.AUC(multi_label=True), keras.metrics.R2Score(), "accuracy"]
    model = keras.Sequential([keras.Input((2,)), keras.layers.Dense(3, activation="softmax", kernel_regularizer="l2")])
    compiled(model, loss="categorical_crossentropy", metrics=metrics, weighted_metrics=[keras.metrics.OneHotMeanIoU(3)])
    rng = np.random.default_rng(0)
    x, y, weight = rng.normal(size=(60, 2)), np.eye(3, dtype="float32")[rng.integers(0, 3, 60)], rng.integers(1, 4, 60)
    clients = [(x[at], y[at], weight[at]) for at in (slice(7), slice(7, 40), slice(40, 60))]
    ours = kf.FederatedModel.from_keras(model).evaluate(clients, batch_size=8, verbose=0)
    theirs = model.evaluate(x, y, sample_weight=weight, verbose=0, return_dict=True)
    assert ours.pop("num_examples") == 60 and ours.keys() == theirs.keys() and ours["f1_score"].shape == (3,)
    for name, value in theirs.items():
        np.testing.assert_allclose(ours[name], value, atol=1e-5, err_msg=name)


class Own(keras.metrics.Metric):
    def __init__(self, update):
        super().__init__(name="own")
        self.update, self.value = update, self.add_weight(name="value", shape=(), initializer="zeros")

    def update_state(self, y_true, y_pred, sample_weight=None):
        self.value.assign(self.update(self.result(), ops.sum(y_true)))

    def result(self):
        return self.value * 1


def test_counts_merge_beyond_the_precision_of_float32():
    assert scores(Own(operator.add), ([0], [2**24]), *[([0], [1])] * 4) == 2**24 + 4


@pytest.mark.parametrize("run_eagerly", [False, True])
@pytest.mark.parametrize(
    "update",
    [ops.maximum, lambda old, new: -ops.maximum(-old, -new), lambda old, new: new, lambda old, new: 0.9 * old + new],
)
def test_state_that_does_not_add_up_is_refused_by_name(update, run_eagerly):
    """Even where the first batch, with its label of 0, changes nothing."""
    fed = kf.FederatedModel.from_keras(identity(metrics=["mae", Own(update)], run_eagerly=run_eagerly))
    with pytest.raises(ModelError, match=r"'own' \(Own\).*does not add up"):
        fed.fit([(column(1), column(0)), (column(1), column(2))], verbose=0)


def test_a_trackers_result_is_merged_under_the_name_that_the_step_gives_it():
    class Tracking(keras.Model):
        def compute_metrics(self, x, y, y_pred, sample_weight=None):
            self.tracker.update_state(y, y_pred)
            return {"renamed": self.tracker.result()}

    inner = identity()
    model = Tracking(inner.inputs[0], inner.outputs[0])
    model.tracker = keras.metrics.RootMeanSquaredError()
    clients = [(column(0), column(1)), (column(0), column(7))]
    assert kf.FederatedModel.from_keras(compiled(model)).evaluate(clients, verbose=0)["renamed"] == 5


def test_evaluate_clients_has_a_row_for_every_id():
    clients = {"b": (column(1, 1), column(1, 4)), "empty": (column(), column()), "a": (column(2), column(0))}
    frame = kf.FederatedModel.from_keras(identity(metrics=["mae"])).evaluate_clients(clients)
    assert list(frame.index) == ["b", "empty", "a"] and list(frame.columns) == ["loss", "mae", "num_examples"]
    np.testing.assert_array_equal(frame, [[4.5, 1.5, 2], [np.nan, np.nan, 0], [4, 2, 1]])
