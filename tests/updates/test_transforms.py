"""Update transforms against NumPy statements of them."""

import math

import keras
import numpy as np
import pytest

import keras_fed as kf
from keras_fed.updates import Clip, GaussianNoise, Quantize, Rows, TopK
from tests import papers
from tests.models import QUIET, compiled, first_weight, lookup, pair, scalar, sgd, towards
from tests.papers import RATE, SIZES


def trained(transforms, optimizer=None, **options):
    fed = kf.FederatedModel.from_keras(papers.model(optimizer), update_transforms=transforms, **options)
    fed.fit(papers.clients(), verbose=0, **papers.FIT)
    return papers.vector(fed.model)


@pytest.mark.parametrize("decay", [pytest.param(0, marks=pytest.mark.slow), 0.5])
def test_clip_bounds_the_whole_update_with_the_shrinkage_of_unread_rows(decay):
    expected = papers.rounds(send=lambda change, *_: change * min(1, 0.6 / np.linalg.norm(change)), decay=decay)
    assert trained([Clip(0.6)], sgd(RATE, weight_decay=decay or None)) == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize("aggregation", ["auto", pytest.param("dense", marks=pytest.mark.slow)])
def test_top_k_feeds_its_error_back_however_the_table_travels(aggregation):
    """Algorithm 1 of Stich et al. (2018)."""
    memory = np.zeros((len(SIZES), papers.ROWS + 1))

    def send(change, client, _):
        memory[client] += change
        sent, top = (
            np.zeros(len(change)),
            np.argsort(-np.abs(memory[client]))[: math.ceil(0.3 * papers.read_by(client).sum())],
        )
        sent[top], memory[client, top] = memory[client, top], 0
        return sent

    assert trained([TopK(0.3)], aggregation=aggregation) == pytest.approx(papers.rounds(send=send), abs=1e-5)


def test_top_k_later_sends_a_row_that_the_client_no_longer_reads():
    fed = kf.FederatedModel.from_keras(lookup(4), update_transforms=[TopK(0.5)], aggregation="row_mean")
    fed.fit({"a": pair([0, 1], [8, 6])}, **QUIET)
    assert first_weight(fed.model).tolist() == [4, 0, 0, 0]
    fed.fit({"a": pair([2, 3], [2, 2])}, **QUIET)
    assert first_weight(fed.model).tolist() == [4, 3, 0, 0]


def test_functions_run_in_order_and_get_the_client_the_round_and_tables_as_rows():
    def attack(update, context):
        table = next(update[i] for i, weight in enumerate(context.weights) if weight.is_table)
        assert (
            isinstance(table, Rows)
            and table.rows.tolist() == np.flatnonzero(papers.read_by(context.client)[:-1]).tolist()
        )
        return update * -context.round if context.client == 1 else update

    expected = papers.rounds(send=lambda change, client, index: np.tanh(change * (-index if client == 1 else 1)))
    assert trained([attack, lambda update, _: update.map(np.tanh)]) == pytest.approx(expected, abs=1e-5)


def wide(clients, *transforms):
    """Each client changes 2,000 weights by the same values. Gives those, their mean as it arrived, and the bytes."""
    wanted = np.random.default_rng(0).normal(size=(1, 2000)).astype("float32")
    layer = keras.layers.Dense(2000, use_bias=False, kernel_initializer="zeros")
    model = compiled(keras.Sequential([keras.Input((1,)), layer]), sgd(1000.0))
    fed = kf.FederatedModel.from_keras(model, update_transforms=transforms)
    history = fed.fit([(np.ones((1, 1)), wanted)] * clients, **QUIET).history
    return wanted[0], first_weight(model), history["upload_bytes"][0] / clients


@pytest.mark.parametrize(
    "bits",
    [
        1,
        pytest.param(2, marks=pytest.mark.slow),
        pytest.param(4, marks=pytest.mark.slow),
        8,
        pytest.param(16, marks=pytest.mark.slow),
    ],
)
def test_quantize_rounds_to_a_neighbouring_level_in_so_many_bits(bits):
    wanted, got, sent = wide(1, Quantize(bits))
    step = np.abs(wanted).max() / max(2 ** (bits - 1) - 1, 1)
    assert got / step == pytest.approx(np.round(got / step), abs=1e-2) and len(np.unique(got)) <= 2**bits
    assert np.abs(got - wanted).max() <= step * (2 if bits == 1 else 1.01) and sent <= 2000 * max(bits, 1.5) / 8 + 100


