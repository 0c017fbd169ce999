"""The plain loop lends the model to each client, guards its step, and leaves nothing behind."""

import keras
import numpy as np
import pytest
import scipy.sparse

import keras_fed as kf
from keras_fed.errors import DataError, ModelError
from keras_fed.keras_internals import ops
from tests import reference
from tests.client.own_steps import Doubling, restated
from tests.frameworks import BACKEND, only_on, tf
from tests.models import (
    QUIET,
    compiled,
    equals_keras,
    first_weight,
    id_clients,
    identity,
    keras3_only,
    pooled,
    scalar,
    sgd,
    towards,
)
from tests.tiers import slow

layers = keras.layers
not_tensorflow = only_on("jax", "torch")
on_both_loops = pytest.mark.parametrize("run_eagerly", [slow(False), True])


class GAN(keras.Model):
    """Takes its noise from the data, so that plain Keras can be its reference."""

    def __init__(self):
        super().__init__()
        self.parts = [keras.Sequential([keras.Input((2,)), layers.Dense(units, "tanh")]) for units in (1, 2)]
        self.built = True

    def compile(self, **settings):
        super().compile(**settings)
        self.d_optimizer, self.g_optimizer = sgd(momentum=0.5), keras.optimizers.Adam(0.01)
        for optimizer, part in self.players():
            optimizer.build(part.trainable_variables)

    def players(self):
        return zip((self.d_optimizer, self.g_optimizer), self.parts, strict=True)

    def loss_of(self, part, noise, real):
        critic, maker = self.parts
        fake = critic(maker(noise))
        return ops.mean(ops.square(fake - 1) if part is maker else ops.square(fake) + ops.square(critic(real) - 1))

    def train_step(self, data):
        for optimizer, part in self.players():
            if BACKEND == "tensorflow":
                with tf.GradientTape() as tape:
                    loss = self.loss_of(part, *data)
                gradients = tape.gradient(loss, part.trainable_weights)
            else:
                self.zero_grad()
                (loss := self.loss_of(part, *data)).backward()
                gradients = [weight.value.grad for weight in part.trainable_weights]
            optimizer.apply_gradients(zip(gradients, part.trainable_weights, strict=True))
        return {"g_loss": loss}


class JaxGAN(GAN):
    """Keras passes on the state of `model.optimizer` alone, so the model's variables must include the others'."""

    @property
    def non_trainable_variables(self):
        return [variable for optimizer, _ in self.players() for variable in optimizer.variables]

    def train_step(self, state, data):
        import jax

        groups = self.trainable_variables, self.non_trainable_variables
        held = dict(zip(map(id, groups[0] + groups[1]), state[0] + state[1], strict=True))
        for optimizer, part in self.players():

            def loss_of(values, part=part, held=held):
                given = held | dict(zip(map(id, part.trainable_variables), values, strict=True))
                with keras.StatelessScope([(v, given[id(v)]) for v in groups[0]]):
                    return self.loss_of(part, *data)

            keys = [list(map(id, holder)) for holder in (part.trainable_variables, optimizer.variables)]
            weights, of_optimizer = ([held[key] for key in each] for each in keys)
            loss, gradients = jax.value_and_grad(loss_of)(weights)
            weights, of_optimizer = optimizer.stateless_apply(of_optimizer, gradients, weights)
            held |= dict(zip(keys[0] + keys[1], weights + of_optimizer, strict=True))
        return {"g_loss": loss}, (*([held[id(v)] for v in group] for group in groups), *state[2:])


