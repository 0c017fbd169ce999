"""`kf.describe` and `kf.cross_evaluate`, against pandas and values worked out by hand."""

import concurrent.futures

import keras
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
import scipy.sparse

import keras_fed as kf
from keras_fed.errors import ArgumentError, ClientWarning, DataError
from tests.engines.http.sites import Study, as_client, patients, risk
from tests.engines.http.stores import Bare, serving
from tests.frameworks import only_on, tf
from tests.models import QUIET, identity, keras3_only, scalar, towards

NUMBERS = ["mean", "std", "25%", "50%", "75%"]


def hospital(count, seed):
    rng = np.random.default_rng(seed)
    columns = {
        "age": rng.integers(40 + seed, 50 + seed, count),
        "time": 1.7e9 + rng.normal(seed, 1, count),
        "cost": np.where(np.arange(count) < 20, np.nan, rng.lognormal(seed, 2, count)),
        "ward": np.where(np.arange(count) < 15, None, rng.choice(["east", "wést", f"own {seed}"], count)),
        "died": rng.random(count) < 0.3,
    }
    return pd.DataFrame(columns)


FRAMES = {name: hospital(count, seed) for seed, (name, count) in enumerate({"a": 400, "b": 900, "c": 550}.items())}
POOLED = pd.concat(FRAMES, names=["site"]).reset_index("site")
CLIENTS = kf.Clients.from_dataframe(POOLED, client="site", label="died")


def assert_as_pandas(table, frame):
    frame = frame.drop(columns="site", errors="ignore").astype({"died": int})
    assert list(table.index) == list(frame.columns) and not any(table.note)
    assert table["count"].tolist() == frame.count().tolist() and table.missing.tolist() == frame.isna().sum().tolist()
    wanted = frame.describe().T
    np.testing.assert_allclose(table.loc[wanted.index, NUMBERS[:2]], wanted[NUMBERS[:2]], rtol=1e-6)
    np.testing.assert_allclose(table.loc[["age", "died"], NUMBERS], wanted.loc[["age", "died"], NUMBERS], rtol=1e-12)
    for name in "time", "cost":
        ranks = [(frame[name].dropna() < table.loc[name, quartile]).mean() for quartile in NUMBERS[2:]]
        assert ranks == pytest.approx([0.25, 0.5, 0.75], abs=0.015) and table.categories[name] is None
    for name in "age", "ward", "died":
        assert table.categories[name] == frame[name].value_counts().to_dict() and table.suppressed[name] == 0


@pytest.mark.parametrize("secure", [False, True])
def test_pooled_figures_are_those_of_pandas(secure):
    assert_as_pandas(kf.describe(CLIENTS, secure=kf.privacy.SecureAggregation() if secure else None), POOLED)


def test_each_clients_figures_are_those_of_pandas():
    table = kf.describe(CLIENTS, by_client=True)
    for name, frame in FRAMES.items():
        assert_as_pandas(table.loc[name], frame)
    with pytest.raises(ArgumentError, match="`by_client=True` cannot be had"):
        kf.describe(CLIENTS, by_client=True, secure=kf.privacy.SecureAggregation())


def test_with_a_min_count_of_one_small_clients_give_exact_quartiles():
    frame = POOLED.iloc[::9].assign(site=lambda frame: np.arange(len(frame)) % 30)
    table = kf.describe(kf.Clients.from_dataframe(frame, client="site"), min_count=1)
    np.testing.assert_allclose(table.loc[["age", "time", "cost"], NUMBERS], frame.describe().T[NUMBERS][1:], rtol=1e-7)


