"""`local_steps`, amounts of work by client, and full batches. None of them changes a client's weight."""

import keras
import numpy as np
import pytest

import keras_fed as kf
from keras_fed.errors import ArgumentError, ArgumentTypeError, DataError
from keras_fed.keras_internals import ops
from tests import reference
from tests.frameworks import BACKEND, tf
from tests.models import QUIET, column, compiled, first_weight, id_clients, pooled, scalar, sgd, towards


def trained(clients, model=None, options=None, **fit):
    """One step of this model takes it halfway to the mean label of the batch."""
    fed = kf.FederatedModel.from_keras(model or scalar(sgd(0.25)), **(options or {}))
    history = fed.fit(clients, **{**QUIET, **fit}).history
    return first_weight(fed.model)[0], history


def as_dataset(data):
    return tf.data.Dataset.from_tensor_slices(data).batch(2)


def collated(clients):
    def stack(examples):
        return tuple(map(np.stack, zip(*examples, strict=True)))

    return kf.Clients([list(zip(*data, strict=True)) for data in clients], collate=stack)


@pytest.mark.parametrize(
    "form",
    [
        list,
        pytest.param(lambda clients: list(map(as_dataset, clients)), marks=pytest.mark.slow),
        pytest.param(collated, marks=pytest.mark.slow),
    ],
)
def test_steps_go_round_a_small_client_and_stop_within_a_large_one(form):
    small, large = towards(8, 8, 16), towards(8, 8, 8, 8, 8, 8, 100, 100, 100)
    weight, history = trained(form([small, large]), local_steps=3, batch_size=2)
    # The small client goes 0, 4, 10, 9, and the large one 0, 4, 6, 7.
    assert weight == pytest.approx((3 * 9 + 9 * 7) / 12) and history["num_examples"] == [12]
    assert history["loss"] == [pytest.approx((2 * 64 + 144 + 2 * 4 + 2 * (64 + 16 + 4)) / 11)]


@pytest.mark.slow
def test_as_many_steps_as_two_epochs_give_the_same_bits():
    results = []
    for fit in {"local_epochs": 2}, {"local_steps": 6}:
        keras.utils.set_random_seed(0)
        fed = kf.FederatedModel.from_keras(pooled(), jit_compile=False)
        fed.fit(id_clients((9, 10)), rounds=2, batch_size=4, verbose=0, **fit)
        results.append(reference.weights(fed.model))
    reference.assert_same_bits(*results)


@pytest.mark.parametrize("name", [pytest.param("local_epochs", marks=pytest.mark.slow), "local_steps"])
@pytest.mark.parametrize("copies, eager", [(1, False), (1, True), (70, False)], ids=["compiled", "plain", "stacked"])
def test_a_function_gives_each_client_its_own_amount_in_each_round(name, copies, eager):
    clients = {(kind, i): towards(*labels) for kind, labels in {"a": [8], "b": [16] * 3}.items() for i in range(copies)}
    amounts = {(0, "a"): 3, (0, "b"): 1, (1, "a"): 1, (1, "b"): 2}
    model = scalar(sgd(0.25), run_eagerly=eager)
    weight, history = trained(clients, model, rounds=2, **{name: lambda index, client: amounts[index, client[0]]})
    first = (7 + 3 * 8) / 4
    assert weight == pytest.approx(((first + 8) / 2 + 3 * (first / 4 + 12)) / 4)
    if name == "local_epochs":  # the metrics are those of each client's last epoch
        assert history["loss"][0] == pytest.approx((4 + 3 * 256) / 4)


def test_a_full_batch_is_one_step_on_all_of_a_clients_examples():
    clients = [towards(*range(100)), towards(10)]
    weight, history = trained(clients, batch_size="all", validation_data=clients)
    assert weight == pytest.approx((100 * 49.5 / 2 + 5) / 101)
    assert history["val_loss"] == [pytest.approx(np.mean((np.array([*range(100), 10]) - weight) ** 2))]


