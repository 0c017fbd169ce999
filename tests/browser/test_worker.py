"""Pages come and go, decline, and are told what is wrong."""

import concurrent.futures
import json
import re
import shutil
import time

import keras
import numpy as np
import pytest
import tensorflow as tf

import keras_fed as kf
from keras_fed.errors import ClientWarning
from tests.browser import nets
from tests.browser.pages import ended, events
from tests.models import QUIET

pytestmark = pytest.mark.slow
FOREVER = 10**5  # steps, which take a page many seconds


@pytest.fixture
def table():
    model, examples = nets.table()
    return model, lambda size=5: examples(np.random.default_rng(size), size)


def until_all_have_left(store):
    end = time.monotonic() + 20
    while set(store.status()["state"]) != {"silent"}:
        assert time.monotonic() < end, store.status()
        time.sleep(0.05)


@pytest.mark.parametrize("how", ["closed", "crashed", "stopped"])
def test_a_page_that_goes_in_mid_task_is_left_out_and_can_join_again(site, table, how):
    model, data = table
    with site.serving(lease=3 if how == "crashed" else 60) as store, concurrent.futures.ThreadPoolExecutor() as pool:
        site.start(store, "stays", data(5))
        page = site.start(store, "goes", data(7))

        def go():
            page.until("events.some(({ state }) => state === 'working')")
            if how == "stopped":
                return page.evaluate("stopping.abort()"), ended(page)
            if how == "crashed":  # it cannot say that it leaves
                page.evaluate("window.fetch = () => new Promise(() => {})")
            return site.close(page)

        fed, going = kf.FederatedModel.from_keras(model, engine=store), pool.submit(go)
        with pytest.warns(ClientWarning, match="'goes'.*" + ("lease|heard|silent" if how == "crashed" else "has left")):
            steps = lambda _, client: FOREVER if client == "goes" else 1  # noqa: E731
            first = fed.fit(store.clients(2), local_steps=steps, **QUIET).history
        assert going.result() == ((None, "stopped") if how == "stopped" else None)
        assert (first["num_examples"], first["num_failed"], list(store.clients())) == ([5], [1], ["stays"])
        site.start(store, "goes", data(7))
        assert fed.fit(store.clients(2), **QUIET).history["num_examples"] == [12]


def test_a_page_that_is_hidden_or_closed_leaves_for_good_and_one_that_is_shown_again_joins(site, table):
    with site.serving() as store:
        hidden, *closed = (site.start(store, f"page-{i}", table[1]()) for i in range(5))
        hidden.evaluate("dispatchEvent(new PageTransitionEvent('pagehide', { persisted: true }))")
        for page in closed:
            site.close(page)
        until_all_have_left(store)
        time.sleep(0.5)  # in which a thread that had run on would join again
        assert set(store.status().drop("spare")["why"]) == {"Its worker has stopped (it has left)."}
        hidden.evaluate("dispatchEvent(new PageTransitionEvent('pageshow', { persisted: true }))")
        assert list(store.clients(timeout=30)) == ["page-0"]


def test_a_page_keeps_its_lease_through_a_long_task_and_its_main_thread_stays_free(site, table):
    model, data = table
    with site.serving(lease=3) as store:
        page = site.start(store, "page", data())
        page.evaluate("window.ticks = []; setInterval(() => ticks.push(events.at(-1).state), 100)")
        fed, steps, took = kf.FederatedModel.from_keras(model, engine=store), 4000, 0
        fed.fit(store.clients(), **QUIET)
        while took < 4:
            began = time.monotonic()
            assert fed.fit(store.clients(), local_steps=steps, **QUIET).history["num_failed"] == [0]
            steps, took = 2 * steps, time.monotonic() - began
        assert page.evaluate("ticks").count("working") > 1


def test_a_page_waits_for_a_store_that_has_gone_and_keeps_its_local_weights_through_a_reload(site, table, tmp_path):
    model, data = table
    twin = nets.table()[0]
    twin.set_weights(model.get_weights())
    expected = kf.FederatedModel.from_keras(twin, local_weights=["users"]).fit({"page": data()}, rounds=3, **QUIET)

    with site.serving() as first:
        page = site.start(first, "page", data())
        fed = kf.FederatedModel.from_keras(model, engine=first, local_weights=["users"])
        fed.fit(first.clients(), **QUIET)
        fed.save(tmp_path / "run.kfed")
        first.__exit__(KeyboardInterrupt)
    page.until("events.at(-1).state === 'unreachable'")
    waiting = r"Waiting for the store at \S+\. (It does not answer|The store is stopping)\."
    assert re.fullmatch(waiting, events(page, "unreachable")[0]["message"])
    port = int(first.url.rpartition(":")[2])
    with kf.engines.TaskStore(tokens=first.issued.path, port=port, browser_origins=[site.origin]) as second:
        fed = kf.FederatedModel.load(tmp_path / "run.kfed", engine=second)
        losses = fed.fit(second.clients(), **QUIET).history["loss"]
        site.close(page)
        site.start(first, "page", data())
        losses += fed.fit(second.clients(), **QUIET).history["loss"]
    np.testing.assert_allclose(losses, expected.history["loss"][1:], rtol=1e-5)