@keras3_only
def test_a_gan_equals_keras_with_fresh_optimizers():
    rng, model = np.random.default_rng(0), JaxGAN() if BACKEND == "jax" else GAN()
    clients = [tuple(rng.normal(size=(2, 4, 2)).astype("float32")) for _ in range(2)]
    start, ends = model.get_weights(), []
    model.compile()
    kf.FederatedModel.from_keras(model).fit(clients, batch_size=2, **QUIET)
    ours = model.get_weights()
    assert int(model.g_optimizer.iterations.numpy()) == 0
    for client in clients:
        model.set_weights(start)
        model.compile()
        model.fit(*client, batch_size=2, **QUIET)
        ends.append(model.get_weights())
    reference.assert_close(ours, [(a + b) / 2 for a, b in zip(*ends, strict=True)])


class Table(layers.Layer):
    """Uses its table whole too, so that nothing finds its rows before the step."""

    def build(self, shape):
        self.table = self.add_weight(shape=(5, 1), initializer="ones")

    def call(self, ids):
        return ops.take(self.table, ids, axis=0) * ops.mean(self.table * 1)


@not_tensorflow
@on_both_loops
@pytest.mark.parametrize("wrong", [5, slow(-6)])
def test_an_id_out_of_range_is_named(wrong, run_eagerly):
    model = keras.Sequential([keras.Input((), dtype="int32"), Table(name="rows")])
    fed = kf.FederatedModel.from_keras(compiled(model, run_eagerly=run_eagerly))
    with pytest.raises(DataError, match=f"Client 1: .* has id {wrong}, but layer 'rows' has 5 rows"):
        fed.fit([(np.array([0, -5]), np.ones(2)), (np.array([4, wrong]), np.ones(2))], **QUIET)
    assert (first_weight(model) == 1).all()


@not_tensorflow
@on_both_loops
def test_a_whole_number_that_32_bits_cannot_hold_is_refused(run_eagerly):
    model = keras.Sequential([keras.Input((), dtype="int64", name="id"), layers.Embedding(5, 1)])
    fed = kf.FederatedModel.from_keras(compiled(model, run_eagerly=run_eagerly))
    with pytest.raises(DataError, match=r"Client 1: input 'id' holds 4294967297, .* int64 into int32"):
        fed.fit([(np.array([1]), np.ones(1)), (np.array([2**32 + 1]), np.ones(1))], **QUIET)


@not_tensorflow
def test_text_is_refused_by_name():
    class Reading(keras.Model):
        def call(self, x):
            return x

    with pytest.raises(DataError, match=f"Client 0: .* is text, .* the {BACKEND} backend"):
        kf.FederatedModel.from_keras(compiled(Reading())).fit([(np.array(["a"]), np.ones(1))], **QUIET)


@pytest.mark.slow
def test_sparse_data_equals_keras():
    model = keras.Sequential([keras.Input((9,), sparse=BACKEND != "torch"), layers.Dense(1)])
    clients = [(scipy.sparse.random(n, 9, 0.3, "csr", "float32", n), np.ones(n, "float32")) for n in (3, 4)]
    equals_keras(compiled(model, run_eagerly=True), clients, rounds=1)


@keras3_only
@on_both_loops
def test_a_client_that_skips_its_steps_runs_again_from_a_lower_loss_scale(run_eagerly):
    """The gradient of -8 overflows float16 at Keras's first scale, 2**15."""
    dense = layers.Dense(1, use_bias=False, kernel_initializer="zeros", dtype="mixed_float16")
    optimizer = keras.optimizers.LossScaleOptimizer(sgd(0.25))
    model = compiled(keras.Sequential([keras.Input((1,)), dense]), optimizer, run_eagerly=run_eagerly)
    kf.FederatedModel.from_keras(model).fit([towards(4, 4)], batch_size=1, **QUIET)
    assert first_weight(model) == [3]


@keras3_only
@on_both_loops
def test_a_loss_that_holds_the_optimizer_sees_the_clients_steps(run_eagerly):
    """The gradients are 0, -1 and -2."""
    optimizer = sgd(0.5)
    model = scalar(optimizer, loss=lambda y, p: -p * ops.cast(optimizer.iterations, "float32"), run_eagerly=run_eagerly)
    kf.FederatedModel.from_keras(model).fit([towards(1, 1, 1)] * 2, batch_size=1, **QUIET)
    assert first_weight(model) == [1.5] and int(optimizer.iterations.numpy()) == 0