@pytest.mark.parametrize("bits", [pytest.param(1, marks=pytest.mark.slow), 3])
def test_quantize_is_unbiased(bits):
    """Rounding to the nearest level would leave an error of 0.29 steps, however many clients there are."""
    wanted, got, _ = wide(400, Quantize(bits))
    step = np.abs(wanted).max() / max(2 ** (bits - 1) - 1, 1)
    assert np.sqrt(np.mean((got - wanted) ** 2)) < step / 400**0.5 and abs(np.polyfit(wanted, got, 1)[0] - 1) < 0.02


def test_compression_adds_up_and_zeros_cost_next_to_nothing():
    (wanted, got, top), (_, both_got, both) = wide(1, TopK(0.05)), wide(1, TopK(0.05), Quantize(8))
    largest = np.abs(wanted) >= np.sort(np.abs(wanted))[-100]
    assert got == pytest.approx(wanted * largest, rel=1e-5) and (both_got != 0).tolist() == largest.tolist()
    assert 400 < top < 800 and both < 0.6 * top and wide(1, Clip(1e9))[2] == 8000


def test_gaussian_noise_has_its_deviation_and_differs_between_clients():
    for clients in 1, 25:
        wanted, got, _ = wide(clients, GaussianNoise(0.5))
        assert (got - wanted).std() == pytest.approx(0.5 / clients**0.5, rel=0.06)


def test_moving_statistics_are_neither_rounded_nor_dropped_nor_noised():
    statistics = []
    for transforms in [], [GaussianNoise(1.0), TopK(0.1), Quantize(1)]:
        model = compiled(keras.Sequential([keras.Input((1,)), keras.layers.BatchNormalization()]))
        kf.FederatedModel.from_keras(model, update_transforms=transforms).fit([(np.arange(4.0), np.ones(4))], **QUIET)
        statistics.append(np.ravel(model.get_weights()[2:]).tolist())
    assert statistics[0] == statistics[1] == pytest.approx([0.015, 1.0025])


def test_a_row_that_only_padding_read_stays_without_a_reader():
    results = []
    for transforms in [], [Clip(1e9)]:
        table = keras.layers.Embedding(3, 1, embeddings_initializer="ones")
        model = compiled(
            keras.Sequential([keras.Input((None,), dtype="int32"), table, keras.layers.GlobalAveragePooling1D()])
        )
        clients = [
            ([np.array([1, 2]), np.array([1])], np.zeros(2)),
            ([np.array([0, 0]), np.array([0, 2])], np.zeros(2)),
        ]
        kf.FederatedModel.from_keras(model, aggregation="median", update_transforms=transforms).fit(clients, **QUIET)
        results.append(first_weight(model).tolist())
    assert results[0] == results[1] and results[0][0] == pytest.approx(1 - 0.1 * 1.5)


def test_a_client_whose_transform_fails_or_overflows_is_left_out():
    def fragile(update, context):
        return update * [1, 1e30, 1][context.client] / (context.client != 2)

    fed = kf.FederatedModel.from_keras(scalar(), update_transforms=[fragile])
    with pytest.warns(
        kf.errors.ClientWarning, match=r"(?=.*client 1 .*not finite)(?=.*client 2 .*fragile raised ZeroD)"
    ):
        fed.fit([towards(3), towards(5), towards(7)], **QUIET)
    assert first_weight(fed.model) == [3]


@pytest.mark.parametrize(
    "transform, message",
    [
        (lambda update, _: None, "it is a NoneType"),
        pytest.param(
            lambda update, _: {}, r"'0.rows' is missing \(for the weight 'table/embeddings", marks=pytest.mark.slow
        ),
        (lambda update, _: {0: Rows([99], [[1.0]])}, "rising row numbers from 0 to 9"),
        pytest.param(lambda update, _: {**update, "rows": np.ones(1)}, "its name is reserved", marks=pytest.mark.slow),
        pytest.param(lambda update: update, "does not take 2 arguments", marks=pytest.mark.slow),
        pytest.param(Quantize, r"Pass an instance: Quantize\(...\)", marks=pytest.mark.slow),
    ],
)
def test_what_is_no_transform_or_returns_no_update_is_refused(transform, message):
    with pytest.raises(kf.Error, match=message):
        kf.FederatedModel.from_keras(lookup(), update_transforms=[transform]).fit([pair([1], [1])], **QUIET)


def test_compression_that_a_later_transform_undoes_gets_a_warning():
    with pytest.warns(kf.errors.SettingWarning, match="Quantize changes the update but saves no bytes"):
        assert wide(1, Quantize(), Clip(1e9))[2] > 7000
