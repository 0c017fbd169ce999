"""What a worker says about itself when it joins, and how the store checks that against the run."""

import dataclasses
import functools
import math
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

from keras_fed import keras_internals
from keras_fed.backends.config import Config
from keras_fed.core import serializer, settings
from keras_fed.data import names as data_names
from keras_fed.data.batches.signature import Signature
from keras_fed.engines.http.protocol.wire import Message, Refusal, malformed
from keras_fed.errors import ArgumentError, DataError
from keras_fed.inspection import description

_DTYPES = {
    "string",
    "bool",
    "float16",
    "bfloat16",
    "float32",
    "float64",
    *(f"{u}int{n}" for u in ("", "u") for n in (8, 16, 32, 64)),
}
_EXAMPLE_SIZE = 2**27  # the most elements in one dense example, since the server makes one of zeros
WAITING, APPROVED, DECLINED = "waiting", "approved", "declined"


class SiteAnswer(NamedTuple):
    """Where a standing site stands on the last run that it was offered, if any."""

    offer: str | None = None
    state: str = ""
    why: str = ""


@dataclasses.dataclass(frozen=True)
class Introduction:
    """What a worker has said of itself.

    Attributes:
        model: The description of its model.
        forms: The signatures of its "data" and "validation_data".
        names: Its `DataAdapter.names`.
        custom_objects: The names of the user's own algorithms and transforms that it has.
        wants_final: Whether it fetches the final weights, so that a store that closes should wait for it.
        unadapted: Whether its model needs the server's vocabularies to run. `model` then describes it without them.
        page_forms: A web page's `forms`. A page has no model, so they have its own column names and types.
        session: The name that it has chosen for its session, so that it can leave before `join` is answered.
        seed: The seed that a page was given, if any. The store derives that page's random numbers from it.
        run: The id of the run that it has worked for, if it joins again.
        site: A standing site's answer. Unless it has approved, it has no model or forms.
        requires_secure: Whether it declines what is not a secure sum.
    """

    model: Mapping[str, Any]
    forms: Mapping[str, Signature | None]
    names: Mapping[str, list[str]]
    custom_objects: frozenset[str] = frozenset()
    wants_final: bool = False
    unadapted: bool = False
    page_forms: Mapping[str, Signature | None] = dataclasses.field(default_factory=dict)
    session: str | None = None
    seed: int | None = None
    run: str | None = None
    site: SiteAnswer | None = None
    requires_secure: bool = False


@dataclasses.dataclass(frozen=True)
class ExpectedWorker:
    """What a run expects of a worker, as far as that is known yet.

    Attributes:
        model: The description of the server's model.
        unadapted: Its description from before it was adapted, for workers that join with an unadapted model.
        custom_objects: The names of the user's own code that the run uses.
        names: The run's columns, label and classes.
    """

    model: Mapping[str, Any] | None = None
    unadapted: Mapping[str, Any] | None = None
    custom_objects: Sequence[str] = ()
    names: Mapping[str, list[str]] = dataclasses.field(default_factory=dict)

    def refusal(self, worker: Introduction) -> Refusal | None:
        """Returns why a worker cannot take part in the run, or None if it can."""
        if problem := _lacking(self.custom_objects, worker.custom_objects):
            return Refusal(409, "unable", problem)
        if any(worker.forms.values()) and (refusal := self.other_model(worker)):  # a worker without data may be unbuilt
            return refusal
        try:
            data_names.merged(self.names, worker.names)
        except DataError as error:
            return Refusal(409, "other_model", f"The worker's data does not go with this run's. {error!s:.2000}")
        return None

    def other_model(self, worker: Introduction) -> Refusal | None:
        """Returns a refusal if the worker's model differs from the server's, and otherwise None."""
        expected = self.unadapted if worker.unadapted else self.model
        found = expected and description.difference(expected, worker.model)
        return Refusal(409, "other_model", description.refusal_text(found)) if found else None


def describe(signature: Signature | None) -> Any:
    """Returns the form of a worker's data as JSON values, or None if it has no data."""
    return signature and serializer.encode(signature.plain(), [])


