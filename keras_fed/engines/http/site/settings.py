"""Reads and checks a site's file."""

from __future__ import annotations

import importlib
import pathlib
import sys
import tomllib
from typing import Annotated, Any, Literal

import pydantic
from pydantic import Field

from keras_fed.errors import ArgumentError, MissingFileError, gist, suggestion

_Path = Annotated[pathlib.Path, Field(strict=False)]
_Object = Annotated[str, Field(pattern=r"^[\w.]+:\w+$")]  # as in "models:BUILDERS"


class _Section(pydantic.BaseModel):
    """A table of the file, which may have no other keys or types than its own."""

    model_config = pydantic.ConfigDict(extra="forbid", strict=True, frozen=True)

    @pydantic.field_validator("*")
    @classmethod
    def _from_the_file(cls, value: Any, info: pydantic.ValidationInfo) -> Any:
        return info.context / value.expanduser() if info.context and isinstance(value, pathlib.Path) else value


class DataSettings(_Section):
    """The table `[data]`. Its last keys are the arguments of `Clients.from_csv`."""

    path: _Path
    label: str | list[str]
    validation: float = Field(default=0, ge=0, lt=1)
    allow_gaps: bool = False
    columns: list[str] | None = None
    dtypes: dict[str, str] | None = None
    delimiter: str | None = None
    decimal: str | None = None
    encoding: str | None = None
    names: list[str] | None = None
    na_values: list[Any] | dict[str, list[Any]] | None = None


class LimitSettings(_Section):
    """The table `[limits]`: the arguments of `run_worker`, and a bound on the models that the site builds."""

    min_examples: int | None = Field(default=None, ge=1)
    min_count: int = Field(default=10, ge=1)
    require_secure: bool | Annotated[int, Field(ge=2)] = False
    max_weights: int = Field(default=250_000_000, ge=1)
    accept: _Object | None = None
    update_transforms: _Object | None = None
    sampler: _Object | None = None
    custom_objects: _Object | None = None


class SiteSettings(_Section):
    """A site's file. Its paths start from the folder that it is in."""

    url: str
    token_file: _Path
    directory: _Path
    cafile: _Path | None = None
    insecure: bool = False
    approve: Literal["ask", "stock"] = "ask"
    models: _Object | None = None
    data: DataSettings
    limits: LimitSettings = LimitSettings()


def read(path: pathlib.Path) -> SiteSettings:
    """Returns the settings in a file, or raises an error that names each key with a mistake."""
    try:
        content = tomllib.loads(path.read_text("utf-8-sig"))
    except OSError as error:
        raise MissingFileError(f"The site's file {str(path)!r} cannot be read: {error.strerror}.") from None
    except ValueError as error:
        raise ArgumentError(
            f"{str(path)!r} is not TOML in UTF-8: {error}. Text needs quotes, and a path with \\ needs single ones."
        ) from None
    try:
        return SiteSettings.model_validate(content, context=path.resolve().parent)
    except pydantic.ValidationError as error:
        problems = dict(map(_problem, reversed(error.errors())))
        listed = "".join(f"\n  {key}: {problem}" for key, problem in reversed(problems.items()))
        raise ArgumentError(f"Correct these keys in {str(path)!r}:{listed}") from None


def _problem(error: Any) -> tuple[str, str]:
    """Returns the key that one of pydantic's errors is about, and what is wrong with it."""
    sections: dict[str, type[_Section]] = {"": SiteSettings, "data.": DataSettings, "limits.": LimitSettings}
    key = ".".join(map(str, error["loc"][: 1 + (f"{error['loc'][0]}." in sections)]))
    if error["type"] == "missing":
        return key, "It is missing."
    if error["type"] == "extra_forbidden":
        known = [prefix + name for prefix, section in sections.items() for name in section.model_fields]
        moved = [name for name in known if name.rpartition(".")[2] == error["loc"][-1]]
        return key, "There is no such key." + (f" Did you mean {moved[0]!r}?" if moved else suggestion(key, known))
    wanted = {
        "string_pattern_mismatch": 'It should name a module and an object in it, as "models:BUILDERS" does',
        "model_type": f"It should be a table, under the line [{key}]",
        "path_type": "It should be a path in quotes",
    }.get(error["type"], error["msg"].replace("Input", "It"))
    return key, f"{wanted}, but is {error['input']!r:.60}."


def imported(key: str, name: str | None, folder: pathlib.Path, default: Any = None) -> Any:
    """Returns the object that a key names. Its module is installed, or is in the folder of the site's file."""
    if name is None:
        return default
    if str(folder) not in sys.path:
        sys.path.append(str(folder))
    module, attribute = name.split(":")
    try:
        return getattr(importlib.import_module(module), attribute)
    except Exception as error:
        raise ArgumentError(f"{key}: {name!r} cannot be imported ({gist(error)}).") from error