@pytest.mark.parametrize("secure", [False, True])
def test_no_pooled_total_shows_what_a_client_withholds(secure):
    def client(rare, gaps):
        x = {"kind": ["common"] * 40 + ["usual"] * (40 - rare) + ["rare"] * rare, "dose": np.arange(80.0)}
        x["dose"][:gaps] = np.nan
        return x, np.arange(80) < rare

    clients = {"a": client(3, 2), "b": client(15, 12), "tiny": ({"kind": ["rare"] * 9, "dose": np.ones(9)}, np.ones(9))}
    with pytest.warns(ClientWarning, match="left out client 'tiny'.*`min_count`"):
        table = kf.describe(clients, secure=kf.privacy.SecureAggregation() if secure else None)
    assert table.categories["kind"] == {"common": 80, "usual": 25, "rare": 15} and table.suppressed["kind"] == 40
    assert table.categories["y"] == {0: 65, 1: 15} and table.loc["y", ["mean", "std"]].isna().all()
    assert table.loc["dose", ["count", "missing"]].isna().all() and table["mean"]["dose"] == pytest.approx(
        42.8, abs=0.6
    )
    assert table.note["y"] == "1 client left out; rare values at 1 client"
    with pytest.raises(DataError, match="nothing to describe"):
        kf.describe(clients, min_count=100)


def test_every_form_of_data_has_columns():
    x, y = np.arange(24.0).reshape(12, 2), np.arange(12) % 2
    means = {"x[:, 0]": 11, "x[:, 1]": 12, "y": 0.5}

    class Batches(keras.utils.Sequence):
        def __len__(self):
            return 3

        def __getitem__(self, number):
            return x[4 * number : 4 * number + 4], y[4 * number : 4 * number + 4]

    for data in (x, y), (x, y, y), (x.tolist(), y.tolist()), {"x": x, "y": y}, Batches():
        assert kf.describe([data], min_count=1)["mean"].to_dict() == means
    others = {"image": np.ones((12, 2, 2)), "bag": scipy.sparse.eye(12).tocsr(), "list": [[1] * n for n in range(12)]}
    others["day"] = pd.Series(pd.to_datetime(["2020-01-01"] * 11 + [None]))
    table = kf.describe([(others, pd.Series(y, name="died"))], min_count=1)
    assert table["count"].to_dict() == {"image": 12, "bag": 12, "list": 12, "day": 11, "died": 12}
    with pytest.raises(DataError, match="same number of examples"):
        kf.describe([(x, y[1:])])


def test_columns_that_differ_between_clients_are_pointed_out():
    ones = np.ones(10)
    table = kf.describe([({"Age": ones, "zip": ones, "own": ones},), ({"age": ones, "zip": ["1a"] * 10},)])
    assert table[["count", "missing"]].T.to_dict("list") == {"Age": [20, 0], "zip": [20, 0], "own": [10, 10]}
    assert table.note["zip"] == "it is number at 1 client and text at 1 client" and np.isnan(table["mean"]["zip"])


@keras3_only
@pytest.mark.parametrize("limits", ["", "require_secure = true"])
def test_sites_give_the_same_figures_without_a_model(tmp_path, limits):
    study = Study(tmp_path)
    for name, frame in FRAMES.items():
        study.add(name, frame, top="", data='dtypes = {time = "float64", cost = "float64"}', limits=limits)
    with study.serving(*FRAMES) as store:
        assert_as_pandas(kf.describe(store.clients()), POOLED)
        if limits:
            with pytest.raises(ArgumentError, match="by_client"):
                kf.describe(store.clients(), by_client=True)
            with pytest.raises(DataError, match="would show a single member"):
                kf.describe(store.clients().filter(lambda site, _: site != "c"))
    audit = (tmp_path / "a/state/audit.jsonl").read_text()
    assert ("own 0" in audit) == (not limits)


@only_on("tensorflow")
def test_a_worker_with_a_dataset_shows_only_what_its_model_reads(tmp_path):
    data = tf.data.Dataset.from_tensor_slices(as_client(patients(60, 0), "age", "dose", "ward")).batch(16)
    with serving(tmp_path, {"a": (risk(), data, {})}) as store:
        assert kf.describe(store.clients())["count"].to_dict() == {"age": 60, "dose": 60, "y": 60}


