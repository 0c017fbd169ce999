import json
import os
import subprocess
import sys

import keras
import numpy as np
import pytest
import scipy.sparse

import keras_fed as kf
from keras_fed.errors import ArgumentError, ModelError
from tests import zoo
from tests.frameworks import only_on, tf
from tests.models import QUIET, compiled, first_weight, id_clients, keras3_only, lookup, pair, pooled, scalar
from tests.saving import runs

pytestmark = only_on("tensorflow")
SLOW = pytest.mark.slow

# Entries are out of order, and the second and the last example are empty.
BAG = {"bag_indices": [[2, 7], [0, 499], [0, 3]], "bag_values": [2.0, 1.0, -1.0], "bag_shape": [4, 500]}
BAG_MATRIX = scipy.sparse.coo_matrix((BAG["bag_values"], np.transpose(BAG["bag_indices"])), BAG["bag_shape"]).tocsr()

WITHOUT_KERAS_FED = """
import json, sys
sys.modules["keras_fed"] = None
import keras, tensorflow as tf
bag = json.loads(sys.argv[1])
sparse = tf.sparse.reorder(tf.SparseTensor(*bag.values()))
loaded = tf.saved_model.load("served")
default = loaded.signatures["serving_default"]
specs = default.structured_input_signature[1]
flat = default(**{name: tf.constant(bag[name], spec.dtype) for name, spec in specs.items()})
results = keras.models.load_model("m.keras")(sparse), loaded.serve(sparse), flat["output_0"]
print(json.dumps([result.numpy().tolist() for result in results]))
"""


def trained(make):
    fed, clients, fit = make()
    fed.fit(clients, rounds=2, verbose=0, **fit)
    return fed, clients


def litert(path, **inputs):
    if keras.__version__.startswith("2"):  # whose TensorFlow has the interpreter in it
        interpreter = tf.lite.Interpreter(str(path))
    else:
        from ai_edge_litert.interpreter import Interpreter

        interpreter = Interpreter(str(path))
    runner = interpreter.get_signature_runner("serving_default")
    return runner(**{name: np.array(inputs[name], own["dtype"]) for name, own in runner.get_input_details().items()})[
        "output_0"
    ]


@pytest.mark.slow
def test_a_sparse_input_is_served_sparse_without_keras_fed(tmp_path):
    fed, _ = trained(runs.sparse_input)
    fed.model.save(tmp_path / "m.keras")
    fed.export(tmp_path / "served")

    def output(*arguments):
        done = subprocess.run([sys.executable, *arguments], capture_output=True, text=True, cwd=tmp_path, timeout=200)
        assert done.returncode == 0, done.stderr[-2000:]
        return done.stdout

    for result in json.loads(output("-c", WITHOUT_KERAS_FED, json.dumps(BAG))):
        np.testing.assert_allclose(result, fed.predict(BAG_MATRIX), atol=1e-6)
    cli = "-m tensorflow.python.tools.saved_model_cli show --dir served --tag_set serve --signature_def serving_default"
    shown = " ".join(output(*cli.split()).split())
    for name, dtype, shape in ("indices", "INT64", "-1, 2"), ("values", "FLOAT", "-1"), ("shape", "INT64", "2"):
        assert f"inputs['bag_{name}'] tensor_info: dtype: DT_{dtype} shape: ({shape})" in shown
    assert shown.count("inputs[") == 3 and "tensorflow/serving/predict" in shown


@pytest.mark.parametrize("make", [runs.adapted, pytest.param(runs.subclassed_with_local_weights, marks=SLOW)])
def test_a_saved_model_has_named_inputs_vocabularies_and_no_dropout(tmp_path, make):
    fed, clients = trained(make)
    x = kf.Clients(clients)[0 if make is runs.adapted else "a"][0]
    client = None if make is runs.adapted else "a"
    fed.export(tmp_path, client=client)
    fed.export(tmp_path, client=client)
    loaded = tf.saved_model.load(str(tmp_path))
    assert len(loaded.trainable_variables) == len(fed.model.trainable_weights) <= len(loaded.variables)
    default = loaded.signatures["serving_default"]
    tensors = {name: tf.constant(x[name], spec.dtype) for name, spec in default.structured_input_signature[1].items()}
    for result in loaded.serve(tensors), default(**tensors)["output_0"]:
        np.testing.assert_allclose(result, fed.predict(x, client=client), atol=1e-6)


