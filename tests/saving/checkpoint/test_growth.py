"""Loading into a model with rows for more ids, and loading large weights without a second copy."""

import functools
import tracemalloc

import keras
import numpy as np
import pytest

import keras_fed as kf
from keras_fed.errors import ArgumentError, CheckpointError
from keras_fed.plumbing import stored_array
from keras_fed.saving.checkpoint import archive
from keras_fed.server.weights import lazy_moments
from tests import reference
from tests.frameworks import BACKEND, only_on, tf
from tests.models import QUIET, compiled, id_clients, pooled, sgd

layers, optimizers = keras.layers, keras.optimizers
ops = tf.experimental.numpy if BACKEND == "tensorflow" else keras.ops  # Keras 2 has no `ops`
with_lookups = only_on("tensorflow")
RUNS = {
    "adam": lambda: {"server_optimizer": optimizers.Adam(0.1, use_ema=True, ema_momentum=0.5)},
    "adagrad_and_local_head": lambda: {"server_optimizer": optimizers.Adagrad(0.5), "local_weights": ["head"]},
    "lazy_adam": lambda: {"server_optimizer": kf.optimizers.LazyAdam(0.1)},
    "local_table": lambda: {"local_weights": ["table"]},
    "scaffold": lambda: {"algorithm": kf.algorithms.Scaffold()},
}


@pytest.mark.slow
@pytest.mark.parametrize("name", RUNS)
def test_a_grown_run_goes_on_as_if_it_had_always_been_large(name, tmp_path, monkeypatch):
    monkeypatch.setattr(lazy_moments, "_MIN_BYTES", 0)
    large, small, larger = pooled(rows=40), pooled(rows=30), pooled(rows=40)
    table, *rest = large.get_weights()
    small.set_weights([table[:30], *rest])
    larger.layers[0].set_weights([np.concatenate([np.zeros((30, 4)), table[30:]])])
    old = dict(enumerate(id_clients()))
    new = {client: (x + 20 * (x % 2), y) for client, (x, y) in old.items()}

    always, before = (kf.FederatedModel.from_keras(model, **RUNS[name]()) for model in (large, small))
    for fed in always, before:
        fed.fit(old, rounds=2, **QUIET)
    before.save(tmp_path / "run.kfed")
    grown = kf.FederatedModel.load(tmp_path / "run.kfed", model=larger, grow=True)
    assert grown.round == 2 and (larger.get_weights()[0][30:] == table[30:]).all()
    losses = [fed.fit(new, rounds=2, **QUIET).history["loss"] for fed in (grown, always)]
    reference.assert_close(*losses)
    reference.assert_close(larger.get_weights(), large.get_weights())


def next_item(words, width=4):
    ids = layers.StringLookup(vocabulary=words)(word := keras.Input((), dtype="string"))
    scores = layers.Dense(len(words) + 1, "softmax")(layers.Embedding(len(words) + 1, width)(ids))
    return compiled(keras.Model(word, scores), loss="sparse_categorical_crossentropy")


def saved(model, data, path):
    fed = kf.FederatedModel.from_keras(model)
    fed.fit([data], **QUIET)
    fed.save(path / "run.kfed")
    return path / "run.kfed"


@with_lookups
def test_a_longer_vocabulary_stays_and_the_output_layer_grows(tmp_path):
    path = saved(small := next_item(["a", "b"]), (np.array(["a", "b"]), np.array([2, 1])), tmp_path)
    larger = next_item(["a", "b", "c"])
    initial = reference.weights(larger)
    fed = kf.FederatedModel.load(path, model=larger, grow=True)
    for ours, stored, start in zip(reference.weights(larger), reference.weights(small), initial, strict=True):
        start[tuple(map(slice, stored.shape))] = stored
        np.testing.assert_array_equal(ours, start)
    fed.fit([(np.array(["c"]), np.array([3]))], **QUIET)
    assert (reference.weights(larger)[0][3] != initial[0][3]).all()


@only_on("tensorflow", "jax")
def test_a_sparse_input_may_get_wider(tmp_path):
    import scipy.sparse

    def wide(width):
        return compiled(keras.Model(x := keras.Input((width,), sparse=True), layers.Dense(1)(x)))

    path = saved(small := wide(5), (scipy.sparse.eye(5, format="csr"), np.ones(5)), tmp_path)
    fed = kf.FederatedModel.load(path, model=wide(8), grow=True)
    assert (fed.model.get_weights()[0][:5] == small.get_weights()[0]).all() and fed.plan[0].sparse


@pytest.mark.parametrize(
    "larger, grow, message",
    [
        (lambda: next_item(["a", "c", "b"]), True, r"the word 'c' at position 2.*put new ids at the end"),
        (lambda: next_item(["a", "b"], width=5), True, "Only rows for new ids"),
        (lambda: next_item(["a"]), True, "can only grow"),
        (lambda: next_item(["a", "b", "c"]), False, "grow=True"),
    ],
)
@with_lookups
def test_growth_that_would_change_the_meaning_of_rows_is_refused(larger, grow, message, tmp_path):
    path, model = saved(next_item(["a", "b"]), (np.array(["a"]), np.array([2])), tmp_path), larger()
    before, words = reference.weights(model), model.layers[1].get_vocabulary()
    with pytest.raises(CheckpointError, match=message):
        kf.FederatedModel.load(path, model=model, grow=grow)
    reference.assert_close(reference.weights(model), before, 0)
    assert model.layers[1].get_vocabulary() == words


