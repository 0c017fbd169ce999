"""Compares this checkout with another, such as a `git worktree` of a release. Needs an idle machine.

Each runs `fit` in a live process of its own, and they take turns every few rounds, so that both meet the same load.
"""

import argparse
import multiprocessing
import pathlib
import resource
import statistics
import sys
import time

HERE = pathlib.Path(__file__).resolve().parent
sys.path.insert(0, str(HERE / "peers"))

import common  # noqa: E402
from workloads import FOR_CPU, WORKLOADS  # noqa: E402


def serve(checkout, name, turns, rounds, pipe):
    """Sends the seconds of each turn's rounds, and at the end the loss and the peak memory."""
    sys.path.insert(0, str(checkout))
    import keras

    import keras_fed as kf

    work = WORKLOADS[name]()
    model = work.compile(common.build(work))
    seconds = []

    def end_round(index, _):
        nonlocal began
        seconds.append(time.perf_counter() - began)
        if index % rounds == 0:
            pipe.send(seconds[-rounds:])
            pipe.recv()
        began = time.perf_counter()

    pipe.send("ready")
    pipe.recv()
    began = time.perf_counter()
    kf.FederatedModel.from_keras(model, server_optimizer=work.server_optimizer(), seed=0).fit(
        work.clients,
        rounds=1 + turns * rounds,
        client_sampler=lambda index, _: work.cohort(index),
        batch_size=work.batch_size,
        shuffle=False,
        callbacks=[keras.callbacks.LambdaCallback(on_epoch_end=end_round)],
        verbose=0,
    )
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    pipe.send((common.probe_loss(work, model), peak))


def compare(checkouts, name, turns, rounds):
    context, pipes, processes = multiprocessing.get_context("spawn"), [], []
    for checkout in checkouts:
        pipe, far_end = context.Pipe()
        processes.append(context.Process(target=serve, args=(checkout, name, turns, rounds, far_end), daemon=True))
        processes[-1].start()
        far_end.close()
        pipes.append(pipe)
    for pipe in pipes:
        pipe.recv()

    def take_turn():
        return [pipe.send("go") or pipe.recv() for pipe in pipes]

    (first, first_there), *later = ([statistics.median(s) for s in take_turn()] for _ in range(1 + turns))
    (loss, peak), (loss_there, peak_there) = take_turn()
    for process in processes:
        process.join()
    here, there = map(statistics.median, zip(*later, strict=True))
    faster = statistics.median(other / ours for ours, other in later)
    print(
        f"| `{name}` | {here * 1000:.0f} / {there * 1000:.0f} | {faster:.2f} | {first:.1f} / {first_there:.1f} | "
        f"{peak / peak_there:.2f} | {loss:.4f} / {loss_there:.4f} |",
        flush=True,
    )


def main():
    cli = argparse.ArgumentParser(description=__doc__)
    cli.add_argument("other", type=pathlib.Path, help="the folder of the other checkout")
    cli.add_argument("--workloads", nargs="+", choices=list(WORKLOADS), default=FOR_CPU)
    cli.add_argument("--turns", type=int, default=8)
    cli.add_argument("--rounds", type=int, default=3, help="in each turn")
    args = cli.parse_args()
    if not (args.other / "keras_fed").is_dir():
        cli.error(f"{args.other} has no folder keras_fed. Make a checkout with `git worktree add FOLDER COMMIT`.")
    print("| workload | round here / there, ms | times faster | first round, s | peak memory, ratio | final loss |")
    print("|---|--:|--:|--:|--:|--:|", flush=True)
    for name in args.workloads:
        compare([HERE.parent, args.other.resolve()], name, args.turns, args.rounds)


if __name__ == "__main__":
    main()
