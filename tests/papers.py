"""Federated methods as their papers state them, in NumPy, for one small model. It shares no code with keras_fed.

The model predicts `table[id] + w * x`. Its weights are one vector here: the table's rows, then `w`.
"""

import keras
import numpy as np

ROWS, RATE, BATCH = 12, 0.1, 2
SIZES = 1, 4, 7, 3, 10
COHORTS = [0, 1, 2], [1, 4], [2, 3, 4], [0, 1, 3]  # some clients come back after a gap
FIT = {"rounds": len(COHORTS), "client_sampler": lambda i, _: COHORTS[i], "batch_size": BATCH, "shuffle": False}
START = np.linspace(-0.5, 0.5, ROWS + 1)


def model(optimizer=None, **settings):
    ids, x = keras.Input((), dtype="int32", name="id"), keras.Input((1,), name="x")
    table, dense = keras.layers.Embedding(ROWS, 1, name="table"), keras.layers.Dense(1, use_bias=False, name="dense")
    built = keras.Model({"id": ids, "x": x}, table(ids) + dense(x))
    table.set_weights([START[:-1, None]])
    dense.set_weights([START[-1:, None]])
    built.compile(optimizer or keras.optimizers.SGD(RATE), "mse", **settings)
    return built


def vector(built):
    return np.concatenate([built.get_layer(name).get_weights()[0].ravel() for name in ("table", "dense")])


def clients():
    """Rows from 10 on are never read."""
    rng = np.random.default_rng(0)
    return {
        i: (
            {"id": rng.integers(i, i + 6, n).astype("int32"), "x": rng.normal(size=(n, 1)).astype("float32")},
            rng.normal(i, size=(n, 1)).astype("float32"),
        )
        for i, n in enumerate(SIZES)
    }


def read_by(client):
    """Which entries of the vector the client reads."""
    return np.append(np.isin(np.arange(ROWS), clients()[client][0]["id"]), True)


def local_sgd(weights, client, correct=lambda w: 0, momentum=0.0, nesterov=False, decay=0.0):
    """The client's change, and how far its steps would have gone on a constant gradient of 1 at the rate 1."""
    x, y = clients()[client]
    features = np.column_stack([np.eye(ROWS)[x["id"]], x["x"]])
    w, velocity, unit_velocity, reach = weights.copy(), 0, 0, 0
    for at in (slice(start, start + BATCH) for start in range(0, len(y), BATCH)):
        gradient = 2 * features[at].T @ (features[at] @ w - y[at, 0]) / len(y[at]) + correct(w)
        velocity, unit_velocity = momentum * velocity + gradient, momentum * unit_velocity + 1
        w = w * (1 - RATE * decay) - RATE * (gradient + momentum * velocity if nesterov else velocity)
        reach += 1 + momentum * unit_velocity if nesterov else unit_velocity
    return w - weights, reach


def shares(cohort):
    return np.take(SIZES, cohort) / np.take(SIZES, cohort).sum()


def rounds(
    aggregate=lambda changes, cohort: shares(cohort) @ changes, send=lambda change, *_: change, cohorts=COHORTS, **sgd
):
    """FedAvg, with `send(change, client, round)` on each client and `aggregate(changes, cohort)` on the server."""
    x = START.copy()
    for index, cohort in enumerate(cohorts):
        x = x + aggregate(np.array([send(local_sgd(x, i, **sgd)[0], i, index) for i in cohort]), cohort)
    return x
