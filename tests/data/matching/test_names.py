"""Columns and classes go by name: the first data fixes them, and later data is reordered or refused."""

import copy
import json

import keras
import numpy as np
import pandas as pd
import pytest

import keras_fed as kf
from keras_fed.client.data_adapter import DataAdapter
from keras_fed.core.task import Batching, Task
from keras_fed.data import datasets, examples, names
from keras_fed.data.batches.collation import Collation
from keras_fed.data.columns import NamedArray
from keras_fed.errors import DataError
from tests.frameworks import tf

AB = pd.DataFrame({"a": [1.0], "b": [2.0]})
BA = AB[["b", "a"]]
Y = np.ones(1)


def linear(width=2):
    dense = keras.layers.Dense(1, use_bias=False, kernel_initializer="zeros")
    model = keras.Sequential([keras.Input((width,)), dense])
    model.compile(keras.optimizers.SGD(0.1), "mse")
    return model


def taken(adapter, data):
    """The first example of each array that the model would get."""
    batches = adapter.batches_of("c", data, Collation(), Task(True, 0, 0, Batching()))
    return [column.values[:1].tolist()[0] for column in batches.epochs[0][0].examples.columns.values()]


def test_clients_validation_predict_and_a_loaded_run_follow_the_first_order(tmp_path):
    """One step of 0.1 from zero moves the weights by 0.2 * (1, 2), after which the prediction is exact."""
    fed = kf.FederatedModel.from_keras(linear(), jit_compile=False)
    history = fed.fit([(AB, Y), (BA, Y)], validation_data=[(BA, Y)], verbose=0).history
    np.testing.assert_allclose(fed.model.get_weights()[0], [[0.2], [0.4]], rtol=1e-6)
    assert history["val_loss"] == pytest.approx([0], abs=1e-9)
    fed.save(tmp_path / "run.kfed")
    loaded = kf.FederatedModel.load(tmp_path / "run.kfed")
    np.testing.assert_allclose(loaded.predict(BA), [[1]], rtol=1e-6)
    with pytest.raises(DataError, match=r"In predict, .* it lacks \['b'\], and it adds \['c'\]"):
        loaded.predict(AB.rename(columns={"b": "c"}))


def test_names_are_plain_data_that_another_adapter_can_be_given():
    first, second = DataAdapter(linear()), DataAdapter(linear())
    assert first.names == {}
    taken(first, (BA.rename(columns={"b": " B"}), AB))
    assert first.names == {"x": ["b", "a"], "y": ["a", "b"]}
    second.names = json.loads(json.dumps(first.names))
    assert taken(second, (AB, BA)) == [[2, 1], [1, 2]]


@pytest.mark.parametrize(
    "old, expected", [({}, [1, 2]), ({"columns": None}, [1, 2]), ({"columns": ["b", "a"]}, [2, 1])]
)
def test_the_state_of_older_checkpoints_is_restored(old, expected):
    adapter = DataAdapter(linear())
    adapter.restore({"single": True, "nests": [False, False], "padding": [0, "right"], "table": None, **old})
    assert taken(adapter, (AB, AB)) == [expected, expected]


def test_each_nested_table_has_its_own_order_whatever_keras_calls_the_inputs():
    def adapter():
        inputs = [keras.Input((2,)), keras.Input((2,))]
        return DataAdapter(keras.Model(inputs, keras.layers.Add()(inputs)))

    first, second = adapter(), adapter()
    taken(first, ((AB, BA), Y))
    second.restore(first.state())
    table = examples.NamedColumns({"a": np.ones(1), "id": np.zeros(1), "b": np.full(1, 2.0)}, "id")
    assert taken(second, ((BA, table), Y)) == [[1, 2], [2, 1], 1]


def test_a_model_without_declared_inputs_gets_nested_frames_by_name():
    class Model(keras.Model):
        def call(self, x):
            return x["numbers"]

    adapter = DataAdapter(Model())
    taken(adapter, ({"numbers": AB}, {"out": BA}))
    assert taken(adapter, ({"numbers": BA}, {"out": AB})) == [[1, 2], [2, 1]]


def test_data_that_is_refused_or_empty_fixes_nothing():
    adapter = DataAdapter(linear())
    with pytest.raises(DataError, match="has shape"):
        taken(adapter, (AB.assign(c=3.0), Y))
    adapter.batches_of("c", (BA[:0], Y[:0]), Collation(), Task(True, 0, 0, Batching()))
    assert adapter.names == {}


def test_arrays_and_frames_without_names_go_by_position():
    adapter = DataAdapter(linear())
    unnamed = pd.DataFrame(BA.to_numpy())
    given = [unnamed, unnamed[[1, 0]], AB, unnamed, BA.to_numpy(), BA]
    assert [taken(adapter, (x, Y))[0] for x in given] == [[2, 1], [2, 1], [1, 2], [2, 1], [2, 1], [1, 2]]


@pytest.mark.parametrize("names", [["t", "T"], ["client", "b"], [10, 20]])
def test_awkward_names_are_told_apart(names):
    adapter, frame = DataAdapter(linear()), AB.set_axis(names, axis=1)
    assert taken(adapter, (frame, Y))[0] == taken(adapter, (frame[names[::-1]], Y))[0] == [1, 2]


