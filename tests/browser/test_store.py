"""What a store allows and refuses for pages. None of this needs a browser."""

import keras
import numpy as np
import pytest
import tensorflow as tf

import keras_fed as kf
from keras_fed.engines.http.protocol.wire import Message
from keras_fed.errors import ArgumentError, ModelError
from tests.browser import nets
from tests.engines.http.stores import Bare, serving
from tests.models import QUIET

APP = "https://app.example"
SPEC = {"kind": "dense", "dtype": "int32", "shape": [], "ragged_rank": 0}
FORM = {"structure": [{"user": "0", "movie": "1"}, "2", None], "specs": dict.fromkeys("012", SPEC)}


def join(store, data=FORM):
    return Bare(store, "page").post("join", {"page": True, "data": data})


def test_only_the_listed_origins_are_allowed(tmp_path):
    with serving(tmp_path, browser_origins=["HTTPS://App.example:443/", "http://localhost:8000"]) as store:
        http = Bare(store, "page").http
        for origin, allowed in (APP, True), ("http://localhost:8000", True), (f"{APP}.test", False), ("null", False):
            asked = http.options("join", headers={"Origin": origin, "Access-Control-Request-Method": "POST"})
            assert asked.headers.get("access-control-allow-origin") == (origin if allowed else None)
            assert (http.post("join", headers={"Origin": origin}).json()["code"] == "bad_origin") != allowed


def test_a_store_without_origins_has_no_cors_and_takes_no_pages(tmp_path):
    with serving(tmp_path) as store:
        asked = Bare(store, "page").http.options("join", headers={"Origin": APP})
        assert asked.status_code == 404 and "access-control-allow-origin" not in asked.headers
        assert "`browser_origins`" in join(store).json()["message"]


@pytest.mark.parametrize("origins", [APP, ["*"], ["app.example"], [f"{APP}/films"], ["https://*.example"]])
def test_what_is_no_list_of_origins_is_refused(tmp_path, origins):
    with pytest.raises(kf.errors.Error, match="`browser_origins` must be"):
        kf.engines.TaskStore(tokens=tmp_path / "tokens.json", port=0, browser_origins=origins)


def test_a_page_joins_only_with_plain_numbers(tmp_path):
    with serving(tmp_path, browser_origins=[APP]) as store:
        for odd in {"dtype": "string"}, {"shape": [None]}, {"shape": [0]}, {"shape": [2**40]}, {"kind": "ragged"}:
            answer = join(store, data={**FORM, "specs": dict.fromkeys("012", SPEC | odd)})
            assert answer.json()["code"] == "malformed"
        session = Message.decode(join(store).content).fields["session"]
        for given, state in ("another", "connected"), (session, "silent"):
            Bare(store, "page").post("leave", {"session": given})
            assert store.status().loc["page", "state"] == state


class Determinant(keras.layers.Layer):
    def call(self, x):
        return tf.linalg.det(tf.reshape(x, [-1, 2, 2]))[:, None]


def with_determinant():
    user, movie = (keras.Input((), dtype="int32", name=name) for name in ("user", "movie"))
    return nets.compiled({"user": user, "movie": movie}, Determinant()(keras.layers.Embedding(9, 4)(user + movie)))


def eager():
    model = nets.table()[0]
    model.run_eagerly = True
    return model


REFUSED = {
    "MatrixDeterminant": {"model": with_determinant},
    "run_eagerly": {"model": eager},
    "`secure`": {"options": {"secure": kf.privacy.SecureAggregation()}},
    "`update_transforms`": {"options": {"update_transforms": [kf.updates.Clip(1.0)]}},
    "`class_weight`": {"fit": {"class_weight": {0: 2.0}}},
}


@pytest.mark.filterwarnings("ignore::keras_fed.errors.DensifiedWarning")
@pytest.mark.parametrize("name", REFUSED)
def test_what_pages_cannot_run_is_refused_by_name_before_any_round(tmp_path, name):
    case = {"model": lambda: nets.table()[0], "options": {}, "fit": {}} | REFUSED[name]
    model = case["model"]()
    before = model.get_weights()
    with serving(tmp_path, browser_origins=[APP], lease=0.5) as store:
        join(store)
        clients = store.clients()
        with pytest.raises((ArgumentError, ModelError), match=f"Workers in browsers cannot .*{name}"):
            kf.FederatedModel.from_keras(model, engine=store, **case["options"]).fit(clients, **case["fit"], **QUIET)
    np.testing.assert_equal(model.get_weights(), before)
