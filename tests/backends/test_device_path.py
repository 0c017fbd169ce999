"""The path that rounds take on a GPU, with CPU devices standing in for the accelerators."""

import collections
import gc
import importlib
import weakref

import keras
import numpy as np
import pytest

import keras_fed as kf
from keras_fed import backends, keras_internals
from keras_fed.backends.common.device import budget, example_cache, sums
from keras_fed.client.trainer import ClientTrainer
from keras_fed.errors import ClientWarning, DataError, ModelError, RoundError
from tests import processes, reference
from tests.frameworks import BACKEND, only_on, tf
from tests.models import QUIET, compiled, equals_keras, id_clients, keras3_only, pooled, sgd
from tests.tiers import slow

pytestmark = only_on("tensorflow", "jax")
layers, CLASSES = keras.layers, "sparse_categorical_crossentropy"


def as_accelerators(patch, count=1):
    """Makes the first CPU devices count as accelerators."""
    accelerators = backends.active().accelerators
    if BACKEND == "jax":
        patch.setattr(accelerators, "local", lambda: importlib.import_module("jax").local_devices()[:count])
    else:
        patch.setattr(accelerators, "names", lambda: tuple(f"/device:CPU:{i}" for i in range(count)))


def no_memory():
    if BACKEND == "jax":
        return importlib.import_module("jax").errors.JaxRuntimeError("RESOURCE_EXHAUSTED: Out of memory")
    return tf.errors.ResourceExhaustedError(None, None, "OOM when allocating tensor")


class Watch:
    """Notes what crosses between host and device, and makes memory run out on request.

    Attributes:
        calls: For each call of a loop: whether it stacks, and how many dense weights it returned client by client.
        depths: Those of the stacks that fitted.
        sent: How many examples were written to a buffer.
        fetched: How many mean changes were brought to the host.
        fits: The depth beyond which memory runs out. At -1, even the careful loop has too little.
    """

    def __init__(self, patch):
        self.calls, self.depths, self.sent, self.fetched, self.fits = [], [], 0, 0, np.inf
        accelerators = backends.active().accelerators
        train, depth, fetch = ClientTrainer._train, budget.StackBudget.depth, sums.DeviceChange.__array__
        buffer = accelerators.buffer

        def training(trainer, loop, *call):
            if self.fits < 0:
                raise no_memory()
            results, reads = train(trainer, loop, *call)
            self.calls.append((loop.stacks, sum(isinstance(c, np.ndarray) for c in results.updates.changes.values())))
            return results, reads

        def limited(*arguments):
            if (found := depth(*arguments)) > self.fits:
                raise no_memory()
            self.depths.append(found)
            return found

        def fetching(*arguments, **options):
            self.fetched += 1
            return fetch(*arguments, **options)

        def counting(*arguments):
            made, watch = buffer(*arguments), self

            class Counting:
                take = made.take

                def write(self, places, values):
                    watch.sent += len(places)
                    made.write(places, values)

            return Counting()

        patch.setattr(ClientTrainer, "_train", training)
        patch.setattr(budget.StackBudget, "depth", limited)
        patch.setattr(sums.DeviceChange, "__array__", fetching)
        patch.setattr(accelerators, "buffer", counting)


@pytest.fixture
def device(monkeypatch):
    as_accelerators(monkeypatch)
    return Watch(monkeypatch)


def summary(fed, capsys):
    fed.summary()
    return " ".join(capsys.readouterr().out.split())


def linear(**settings):
    return compiled(keras.Sequential([keras.Input((16,)), layers.Dense(1)]), sgd(0.05), **settings)


def vectors(sizes=(6,) * 8):
    rng = np.random.default_rng(0)
    return [(rng.normal(size=(n, 16)).astype("float32"), rng.normal(size=(n, 1)).astype("float32")) for n in sizes]


def by_hand(model, clients, combine=None, rounds=1):
    """Returns the weights of `linear` after rounds in which each client takes one step on all of its examples."""
    kernel, bias = (weight.astype("float64") for weight in model)
    for _ in range(rounds):
        errors = [2 * (x @ kernel + bias - y) / len(x) for x, y in clients]
        steps = [x.T @ e for (x, _), e in zip(clients, errors, strict=True)], [e.sum(axis=0) for e in errors]
        mean = combine or (lambda each: np.average(each, axis=0, weights=[len(x) for x, _ in clients]))
        kernel, bias = kernel - 0.05 * mean(steps[0]), bias - 0.05 * mean(steps[1])
    return [kernel, bias]


