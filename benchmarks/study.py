"""Measures what a study costs: a standing site's idle load and memory, and the status page. Needs an idle machine."""

import argparse
import contextlib
import os
import pathlib
import statistics
import subprocess
import sys
import tempfile
import threading
import time

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")

import httpx
import keras
import numpy as np
import pandas as pd
import psutil

import keras_fed as kf
from keras_fed.core import token_file
from keras_fed.core.run import RunIdentity
from keras_fed.engines.http.protocol.wire import Message
from keras_fed.engines.http.store.study.record import Study

SITE = 'url = "{}"\ntoken_file = "token"\ndirectory = "state"\napprove = "stock"\n[data]\npath = "d.csv"\nlabel = "y"\n'


def build(units):
    model = keras.Sequential([keras.Input((8,)), keras.layers.Dense(units, "relu"), keras.layers.Dense(1)])
    model.compile("sgd", "mse")
    return model


@contextlib.contextmanager
def site(url, name):
    (folder := pathlib.Path(name)).mkdir()
    (folder / "token").write_text(*token_file.issue(pathlib.Path("tokens.json"), name))
    (folder / "site.toml").write_text(SITE.format(url))
    pd.DataFrame(np.random.default_rng(0).random((1000, 9)), columns=[*"abcdefgh", "y"]).to_csv(
        folder / "d.csv", index=False
    )
    command = [sys.executable, "-m", "keras_fed.cli", "site", folder / "site.toml"]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
        try:
            yield psutil.Process(process.pid)
        finally:
            process.terminate()


def operator(store, token):
    return httpx.Client(base_url=store.url, headers={"Authorization": f"Bearer {token}"}, trust_env=False)


def idle(token):
    with contextlib.ExitStack() as stack, kf.engines.TaskStore(port=0, tokens="tokens.json") as store:
        process = stack.enter_context(site(store.url, "idle"))
        store.clients(verbose=0)
        print(f"A site that waits for a run uses {process.cpu_percent(40):.1f}% of a core")
        store.close()
        print(f"One that waits for a store uses {process.cpu_percent(40):.1f}%")


def memory(token):
    with kf.engines.TaskStore(port=0, tokens="tokens.json") as store, site(store.url, "busy") as process:
        held = []
        for number in range(50):
            keras.backend.clear_session()
            kf.FederatedModel.from_keras(build(8 + number), engine=store).fit(
                store.clients(verbose=0), rounds=2, verbose=0
            )
            held.append(process.memory_info().rss >> 20)
        store._task_queue.lease = 0  # so that closing does not wait for it
    print("A site's peak MB in each 10 of 50 runs:", *(max(held[at : at + 10]) for at in range(0, 50, 10)))


def page(token):
    record = Study(pathlib.Path("large"))
    for run in (RunIdentity(name=f"run {number}") for number in range(10)):
        record.tell_of(run, "fit_began", "", round=0, last_round=10_000)
        for number in range(10_000):
            record.tell_round(
                run, number + 1, 1, dict.fromkeys(["loss", "auc", "val_loss", "val_auc"], 1 / (number + 3))
            )
    began = time.perf_counter()
    with kf.engines.TaskStore(port=0, tokens="tokens.json", study="large") as store, operator(store, token) as http:
        print(f"A store reads 10 runs of 10,000 rounds in {time.perf_counter() - began:.1f} s")
        joining = Message({"site": {"state": "", "why": ""}}).encode()
        for own in token_file.issue(pathlib.Path("tokens.json"), *map("site-{}".format, range(1000))):
            http.post("/v2/join", content=joining, headers={"Authorization": f"Bearer {own}"}).raise_for_status()
        for path in "/", "/status?metric=loss", "/metrics":
            times = [1000 * http.get(path).raise_for_status().elapsed.total_seconds() for _ in range(30)]
            print(f"With 1,000 workers, {path} takes {statistics.median(times):.0f} ms, and at most {max(times):.0f}")
        store._task_queue.lease = 0


def watching(token):
    with contextlib.ExitStack() as stack:
        runs, seconds, done = {}, {None: [], "watched": []}, threading.Event()
        for study in seconds:
            store = stack.enter_context(kf.engines.TaskStore(port=0, tokens="tokens.json", study=study))
            stack.enter_context(site(store.url, f"site-{study}"))
            stack.callback(store.close)
            runs[study] = kf.FederatedModel.from_keras(build(8), engine=store), store.clients(verbose=0)
        http, is_watched = stack.enter_context(operator(store, token)), False

        def watch():  # as the page does, and Prometheus at that rate too
            while not done.wait(2):
                if is_watched:
                    http.get("/status?metric=loss"), http.get("/metrics")

        threading.Thread(target=watch).start()
        stack.callback(done.set)
        starts = []
        clock = keras.callbacks.LambdaCallback(on_epoch_begin=lambda *_: starts.append(time.perf_counter()))
        for turn in range(161):
            for study in list(runs)[:: 1 if turn % 2 else -1]:
                (fed, clients), is_watched = runs[study], bool(study)
                fed.fit(clients, rounds=22, callbacks=[clock], verbose=0)
                seconds[study].append((starts[-1] - starts[-21]) / 20)
    ratios = np.divide(seconds["watched"], seconds[None])[1:]
    error = ratios.std() / len(ratios) ** 0.5
    plain = 1000 * statistics.median(seconds[None])
    print(f"A round of {plain:.1f} ms takes {ratios.mean():.3f} ± {error:.3f} times as long when watched")


def main():
    parts = {part.__name__: part for part in (idle, memory, page, watching)}
    cli = argparse.ArgumentParser(description=__doc__)
    cli.add_argument("--parts", nargs="+", choices=list(parts), default=list(parts))
    for name in cli.parse_args().parts:
        with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
            parts[name](*token_file.issue(pathlib.Path("tokens.json"), "operator", operator=True))


if __name__ == "__main__":
    main()
