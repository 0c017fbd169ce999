"""Secure aggregation with real workers: on threads, and as processes that are killed."""

import collections
import concurrent.futures
import copy
import json
import os
import queue
import random
import signal
import subprocess
import warnings

import keras
import numpy as np
import pytest

import keras_fed as kf
from keras_fed.engines.http.protocol.wire import Message, Refusal
from keras_fed.engines.http.store import open_task
from keras_fed.engines.http.store.secure import Mailboxes
from keras_fed.engines.http.worker.connection import Connection
from keras_fed.engines.secure.protocol import (
    STAGES,
    SumCollector,
    SumMember,
    Terms,
    Violation,
)
from keras_fed.errors import ArgumentError, ClientWarning, RoundError
from keras_fed.privacy import AdaptiveClip, GaussianDP, RowSelection, SecureAggregation
from tests import processes, reference
from tests.engines.agreement import agrees
from tests.engines.http.store.test_protocol import corrupted, refused
from tests.engines.http.stores import Bare, serving, update
from tests.models import QUIET, compiled, first_weight, id_clients, lookup, pair, pooled

SECURE = SecureAggregation(min_readers=1)
DISJOINT = {"a": pair([1], [2]), "b": pair([20, 21], [4, 6]), "c": pair(range(100, 130), range(30))}


@pytest.fixture
def sent(monkeypatch):
    """By token, every request that leaves a worker, but for those that only wait."""
    log, once = collections.defaultdict(list), Connection.once

    def recording(connection, path, content=b""):
        if (name := path.rpartition("/")[2]) not in ("join", "poll", "renew", "order"):
            log[connection._client.headers["authorization"]].append((name, content))
        return once(connection, path, content)

    monkeypatch.setattr(Connection, "once", recording)
    return log


def workers(data, make=lookup, **options):
    return {client: (make(), each, options.get(client, {})) for client, each in data.items()}


def tensors(requests, name):
    messages = [Message.decode(content) for request, content in requests if request == "answer"]
    return [message.tensors[name] for message in messages if name in message.tensors]


def test_the_store_receives_the_same_from_all_members_and_nothing_of_their_updates(tmp_path, sent):
    audit = {"audit": tmp_path / "audit.jsonl", "require_secure": True}
    with serving(tmp_path, workers(DISJOINT, lambda: lookup(1000), a=audit)) as store:
        for _ in range(2):  # as a server that is started again would, the second repeats round 0
            fed = kf.FederatedModel.from_keras(lookup(1000), engine=store, secure=SECURE, aggregation="sum")
            history = fed.fit(store.clients(3), **QUIET).history
        metrics = fed.evaluate(store.clients(3), verbose=0)
        store.publish(fed)
        assert store.status()["rounds_done"].loc[list(DISJOINT)].tolist() == [2] * 3
    assert first_weight(fed.model)[[1, 20, 21, 115]].tolist() == pytest.approx([2, 2, 3, 0.5])
    assert history["num_examples"] == [metrics["num_examples"]] == [33]
    reference.assert_close(reference.weights(store.models["a"]), reference.weights(fed.model), 0)

    one, *others = ([(name, len(content)) for name, content in requests] for requests in sent.values())
    assert others == [one, one] and "rows" not in dict(one)
    results = {content for requests in sent.values() for name, content in requests if name == "result"}
    assert [Message.decode(content).fields for content in results] == [{"secure": True}]
    keys = [key.tobytes() for requests in sent.values() for both in tensors(requests, "keys") for key in both]
    assert len(set(keys)) == len(keys) == 3 * 10 * 2
    for requests in sent.values():
        masked = tensors(requests, "masked")
        assert np.unpackbits(np.concatenate([m.view(np.uint8) for m in masked])).mean() == pytest.approx(0.5, abs=0.01)
        assert np.count_nonzero(masked[0] <= 1) < 40  # the count, which in the clear is all zeros and ones
        assert (masked[2] != masked[6]).all()  # the same update twice
    logged = [json.loads(line) for line in audit["audit"].read_text().splitlines()]
    second_fit = [line for line in logged if line["request"] == "answer"][12:28]
    assert 3 * sum(t["bytes"] for line in second_fit for t in line["tensors"]) == history["upload_bytes"][0]


