"""Data as people hold it gives what the same data gives as `(x, y)`."""

import collections
import datetime
import sys

import keras
import numpy as np
import pandas as pd
import pytest

import keras_fed as kf
from keras_fed.client.data_adapter import DataAdapter
from keras_fed.core.task import Batching, Task
from keras_fed.data import datasets
from keras_fed.data.batches.collation import Collation
from keras_fed.errors import DataError, MissingExtraError
from keras_fed.keras_internals import ops
from tests.data.matching.test_names import AB, BA, linear, taken
from tests.frameworks import BACKEND, only_on, tf
from tests.models import QUIET, compiled, keras3_only

X, Y = np.float32([[1, 0], [0, 1], [1, 1]]), np.float32([1, 0, 1])
ONE_STEP = [[0.4 / 3], [0.2 / 3]]  # 0.1 * 2 * mean(x * y), from zero


class Loader(keras.utils.Sequence):
    """Like many, it fills one buffer again and again, and changes its data after each epoch."""

    def __init__(self, size=3, form=lambda x, y: (x, y)):
        super().__init__()
        self.size, self.form, self.epochs, self.buffer = size, form, 0, np.zeros((size, 2), "float32")

    def __len__(self):
        return 3 // self.size

    def __getitem__(self, index):
        rows = slice(index * self.size, (index + 1) * self.size)
        self.buffer[:] = X[rows]
        return self.form(self.buffer, Y[rows])

    def on_epoch_end(self):
        self.epochs += 1
        self.buffer[:] = np.nan


def keyed(x, y):
    return collections.OrderedDict(y=y, x=x)


def pool(**more):
    return tf.data.Dataset.from_tensor_slices({"x": X, "y": Y, **more})


def stacked(items):
    return {key: np.stack([item[key] for item in items]) for key in "xy"}


FORMS = {
    "dict": lambda: [keyed(X, Y)],
    "lists as in LEAF": lambda: [keyed(X.tolist(), Y.tolist())],
    "weights": lambda: [{"x": X, "y": Y, "sample_weight": np.ones(3)}],
    "dataset": lambda: [pool().batch(3)],
    "pooled": lambda: kf.Clients.from_dataset(pool(), partitioner=kf.partition.Shards(1, 1)),
    "pooled with ids": lambda: kf.Clients.from_dataset(pool(user=["u"] * 3), client="user"),
    "collated": lambda: kf.Clients([list(map(keyed, X, Y))], collate=stacked),
    "PyDataset": lambda: [Loader()],
    "PyDataset of dicts": lambda: [Loader(form=keyed)],
    "PyDataset that was read": lambda: [datasets.ReadDataset.of(0, Loader())],
}


@pytest.fixture(scope="module")
def fed():
    return kf.FederatedModel.from_keras(linear(), jit_compile=False)


@pytest.mark.parametrize("form", FORMS)
def test_each_form_is_trained_on_described_and_split(fed, form):
    clients = FORMS[form]()
    clients = clients if isinstance(clients, kf.Clients) else kf.Clients(clients)
    fed.model.set_weights([np.zeros((2, 1))])
    fed.fit(clients, **QUIET)
    np.testing.assert_allclose(fed.model.get_weights()[0], ONE_STEP, rtol=1e-6)
    assert clients.describe()[["examples", "classes"]].tolist() == [3, 2]
    fed.model.set_weights([np.ones((2, 1))])
    rest, held = (fed.evaluate(side, verbose=0) for side in clients.split_examples(0.3, last=True))
    assert (rest["num_examples"], rest["loss"], held["num_examples"], held["loss"]) == (2, 0.5, 1, 1)


def test_predict_takes_keyed_datasets_and_batches_of_frames():
    fed = kf.FederatedModel.from_keras(linear())
    fed.model.set_weights([np.array([[1.0], [10.0]])])
    fed.predict(AB)

    def swapped(x, y):
        return pd.DataFrame(x[:, ::-1].copy(), columns=["b", "a"]), y

    forms = [Loader(), Loader(form=keyed), Loader(form=swapped), iter([swapped(X, Y)])]
    for x in [*forms, pool().batch(2)] if BACKEND == "tensorflow" else forms:
        assert fed.predict(x).ravel().tolist() == [1, 10, 11]


@pytest.mark.parametrize("nest", [list, lambda inputs: dict(zip("xy", inputs, strict=True))])
def test_inputs_that_are_named_x_and_y_stay_inputs(nest):
    inputs = [keras.Input((), name=name) for name in "xy"]
    adapter = DataAdapter(compiled(keras.Model(nest(inputs), keras.layers.Subtract()(inputs))))
    data = {"x": np.ones(1), "y": np.full(1, 2.0)}
    assert taken(adapter, (data, np.full(1, 3.0))) == [1, 2, 3]
    batches = adapter.batches_of(0, data, Collation(), Task(True, 0, 0, Batching()))
    assert batches.signatures()[0].structure[1] is None


