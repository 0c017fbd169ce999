"""What every peer script shares: arguments, initial weights, batches and the measurements."""

import argparse
import atexit
import json
import os
import pathlib
import resource
import statistics
import sys
import threading
import time
import zlib

import numpy as np
import psutil
import scipy.sparse

sys.path.insert(0, str(pathlib.Path(__file__).resolve().parent.parent))
os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")

import contextlib

from workloads import WORKLOADS


def parser(names=tuple(WORKLOADS)):
    cli = argparse.ArgumentParser(description=sys.modules["__main__"].__doc__)
    cli.add_argument("workload", choices=names)
    cli.add_argument("--rows", type=int, default=1_000_000, help="table size, for clicks")
    cli.add_argument("--rounds", type=int, default=4)
    cli.add_argument("--max-seconds", type=float, default=float("inf"), help="stop and report after this")
    cli.add_argument("--max-gib", type=float, default=14, help="stop and report above this")
    return cli


def load(name, rows):
    return WORKLOADS[name](rows) if name == "clicks" else WORKLOADS[name]()


def initial(kind, shape):
    """A random weight that is the same in Keras 2, Keras 3 and JAX, so that losses can be compared."""
    limit = 0.05 if kind == "embeddings" else (6 / (np.prod(shape[:-2]) * sum(shape[-2:]))) ** 0.5
    values = np.random.default_rng([zlib.crc32(kind.encode()), *shape]).random(shape, "float32")
    values -= 0.5
    values *= 2 * float(limit)
    return values


def build(workload):
    """The workload's model, its random weights replaced by `initial` ones."""
    model = workload.build()
    for weight in model.weights:
        kind = weight.name.split("/")[-1].split(":")[0]
        if kind != "bias" and len(weight.shape) > 1 and tuple(weight.shape) != (1, 1):  # others start at a constant
            weight.assign(initial(kind, tuple(weight.shape)))
    return model


def padded(sequences):
    width = max(map(len, sequences))
    return np.stack([np.pad(row, (0, width - len(row))) for row in sequences])


def tensors(x):
    """Features as tensors of Keras's backend. A SciPy matrix stays sparse; a list of sequences is padded."""
    import keras

    x = padded(x) if isinstance(x, list) else x
    if keras.backend.backend() != "tensorflow":
        if scipy.sparse.issparse(x):
            from jax.experimental import sparse

            return sparse.BCOO.from_scipy_sparse(x)
        return keras.tree.map_structure(keras.ops.convert_to_tensor, x)
    import tensorflow as tf

    if scipy.sparse.issparse(x):
        x = x.tocoo()
        return tf.SparseTensor(np.c_[x.row, x.col].astype("int64"), x.data, x.shape)
    return tf.nest.map_structure(tf.constant, x)


def batches(workload, client):
    """One client's (x, y) batches as tensors, in order."""
    return _batches(*workload.clients[client], workload.batch_size)


def _batches(x, y, size):
    cuts = [slice(start, start + size) for start in range(0, len(y), size)]
    take = (lambda at: {k: v[at] for k, v in x.items()}) if isinstance(x, dict) else x.__getitem__
    return [(tensors(take(at)), tensors(y[at])) for at in cuts]


def dataset(workload, client):
    """The same batches as a serializable `tf.data.Dataset`."""
    import tensorflow as tf

    x, y = workload.clients[client]
    if isinstance(x, list):
        ragged = tf.RaggedTensor.from_row_lengths(np.concatenate(x), [len(row) for row in x])
        return (
            tf.data.Dataset.from_tensor_slices((ragged, y))
            .batch(workload.batch_size)
            .map(lambda x, y: (x.to_tensor(), y))
        )
    return tf.data.Dataset.from_tensor_slices((tensors(x), y)).batch(workload.batch_size)


def sampled(workload, rounds):
    """Every client that the first `rounds` rounds use."""
    return sorted({client for index in range(rounds) for client in workload.cohort(index)})


def probe_loss(workload, model, weights=None):
    """The mean loss of a Keras model on the examples of the first cohort."""
    import keras

    if weights is not None:
        model.set_weights(weights)
    loss = keras.losses.get(workload.loss)
    if workload.name == "speeches" and keras.backend.backend() == "tensorflow":  # an eager GRU is slow
        import tensorflow as tf

        model = tf.function(model, input_signature=[tf.TensorSpec((None, None), tf.int32)])
    every, is_torch = _batches(*first_cohort(workload), 512), keras.backend.backend() == "torch"
    return float(
        np.concatenate(
            [np.ravel(loss(y, model(x)).tolist() if is_torch else loss(y, model(x))) for x, y in every]
        ).mean()
    )


def first_cohort(workload):
    """The features and the labels of all examples of the first cohort."""

    def joined(parts):
        if isinstance(parts[0], dict):
            return {name: joined([part[name] for part in parts]) for name in parts[0]}
        if isinstance(parts[0], list):
            return [row for part in parts for row in part]
        return scipy.sparse.vstack(parts, "csr") if scipy.sparse.issparse(parts[0]) else np.concatenate(parts)

    return map(joined, zip(*(workload.clients[client] for client in workload.cohort(0)), strict=True))


class Meter:
    """Times rounds, watches the memory of this process tree and prints the result."""

    def __init__(self, peer, args):
        self.peer, self.args = peer, args
        self.seconds, self.losses, self.peak = [], [], 0
        threading.Thread(target=self._watch, daemon=True).start()
        # TFF leaves its worker process running when Python exits.
        atexit.register(lambda: _alive(psutil.Process.kill, psutil.Process().children(recursive=True)))

    def start(self):
        self.began = time.perf_counter()

    def lap(self, loss):
        """Ends a round and starts the next. `loss()` runs off the clock, in the first and last."""
        self.seconds.append(time.perf_counter() - self.began)
        print(f"round {len(self.seconds)}: {self.seconds[-1]:.3f} s", file=sys.stderr, flush=True)
        if len(self.seconds) in (1, self.args.rounds):
            self.losses.append(round(float(loss()), 6))
        self.start()

    def report(self, **extra):
        own = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
        print(
            json.dumps(
                {
                    "peer": self.peer,
                    "workload": self.args.workload,
                    "first_round_s": round(self.seconds[0], 3) if self.seconds else None,
                    "round_s": round(statistics.median(self.seconds[1:]), 4) if self.seconds[1:] else None,
                    "peak_rss_mb": max(self.peak, own) >> 20,
                    "loss_first": self.losses[0] if self.losses else None,
                    "loss_last": self.losses[-1] if self.losses and len(self.seconds) == self.args.rounds else None,
                    **extra,
                }
            ),
            flush=True,
        )

    def _watch(self):
        me, deadline = psutil.Process(), time.monotonic() + self.args.max_seconds
        while True:
            time.sleep(0.2)
            children = me.children(recursive=True)
            self.peak = max(self.peak, sum(_alive(lambda p: p.memory_info().rss, [me, *children])))
            full = self.peak > self.args.max_gib * 2**30
            if full or time.monotonic() > deadline:
                _alive(psutil.Process.kill, children)
                limit = f"{self.args.max_gib:g} GiB" if full else f"{self.args.max_seconds:g} s"
                self.report(error=f"stopped at {limit}, with {len(self.seconds)} of {self.args.rounds} rounds done")
                os._exit(1)


def _alive(action, processes):
    results = []
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            results.append(action(process))
    return results
