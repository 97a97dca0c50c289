"""Declare a setting, and check a value for it, whether that comes from a flag, a file or Python."""

import dataclasses
import difflib
import math
import re
import types
import typing
from collections.abc import Mapping
from pathlib import Path
from typing import Any, ClassVar, Literal, TypeVar

from mlm_pretrain.common import UserError, user_path

Settings = TypeVar("Settings")
Lowercase = bool | Literal["auto"] | None

NONE = "none"  # for a setting that is `clearable`

_NOUNS = {int: "a whole number", float: "a number", bool: "true or false", str: "text", Path: "a path"}
_READ_BY_THE_PRODUCER = ("inputs", "keep_out", "unlabelled")  # Only these settings may be addresses.
_ADDRESS = re.compile(r"([^=/]*=)?[a-zA-Z][a-zA-Z0-9+.-]+:/")  # after any NAME=. A Path has lost the second slash.


def setting(default: Any, help: str, **details: Any) -> Any:
    """Declare a setting. Its type is the field's; `dataclasses.MISSING` as the default makes it required.

    The details are `metavar`; the bounds `least`, `above`, `most` and `below`; `positional`; `short` (a second flag);
    `flag=False` for what only the file can say; `maybe_path` for text that may name a file, such as a model; and
    `clearable` for what the word `none` switches off, since leaving its flag out keeps a resumed run's value.
    A path in the file is taken from the file's own folder; `rebase(folder, value)` does that for one inside a text.
    """
    return dataclasses.field(default=default, metadata={"help": help, **details})


class Group:
    """A dataclass of the settings that one part uses. A program's flat settings inherit from all their groups."""

    everyday: ClassVar[tuple[str, ...]] = ()  # the settings that --help shows first

    def __post_init__(self) -> None:
        """Check and convert the values as if they came from flags, so that Python callers get the same."""
        for name, field in fields_of(type(self)).items():
            if (value := getattr(self, name)) is not None and value is not field.default:
                object.__setattr__(self, name, checked(field, value, flag(name), base=None))

    def only(self, group: type[Settings]) -> Settings:
        return group(**{name: getattr(self, name) for name in fields_of(group)})


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def groups_of(kind: type) -> list[type]:
    return [base for base in kind.__bases__ if issubclass(base, Group) and base is not Group]


def fields_of(kind: type) -> dict[str, dataclasses.Field[Any]]:
    """The everyday ones, and then group by group."""
    fields = {field.name: field for field in dataclasses.fields(kind)}
    grouped = (name for group in groups_of(kind) for name in fields_of(group))
    return {name: fields[name] for name in (*getattr(kind, "everyday", ()), *grouped, *fields)}


def alternatives(hint: Any) -> list[Any]:
    is_union = typing.get_origin(hint) in (typing.Union, types.UnionType)
    return [one for one in (typing.get_args(hint) if is_union else [hint]) if one is not type(None)]


def known(table: Mapping[str, Any], fields: Mapping[str, object], where: str) -> dict[str, Any]:
    values = {key.replace("-", "_"): value for key, value in table.items()}
    for key in values.keys() - fields.keys():
        close = difflib.get_close_matches(key, [*fields, "train", "produce"], n=1)
        remedy = f"Did you mean {close[0]!r}?" if close else "The keys are the flags that --help lists."
        raise UserError(f"{where}: unknown setting {key!r}. {remedy}")
    return values


def build(kind: type[Settings], values: dict[str, Any], where: str) -> Settings:
    for name, field in fields_of(kind).items():
        if field.default is dataclasses.MISSING and name not in values:
            label = field.metadata.get("metavar", name.upper()) if field.metadata.get("positional") else flag(name)
            label = label if field.metadata.get("flag", True) else repr(name)
            raise UserError(f"{where} needs {label}: {field.metadata['help']}.")
    return kind(**values)


def checked(field: dataclasses.Field[Any], given: Any, label: str, base: Path | None) -> Any:
    if field.metadata.get("clearable") and given in (NONE, [NONE]):
        return () if field.default == () else None
    value = _convert(field.type, given, label, base)
    for one in value if isinstance(value, tuple) else [value]:
        is_path = isinstance(one, Path) or field.metadata.keys() & {"rebase", "maybe_path"}
        if is_path and field.name not in _READ_BY_THE_PRODUCER and _ADDRESS.match(str(one)):
            other = ", or a hub name such as org/name" if "maybe_path" in field.metadata else ""
            raise UserError(f"{label} takes a path on this machine, not an address ({given}). Use a local copy{other}.")
    if field.metadata.get("maybe_path") and base and (base / value).exists():
        value = str(base / value)
    if base and "rebase" in field.metadata:
        value = field.metadata["rebase"](base, value)
    if isinstance(value, int | float):
        limits = field.metadata
        for key, words, holds in (
            ("least", "at least", value >= limits.get("least", -math.inf)),
            ("above", "above", value > limits.get("above", -math.inf)),
            ("most", "at most", value <= limits.get("most", math.inf)),
            ("below", "below", value < limits.get("below", math.inf)),
        ):
            if not holds:
                raise UserError(f"{label} must be {words} {limits[key]}, not {given}.")
    return value


def _convert(hint: Any, value: Any, label: str, base: Path | None) -> Any:
    expected: list[str] = []
    for one in alternatives(hint):
        if typing.get_origin(one) is tuple:
            items = value if isinstance(value, list | tuple) else [value]
            return tuple(_convert(typing.get_args(one)[0], item, label, base) for item in items)
        if typing.get_origin(one) is Literal:
            if value in typing.get_args(one):
                return value
            expected += map(repr, typing.get_args(one))
        elif isinstance(one, type) and dataclasses.is_dataclass(one):
            if isinstance(value, one):
                return value
            if isinstance(value, dict):
                fields = fields_of(one)
                given = known(value, fields, label).items()
                return build(one, {key: checked(fields[key], v, f"{label}.{key}", base) for key, v in given}, label)
            expected.append("a table")
        elif (scalar := _scalar(one, value, base)) is not None:
            return scalar
        else:
            expected.append(_NOUNS[one])
    raise UserError(f"{label} must be {' or '.join(expected)}, not {value!r}.")


def _scalar(kind: type, value: Any, base: Path | None) -> Any:
    """`value` as a `kind`, or None if it is not one."""
    if kind is bool or isinstance(value, bool):
        return value if type(value) is kind else None
    if kind in (str, Path):
        if not isinstance(value, str | Path) or value == "":
            return None
        if kind is Path and "://" in str(value):
            return Path(value)
        return str(value) if kind is str else (base or Path()) / user_path(value)
    try:
        number = float(value)
    except (TypeError, ValueError, OverflowError):
        return None
    if kind is float:
        return number if math.isfinite(number) else None
    return (int(value) if str(value).isdecimal() else int(number)) if number.is_integer() else None
