"""A server and its workers as real processes on loopback, some of which die, stall or come late.

The model counts. A client's round adds 1 to its row of a global table and 1 to a local weight, so both must end at
the number of rounds in which the server counted that client.
"""

import json
import os
import pathlib
import signal
import socket
import subprocess
import threading
import time

import keras
import numpy as np
import pytest

import keras_fed as kf
from keras_fed.engines.http.worker.connection import Connection
from tests import processes
from tests.engines.http.stores import Tokens
from tests.models import compiled, first_weight, sgd

NAMES = ["steady", "killed", "stalled", "late"]


def counter():
    ids = keras.Input((), dtype="int32")
    shared, own = (
        keras.layers.Embedding(4, 1, embeddings_initializer="zeros", name=name) for name in ("shared", "own")
    )
    return compiled(keras.Model(ids, shared(ids) + own(ids)), sgd(1.0), loss=upwards)


def upwards(_, predicted):
    return -predicted


def until(condition):
    end = time.monotonic() + 200
    while not condition():
        assert time.monotonic() < end
        time.sleep(0.05)


def server(folder, port):
    folder = pathlib.Path(folder)

    def lose_patience():
        until(lambda: (folder / "stalled").exists() and list(store._task_queue._open) == ["stalled"])
        store._task_queue.lease = 1

    class Script(kf.callbacks.Callback):
        def transform_metrics(self, metrics, context):
            (folder / f"round-{context.round}").write_text(json.dumps(sorted(context.clients.index)))

        def on_epoch_begin(self, epoch, logs=None):
            (folder / "now").write_text(str(epoch))
            store._task_queue.lease = 100  # so that nothing depends on the machine's speed
            if epoch == 2:
                threading.Thread(target=lose_patience).start()
            if epoch == 3:
                (folder / "wake").touch()
                store.clients(wait_for=4)
            if epoch == 5 and not (folder / "died").exists():  # round 4 has counted, and is in no checkpoint
                (folder / "died").touch()
                os.kill(os.getpid(), signal.SIGKILL)

    with kf.engines.TaskStore(port=int(port), tokens=folder / "tokens.json", lease=100) as store:
        fed = kf.FederatedModel.from_keras(counter(), engine=store, aggregation="sum", local_weights="own")
        clients = store.clients(wait_for=4 if (folder / "died").exists() else 3)
        fed.fit(
            clients, rounds=6, callbacks=[Script(), kf.callbacks.Checkpoint(folder / "run", every_rounds=2)], verbose=0
        )
        print(json.dumps([first_weight(fed.model).tolist(), (-fed.evaluate_clients(clients)["loss"]).to_dict()]))


def worker(folder, url, name, token):
    folder, post = pathlib.Path(folder), Connection.call

    def call(connection, path, message=None):
        """In the middle of a task: it has trained, and not yet sent its result."""
        when = {"killed": "1", "stalled": "2"}.get(name)
        if path.endswith("result") and (folder / "now").read_text() == when and not (folder / name).exists():
            (folder / name).touch()
            os.kill(os.getpid(), signal.SIGKILL if name == "killed" else signal.SIGSTOP)
        return post(connection, path, message)

    Connection.call = call
    if name == "late":
        until((folder / "wake").exists)
    data = np.array([NAMES.index(name)]), np.zeros(1)
    kept = {"directory": folder / f"{name}-state", "audit": folder / f"{name}.jsonl"}
    model = kf.run_worker(url, counter(), data, token=token, patience=200, **kept)
    print(json.dumps([weight.ravel().tolist() for weight in model.get_weights()]))


@pytest.mark.slow
def test_nothing_is_lost_or_counted_twice(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    tokens, started = Tokens(tmp_path), []

    def start(function, *arguments):
        command = processes.command(function, tmp_path, *arguments)
        started.append(
            subprocess.Popen(command, cwd=processes.ROOT, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
        )
        return started[-1]

    def start_worker(name, token=None):
        return start(worker, f"http://127.0.0.1:{port}", name, token or tokens[name])

    def ended(process, code=0):
        output = process.communicate(timeout=200)[0]
        assert process.returncode == code, output[-3000:]
        return output

    try:
        workers = {name: start_worker(name) for name in NAMES}
        first, wrong = start(server, port), start_worker("steady", "kf_wrong")
        assert "token is wrong" in ended(wrong, 1)
        ended(workers["killed"], -signal.SIGKILL)
        workers["killed"] = start_worker("killed")
        until((tmp_path / "wake").exists)
        workers["stalled"].send_signal(signal.SIGCONT)
        assert "Round 3 left out client 'stalled'" in ended(first, -signal.SIGKILL)
        shared, both = json.loads(ended(start(server, port)).splitlines()[-1])
        said = {name: ended(process) for name, process in workers.items()}
    finally:
        for process in started:
            process.kill()
    counted = [name for i in range(6) for name in json.loads((tmp_path / f"round-{i}").read_text())]
    assert shared == [counted.count(name) for name in NAMES] == [6, 6, 5, 3]
    assert both == {name: 2 * count for name, count in zip(NAMES, shared, strict=True)}
    assert said["steady"].count("Round 5: train") == 2 and "gone on without this worker" in said["stalled"]
    for number, name in enumerate(NAMES):
        assert json.loads(said[name].splitlines()[-1]) == [shared, (np.eye(4)[number] * shared).tolist()]
    lines = map(json.loads, (tmp_path / "killed.jsonl").read_text().splitlines())
    asked = [line["request"] for line in lines if (line["round"], line["kind"]) == (2, "train")]
    assert (asked.count("rows"), asked.count("result")) == (4, 1)  # for two tables, before and after it was killed
