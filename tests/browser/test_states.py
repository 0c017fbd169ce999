"""What a page keeps in IndexedDB."""

import json

import numpy as np
import pytest

import keras_fed as kf
from tests.browser import nets
from tests.models import QUIET

pytestmark = pytest.mark.slow

# Runs `act` on the object store as format 1 made it, and resolves to the result of the request that it returns.
IN_STORE = """(act) => new Promise((resolve) => {
  const opening = indexedDB.open("keras-fed", 1);
  opening.onupgradeneeded = () => opening.result.createObjectStore("states");
  opening.onsuccess = () => {
    const transaction = opening.result.transaction("states", "readwrite");
    const request = act(transaction.objectStore("states"));
    transaction.oncomplete = () => (opening.result.close(), resolve(request.result));
  };
})"""

# A record as commit c1aa148 wrote it for `nets.table`: the layer `out`, and `users` times 3 but for row 2.
FORMAT_1 = """{ VERSION: {
  whole: { "weight.3": { shape: [1, 1], values: Float32Array.of(2) },
           "weight.4": { shape: [1], values: Float32Array.of(-0.5) } },
  tables: { 0: { rows: new Map([[2, Float32Array.of(1, 2, 3, 4)]]), scale: 3 } },
} }"""


def test_each_run_has_its_own_local_weights_a_record_of_format_1_opens_whole_and_a_loss_is_told(site):
    data = nets.table()[1](np.random.default_rng(0), 12)
    assert 2 in data[0]["user"]

    def run(model, **options):
        return kf.FederatedModel.from_keras(model, local_weights=["users", "out"], **options)

    def losses(fed, clients):
        return fed.fit(clients, **QUIET).history["loss"]

    with site.serving() as store:
        page, pairs = site.start(store, "keeper", data), []
        for _ in range(2):
            model, twin = nets.table()[0], nets.table()[0]
            twin.set_weights(model.get_weights())
            pairs.append((run(model, engine=store), run(twin)))
        first, expected = pairs[0]
        for fed, local in [*pairs, pairs[0]]:
            assert losses(fed, store.clients()) == pytest.approx(losses(local, {"keeper": data}), rel=1e-5)

        key, old_key = (json.dumps(f'["{name}","keeper"]') for name in (first.run_id, store.url))
        versions = page.evaluate(f"({IN_STORE})((store) => store.get({key})).then(Object.keys)")
        record = "{" + ",".join(f"...{FORMAT_1.replace('VERSION', repr(version))}" for version in versions) + "}"
        page.evaluate(f"({IN_STORE})((store) => (store.delete({key}), store.put({record}, {old_key})))")
        users = 3 * expected.model.get_layer("users").get_weights()[0]
        users[2] = 1, 2, 3, 4
        expected.set_local_weights("keeper", [users, np.array([[2.0]]), np.array([-0.5])])
        for fed, local in pairs[1], pairs[0], pairs[0]:
            assert losses(fed, store.clients()) == pytest.approx(losses(local, {"keeper": data}), rel=1e-5)

        page.evaluate(f"({IN_STORE})((store) => store.clear())")
        with pytest.raises(kf.errors.Error, match="lost its local weights"):
            first.evaluate(store.clients(), verbose=0)
        with pytest.warns(kf.errors.ClientWarning, match="afresh for keeper"):
            losses(first, store.clients())


def test_a_kept_weight_serves_whole_or_by_rows_and_in_a_model_that_has_grown_but_not_in_another(site):
    page = site.open()
    page.evaluate("""import("/keras-fed/states.js").then((module) => void Object.assign(window, module, {
        array: (shape, ...values) => ({ shape, values: Float32Array.from(values) }) }))""")
    whole = "{ whole: { 'weight.0': array([2, 2], 1, 2, 3, 4) }, tables: {} }"
    rows = "{ whole: {}, tables: { 0: { rows: new Map([[1, Float32Array.of(1, 2)]]), scale: 0.5 } } }"
    assert page.evaluate(f"[...asRows({whole}, 0).rows].map(([i, row]) => [i, ...row])") == [[0, 1, 2], [1, 3, 4]]
    assert page.evaluate(f"[...asWhole({rows}, 0, array([2, 2], 6, 8, 9, 9)).values]") == [3, 4, 1, 2]
    assert page.evaluate(f"[...asWhole({whole}, 0, array([2, 3], 9, 9, 7, 9, 9, 8)).values]") == [1, 2, 7, 3, 4, 8]
    with pytest.raises(RuntimeError, match=r"shape \[2,2\] .* now has \[4\]"):
        page.evaluate(f"asWhole({whole}, 0, array([4], 0, 0, 0, 0))")
