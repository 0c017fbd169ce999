"""What a server sends to an export, whatever the inputs are called."""

import keras
import numpy as np
import pytest

import keras_fed as kf
from tests.frameworks import only_on, tf
from tests.saving.export.test_export import litert

pytestmark = only_on("tensorflow")

SERVED = {
    "class": "class_",
    "self": "self_",
    "年齢": "u5e74u9f62",
    "体重": "u4f53u91cd",
    "größe": "gr__e",
    "Age": "Age",
    "age": "age_",
}


def test_any_input_name_is_exported(tmp_path):
    inputs = [keras.Input((1,), name=name) for name in SERVED]
    fed = kf.FederatedModel.from_keras(keras.Model(inputs, keras.layers.Concatenate()(inputs)), loss="mse")
    request = {name: tf.constant([[float(i)]]) for i, name in enumerate(SERVED.values())}
    fed.export(tmp_path / "1")
    fed.export(tmp_path / "m.tflite", "litert")
    loaded = tf.saved_model.load(str(tmp_path / "1"))
    served = loaded.signatures["serving_default"](**request)["output_0"], loaded.serve(list(request.values()))
    for result in *served, litert(tmp_path / "m.tflite", **request):
        assert np.array(result).tolist() == [list(range(len(SERVED)))]


def served_in_a_session(folder, **request):
    """As TensorFlow Serving runs it, where nothing compares the shapes of a request with those of the signature."""
    from tensorflow.core.protobuf import config_pb2

    with tf.Graph().as_default(), tf.compat.v1.Session() as session:
        signature = tf.compat.v1.saved_model.load(session, ["serve"], str(folder)).signature_def["serving_default"]
        specs = [signature.inputs[name] for name in request]
        options = config_pb2.CallableOptions(
            feed=[spec.name for spec in specs], fetch=[signature.outputs["output_0"].name]
        )
        dtypes = [tf.as_dtype(spec.dtype).as_numpy_dtype for spec in specs]
        return session._make_callable_from_options(options)(*map(np.array, request.values(), dtypes))[0].tolist()


@pytest.mark.parametrize("other", [pytest.param("price", marks=pytest.mark.slow), "bag_values"])
def test_a_request_may_have_no_values_for_a_sparse_input(tmp_path, other):
    bag, price = keras.Input((50,), sparse=True, name="bag"), keras.Input((1,), name=other)
    dense = keras.layers.Dense(1, kernel_initializer="ones", bias_initializer="ones")
    model = keras.Model([bag, price], keras.layers.Add()([dense(bag), price]))
    kf.FederatedModel.from_keras(model, loss="mse").export(tmp_path)
    rest = {"bag_shape": [2, 50], other.replace("values", "values_"): [[10], [20]]}
    assert served_in_a_session(tmp_path, bag_indices=[], bag_values=[], **rest) == [[11], [21]]
    assert served_in_a_session(tmp_path, bag_indices=[[1, 7]], bag_values=[3], **rest) == [[11], [24]]
