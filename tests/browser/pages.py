"""Pages that run the worker in headless Chromium."""

import json
import pathlib
import tempfile

import numpy as np
import scipy.sparse

from tests.engines.http import stores

START = """
import("/keras-fed/keras-fed-worker.js").then(({ runWorker }) => {
  Object.assign(window, { events: [], stopping: new AbortController() });
  const options = { ...OPTIONS, signal: stopping.signal, onProgress: (event) => events.push(event) };
  runWorker(options).then((how) => (window.ended = how), (error) => (window.ended = `${error}`));
})
"""


def as_json(value):
    if scipy.sparse.issparse(value):
        value = value.tocoo()
        backwards = np.stack([value.row, value.col], 1)[::-1]  # a page need not sort them
        return {"indices": backwards.tolist(), "values": value.data[::-1].tolist(), "shape": value.shape}
    if isinstance(value, tuple):
        return [{"values": item.ravel().tolist(), "shape": item.shape} for item in value]
    if isinstance(value, dict):
        return {key: as_json(item) for key, item in value.items()}
    return value.tolist()


def page_data(data):
    return dict(zip(["x", "y", "sampleWeight"], map(as_json, data), strict=False))


class Site:
    def __init__(self, browser, folder, origin, scratch):
        self.browser, self.folder, self.origin, self._scratch, self.pages = browser, folder, origin, scratch, []

    def serving(self, workers=(), **settings):
        folder = pathlib.Path(tempfile.mkdtemp(dir=self._scratch))
        return stores.serving(folder, workers, **{"browser_origins": [self.origin], **settings})

    def open(self, url=None):
        self.pages.append(self.browser.open(url or self.origin))
        return self.pages[-1]

    def start(self, store, client, data, **options):
        """Returns once the page has joined, or its worker has ended."""
        data = page_data(data) if isinstance(data, tuple) else data
        options = {"url": store.url, "token": store.issued[client], "data": data, **options}
        page = self.open()
        page.evaluate(START.replace("OPTIONS", json.dumps(options)))
        page.until("events.length || window.ended")
        return page

    def close(self, page):
        self.pages.remove(page)
        page.close()


def ended(page):
    return page.until("window.ended")


def events(page, state):
    return [event for event in page.evaluate("events") if event["state"] == state]