def decaying():
    return pooled(table=keras.layers.Embedding(30, 4, embeddings_regularizer="l2", name="table"), metrics=["mae"])


def private():
    return {"privacy": GaussianDP(AdaptiveClip(initial=0.05), 0.0, 1e-5, select_rows=RowSelection(0.0))}


def stateful():
    rule = {"table": kf.aggregation.Clipped(kf.aggregation.HeatCorrected("uniform"), 0.05)}
    return {"algorithm": kf.algorithms.Scaffold(correct_tables=False), "local_weights": "head", "aggregation": rule}


def whole():
    return {"aggregation": "dense"}


@pytest.mark.slow
@pytest.mark.parametrize("options", [private, stateful, whole])
def test_workers_give_what_the_simulation_gives(tmp_path, options):
    data, runs = dict(zip("abcdef", id_clients((3, 8, 0, 9, 5, 4)), strict=True)), []
    start = reference.weights(decaying())
    with serving(tmp_path, workers(data, decaying, c={"final_weights": False})) as store:
        for engine, clients in ("local", data), (store, store.clients(6)):
            fed = kf.FederatedModel.from_keras(decaying(), engine=engine, secure=SecureAggregation(4), **options())
            reference.set_weights(fed.model, start)
            history = fed.fit(clients, rounds=2, batch_size=4, validation_data=clients, verbose=0).history
            runs.append((reference.weights(fed.model), history))
    (expected, simulated), (weights, history) = runs
    reference.assert_close(weights, expected, 1e-6)
    for name, values in simulated.items():
        assert history[name] == (values if name.endswith("bytes") else pytest.approx(values, rel=1e-5)), name


@pytest.mark.slow
def test_moments_are_adapted_from_masked_sums(tmp_path, sent):
    def make():
        return compiled(keras.Sequential([keras.Input((2,)), keras.layers.Normalization(), keras.layers.Dense(1)]))

    x = np.random.default_rng(0).normal([1e6, 0], [10, 1e-6], (12, 2)).astype("float32")
    data = {client: (part, part[:, 1]) for client, part in zip("abc", np.split(x, [1, 5]), strict=True)}
    with serving(tmp_path, workers(data, make, a={"require_secure": True})) as store:
        fed = kf.FederatedModel.from_keras(make(), engine=store, secure=SECURE)
        fed.adapt(store.clients(3))
    layer = fed.model.layers[0]
    np.testing.assert_allclose(np.ravel(layer.mean), x.mean(axis=0, dtype=float), 1e-6)
    np.testing.assert_allclose(np.ravel(layer.variance), x.var(axis=0, dtype=float), 1e-6)
    names = {name for requests in sent.values() for _, content in requests for name in Message.decode(content).tensors}
    assert names == {"keys", "sealed", "masked", "shares"}


def test_a_site_has_its_say(tmp_path):
    options = {"a": {"min_examples": 2}, "b": {"update_transforms": [kf.updates.Clip(1.0)]}, "c": {"require_secure": 3}}
    data = {**DISJOINT, "c": pair([5], [7]), "d": pair([6], [8])}
    with (
        warnings.catch_warnings(record=True) as warned,
        serving(tmp_path, workers(data, lambda: lookup(30), **options)) as store,
    ):
        warnings.simplefilter("always")

        def fit(secure):
            fed = kf.FederatedModel.from_keras(lookup(30), engine=store, secure=secure, aggregation="sum")
            fed.fit(store.clients(4), **QUIET)
            return first_weight(fed.model)[[1, 20, 21, 5, 6]].tolist()

        assert fit(SECURE) == pytest.approx([0, 2 / 13**0.5, 3 / 13**0.5, 7, 8])
        assert store.status().loc["a", "last_failure"].endswith("the site has declined this task)")
        assert fit(None)[3:] == [0, 8] and "`require_secure`" in store.status().loc["c", "last_failure"]
        with pytest.raises(RoundError, match=r"'c' .*could be of only 2 members, and the floor here is 3"):
            fit(SecureAggregation(2))
    assert any("It would use 1." in str(warning.message) for warning in warned)
    with pytest.raises(ArgumentError, match="`require_secure` must be at least 2"):
        kf.run_worker(store.url, lookup(), pair([1], [1]), token="t", require_secure=1)


