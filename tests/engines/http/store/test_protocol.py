"""What the store does with requests that no worker of ours would make."""

import concurrent.futures
import contextlib
import json
import random
import re
import time

import numpy as np
import pytest

import keras_fed as kf
from keras_fed.client import packing
from keras_fed.engines.http.protocol import joining
from keras_fed.engines.http.protocol.wire import Message, Refusal
from keras_fed.errors import ClientWarning, RoundError
from tests.engines.http.stores import Bare, serving, update
from tests.models import QUIET, first_weight, lookup, sgd


@contextlib.contextmanager
def rounds(folder, clients="ab", count=1, options=None, **settings):
    """Gives the federation, the bare clients, and the future of the history."""
    with serving(folder, **{"lease": 3, **settings}) as store, concurrent.futures.ThreadPoolExecutor(1) as pool:
        fed = kf.FederatedModel.from_keras(lookup(), engine=store, **options or {})
        bare = [Bare(store, client).join() for client in clients]
        yield fed, bare, pool.submit(lambda: fed.fit(store.clients(len(bare)), rounds=count, **QUIET).history)
        store._task_queue.lease = 0  # these clients do not wait to be sent home


def refused(response):
    return response.status_code, response.json()["code"]


def test_an_update_counts_exactly_once(tmp_path):
    with rounds(tmp_path, count=2) as (fed, (a, b), history):
        first, mine = a.poll(), b.poll()
        assert refused(b.post(f"{first}/result", *update(1, 100))) == (409, "stale")  # foreign
        assert a.post(f"{first}/result", *update(1, 4, examples=3)).status_code == 204
        assert refused(a.post(f"{first}/result", *update(1, 100))) == (409, "stale")  # repeated
        old, again = b.session, b.join().poll()
        assert refused(b.post("poll", {"session": old})) == (409, "replaced")
        assert refused(b.post(f"{mine}/result", *update(1, 100))) == (409, "stale")  # of a worker that was replaced
        assert b.post(f"{again}/result", *update(2, 8)).status_code == 204
        second = a.poll()
        assert a.task["round"] == 1 and refused(a.post(f"{first}/result", *update(1, 100))) == (409, "stale")  # late
        rows = a.post(f"{second}/rows", {"weight": 0}, {"rows": np.array([1, 2])})
        assert Message.decode(rows.content).tensors["values"].tolist() == [[3], [2]]
        a.post(f"{second}/result", *update(1, 1))
        b.post(f"{b.poll()}/result", {"examples": 0})
        assert history.result()["num_examples"] == [4, 1] and first_weight(fed.model)[:4].tolist() == [0, 4, 2, 0]


def changed(fields=None, **tensors):
    valid = update(1, 1)
    return valid[0] | (fields or {}), {
        k: v for k, v in (valid[1] | {k.replace("_", "0."): v for k, v in tensors.items()}).items() if v is not None
    }


BAD = [
    (changed(_rows=np.array([10])), "rising row numbers from 0 to 9"),
    (changed(_rows=np.array([-1])), "rising row numbers"),
    (changed(_rows=np.array([1, 1]), _values=np.ones((2, 1), "float32")), "rising row numbers"),
    (changed(_rows=np.arange(6), _values=np.ones((6, 1), "float32")), "`max_rows` is 5"),
    (changed(_values=np.ones((1, 2), "float32")), r"float32 of shape \(1, 1\), but is float32 of shape \(1, 2\)"),
    (changed(_values=np.ones((1, 1))), "but is float64"),
    (changed(_values=None), "'0.values' is missing"),
    (changed(other=np.ones(1)), "'other' was not asked for"),
    (changed(_values=np.float32([[np.inf]])), "not finite, in '0.values'"),
    (changed(metrics=np.array([np.nan, 1])), "not finite, in 'metrics'"),
    (changed(_values=np.float32([[1e30]])), "not finite, in '0.values'"),
    (changed(metrics=np.array([1.0, -1.0])), "a count that is negative"),
    (changed({"examples": 1001}), "claims 1001 examples"),
    (changed({"examples": -1}), "claims -1 examples"),
    (changed({"examples": True}), "'examples' must be int"),
    (changed(other=np.ones(2**12)), "at most 20,000 bytes"),
]


