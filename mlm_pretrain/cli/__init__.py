"""`mlm-pretrain`: arguments in, exit status out. Each command imports what it needs, so --help is quick."""

import dataclasses
import difflib
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from mlm_pretrain import api
from mlm_pretrain.common import files
from mlm_pretrain.common.errors import UserError
from mlm_pretrain.common.log import REFUSED, run_program
from mlm_pretrain.config import commands, serving
from mlm_pretrain.config.parsing import parse
from mlm_pretrain.config.train import TrainConfig
from mlm_pretrain.ranks import launcher
from mlm_pretrain.run.folder import RunFolder
from mlm_pretrain.serving import extra

PROGRAM = "mlm-pretrain"


def _demo(arguments: commands.Demo) -> int:
    from mlm_pretrain.cli.demo import demo

    return demo(arguments.out)


def _train(config: TrainConfig) -> None:
    api.train(config)


def _eval(arguments: commands.Eval) -> None:
    from mlm_pretrain.evaluation.held_out import load_sets
    from mlm_pretrain.evaluation.scoring import describe, evaluate_model
    from mlm_pretrain.models.loading import load_model
    from mlm_pretrain.service import expected_by
    from mlm_pretrain.training.device import choose_device

    device, model = choose_device(arguments.device), load_model(arguments.model)
    (held_out,) = load_sets([f"data={arguments.data}"], model.tokenizer, expected_by(model), arguments.max_length)
    scores = evaluate_model(model, held_out.records, device)
    _print(scores, describe(scores), as_json=arguments.json)


def _stop(arguments: commands.Stop) -> None:
    run = RunFolder.existing(arguments.out)
    was_live = run.is_live()
    if was_live:
        print(f"Waiting for {arguments.out} to finish its step and its checkpoint.", file=sys.stderr)
        run.stop()
    latest = f"Its newest checkpoint is {run.latest.resolve()}." if run.latest.exists() else "It has no checkpoint."
    print(f"{arguments.out} {'has stopped' if was_live else 'is not running'}. {latest}")


def _finish(arguments: commands.Finish) -> None:
    from mlm_pretrain.run import finish

    run = RunFolder.existing(arguments.out)
    if run.finish.exists():
        raise UserError(f"{arguments.out} has already been asked to finish. To withdraw that, remove {run.finish}.")
    finish.request(run, arguments.steps)
    print(f"{arguments.out} will start its final decay {'at its next step' if run.is_live() else 'when it resumes'}.")


def _release(arguments: commands.Release) -> None:
    from mlm_pretrain.run.release import release

    print(release(arguments.out))


def _status(arguments: commands.Status) -> None:
    from mlm_pretrain.reports.status import describe, read_status

    status = read_status(RunFolder.existing(arguments.out))
    _print(dataclasses.asdict(status), "\n".join(describe(status, arguments.out)), as_json=arguments.json)


def _report(arguments: commands.Report) -> None:
    from mlm_pretrain.reports.report import write_report

    target = arguments.to or arguments.out / "report.html"
    write_report(RunFolder.existing(arguments.out), target)
    print(f"Wrote {target}. Open it in a browser.")


def _export(arguments: commands.Export) -> None:
    from mlm_pretrain.models.export import export

    step = export(RunFolder.existing(arguments.out), arguments.to, arguments.checkpoint, bf16=arguments.bf16)
    print(f"Exported step {step} to {arguments.to}.")


def _inspect(arguments: commands.Inspect) -> int:
    from mlm_pretrain.spool import inspection

    expected = None
    if model := arguments.model:
        from mlm_pretrain.models.loading import start_model
        from mlm_pretrain.service import expected_by

        options = {name: getattr(arguments, name) for name in ("objective", "tokenizer", "max_length")}
        expected = expected_by(start_model(TrainConfig(spool=Path(), out=Path(), model=model, **options)))
    elif arguments.tokenizer or arguments.objective:
        given = "--tokenizer" if arguments.tokenizer else "--objective"
        raise UserError(f"{given} needs --model, which may be a size such as tiny.")
    report = inspection.inspect(arguments.path, expected)
    _print(report, "\n".join(inspection.describe(report)), as_json=arguments.json)
    return 0 if report["ok"] else REFUSED


def _fill_mask(arguments: commands.FillMask) -> None:
    from mlm_pretrain.models.loading import load_model
    from mlm_pretrain.serving.fill_mask import fill_mask

    masks = fill_mask(load_model(arguments.model), arguments.text, arguments.top_k)
    text = "\n\n".join("\n".join(f"{p.score:6.1%}  {p.token_str}\t{p.sequence}" for p in mask) for mask in masks)
    _print([[dataclasses.asdict(prediction) for prediction in mask] for mask in masks], text, as_json=arguments.json)


def _serve(arguments: serving.Serve) -> None:
    extra.require("serve", "fastapi", "uvicorn", "transformers")
    from mlm_pretrain.serving.server import serve

    serve(arguments)


def _chat(arguments: serving.Chat) -> int:
    extra.require("chat", "transformers")
    from mlm_pretrain.serving.console import chat

    return chat(arguments)


def _print(value: object, text: str, *, as_json: bool) -> None:
    print(files.to_json(value).decode().rstrip() if as_json else text.encode(errors="backslashreplace").decode())


class _Command(NamedTuple):
    arguments: type
    run: Callable[[Any], int | None]
    section: str | None = None  # of the file that --config names


_COMMANDS = {
    "demo": _Command(commands.Demo, _demo),
    "train": _Command(TrainConfig, _train, "train"),
    "status": _Command(commands.Status, _status, "train"),
    "report": _Command(commands.Report, _report, "train"),
    "export": _Command(commands.Export, _export, "train"),
    "stop": _Command(commands.Stop, _stop, "train"),
    "finish": _Command(commands.Finish, _finish, "train"),
    "release": _Command(commands.Release, _release, "train"),
    "inspect": _Command(commands.Inspect, _inspect),
    "eval": _Command(commands.Eval, _eval),
    "fill-mask": _Command(commands.FillMask, _fill_mask),
    "serve": _Command(serving.Serve, _serve),
    "chat": _Command(serving.Chat, _chat),
}


def _usage() -> str:
    summaries = (
        f"  {name:<11}{str(command.arguments.__doc__).split('. ')[0].rstrip('.')}"
        for name, command in _COMMANDS.items()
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
    if (command := _COMMANDS.get(name)) is None:
        close = difflib.get_close_matches(name, _COMMANDS, n=1)
        raise UserError(f"there is no command {name!r}. " + (f"Did you mean {close[0]!r}?" if close else "See --help."))
    with launcher.refusing_once():
        parsed: Any = parse(command.arguments, arguments, f"{PROGRAM} {name}", command.section)
    return command.run(parsed)


def main(words: Sequence[str] | None = None) -> int:
    return run_program(lambda: _dispatch(sys.argv[1:] if words is None else words))
