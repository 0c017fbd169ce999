"""What secure aggregation costs for a group of 100 on `clicks`, with Flower's SecAgg+ beside it. Needs an idle machine.

Bytes are those of a simulated run. Times are those of the real protocol in one process, without a network, for all
the sums of that run's first round. In each sum, a tenth of the members drop out at the worst moment: after they have
shared their keys.
"""

import argparse
import json
import subprocess
import time

import compare
import keras
import numpy as np
import workloads

import keras_fed as kf
from keras_fed.engines.secure import sums
from keras_fed.engines.secure.protocol import STAGES, SumCollector, SumMember, Terms


def simulated(rows, members):
    """The steps of the first round, and a client's bytes in each of two rounds and with dense FedAvg."""
    work, steps, unrecorded = workloads.clicks(rows), [], sums.GroupSums._sum
    sums.GroupSums._sum = lambda group, step, *more: steps.append(step) or unrecorded(group, step, *more)
    fed = kf.FederatedModel.from_keras(
        work.build(),
        loss=work.loss,
        client_optimizer=keras.optimizers.SGD(0.5),
        secure=kf.privacy.SecureAggregation(members, min_readers=1),
    )
    history = fed.fit(work.clients[:members], rounds=2, batch_size=16, verbose=0).history
    sums.GroupSums._sum = unrecorded
    each = np.add(history["download_bytes"], history["upload_bytes"]) / members
    return steps[:3], each, 2 * 4 * fed.model.count_params()


def timed(steps, members):
    """The seconds of CPU that the slowest member takes, and those of the server."""
    seconds, server = np.zeros(members + 1), members

    def clocked(who, function, *arguments):
        began = time.process_time()
        result = function(*arguments)
        seconds[who] += time.process_time() - began
        return result

    for step in steps:
        names = tuple(map(str, range(members)))
        terms = Terms(step.name, names, members - members // 3, step.size, step.word_bytes)
        group = [clocked(i, SumMember, terms, i, step.zeros() + 1) for i in range(members)]
        collector = clocked(server, SumCollector, terms, range(members))
        for stage in STAGES:
            for i, request in clocked(server, collector.requests, stage).items():
                if i >= members // 10 or stage in STAGES[:2]:
                    clocked(server, collector.take, i, clocked(i, group[i].answer, stage, request))
        if not (clocked(server, collector.total) == members - members // 10).all():
            raise SystemExit("The sum is wrong.")
    return seconds[:members].max(), seconds[server]


def flower(members, largest, limit):
    """Its result for the largest table that it finishes, trying four times as many rows for `limit` seconds."""
    python = compare.HERE.parent / ".venv-flower/bin/python"
    if not python.exists():
        return None
    found, rows, end = None, 1000, time.monotonic() + limit
    while rows <= largest * 1.1 and (left := end - time.monotonic()) > 0:
        command = [*compare.CONFINED, python, compare.HERE / "peers/flower_secagg.py", str(rows), str(members)]
        try:
            done = subprocess.run(command, capture_output=True, text=True, timeout=left)
        except subprocess.TimeoutExpired:
            break
        if done.returncode:
            print(f"Flower failed at {rows:,} rows: {done.stderr.strip()[-300:]}")
            break
        found, rows = json.loads(done.stdout.splitlines()[-1]), 4 * rows
    return found


def line(name, rows, sent, dense, member, server):
    print(f"| {name} | {rows:,} | {sent / 1e6:.1f} | {dense / sent:.1f} | {member:.2f} | {server:.2f} |", flush=True)


def main():
    cli = argparse.ArgumentParser(description=__doc__)
    cli.add_argument("--rows", type=int, default=10**6)
    cli.add_argument("--members", type=int, default=100)
    cli.add_argument("--flower-seconds", type=float, default=110)
    args = cli.parse_args()
    steps, (first, later), dense = simulated(args.rows, args.members)
    print("| system | rows | a client's MB | times fewer than dense | a member's s | the server's s |")
    print("|---|--:|--:|--:|--:|--:|")
    line("keras_fed, first round", args.rows, first, dense, *timed(steps, args.members))
    print(f"| keras_fed, later rounds | {args.rows:,} | {later / 1e6:.1f} | {dense / later:.1f} | | |", flush=True)
    if (theirs := flower(args.members, args.rows, args.flower_seconds)) is None:
        print("Flower has no result. `benchmarks/setup.sh flower` installs it.")
    else:
        line("Flower SecAgg+", *(theirs[name] for name in ("rows", "bytes", "dense", "member", "server")))


if __name__ == "__main__":
    main()