def test_a_plain_number_is_averaged_over_the_steps_taken():
    class Reports(keras.Sequential):
        def train_step(self, *arguments):  # on JAX, the state comes before the batch and after the logs
            label, result = {"label": ops.mean(arguments[-1][1])}, super().train_step(*arguments)
            return (result[0] | label, result[1]) if BACKEND == "jax" else result | label

    model = compiled(Reports([keras.Input((1,)), keras.layers.Dense(1)]))
    history = trained([towards(1, 4), towards(2, 2, 2, 9, 9, 9)], model, local_steps=3, batch_size=1)[1]
    assert history["label"] == [pytest.approx(2)]


def test_a_sampler_sees_the_client_and_the_round():
    seen = []

    def sampler(examples, batch_size, rng):
        seen.append((examples.round, examples.client, batch_size))
        return [[examples.round]]

    weight, _ = trained({"a": towards(8, 16)}, rounds=2, sampler=sampler, batch_size="all")
    assert seen == [(0, "a", 2), (1, "a", 2)] and weight == 10


@pytest.mark.parametrize(
    "fit, error, text",
    [
        ({"local_steps": 2, "local_epochs": 2}, ArgumentError, "only one of them"),
        ({"local_steps": 0}, ArgumentError, "`local_steps` must be at least 1"),
        ({"local_steps": lambda index: 1}, ArgumentTypeError, "does not take 2 arguments"),
        ({"local_epochs": lambda index, client: 0.5}, ArgumentTypeError, r"local_epochs\(0, 'a'\)` must be a whole"),
        ({"batch_size": "full"}, ArgumentTypeError, 'or "all"'),
        ({"batch_size": "all"}, DataError, "keeps its own 2 batches"),
        ({"local_steps": 2, "options": {"algorithm": kf.algorithms.FedSGD()}}, ArgumentError, "FedSGD takes one step"),
        ({"validation_clients_per_round": 1}, ArgumentError, "samples from `validation_data`"),
        ({"validation_clients_per_round": 2, "validation_data": towards(1)}, ArgumentError, "has 1. Lower it"),
    ],
)
def test_what_cannot_take_effect_is_refused(fit, error, text):
    with pytest.raises(error, match=text):
        trained({"a": as_dataset(towards(1, 2, 3))}, **fit)


def test_validation_takes_a_seeded_sample_that_changes_by_round():
    held_out = [(column(*[0] * 2**i), column(*[0] * 2**i)) for i in range(8)]  # the count of examples names the sample

    def samples(seed, per_round):
        fit = {"rounds": 6, "validation_data": held_out, "validation_clients_per_round": per_round}
        return trained([towards(1)], options={"seed": seed}, **fit)[1]["val_num_examples"]

    first = samples(0, 2)
    assert first == samples(0, 0.25) != samples(1, 2) and len(set(first)) > 2
    assert all(count.bit_count() == 2 for count in first)


def test_a_round_in_which_nobody_finishes_moves_nothing_not_even_momentum():
    class Looks(kf.callbacks.Callback):
        def transform_metrics(self, metrics, context):
            return {**metrics, "rows": len(context.updates["norm"]) + len(context.clients["loss"])}

    clients, cohorts = {"a": towards(8), "broken": towards(1e30)}, [[], ["a"], ["broken"], ["a"]]
    options = {"server_optimizer": sgd(1.0, momentum=0.5), "algorithm": kf.algorithms.FedNova()}
    fit = {"rounds": 4, "client_sampler": lambda index, _: cohorts[index], "min_clients": 0, "callbacks": [Looks()]}
    with pytest.warns(kf.errors.ClientWarning, match="Round 3 left out client 'broken'"):
        weight, history = trained(clients, options=options, **fit)
    assert weight == 4 + 2 + 0.5 * 4 and history["num_clients"] == [0, 1, 0, 1] and history["rows"] == [0, 2, 0, 2]
    assert np.isnan(history["loss"]).tolist() == [True, False, True, False]


def test_the_history_as_a_frame_has_a_row_for_each_round():
    fed = kf.FederatedModel.from_keras(scalar(sgd(0.25)))
    fed.fit([towards(8)], **QUIET)
    frame = fed.fit([towards(8)], rounds=3, validation_data=towards(8), validation_freq=2, **QUIET).to_frame()
    assert frame.index.name == "round" and frame.loss.to_dict() == {1: 16, 2: 4, 3: 1}
    assert frame.val_loss.dropna().to_dict() == {1: 4, 3: 0.25} and frame.num_clients.dtype.kind == "i"
