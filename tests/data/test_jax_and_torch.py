"""The tensors, datasets and loaders of JAX and PyTorch, each of which works on both backends."""

import sys

import numpy as np
import pytest

import keras_fed as kf
from keras_fed.client.data_adapter import DataAdapter
from keras_fed.data import columns, datasets, digest
from keras_fed.errors import ArgumentError, DataError, MissingExtraError
from tests.data.matching.test_names import linear, taken
from tests.data.test_ordinary_data import ONE_STEP, Loader, X, Y
from tests.frameworks import BACKEND
from tests.models import QUIET

if BACKEND == "tensorflow":
    pytest.skip("this is about jax and torch", allow_module_level=True)

import jax.numpy as jnp
import torch
from jax.experimental import sparse
from torch.utils.data import DataLoader, Subset, TensorDataset

ONE = {"partitioner": kf.partition.Shards(1, 1)}


def pairs():
    return TensorDataset(torch.tensor(X), torch.tensor(Y))


FORMS = {
    "jax": lambda: [(jnp.array(X), jnp.array(Y))],
    "bfloat16": lambda: [(torch.tensor(X).bfloat16(), jnp.array(Y, jnp.bfloat16))],
    "with gradients": lambda: [(torch.tensor(X, requires_grad=True), torch.tensor(Y, requires_grad=True))],
    "lists of tensors": lambda: [(list(torch.tensor(X)), list(torch.tensor(Y)))],
    "BCOO": lambda: [(sparse.BCOO.fromdense(X, nse=6), Y)],
    "torch sparse": lambda: [(torch.tensor(X).to_sparse(), Y)],
    "loader": lambda: [DataLoader(pairs(), 3)],
    "loader that was read": lambda: [datasets.ReadDataset.of(0, DataLoader(pairs(), 3))],
    "loader of dicts": lambda: [DataLoader([{"x": x, "y": y} for x, y in pairs()], 3)],
    "pooled tensors": lambda: kf.Clients.from_arrays(*pairs().tensors, client=torch.zeros(3, dtype=int)),
    "pooled dataset": lambda: kf.Clients.from_dataset(pairs(), client=None, partitioner=lambda x, y: [range(3)]),
    "pooled loader": lambda: kf.Clients.from_dataset(DataLoader(pairs(), 2), partitioner=lambda x, y: [range(3)]),
    "pooled PyDataset": lambda: kf.Clients.from_dataset(Loader(1), partitioner=lambda x, y: [range(3)]),
}


@pytest.fixture(scope="module")
def fed():
    return kf.FederatedModel.from_keras(linear())


@pytest.mark.filterwarnings("ignore::keras_fed.errors.DensifiedWarning")  # the model's input is dense
@pytest.mark.parametrize("form", FORMS)
def test_each_form_is_trained_on_described_and_split(fed, form):
    clients = kf.Clients(FORMS[form]())
    fed.model.set_weights([np.zeros((2, 1))])
    fed.fit(clients, **QUIET)
    np.testing.assert_allclose(fed.model.get_weights()[0], ONE_STEP, rtol=1e-6)
    assert clients.describe()[["examples", "classes"]].tolist() == [3, 2]
    fed.model.set_weights([np.ones((2, 1))])
    rest, held = (fed.evaluate(side, verbose=0) for side in clients.split_examples(0.3, last=True))
    assert (rest["num_examples"], rest["loss"], held["num_examples"], held["loss"]) == (2, 0.5, 1, 1)


def test_predict_takes_them(fed):
    fed.model.set_weights([np.array([[1.0], [10.0]])])
    for x in jnp.array(X), torch.tensor(X), sparse.BCOO.fromdense(X), DataLoader(pairs(), 2):
        assert fed.predict(x).ravel().tolist() == [1, 10, 11]


CUBE = np.arange(12, dtype="float32").reshape(3, 2, 2) % 3


@pytest.mark.parametrize(
    "make",
    [
        lambda: sparse.BCOO.fromdense(CUBE, n_batch=1, n_dense=1),
        lambda: sparse.BCOO.fromdense(CUBE / 2) + sparse.BCOO.fromdense(CUBE / 2),  # which has each index twice
        lambda: torch.tensor(CUBE).to_sparse(1),
    ],
)
def test_sparse_tensors_of_any_layout_are_read_and_divided(make):
    np.testing.assert_array_equal(columns.to_column(make()).to_dense().values, CUBE)
    (x,) = kf.Clients.from_arrays(make(), client=[0, 1, 0])[0]
    np.testing.assert_array_equal(columns.to_column(x).to_dense().values, CUBE[[0, 2]])
    assert digest.of(make()) == digest.of(make()) != digest.of(x)


def test_features_of_a_dataset_go_by_name_and_may_be_sequences():
    class Notes(torch.utils.data.Dataset):
        def __len__(self):
            return 3

        def __getitem__(self, i):
            return {"about": {"who": "aba"[i]}, "words": torch.arange(i + 1), "stars": float(i)}

    x, y = kf.Clients.from_dataset(Notes(), client="about/who", label="stars")["a"]
    assert [list(words) for words in x["words"]] == [[0], [0, 1, 2]] and list(y) == [0, 2]
    with pytest.raises(ArgumentError, match="batched=False"):
        kf.Clients.from_dataset(pairs(), batched=True, **ONE)


def test_a_dataset_of_single_examples_is_no_client(fed):
    with pytest.raises(DataError, match=r"Client 0: its torch Dataset yields single examples.*DataLoader"):
        fed.fit([pairs()], **QUIET)


def test_loaders_must_agree_on_the_numbers_of_their_classes():
    def loader(*classes):
        (folder := pairs()).class_to_idx = {name: number for number, name in enumerate(classes)}
        return DataLoader(Subset(folder, [0]))

    taken(adapter := DataAdapter(linear()), loader("cat", "dog"))
    with pytest.raises(DataError, match=r"it lacks \['cat'\]"):
        taken(adapter, loader("dog"))


def test_tfds_names_tensorflow_where_that_is_missing(monkeypatch):
    monkeypatch.setitem(sys.modules, "tensorflow", None)
    with pytest.raises(MissingExtraError, match=r"from_tfds needs TensorFlow.*pip install tensorflow"):
        kf.Clients.from_tfds("mnist", client="writer")
