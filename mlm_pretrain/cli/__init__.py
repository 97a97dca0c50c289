"""`mlm-pretrain`: arguments in, exit status out."""

import difflib
import sys
from collections.abc import Sequence

from mlm_pretrain.cli.commands import COMMANDS
from mlm_pretrain.common import REFUSED, UserError
from mlm_pretrain.common.program import run_program
from mlm_pretrain.config.commands import OnRun, OnRuns
from mlm_pretrain.config.parsing import parse
from mlm_pretrain.distributed import launcher

PROGRAM = "mlm-pretrain"


def _usage() -> str:
    docs = {name: run.__annotations__["arguments"].__doc__ for name, run in COMMANDS.items()}
    return "\n".join(
        [
            f"usage: {PROGRAM} COMMAND [ARGUMENTS]\n",
            "Pretrain masked language models on data that arrives while they train.\n",
            *(f"  {name:<11}{doc.split('. ')[0].rstrip('.')}" for name, doc in docs.items()),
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
    if (run := COMMANDS.get(name)) is None:
        close = difflib.get_close_matches(name, COMMANDS, n=1)
        raise UserError(f"there is no command {name!r}. " + (f"Did you mean {close[0]!r}?" if close else "See --help."))
    kind = run.__annotations__["arguments"]
    section = "train" if name == "train" or issubclass(kind, OnRun | OnRuns) else None  # of the file of --config
    with launcher.refusing_once():
        parsed = parse(kind, arguments, f"{PROGRAM} {name}", section)
    return run(parsed)


def main(words: Sequence[str] | None = None) -> int:
    return run_program(lambda: _dispatch(sys.argv[1:] if words is None else words))