def test_a_lone_feature_must_keep_its_name():
    adapter = DataAdapter(linear(1))
    taken(adapter, (AB[["a"]], Y))
    with pytest.raises(DataError, match=r"Client 'c': input .* is the column 'b', but .* it was 'a'"):
        taken(adapter, (AB[["b"]], Y))


def label_column(name):
    return kf.Clients.from_dataframe(pd.DataFrame({"site": "s", name: np.float32([1])}), client="site", label=name)[
        "s"
    ][1]


@pytest.mark.parametrize(
    "label",
    [
        label_column,
        lambda name: label_column(name).astype("float64")[:, None].copy(),
        lambda name: pd.Series(Y, name=name),
        lambda name: pd.DataFrame({name: Y}),
    ],
)
def test_a_label_must_keep_its_name_unless_it_is_computed(label):
    first, resumed, x = DataAdapter(linear()), DataAdapter(linear()), np.ones((1, 2), "float32")
    for name in "died", "Died ", "died":
        taken(first, (x, label(name)))
    resumed.restore(first.state())
    for adapter in first, resumed:
        assert adapter.names == {"y": ["died"]}
        with pytest.raises(DataError, match=r"Client 'c': y is the column 'survived', but .* it was 'died'"):
            taken(adapter, (x, label("survived")))
    assert taken(first, (x, 1 - label_column("survived")))[1] == 0


def test_the_names_of_two_adapters_are_merged_or_refused():
    fixed = {"x": ["a", "b"], "class_names": ["cat"]}
    both = names.merged(fixed, {"x": ["b", "a"], "y": ["died"], "class_names": ["cat", "dog"]})
    assert both == {"x": ["a", "b"], "y": ["died"], "class_names": ["cat", "dog"]}
    for other in {"x": ["a", "c"]}, {"y": ["survived"]}, {"class_names": ["cat", "fox"]}:
        with pytest.raises(DataError, match="first data"):
            names.merged(both, other)


def test_named_labels_keep_their_names_only_while_their_columns_stay():
    adapter = DataAdapter(linear())
    taken(adapter, (AB, AB))
    y = NamedArray.of(np.array([[4.0, 3.0], [2.0, 1.0]]), ["b", "a"])
    assert taken(adapter, (AB, y[np.array([1])]))[1] == [1, 2]
    assert taken(adapter, (AB, y[1:, ::-1]))[1] == [1, 2]
    assert taken(adapter, (AB, copy.deepcopy(y[1:])))[1] == [1, 2]
    rebuild, arguments = y[1:].__reduce__()
    assert rebuild(*arguments).names == ("b", "a")
    assert type(y * 2) is np.ndarray and isinstance(y.sum(), float)


def test_several_label_columns_go_by_name():
    frame, adapter = AB.assign(site="s", p=3.0, q=4.0), DataAdapter(linear())
    for label in ["p", "q"], ["q", "p"]:
        clients = kf.Clients.from_dataframe(frame, client="site", label=label)
        assert taken(adapter, clients.split_examples(0.1)[0]["s"])[1] == [3, 4]


def dataset(class_names):
    made = tf.data.Dataset.from_tensors((AB.to_numpy(), np.zeros(1, "int32")))
    made.class_names = class_names
    return made


@pytest.mark.parametrize(
    "send",
    [
        lambda data: data,
        lambda data: datasets.ReadDataset.of("c", data.prefetch(1)),
        lambda data: data.unbatch().filter(lambda x, y: y >= 0).cache().shuffle(2).batch(1).prefetch(1),
        lambda data: data.map(lambda x, y: (x / 2, 0.9 * tf.one_hot(y, 2), tf.gather([1.0, 2.0], y)), 2).take(1),
        lambda data: tf.data.Dataset.zip((data.map(lambda x, _: x), data.map(lambda _, y: y))),
        lambda data: dataset(["cat", "dog"]).concatenate(data),
        lambda data: data.concatenate(data).map(lambda x, y: {"x": x, "y": y}).map(dict),
    ],
)
@pytest.mark.parametrize(
    "classes, difference",
    [(["dog"], r"it lacks \['cat'\]"), pytest.param(["dog", "cat"], "order differs", marks=pytest.mark.slow)],
)
def test_datasets_must_agree_on_the_numbers_of_their_classes(send, classes, difference):
    adapter = DataAdapter(linear())
    for agreeing in ["cat"], ["cat", "dog"], ["cat"]:
        taken(adapter, send(dataset(agreeing)))
    assert adapter.names == {"class_names": ["cat", "dog"]}
    with pytest.raises(DataError, match=f"Client 'c'.*{difference}.*`class_names=`"):
        taken(adapter, send(dataset(classes)))


@pytest.mark.parametrize("relabel", [lambda x, y: (x, x), lambda x, y: (x, tf.gather([1], y))])
def test_classes_end_where_the_labels_are_dropped_or_renumbered(relabel):
    adapter = DataAdapter(linear())
    taken(adapter, dataset(["dog"]).map(relabel).prefetch(1))
    assert adapter.names == {}


@pytest.mark.parametrize(
    "collate, sampler", [(lambda chosen: chosen, None), (None, kf.samplers.Random(max_examples=1))]
)
def test_a_dataset_is_refused_with_what_cannot_change_its_batches(collate, sampler):
    with pytest.raises(DataError, match="`sampler` and `collate` cannot take effect"):
        DataAdapter(linear()).batches_of(
            0, dataset([]), Collation(collate), Task(True, 0, 0, Batching(sampler=sampler))
        )
