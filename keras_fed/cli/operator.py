"""`keras-fed status` and `keras-fed stop`, which call a store with an operator's token."""

import argparse
import collections
import json
import os
from collections.abc import Iterator, Mapping
from typing import Any

from keras_fed.core import store_client, token_file
from keras_fed.errors import ArgumentError, EngineError, gist, require
from keras_fed.plumbing.terminal import plain, table

TOKEN_VARIABLE = "KERAS_FED_OPERATOR_TOKEN"
_RUNS = _EVENTS = 10  # that are printed
_SITES = 50


def status(given: argparse.Namespace) -> None:
    found = _call(given, "GET", "status")
    print(json.dumps(found, indent=1) if given.json else "\n\n".join(_sections(found)))


def stop(given: argparse.Namespace) -> None:
    print(plain(_call(given, "POST", "stop")["message"]))


def _call(given: argparse.Namespace, method: str, path: str) -> Any:
    token = token_file.read_token(given.token_file) if given.token_file else os.environ.get(TOKEN_VARIABLE)
    if not token:
        raise ArgumentError(f"This needs an operator's token. Pass --token-file, or set {TOKEN_VARIABLE}.")
    with store_client.connect(given.url, "", token, given.cafile, given.insecure) as client:
        try:
            response = client.request(method, path)
            answer = response.json()
            problem = None if response.status_code == 200 else answer["message"]
        except require("httpx", "deploy", "Connecting to a store").TransportError as error:
            problem = f"{gist(error)}. Check the address and --cafile, and that the coordinator's script is running."
        except (ValueError, LookupError, TypeError):
            problem = f"Something other than a store answered, with status {response.status_code}."
    if problem is not None:
        raise EngineError(f"{given.url}: {plain(problem)}")
    return answer


def _sections(status: Mapping[str, Any]) -> Iterator[str]:
    runs, sites = status["runs"], status["sites"]
    now = "No run is training."
    for run in (run for run in runs if run["state"] == "training"):
        now = f"Run {run['name'] or run['id']!r} has done {run['round']} of {run['last_round']} rounds."
    stop = f" {status['stopped_by']} has asked it to stop." if status["stopped_by"] else ""
    yield plain(f"{status['study']}: {now}{stop}")
    if waiting := status["waiting"][:_SITES]:
        yield table(["waits for", "seconds", "why"], ([w["client"], round(w["seconds"]), w["why"]] for w in waiting))
    counts = collections.Counter(site["state"] for site in sites)
    sites = sorted(sites, key=lambda site: not site["why"])  # those in trouble come first
    rows = [_site(site, status["time"]) for site in sites[:_SITES]]
    yield table(["site", "state", "approval", "done", "failed", "heard", "why"], rows)
    if len(sites) > _SITES:
        yield f"In all: {', '.join(f'{count:,} {plain(state)}' for state, count in counts.items())}. --json lists each."
    if runs:
        yield table(["run", "state", "rounds", "last metrics"], map(_run, runs[:_RUNS]))
    events = reversed(status["events"][:_EVENTS])
    yield table(["time (UTC)", "event"], ([event["time"][:19].replace("T", " "), event["message"]] for event in events))


def _site(site: Mapping[str, Any], now: float) -> list[Any]:
    heard = "never" if site["last_heard"] is None else f"{max(now - site['last_heard'], 0):.0f} s ago"
    counts = site["rounds_done"], site["rounds_failed"]
    return [site["client"], site["state"], site["approval"], *counts, heard, site["why"] or site["last_failure"]]


def _run(run: Mapping[str, Any]) -> list[Any]:
    metrics = {k: v for k, v in run["metrics"].items() if "num_" not in k and not k.endswith("load_bytes")}
    last = ", ".join(f"{name} {value:.4g}" for name, value in metrics.items())
    return [run["name"] or run["id"], run["state"], run["round"], last]
