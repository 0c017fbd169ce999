"""Stores, workers on threads, and a bare client of the protocol, for tests."""

import concurrent.futures
import contextlib
import io
import subprocess
import tarfile
import time
import warnings

import httpx
import numpy as np

import keras_fed as kf
from keras_fed.core import token_file
from keras_fed.engines.http.protocol.wire import Message
from tests import needs, processes


def first_release(folder):
    """Returns a folder with the code of the first release."""
    archive = subprocess.run(["git", "archive", "e48a327"], capture_output=True, cwd=processes.ROOT)
    if archive.returncode:
        needs.missing("a clone with its history")
    with tarfile.open(fileobj=io.BytesIO(archive.stdout)) as files:
        files.extractall(folder / "old", filter="data")
    return folder / "old"


class Tokens(dict):
    """Issues each token when it is first asked for."""

    def __init__(self, folder):
        self.path = folder / "tokens.json"
        self["spare"]

    def __missing__(self, client):
        (self[client],) = token_file.issue(self.path, client)
        return self[client]


@contextlib.contextmanager
def serving(folder, workers=(), **settings):
    """`workers` has a (model, data, options) per client. Afterwards all must have returned, into `store.models`.

    Workers get the seed 0 unless their options have another, so that they draw what a simulation does.
    """
    warnings.filterwarnings("ignore", ".*The store has served several runs")  # many tests share one among runs
    issued = Tokens(folder)
    with concurrent.futures.ThreadPoolExecutor(8) as pool:
        store = kf.engines.TaskStore(port=0, tokens=issued.path, **{"deadline": 60, **settings})
        store.issued, running = issued, []

        def start(client, model, data, **options):
            options = {"token": issued[client], "verbose": 0, "patience": 5, "seed": 0, **options}
            future = pool.submit(kf.run_worker, store.url, model, data, **options)
            while client not in store._joined() and not future.done():  # Keras builds one model at a time
                time.sleep(0.01)
            return future

        store.start = start
        try:
            running += [
                start(client, model, data, **options) for client, (model, data, options) in dict(workers).items()
            ]
            yield store
        finally:
            store.close()
        store.models = {client: future.result() for client, future in zip(dict(workers), running, strict=True)}


class Bare:
    """A worker for `models.lookup`, written from docs/protocol.md."""

    def __init__(self, store, client):
        self.http = httpx.Client(
            base_url=f"{store.url}/v2/", headers={"Authorization": f"Bearer {store.issued[client]}"}, trust_env=False
        )

    def post(self, path, fields=None, tensors=None, content=None):
        return self.http.post(
            path, content=Message(fields or {}, tensors or {}).encode() if content is None else content
        )

    def join(self, rows=10, **more):
        specs = {
            "input 'id'": {"kind": "dense", "dtype": "int32", "shape": [], "ragged_rank": 0},
            "y": {"kind": "dense", "dtype": "float32", "shape": [1], "ragged_rank": 0},
        }
        self.introduction = {
            "model": {"weights": [f"float32 of shape ({rows}, 1)"], "vocabularies": []},
            "data": {"structure": ["input 'id'", "y", None], "specs": specs},
            **more,
        }
        self.session = Message.decode(self.post("join", self.introduction).content).fields["session"]
        return self

    def poll(self):
        while (response := self.post("poll", {"session": self.session})).status_code == 204:
            pass
        self.task = Message.decode(response.content).fields
        return f"tasks/{self.task['lease']}"


def update(row, change, examples=1):
    """(fields, tensors) of a result that moves one row."""
    return {"examples": examples}, {
        "metrics": np.ones(2),
        "0.rows": np.array([row]),
        "0.values": np.float32([[change]]),
    }
