"""What the base class promises to those who write an algorithm."""

import keras
import numpy as np
import pytest

import keras_fed as kf
from keras_fed.algorithms import Algorithm, FedAvg, Payload
from keras_fed.keras_internals import ops
from tests import methods
from tests.frameworks import only_on, tf
from tests.models import (
    QUIET,
    equals_keras,
    first_weight,
    id_clients,
    keras3_only,
    lookup,
    pair,
    pooled,
    scalar,
    sgd,
    towards,
)


def test_it_knows_the_round_and_the_step_and_can_keep_tables_sparse():
    fed = kf.FederatedModel.from_keras(lookup(), algorithm=methods.Damped(), client_optimizer=sgd(0.25))
    fed.fit([pair([3, 3], [8, 8])], rounds=2, batch_size=1, **QUIET)
    left = np.prod(1 - 0.5 / np.sqrt([1, 2, 2, 3]))
    assert first_weight(fed.model)[3] == pytest.approx(8 * (1 - left)) and fed.plan[0].sparse


@pytest.mark.parametrize(
    "library", [pytest.param("tensorflow", marks=only_on("tensorflow")), pytest.param("keras", marks=keras3_only)]
)
def test_it_can_be_written_with_tensorflow_ops_or_keras_ops(library):
    ops = tf if library == "tensorflow" else keras.ops

    class Signs(Algorithm):
        """Steps by the gradient's sign, and sends its change times the root of its number of steps."""

        def begin(self, weights, payloads, client):
            return {"steps": ops.zeros(())}

        def gradients(self, gradients, weights, carry, client):
            carry["steps"] += ops.ones_like(client.steps)
            return {i: ops.sign(gradient) for i, gradient in gradients.items()}

        def end(self, change, carry, payloads, client):
            return {i: change[i] * ops.cast(ops.sqrt(carry["steps"]), change[i].dtype) for i in change}, {}

    fed = kf.FederatedModel.from_keras(scalar(), algorithm=Signs())
    fed.fit([towards(8, 8, 8, 8)], batch_size=1, **QUIET)
    assert first_weight(fed.model) == [4 * 0.5 * 2]


def test_operators_that_assign_change_only_the_value_at_hand():
    """PyTorch's act in place. The first step moves the weight by 4, a quarter of which joins the second gradient."""

    class Careless(Algorithm):
        def begin(self, weights, payloads, client):
            return {"last": weights}

        def gradients(self, gradients, weights, carry, client):
            rate, moved = client.learning_rate, weights[0] - carry["last"][0]
            rate *= 0
            carry["last"] = {0: weights[0] + rate}
            weights[0] *= 0
            gradients[0] += moved / 4
            return gradients

    optimizer = keras.mixed_precision.LossScaleOptimizer(sgd(0.25), initial_scale=8)
    fed = kf.FederatedModel.from_keras(scalar(optimizer), algorithm=Careless(), jit_compile=False)
    fed.fit([towards(8, 8)] * 2, batch_size=1, **QUIET)
    assert first_weight(fed.model) == [4 - 0.25 * (-8 + 1)]


def test_a_subclass_that_says_nothing_of_unread_rows_gets_whole_tables():
    class Drifting(FedAvg):
        def gradients(self, gradients, weights, carry, client):
            return {i: gradient - 1 for i, gradient in gradients.items()}

    fed = kf.FederatedModel.from_keras(lookup(3), algorithm=Drifting())
    fed.fit([pair([0], [4])], **QUIET)
    assert first_weight(fed.model).tolist() == [4.5, 0.5, 0.5] and "Drifting can move rows" in fed.plan[0].reason


def test_a_changed_attribute_is_seen_by_the_next_round():
    class Scaled(Algorithm):
        def gradients(self, gradients, weights, carry, client):
            return {i: self.factor * gradient for i, gradient in gradients.items()}

    class Anneal(kf.callbacks.Callback):
        def on_epoch_begin(self, epoch, logs=None):
            algorithm.factor = 0.5 ** (epoch + 1)

    fed = kf.FederatedModel.from_keras(scalar(), algorithm=(algorithm := Scaled()))
    fed.fit([towards(8)], rounds=2, callbacks=[Anneal()], **QUIET)
    assert first_weight(fed.model) == [5]


def test_the_loss_scale_never_reaches_it():
    class Capped(Algorithm):
        def gradients(self, gradients, weights, carry, client):
            return {i: ops.maximum(gradient, -3.0) for i, gradient in gradients.items()}

    scaled = keras.mixed_precision.LossScaleOptimizer(sgd(0.5), initial_scale=1024)
    fed = kf.FederatedModel.from_keras(scalar(scaled), algorithm=Capped())
    fed.fit([towards(8)], **QUIET)
    assert first_weight(fed.model) == [1.5]