def test_a_step_of_ones_own_gets_the_dict():
    class Keyed(keras.Model):
        def test_step(self, *state_and_data):
            *state, data = state_and_data
            logs = {"sum": ops.sum(data["x"]) + ops.sum(data["y"])}
            return (logs, *state) if state else logs

    x = keras.Input((2,))
    loss = "mse" if BACKEND == "tensorflow" else None  # elsewhere, Keras builds it first, and so needs labels
    fed = kf.FederatedModel.from_keras(compiled(Keyed(x, keras.layers.Dense(1)(x)), loss=loss))
    assert fed.evaluate([keyed(X, Y)], verbose=0)["sum"] == 6


def test_the_columns_x_and_y_of_a_table_are_no_labels():
    clients = kf.Clients.from_dataframe(pd.DataFrame({"id": [0], "x": [1.0], "y": [2.0]}), client="id")
    with pytest.raises(DataError, match="has no labels"):
        kf.FederatedModel.from_keras(linear()).fit(clients, **QUIET)


def test_a_pydataset_is_read_once_a_round_and_its_batches_are_shuffled_as_in_keras():
    def epochs(shuffle):
        loader, task = Loader(size=1), Task(True, 0, 0, Batching(epochs=8, shuffle=shuffle))
        batches = DataAdapter(linear()).batches_of(0, loader, Collation(), task)
        assert loader.epochs == 1
        return {tuple(tuple(next(iter(run.examples.columns.values())).values[0]) for run in e) for e in batches.epochs}

    rows = tuple(map(tuple, X))
    assert epochs(False) == {rows}
    assert len(epochs(True)) > 1 and all(sorted(epoch) == sorted(rows) for epoch in epochs(True))


@keras3_only
def test_an_endless_pydataset_is_refused(fed):
    class Endless(keras.utils.PyDataset):
        num_batches = None

    with pytest.raises(DataError, match="Client 0: its PyDataset never ends"):
        fed.fit([Endless()], **QUIET)


def test_a_table_is_its_own_label():
    dense = keras.layers.Dense(2, use_bias=False, kernel_initializer="zeros")
    fed = kf.FederatedModel.from_keras(compiled(keras.Sequential([keras.Input((2,)), dense])), jit_compile=False)
    first, second = (kf.Clients.from_dataframe(f.assign(device=d), client="device") for f, d in [(AB, "p"), (BA, "q")])
    clients = kf.Clients({**first, **second}).map(lambda _, data: (data[0], data[0]))
    fed.fit(clients, **QUIET)
    np.testing.assert_allclose(fed.model.get_weights()[0], 0.1 * np.outer([1, 2], [1, 2]), rtol=1e-6)
    assert clients.describe()["examples"] == 2


class ByOrder(keras.Model):
    def call(self, x):
        return ops.stack([value for key, value in x.items() if key != "id"], axis=1)


DATES = [pd.Timestamp("2024-01-01"), pd.Timestamp("2024-01-01", tz="UTC"), datetime.date(2024, 1, 1), pd.Timedelta(1)]


@pytest.mark.parametrize("date", DATES, ids=str)
def test_dates_that_the_model_does_not_take_are_left_out(date):
    clients = kf.Clients.from_dataframe(AB.assign(day=[date], y=3.0, id=7), client="id", label="y")
    assert clients.describe()["examples"] == 1
    assert taken(DataAdapter(linear()), clients[7]) == [[1, 2], 3]
    assert taken(DataAdapter(ByOrder()), clients[7]) == taken(DataAdapter(ByOrder()), (dict(clients[7][0]), Y[:1] * 3))
    assert taken(DataAdapter(ByOrder()), clients[7]) == [1, 2, 7, 3]
    with pytest.raises(DataError, match="column 'day' holds dates"):
        taken(DataAdapter(linear(3)), clients[7])


def test_a_model_that_goes_through_its_dict_gets_the_first_order():
    fed = kf.FederatedModel.from_keras(compiled(ByOrder()), jit_compile=False)
    for frame in AB, BA:
        clients = kf.Clients.from_dataframe(frame.assign(p=1.0, q=2.0, id=7), client="id", label=["p", "q"])
        assert fed.evaluate(clients, verbose=0)["loss"] == 0
    assert fed.predict(BA).tolist() == [[1, 2]]


@only_on("tensorflow")
def test_tfds_that_cannot_be_imported_gets_the_fix(monkeypatch, tmp_path):
    """Like the real package, this one swallows the error of its parts."""
    (tmp_path / "tensorflow_datasets").mkdir()
    (tmp_path / "tensorflow_datasets/__init__.py").touch()
    (tmp_path / "tensorflow_datasets/public_api.py").write_text("raise RuntimeError('protobuf is too old')")
    monkeypatch.syspath_prepend(tmp_path)
    for name in "tensorflow_datasets", "tensorflow_datasets.public_api":
        monkeypatch.setitem(sys.modules, name, None)  # so that what was there, or its absence, is put back
        del sys.modules[name]
    with pytest.raises(MissingExtraError, match=r"protobuf is too old.*tensorflow-metadata<"):
        kf.Clients.from_tfds("mnist", client="writer")