def test_litert_runs_a_table_model_and_can_quantize_it(tmp_path, capsys):
    fed, (x, _) = kf.FederatedModel.from_keras(pooled(rows=20_000)), id_clients()[1]
    fed.fit(id_clients(), **QUIET)
    for quantize, tolerance, width in (None, 1e-6, 4), ("float16", 1e-4, 2), ("int8", 2e-3, 1):
        fed.export(tmp_path / "m.tflite", "litert", quantize=quantize)
        np.testing.assert_allclose(litert(tmp_path / "m.tflite", ids=x), fed.predict(x, verbose=0), atol=tolerance)
        assert 0 < (tmp_path / "m.tflite").stat().st_size - 80_000 * width < 10_000
    assert capsys.readouterr().out == ""  # the converter prints nothing


class Reads(keras.layers.Layer):
    def build(self, _):
        self.table = self.add_weight(shape=(500, 2), name="table")

    def call(self, bag):
        table = tf.convert_to_tensor(self.table)
        ids = bag.with_values(bag.indices[:, 1])
        means = [tf.nn.safe_embedding_lookup_sparse(table, ids, combiner=how) for how in ("sum", "mean", "sqrtn")]
        return tf.concat([tf.sparse.sparse_dense_matmul(bag, table), *means], 1)

    def compute_output_shape(self, shape):
        return shape[0], 8


@pytest.mark.parametrize(
    "layer", [pytest.param(lambda: keras.layers.Dense(3, bias_initializer="ones"), marks=SLOW), Reads]
)
def test_litert_runs_a_sparse_input(tmp_path, layer):
    bag = keras.Input((500,), sparse=True, name="bag")
    fed = kf.FederatedModel.from_keras(compiled(keras.Model(bag, layer()(bag))))
    fed.export(tmp_path / "m.tflite", format="litert")
    np.testing.assert_allclose(litert(tmp_path / "m.tflite", **BAG), fed.predict(BAG_MATRIX), atol=1e-6)
    full = {"bag_indices": [[0, 5]], "bag_values": [1], "bag_shape": [1, 500]}
    np.testing.assert_allclose(litert(tmp_path / "m.tflite", **full), fed.predict(np.eye(500)[5:6]), atol=1e-6)
    empty = {"bag_indices": np.zeros((0, 2)), "bag_values": [], "bag_shape": [1, 500]}
    np.testing.assert_allclose(litert(tmp_path / "m.tflite", **empty), fed.predict(np.zeros((1, 500))), atol=1e-6)


def test_what_litert_cannot_run_is_refused_by_name(tmp_path):
    with pytest.raises(ModelError, match="LiteRT cannot run the op StringToHashBucketFast"):
        kf.FederatedModel.from_keras(zoo.CASES["hashing"]().model).export(tmp_path / "m.tflite", "litert")
    assert os.listdir(tmp_path) == []


@pytest.mark.slow
def test_a_recurrent_model_runs_with_a_fixed_batch_size(tmp_path):
    layers = [keras.Input((3,), dtype="int32", name="ids"), keras.layers.Embedding(30, 2), keras.layers.GRU(2)]
    fed, x = kf.FederatedModel.from_keras(compiled(keras.Sequential(layers))), id_clients()[0][0]
    fed.export(tmp_path / "m.tflite", "litert", batch_size=3)
    np.testing.assert_allclose(litert(tmp_path / "m.tflite", ids=x), fed.predict(x), atol=1e-6)


def test_local_weights_go_in_only_for_a_named_client(tmp_path):
    fed = kf.FederatedModel.from_keras(lookup(3), local_weights="table")
    fed.fit({"ann": pair([1], [5]), "bo": pair([2], [7])}, **QUIET)
    with pytest.raises(ArgumentError, match=r"no client has trained.*client=id.*from_keras\(fed.model\)"):
        fed.export(tmp_path / "served")
    for run, client, expected in (kf.FederatedModel.from_keras(fed.model), None, [0, 0, 0]), (fed, "bo", [0, 0, 7]):
        run.export(tmp_path / "served", client=client)
        loaded = tf.saved_model.load(str(tmp_path / "served"))
        assert loaded.serve([0, 1, 2]).numpy().ravel().tolist() == expected
    fed.export(tmp_path / "m.tflite", "litert", client="ann")
    assert litert(tmp_path / "m.tflite", id=[0, 1, 2]).ravel().tolist() == [0, 5, 0]
    assert not first_weight(fed.model).any()
    with pytest.raises(ArgumentError, match=r"'anne' has no local weights here. Did you mean 'ann'"):
        fed.export(tmp_path / "served", client="anne")


def recommender(users, films, shared=False):
    kind, dtype = (
        (keras.layers.StringLookup, "string") if isinstance(users[0], str) else (keras.layers.IntegerLookup, "int64")
    )
    inputs = {name: keras.Input((), dtype=dtype, name=name) for name in ("user", "film")}
    lookups = [kind(vocabulary=users + films)] * 2 if shared else [kind(vocabulary=users), kind(vocabulary=films)]
    rows = [
        keras.layers.Embedding(lookup.vocabulary_size(), 1, name=f"{name}s")(lookup(inputs[name]))
        for name, lookup in zip(inputs, lookups, strict=True)
    ]
    return compiled(keras.Model(inputs, rows[0] + rows[1]))


