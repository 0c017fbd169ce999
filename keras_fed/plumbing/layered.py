"""A dict that never changes, and whose changed copies are cheap."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any, Generic, TypeVar

V = TypeVar("V")


class LayeredDict(Mapping[Any, V], Generic[V]):
    """An immutable dict of a few recent entries over a large base, which its copies share.

    A round can therefore update its clients' entries without copying one for every other client.
    """

    def __init__(self, base: Mapping[Any, V] | None = None, recent: Mapping[Any, V] | None = None) -> None:
        self._base, self._recent = base or {}, recent or {}

    def updated(self, entries: Mapping[Any, V]) -> LayeredDict[V]:
        """Returns a copy with these entries added or replaced."""
        if not entries:
            return self
        recent = {**self._recent, **entries}
        # The layers are joined once the repeated copying of `recent` has cost as much as a join does.
        if len(recent) ** 2 > 2 * len(entries) * len(self._base):
            return LayeredDict({**self._base, **recent})
        return LayeredDict(self._base, recent)

    def __getitem__(self, key: Any) -> V:
        return self._recent[key] if key in self._recent else self._base[key]

    def __iter__(self) -> Iterator[Any]:
        return iter({**self._base, **self._recent})

    def __len__(self) -> int:
        return len(self._base) + sum(key not in self._base for key in self._recent)

    def __bool__(self) -> bool:
        return bool(self._base or self._recent)