@pytest.mark.parametrize(
    "methods_by_name, message",
    [
        ({"payloads": lambda self: ["c"]}, "payloads must return a dict from names"),
        ({"payloads": lambda self: {"values": Payload("up")}}, "payload named 'values', which cannot travel"),
        ({"payloads": lambda self: {"μ": Payload("down")}}, "payload named 'μ', which cannot travel"),
        ({"payloads": lambda self: {"c": Payload("down", mean_of="d")}}, "as a mean of 'd'. Declare that"),
        ({"payloads": lambda self: {"n": Payload("up")}}, "payload 'n', but no method `end`"),
        ({"gradients": lambda self, g, w, carry, _: carry.update(n=1.0) or g}, "Create each in `begin`"),
        ({"gradients": lambda self, g, w, carry, _: carry["n"]}, "Create each key of `carry` in `begin`"),
        ({"begin": lambda self, *_: None}, r"Mine.begin failed .*must return a dict"),
        pytest.param(
            {"gradients": lambda self, g, *_: {0: np.sign(g[0])}},
            r"Mine.gradients failed .*needs the ops of",
            marks=only_on("tensorflow", "jax"),
        ),
        ({"gradients": lambda self, g, *_: {0: ops.zeros((3,))}}, r"Mine.gradients failed .*\(3,\) and \(1, 1\)"),
        ({"gradients": lambda self, g, *_: list(g.values())}, r"dict of gradients whose keys are among \[0\]"),
        ({"end": lambda self, change, *_: change}, r"Mine.end must return \(change, payloads\)"),
        ({"end": lambda self, change, *_: (change, {"n": 1.0})}, r"payloads among \[\]. It returned \['n'\]"),
        (
            {"payloads": lambda self: {"n": Payload("up", ())}, "end": lambda self, change, *_: (change, {})},
            "every \"up\" payload, but 'n' is missing",
        ),
        ({"server_update": lambda self, c, *_: (c * np.inf, {})}, "Mine.server_update .* '0' is not finite"),
        ({"server_update": lambda self, c, *_: ({0: np.ones(3)}, {})}, r"must be float32 of shape \(1, 1\)"),
    ],
)
def test_a_mistake_in_it_is_named_and_changes_nothing(methods_by_name, message):
    model = scalar()
    with pytest.raises(kf.Error, match=message):
        kf.FederatedModel.from_keras(model, algorithm=type("Mine", (Algorithm,), methods_by_name)()).fit(
            [towards(1)], **QUIET
        )
    assert first_weight(model) == [0]


@pytest.mark.parametrize(
    "optimizer",
    [lambda: keras.optimizers.Adagrad(0.1), pytest.param(lambda: sgd(clipnorm=0.01), marks=pytest.mark.slow)],
    ids=["adagrad", "clipnorm"],
)
def test_gradients_that_it_leaves_untouched_train_as_under_fedavg(optimizer):
    class Untouched(Algorithm):
        def gradients(self, gradients, weights, carry, client):
            return gradients

    equals_keras(pooled(), id_clients(), optimizer, algorithm=Untouched())


@pytest.mark.parametrize(
    "base, argument, attributes, meant",
    [
        (Algorithm, "algorithm", {"gradient": lambda self: None}, "gradients"),
        (methods.Damped, "algorithm", {"gradient": lambda self, *_: None}, "gradients"),
        (Algorithm, "algorithm", {"on_server": lambda self, change, payloads, server: None}, "server_update"),
        (methods.Signs, "update_transforms", {"decod": lambda self, *_: None}, "decode"),
        (kf.aggregation.Mean, "aggregation", {"agregate": lambda self, *_: None}, "aggregate"),
        (kf.aggregation.Sum, "aggregation", {"table_only": False}, "tables_only"),
        (kf.aggregation.PerWeight, "aggregation", {"finnish": lambda self, *_: None}, "finish"),
    ],
)
def test_a_misspelt_hook_is_refused(base, argument, attributes, meant):
    with pytest.raises(kf.Error, match=f"never uses Mine.{next(iter(attributes))}. Did you mean '{meant}'"):
        kf.FederatedModel.from_keras(scalar(), **{argument: type("Mine", (base,), attributes)()}).fit([towards(1)])


def test_helpers_are_not_taken_for_hooks():
    class Halved(Algorithm):
        def gradients(self, gradients, weights, carry, client):
            return {i: self.last_gradient(gradient, None) for i, gradient in gradients.items()}

        def last_gradient(self, gradient, client):
            return gradient / 2

        def checks(self):
            return "for the user to call"

    fed = kf.FederatedModel.from_keras(scalar(), algorithm=Halved(), jit_compile=False)
    fed.fit([towards(8)], **QUIET)
    assert first_weight(fed.model) == [4]


def test_with_a_payload_like_the_weights_only_applies_to_is_offered_for_sparse_tables():
    fed = kf.FederatedModel.from_keras(lookup(), algorithm=methods.FedDyn(0.1))
    assert fed.plan[0].reason.endswith("; `applies_to` would keep it sparse")
