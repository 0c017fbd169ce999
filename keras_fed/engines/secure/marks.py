"""Tells simulated clients apart by their data. Their ids cannot, since every list numbers its clients from 0."""

from __future__ import annotations

import collections
import secrets
from collections.abc import Sequence
from typing import Any

from keras_fed.data import digest
from keras_fed.data.clients import Clients
from keras_fed.engines.secure import record

_SALT = secrets.token_bytes(16)


class Marks:
    """The marks of one population. Each client's data is read once.

    Args:
        secret: Whether the marks must say nothing outside this process, as in the files of a private run.
    """

    def __init__(self, clients: Clients, secret: bool) -> None:
        self.data, self._salt = clients._data, _SALT * secret
        self._marks: dict[Any, str] = {}
        self._copies: collections.Counter[str] = collections.Counter()

    def of(self, ids: Sequence[Any]) -> dict[Any, str]:
        for client in ids:
            if client not in self._marks:
                content = self._content(client)
                self._copies[content] += 1
                self._marks[client] = record.digest(self._salt, content, self._copies[content])
        return {client: self._marks[client] for client in ids}

    def _content(self, client: Any) -> str:
        try:
            content = digest.of(data := self.data[client])
        except Exception:  # the engine has reported that client
            return repr(client)
        return content or repr((client, id(data)))  # a dataset may be endless, or differ each time
