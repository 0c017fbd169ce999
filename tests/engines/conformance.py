"""The runs on which every engine must equal the local one, in its weights and in its history, name by name."""

import dataclasses
from collections.abc import Callable

import keras
import numpy as np
import pandas as pd

import keras_fed as kf
from keras_fed.updates import Clip, GaussianNoise, Quantize, TopK
from tests import methods
from tests.engines.agreement import agrees
from tests.models import compiled, id_clients, pooled, sgd


def table_model(**optimizer):
    return pooled(optimizer=sgd(**optimizer)), dict(zip("abc", id_clients((3, 8, 9)), strict=True))


def frames():
    """Each client has the columns in an order of its own."""
    rng, model = np.random.default_rng(0), compiled(keras.Sequential([keras.Input((3,)), keras.layers.Dense(1)]))
    orders = {"a": "uvw", "b": "wuv", "c": "vwu"}
    return model, {
        c: (pd.DataFrame(rng.normal(size=(5, 3)), columns=list(o)), rng.normal(size=5)) for c, o in orders.items()
    }


class Statistics(kf.callbacks.Callback):
    def transform_metrics(self, metrics, context):
        both = context.updates.join(context.clients["loss"]).sort_index()
        return {**metrics, **{f"{name}s": column.to_numpy() for name, column in both.items()}}


@dataclasses.dataclass(frozen=True)
class Scenario:
    options: Callable[[], dict]
    make: Callable[[], tuple] = table_model
    fit: dict = dataclasses.field(default_factory=lambda: {"rounds": 3, "clients_per_round": 2})
    refused_by_tff: str | None = None


SCENARIOS = {
    "scaffold": Scenario(lambda: {"algorithm": kf.algorithms.Scaffold()}, refused_by_tff="Scaffold"),
    "sparse scaffold with local weights and top-k": Scenario(
        lambda: {
            "algorithm": kf.algorithms.Scaffold(False),
            "local_weights": "table",
            "update_transforms": [TopK(0.5)],
        },
        refused_by_tff="local_weights",
    ),
    "fednova with decay under the row mean": Scenario(
        lambda: {"algorithm": kf.algorithms.FedNova(), "aggregation": "row_mean"},
        lambda: table_model(momentum=0.5, weight_decay=0.2),
        refused_by_tff="FedNova",
    ),
    "all transforms": Scenario(
        lambda: {
            "update_transforms": [Clip(0.1), GaussianNoise(0.01), TopK(0.4), Quantize(4)],
            "aggregation": "row_mean",
        }
    ),
    "krum": Scenario(
        lambda: {
            "aggregation": kf.aggregation.Clipped(kf.aggregation.Krum(0, keep=2), 0.1),
            "algorithm": kf.algorithms.FedProx(0.1),
        },
        fit={"callbacks": [Statistics()]},
    ),
    "median": Scenario(lambda: {"aggregation": "median"}, lambda: table_model(weight_decay=0.2), {}),
    "geometric median": Scenario(
        lambda: {"aggregation": kf.aggregation.GeometricMedian()}, lambda: table_model(weight_decay=0.2), {}
    ),
    "own algorithm and rule": Scenario(
        lambda: {"algorithm": methods.FedDyn(0.3), "aggregation": methods.Shortest()}, refused_by_tff="FedDyn"
    ),
    "own transforms and aggregator": Scenario(
        lambda: {
            "algorithm": methods.Damped(),
            "update_transforms": [methods.flip_a, methods.Signs()],
            "aggregation": methods.Slowing(),
        }
    ),
    "privacy": Scenario(
        lambda: {
            "privacy": kf.privacy.GaussianDP(0.05, 0.5, 1e-3, key=bytes(range(32))),
            "update_transforms": [Quantize()],
        },
        fit={},
    ),
    "adaptive clipping of selected rows": Scenario(
        lambda: {
            "privacy": kf.privacy.GaussianDP(
                kf.privacy.AdaptiveClip(count_stddev=1.0),
                0.5,
                1e-3,
                key=bytes(range(32)),
                select_rows=kf.privacy.RowSelection(0.05),
            )
        },
        fit={"rounds": 2},
    ),
    "stragglers' epochs": Scenario(dict, fit={"rounds": 2, "local_epochs": lambda r, c: 1 + (r + ord(c)) % 3}),
    "stragglers' full-batch steps": Scenario(
        dict, fit={"rounds": 2, "local_steps": lambda r, c: 1 + (r + ord(c)) % 3, "batch_size": "all"}
    ),
    "columns by name": Scenario(dict, frames, {"callbacks": [Statistics()]}),
}


def conforms(engine, name, clients=None):
    scenario = SCENARIOS[name]
    return agrees(engine, scenario.make, options=scenario.options, fit=scenario.fit, clients=clients)