def test_a_bad_update_is_refused_by_name_and_changes_nothing(tmp_path):
    limits = {"max_rows": 5, "max_examples": 1000, "max_body_bytes": 20_000}
    with pytest.warns(ClientWarning) as warned, rounds(tmp_path, count=len(BAD), **limits) as (fed, (a, b), history):
        for message, _ in BAD:
            assert b.post(f"{b.poll()}/result", *message).status_code in (400, 413, 422)
            a.post(f"{a.poll()}/result", *update(3, 1))
        assert history.result()["num_failed"] == [1] * len(BAD)
    assert first_weight(fed.model).tolist() == [0, 0, 0, len(BAD), 0, 0, 0, 0, 0, 0]
    for warning, (_, cause) in zip([w for w in warned if w.category is ClientWarning], BAD, strict=True):
        assert re.search(f"client 'b'.*{cause}", str(warning.message))


def test_the_server_clips_whatever_a_worker_does(tmp_path):
    with rounds(tmp_path, "a", options={"aggregation": kf.aggregation.Clipped("mean", 2)}) as (fed, (a,), history):
        a.post(f"{a.poll()}/result", *update(0, 1000))
        history.result()
    assert first_weight(fed.model)[0] == 2


def test_one_workers_shrinkage_cannot_move_the_median(tmp_path):
    options = {"aggregation": "median", "client_optimizer": sgd(weight_decay=0.1)}
    with rounds(tmp_path, "abc", options=options) as (fed, workers, history):
        leases = [worker.poll() for worker in workers]
        fed.model.set_weights([np.ones((10, 1))])
        for worker, lease, shrink in zip(workers, leases, (-0.01, 1000, -0.02), strict=True):
            worker.post(f"{lease}/result", *changed(_values=np.float32([[0]]), _shrink=np.float64([shrink])))
        history.result()
    assert first_weight(fed.model) == pytest.approx([0.99] * 10)


def test_fuzzed_packed_messages_are_refused_or_valid(tmp_path):
    rng, seen = random.Random(0), set()

    def packed(fields, **arrays):
        parts, content = packing.pack({name.replace("_", "0."): array for name, array in arrays.items()})
        return {**fields, "parts": parts}, {"packed": np.frombuffer(content, np.uint8)}

    fields, tensors = packed({"examples": 1}, _rows=np.arange(9), _values=np.ones((9, 1), "int8"), _step=np.float32(2))
    result = fields, {**tensors, "metrics": np.ones(2)}
    with serving(tmp_path) as store, concurrent.futures.ThreadPoolExecutor(1) as pool:
        fed = kf.FederatedModel.from_keras(lookup(), engine=store, update_transforms=[kf.updates.Quantize()])
        a = Bare(store, "a").join()
        history, lease = pool.submit(lambda: fed.fit(store.clients(), **QUIET)), a.poll()
        task = store._task_queue.leased("a", a.task["lease"])
        for read, message in (task.rows, packed({"weight": 0}, rows=np.arange(9))), (task.result, result):
            for _ in range(1500):
                try:
                    read("a", Message.decode(corrupted(*message, rng)))
                    seen.add((read, "accepted"))
                except Refusal as refusal:
                    seen.add((read, refusal.code))
        a.post(f"{lease}/result", *result)
        history.result()
        store._task_queue.lease = 0
    assert first_weight(fed.model).tolist() == [2] * 9 + [0]
    assert seen >= {(read, code) for read in (task.rows, task.result) for code in ("accepted", "malformed")}


def test_no_wait_is_unbounded(tmp_path):
    with rounds(tmp_path, lease=0.6, deadline=2) as (fed, (a, _), history):
        lease = a.poll()
        while a.post(f"{lease}/renew").status_code == 204:
            time.sleep(0.05)
        with pytest.raises(RoundError, match=r"'b' .*not heard from for 0.6 s.*'a' .*did not come within 2 s"):
            history.result()
    assert fed.round == 0


def test_limits_get_clear_answers(tmp_path):
    with serving(tmp_path, max_requests_per_second=5, max_body_bytes=1000) as store:
        a, b = Bare(store, "a"), Bare(store, "b")
        assert refused(b.post("join", content=iter([b"x" * 600] * 2))) == (413, "too_large")
        assert refused(b.post("poll", {"session": "none"})) == (409, "unknown")
        assert refused(b.post("nowhere")) == (404, "no_route")
        assert (
            next(r for _ in range(1000) if (r := a.post("tasks/x/renew")).status_code == 429).headers["retry-after"]
            == "1"
        )
        assert refused(b.post("tasks/x/renew")) == (409, "unknown")
        del b.http.headers["Authorization"]
        assert refused(b.post("join")) == (401, "bad_token")