NAMES, NUMBERS = ["ann@example.org", "bo@example.org", "cy@example.org"], [7_000_001, 7_000_002, 7_000_003]


@pytest.mark.parametrize(
    "users, films, clients, local",
    [
        (NAMES, ["f", "g"], NAMES, ["users"]),
        pytest.param(NAMES, ["f", "g"], NAMES, ["films"], marks=SLOW),
        pytest.param(NAMES, ["f", "g"], ["phone", "tablet"], ["users"], marks=SLOW),
        pytest.param(NUMBERS, [1, 2], NUMBERS, ["users", "films"], marks=SLOW),
    ],
)
def test_one_users_export_names_no_other_and_predicts_the_same(users, films, clients, local, tmp_path):
    def rated(user, *films):
        return {"user": np.array([user] * len(films)), "film": np.array(films)}

    fed = kf.FederatedModel.from_keras(recommender(users, films), local_weights=local, jit_compile=False)
    fed.fit({clients[i]: (rated(users[i], films[i]), np.ones(1)) for i in range(2)}, **QUIET)  # the third never trains
    x = rated(users[0], *films)
    expected = fed.predict(x, client=clients[0])
    fed.export(tmp_path / "served", client=clients[0])
    served = tf.saved_model.load(str(tmp_path / "served"))
    np.testing.assert_allclose(served.serve({name: tf.constant(x[name]) for name in x}), expected, atol=1e-6)
    if clients is NAMES and local == ["users"]:
        fed.export(tmp_path / "m.tflite", "litert", client=clients[0])
        np.testing.assert_allclose(litert(tmp_path / "m.tflite", **x), expected, atol=1e-6)
    content = b"".join(path.read_bytes() for path in tmp_path.rglob("*") if path.is_file())
    for other in users[1:]:
        assert (other.encode() if isinstance(other, str) else np.int64(other).tobytes()) not in content
    assert fed.model.layers[2].vocabulary_size() + fed.model.layers[3].vocabulary_size() == 7


def test_an_export_that_needs_other_users_ids_is_refused(tmp_path):
    fed = kf.FederatedModel.from_keras(recommender(NAMES, ["f"], shared=True), local_weights="users")
    fed.fit({NAMES[0]: ({"user": np.array(NAMES[:1]), "film": np.array(["f"])}, np.ones(1))}, **QUIET)
    with pytest.raises(ModelError, match="would name other clients"):
        fed.export(tmp_path, client=NAMES[0])


def test_a_folder_of_other_things_is_not_replaced(tmp_path):
    fed = kf.FederatedModel.from_keras(lookup())
    fed.export(tmp_path)
    (tmp_path / "notes.txt").write_text("mine")
    with pytest.raises(ArgumentError, match=r"'notes.txt' is no part of an export"):
        fed.export(tmp_path)
    assert {"notes.txt", "saved_model.pb"} < set(os.listdir(tmp_path))


def test_inputs_have_steady_names_and_columns_that_the_model_ignores_are_left_out(tmp_path):
    def names(fed):
        fed.export(tmp_path)
        return sorted(tf.saved_model.load(str(tmp_path)).signatures["serving_default"].structured_input_signature[1])

    fed = kf.FederatedModel.from_keras(runs.Factors(2), loss="mse")
    fed.build([({"user": np.zeros(2, int), "item": np.zeros(2, int), "shop": np.zeros(2)}, np.ones(2))])
    assert names(fed) == ["item", "user"] and names(kf.FederatedModel.from_keras(scalar())) == ["inputs"]


@pytest.mark.slow
@keras3_only
def test_a_saved_model_serves_as_a_base_and_is_exported_with_its_head(tmp_path):
    inner, ((x, y),) = trained(runs.adapted)
    inner.export(tmp_path / "base")
    inputs = {"word": keras.Input((1,), dtype="string"), "price": keras.Input((1,))}
    base = keras.layers.TFSMLayer(str(tmp_path / "base"), trainable=False)
    fed = kf.FederatedModel.from_keras(compiled(keras.Model(inputs, keras.layers.Dense(1)(base(inputs)))))
    assert fed.fit([(x, y)], **QUIET).history["upload_bytes"] == [8 + 3 * 4]  # the head, and the ids of three rows
    fed.export(tmp_path / "both")
    tensors = {"word": tf.constant(x["word"]), "price": tf.constant(x["price"], tf.float32)}
    loaded = tf.saved_model.load(str(tmp_path / "both"))
    np.testing.assert_allclose(loaded.serve(tensors), fed.predict(x), atol=1e-6)
