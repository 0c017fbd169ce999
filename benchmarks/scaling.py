"""How the cost of a round of keras_fed follows the table, the cohort, the optimizer and more. Needs an idle machine.

Each figure is a ratio of runs that take turns in one process, so that they share whatever else the machine does.
"""

import argparse
import concurrent.futures
import dataclasses
import multiprocessing
import os
import statistics
import threading
import time

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")

import keras
import numpy as np
import psutil
import workloads

import keras_fed as kf


class Run:
    """A federation on a workload."""

    def __init__(self, work, optimizer=None, fit=None, **options):
        self.work, self.model, self.fit = work, work.build(), fit or {}
        self.model.compile(optimizer or keras.optimizers.SGD(work.learning_rate), work.loss)
        self.fed, self.clients = kf.FederatedModel.from_keras(self.model, **options), kf.Clients(work.clients)

    def rounds(self, count=4, each=time.perf_counter):
        """`each()` at the end of each of so many more rounds."""
        seen = []
        self.fed.fit(
            self.clients,
            rounds=count,
            clients_per_round=self.work.clients_per_round,
            batch_size=self.work.batch_size,
            callbacks=[keras.callbacks.LambdaCallback(on_epoch_end=lambda *_: seen.append(each()))],
            verbose=0,
            **self.fit,
        )
        return seen


def medians(*runs, turns=10):
    """The median round of each run, in seconds."""
    seconds = [[] for _ in runs]
    for _ in range(turns):
        for run, times in zip(runs, seconds, strict=True):
            times.extend(np.diff(run.rounds()))
    return [statistics.median(times) for times in seconds]


def report(what, top, bottom):
    print(f"| {what} | {top * 1000:.0f} ms / {bottom * 1000:.0f} ms | {top / bottom:.2f} |", flush=True)


def megabytes():
    return psutil.Process().memory_info().rss / 1e6


def added_memory(run, rounds):
    """The peak during `fit`, less what the process held before."""
    before = peak = megabytes()
    done = threading.Event()

    def watch():
        nonlocal peak
        while not done.wait(0.002):
            peak = max(peak, megabytes())

    watcher = threading.Thread(target=watch)
    watcher.start()
    run.rounds(rounds)
    done.set()
    watcher.join()
    return peak - before


def table_size(plot):
    rows = [10**4, 10**5, 10**6, 10**7]
    seconds = medians(*(Run(workloads.clicks(count)) for count in rows), turns=20)
    report("`clicks`: 10 million rows / 10,000", seconds[-1], seconds[0])
    if plot:
        dense = medians(*(Run(workloads.clicks(count), aggregation="dense") for count in rows[:2]), turns=1)
        draw(plot, {'aggregation="auto"': (rows, seconds), 'aggregation="dense"': (rows[:2], dense)})


def draw(path, lines):
    import matplotlib.pyplot as plt

    _, axes = plt.subplots(figsize=(6, 3.4), layout="constrained")
    for label, (rows, seconds) in lines.items():
        axes.loglog(rows, seconds, "o-", label=label)
    axes.set(xlabel="rows in the table", ylabel="seconds per round", title="clicks, 100 clients a round", ylim=0.01)
    axes.grid(alpha=0.3)
    axes.legend()
    plt.savefig(path, dpi=110)


def larger(factor, population):
    work = workloads.clicks()
    return Run(dataclasses.replace(work, clients=work.clients * population, clients_per_round=100 * factor))


def cohort(_):
    usual, populous, large = medians(larger(1, 1), larger(1, 10), larger(10, 10), turns=5)
    report("`clicks`: 1,000 of 20,000 clients / 100 of 2,000", large, usual)
    report("`clicks`: 100 of 20,000 clients / 100 of 2,000", populous, usual)


def client_adam(_):
    for work in workloads.clicks(), workloads.ratings(), workloads.fashion():
        report(f"`{work.name}`: client Adam / SGD", *medians(Run(work, keras.optimizers.Adam()), Run(work), turns=5))


def validation(_):
    for work in workloads.clicks(), workloads.ratings():
        held = work.clients[:500]
        pooled = [
            keras.tree.map_structure(lambda *parts: np.concatenate(parts), *same) for same in zip(*held, strict=True)
        ]
        plain, validating = Run(work), Run(work, fit={"validation_data": held})
        without, with_it = medians(plain, validating, turns=3)
        seconds = []
        for _ in range(3):
            start = time.perf_counter()
            plain.model.evaluate(*pooled, batch_size=work.batch_size, verbose=0)
            seconds.append(time.perf_counter() - start)
        report(f"`{work.name}`: validating 500 clients / `model.evaluate`", with_it - without, min(seconds))


def memory_of_table(_):
    added = added_memory(Run(workloads.clicks(10**7)), 20)
    print(f"| `clicks`, 10 million rows: memory that `fit` adds | {added:.0f} MB | |")


def memory_of_cohort(_):
    usual, large = larger(1, 1), larger(10, 10)
    start = megabytes()
    first = added_memory(usual, 10)
    second = megabytes() - start + added_memory(large, 10)
    print(f"| `clicks`: memory added, 1,000 of 20,000 clients / 100 of 2,000 | {second:.0f} MB / {first:.0f} MB | |")


def memory_over_time(_):
    held = Run(workloads.ratings()).rounds(500, megabytes)
    print(
        f"| `ratings`: memory after round 500 / 100 | {held[-1]:.0f} MB / {held[99]:.0f} MB | "
        f"{held[-1] / held[99]:.2f} |"
    )


MEASURES = [table_size, cohort, client_adam, validation, memory_of_table, memory_of_cohort, memory_over_time]


def main():
    names = [measure.__name__ for measure in MEASURES]
    cli = argparse.ArgumentParser(description=__doc__)
    cli.add_argument("--only", nargs="+", choices=names, default=names)
    cli.add_argument("--plot", help="where to save the plot of time against table size")
    args = cli.parse_args()
    print("| what | measured | ratio |\n|---|--:|--:|", flush=True)
    for measure in MEASURES:
        if measure.__name__ in args.only:  # each in a new process, whose memory is its own
            with concurrent.futures.ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
                pool.submit(measure, args.plot).result()


if __name__ == "__main__":
    main()
