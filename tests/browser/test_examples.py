"""The pages of examples/browser, used as a visitor would."""

import contextlib
import importlib
import json
import re
import shutil
import socket
import struct
import time

import keras
import numpy as np
import pytest

import keras_fed as kf
from tests.processes import ROOT

pytestmark = pytest.mark.slow
EXAMPLES = ROOT / "examples/browser"
SHOWN = "['round', 'loss', 'picks', 'count'].map((id) => document.getElementById(id).textContent)"
STARS = "[...document.querySelectorAll('#ratings :checked')].map(({ value }) => Number(value))"


class Killed(Exception):
    """Ends a store without its telling anyone that the run is over."""


@pytest.fixture
def serving(monkeypatch):
    """Starts the training example without MovieLens. Two films score far above five stars, and the rest below one."""
    monkeypatch.syspath_prepend(EXAMPLES)
    example = importlib.import_module("train")

    def start(port=0):
        model, quality = example.build_model(1), np.full((example.FILMS, 1), -9.0)
        quality[:6], quality[6:8] = 0, 9
        model.get_layer("quality").set_weights([quality])
        return example.serving(model, [f"Film {i}" for i in range(example.FILMS)], port, pause=0)

    return start


def says(page, text):
    page.until(f"document.getElementById('state')?.textContent.includes({json.dumps(text)})", 30)


def rate(page, film, stars):
    page.evaluate(f'document.querySelector(\'[name="{film}"][value="{stars}"]\').click()')


def press(page, key, code):
    for kind in "keyDown", "keyUp":
        page.call("Input.dispatchKeyEvent", type=kind, key=key, windowsVirtualKeyCode=code)


def traffic(page):
    return np.array(page.evaluate("[sent, received].map(({ textContent }) => parseFloat(textContent))"))


def test_a_visitor_rates_trains_reloads_and_outlasts_the_server(site, serving, capfd):
    with contextlib.suppress(Killed), serving() as (url, train):
        page, port = site.open(url), int(url.rpartition(":")[2])
        says(page, "Rate 3 more films")
        press(page, "Tab", 9)
        assert page.evaluate("document.activeElement.id") == "join"
        press(page, "Tab", 9)
        press(page, "ArrowRight", 39)
        for film, stars in (1, 5), (2, 2), (3, 4):
            rate(page, film, stars)
        nodes = page.call("Accessibility.getFullAXTree")["nodes"]
        checked = [
            node["name"]["value"]
            for node in nodes
            if any(p["name"] == "checked" and p["value"]["value"] == "true" for p in node.get("properties", ()))
        ]
        assert checked == ["1 of 5", "5 of 5", "2 of 5", "4 of 5", "No rating", "No rating"]
        assert re.findall(r"(\d\.\d\d) ★", page.evaluate("picks.innerText"))[::5] == ["5.00", "1.00"]

        page.evaluate("join.click()")
        assert train(2).history["num_examples"] == [4, 4]
        page.until("round.textContent === '2'")
        before = traffic(page)
        rate(page, 3, 0)
        page.until(f"parseFloat(sent.textContent) > {before[0]}")  # by the next worker's joining
        assert (traffic(page) >= before).all()
        assert train(1).history["num_examples"] == [3]
        page.until("round.textContent === '3'")

        page.evaluate("join.click()")
        says(page, "You have left")
        site.close(page)
        page = site.open(url)
        says(page, "Press Join to train as visitor-1")
        shown, taste = page.evaluate(SHOWN), page.evaluate("JSON.parse(localStorage.visitor).leniency")
        assert page.evaluate(STARS) == [1, 5, 2, 0, 0, 0] and (shown[0], shown[3]) == ("3", "3 rated")
        score = 3.5 + taste  # of a film that nobody has rated, whose traits are next to nothing
        assert taste < -0.1 and float(re.search(r"Film 4(\d\.\d\d)", shown[2])[1]) == pytest.approx(score, abs=0.03)
        page.evaluate("join.click()")
        says(page, "You are training as visitor-1")
        expected = np.mean((score - np.array([1, 5, 2])) ** 2)
        assert train(1).history["loss"] == pytest.approx([expected], abs=0.2)  # 3.58 with a taste that is lost

        with socket.create_connection(("127.0.0.1", port)) as closed:
            closed.sendall(b"GET /keras-fed/litert/runtime.wasm HTTP/1.0\r\n\r\n")
            closed.recv(1)
            closed.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
        time.sleep(0.2)
        raise Killed

    says(page, "The server cannot be reached. Press Join when it is back.")
    page.evaluate("join.click()")
    says(page, "The server cannot be reached. Press Join when it is back.")
    with serving(port):
        page.evaluate("join.click()")
        says(page, "You are training as visitor-1")
        assert page.evaluate(STARS) == [1, 5, 2, 0, 0, 0]
        assert page.evaluate("JSON.parse(localStorage.visitor).taste") == []  # it was of the other run
        rate(page, 2, 0)
        says(page, "You have left the training, which needs 3 ratings.")
    assert "Traceback" not in capfd.readouterr().err


def test_the_prediction_page_stays_within_the_stars_and_says_if_its_runtime_does_not_load(site):
    user, film = (keras.Input((), dtype="int32", name=name) for name in ("user", "film"))
    scores = keras.layers.Embedding(3, 1, embeddings_initializer=keras.initializers.Constant([[-2], [7], [3.25]]))
    model = keras.Model({"user": user, "film": film}, scores(film) + 0 * keras.layers.Embedding(2, 1)(user))
    whole, broken = site.folder / "whole", site.folder / "broken"
    shutil.copytree(site.folder / "keras-fed", whole / "keras-fed")
    shutil.copy(EXAMPLES / "predict.html", whole / "index.html")
    (whole / "films.json").write_text(json.dumps({"users": 1, "films": ["low", "high", "middle"]}))
    kf.FederatedModel.from_keras(model, loss="mse").export(whole / "model.tflite", format="litert")
    shutil.copytree(whole, broken, ignore=shutil.ignore_patterns("*.wasm"))

    shown = site.open(f"{site.origin}/whole/").until("films.innerText")
    assert shown.split() == ["high", "5.00", "middle", "3.25", "low", "1.00"]
    status = "document.getElementById('status').textContent"
    said = site.open(f"{site.origin}/broken/").until(f"!{status}.startsWith('Loading') && {status}")
    assert said.startswith("This page cannot predict. LiteRT.js did not load from")
