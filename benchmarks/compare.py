"""Prints keras_fed, plain Keras and every installed peer side by side, from one run. Needs an idle machine."""

import argparse
import json
import pathlib
import statistics
import subprocess
import sys

from workloads import FOR_CPU, WORKLOADS

HERE = pathlib.Path(__file__).resolve().parent
# The script, the environment and any options of each system. On TensorFlow, ours and Keras run in the current one.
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
    "keras_fed on JAX": ("ours", "jax"),
    "keras_fed on PyTorch": ("ours", "torch"),
    "central on PyTorch": ("central_torch", "torch"),
    "pfl on PyTorch": ("pfl_torch_peer", "torch"),
}
SMALL = ("ratings", "clicks", "bags", "speeches", "fashion", "fashion_cnn")
ONLY = dict.fromkeys(["Keras loop", "Flower", "TFF", "keras_fed on TFF"], SMALL)
ONLY |= {"TFF, sparse by hand": ("clicks",), "pfl on PyTorch": ("clicks", "cifar", "resnet", "next_word")}
# FedJAX and Keras on PyTorch have no sparse inputs.
ONLY |= dict.fromkeys(["FedJAX", "keras_fed on PyTorch", "central on PyTorch"], WORKLOADS.keys() - {"bags"})
# Systems differ on these in dropout's draws, or in the optimizer's state and the statistics that they carry over.
INEXACT = ("ranking", "attention", "residual", "cifar")
OWN_WEIGHTS = [("pfl on PyTorch", "resnet"), ("pfl on PyTorch", "next_word")]  # which start from PyTorch's initializers
# Ray and TFF open ports, so they get a network with nothing but loopback.
CONFINED = ["unshare", "--map-root-user", "--net", "sh", "-c", 'ip link set lo up && exec "$@"', "sh"]
LOSS_TOLERANCE = 0.02  # rounding differs between systems, and hundreds of steps through ReLUs amplify it


def command(system):
    """None if the system is not installed."""
    script, environment, *options = SYSTEMS[system]
    python = pathlib.Path(sys.executable) if environment is None else HERE.parent / f".venv-{environment}/bin/python"
    prefix = CONFINED if environment in ("flower", "tff") else []
    prefix = [*prefix, "env", f"KERAS_BACKEND={environment if environment in ('jax', 'torch') else 'tensorflow'}"]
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


def row(workload, system, result, base):
    def cell(value, form):
        return "-" if value is None else format(value, form)

    seconds = result.get("round_s")
    cells = [
        cell(result.get("first_round_s"), ".2f"),
        cell(seconds, ".3f"),
        cell(seconds / base if seconds and base else None, ".2f"),
        cell(result.get("peak_rss_mb"), ","),
        result.get("error") or cell(result.get("loss_last"), ".4f"),
    ]
    return f"| {' | '.join([f'`{workload}`', system, *cells])} |"


def main():
    cli = argparse.ArgumentParser(description=__doc__)
    cli.add_argument("--workloads", nargs="+", choices=list(WORKLOADS), default=FOR_CPU)
    cli.add_argument("--systems", nargs="+", choices=list(SYSTEMS), default=list(SYSTEMS))
    cli.add_argument("--rounds", type=int, default=6)
    cli.add_argument("--repeats", type=int, default=3, help="of keras_fed and the base, which take turns")
    cli.add_argument("--base", choices=list(SYSTEMS), default="central", help="whose time the others' is divided by")
    cli.add_argument("--max-seconds", type=float, default=60, help="after which a run is stopped")
    args = cli.parse_args()

    print(f"| workload | system | first round, s | round, s | round / {args.base} | peak MB | final loss |")
    print("|---|---|--:|--:|--:|--:|--:|", flush=True)
    disagreements = []
    for workload in args.workloads:
        able = [
            s for s in dict.fromkeys([*args.systems, args.base]) if command(s) and workload in ONLY.get(s, WORKLOADS)
        ]
        repeated, runs = [s for s in able if s.startswith("keras_fed") or s == args.base], {}
        for system in repeated * args.repeats + [s for s in able if s not in repeated]:
            runs.setdefault(system, []).append(measure(system, workload, args.rounds, args.max_seconds))
        results = {system: median(repeats) for system, repeats in runs.items()}
        ours = next((result.get("loss_last") for s, result in results.items() if s.startswith("keras_fed")), None)
        for system, result in results.items():
            print(row(workload, system, result, results.get(args.base, {}).get("round_s")), flush=True)
            loss = result.get("loss_last")
            comparable = not (system.startswith("central") or workload in INEXACT or (system, workload) in OWN_WEIGHTS)
            has_failed = system.startswith("keras_fed") and loss is None
            if has_failed or (comparable and ours and loss and abs(loss - ours) > LOSS_TOLERANCE * ours):
                disagreements.append(f"{system} on {workload}")
    if disagreements:
        sys.exit(f"The final loss does not agree with that of keras_fed: {', '.join(disagreements)}.")


if __name__ == "__main__":
    main()