def test_a_page_declines_a_task_with_too_few_examples_and_fails_one_that_is_not_finite(site, table):
    model, data = table

    def weighted(size, *weights):
        return *data(size), np.array([*weights, *[1.0] * (size - len(weights))])

    cases = {  # by client: its data, its options, its number of steps of 4 examples, and what comes of that
        "20 of 30": (data(30), {}, 5, "done"),
        "16 of 30": (data(30), {}, 4, "declined"),
        "5 of 5": (data(5), {}, 2, "done"),
        "4 of 5": (data(5), {}, 1, "declined"),
        "19 with weight": (weighted(30, 1e-9), {}, 5, "declined"),
        "all with weight": (weighted(5, 0, 0), {}, 2, "done"),
        "lenient": (data(30), {"minExamples": 4}, 1, "done"),
        "strict, in many passes": (data(5), {"minExamples": 6}, 9, "declined"),
        "wild": ((data()[0], np.full(5, 3e38)), {}, 2, "failed"),
    }
    last = "!['joined', 'working'].includes(events.at(-1).state) && events.at(-1).state"
    with site.serving() as store:
        fed = kf.FederatedModel.from_keras(model, engine=store)
        fit = {"local_steps": lambda _, client: cases[client][2], "batch_size": 4, **QUIET}
        for clients in list(cases)[:5], list(cases)[5:]:  # a browser has only six connections to one server
            pages = {client: site.start(store, client, cases[client][0], **cases[client][1]) for client in clients}
            with pytest.warns(ClientWarning, match=r"fewer than \d+ distinct examples"):
                assert fed.fit(store.clients(len(pages)), **fit).history["num_clients"] == [2]
            assert [page.until(last) for page in pages.values()] == [cases[client][3] for client in clients]
            if "wild" not in pages:
                for page in pages.values():
                    site.close(page)
                until_all_have_left(store)
        assert "not finite" in events(pages["wild"], "failed")[0]["message"]
        with pytest.warns(ClientWarning, match="'wild'"):
            assert fed.fit(store.clients(4), **QUIET).history["num_failed"] == [2]


class Jitter(keras.layers.Layer):
    def call(self, x):
        return x * tf.random.uniform(tf.shape(x))


def test_a_pages_randomness_is_its_own_unless_it_has_a_seed(site):
    """`reconstruct` gives the same task twice. Each page's data lets one kind of randomness into its loss."""

    def net():
        keras.utils.set_random_seed(0)
        inputs = {name: keras.Input((8,), name=name) for name in ("order", "dropout", "op")}
        mixed = inputs["order"] + keras.layers.Dropout(0.5, name="drop")(inputs["dropout"]) + Jitter()(inputs["op"])
        return nets.compiled(inputs, keras.layers.Dense(1, name="own")(keras.layers.Dense(2)(mixed)))

    def data(*names):
        x = {"order": nets.floats(np.random.default_rng(0), 12, 8), "dropout": np.ones((12, 8)), "op": np.ones((12, 8))}
        return {name: np.float32(0.3 * value * (name in names)) for name, value in x.items()}, np.ones(12, "float32")

    mixed, settings = data("order", "dropout", "op"), {"batch_size": 2, "verbose": 0}
    expected = kf.FederatedModel.from_keras(net(), local_weights=["own"], seed=7).reconstruct({"a": mixed}, **settings)
    with site.serving() as store:
        pages = [site.start(store, name, data(name)) for name in ("order", "dropout", "op")]
        pages.append(site.start(store, "a", mixed, seed=7))
        fed = kf.FederatedModel.from_keras(net(), engine=store, local_weights=["own"])
        for _ in range(2):
            fed.reconstruct(store.clients(4), **settings)
        for page in pages:
            page.until("events.filter(({ state }) => state === 'done').length === 2")
    *secret, seeded = ([event["loss"] for event in events(page, "done")] for page in pages)
    assert all(first != second for first, second in secret)
    assert seeded == pytest.approx([expected["loss"]] * 2, rel=1e-5)