def cifar(dropout=0.0):
    stack = [layers.Conv2D(4, 3, activation="relu"), layers.Conv2D(5, 3, activation="relu"), layers.MaxPooling2D()]
    stack += [layers.Dropout(dropout), layers.Flatten(), layers.Dense(6, activation="relu"), layers.Dropout(dropout)]
    return compiled(keras.Sequential([keras.Input((9, 8, 3)), *stack, layers.Dense(3, "softmax")]), loss=CLASSES)


def resnet():
    def convolve(x, size, stride):
        return layers.GroupNormalization(2)(layers.Conv2D(4, size, stride, "same", use_bias=False)(x))

    image = keras.Input((9, 8, 3))
    x = layers.ReLU()(convolve(image, 3, 1))
    x = layers.ReLU()(convolve(x, 3, 2) + convolve(x, 1, 2))
    return compiled(keras.Model(image, layers.Dense(3, "softmax")(layers.GlobalAveragePooling2D()(x))), loss=CLASSES)


def other_windows():
    stack = [layers.Conv2D(2, 2, trainable=False), layers.Conv2D(4, (3, 2), (2, 1)), layers.BatchNormalization()]
    stack += [layers.DepthwiseConv2D(2, depth_multiplier=2), layers.Conv2DTranspose(2, 3, 2, "same")]
    stack += [layers.AveragePooling2D(2, 1), layers.Reshape((-1, 2)), layers.Conv1D(2, 3, 2), layers.Flatten()]
    return compiled(keras.Sequential([keras.Input((9, 8, 3)), *stack, layers.Dense(3, "softmax")]), loss=CLASSES)


def images(sizes=(6, 6, 6, 5, 6, 5, 6, 6), dtype="float32"):
    rng, top = np.random.default_rng(0), 1 if dtype == "float32" else 3
    return [((top * rng.random((n, 9, 8, 3))).astype(dtype), rng.integers(3, size=n)) for n in sizes]


def next_word():
    words = keras.Input((16,), dtype="int32")
    x = layers.Embedding(40, 4)(words)
    x = layers.LayerNormalization()(x + layers.MultiHeadAttention(2, 3)(x, x, use_causal_mask=True))
    x = layers.LayerNormalization()(x + layers.Dense(4)(layers.Dense(6, activation="relu")(x)))
    return compiled(keras.Model(words, layers.Dense(40, "softmax")(x)), loss=CLASSES)


def lines():
    each = [np.random.default_rng(i).integers(40, size=(6 - i % 2, 17), dtype="int32") for i in range(8)]
    return [(line[:, :-1], line[:, 1:]) for line in each]


@pytest.mark.parametrize(
    "build, data",
    [
        (cifar, images),
        slow(resnet, images),
        pytest.param(other_windows, images, marks=[pytest.mark.slow, keras3_only]),
        slow(next_word, lines),
    ],
)
def test_stacks_equal_keras_and_no_clients_weights_cross_to_the_host(build, data, device):
    equals_keras(build(), data(), lambda: sgd(0.02, momentum=0.5), fit={"local_epochs": 2})
    assert device.calls == [(True, 0)] * 2 and max(device.depths) >= 4 and not device.fetched
    assert device.sent == sum(len(array) for client in data() for array in client if array.ndim > 1)


@pytest.mark.slow
def test_dropout_shuffling_and_evaluation_are_those_of_the_cpu(monkeypatch):
    results = []
    for on_device in False, True:
        if on_device:
            as_accelerators(monkeypatch)
        keras.utils.set_random_seed(0)
        fed, watch = kf.FederatedModel.from_keras(cifar(0.3), metrics=["accuracy"], seed=1), Watch(monkeypatch)
        history = fed.fit(images(), rounds=2, batch_size=4, validation_data=images((3,) * 4), verbose=0).history
        results.append([*reference.weights(fed.model), history["loss"], history["val_loss"], history["accuracy"]])
    reference.assert_close(*results)
    assert watch.calls == [(True, 0)] * 4


def test_the_servers_optimizer_takes_the_mean_on_the_device(device, capsys):
    start = reference.weights(model := linear())
    fed = kf.FederatedModel.from_keras(model, server_optimizer=sgd(0.5, momentum=0.9))
    fed.fit(clients := vectors((6, 6, 6, 6, 2, 2, 2, 2)), **QUIET)
    halfway = [(old + new) / 2 for old, new in zip(start, by_hand(start, clients), strict=True)]
    reference.assert_close(reference.weights(model), halfway)
    assert device.calls == [(True, 0)] and not device.fetched
    said = summary(fed, capsys)
    depth = 8 if BACKEND == "jax" else 4  # JAX pads batches, so that clients of any size share a stack
    assert f"deepest stack had {depth} clients." in said and "summed on the device" in said and "Clients run on" in said


