"""What the operator of a store sees."""

import concurrent.futures
import time

import pandas as pd
import pytest

import keras_fed as kf
from keras_fed.core import token_file
from keras_fed.errors import ClientWarning, EngineError, RoundError
from keras_fed.fit import progress
from tests.engines.http.stores import Bare, serving, update
from tests.models import QUIET, first_weight, keras3_only, lookup, pair


def until(condition):
    end = time.monotonic() + 100
    while not condition():
        assert time.monotonic() < end
        time.sleep(0.02)


def test_status_lists_every_client(tmp_path):
    with serving(tmp_path) as store, concurrent.futures.ThreadPoolExecutor(1) as pool:
        fed, began = kf.FederatedModel.from_keras(lookup(), engine=store), pd.Timestamp.now("UTC").floor("s")
        busy, done, left, _, _ = (Bare(store, c).join() for c in ("busy", "done", "left", "revoked", "stalled"))
        token_file.revoke(store.issued.path, "revoked")
        Bare(store, "other").post("join", {**busy.introduction, "model": {"weights": [], "vocabularies": []}})
        store._task_queue._records["stalled"].heard -= 3600
        with pytest.warns(ClientWarning):
            cohorts = [["busy", "done", "left"], ["busy", "done"]]
            fit = pool.submit(fed.fit, store.clients(), rounds=2, client_sampler=lambda i, _: cohorts[i], **QUIET)
            busy.post(f"{busy.poll()}/result", {"error": "not today", "declined": True})
            left.post(f"{left.poll()}/result", {"error": "DataError", "leaving": True})
            for _ in cohorts:
                done.post(f"{done.poll()}/result", *update(1, 1))
            lease, status = busy.poll(), store.status()
            busy.post(f"{lease}/result", *update(1, 1))
            fit.result()
        store._task_queue.lease = 0
    assert status[["state", "rounds_done", "rounds_failed"]].T.to_dict("list") == {
        "busy": ["training", 0, 1],
        "done": ["connected", 2, 0],
        "left": ["silent", 0, 1],
        "other": ["refused", 0, 0],
        "revoked": ["refused", 0, 0],
        "spare": ["silent", 0, 0],
        "stalled": ["silent", 0, 0],
    }
    for client, words in {
        "left": "DataError",
        "other": "0 weights",
        "revoked": "revoked",
        "spare": "not joined",
    }.items():
        assert words in status.loc[client, "why"]
    assert status.loc["busy", "last_failure"] == "Round 1: train (Declined: not today)"
    assert status.loc["stalled", "last_heard"] < began <= status.loc["done", "last_heard"]
    assert status["last_heard"].isna().tolist() == [client == "spare" for client in status.index]


def test_waiting_for_workers_says_for_whom_and_reports_a_refusal_at_once(tmp_path, capsys):
    printed = []

    def shows(text):
        printed.append(capsys.readouterr().out)
        return text in "".join(printed)

    with serving(tmp_path) as store, concurrent.futures.ThreadPoolExecutor(1) as pool:
        kf.FederatedModel.from_keras(lookup(), engine=store)
        first, second, stranger = Bare(store, "first").join(), Bare(store, "second"), Bare(store, "spare")
        with pytest.warns(ClientWarning, match="refused client 'second'.*model differs") as warned:
            waiting = pool.submit(store.clients, 2, timeout=200)
            until(lambda: shows(f"1 of 2 workers have joined {store.url} - waiting for second, spare\n"))
            stranger.http.headers["Authorization"] = "Bearer kf_mistyped"
            stranger.post("join")
            second.post("join", {**first.introduction, "model": {"weights": [], "vocabularies": []}})
            until(lambda: len(warned) and shows("waiting for second (refused), spare - 1 tried with a wrong token"))
        second.join()
        assert list(waiting.result()) == ["first", "second"] and shows("2 of 2 workers have joined\n")
        store._task_queue.lease = 0


def test_the_progress_line_names_whom_a_round_waits_for_and_both_sides_count_alike(tmp_path, capsys, monkeypatch):
    waiting, printed = progress.Progress.waiting, []
    monkeypatch.setattr(progress.Progress, "waiting", lambda self, clients, _: waiting(self, clients, 5))

    def is_named():
        printed.append(capsys.readouterr().out)
        return "Round 2/2 - waiting for slow - 5s" in "".join(printed)

    def accept(task):
        if (task["round"], task["kind"]) == (2, "train"):
            until(is_named)
        return True

    with serving(tmp_path, {"slow": (lookup(), pair([1], [4]), {"accept": accept, "verbose": 1})}) as store:
        fed = kf.FederatedModel.from_keras(lookup(), engine=store)
        fed.evaluate(store.clients(), verbose=0)
        fed.fit(store.clients(), rounds=2, validation_data=store.clients(), validation_freq=2, verbose=2)
    assert is_named()
    lines = [line.partition(" - ")[0] for line in "".join(printed).splitlines() if "examples" in line]
    assert lines == ["Before round 1: evaluate", "Round 1: train", "Round 2: train", "Round 2: evaluate"]


@pytest.mark.filterwarnings("ignore::keras_fed.errors.ClientWarning")
def test_without_a_minimum_no_round_is_spent_on_nobody(tmp_path):
    with serving(tmp_path) as store, concurrent.futures.ThreadPoolExecutor(1) as pool:
        fed = kf.FederatedModel.from_keras(lookup(), engine=store, jit_compile=False)
        a, clients = Bare(store, "a").join(), store.clients()
        a.post("leave", {"session": a.session})
        idle, waits = store._task_queue.idle, []
        store._task_queue.idle = lambda began: waits.append(fed.round) or idle(began)
        fit = pool.submit(fed.fit, clients, rounds=5, clients_per_round=1, min_clients=0, **QUIET)
        until(lambda: waits)
        a.post(f"{a.join().poll()}/result", *update(1, 1))
        a.poll()
        Bare(store, "silent").join()
        store._task_queue._members["silent"].heard -= 3600
        a.post("leave", {"session": a.session})
        until(lambda: 1 in waits)
        b = Bare(store, "b").join()
        for _ in range(4):
            b.post(f"{b.poll()}/result", *update(1, 1))
        assert fit.result().history["num_clients"] == [1] * 5 and set(waits) == {0, 1}
        fit = pool.submit(fed.fit, store.clients(), rounds=5, min_clients=0, **QUIET)
        b.post(f"{b.poll()}/result", {"error": "never", "declined": True})
        with pytest.raises(RoundError, match=r"Every site has declined.*'b' \(Declined: never"):
            fit.result()
        store._task_queue.lease = 0
    assert fed.round == 5 == first_weight(fed.model)[1]


@keras3_only  # the other stack has no trustme
def test_plain_http_to_a_store_with_tls_says_so(tmp_path):
    import trustme

    trustme.CA().issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(tmp_path / "store.pem")
    with serving(tmp_path, certfile=tmp_path / "store.pem") as store:
        plain = store.url.replace("https", "http")
        with pytest.raises(EngineError, match=f"uses TLS, but `url` asks for plain HTTP. Use {store.url},"):
            kf.run_worker(plain, lookup(), pair([1], [1]), token="kf_a", patience=5)
