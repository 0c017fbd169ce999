"""Sites whose Keras runs on another backend than the server's."""

import concurrent.futures
import sys

import keras
import numpy as np
import pytest

import keras_fed as kf
from keras_fed.engines.http.protocol import backend_facts
from keras_fed.engines.http.worker import other_backend
from keras_fed.errors import EngineError, RoundError
from keras_fed.updates import GaussianNoise, TopK
from tests import methods, processes, reference
from tests.engines.agreement import Anneal, Scaled, agrees
from tests.engines.conformance import conforms, table_model
from tests.engines.http.stores import serving
from tests.frameworks import BACKEND
from tests.models import QUIET, id_clients, keras3_only, pooled, sgd
from tests.tiers import quick

pytestmark = keras3_only
CLIENTS = dict(zip("abc", id_clients(), strict=True))
BACKENDS = dict(zip("abc", ("tensorflow", "jax", "torch"), strict=True))


def secure():
    return {"secure": kf.privacy.SecureAggregation(min_readers=2)}


def varied():
    """Has a weight of Keras's type "int", metrics with much state, and a variable that is no weight."""
    scale = keras.layers.Normalization()
    scale.adapt(np.arange(12, dtype="float32").reshape(3, 4) / 5)
    metrics = ["mae", keras.metrics.R2Score()]
    return pooled(
        scale, keras.layers.BatchNormalization(), optimizer=sgd(0.01), loss=Scaled(), metrics=metrics
    ), CLIENTS


def site(url, client, *tokens):
    for make, token in zip((table_model, varied), tokens, strict=True):
        options = {"seed": 0, "verbose": 0, "custom_objects": methods.BY_NAME, "final_weights": make is varied}
        model = kf.run_worker(url.split()[make is varied], make()[0], CLIENTS[client], token=token, **options)
    assert ("tensorflow" in sys.modules) == (BACKEND == "tensorflow")
    print(float(sum(np.abs(weight).sum() for weight in reference.weights(model))))


@pytest.mark.slow
def test_sites_on_three_backends_give_the_local_engines_weights(tmp_path):
    for backend in BACKENDS.values():
        processes.python_for(backend)
    (tmp_path / "second").mkdir()
    with concurrent.futures.ThreadPoolExecutor(3) as pool:
        with serving(tmp_path / "second", deadline=200, lease=200) as second:
            with serving(tmp_path, deadline=200, lease=200) as first:
                urls, tokens = f"{first.url} {second.url}", {c: (first.issued[c], second.issued[c]) for c in CLIENTS}
                sites = [
                    pool.submit(processes.run, site, urls, c, *tokens[c], backend=b, timeout=500)
                    for c, b in BACKENDS.items()
                ]
                clients = first.clients(3, timeout=200)
                for name in "sparse scaffold with local weights and top-k", "fednova with decay under the row mean":
                    conforms(first, name, clients)
                agrees(first, table_model, options=secure, clients=clients)
            fed = agrees(
                second, varied, fit={"callbacks": [Anneal()]}, clients=second.clients(3, timeout=200), tolerance=1e-4
            )
        total = sum(np.abs(weight).sum() for weight in reference.weights(fed.model))
        assert [float(each.result()) for each in sites] == pytest.approx([total] * 3)


# In the rest, the server only claims another backend. The plans differ because one side's step runs eagerly, or
# also uses its table whole.


class Opaque(keras.layers.Layer):
    """Changes nothing. But once it has `whole`, it reads every row of that table, so that no analysis finds one."""

    whole = None

    def call(self, x):
        return x if self.whole is None else x + 0 * keras.ops.max(self.whole())


def model_of(kind, **optimizer):
    scale = keras.layers.Normalization()
    scale.adapt(np.arange(12, dtype="float32").reshape(3, 4) / 5)
    model = pooled(scale, last := Opaque(), optimizer=sgd(**optimizer), run_eagerly=kind != "sparse")
    last.whole = (lambda: model.layers[0].embeddings) if kind == "opaque" else None
    return model


@pytest.fixture
def elsewhere(monkeypatch):
    facts = backend_facts.of
    monkeypatch.setattr(backend_facts, "of", lambda program: facts(program) | {"name": "another"})


OPTIONS = {
    "plain": dict,
    "row mean": lambda: {"aggregation": "row_mean"},
    "heat": lambda: {"aggregation": "heat_corrected"},
    "transforms": lambda: {"update_transforms": [GaussianNoise(0.01), TopK(0.4)]},
    "secure": secure,
    "secure sum": lambda: {"secure": kf.privacy.SecureAggregation(min_readers=1)},
}
CASES = [
    *((server, worker, "plain") for server, worker in (("sparse", "opaque"), ("opaque", "sparse"))),
    *(("sparse", "eager", name) for name in ("row mean", "heat", "transforms", "secure")),
    *(("eager", "sparse", name) for name in ("row mean", "secure")),
    *(("opaque", "sparse", name) for name in ("transforms", "secure sum")),
]


@pytest.mark.parametrize("case", quick(CASES, *CASES[:2]), ids=" ".join)
def test_a_table_may_be_sparse_on_one_side_only(tmp_path, elsewhere, case):
    server, worker, options = case
    with serving(tmp_path, {client: (model_of(worker), data, {}) for client, data in CLIENTS.items()}) as store:
        fed = agrees(
            store,
            lambda: (model_of(server, weight_decay=0.2), CLIENTS),
            options=OPTIONS[options],
            apart=("download_bytes", "upload_bytes") if "opaque" in case else (),
            clients=store.clients(3),
        )
        assert fed.plan[0].sparse == (server == "sparse")
        assert np.isfinite(fed.evaluate(store.clients(), verbose=0)["loss"])


def test_a_site_that_cannot_tell_its_rows_is_refused_where_they_count(tmp_path, elsewhere):
    with serving(tmp_path) as store:
        worker = store.start("a", model_of("opaque"), CLIENTS["a"])
        fed = kf.FederatedModel.from_keras(model_of("sparse"), engine=store, aggregation="row_mean")
        message = r"goes by the rows of '.*table/embeddings' that a client reads.*KERAS_BACKEND=another"
        with pytest.raises(RoundError, match=message):
            fed.fit(store.clients(), **QUIET)
        with pytest.raises(EngineError, match=message):
            worker.result()
    assert fed.round == 0


def test_the_plain_numbers_of_a_step_are_matched_by_name():
    ours, theirs = [["a", []], ["b", [2]]], [["b", [2]], ["a", []]]
    assert other_backend._order(ours, theirs, 5).tolist() == [0, 1, 3, 4, 2]
