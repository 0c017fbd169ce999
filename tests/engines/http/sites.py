"""Standing sites on threads, with their files, for tests."""

import concurrent.futures
import contextlib
import os
import socket
import threading
import time

import keras
import numpy as np
import pandas as pd
import pytest

import keras_fed as kf

if keras.__version__.startswith("2"):
    pytest.skip("the older stack has neither standing sites nor their libraries", allow_module_level=True)

from keras_fed.engines.http.site.approvals import Approvals
from keras_fed.engines.http.site.service import Site
from tests.engines.http.stores import Tokens

_BUILDING = threading.Lock()  # Keras builds one model at a time


class OnAThread(Site):
    def _consider(self, session):
        with session.renewing("renew"), _BUILDING:
            super()._consider(session)

    def _keep(self, offer, fetch):
        with _BUILDING:
            super()._keep(offer, fetch)


def patients(count, seed):
    rng = np.random.default_rng(seed)
    frame = pd.DataFrame(
        {"age": rng.normal(size=count), "dose": rng.normal(size=count), "ward": rng.integers(0, 3, count)}
    )
    return frame.assign(died=(frame.age + rng.normal(size=count) > 0).astype(int)).round(3)


def risk(*names, hidden=(), **settings):
    inputs = {name: keras.Input((1,), name=name) for name in names or ("age", "dose")}
    x = keras.layers.Concatenate()(list(inputs.values())) * 0.5
    for layer in hidden:
        x = layer(x)
    model = keras.Model(inputs, keras.layers.Dense(1, activation="sigmoid", name="head")(x), name="risk")
    model.compile(keras.optimizers.SGD(0.5), "binary_crossentropy", **settings)
    return model


def as_client(frame, *names):
    return {name: frame[[name]].to_numpy("float32") for name in names or ("age", "dose")}, frame[["died"]].to_numpy()


def until(condition, seconds=100):
    end = time.monotonic() + seconds
    while not (found := condition()):
        assert time.monotonic() < end
        time.sleep(0.02)
    return found


class Study:
    """The files of a coordinator and of its sites, with one port for store after store."""

    def __init__(self, folder):
        self.folder, self.issued, self.sites = folder, Tokens(folder), {}
        with socket.create_server(("127.0.0.1", 0)) as free:
            self.port = free.getsockname()[1]

    def add(self, name, frame, top='approve = "stock"', data="", limits=""):
        (folder := self.folder / name).mkdir()
        (folder / "token.txt").write_text(self.issued[name] + "\n")
        self.write(name, frame)
        (folder / "site.toml").write_text(
            f'url = "http://127.0.0.1:{self.port}"\ntoken_file = "token.txt"\ndirectory = "state"\n{top}\n'
            f'[data]\npath = "patients.csv"\nlabel = "died"\n{data}\n[limits]\n{limits}\n'
        )
        return folder / "site.toml"

    def write(self, name, frame):
        frame.to_csv(draft := self.folder / name / "draft", index=False)
        os.utime(draft, (time.time() - 10,) * 2)  # or the site would wait for the file to settle
        draft.replace(self.folder / name / "patients.csv")

    def start(self, name):
        """Serves one store on a thread. A site that has served before goes on as it was."""
        if name not in self.sites:
            self.sites[name] = OnAThread(self.folder / name / "site.toml")
        done = concurrent.futures.Future()

        def serve():
            try:
                done.set_result(self.sites[name].serve_store())
            except BaseException as error:
                done.set_exception(error)

        threading.Thread(target=serve, daemon=True).start()
        self.running.append(done)

    def store(self, **settings):
        return kf.engines.TaskStore(port=self.port, tokens=self.issued.path, **{"deadline": 60, **settings})

    @contextlib.contextmanager
    def serving(self, *names, **settings):
        """Yields a store that these sites have joined. Afterwards all have fetched their models."""
        self.running = []
        with contextlib.closing(self.store(**settings)) as store:
            for name in names:
                self.start(name)
            store.clients(wait_for=len(names), timeout=60, verbose=0)
            yield store
        for done in self.running:
            done.result(60)

    def approvals(self, name):
        return Approvals(self.folder / name / "state")

    def model(self, name, run):
        return keras.saving.load_model(self.folder / name / "state/runs" / run / "model.keras")