@pytest.mark.parametrize(
    "options, combine, is_summed",
    [
        ({"aggregation": "median"}, lambda each: np.median(each, axis=0), False),
        slow({"aggregation": kf.aggregation.Mean("uniform")}, lambda each: np.mean(each, axis=0), True),
        slow(
            {"update_transforms": [lambda update, _: update * 2]},
            lambda each: np.average(each, 0, [3] * 7 + [1]) * 2,
            False,
        ),
        slow({"secure": kf.privacy.SecureAggregation()}, None, False),
        slow({"algorithm": kf.algorithms.FedProx(0.1)}, None, True),
        slow({"algorithm": kf.algorithms.Scaffold()}, None, True),
    ],
)
def test_whatever_needs_single_updates_gets_them(options, combine, is_summed, device):
    start = reference.weights(model := linear())
    kf.FederatedModel.from_keras(model, **options).fit(clients := vectors((6,) * 7 + (2,)), **QUIET)
    reference.assert_close(reference.weights(model), by_hand(start, clients, combine), 1e-4)
    assert {count for _, count in device.calls} == {0 if is_summed else 2}


@pytest.mark.slow
def test_a_step_that_cannot_be_stacked_is_still_summed_beside_its_sparse_table(device):
    equals_keras(pooled(), id_clients(), lambda: sgd(global_clipnorm=0.1))
    assert {count for _, count in device.calls} == {0} and not device.fetched


def test_a_client_that_diverges_is_left_out_of_the_sum(device):
    start, clients = reference.weights(model := linear()), vectors()
    clients[2][1][:] = 3e38
    with pytest.warns(ClientWarning, match="left out client 2 "):
        kf.FederatedModel.from_keras(model).fit(clients, **QUIET)
    reference.assert_close(reference.weights(model), by_hand(start, clients[:2] + clients[3:]))


@only_on("tensorflow")
@pytest.mark.slow
def test_a_bad_label_is_blamed_on_its_client(device):
    clients = images()
    clients[3][1][0] = 7
    with pytest.raises(DataError, match="Client 3"):
        kf.FederatedModel.from_keras(cifar()).fit(clients, **QUIET)


def test_examples_are_sent_once_and_again_when_they_change(device):
    class Edit(keras.callbacks.Callback):
        def on_epoch_end(self, epoch, logs=None):
            expected[:] = by_hand(expected, clients)
            sent.append(device.sent)
            if epoch == 1:
                clients[3][0][4, 9] *= -1

    expected, clients, sent = reference.weights(model := linear()), vectors(), []
    fed = kf.FederatedModel.from_keras(model)
    fed.fit(clients, rounds=3, callbacks=[Edit()], verbose=0)
    fed.fit(kf.Clients.from_function(range(8), lambda i: (clients[i][0].copy(), clients[i][1])), verbose=0)
    fed.fit(clients[::-1], verbose=0)
    reference.assert_close(reference.weights(model), by_hand(expected, clients, rounds=2))
    assert [*sent, device.sent] == [48, 48, 54, 102]

    cache = weakref.ref(fed._server.cache.examples)
    del fed, model
    gc.collect()
    assert cache() is None


@pytest.mark.slow
def test_the_cache_keeps_to_its_budget_under_any_batching(monkeypatch):
    """There is room for 60 of the 120 examples, and the cohorts overlap."""
    monkeypatch.setattr(example_cache, "_MAX_BYTES", 60 * 64)
    clients, results = vectors((10,) * 12), []
    for on_device in False, True:
        if on_device:
            as_accelerators(monkeypatch)
        keras.utils.set_random_seed(0)
        fed = kf.FederatedModel.from_keras(linear(), seed=0)
        for work in {"local_epochs": 2}, {"local_steps": 1}, {"local_steps": 7}:
            for _ in range(4):
                fed.fit(clients, clients_per_round=4, batch_size=4, verbose=0, **work)
                assert on_device * 16 * 64 <= fed._server.cache.examples.nbytes <= 60 * 64
        results.append(reference.weights(fed.model))
    reference.assert_close(*results)