def test_plain_requests_are_refused_in_a_secure_task(tmp_path):
    with serving(tmp_path) as store, concurrent.futures.ThreadPoolExecutor(1) as pool:
        fed = kf.FederatedModel.from_keras(lookup(), engine=store, secure=SECURE)
        a, b, c = (Bare(store, name).join() for name in "abc")
        future, leases = pool.submit(lambda: fed.fit(store.clients(3), **QUIET)), [w.poll() for w in (a, b, c)]
        assert refused(a.post(f"{leases[0]}/rows", {"weight": 0}, {"rows": np.array([1])})) == (400, "malformed")
        assert refused(a.post(f"{leases[0]}/result", *update(1, 1))) == (400, "malformed")
        assert refused(b.post(f"{leases[1]}/order", {"answered": 3})) == (409, "stale")
        c.post(f"{leases[2]}/order", {"answered": 0})
        c.post(f"{leases[2]}/answer", {"number": 1}, {"keys": np.zeros((2, 32), np.uint8)})
        with pytest.raises(RoundError, match=r"'a' .*no tensors.*'b' .*started again.*'c' .*two keys"):
            future.result()
        store._task_queue.lease = 0
    assert fed.round == 0


def test_fuzzed_secure_messages_are_refused_or_valid():
    rng, seen = random.Random(0), set()
    terms = Terms("fuzzed", ("a", "b", "c"), 2, 9, 1)
    members, collector = [SumMember(terms, i, np.ones(9, np.uint8)) for i in range(3)], SumCollector(terms, range(3))
    for stage in STAGES:
        answers = {i: members[i].answer(stage, request) for i, request in collector.requests(stage).items()}
        for _ in range(600):
            task = Mailboxes(["a"], results := queue.SimpleQueue())
            task.send("a", Message({"stage": stage}))
            try:
                task.order("a", Message.decode(corrupted({"answered": 0}, {}, rng)), print)
            except Refusal as refusal:
                seen.add(("order", refusal.code))
            try:
                task.answer("a", Message.decode(corrupted({"number": 1, "local_version": "ab"}, answers[0], rng)))
                open_task.local_version(answer := results.get_nowait()[1])
                copy.deepcopy(collector).take(0, answer.tensors)
                seen.add((stage, "accepted"))
            except (Refusal, Violation) as problem:
                seen.add((stage, type(problem)))
        for i, answer in answers.items():
            collector.take(i, answer)
    assert collector.total().tolist() == [3] * 9
    assert seen >= {(stage, end) for stage in STAGES for end in ("accepted", Refusal, Violation)}
    assert ("order", "malformed") in seen


def victim(stage, url, token):
    """Dies in place of sending the array `stage`."""
    once, masked = Connection.once, []

    def dying(connection, path, content=b""):
        if path.endswith("answer"):
            (name,) = Message.decode(content).tensors
            if len(masked) - (name == "shares") == 2 and name == stage:  # in the third sum, which is that of values
                os.kill(os.getpid(), signal.SIGKILL)
            masked.extend([name] * (name == "masked"))
        return once(connection, path, content)

    Connection.once = dying
    kf.run_worker(url, lookup(), pair([3], [5]), token=token, patience=100)


