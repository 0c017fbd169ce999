"""Clients from arrays, datasets, TFDS and functions, and what is made from other clients."""

import gc
import threading
import weakref

import keras
import numpy as np
import pytest
import scipy.sparse

import keras_fed as kf
from keras_fed.errors import ArgumentError, ClientWarning, DataError
from keras_fed.keras_internals import ops
from tests import reference
from tests.frameworks import BACKEND, only_on, tf
from tests.models import QUIET, compiled, first_weight, pooled, scalar, towards


def test_arrays_go_by_ids_or_by_a_partitioner():
    x, y = scipy.sparse.eye(4, format="coo"), ops.convert_to_tensor(np.arange(4))
    clients = kf.Clients.from_arrays(x, y, np.ones(4), client=["b", "a", "b", "b"])
    assert list(clients) == ["b", "a"] and list(clients["b"][0].indices) == list(clients["b"][1]) == [0, 2, 3]
    assert list(kf.Clients.from_arrays(x, y, partitioner=lambda x, y: [[3], [0, 1, 2]])[0][1]) == [3]
    for partitioner, message in (
        (lambda x, y: [[0, 1], [1, 2, 3]], "index 1 went to 2"),
        (lambda x, y: [[9]], "client 0"),
    ):
        with pytest.raises(ArgumentError, match=message):
            kf.Clients.from_arrays(x, y, partitioner=partitioner)
    with pytest.raises(ArgumentError, match="either `client=`"):
        kf.Clients.from_arrays(x, y)


def test_a_dataset_of_batches_or_of_sequences():
    pairs = tf.data.Dataset.range(1, 7).map(lambda n: (tf.range(n), n))
    clients = kf.Clients.from_dataset(pairs, partitioner=kf.partition.IID(2))
    assert sorted((len(x), n) for data in clients.values() for x, n in zip(*data, strict=True)) == [
        (n, n) for n in range(1, 7)
    ]
    batches = tf.data.Dataset.from_tensor_slices({"who": ["a", "b", "a"], "x": [1, 2, 3], "y": [4, 5, 6]}).batch(2)
    with pytest.raises(ArgumentError, match="batched=True"):
        kf.Clients.from_dataset(batches, client="who", label="y")
    x, y = kf.Clients.from_dataset(batches, client="who", label="y", batched=True)["a"]
    assert list(x["x"]) == [1, 3] and list(y) == [4, 6]
    with pytest.raises(DataError, match="never ends"):
        kf.Clients.from_dataset(pairs.repeat(), partitioner=kf.partition.IID(2))


@pytest.fixture(scope="module")
def data_dir(tmp_path_factory):
    """Holds a real TFDS dataset, prepared here."""
    import tensorflow_datasets as tfds

    class Scribbles(tfds.core.GeneratorBasedBuilder):
        VERSION = tfds.core.Version("1.0.0")

        def _info(self):
            features = {
                "image": tfds.features.Image(shape=(4, 4, 1)),
                "label": tfds.features.ClassLabel(num_classes=3),
                "about": {"writer": tfds.features.Text(), "strokes": tfds.features.Sequence(np.int32)},
            }
            return self.dataset_info_from_configs(
                features=tfds.features.FeaturesDict(features), supervised_keys=("image", "label")
            )

        def _split_generators(self, manager):
            return {"train": self._generate_examples(30), "test": self._generate_examples(6)}

        def _generate_examples(self, count):
            for i in range(count):
                about = {"writer": f"w{i % 5}", "strokes": list(range(1 + i % 3))}
                yield i, {"image": np.full((4, 4, 1), i % 3, "uint8"), "label": i % 3, "about": about}

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(
            tfds.core.utils.gcs_utils, "_is_gcs_disabled", True
        )  # else TFDS looks for the dataset in a bucket
        folder = str(tmp_path_factory.mktemp("tfds"))
        Scribbles(data_dir=folder).download_and_prepare(
            download_config=tfds.download.DownloadConfig(try_download_gcs=False)
        )
        yield folder


@only_on("tensorflow")
def test_tfds_by_a_natural_client_feature(data_dir):
    clients = kf.Clients.from_tfds("scribbles", client="about/writer", data_dir=data_dir, download=False)
    assert sorted(clients) == [f"w{i}" for i in range(5)]
    assert all(list(x["image"][:, 0, 0, 0]) == list(y) and sorted(y) == [0, 0, 1, 1, 2, 2] for x, y in clients.values())
    model = keras.Sequential(
        [keras.Input((4, 4, 1)), keras.layers.Flatten(), keras.layers.Dense(3, activation="softmax")]
    )
    history = kf.FederatedModel.from_keras(compiled(model, loss="sparse_categorical_crossentropy")).fit(
        clients, verbose=0
    )
    assert history.history["num_examples"] == [30]


@only_on("tensorflow")
def test_tfds_by_a_partitioner_and_with_chosen_features(data_dir):
    options = {"partitioner": kf.partition.Shards(3, 1), "data_dir": data_dir, "download": False}
    clients = kf.Clients.from_tfds("scribbles", split="test", columns=["about/strokes"], **options)
    assert sorted([len(strokes) - 1 for strokes in x["about/strokes"]] + list(y) for x, y in clients.values()) == [
        [i] * 4 for i in range(3)
    ]
    with pytest.raises(DataError, match=r"no feature 'lable'.*Did you mean 'label'"):
        kf.Clients.from_tfds("scribbles", label="lable", **options)
    with pytest.raises(DataError, match="split 'tset'"):
        kf.Clients.from_tfds("scribbles", split="tset", **options)


