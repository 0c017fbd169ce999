"""What an operator sees of a store: one JSON object for the page and the command, and the same for Prometheus."""

from __future__ import annotations

import collections
import dataclasses
import time
from collections.abc import Callable, Iterator
from typing import Any

from prometheus_client import CollectorRegistry, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from keras_fed.engines.http.store import status
from keras_fed.engines.http.store.task_queue import TaskQueue

_RUNS, _DRAWN_RUNS, _POINTS = 100, 10, 400  # the most that are listed, that are drawn, and on one curve


@dataclasses.dataclass(eq=False)
class StudyView(Collector):
    """Reads the state of a store. `with_token` returns the clients that have a token."""

    task_queue: TaskQueue
    with_token: Callable[[], set[str]]

    def snapshot(self, metric: str | None = None) -> dict[str, Any]:
        """Returns the status, with the newest runs and events first, and with the curves of one metric."""
        study, statuses = self.task_queue.study, self.task_queue.statuses(self.with_token())
        sites = [
            {"client": client, "state": record.state, "why": record.why, "last_heard": record.heard}
            | {name: getattr(record, name) for name in status.RECORDED}
            for client, record in statuses.items()
        ]
        waiting = [
            {"client": client, "why": record.awaited, "seconds": record.awaited_seconds}
            for client, record in statuses.items()
            if record.awaited
        ]
        with study.lock:
            runs = list(reversed(study.runs.values()))[:_RUNS]
            curves = [
                {"run": run.id, "metric": name, "rounds": _thinned(rounds), "values": _thinned(values)}
                for run in runs[:_DRAWN_RUNS]
                for name, (rounds, values) in run.curves.items()
                if metric is not None and name in (metric, f"val_{metric}")
            ]
            return {
                "time": time.time(),
                "study": study.folder and study.folder.resolve().name,
                "stopped_by": study.stopped_by,
                "waiting": waiting,
                "sites": sites,
                "runs": [run.outline() for run in runs],
                "curves": curves,
                "events": list(reversed(study.recent)),
            }

    def prometheus(self) -> bytes:
        registry = CollectorRegistry()
        registry.register(self)
        return generate_latest(registry)

    def collect(self) -> Iterator[Metric]:
        now, of_run = self.snapshot(), ["run", "name"]
        sites = GaugeMetricFamily("keras_fed_sites", "The sites in each state.", labels=["state"])
        counts = collections.Counter(site["state"] for site in now["sites"])
        for state in status.STATES:
            sites.add_metric([state], counts[state])
        waited = max((each["seconds"] for each in now["waiting"]), default=0)
        yield sites
        yield GaugeMetricFamily("keras_fed_awaited_sites", "The sites that the run waits for.", len(now["waiting"]))
        yield GaugeMetricFamily("keras_fed_waited_seconds", "How long it has waited for them.", waited)

        rounds = CounterMetricFamily("keras_fed_site_rounds", "A site's rounds.", labels=["client", "outcome"])
        heard = GaugeMetricFamily("keras_fed_site_silent_seconds", "Since its last request.", labels=["client"])
        for site in now["sites"]:
            for outcome in "done", "failed":
                rounds.add_metric([site["client"], outcome], site[f"rounds_{outcome}"])
            if site["last_heard"] is not None:
                heard.add_metric([site["client"]], now["time"] - site["last_heard"])
        yield from (rounds, heard)

        training = GaugeMetricFamily("keras_fed_run_training", "1 while a run is in a fit.", labels=of_run)
        done = GaugeMetricFamily("keras_fed_run_rounds", "The rounds that a run has completed.", labels=of_run)
        took = GaugeMetricFamily("keras_fed_run_round_seconds", "How long its last round took.", labels=of_run)
        last = GaugeMetricFamily("keras_fed_run_metric", "The last value of a metric.", labels=[*of_run, "metric"])
        for run in now["runs"][:_DRAWN_RUNS]:
            labels = [run["id"], run["name"] or ""]
            training.add_metric(labels, run["state"] == "training")
            done.add_metric(labels, run["round"])
            if run["round_seconds"] is not None:
                took.add_metric(labels, run["round_seconds"])
            for name, value in run["metrics"].items():
                last.add_metric([*labels, name], value)
        yield from (training, done, took, last)


def _thinned(points: list[Any]) -> list[Any]:
    """Returns evenly spaced points of a curve, with its last. A longer curve keeps those that it had, or half."""
    step = 1 << ((len(points) - 1) // _POINTS).bit_length()
    return points[:-1:step] + points[-1:]
