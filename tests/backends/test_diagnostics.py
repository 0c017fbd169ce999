"""Errors name their cause, and the kind of a failure decides whether a client is dropped or the run ends."""

import keras
import numpy as np
import pandas as pd
import pytest

import keras_fed as kf
from keras_fed.backends.common import diagnostics
from keras_fed.client.data_adapter import DataAdapter
from keras_fed.core.task import Batching, Task
from keras_fed.data.batches.collation import Collation
from keras_fed.errors import ClientWarning, DataError
from tests.frameworks import BACKEND, only_on, tf
from tests.models import QUIET, compiled
from tests.tiers import slow

layers = keras.layers
ONES = np.ones((2, 1), "float32")
WORDS = "sensor out of range, which is incompatible with life"


def assertion(x):
    with tf.control_dependencies([tf.debugging.Assert(tf.reduce_all(x != 13), [WORDS])]):
        return tf.identity(x)


def numerics(x):
    return tf.debugging.check_numerics(1 / (x - 13), WORDS)


def python(x):
    def check(values):
        if (values == 13).any():
            raise ValueError(WORDS)
        return values

    if BACKEND == "torch":
        return x if x.is_meta else check(x)
    if BACKEND == "jax":
        import jax

        return jax.pure_callback(check, x, x) if isinstance(x, jax.core.Tracer) else check(x)
    return tf.ensure_shape(tf.numpy_function(check, [x], tf.float32), (None, 1))


def kernel(x):
    """Its message has none of the usual words for a misfit."""
    return tf.strings.to_number(tf.where(x == 13, "thirteen", "1"))


def fit_with(function, run_eagerly=False, **options):
    model = keras.Sequential([keras.Input((1,)), layers.Lambda(function, output_shape=(1,)), layers.Dense(1)])
    fed = kf.FederatedModel.from_keras(compiled(model, run_eagerly=run_eagerly), jit_compile=False, **options)
    return fed.fit([(ONES, ONES), (13 * ONES, ONES)], **QUIET).history


@pytest.mark.parametrize("run_eagerly", [False, True])
@pytest.mark.parametrize(
    "function", [*(pytest.param(f, marks=only_on("tensorflow")) for f in (assertion, numerics)), python]
)
def test_an_assertion_or_python_code_drops_the_client_whatever_it_says(function, run_eagerly):
    with pytest.warns(ClientWarning, match="client 1 "):
        assert fit_with(function, run_eagerly)["num_failed"] == [1]


@pytest.mark.parametrize(("run_eagerly", "label"), [(False, 2), (True, 2), slow(False, -1)])
def test_a_class_that_the_model_lacks_ends_the_run(run_eagerly, label):
    model = keras.Sequential([keras.Input((1,)), layers.Dense(2, "softmax")])
    compiled(model, loss="sparse_categorical_crossentropy", run_eagerly=run_eagerly)
    with pytest.raises(DataError, match="Client 1: the model cannot take its data"):
        kf.FederatedModel.from_keras(model).fit([(ONES, np.array([0, 1])), (ONES, np.array([0, label]))], **QUIET)


@only_on("tensorflow")
@pytest.mark.parametrize("run_eagerly", [False, True])
def test_a_kernel_that_rejects_the_data_ends_the_run_whatever_it_says(run_eagerly):
    with pytest.raises(DataError, match=r"Client 1: the model cannot take its data.*thirteen"):
        fit_with(kernel, run_eagerly)


class Undeclared(keras.Model):
    def __init__(self):
        super().__init__()
        self.dense = layers.Dense(3, "softmax")

    def call(self, x):
        return self.dense(x)


@pytest.mark.parametrize("bad", [(np.ones((2, 4)), np.ones((2, 3))), (np.ones((2, 2)), np.ones((2, 5)))])
def test_a_shape_that_keras_rejects_ends_an_eager_run(bad):
    fed = kf.FederatedModel.from_keras(compiled(Undeclared(), loss="categorical_crossentropy", run_eagerly=True))
    with pytest.raises(DataError, match="Client 1"):
        fed.fit([(np.ones((2, 2)), np.ones((2, 3))), bad], **QUIET)


@pytest.mark.parametrize("run_eagerly", [False, True])
def test_text_labels_are_named(run_eagerly):
    model = keras.Sequential([keras.Input((1,)), layers.Dense(2, "softmax")])
    fed = kf.FederatedModel.from_keras(compiled(model, loss="sparse_categorical_crossentropy", run_eagerly=run_eagerly))
    with pytest.raises(DataError, match=r"Client 0: .*the column \['kind'\] of y, are text.*StringLookup"):
        fed.fit([(ONES, pd.Series(["benign", "attack"], name="kind"))], **QUIET)


def batches(model, data, **batching):
    return DataAdapter(model).batches_of("c", data, Collation(), Task(True, 0, 0, Batching(**batching)))


def stepwise():
    return keras.Sequential([keras.Input((2, 1)), layers.Dense(3)])


@pytest.mark.parametrize(
    "build, loss, y",
    [
        (stepwise, lambda y, p: p, [[0, 1]]),
        (Undeclared, keras.losses.SparseCategoricalCrossentropy(), [[0, 1]]),
        (Undeclared, lambda y, p: p, [[0, 2]]),
    ],
)
def test_class_weight_is_refused_for_a_class_number_per_step(build, loss, y):
    with pytest.raises(DataError, match=r"Client 'c': `class_weight`.*a label for each step"):
        batches(compiled(build(), loss=loss), (np.ones((1, 2, 1)), np.array(y)), class_weight={1: 5.0})


@pytest.mark.parametrize("y", [[[[0], [1]]], [[[1, 0, 0], [0, 1, 0]]]])
def test_class_weight_takes_steps_whose_labels_have_an_axis_for_the_class(y):
    weighted = batches(compiled(stepwise()), (np.ones((1, 2, 1)), np.array(y)), class_weight={1: 5.0})
    assert weighted.epochs[0][0].examples.columns["sample_weight"].values.tolist() == [[1, 5]]


@pytest.mark.parametrize("sparse", [False, pytest.param(True, marks=only_on("tensorflow", "jax"))])
def test_the_columns_that_are_not_finite_are_named_and_no_value_is(sparse):
    x = keras.Input((3,), name="numbers", sparse=sparse)
    model = keras.Model(x, layers.Dense(1)(x))
    frame = pd.DataFrame({"I1": [np.nan, 4711], "I2": [0, 4711], "I3": [4711, np.inf]})
    assert str(diagnostics.not_finite(batches(model, (frame, np.array([np.nan, 4711]))))) == (
        "its update is not finite, and there is NaN or infinity in the columns ['I1', 'I3'] of input 'numbers' and y; "
        "fill in those values, or drop those examples"
    )
    cause = diagnostics.not_finite(batches(model, (np.ones((2, 3)), ONES)))
    assert isinstance(cause, FloatingPointError) and str(cause).endswith("or scale the data")
