"""Pages train as the local engine does."""

import functools

import keras
import numpy as np
import pytest
from keras import optimizers

import keras_fed as kf
from tests.browser import nets
from tests.browser.pages import ended, events, page_data

pytestmark = pytest.mark.slow
SIZES = {"page-1": 13, "page-2": 8, "python": 10}


def made(net):
    keras.utils.set_random_seed(0)
    return net()


def assert_same_weights(fed, model, start):
    assert max(np.abs(a - b).max() for a, b in zip(start.get_weights(), model.get_weights(), strict=True)) > 1e-3
    for ours, theirs in zip(fed.model.get_weights(), model.get_weights(), strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=0, atol=1e-4)


def agree(site, net, options=dict, python_worker=False, then=None, **fit):
    """Compares three rounds with short last batches, each with validation. Returns the pages and the local run."""
    (model, examples), rng = made(net), np.random.default_rng(0)
    sizes = list(SIZES.items())[: 2 + python_worker]
    train, test = ({client: examples(rng, size) for client, size in sizes} for _ in range(2))
    fit = {"rounds": 3, "batch_size": 4, "verbose": 0, **fit}
    local = kf.FederatedModel.from_keras(model, **options())
    expected = local.fit(train, validation_data=test, **fit).history

    own = {"validation_data": test.get("python"), "seed": 0}
    workers = {"python": (made(net)[0], train["python"], own)} if python_worker else {}
    with site.serving(workers) as store:
        pages = [
            site.start(store, client, train[client], validationData=page_data(test[client]), seed=0, minExamples=1)
            for client in ("page-1", "page-2")
        ]
        fed = kf.FederatedModel.from_keras(made(net)[0], engine=store, **options())
        try:
            history = fed.fit(store.clients(len(sizes)), validation_data=store.clients(validation=True), **fit).history
        finally:
            assert [page.evaluate("window.ended") for page in pages] == [None, None]
        if then:
            assert then(fed, store.clients()) == pytest.approx(then(local, train), abs=1e-4)
    assert [ended(page) for page in pages] == ["closed", "closed"]
    assert_same_weights(fed, model, made(net)[0])
    assert history.keys() - expected.keys() == {"val_num_failed"}
    for name in expected:
        np.testing.assert_allclose(history[name], expected[name], rtol=1e-4, atol=1e-4, err_msg=name)
    return pages, local


@pytest.mark.parametrize(
    "net", [nets.table, nets.sparse_input, pytest.param(nets.attention, marks=pytest.mark.release)]
)
def test_two_pages_and_a_python_worker_reach_the_local_engines_weights(site, net):
    agree(site, net, python_worker=True, local_epochs=2)


NETS = {
    "momentum": lambda: nets.table(optimizers.SGD(0.05, momentum=0.9, nesterov=True)),
    "adagrad": lambda: nets.sparse_input(optimizers.Adagrad(0.1)),
    "adam": lambda: nets.table(optimizers.Adam(optimizers.schedules.ExponentialDecay(0.01, 1, 0.5))),
    "rmsprop with clipping": lambda: nets.table(optimizers.RMSprop(0.01, global_clipnorm=0.5)),
    "weight decay": lambda: nets.table(optimizers.AdamW(0.01, weight_decay=0.5)),
    "dropout, any length": lambda: nets.attention(optimizers.SGD(0.05, momentum=0.5), length=None, dropout=0.3),
    "normalisation, activations and weights": nets.tabular,
    "sparse lookup": nets.sparse_lookup,
    "pooling": nets.pooling,
    "images": nets.images,
    "drawn ids": nets.negatives,
}


@pytest.mark.release
@pytest.mark.parametrize("name", NETS)
def test_models_and_optimizers(site, name):
    agree(site, NETS[name])


@pytest.mark.parametrize("name", NETS)
def test_models_and_optimizers_in_a_small_form(site, name):
    """One page and no validation, so that only the program for training is compiled."""
    net, fit = NETS[name], {"rounds": 2, "batch_size": 4, "verbose": 0}
    model, examples = made(net)
    data = examples(np.random.default_rng(0), 7)
    expected = kf.FederatedModel.from_keras(model).fit({"page-1": data}, **fit).history
    with site.serving() as store:
        site.start(store, "page-1", data, seed=0, minExamples=1)
        fed = kf.FederatedModel.from_keras(made(net)[0], engine=store)
        history = fed.fit(store.clients(1), **fit).history
    assert_same_weights(fed, model, made(net)[0])
    np.testing.assert_allclose(history["loss"], expected["loss"], rtol=1e-4, atol=1e-4)


RUNS = {
    "FedProx, local steps": (lambda: {"algorithm": kf.algorithms.FedProx(0.5)}, {"local_steps": lambda r, c: 3 + r}),
    "FedSGD": (lambda: {"algorithm": kf.algorithms.FedSGD()}, {"shuffle": False}),
    "Scaffold": (lambda: {"algorithm": kf.algorithms.Scaffold()}, {}),
    "FedNova": (lambda: {"algorithm": kf.algorithms.FedNova(), "aggregation": "dense"}, {}),
    "readers, full batch": (lambda: {"aggregation": "heat_corrected"}, {"batch_size": "all"}),
}


@pytest.mark.parametrize("name", RUNS)
def test_algorithms_and_rules(site, name):
    agree(site, nets.table, RUNS[name][0], **RUNS[name][1])


def test_local_weights_under_a_penalty_and_their_reconstruction(site):
    def reconstructed(fed, clients):
        fitted, scores = fed.reconstruct(clients, batch_size=5, verbose=0), fed.evaluate(clients, verbose=0)
        return [fitted["loss"], scores["loss"], scores["mae"]]

    net = functools.partial(nets.table, embeddings_regularizer=keras.regularizers.L2(0.05))
    (page, _), local = agree(site, net, lambda: {"local_weights": ["users", "out"]}, then=reconstructed)
    shown = """events.at(-1).localWeights.map(({ values, rows }) =>
        values ? [...values] : [...rows].map(([i, row]) => [i, ...row]))"""
    (rows, kernel, bias), expected = page.evaluate(shown), local.get_local_weights("page-1")
    np.testing.assert_allclose(np.array(rows)[:, 1:], expected[0][[row[0] for row in rows]], atol=1e-5)
    np.testing.assert_allclose([kernel, bias], [expected[1][0], expected[2]], atol=1e-5)


def test_a_table_of_ten_million_rows_costs_a_page_what_one_of_ten_thousand_does(site):
    traffic = []
    for rows in 10**4, 10**7:
        model, examples = nets.table(optimizers.Adam(), rows, embeddings_initializer="zeros")
        with site.serving() as store:
            page = site.start(store, "page", examples(np.random.default_rng(0), 20))
            history = kf.FederatedModel.from_keras(model, engine=store).fit(store.clients(), verbose=0).history
            page.until("events.at(-1).state === 'done'")
        (done,) = events(page, "done")
        assert (done["round"], done["examples"], done["loss"]) == (1, 20, pytest.approx(history["loss"][0]))
        traffic.append(done["bytesSent"] + done["bytesReceived"])
    assert traffic[1] < 1.05 * traffic[0] < 200_000