class Computed(keras.Model):
    """Reads the rows that a function gives for the inputs `a` and `b`. It has no config."""

    def __init__(self, rows, function):
        super().__init__()
        self.table, self.function = layers.Embedding(rows, 1), function

    def call(self, x):
        return self.table(self.function(x["a"], x["b"]))


class InTheLoss(Computed):
    """Only its loss reads the table."""

    def call(self, x):
        return ops.ones_like(x["a"], "float32")

    def compute_loss(self, x=None, y=None, y_pred=None, sample_weight=None, training=True):
        return ops.sum(Computed.call(self, x) ** 2)


PAIRS = {"a": np.array([1, 2]), "b": np.array([0, 1])}, np.ones(2)


def applied(*stack):
    return lambda a, b: functools.reduce(lambda ids, layer: layer(ids), stack, a)


def take(values, ids):
    return tf.gather(tf.constant(values), ids) if BACKEND == "tensorflow" else ops.take(values, ids)


def with_tensorflow(kind, *arguments):
    """Returns one of the layers that Keras cannot make without TensorFlow."""
    return getattr(tf.keras.layers, kind)(*arguments)


def crossed(bins):
    cross = with_tensorflow("HashedCrossing", bins)
    return lambda a, b: cross((a, b))


def by_hash_table(keys):
    numbers = tf.range(1, len(keys) + 1, dtype=tf.int64)
    table = tf.lookup.StaticHashTable(tf.lookup.KeyValueTensorInitializer(tf.constant(keys, tf.int64), numbers), 0)
    return lambda a, b: table.lookup(tf.cast(a, tf.int64))


