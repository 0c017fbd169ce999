"""Prints keras_fed, plain Keras and every installed peer side by side, from one run. Needs an idle machine."""

import argparse
import json
import pathlib
import statistics
import subprocess
import sys

from workloads import WORKLOADS

HERE = pathlib.Path(__file__).resolve().parent
# The script, the environment and any options of each system. Ours and Keras run in the current one.
SYSTEMS = {
    "keras_fed": ("ours", None),
    "central": ("central", None),
    "Keras loop": ("keras_loop", None),
    "pfl": ("pfl_peer", "pfl"),
    "FedJAX": ("fedjax_peer", "fedjax"),
    "Flower": ("flower_peer", "flower"),
    "TFF": ("tff_peer", "tff"),
    "TFF, sparse by hand": ("tff_sparse_peer", "tff"),
    "keras_fed on TFF": ("ours", "tff", "--engine", "tff"),
}
SMALL = ("ratings", "clicks", "bags", "speeches", "fashion", "fashion_cnn")
ONLY = dict.fromkeys(["Keras loop", "Flower", "TFF", "keras_fed on TFF"], SMALL)
ONLY |= {"FedJAX": ("ratings", "clicks", "fashion"), "TFF, sparse by hand": ("clicks",)}
# Systems differ on these in dropout's draws, or in the optimizer's state and the statistics that they carry over.
INEXACT = ("ranking", "attention", "residual")
# Ray and TFF open ports, so they get a network with nothing but loopback.
CONFINED = ["unshare", "--map-root-user", "--net", "sh", "-c", 'ip link set lo up && exec "$@"', "sh"]
LOSS_TOLERANCE = 0.02  # rounding differs between systems, and hundreds of steps through ReLUs amplify it


def command(system):
    """None if the system is not installed."""
    script, environment, *options = SYSTEMS[system]
    python = pathlib.Path(sys.executable) if environment is None else HERE.parent / f".venv-{environment}/bin/python"
    prefix = CONFINED if environment in ("flower", "tff") else []
    return [*prefix, str(python), str(HERE / "peers" / f"{script}.py"), *options] if python.exists() else None


def measure(system, workload, rounds, seconds):
    arguments = [workload, "--rounds", str(rounds), "--max-seconds", str(seconds)]
    done = subprocess.run([*command(system), *arguments], capture_output=True, text=True)
    results = [json.loads(line) for line in done.stdout.splitlines() if line.startswith('{"peer"')]
    return results[-1] if results else {"error": " ".join(done.stderr.strip().splitlines()[-1:])[:60] or "no result"}


def median(results):
    """One result, with the median of the times of several."""
    keys = [key for key in ("first_round_s", "round_s") if all(result.get(key) for result in results)]
    return results[0] | {key: statistics.median(result[key] for result in results) for key in keys}


def row(workload, system, result, central):
    def cell(value, form):
        return "-" if value is None else format(value, form)

    seconds = result.get("round_s")
    cells = [
        cell(result.get("first_round_s"), ".2f"),
        cell(seconds, ".3f"),
        cell(seconds / central if seconds and central else None, ".2f"),
        cell(result.get("peak_rss_mb"), ","),
        result.get("error") or cell(result.get("loss_last"), ".4f"),
    ]
    return f"| {' | '.join([f'`{workload}`', system, *cells])} |"


def main():
    cli = argparse.ArgumentParser(description=__doc__)
    cli.add_argument("--workloads", nargs="+", choices=list(WORKLOADS), default=list(WORKLOADS))
    cli.add_argument("--systems", nargs="+", choices=list(SYSTEMS), default=list(SYSTEMS))
    cli.add_argument("--rounds", type=int, default=6)
    cli.add_argument("--repeats", type=int, default=3, help="of keras_fed and central, which take turns")
    cli.add_argument("--max-seconds", type=float, default=60, help="after which a run is stopped")
    args = cli.parse_args()

    print("| workload | system | first round, s | round, s | round / central | peak MB | final loss |")
    print("|---|---|--:|--:|--:|--:|--:|", flush=True)
    disagreements = []
    for workload in args.workloads:
        peers = [s for s in args.systems if command(s) and workload in ONLY.get(s, WORKLOADS)]
        runs = {}
        for system in ["keras_fed", "central"] * args.repeats + [s for s in peers if s not in ("keras_fed", "central")]:
            runs.setdefault(system, []).append(measure(system, workload, args.rounds, args.max_seconds))
        results = {system: median(repeats) for system, repeats in runs.items()}
        ours = results["keras_fed"].get("loss_last")
        for system, result in results.items():
            print(row(workload, system, result, results["central"].get("round_s")), flush=True)
            loss = result.get("loss_last")
            comparable = system != "central" and workload not in INEXACT
            if ours is None or (comparable and loss and abs(loss - ours) > LOSS_TOLERANCE * ours):
                disagreements.append(f"{system} on {workload}")
    if disagreements:
        sys.exit(f"The final loss does not agree with that of keras_fed: {', '.join(disagreements)}.")


if __name__ == "__main__":
    main()
