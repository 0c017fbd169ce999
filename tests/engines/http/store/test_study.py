"""The record of a study, and what its operators can see and do."""

import concurrent.futures
import json
import logging

import httpx
import keras
import pytest

import keras_fed as kf
from examples.browser import chromium
from keras_fed import cli
from keras_fed.core import token_file
from keras_fed.engines.http.store.study.record import Study as Record
from keras_fed.errors import ArgumentError, EngineError
from tests import needs
from tests.engines.http.sites import Study, patients, risk, until
from tests.engines.http.stores import Bare, Tokens, serving, update
from tests.models import QUIET, first_weight, keras3_only, lookup, scalar, towards

MARKUP = '<img src=x onerror="window.ran=1">'


@pytest.fixture
def pool():
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        yield pool


def operator(store, monkeypatch):
    (token,) = token_file.issue(store._tokens._path, "coordinator", operator=True)
    monkeypatch.setenv("KERAS_FED_OPERATOR_TOKEN", token)
    return httpx.Client(base_url=store.url, headers={"Authorization": f"Bearer {token}"}, trust_env=False), token


def events(folder):
    return [json.loads(line) for line in (folder / "study/events.jsonl").read_text().splitlines()]


def test_each_token_opens_only_its_own_routes(tmp_path, monkeypatch):
    with serving(tmp_path, study=tmp_path / "study") as store:
        http, token = operator(store, monkeypatch)
        assert http.get("/healthz", headers={"Authorization": ""}).text == "ok"
        for path in "/", "/page.js", "/page.css", "/plotly.js", "/status", "/metrics", "/stop":
            method = "POST" if path == "/stop" else "GET"
            for wrong in "", f"Bearer {store.issued['a']}", "Basic ?", f"Other {token}":
                assert http.request(method, path, headers={"Authorization": wrong}).status_code == 401
            assert http.request(method, path).status_code == (409 if path == "/stop" else 200)
        assert http.get("/status", auth=("", token)).status_code == 200
        assert http.post("/stop", auth=("", token)).status_code == 401  # which any page could make a browser send
        assert http.post("/v2/join").json()["code"] == "bad_token" and "coordinator" not in store.status().index
        token_file.revoke(store.issued.path, "coordinator")
        assert http.get("/status").status_code == 401


def test_the_status_says_who_holds_up_a_round(tmp_path, pool, monkeypatch, capsys, caplog):
    caplog.set_level(logging.INFO, "keras_fed.study")
    with serving(tmp_path, study=tmp_path / "study") as store:
        http, _ = operator(store, monkeypatch)
        fed = kf.FederatedModel.from_keras(lookup(), engine=store, name='first\n\x1b"')
        workers = quick, slow, absent = [Bare(store, name).join() for name in ("quick", "slow", "absent")]
        fitting = pool.submit(fed.fit, store.clients(), rounds=2, **QUIET)
        for worker in *workers, quick:
            worker.post(f"{worker.poll()}/result", *update(1, 1))
        lease = slow.poll()
        status, scraped = http.get("/status?metric=loss").json(), http.get("/metrics").text
        assert cli.main(["status", store.url]) == 0
        slow.post(f"{lease}/result", *update(1, 1)), absent.post(f"{absent.poll()}/result", *update(1, 1))
        history = fitting.result().history
        store._task_queue.lease = 0
    assert {each["client"]: each["why"] for each in status["waiting"]} == {
        "slow": "it is working on its task (Round 2: train)",
        "absent": "it has yet to fetch its task (Round 2: train)",
    }
    assert status["curves"] == [{"run": fed.run_id, "metric": "loss", "rounds": [1], "values": history["loss"][:1]}]
    from prometheus_client import parser

    samples = [sample for family in parser.text_string_to_metric_families(scraped) for sample in family.samples]
    values = {(sample.name, *sorted(sample.labels.values())): sample.value for sample in samples}
    assert values["keras_fed_awaited_sites",] == 2 == values["keras_fed_site_rounds_total", "done", "quick"]
    assert values["keras_fed_run_rounds", *sorted([fed.run_id, fed.name])] == 1 == values["keras_fed_sites", "training"]
    printed = capsys.readouterr().out
    assert "study: Run 'first\\n\\x1b\"' has done 1 of 2 rounds" in printed and "working on its task" in printed
    logged = events(tmp_path)
    assert [each["event"] for each in logged] == [
        *["store_opened", "joined", "joined", "joined"],
        *["fit_began", "round", "round", "fit_ended", "store_closed"],
    ]
    assert [each["metrics"]["loss"] for each in logged[5:7]] == history["loss"]
    assert [record.event for record in caplog.records if record.name == "keras_fed.study"] == logged
    assert "\x1b" not in printed + caplog.text


def test_stop_ends_a_run_after_its_round_and_it_can_go_on(tmp_path, monkeypatch, capsys):
    def script(callback):
        fed = kf.FederatedModel.from_keras(scalar(), engine=store, name="run")
        callbacks = [callback, kf.callbacks.Checkpoint(tmp_path / "run", every_rounds=100)]
        return fed, fed.fit(store.clients(), rounds=4, callbacks=callbacks, **QUIET).epoch

    with serving(tmp_path, {"a": (scalar(), towards(8), {})}, study=tmp_path / "study") as store:
        operator(store, monkeypatch)
        assert cli.main(["stop", store.url]) == 1 and "No run is training" in capsys.readouterr().err
        stop = keras.callbacks.LambdaCallback(on_epoch_begin=lambda i, _: i == 1 and cli.main(["stop", store.url]))
        fed, done = script(stop)
        assert done == [0, 1] and "'run' stops after round 2" in capsys.readouterr().out
        (run,) = json.loads((tmp_path / "study/runs.json").read_text())
        loaded = kf.FederatedModel.load(run["checkpoint"])
        assert (run["state"], loaded.round, loaded.run_id, *first_weight(loaded.model)) == ("stopped", 2, fed.run_id, 8)
        assert script(keras.callbacks.LambdaCallback())[1] == [2, 3]
    assert Record(tmp_path / "study").runs[fed.run_id].curves["loss"] == ([1, 2, 3, 4], [64, 0, 0, 0])