# For a size: how ids become rows. The table has twice as many.
MOVING = {
    "hash bins": lambda n: applied(with_tensorflow("Hashing", n)),
    "modulus": lambda n: lambda a, b: a % (2 * n),
    "offset": lambda n: lambda a, b: ops.stack([a, b + n], 1),
    "cross": crossed,
    "product": lambda n: lambda a, b: a * (n // 3) + b,
    "last row for unknown ids": lambda n: lambda a, b: ops.minimum(a, n),
    "reordered hash table": lambda n: by_hash_table(list(range(n))[::-1]),
}
STAYING = {
    "the same hash bins": lambda n: applied(with_tensorflow("Hashing", 5)),
    "first row for unknown ids": lambda n: lambda a, b: ops.where(a < 2 * n, a, 0),
    "longer hash table": lambda n: by_hash_table(list(range(n))),
    "longer list of rows": lambda n: lambda a, b: take(np.arange(n) // 2, a),
}


@pytest.mark.parametrize("kind, name", [*((Computed, name) for name in (*MOVING, *STAYING)), (InTheLoss, "modulus")])
def test_every_id_keeps_its_row_or_growth_is_refused(kind, name, tmp_path):
    small, large = (compiled(kind(2 * n, (MOVING | STAYING)[name](n))) for n in (6, 9))
    fed = kf.FederatedModel.from_keras(small)
    fed.build([PAIRS])
    fed.save(tmp_path / "run.kfed")
    if name in MOVING:
        with pytest.raises(CheckpointError, match=r"other rows of|other numbers"):
            kf.FederatedModel.load(tmp_path / "run.kfed", model=large, grow=True)
    else:
        kf.FederatedModel.load(tmp_path / "run.kfed", model=large, grow=True)
        np.testing.assert_array_equal(*(model.predict_on_batch(PAIRS[0]) for model in (large, small)))


def hashed(bins, rows):
    if BACKEND != "tensorflow":
        ids = keras.Input((), dtype="int32")
        return compiled(keras.Model(ids, layers.Embedding(rows, 1)(ops.mod(ids, ops.ones_like(ids) * bins))))
    return compiled(keras.Sequential([keras.Input((), dtype="int64"), layers.Hashing(bins), layers.Embedding(rows, 1)]))


def test_other_rows_are_refused_also_where_no_shape_changes(tmp_path):
    path = saved(hashed(10, 20), (np.array([1]), np.array([1.0])), tmp_path)
    with pytest.raises(CheckpointError, match="ids read other rows of"):
        kf.FederatedModel.load(path, model=hashed(15, 20), grow=True)
    with pytest.raises(ArgumentError, match="needs the larger model"):
        kf.FederatedModel.load(path, grow=True)


def test_reads_that_another_backend_saw_otherwise_are_not_taken_for_moved_rows(tmp_path, monkeypatch):
    def modulus(rows):
        return compiled(Computed(rows, lambda a, b: a % rows))

    state = archive.read(saved(modulus(4), PAIRS, tmp_path))
    monkeypatch.setattr(archive, "read", lambda _: state)
    (table,) = state["model"]["rows"][0]["tables"]
    table["reads"] = [np.tile(table["reads"][0], 2)]
    with pytest.raises(CheckpointError, match="ids read other rows of"):
        kf.FederatedModel.load(tmp_path / "run.kfed", model=modulus(4))
    state["model"]["backend"] = "another"
    assert kf.FederatedModel.load(tmp_path / "run.kfed", model=modulus(4)).round == 1
    with pytest.raises(CheckpointError, match=r"no telling.*traced otherwise on its backend"):
        kf.FederatedModel.load(tmp_path / "run.kfed", model=modulus(8), grow=True)


@pytest.mark.slow
def test_a_checkpoint_without_a_record_grows_as_far_as_it_can_be_checked(tmp_path, monkeypatch):
    def grown(small, data, large):
        state = archive.read(saved(small, data, tmp_path))
        del state["model"]["rows"]
        with monkeypatch.context() as patch:
            patch.setattr(archive, "read", lambda _: state)
            return kf.FederatedModel.load(tmp_path / "run.kfed", model=large, grow=True)

    assert grown(hashed(5, 8), (np.array([1]), np.ones(1)), hashed(5, 16)).round == 1
    with pytest.raises(CheckpointError, match="ids read other rows of"):
        grown(hashed(5, 8), (np.array([1]), np.ones(1)), hashed(9, 16))
    assert grown(compiled(Computed(4, lambda a, b: a)), PAIRS, Computed(8, lambda a, b: a)).round == 1
    with pytest.raises(CheckpointError, match=r"older checkpoint.*save it again"):
        grown(compiled(Computed(4, lambda a, b: a % 4)), PAIRS, Computed(8, lambda a, b: a % 8))


@pytest.mark.parametrize("run_eagerly", [False, pytest.param(True, marks=pytest.mark.slow)])
@with_lookups
def test_newcomers_keep_their_vectors_and_other_new_rows_start_afresh(run_eagerly, tmp_path):
    """Sparse or dense, the run goes on like one whose clients were given these whole tables."""

    def users(*names):
        ids = layers.StringLookup(vocabulary=names)(name := keras.Input((), dtype="string"))
        table = layers.Embedding(len(names) + 1, 1, "ones", keras.regularizers.L2(0.1), name="own")
        return compiled(keras.Model(name, table(ids)), sgd(0.25), run_eagerly=run_eagerly)

    def rated(name, rating):
        return np.array([name], object), np.array([[rating]])

    # A step shrinks every row to 0.95, and moves the row that is read by half of its error.
    fed = kf.FederatedModel.from_keras(users("ann", "bo"), local_weights="own", jit_compile=False)
    fed.fit({"ann": rated("ann", 3.0), "cy": rated("cy", 5.0), "phone": rated("di", 7.0)}, **QUIET)
    fed.save(path := tmp_path / "run.kfed")
    kf.FederatedModel.load(path, model=users("ann", "bo", "cy", "di"), grow=True).save(path)
    grown = kf.FederatedModel.load(path)
    tables = {
        "ann": [0.95, 1.95, 0.95, 1, 1],
        "cy": [2.95, 0.95, 0.95, 2.95, 1],
        "phone": [3.95, 0.95, 0.95, 3.95, 3.95],  # no word spells its id, so either may be its own
    }
    given = kf.FederatedModel.from_keras(users("ann", "bo", "cy", "di"), local_weights="own", aggregation="dense")
    for client, table in tables.items():
        reference.assert_close(grown.get_local_weights(client)[0].ravel(), table)
        given.set_local_weights(client, [np.reshape(table, (5, 1))])
    data = {"ann": rated("ann", 0.0), "cy": rated("cy", 0.0), "phone": rated("di", 0.0)}
    reference.assert_close(*(run.fit(data, rounds=2, **QUIET).history["loss"] for run in (grown, given)))
    reference.assert_close(*([run.get_local_weights(client)[0] for client in data] for run in (grown, given)))


@pytest.mark.parametrize(
    "rows", [pytest.param(None, marks=pytest.mark.slow), pytest.param(500_000, marks=pytest.mark.slow), 600_000]
)
def test_large_weights_and_slots_are_read_a_block_at_a_time(rows, tmp_path, monkeypatch):
    monkeypatch.setattr(stored_array, "_BLOCK_BYTES", 2**18)
    monkeypatch.setattr(archive, "_CHUNK", 2**18)
    fed = kf.FederatedModel.from_keras(pooled(rows=500_000), server_optimizer="adagrad")  # 8 MB
    fed.fit(id_clients(), **QUIET)
    fed.save(tmp_path / "run.kfed")
    model = rows and pooled(rows=rows)
    tracemalloc.start()
    again = kf.FederatedModel.load(tmp_path / "run.kfed", model=model, grow=rows == 600_000)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 4e6
    for run in fed, again:
        run.fit(id_clients(), **QUIET)
    np.testing.assert_array_equal(again.model.get_weights()[0][:500_000], fed.model.get_weights()[0])
