"""Fill a dataclass of settings from flags and from a TOML file. Flags win."""

import argparse
import dataclasses
import difflib
import math
import tomllib
import types
import typing
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Literal, NoReturn, TypeVar

from mlm_pretrain.common.errors import UserError
from mlm_pretrain.common.files import user_path

Settings = TypeVar("Settings")

_NOUNS = {int: "a whole number", float: "a number", bool: "true or false", str: "text", Path: "a path"}


def setting(default: Any, help: str, **details: Any) -> Any:
    """Declare a setting. Its type is the field's; `dataclasses.MISSING` as the default makes it required.

    The details are `metavar`; the bounds `least`, `above`, `most` and `below`; `positional`; `short` (a second flag);
    `flag=False` for what only the file can say; and `maybe_path` for text that may name a file, such as a model.
    A path in the file is taken from the file's own folder; `rebase(folder, value)` does that for one inside a text.
    """
    return dataclasses.field(default=default, metadata={"help": help, **details})


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def parse(kind: type[Settings], arguments: Sequence[str], program: str, section: str | None = None) -> Settings:
    """Read a command line. With a `section`, `--config FILE.toml` supplies what the flags do not."""
    parser = _Parser(program, description=kind.__doc__, allow_abbrev=False, argument_default=argparse.SUPPRESS)
    for field in _fields(kind).values():
        if field.metadata.get("flag", True):
            _add_argument(parser, field)
    if section:
        parser.add_argument("--config", metavar="FILE.toml", help="read settings from this file; flags override it")
    given = {name: value for name, value in vars(parser.parse_intermixed_args(arguments)).items() if value != []}
    values = read_file(kind, Path(given.pop("config")), section) if section and "config" in given else {}
    for name, value in given.items():
        values[name] = _checked(_fields(kind)[name], value, flag(name), base=None)
    return _build(kind, values, program)


def read_file(kind: type, path: Path, section: str) -> dict[str, Any]:
    """The values for `kind`: the file's top-level keys, which the programs share, and then those of `[section]`."""
    from mlm_pretrain.config.produce import ProduceConfig
    from mlm_pretrain.config.train import TrainConfig

    sections = {"train": _fields(TrainConfig), "produce": _fields(ProduceConfig)}
    try:
        shared = tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except OSError as error:
        raise UserError(f"{path}: {error.strerror}. Check --config.") from None
    except ValueError as error:
        raise UserError(f"{path} is not valid TOML in UTF-8: {error}.") from None
    tables = {name: shared.pop(name) for name in sections if isinstance(shared.get(name), dict)}
    values = _known(shared, sections["train"] | sections["produce"], f"{path}")
    values |= _known(tables.get(section, {}), sections[section], f"{path}, [{section}]")
    fields, base = _fields(kind), path.absolute().parent
    return {
        name: _checked(fields[name], value, f"{path}: {name}", base) for name, value in values.items() if name in fields
    }


def validate(settings: Any) -> None:
    """Check and convert a dataclass's values as if they came from flags, so that Python callers get the same."""
    for name, field in _fields(type(settings)).items():
        if (value := getattr(settings, name)) is not None:
            object.__setattr__(settings, name, _checked(field, value, flag(name), base=None))


def as_flags(settings: Any) -> list[str]:
    """A command line that `parse` reads back as `settings`, which has no positional field."""
    words = []
    for name in _fields(type(settings)):
        value = getattr(settings, name)
        if isinstance(value, bool):
            words.append(flag(name if value else f"no_{name}"))
        elif value is not None:
            words += [f"{flag(name)}={item}" for item in (value if isinstance(value, tuple) else [value])]
    return words


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UserError(f"{message}. See `{self.prog} --help`.")


def _fields(kind: type) -> dict[str, dataclasses.Field[Any]]:
    return {field.name: field for field in dataclasses.fields(kind)}


def _alternatives(hint: Any) -> list[Any]:
    is_union = typing.get_origin(hint) in (typing.Union, types.UnionType)
    return [one for one in (typing.get_args(hint) if is_union else [hint]) if one is not type(None)]


def _add_argument(parser: argparse.ArgumentParser, field: dataclasses.Field[Any]) -> None:
    hint, details = _alternatives(field.type)[0], field.metadata
    shown = field.default not in (None, (), dataclasses.MISSING) and not isinstance(field.default, bool)
    options: dict[str, Any] = {"help": details["help"].replace("%", "%%") + (f" (default: {field.default})" * shown)}
    many = typing.get_origin(hint) is tuple
    if hint is bool:
        options["action"] = argparse.BooleanOptionalAction
    else:
        choices = "|".join(typing.get_args(hint)) if typing.get_origin(hint) is Literal else None
        options["metavar"] = details.get("metavar", choices or {int: "N", float: "X"}.get(hint, field.name.upper()))
    if details.get("positional"):
        parser.add_argument(field.name, nargs="*" if many else "?", **options)
    else:
        repeated: dict[str, Any] = {"action": "append"} if many else {}
        parser.add_argument(*filter(None, [details.get("short"), flag(field.name)]), **options, **repeated)


def _known(table: Mapping[str, Any], fields: Mapping[str, object], where: str) -> dict[str, Any]:
    values = {key.replace("-", "_"): value for key, value in table.items()}
    for key in values.keys() - fields.keys():
        close = difflib.get_close_matches(key, [*fields, "train", "produce"], n=1)
        remedy = f"Did you mean {close[0]!r}?" if close else "The keys are the flags that --help lists."
        raise UserError(f"{where}: unknown setting {key!r}. {remedy}")
    return values


def _build(kind: type[Settings], values: dict[str, Any], where: str) -> Settings:
    for name, field in _fields(kind).items():
        if field.default is dataclasses.MISSING and name not in values:
            label = field.metadata.get("metavar", name.upper()) if field.metadata.get("positional") else flag(name)
            label = label if field.metadata.get("flag", True) else repr(name)
            raise UserError(f"{where} needs {label}: {field.metadata['help']}.")
    return kind(**values)


def _checked(field: dataclasses.Field[Any], given: Any, label: str, base: Path | None) -> Any:
    value = _convert(field.type, given, label, base)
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
    for one in _alternatives(hint):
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
                fields = _fields(one)
                known = _known(value, fields, label).items()
                return _build(one, {key: _checked(fields[key], v, f"{label}.{key}", base) for key, v in known}, label)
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
        return str(value) if kind is str else (base or Path()) / user_path(value)
    try:
        number = float(value)
    except (TypeError, ValueError, OverflowError):
        return None
    if kind is float:
        return number if math.isfinite(number) else None
    return (int(value) if str(value).isdecimal() else int(number)) if number.is_integer() else None