@keras3_only
@pytest.mark.parametrize("call", ["fit", "evaluate"])
def test_stop_ends_the_wait_for_an_approval(tmp_path, pool, monkeypatch, call):
    (study := Study(tmp_path)).add("a", patients(40, 0), top="")
    with study.serving("a", study=tmp_path / "study") as store:
        http, _ = operator(store, monkeypatch)
        fed = kf.FederatedModel.from_keras(risk(), engine=store, name="run")
        waiting = pool.submit(getattr(fed, call), store.clients(), verbose=0)
        until(lambda: "yet to approve" in str(http.get("/status").json()["waiting"]))
        assert cli.main(["stop", store.url]) == 0
        if call == "evaluate":
            with pytest.raises(EngineError, match="'coordinator' has stopped the run"):
                waiting.result(60)
        else:
            assert waiting.result(60).epoch == []
        study.approvals("a").decide("run", True)
        assert fed.fit(store.clients(), rounds=2, **QUIET).epoch == [0, 1]


def test_a_later_store_reads_the_record_after_a_crash(tmp_path):
    record, run = Record(tmp_path / "study"), kf.FederatedModel.from_keras(scalar(), name="run")._server.config.run
    record.tell_of(run, "fit_began", "", round=0, last_round=9)
    for number in 1, 2, 3:
        record.tell_round(run, number, 0.1, {"loss": number, "odd": float("nan"), "each": [1, 2]})
    with (tmp_path / "study/events.jsonl").open("a") as log:
        log.write('{"time": "2')
    with kf.engines.TaskStore(port=0, tokens=Tokens(tmp_path).path, study=tmp_path / "study") as store:
        assert store._study.runs[run.id].state == "interrupted"
        store._study.tell_of(run, "fit_began", "", round=2, last_round=9)
    assert Record(tmp_path / "study").runs[run.id].curves == {"loss": ([1, 2], [1, 2])}
    record.tell("store_opened", "", format=2)
    with pytest.raises(ArgumentError, match="newer keras_fed"):
        Record(tmp_path / "study")


def test_a_record_that_cannot_be_written_does_not_end_the_run(tmp_path, caplog):
    with serving(tmp_path, {"a": (scalar(), towards(8), {})}, study=tmp_path / "study") as store:
        (tmp_path / "study/events.jsonl").unlink(), (tmp_path / "study/events.jsonl").mkdir()
        assert kf.FederatedModel.from_keras(scalar(), engine=store).fit(store.clients(), rounds=2, **QUIET).epoch == [
            0,
            1,
        ]
    assert caplog.text.count("Events are missing") == 1


def test_the_commands_say_what_they_lack(tmp_path, monkeypatch, capsys):
    with serving(tmp_path) as store:
        assert cli.main(["status", store.url]) == 1 and "--token-file" in capsys.readouterr().err
        operator(store, monkeypatch)
        assert cli.main(["status", store.url]) == 1 and "TaskStore(study=" in capsys.readouterr().err
    assert cli.main(["stop", store.url]) == 1 and "script is running" in capsys.readouterr().err


@pytest.mark.slow
def test_the_page_follows_a_run_on_a_phone_and_keeps_names_as_text(tmp_path, pool, monkeypatch):
    needs.debian("chromium", "chromium")
    with chromium.started() as browser:
        with serving(tmp_path, study=tmp_path / "study") as store:
            _, token = operator(store, monkeypatch)
            worker = Bare(store, MARKUP + "x" * 100).join()
            page = browser.open(store.url.replace("//", f"//me:{token}@"))
            page.call("Emulation.setDeviceMetricsOverride", width=360, height=700, deviceScaleFactor=1, mobile=True)
            page.until("now.textContent === 'No run is training.'")
            fed = kf.FederatedModel.from_keras(lookup(), engine=store, name=MARKUP)
            fitting = pool.submit(fed.fit, store.clients(), rounds=3, **QUIET)
            for _ in range(2):
                worker.post(f"{worker.poll()}/result", *update(1, 1))
            lease = worker.poll()
            page.until("chart.data?.[0].x.length === 2 && waiting.textContent.includes('working on')")
            assert page.evaluate("now.textContent") == f"Run “{MARKUP}” has done 2 of 3 rounds."
            for part in "waiting", "sites", "legend", "runs", "events":
                assert "<img src=x" in page.evaluate(f"document.getElementById('{part}').innerText")
            assert page.evaluate("[document.images.length, !window.ran, document.documentElement.scrollWidth]") == [
                0,
                True,
                360,
            ]
            loaded = page.evaluate("performance.getEntriesByType('resource').map((each) => new URL(each.name).origin)")
            assert set(loaded) == {store.url}
            worker.post(f"{lease}/result", *update(1, 1))
            fitting.result()
            store._task_queue.lease = 0
        page.until("!lost.hidden")
