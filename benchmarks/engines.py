"""Measures the Ray engine and the task store, in a network that has only loopback. Needs an idle machine."""

import os

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")

import argparse
import asyncio
import contextlib
import functools
import itertools
import multiprocessing
import pathlib
import statistics
import sys
import tempfile
import time

import httpx
import keras
import numpy as np
import psutil
import workloads
from compare import CONFINED

import keras_fed as kf
from keras_fed.core import token_file
from keras_fed.engines.http.protocol.wire import Message
from keras_fed.engines.ray import runner


def compiled(work):
    model = work.build()
    model.compile(keras.optimizers.SGD(work.learning_rate), work.loss)
    return model


def laps(fed, clients, rounds, meter=time.perf_counter, **options):
    """What each round after the first adds to the meter."""
    marks = []
    mark = keras.callbacks.LambdaCallback(on_epoch_end=lambda *_: marks.append(meter()))
    history = fed.fit(clients, rounds=rounds + 1, callbacks=[mark], verbose=0, **options).history
    return np.diff(marks, axis=0), history


def row(what, measured, ratio=None):
    print(f"| {what} | {measured} | {'' if ratio is None else f'{ratio:,.2f}'} |", flush=True)


@functools.cache
def cached(name):
    return workloads.WORKLOADS[name]()


def load(name, client):
    return cached(name).clients[client]


def on_ray(name, engine):
    work = cached(name)
    fed = kf.FederatedModel.from_keras(compiled(work), engine=engine)
    clients = kf.Clients.from_function(range(len(work.clients)), functools.partial(load, name))
    return functools.partial(laps, fed, clients, clients_per_round=work.clients_per_round, batch_size=work.batch_size)


def actors():
    """The two sides take turns. Ray is told of three cores, so that both can keep their actors."""
    import ray

    from keras_fed.engines.ray import cluster

    with cluster.confined():
        ray.init("local", num_cpus=3, include_dashboard=False, _node_ip_address="127.0.0.1", log_to_driver=False)
    with kf.engines.Ray(workers=1) as one, kf.engines.Ray(workers=2) as two:
        sides, times = [on_ray("fashion_cnn", engine) for engine in (one, two)], [[], []]
        for _, (side, own) in itertools.product(range(4), list(zip(sides, times, strict=True))):
            own.extend(side(10)[0])
        slow, fast = map(statistics.median, times)
        row(
            "`fashion_cnn` on Ray: one actor / two, of one core each",
            f"{slow * 1000:.0f} ms / {fast * 1000:.0f} ms",
            slow / fast,
        )
        for name in "fashion_cnn", "clicks":
            driver_load(name, on_ray(name, two))
    ray.shutdown()


def driver_load(name, run):
    """The pickled size of all that passes between the driver and two actors, and the driver's processor time."""
    import ray

    run(1)
    seconds = np.median(run(20, time.process_time)[0])
    moved, get, answers = [0], ray.get, dict(vars(runner.Answers))

    def counted(function, *args):
        result = function(*args)
        moved[0] += len(ray.cloudpickle.dumps(result))
        return result

    ray.get = functools.partial(counted, get)
    for method in "agree", "whole", "rows":
        setattr(
            runner.Answers, method, functools.partialmethod(lambda self, f, *a: counted(f, self, *a), answers[method])
        )
    size = np.median(run(5, lambda: moved[0])[0])
    ray.get = get
    for method in "agree", "whole", "rows":
        setattr(runner.Answers, method, answers[method])
    row(
        f"`{name}` on Ray: bytes and driver time per round, for each of two actors",
        f"{size / 2e6:.2f} MB, {seconds * 500:.1f} ms",
    )


def real_worker(url, token, client):
    work = cached("clicks")
    kf.run_worker(url, compiled(work), work.clients[client], token=token, verbose=0)


def crowd(url, issued, introduction):
    """Clients that make every request of a worker, for their own rows of `clicks`, but do not train."""

    async def client(token, rows):
        headers = {"Authorization": f"Bearer {token}"}
        async with httpx.AsyncClient(
            base_url=f"{url}/v2/", headers=headers, timeout=120, verify=False, trust_env=False
        ) as http:

            async def call(path, *message):
                response = await http.post(path, content=Message(*message).encode())
                return Message.decode(response.content) if response.raise_for_status().status_code == 200 else None

            session = (await call("join", introduction)).fields["session"]
            with contextlib.suppress(httpx.HTTPError):
                while True:
                    if task := await call("poll", {"session": session}):
                        path = f"tasks/{task.fields['lease']}"
                        dense = (await call(f"{path}/weights", {"held": dict.fromkeys("1234")})).tensors
                        values = (await call(f"{path}/rows", {"weight": 0}, {"rows": rows})).tensors["values"]
                        changes = {name: 0 * value for name, value in {**dense, "0.values": values}.items()}
                        await call(
                            f"{path}/result", {"examples": 64}, {**changes, "0.rows": rows, "metrics": np.ones(2)}
                        )

    async def everyone():
        data = cached("clicks").clients
        await asyncio.gather(
            *(client(token, np.unique(x).astype("int64")) for token, (x, _) in zip(issued, data, strict=False))
        )

    asyncio.run(everyone())