@pytest.mark.slow
@pytest.mark.parametrize(("stage", "counts"), [("keys", False), ("sealed", False), ("masked", False), ("shares", True)])
def test_a_worker_is_killed_at_each_stage(tmp_path, stage, counts):
    steady = workers({"a": pair([1], [2]), "b": pair([1, 2], [4, 6])})
    with serving(tmp_path, steady, lease=100) as store, warnings.catch_warnings(record=True) as warned:
        warnings.simplefilter("always")
        command = processes.command(victim, stage, store.url, store.issued["c"])
        with subprocess.Popen(command, cwd=processes.ROOT) as process, concurrent.futures.ThreadPoolExecutor(1) as pool:
            try:
                fed = kf.FederatedModel.from_keras(lookup(), engine=store, secure=SECURE, aggregation="sum")
                future = pool.submit(lambda: fed.fit(store.clients(3, timeout=200), **QUIET).history)
                assert process.wait(250) == -signal.SIGKILL
            finally:
                process.kill()
            with store._task_queue.changed:  # so that nothing depends on the machine's speed
                store._task_queue._members["c"].heard -= 100
                store._task_queue._records["c"].heard -= 100
            history = future.result()
    assert first_weight(fed.model)[:4].tolist() == [0, 4, 3, 5 * counts]
    assert (history["num_clients"], history["num_examples"]) == ([2 + counts], [3 + counts])
    assert any("left out client 'c'" in str(warning.message) for warning in warned) != counts


@pytest.mark.slow
def test_workers_that_drop_out_at_the_last_moment_are_in_no_difference(tmp_path, monkeypatch):
    """Worker d fails when it is asked for its values, after the server has settled which rows to sum."""
    data = {client: pair([1, 2 + i // 2], [2, 4]) for i, client in enumerate("abcd")}
    fails, answer = [], SumMember.answer

    def failing(member, stage, request):
        if member._number == 3 and stage == "masked" and fails and '"values"' in member._terms.label:
            raise Violation("it is told to fail")
        return answer(member, stage, request)

    monkeypatch.setattr(SumMember, "answer", failing)
    with serving(tmp_path, workers(data)) as store, pytest.warns(ClientWarning) as warned:
        fed = kf.FederatedModel.from_keras(lookup(), engine=store, secure=SecureAggregation(), aggregation="sum")
        first = fed.evaluate(store.clients(4), verbose=0)
        fails.append(True)
        assert fed.evaluate(store.clients(4), verbose=0) == first
        assert fed.fit(store.clients(4), **QUIET).history["num_clients"] == [3]
    assert first_weight(fed.model)[:4].tolist() == [0, 3, 0, 0]  # for all the server knows, d has read row 2 or 3
    assert any("keeps its first sum" in str(warning.message) for warning in warned)


@pytest.mark.slow
def test_a_late_worker_downloads_the_whole_table_and_revoking_does_not_lower_the_threshold(tmp_path):
    data = {client: pair([1, i], [2, 2]) for i, client in enumerate("abc", 2)}
    with serving(tmp_path, workers(data)) as store:
        fed = kf.FederatedModel.from_keras(lookup(), engine=store, secure=SECURE, aggregation="sum")
        fed.fit(store.clients(3), **QUIET)
        fed.model.set_weights([first_weight(fed.model)[:, None] + 4 * np.eye(10, 1, -9)])
        store.start("d", lookup(), pair([1, 9], [5, 6]))
        history = fed.fit(store.clients(4), **QUIET).history
        assert first_weight(fed.model)[[1, 9]].tolist() == [2.5, 4] and history["loss"] == [(3 * 2 + 8) / 8]
        store._joined = lambda: ["a", "b"]
        with pytest.raises(ArgumentError, match="at least 3 clients, but only 2 are left"):
            fed.fit(store.clients(2), **QUIET)


def on_ray():
    with kf.engines.Ray(workers=2, num_cpus=0.5) as engine:
        for options in private, stateful:
            agrees(
                engine,
                lambda: (decaying(), id_clients((3, 8, 0, 9, 5, 4))),
                options=lambda options=options: {"secure": SecureAggregation(3), **options()},
                validation=id_clients((3, 8, 0, 9, 5, 4)),
            )


@pytest.mark.slow
@pytest.mark.release
def test_ray_simulates_it_as_the_local_engine_does():
    processes.run(on_ray, prefix=processes.require(processes.LOOPBACK_ONLY), timeout=500)
