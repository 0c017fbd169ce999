"""Answers the tasks of `kf.describe`, which need no model."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Collection, Mapping
from typing import Any

from keras_fed.data import names
from keras_fed.data.matching.inputs import Examples
from keras_fed.data.statistics import summable
from keras_fed.data.statistics.flat_columns import Columns
from keras_fed.data.statistics.totals import ClientSummary
from keras_fed.engines.http.protocol import descriptions
from keras_fed.engines.http.protocol.wire import Declined, Message
from keras_fed.engines.http.worker import consent, secure
from keras_fed.engines.http.worker.connection import Connection
from keras_fed.engines.secure.work import AdaptWork
from keras_fed.errors import DataError


@dataclasses.dataclass(frozen=True)
class DescribeHandler:
    """Summarizes a site's data. `columns` returns those of its "data" or its "validation_data"."""

    terms: consent.Consent
    columns: Callable[[str], Columns]

    def describe(self, fields: Mapping[str, Any]) -> dict[str, Any]:
        return consent.describe(fields, None)

    def perform(self, client: str, message: Message, connection: Connection) -> Message:
        fields, wanted = message.fields, message.field("columns", list, None)
        self.terms.check_task(fields, None, shows_data=wanted != [])
        try:
            columns = self.columns(fields["data"])
        except DataError as error:
            raise Declined("the site's data cannot be described, and its own log says why", f" {error}") from None
        found = ClientSummary.of(columns, self.terms.min_count, message.field("min_count", int))
        if found is None or found.examples < (self.terms.min_examples or 0):
            return Message({"examples": 0})
        if "secure" in fields:
            arrays = summable.arrays(found.totals(wanted), message.tensors.get("grids"))
            work = AdaptWork(lambda: (found.examples, arrays))
            return secure.take_part(fields, client, work, connection, self.terms.secure_floor, {})
        return descriptions.write(found) if wanted is None else Message({"columns": list(found.columns)})


def read_by(matched: Examples, columns: Collection[str]) -> list[str]:
    """Returns those of a DataFrame's or a dict's columns that have gone into these examples."""
    joined = {names.folded(str(name)) for _, own, _ in matched.matrices.values() for name in own}
    named = " ".join(map(names.folded, matched.columns))
    found = [name for name in columns if names.folded(name) in joined or repr(names.folded(name)) in named]
    return found or list(columns)  # a model with one input takes a lone column whatever its name
