"""Fill a dataclass of settings from flags and from a TOML file. Flags win."""

import argparse
import dataclasses
import tomllib
import typing
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Literal, NoReturn

from mlm_pretrain.common import UserError
from mlm_pretrain.config.fields import (
    NONE,
    Settings,
    alternatives,
    build,
    checked,
    fields_of,
    flag,
    groups_of,
    known,
)
from mlm_pretrain.config.produce import ProduceConfig
from mlm_pretrain.config.train import TrainConfig

_SECTIONS = {"train": fields_of(TrainConfig), "produce": fields_of(ProduceConfig)}


def parse(kind: type[Settings], arguments: Sequence[str], program: str, section: str | None = None) -> Settings:
    """Read a command line. With a `section`, `--config FILE.toml` supplies what the flags do not."""
    parsed = _Parser(kind, program, takes_file=bool(section)).parse_intermixed_args(arguments)
    given = {name: value for name, value in vars(parsed).items() if value != []}
    path, fields = given.pop("config", None), fields_of(kind)
    values = {name: checked(fields[name], value, flag(name), base=None) for name, value in given.items()}
    if section and path:
        values = read_file(kind, Path(path), section, has_input="inputs" in values) | values
    return build(kind, values, program)


def read_file(kind: type, path: Path, section: str, *, has_input: bool = False) -> dict[str, Any]:
    """The values for `kind`: the file's top-level keys, which the programs share, and then those of `[section]`."""
    try:
        shared = tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except OSError as error:
        raise UserError(f"{path}: {error.strerror}. Check --config.") from None
    except ValueError as error:
        raise UserError(f"{path} is not valid TOML in UTF-8: {error}.") from None
    tables = {name: shared.pop(name) for name in _SECTIONS if isinstance(shared.get(name), dict)}
    values = known(shared, _SECTIONS["train"] | _SECTIONS["produce"], f"{path}")
    own = known(tables.get(section, {}), _SECTIONS[section], f"{path}, [{section}]")
    if kind is TrainConfig:
        # The shared spool is where the two programs meet, and shared inputs are what mlm-produce feeds it with.
        values.pop("inputs", None)
        if has_input or "inputs" in own:
            values.pop("spool", None)
        values["config_file"] = path.absolute()
    fields, base = fields_of(kind), path.absolute().parent
    named = ((name, value) for name, value in (values | own).items() if name in fields)
    return {name: checked(fields[name], value, f"{path}: {name}", base) for name, value in named}


def as_flags(values: Mapping[str, Any]) -> list[str]:
    """A command line that gives either program these settings."""
    words = []
    for name, value in values.items():
        option = "--config" if name == "config_file" else flag(name)
        if isinstance(value, bool):
            words.append(option if value else flag(f"no_{name}"))
        elif value in (None, ()):
            words += [f"{option}={NONE}"] * _SECTIONS["train"][name].metadata.get("clearable", False)
        else:
            items = value if isinstance(value, tuple) else [value]
            words += [str(item) if name == "inputs" else f"{option}={item}" for item in items]
    return words


class _Parser(argparse.ArgumentParser):
    def __init__(self, kind: type, program: str, *, takes_file: bool) -> None:
        super().__init__(program, description=kind.__doc__, allow_abbrev=False, argument_default=argparse.SUPPRESS)
        fields, everyday = fields_of(kind), getattr(kind, "everyday", ())
        first = self.add_argument_group("everyday") if everyday else self
        headings: dict[str, Any] = {}
        for group in groups_of(kind):
            heading = self.add_argument_group(group.__name__.removesuffix("Settings").lower(), group.__doc__)
            headings |= {name: heading for name in fields_of(group) if name not in everyday}
        for name, field in fields.items():
            if field.metadata.get("flag", True):
                _add_argument(headings.get(name, first), field)
        if takes_file:
            first.add_argument("--config", metavar="FILE.toml", help="read settings from this file; flags override it")
        if everyday:  # A list of all the flags would push those off the first screen.
            inputs = (f" [{f.metadata['metavar']} ...]" for f in fields.values() if f.metadata.get("positional"))
            self.usage = f"%(prog)s [FLAGS]{''.join(inputs)}"

    def error(self, message: str) -> NoReturn:
        raise UserError(f"{message}. See `{self.prog} --help`.")


def _add_argument(parser: Any, field: dataclasses.Field[Any]) -> None:
    hint, details = alternatives(field.type)[0], field.metadata
    shown = field.default not in (None, (), "", dataclasses.MISSING) and not isinstance(field.default, bool)
    options: dict[str, Any] = {"help": details["help"].replace("%", "%%") + (f" (default: {field.default})" * shown)}
    many = typing.get_origin(hint) is tuple
    if hint is bool:
        options["action"] = argparse.BooleanOptionalAction
        # A flag of its own: one with an optional value would swallow the word that follows it.
        for word in (word for other in alternatives(field.type)[1:] for word in typing.get_args(other)):
            spelled = f"{flag(field.name)}={word}"
            parser.add_argument(spelled, dest=field.name, action="store_const", const=word, help=argparse.SUPPRESS)
    else:
        choices = "|".join(typing.get_args(hint)) if typing.get_origin(hint) is Literal else None
        options["metavar"] = details.get("metavar", choices or {int: "N", float: "X"}.get(hint, field.name.upper()))
    if details.get("positional"):
        parser.add_argument(field.name, nargs="*" if many else "?", **options)
    else:
        repeated: dict[str, Any] = {"action": "append"} if many else {}
        parser.add_argument(*filter(None, [details.get("short"), flag(field.name)]), **options, **repeated)