def test_data_that_does_not_fit_the_model_is_named_in_the_page_and_the_round_goes_on(site, table):
    model, data = table
    x, y = data()
    wrong = {
        "high": ({**x, "movie": x["movie"] + 7000}, "movie.* has id 70.., but layer '.*' has 50 rows"),
        "fraction": ({**x, "movie": x["movie"] + 0.5}, r"data\.x\.movie has fractions"),
        "missing": ({"user": x["user"]}, "cannot take the page's data.*movie"),
    }
    with site.serving() as store:
        site.start(store, "fine", (x, y))
        pages = {client: site.start(store, client, (inputs, y)) for client, (inputs, _) in wrong.items()}
        with pytest.warns(ClientWarning) as warned:
            history = kf.FederatedModel.from_keras(model, engine=store).fit(store.clients(4), **QUIET).history
        for client, (_, message) in wrong.items():
            assert re.search(message, ended(pages[client]))
    assert history["num_clients"] == [1] and not any(re.search(r"70\d\d", str(w.message)) for w in warned)


def test_wrong_options_are_named(site, table):
    good = {"x": [[1, 2]], "y": [1]}
    cases = [
        ({"x": [[1, 2], [3]], "y": [1, 2]}, {}, r"rows of data\.x differ in length"),
        ({"x": {"word": ["a"]}, "y": [1]}, {}, r"data\.x\.word must hold numbers"),
        ({"x": [1, 2], "y": [1]}, {}, r"data\.x has 2, data\.y has 1"),
        ({"x": {"indices": [[0, 9]], "values": [1], "shape": [1, 9]}, "y": [1]}, {}, "index outside its shape"),
        ({"inputs": [1]}, {}, "must be { x, y }"),
        (good, {"min_examples": 3}, "no option `min_examples`"),
        (good, {"seed": 0.5}, "`seed` must be a whole number"),
        (good, {"url": "http://store.example"}, "Without TLS"),
        (good, {"token": "wrong"}, "refused this worker.*token"),
    ]
    with site.serving() as store:
        for data, options, message in cases:
            assert re.search(message, ended(site.start(store, "page", data, **options)))


@pytest.mark.parametrize("origins", [[], ["https://app.example"]])
def test_a_page_of_an_origin_that_is_not_listed_cannot_join_and_is_told_the_fix(site, table, origins):
    with site.serving(browser_origins=origins) as store:
        assert f'Add "{site.origin}" to the store' in ended(site.start(store, "page", table[1]()))
        assert store.status().loc["page", "state"] == "silent"


def test_a_page_names_the_side_to_upgrade_and_tells_a_site_that_is_down_from_a_missing_file(site):
    page = site.open()
    older = {
        "code": "no_route",
        "message": "This store speaks version 1 of the keras_fed protocol, by POST.",
    }
    page.evaluate(f"fetch = async () => Response.json({json.dumps(older)}, {{ status: 404 }})")
    with pytest.raises(RuntimeError, match=r"version 1 .* worker version 2\. Upgrade keras_fed on the server"):
        page.evaluate("import('/keras-fed/connection.js').then((m) => new m.Connection({}).call('join'))")

    shutil.copytree(site.folder / "keras-fed", site.folder / "part", ignore=shutil.ignore_patterns("thread.js"))
    page = site.open()
    page.evaluate("import('/part/keras-fed-worker.js').then((m) => (runWorker = m.runWorker))")
    start = "runWorker({ url: location.origin, token: 'none', data: null })"
    with pytest.raises(RuntimeError, match=r"The worker did not load from .* Serve all"):
        page.evaluate(start)
    page.evaluate("fetch = () => Promise.reject(new TypeError('Failed to fetch'))")
    with pytest.raises(RuntimeError, match=f"did not load, because {site.origin} cannot be reached"):
        page.evaluate(start)


def test_a_page_that_waits_is_told_when_the_model_is_refused(site):
    tokens = keras.Input((6,), dtype="int32")
    model = nets.compiled(tokens, keras.layers.GRU(1)(keras.layers.Embedding(nets.ROWS, 2)(tokens)))
    with site.serving() as store:
        page = site.start(store, "page", nets.sentences(np.random.default_rng(0), 3))
        with pytest.raises(kf.errors.ModelError, match=r"Workers in browsers cannot run this model.*While"):
            kf.FederatedModel.from_keras(model, engine=store).fit(store.clients(), **QUIET)
        assert "While" in ended(page)
