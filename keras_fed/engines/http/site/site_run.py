"""One run at a standing site: its model, the site's answer to its offer, and its final model on the disk."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import hashlib
import json
import os
import pathlib
from collections.abc import Callable, Mapping
from typing import Any

import keras
import numpy as np

from keras_fed import backends, keras_internals
from keras_fed.client.data_adapter import DataAdapter
from keras_fed.core.run import RunIdentity
from keras_fed.data.names import folded
from keras_fed.engines.http.protocol import offers
from keras_fed.engines.http.protocol.wire import Declined, Message
from keras_fed.engines.http.site import building, listing
from keras_fed.engines.http.site.data_file import SiteData
from keras_fed.engines.http.site.settings import SiteSettings
from keras_fed.engines.http.site.stock_config import NotStock
from keras_fed.engines.http.worker import describing, run
from keras_fed.engines.http.worker.connection import Connection
from keras_fed.engines.http.worker.consent import Consent
from keras_fed.engines.http.worker.mapped_weights import MappedWeights
from keras_fed.engines.http.worker.state_store import ClientStateStore
from keras_fed.engines.http.worker.task_handler import TaskHandler
from keras_fed.errors import DataError
from keras_fed.plumbing import atomic

_PARTS = "data", "validation_data"


@dataclasses.dataclass(frozen=True)
class SiteSetup:
    """What all runs of a site share."""

    settings: SiteSettings
    consent: Consent
    builders: Mapping[str, Callable[[], keras.Model]]
    custom_objects: Mapping[str, Any]
    states: ClientStateStore


class SiteRun:
    """Builds an offer's model, and does the tasks that match it. Raises `Declined` if the site cannot take part.

    Attributes:
        code: Names all that an approval of the run covers.
        text: The same, for people.
    """

    def __init__(self, offer: Message, setup: SiteSetup, data: SiteData) -> None:
        self.run, self._setup, self._data = identity(offer), setup, data
        if (content := offer.tensors["json"]).nbytes > offers.MAX_BYTES:
            raise Declined(
                f"its description has {content.nbytes:,} bytes, and at most {offers.MAX_BYTES:,} are allowed"
            )
        described = json.loads(content.tobytes())
        self._settings, self._large = described["settings"], MappedWeights(setup.settings.directory)
        self._is_own, self.model = described["model_name"] in setup.builders, self._built(described)
        self._y = _labels_for(self.model, data.labels)
        self._features, self._labels = self._read_by_model(), keras.tree.flatten(self._y)
        columns = [sorted(map(folded, own)) for own in (self._features, self._labels)]
        covered = content.tobytes() + json.dumps([self.run.name, columns, self._is_own]).encode()
        self.code = hashlib.sha256(covered).hexdigest()[:24]
        self.text = listing.text(self.model, self._is_own, self._features, self._labels, self._settings)

    def _built(self, described: Mapping[str, Any]) -> keras.Model:
        name, limits = described["model_name"], self._setup.settings.limits
        build = self._setup.builders.get(name) or functools.partial(building.from_config, described, limits.max_weights)
        try:
            return run.prepared(build, self._large)
        except NotStock as reason:
            raise Declined(
                f"the site does not build the model {name!r:.60}, since {reason}. A model with code of its own needs a "
                "builder of that name at the site (`models`)"
            ) from None

    def _read_by_model(self) -> list[str]:
        """Returns the columns that the model reads. It is given no others."""
        features = self._data.features
        try:
            matched = DataAdapter(self.model).matched("here", self._data.clients("data", features, self._y)[0])
        except DataError as error:
            inputs = [each.name for each in keras.tree.flatten(getattr(self.model, "inputs", None) or [])]
            lacking = [name for name in inputs if name.casefold() not in map(str.casefold, features)] * (
                len(inputs) > 1
            )
            why = f"it has no column {lacking[0]!r}" if lacking else "its own log says why"
            raise Declined(f"the site's data does not fit the model: {why}", f" {error}") from None
        return describing.read_by(matched, features)

    def check_gaps(self) -> None:
        """Raises `Declined` if the model would get a gap. Only the site's own log says how many there are."""
        features = [] if self._setup.settings.data.allow_gaps else self._features
        if gaps := self._data.gaps([*features, *self._labels]):
            counts = ", ".join(f"{count:,} in {name!r}" for name, count in gaps.items())
            raise Declined(
                f"the site's data has gaps in the column{'s' * (len(gaps) > 1)} {', '.join(map(repr, gaps))}",
                f" There are {counts}. Fill them in or drop those rows, and the site takes part again by itself.",
            )

    @functools.cached_property
    def handler(self) -> TaskHandler:
        setup = self._setup
        has_validation = self._data.held_out.sum() >= setup.consent.min_count  # or its metrics would be those of a few
        data = {part: self._data.clients(part, self._features, self._y) for part in _PARTS[: 1 + has_validation]}
        both = {**dict.fromkeys(_PARTS), **data}
        return TaskHandler(self.model, both, setup.custom_objects, setup.states, setup.consent, self._large, None)

    @functools.cached_property
    def introduction(self) -> Mapping[str, Any]:
        """The fields of `join`. A model that was not built yet is built for them."""
        limit = self._setup.settings.limits.max_weights
        is_open = not (self._is_own or self.model.built)
        try:
            with building.bounded(4 * limit) if is_open else contextlib.nullcontext():  # a trial makes copies
                fields = self.handler.introduction().fields
            if is_open:
                building.check_sizes(self.model, limit)
        except NotStock as reason:
            raise Declined(f"the site does not build the model, since {reason}") from None
        return fields

    def describe(self, fields: Mapping[str, Any]) -> dict[str, Any]:
        return self.handler.describe(fields)

    def perform(self, client: str, message: Message, connection: Connection) -> Message:
        offers.check_task(message.fields, self.run.id, self._settings)
        return self.handler.perform(client, message, connection)

    def save(self, order: Mapping[str, Any]) -> pathlib.Path:
        """Writes the model into the run's folder. Another that is there is kept, under a longer name.

        Args:
            order: The run's order of the columns in each input or label that is a matrix.
        """
        folder = self._setup.settings.directory / self.run.folder
        path, record, draft = folder / "model.keras", folder / "run.json", folder / ".model.partial.keras"
        folder.mkdir(parents=True, exist_ok=True)
        self.model.save(draft)
        with draft.open("r+b") as stream:
            os.fsync(stream.fileno())
        digest, variables = hashlib.sha256(self.run.id.encode()), backends.active().variables
        for weight in keras_internals.weights(self.model):
            digest.update(np.ravel(variables.view(variables.peek(weight))).view(np.uint8).data)
        version = digest.hexdigest()[:12]
        if path.exists() and (earlier := _version_in(record) or path.stat().st_mtime_ns) != version:
            for old in filter(pathlib.Path.exists, (path, record)):
                old.replace(old.with_stem(f"{old.stem}-{earlier}"))
        fields = {"format": 1, "run": self.run.id, "name": self.run.name, "version": version, "column_order": order}
        with atomic.file(record) as stream:
            stream.write(json.dumps({**fields, "approval": self.code, "text": self.text}, indent=1).encode())
        return draft.replace(path)