def test_a_worker_of_another_version_is_told_which_side_to_upgrade_and_so_is_the_server(tmp_path):
    with serving(tmp_path) as store:
        for version, side in (1, "worker"), (3, "server"):
            said = Bare(store, "a").post(f"{store.url}/v{version}/join").json()["message"]
            assert re.search(f"version 2 .* worker version {version}. Upgrade keras_fed on the {side}", said)
            assert store.status().loc["a", ["state", "why"]].tolist() == ["refused", said]


def test_a_join_that_its_own_leave_has_overtaken_is_refused(tmp_path):
    with serving(tmp_path) as store:
        a = Bare(store, "a").join(session="first")
        a.post("leave", {"session": a.session})
        a.post("leave", {"session": "second"})
        assert refused(a.post("join", {**a.introduction, "session": "second"})) == (409, "left")
        assert a.session == "first" and not store._joined()


ODD = [
    None,
    True,
    -1,
    2**70,
    0.5,
    "",
    "\ud800",
    [],
    [[]],
    {},
    {"$tuple": 1},
    {"$array": [0, None]},
    "sparse",
    "ragged",
    [2**40] * 3,
]


def mutated(value, rng):
    """With one part, at any depth, replaced or taken out."""
    if not isinstance(value, dict | list) or not value or rng.random() < 0.15:
        return rng.choice(ODD)
    copy, key = value.copy(), rng.choice(list(value) if isinstance(value, dict) else range(len(value)))
    if rng.random() < 0.15:
        del copy[key]
    else:
        copy[key] = mutated(value[key], rng)
    return copy


def corrupted(fields, tensors, rng):
    content = bytearray(Message(fields, tensors).encode())
    size, way = int.from_bytes(content[:8], "little"), rng.randrange(4)
    if way == 0:
        return Message(mutated(fields, rng), tensors).encode()
    if way == 1:
        header = json.dumps(mutated(json.loads(content[8 : 8 + size]), rng)).encode()
        return len(header).to_bytes(8, "little") + header + content[8 + size :]
    for _ in range(rng.randint(1, 3)):
        content[rng.randrange(len(content))] = rng.randrange(256)
    return bytes(content[: rng.randrange(len(content))] if way == 2 else content)


@pytest.mark.filterwarnings("ignore:The store refused client 'z'")  # if the round looks while it is refused
def test_fuzzed_messages_are_refused_or_valid_and_never_break_the_store(tmp_path):
    rng, seen = random.Random(0), set()
    with rounds(tmp_path, "a", lease=60) as (fed, (a,), history):
        lease = a.poll()
        task = fed._server.runner._task_queue.leased("a", a.task["lease"])
        readers = [
            (lambda m: fed._server.runner._task_queue.join("z", joining.read(m)), (a.introduction, {})),
            (task.weights, ({"held": {"0": None}}, {})),
            (lambda m: task.rows("a", m), ({"weight": 0, "norm": False}, {"rows": np.array([1, 2])})),
            (lambda m: task.result("a", m), ({"examples": 1, "local_version": "ab", "error": None}, update(1, 1)[1])),
        ]
        for number, (read, message) in enumerate(readers):
            for _ in range(1500):
                try:
                    result = read(Message.decode(corrupted(*message, rng)))
                except Refusal as refusal:
                    seen.add((number, refusal.code))
                else:
                    seen.add((number, "accepted"))
                    if hasattr(result, "updates"):
                        table = result.updates.changes[0]
                        assert np.isfinite(table.values).all() and set(table.rows) <= set(range(10))
        for path in "join", f"{lease}/weights", f"{lease}/rows":
            assert {a.post(path, content=rng.randbytes(n)).status_code for n in range(0, 60, 3)} == {400}
        a.post(f"{lease}/result", *update(1, 1))
        assert history.result()["num_clients"] == [1]
    assert seen >= {(n, "malformed") for n in range(4)} | {(n, "accepted") for n in (0, 2, 3)}