def read(message: Message) -> Introduction:
    """Validates the body of a `join` request, and returns what it says."""
    forms = {name: _signature(message.field(name, dict, None)) for name in ("data", "validation_data")}
    if len((session := message.field("session", str, None)) or "") > 64:
        raise malformed("'session' must have at most 64 characters")
    if message.field("page", bool, None):
        return dataclasses.replace(_of_page(forms), session=session, seed=message.field("seed", int, None))
    own: dict[str, Any] = {"session": session, "site": _answer(message.field("site", dict, None))}
    for name, field in ("wants_final", "final_weights"), ("requires_secure", "require_secure"):
        own[name] = bool(message.field(field, bool, None))
    if own["site"] is not None and own["site"].state != APPROVED:
        return Introduction({}, dict.fromkeys(forms), {}, **own)
    model = Message(message.field("model", dict))
    described = {name: model.field(name, list) for name in ("weights", "vocabularies")}
    for name, kind in ("layers", list), ("settings", dict):
        described |= {name: value} if (value := model.field(name, kind, None)) else {}
    names, code = message.field("names", dict, None) or {}, message.field("custom_objects", list, None) or []
    if not all(isinstance(words, list) and all(isinstance(w, str) for w in words) for words in (code, *names.values())):
        raise malformed("'custom_objects' and each entry of 'names' must be lists of names")
    own |= {"unadapted": bool(message.field("unadapted", bool, None)), "run": message.field("run", str, None)}
    return Introduction(described, forms, names, frozenset(code), **own)


def _answer(fields: Mapping[str, Any] | None) -> SiteAnswer | None:
    if fields is None:
        return None
    site = Message(fields)
    if (state := site.field("state", str)) not in ("", WAITING, APPROVED, DECLINED):
        raise malformed(f"a site's state must be {WAITING!r}, {APPROVED!r}, {DECLINED!r} or empty")
    return SiteAnswer(
        site.field("offer", str, None), state, "".join(filter(str.isprintable, site.field("why", str)[:700]))
    )


def _of_page(forms: Mapping[str, Signature | None]) -> Introduction:
    """Returns the introduction of a web page, and refuses forms of data that a page cannot have."""
    for spec in (spec for form in filter(None, forms.values()) for spec in form.specs.values()):
        plain = spec.kind != "ragged" and not spec.shared and all(spec.shape)
        if not plain or spec.dtype.name not in ("int32", "int64", "float32"):
            raise malformed(f"a page cannot have data that is {spec}")
    return Introduction({}, dict.fromkeys(forms), {}, page_forms=forms)


def _signature(described: Any) -> Signature | None:
    """Validates what `describe` gave, and returns it as a `Signature`."""
    if described is None:
        return None
    try:
        plain = serializer.decode(described, _no_array)
        size = 0
        for spec in plain["specs"].values():
            shape = spec["shape"] = tuple(spec["shape"])
            sizes = all(n is None or (type(n) is int and 0 <= n < 2**63) for n in shape) and len(shape) <= 16
            ragged = spec["ragged_rank"] in (range(1, len(shape) + 1) if spec["kind"] == "ragged" else [0])
            if not (sizes and ragged and spec["dtype"] in _DTYPES and spec["kind"] in ("dense", "sparse", "ragged")):
                raise ValueError(f"{spec} is no type of data")
            size += 1 if spec["kind"] == "sparse" else math.prod(n or 1 for n in shape)
        x, y, weight = plain["structure"]
        columns = set(filter(None, keras_internals.tree.flatten([x, y, weight])))
        if size > _EXAMPLE_SIZE or columns != set(plain["specs"]):
            raise ValueError("its examples are too large, or its structure names other columns than its specs")
        return Signature.from_plain({**plain, "structure": (x, y, weight)})
    except Exception as error:
        raise malformed(f"the form of the data is not valid ({error!r:.200})") from None


def _no_array(_: int) -> Any:
    raise ValueError("it refers to an array")


def custom_names(config: Config) -> list[str]:
    """Returns the names of the user's own algorithm and transforms, which a worker needs in `custom_objects`.

    Code is never sent, so this raises for code that a name cannot identify, such as a lambda.
    """
    by_name: dict[str, Any] = {}
    for item in config.algorithm, *config.update_transforms:
        name = settings.name_of(item)
        from_class = not hasattr(item, "__name__") and settings.LEFT_OUT not in settings.describe(item)
        code = type(item) if from_class else item  # what the worker is given under that name
        nameless = name == settings.CUSTOM + "<lambda>" or isinstance(item, functools.partial)
        if nameless or by_name.setdefault(name, code) is not code:
            raise ArgumentError(
                f"Code is never sent to workers, so they must know each transform by its name, and "
                f"{_unprefixed(name)!r} is not a name of its own. Define it with `def`, and pass it to run_worker in "
                "`custom_objects`."
            )
    return [_unprefixed(name) for name in by_name if name.startswith(settings.CUSTOM)]


def _lacking(needed: Collection[str], given: Collection[str]) -> str | None:
    """Returns a message about the first custom object that a worker lacks, or None if it has all."""
    for name in (name for name in needed if name not in given):
        return (
            f"This run uses {name}, which the worker does not have. Code is never sent, so pass "
            f"custom_objects={{{name!r}: {name}}} to run_worker."
        )
    return None


def _unprefixed(name: str) -> str:
    return name.removeprefix(settings.CUSTOM)