def test_a_worker_keeps_its_floor_and_shows_only_what_its_model_reads(tmp_path):
    frame = patients(60, 0).assign(died=np.arange(60) < 15)
    data, seen = as_client(frame, "age", "dose", "ward"), []
    workers = {
        "a": (risk(), data, {"accept": lambda task: not seen.append(task)}),
        "b": (risk(), data, {"min_count": 20}),
    }
    with serving(tmp_path, workers) as store:
        table = kf.describe(store.clients(), by_client=True, min_count=1)
        with pytest.raises(DataError, match="nothing to describe"):
            kf.describe(store.clients(validation=True))
    assert list(table.loc["a"].index) == ["age", "dose", "y"] and seen[0]["kind"] == "describe"
    assert table.categories[:, "y"].tolist() == [{0: 45, 1: 15}, {}]


@pytest.mark.parametrize("wrong", [{"size": 99}, {"mean": "1"}, {"bins": [[2.0, 1.0, 20]]}, {"categories": [[[], 1]]}])
def test_a_sites_figures_are_checked(tmp_path, wrong):
    column = {"kind": "number", "size": 20, "missing": 0, "mean": 1.0, "squares": 0.0, "bins": [[1.0, 1.0, 20]]}
    with serving(tmp_path) as store, concurrent.futures.ThreadPoolExecutor(1) as pool:
        good, bad = (Bare(store, name).join() for name in ("good", "bad"))
        with pytest.warns(ClientWarning, match="'bad' .*not valid"):
            table = pool.submit(kf.describe, store.clients())
            for worker, fields in (good, column), (bad, column | wrong):
                worker.post(f"{worker.poll()}/result", {"examples": 20, "columns": {"x": fields}})
            assert table.result().loc["x", ["count", "50%"]].tolist() == [20, 1]
        store._task_queue.lease = 0


def test_the_plot_has_shares_for_categories_and_quartiles_for_numbers():
    table = kf.describe(CLIENTS, by_client=True)
    died, time = kf.plot.describe(table, ["died", "time"])
    shares = [100 * frame.died.mean() for frame in FRAMES.values()]
    assert [bar.get_width() for bar in died.containers[1]] == pytest.approx(shares)
    assert [bar.get_x() for bar in time.containers[0]] == table["25%"][:, "time"].tolist()
    assert [label.get_text() for label in time.get_yticklabels()] == list(FRAMES)
    assert len(kf.plot.describe(kf.describe(CLIENTS))) == 5
    assert kf.plot.describe(table, "cost").get_title() == "cost (60 missing)"
    plt.close("all")


def test_cross_evaluate_has_each_run_at_each_client():
    clients = {"north": towards(2, 4), ("s", 1): towards(6), "empty": towards()}
    runs = {"one": identity(metrics=["mae"]), "trained": scalar()}
    runs = {name: kf.FederatedModel.from_keras(model) for name, model in runs.items()}
    runs["trained"].fit([clients["north"]], **QUIET)  # to 3
    table = kf.cross_evaluate(runs, clients)
    assert table.index.names == ["name", "client"] and list(table.index) == [(n, c) for n in runs for c in clients]
    assert table.loss.tolist() == pytest.approx([5, 25, np.nan, 1, 9, np.nan], nan_ok=True)
    assert table.num_examples.tolist() == [2, 1, 0] * 2 and table.loc["trained"].iloc[:, 1].isna().all()
    with pytest.raises(kf.Error, match="dict from names"):
        kf.cross_evaluate(list(runs.values()), clients)
    runs["hidden"] = kf.FederatedModel.from_keras(scalar(), secure=kf.privacy.SecureAggregation())
    with pytest.raises(ArgumentError, match="the run 'hidden'"):
        kf.cross_evaluate(runs, clients)