@pytest.mark.slow
def test_bytes_are_cached_as_they_are(device):
    stack = [keras.Input((9, 8, 3), dtype="uint8"), layers.Rescaling(0.3), layers.Flatten(), layers.Dense(3, "softmax")]
    equals_keras(compiled(keras.Sequential(stack), loss=CLASSES), images(dtype="uint8"))
    assert device.sent == 46


@pytest.mark.slow
def test_depth_follows_the_memory_and_not_the_cohort(device, monkeypatch):
    monkeypatch.setattr(backends.active().accelerators, "memory", lambda: 50_000)
    fed, deepest = kf.FederatedModel.from_keras(linear()), []
    for count in 120, 240:
        device.depths.clear()
        fed.fit(vectors((6,) * count), **QUIET)
        deepest.append(max(device.depths))
    assert 1 < deepest[0] <= deepest[1] < min(60, 1.25 * deepest[0])


@pytest.mark.filterwarnings("error::keras_fed.errors.ClientWarning")
def test_running_out_of_memory_lowers_the_stacks_and_fails_no_client(device, capsys):
    start, clients = reference.weights(model := linear()), vectors()
    fed, device.fits = kf.FederatedModel.from_keras(model), 3
    assert fed.fit(clients, rounds=2, **QUIET).history["num_clients"] == [8, 8]
    assert set(device.depths) == {2} and "at most 2 since memory ran out" in summary(fed, capsys)
    device.fits = 0  # so that only the careful loop is left
    assert fed.fit(clients, **QUIET).history["num_clients"] == [8]
    assert not fed._server.cache.examples.nbytes
    device.fits = -1
    with pytest.raises(RoundError, match="does not fit into the device's memory even by itself"):
        fed.fit(clients, **QUIET)
    reference.assert_close(reference.weights(model), by_hand(start, clients, rounds=3))


def several_devices():
    patch = pytest.MonkeyPatch()
    if BACKEND == "jax":
        jax = importlib.import_module("jax")
        jax.config.update("jax_num_cpu_devices", 4)
        host = jax.local_devices()[3]
    else:
        tf.config.set_visible_devices([], "GPU")
        cpu, host = tf.config.list_physical_devices("CPU")[0], "CPU:3"
        tf.config.set_logical_device_configuration(cpu, [tf.config.LogicalDeviceConfiguration()] * 4)
    clients, used, of = id_clients((6,) * 12, length=16), collections.Counter(), sums.DeviceSums.of

    def noting(plan, running):
        used[str(running[0].devices() if BACKEND == "jax" else running[0].backing_device)] += 1
        return of(plan, running)

    def run(optimizer):
        keras.utils.set_random_seed(0)
        table, place = layers.Embedding(30, 4), host if backends.active().accelerators.names() else None
        with jax.default_device(place) if BACKEND == "jax" else tf.device(place):
            table.build((None,))
        frozen = layers.Dense(4, trainable=False)
        model = pooled(frozen, layers.Dropout(0.2), table=table, length=16, optimizer=optimizer)
        fed = kf.FederatedModel.from_keras(model, server_optimizer=keras.optimizers.Adam(0.01, epsilon=1e-3), seed=0)
        for _ in range(2):
            fed.fit(clients, batch_size=3, verbose=0)
            frozen.kernel.assign(frozen.kernel * 2)
        predicted = fed.predict(clients[0][0])
        held = keras_internals.raw_value(table.embeddings)
        assert place is None or (held.devices() == {host} if BACKEND == "jax" else held.device.endswith(host))
        fed.summary()
        return [*reference.weights(model), predicted]

    for settings in {"momentum": 0.5}, {"global_clipnorm": 0.1}:
        expected = run(sgd(**settings))
        with patch.context() as patched:
            as_accelerators(patched, 3)
            patched.setattr(sums.DeviceSums, "of", noting)
            used.clear()
            reference.assert_close(first := run(sgd(**settings)), expected)
            assert len(used) > 1, used
            if "momentum" in settings:
                reference.assert_same_bits(run(sgd(**settings)), first)

    if BACKEND == "jax":
        with keras.distribution.DataParallel().scope():
            model = linear()
            with pytest.raises(ModelError, match="DataParallel"):
                kf.FederatedModel.from_keras(model)
        with pytest.raises(ModelError, match=r"kernel' lies on several devices"):
            kf.FederatedModel.from_keras(model).fit(vectors(), **QUIET)


@pytest.mark.slow
def test_several_devices_share_a_cohort_while_a_table_stays_on_the_host():
    assert "Clients run on" in processes.run(several_devices)