class Source:
    """Counts loads, and how many clients are in memory."""

    def __init__(self):
        self.loaded, self.alive, self.most = [], [], 0

    def __call__(self, client):
        x, y = towards(client)
        self.loaded.append(client)
        self.alive = [*(ref for ref in self.alive if ref() is not None), weakref.ref(x)]
        self.most = max(self.most, len(self.alive))
        return x, y


def test_only_sampled_clients_are_loaded_and_at_most_two_cohorts_at_a_time():
    source, cohorts = Source(), []

    class Note(kf.callbacks.Callback):
        def transform_metrics(self, metrics, context):
            if BACKEND == "jax" and not cohorts:
                gc.collect()  # JAX's tracing leaves cycles of exceptions, which hold the first round's frames
            cohorts.extend(context.clients.index)

    fed = kf.FederatedModel.from_keras(scalar())
    fed.fit(
        kf.Clients.from_function(range(10_000), source), rounds=8, clients_per_round=10, callbacks=[Note()], verbose=0
    )
    assert sorted(source.loaded) == sorted(cohorts) and len(cohorts) == 80 and source.most <= 20
    assert first_weight(fed.model) == pytest.approx([np.mean(cohorts[-10:])])


def test_the_next_cohort_is_loaded_ahead_unless_a_sampler_of_ones_own_chooses_it():
    def loads_by_the_end_of_round_0(timeout, **fit):
        second, seen = threading.Event(), []
        clients = kf.Clients.from_function([0, 1], lambda client: (client and second.set(), towards(1))[1])
        wait = keras.callbacks.LambdaCallback(on_epoch_end=lambda *_: seen.append(second.wait(timeout)))
        kf.FederatedModel.from_keras(scalar()).fit(clients, rounds=2, callbacks=[wait], verbose=0, **fit)
        return seen[0]

    assert loads_by_the_end_of_round_0(60, client_sampler=kf.samplers.RoundRobinClients(1, shuffle=False))
    assert not loads_by_the_end_of_round_0(0.1, client_sampler=lambda index, _: [index])


def test_a_client_that_cannot_be_loaded_is_left_out():
    fed = kf.FederatedModel.from_keras(scalar())
    with pytest.warns(ClientWarning, match="client 0 .*ZeroDivisionError"):
        fed.fit(kf.Clients.from_function([0, 2], lambda client: towards(1 / client)), verbose=0)
    assert first_weight(fed.model) == [0.5]


def test_map_and_splits_of_a_function_stay_lazy():
    source = Source()
    train, test = (
        kf.Clients.from_function(range(10**6), source)
        .map(lambda i, data: (np.arange(4) + i,) * 2)
        .split_examples(0.25, last=True)
    )
    assert not source.loaded and list(train[10][1]) == [10, 11, 12] and list(test[10][1]) == [13]


def test_filter_split_clients_and_describe():
    clients = kf.Clients({n: towards(*np.arange(n) % 2) for n in range(11)})
    rest, held = clients.filter(lambda _, data: len(data[1])).split_clients(0.3)
    assert len(held) == 3 and sorted([*rest, *held]) == list(range(1, 11))
    assert list(held) != list(clients.filter(lambda n, _: n).split_clients(0.3, seed=1)[1])
    assert clients.describe().to_dict() == {
        "clients": 11,
        "empty clients": 1,
        "examples": 55,
        "smallest client": 0,
        "median client": 5,
        "largest client": 10,
        "classes": 2,
        "median classes per client": 2,
    }


def trained(clients, **fit):
    keras.utils.set_random_seed(0)
    model = compiled(keras.Sequential([keras.layers.Embedding(10, 2), keras.layers.SimpleRNN(1)]))
    kf.FederatedModel.from_keras(model).fit(clients, batch_size=2, **{**QUIET, **fit})
    return model.get_weights()


def test_pad_value_and_side_or_a_collate_function():
    sequences, y = [np.array([1, 2, 3]), np.array([4]), np.array([5, 6])], np.array([1.0, 0.0, 0.5])

    def collate(examples):
        return keras.utils.pad_sequences([x for x, _ in examples], value=9), np.array([y for _, y in examples])

    fit = {"sampler": kf.samplers.BucketByLength(), "local_epochs": 2}
    expected = trained(kf.Clients([list(zip(sequences, y, strict=True))], collate=collate), **fit)
    reference.assert_close(trained(kf.Clients([(sequences, y)], collate=collate), **fit), expected, 0)
    reference.assert_close(trained(kf.Clients([(sequences, y)], pad_value=9, pad_side="left"), **fit), expected, 1e-7)
    with pytest.raises(DataError, match=r"padding of input 'ids' holds 0\.5"):
        kf.FederatedModel.from_keras(pooled(length=None)).fit(kf.Clients([(sequences, y)], pad_value=0.5), verbose=0)