def _labels_for(model: keras.Model, labels: list[str]) -> Any:
    """Returns the labels for `SiteData.clients`: each output's own, if outputs are named after labels, or else all."""
    shapes, by_key = building.output_shapes(model), {folded(name): name for name in labels}
    outputs = model.output if shapes else None
    names = list(outputs) if isinstance(outputs, Mapping) else getattr(model, "output_names", None) or []
    if names and all(folded(name) in by_key for name in names):
        own = [[by_key[folded(name)]] for name in names]
        return dict(zip(names, own, strict=True)) if isinstance(outputs, Mapping) else tuple(own) if own[1:] else own[0]
    if len(shapes) > 1 or (shapes and labels[1:] and shapes[0][-1] == 1):
        raise Declined(f"the model's outputs do not go with the site's labels, {labels}. Name each after its label")
    return labels


def identity(offer: Message) -> RunIdentity:
    """Returns the run that an offer is for."""
    run_id, name = offer.field("run", str), offer.field("run_name", str, None)
    if not (run_id.isascii() and run_id.isalnum() and len(run_id) <= 64 and len(name or "") <= 1000):
        raise Declined("the run's id or name is not valid")
    return RunIdentity(run_id, name)


def _version_in(record: pathlib.Path) -> str | None:
    with contextlib.suppress(OSError, ValueError, LookupError):
        return json.loads(record.read_bytes())["version"]
    return None
