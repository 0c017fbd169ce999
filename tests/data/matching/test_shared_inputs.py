"""Batches with inputs that their examples share, and `collate` with a generator."""

import functools

import keras
import numpy as np
import pytest

import keras_fed as kf
from keras_fed.errors import ArgumentTypeError, DataError
from keras_fed.keras_internals import ops
from tests.data.forms import Listed, dataset
from tests.engines.http.stores import serving
from tests.frameworks import BACKEND, only_on, tf

ITEMS = 500


def log_softmax(logits):
    return (tf.nn if BACKEND == "tensorflow" else ops).log_softmax(logits)


class Retrieval(keras.Model):
    """Scores each user's item, and then the batch's negatives. Keras sorts "negatives" before the other inputs."""

    def __init__(self):
        super().__init__()
        self.users, self.items = keras.layers.Embedding(10, 3), keras.layers.Embedding(ITEMS, 3)

    def call(self, x):
        user = self.users(x["user"])
        positive = ops.sum(user * self.items(x["positive"]), 1, keepdims=True)
        return 20 * ops.concatenate([positive, ops.sum(user[:, None] * self.items(x["negatives"]), 2)], 1)


class Unlabelled(Retrieval):
    def compute_loss(self, x=None, y=None, y_pred=None, sample_weight=None, training=True):
        return -ops.mean(log_softmax(y_pred)[:, 0])


def batch(size, negatives, seed):
    rng = np.random.default_rng(seed)
    x = {"user": rng.integers(10, size=size), "positive": rng.integers(ITEMS, size=size)}
    return {**x, "negatives": rng.integers(ITEMS, size=negatives)}, np.zeros(size, "int64")


# In the first batch, there are as many negatives as examples by chance.
BATCHES = {"a": [batch(4, 4, 0), batch(4, 50, 1), batch(1, 50, 2)], "b": [batch(3, 50, 3)]}


def collated():
    """Each example names its batch. The rest of the client "a" is its last batch."""
    examples = {client: [one for one in batches for _ in one[1]] for client, batches in BATCHES.items()}
    return kf.Clients(examples, collate=lambda chosen: chosen[0])


def make(kind=Retrieval, **compile_with):
    keras.utils.set_random_seed(0)
    model = kind()
    model(BATCHES["b"][0][0])
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True) if kind is Retrieval else None
    model.compile(keras.optimizers.SGD(0.1), loss, **compile_with)
    return model


def by_hand():
    """The weights after one round, and the mean loss over examples."""
    start, total, losses = [np.float64(w) for w in make().get_weights()], [0, 0], 0
    for batches in BATCHES.values():
        users, items = (value.copy() for value in start)
        for x, y in batches:
            chosen = np.column_stack([x["positive"], np.tile(x["negatives"], (len(y), 1))])
            user, item = users[x["user"]][:, None], items[chosen]
            scores = np.exp(20 * (user * item).sum(2))
            chances = scores / scores.sum(1, keepdims=True)
            losses -= np.log(chances[:, 0]).sum()
            step = -0.1 * 20 * (chances - np.eye(chosen.shape[1])[0])[..., None] / len(y)
            np.add.at(users, x["user"], (step * item).sum(1))
            np.add.at(items, chosen, step * user)
        count = sum(len(y) for _, y in batches)
        total = [t + w * count / 12 for t, w in zip(total, (users, items), strict=True)]
    return total, losses / 12


FORMS = {
    "dataset": lambda: {client: dataset(batches) for client, batches in BATCHES.items()},
    "pydataset": lambda: {client: Listed(batches) for client, batches in BATCHES.items()},
    "collate": collated,
}


@pytest.mark.parametrize(
    ("form", "eager"),
    [
        ("dataset", False),
        pytest.param("pydataset", False, marks=pytest.mark.slow),
        pytest.param("collate", False, marks=pytest.mark.slow),
        ("pydataset", True),
    ],
)
def test_shared_negatives_train_as_by_hand_and_count_as_no_examples(form, eager):
    weights, loss = by_hand()
    fed = kf.FederatedModel.from_keras(make(run_eagerly=eager), aggregation="mean")
    history = fed.fit(FORMS[form](), batch_size=4, shuffle=False, verbose=0).history
    assert history["num_examples"] == [12]
    assert history["loss"] == pytest.approx([loss], rel=1e-5)
    for ours, theirs in zip(fed.model.weights, weights, strict=False):
        np.testing.assert_allclose(ours.numpy(), theirs, atol=1e-6)
    assert eager or all(entry.sparse for entry in fed.plan)


def test_without_labels_the_models_outputs_tell_the_number_of_examples():
    weights, _ = by_hand()
    fed = kf.FederatedModel.from_keras(make(Unlabelled), aggregation="mean")
    clients = {client: dataset([x for x, _ in batches]) for client, batches in BATCHES.items()}
    assert fed.fit(clients, verbose=0).history["num_examples"] == [12]
    np.testing.assert_allclose(fed.model.weights[1].numpy(), weights[1], atol=1e-6)