@not_tensorflow
def test_counts_merge_beyond_32_bits():
    """Three clients count 2**30 pixels each, of which those of the first are wrong."""
    model = identity(weighted_metrics=[keras.metrics.IoU(2, [1], name="iou")])
    clients = [(np.full((1, 1), min(i, 1.0)), np.ones((1, 1)), np.array([2**30])) for i in range(3)]
    assert kf.FederatedModel.from_keras(model).evaluate(clients, verbose=0)["iou"] == pytest.approx(2 / 3)


@only_on("jax")
def test_a_step_with_python_branches_on_values_runs_op_by_op():
    class Branching(keras.Model):
        def compute_loss(self, x=None, y=None, y_pred=None, sample_weight=None, training=True):
            return ops.mean(ops.square(y - y_pred)) * (2 if y[0, 0] > 4 else 1)

    model = restated(Branching, scalar(), optimizer=sgd(0.125), loss=None, jit_compile=False)
    kf.FederatedModel.from_keras(model).fit([towards(4), towards(6)], **QUIET)
    assert first_weight(model) == [(1 + 3) / 2]


@only_on("torch")
class TestTorch:
    def test_modules_are_in_the_mode_of_the_task_and_nothing_lingers(self):
        import torch

        class Mode(torch.nn.Module):
            def forward(self, x):
                return x + self.training

        model = compiled(keras.Sequential([keras.Input((1,)), layers.TorchModuleWrapper(Mode()), identity()]), sgd(0.0))
        model.eval()
        fed, state = kf.FederatedModel.from_keras(model), torch.get_rng_state()
        assert fed.evaluate([towards(1)], verbose=0)["loss"] == 0
        assert fed.fit([towards(1)], **QUIET).history["loss"] == [1]
        assert not model.training and model.weights[0].value.grad is None
        assert torch.equal(torch.get_rng_state(), state)

    def test_a_wrapped_module_equals_keras(self):
        import torch

        equals_keras(pooled(layers.TorchModuleWrapper(torch.nn.Linear(4, 2))), id_clients())

    def test_state_outside_the_weights_is_refused_and_restored(self):
        import torch

        norm = torch.nn.BatchNorm1d(4)
        model = pooled(layers.TorchModuleWrapper(norm))
        before = norm.running_mean.clone()
        with pytest.raises(ModelError, match=r"running_mean.*not among model.weights"):
            kf.FederatedModel.from_keras(model).fit(id_clients(), **QUIET)
        assert torch.equal(norm.running_mean, before)

    def test_an_optimizer_of_pytorch_starts_afresh(self):
        import torch

        class Native(Doubling):
            def step(self, gradients):
                self.native.step()

        model = restated(Native, scalar())
        model.native = torch.optim.SGD([model.weights[0].value], 0.25, momentum=0.5)
        kf.FederatedModel.from_keras(model).fit([towards(4, 4)] * 3, batch_size=1, **QUIET)
        assert first_weight(model) == [2 + 0.25 * (4 + 0.5 * 8)] and not model.native.state
        with pytest.raises(ModelError, match=r"FedProx acts through model.optimizer.*'native'"):
            kf.FederatedModel.from_keras(model, algorithm=kf.algorithms.FedProx(0.1)).fit([towards(4)], **QUIET)

    def test_an_optimizer_in_a_list_is_put_back(self):
        class Listing(Doubling):
            def step(self, gradients):
                self.others[0].apply(gradients, self.trainable_variables)

        model = restated(Listing, scalar())
        model.others = [sgd(0.125, momentum=0.9)]
        kf.FederatedModel.from_keras(model).fit([towards(4)] * 3, rounds=2, **QUIET)
        assert first_weight(model) == [3]
