"""NaN in a simulated client's data is an error, unless the model takes it."""

import keras
import numpy as np
import pandas as pd
import pytest

import keras_fed as kf
from keras_fed.errors import ClientWarning, DataError
from keras_fed.keras_internals import ops
from tests.data.forms import dataset
from tests.data.matching.test_names import linear
from tests.models import QUIET, compiled, first_weight

X, Y = np.float32([[1, 0], [0, 1]]), np.float32([1, 1])
GAP = np.float32([[1, 0], [0, np.nan]])


def wrapped(model):
    return kf.FederatedModel.from_keras(model, jit_compile=False)


@pytest.mark.parametrize(
    "bad, place",
    [
        ((pd.DataFrame(GAP, columns=["age", "bmi"]), Y), r"the column \['bmi'\] of input"),
        pytest.param(
            dataset([(GAP[:1], Y[:1]), (GAP[1:], Y[1:])]), r"the column \[1\] of input", marks=pytest.mark.slow
        ),
        pytest.param((X, np.float32([1, np.inf])), "y,", marks=pytest.mark.slow),
    ],
)
def test_fit_and_evaluate_name_the_client_and_the_column(bad, place):
    fed = wrapped(linear())
    for call in fed.fit, fed.evaluate:
        with pytest.raises(DataError, match=f"Client 'bad': there is NaN or infinity in {place}"):
            call({"good": (X, Y), "bad": bad}, verbose=0)
    assert fed.round == 0 and not first_weight(fed.model).any()


def test_a_gap_that_spoils_only_the_loss_is_found():
    with pytest.raises(DataError, match="Client 0: there is NaN or infinity in y"):
        wrapped(compiled(linear(), loss="hinge")).fit([(X, np.float32([1, np.nan]))], **QUIET)


def test_a_model_may_impute_and_mask_gaps_and_is_left_out_only_where_it_diverges():
    def masked(y, predicted):
        return ops.square(ops.where(ops.not_equal(y, y), predicted, y) - predicted)

    impute = keras.layers.Lambda(lambda x: ops.where(ops.not_equal(x, x), 2.0, x))
    model = keras.Sequential([keras.Input((2,)), impute, linear().layers[0]])
    fed = wrapped(compiled(model, loss=masked, metrics=["mae"]))
    clients = {"gaps": (GAP, np.float32([[np.nan], [1]])), "wild": (GAP, 1e30 * Y[:, None])}
    with pytest.warns(ClientWarning, match="client 'wild'.*not finite"):
        fed.fit(clients, **QUIET)
    np.testing.assert_allclose(first_weight(model), [0, 0.2])  # 0.1 * 2 * x * y / 2, of the second example
    assert fed.evaluate([clients["gaps"]], verbose=0)["loss"] == pytest.approx(0.6**2 / 2)