@pytest.mark.parametrize(("name", "length"), [("positive", 3), ("positive", 1), ("user", 1), ("y", 3), ("y", 1)])
def test_a_real_mismatch_is_still_an_error(name, length):
    x, y = batch(4, 50, 0)
    wrong = (x, y[:length]) if name == "y" else ({**x, name: x[name][:length]}, y)
    with pytest.raises(DataError, match=f"Client 'a'.*same number of examples.*{name}\\W* has {length}"):
        kf.FederatedModel.from_keras(make()).fit({"a": Listed([wrong])}, verbose=0)


def test_arrays_in_memory_have_no_shared_inputs():
    with pytest.raises(DataError, match="same number of examples"):
        kf.FederatedModel.from_keras(make()).fit([batch(4, 50, 0)], verbose=0)


def test_describe_and_split_count_examples_and_keep_shared_inputs_whole():
    clients = kf.Clients(FORMS["pydataset"]())
    assert clients.describe()["examples"] == 12
    _, held = clients.split_examples(0.4, last=True)
    assert [(len(y), len(x["user"]), len(x["negatives"])) for x, y in held["a"]._batches] == [(3, 3, 50), (1, 1, 50)]


@pytest.mark.slow
@only_on("tensorflow")
def test_a_run_with_shared_inputs_loads_and_exports(tmp_path):
    fed = kf.FederatedModel.from_keras(make())
    fed.fit(FORMS["pydataset"](), verbose=0)
    fed.save(tmp_path / "run.kfed")
    kf.FederatedModel.load(tmp_path / "run.kfed", model=Retrieval()).export(tmp_path / "export", batch_size=3)
    x = BATCHES["b"][0][0]
    exported = tf.saved_model.load(tmp_path / "export")
    np.testing.assert_allclose(exported.serve(x), fed.model(x), atol=1e-6)


def test_collate_gets_a_generator_of_the_seed_the_round_and_the_client():
    model = make()

    def draws(seed, order):
        drawn = {}

        def collate(chosen, rng):
            drawn.setdefault(chosen[0], []).append(int(rng.integers(2**60)))
            return batch(len(chosen), 50, 0)

        clients = kf.Clients({client: [client] * 4 for client in order}, collate=collate).map(lambda _, data: data)
        kf.FederatedModel.from_keras(model, seed=seed).fit(clients, rounds=2, batch_size=2, verbose=0)
        return {client: set(numbers) for client, numbers in drawn.items()}

    first, other = draws(0, "ab"), draws(1, "ab")
    assert draws(0, "ba") == first
    assert len(first["a"] | first["b"] | other["a"] | other["b"]) == 16


@pytest.mark.slow
def test_a_worker_draws_the_negatives_that_the_local_engine_draws(tmp_path):
    def collate(chosen, rng):
        return batch(len(chosen), 50, rng)

    clients = kf.Clients({"a": [0, 1, 2]}, collate=collate)
    local = kf.FederatedModel.from_keras(make())
    expected = local.fit(clients, rounds=2, batch_size=2, verbose=0).history["loss"]
    with serving(tmp_path, {"a": (make(), clients, {})}) as store:
        fed = kf.FederatedModel.from_keras(make(), engine=store)
        history = fed.fit(store.clients(1, timeout=120), rounds=2, batch_size=2, verbose=0).history
    assert history["loss"] == pytest.approx(expected, rel=1e-5)
    np.testing.assert_allclose(fed.model.weights[1].numpy(), local.model.weights[1].numpy(), atol=1e-6)


def test_a_collate_with_defaults_keeps_them():
    seen = set()

    def collate(chosen, length=7, rng="mine"):
        seen.add((length, rng))
        return batch(len(chosen), 50, 0)

    fed = kf.FederatedModel.from_keras(make())
    for function in collate, functools.partial(collate, rng="bound"):
        fed.evaluate(kf.Clients([[0, 1]], collate=function), verbose=0)
    assert seen == {(7, "mine"), (7, "bound")}
    with pytest.raises(ArgumentTypeError, match="`rng`"):
        kf.Clients([[0]], collate=lambda chosen, length: chosen)


def test_map_runs_once_in_memory_and_at_each_load_on_demand():
    for source, expected in (kf.Clients({0: [1]}), [1, 1]), (kf.Clients.from_function([0], lambda _: [1]), [0, 2]):
        calls = []
        mapped = source.map(lambda client, data, calls=calls: calls.append(client) or data)
        at_first = len(calls)
        assert mapped[0] == mapped[0] == [1]
        assert [at_first, len(calls)] == expected
