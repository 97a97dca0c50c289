"""`mlm-pretrain`: arguments in, exit status out."""

import difflib
import sys
from collections.abc import Sequence
from typing import Any

from mlm_pretrain.cli.commands import COMMANDS
from mlm_pretrain.common import UserError
from mlm_pretrain.common.program import REFUSED, run_program
from mlm_pretrain.config.parsing import parse
from mlm_pretrain.ranks import launcher

PROGRAM = "mlm-pretrain"


def _usage() -> str:
    summaries = (
        f"  {name:<11}{str(command.arguments.__doc__).split('. ')[0].rstrip('.')}" for name, command in COMMANDS.items()
    )
    return "\n".join(
        [
            f"usage: {PROGRAM} COMMAND [ARGUMENTS]\n",
            "Pretrain masked language models on data that arrives while they train.\n",
            *summaries,
            f"\n`{PROGRAM} COMMAND --help` lists a command's flags. mlm-produce turns text into shards.",
        ]
    )


def _dispatch(words: Sequence[str]) -> int | None:
    if not words or words[0] in ("-h", "--help", "help"):
        print(_usage(), file=sys.stdout if words else sys.stderr)
        return 0 if words else REFUSED
    name, *arguments = words
    if name == "--version":
        from importlib.metadata import version

        print(PROGRAM, version(PROGRAM))
        return 0
    if (command := COMMANDS.get(name)) is None:
        close = difflib.get_close_matches(name, COMMANDS, n=1)
        raise UserError(f"there is no command {name!r}. " + (f"Did you mean {close[0]!r}?" if close else "See --help."))
    with launcher.refusing_once():
        parsed: Any = parse(command.arguments, arguments, f"{PROGRAM} {name}", command.section)
    return command.run(parsed)


def main(words: Sequence[str] | None = None) -> int:
    return run_program(lambda: _dispatch(sys.argv[1:] if words is None else words))