def store(crowd_size=500):
    work, spawn = cached("clicks"), multiprocessing.get_context("spawn")
    with tempfile.TemporaryDirectory() as folder:
        path = pathlib.Path(folder) / "tokens.json"
        issued = token_file.issue(path, *(f"site-{i}" for i in range(crowd_size)))
        with kf.engines.TaskStore(port=0, tokens=path) as real:
            for i in range(2):
                spawn.Process(target=real_worker, args=(real.url, issued[i], i)).start()
            fed = kf.FederatedModel.from_keras(compiled(work), engine=real)
            sent = (
                np.median(
                    laps(
                        fed, real.clients(2), 10, lambda: psutil.net_io_counters(True)["lo"].bytes_sent, batch_size=16
                    )[0]
                )
                / 2
            )
            dense = 2 * 4 * fed.model.count_params()
            row(
                "`clicks` on workers: bytes of a client's round, dense / on the wire",
                f"{dense / 1e6:.0f} MB / {sent / 1e3:.0f} kB",
                dense / sent,
            )
            member = real._task_queue.members()["site-0"].introduction
            introduction = {"model": member.model, "data": kf.engines.http.joining.describe(member.forms["data"])}
        with kf.engines.TaskStore(port=0, tokens=path) as large:
            spawn.Process(target=crowd, args=(large.url, issued, introduction)).start()
            fed, clients = kf.FederatedModel.from_keras(compiled(work), engine=large), large.clients(crowd_size)
            for cohort in 100, crowd_size:
                spent, history = laps(
                    fed, clients, 5, lambda: (time.perf_counter(), time.process_time()), clients_per_round=cohort
                )
                (seconds, busy), connected = np.median(spent, axis=0), len(psutil.Process().net_connections()) - 1
                row(
                    f"`clicks` with {connected} connected, {min(history['num_clients'])} of {cohort} counted: a "
                    "round, and the server's time per client",
                    f"{seconds:.2f} s, {busy / cohort * 1000:.1f} ms",
                )


def lean_worker(url, token, rows, peaks):
    work = workloads.clicks(rows)
    kf.run_worker(url, lambda: compiled(work), work.clients[0], token=token, verbose=0)
    status = pathlib.Path("/proc/self/status").read_text()  # unlike getrusage, this leaves out the parent's peak
    peaks.put(int(status.split("VmHWM:")[1].split()[0]) / 1e3)


def worker_memory():
    """The peak of a worker that is given a function for its model, with training and the final weights."""
    spawn = multiprocessing.get_context("spawn")
    peaks = spawn.Queue()
    with tempfile.TemporaryDirectory() as folder:
        (token,) = token_file.issue(path := pathlib.Path(folder) / "tokens.json", "site")
        for rows in 10**4, 10**7:
            with kf.engines.TaskStore(port=0, tokens=path) as real:
                worker = spawn.Process(target=lean_worker, args=(real.url, token, rows, peaks))
                worker.start()
                fed = kf.FederatedModel.from_keras(compiled(workloads.clicks(rows)), engine=real)
                fed.fit(real.clients(verbose=0), rounds=3, batch_size=16, verbose=0)
            worker.join()
    small, large = peaks.get(timeout=10), peaks.get(timeout=10)
    what = "`clicks`: peak memory of a worker that is given a function, 10 million rows / 10,000"
    row(what, f"{large:.0f} MB / {small:.0f} MB", large / small)


def main():
    cli = argparse.ArgumentParser(description=__doc__)
    cli.add_argument("--only", choices=["actors", "store", "worker_memory"])
    args = cli.parse_args()
    if list(psutil.net_if_addrs()) != ["lo"]:
        os.execvp(CONFINED[0], [*CONFINED, sys.executable, *sys.argv])
    print("| what | measured | ratio |\n|---|--:|--:|")
    for part in actors, store, worker_memory:
        if args.only in (None, part.__name__):
            part()


if __name__ == "__main__":
    import engines  # Ray pickles `__main__` by value, which would carry the cached data along

    engines.main()
