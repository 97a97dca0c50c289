"""What each command does. It imports what it needs when it runs, so that --help is quick."""

import dataclasses
import json
import sys
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from mlm_pretrain import api
from mlm_pretrain.common import REFUSED, UserError, files
from mlm_pretrain.common.formatting import lines
from mlm_pretrain.common.program import importing_torch, show
from mlm_pretrain.config import commands, serving
from mlm_pretrain.config.features import Features
from mlm_pretrain.config.finetune import Finetune
from mlm_pretrain.config.train import ModelSettings, TrainConfig
from mlm_pretrain.run import finish
from mlm_pretrain.run.folder import RunFolder, read_json


def _demo(arguments: commands.Demo) -> int:
    from mlm_pretrain.cli.demo import demo

    return demo(arguments.out)


def _train(arguments: TrainConfig) -> None:
    api.train(arguments)


def _eval(arguments: commands.Eval) -> None:
    from mlm_pretrain.hardware.device import choose_device
    from mlm_pretrain.models.configs import is_fine_tuned

    device = choose_device(arguments.device)
    if is_fine_tuned(arguments.model):
        from mlm_pretrain.finetuning.saved import evaluate_classifier as evaluate
    else:
        from mlm_pretrain.evaluation.command import evaluate_model as evaluate

    _print(*evaluate(arguments, device), as_json=arguments.json)


def _stop(arguments: commands.Stop) -> None:
    run = RunFolder.existing(arguments.out)
    was_live = run.is_live()
    if was_live:
        show(f"Waiting for {arguments.out} to finish its step and its checkpoint.", file=sys.stderr)
        run.stop()
    latest = f"Its newest checkpoint is {run.latest.resolve()}." if run.latest.exists() else "It has no checkpoint."
    show(f"{arguments.out} {'has stopped' if was_live else 'is not running'}. {latest}")


def _finish(arguments: commands.Finish) -> None:
    run = RunFolder.existing(arguments.out)
    if run.finish.exists():
        raise UserError(f"{arguments.out} has already been asked to finish. To withdraw that, remove {run.finish}.")
    finish.request(run, arguments.steps)
    at_once = arguments.steps is None and Features.of(read_json(run.settings) or {}).ema
    action = "end" if at_once else "start its final decay"
    show(f"{arguments.out} will {action} {'at its next step' if run.is_live() else 'when it resumes'}.")


def _release(arguments: commands.Release) -> None:
    from mlm_pretrain.operations.release import release

    show(release(arguments.out, arguments.spool))


def _rewind(arguments: commands.Rewind) -> None:
    from mlm_pretrain.operations.rewind import rewind

    show(rewind(arguments.out, arguments.to, arguments.spool))


def _status(arguments: commands.Status) -> int:
    from mlm_pretrain.reports import comparison, status

    runs = [comparison.RunSummary.read(str(out), RunFolder.existing(out)) for out in arguments.out]
    values = [{"run": run.name, **vars(run.status), "verdict": dataclasses.asdict(run.status.verdict)} for run in runs]
    if len(runs) == 1:
        _print(values[0], lines(status.describe(runs[0].status, runs[0].name)), as_json=arguments.json)
    else:
        _print(values, lines(comparison.describe(runs)), as_json=arguments.json)
    return int(arguments.check and any(run.status.needs_attention for run in runs))


def _report(arguments: commands.Report) -> None:
    from mlm_pretrain.reports.report import write_report

    runs = {str(out): RunFolder.existing(out) for out in arguments.out}
    target = arguments.to or (arguments.out[0] / "report.html" if len(runs) == 1 else Path("runs.html"))
    write_report(runs, target)
    show(f"Wrote {target}. Open it in a browser.")


def _export(arguments: commands.Export) -> None:
    from mlm_pretrain.models import export

    def add_onnx(folder: Path) -> None:
        if arguments.onnx:
            from mlm_pretrain.serving.onnx_file import write_onnx

            write_onnx(folder, str(arguments.out))

    if not export.names_a_model(arguments.out):
        run = RunFolder.existing(arguments.out)
        step = export.export(
            run, arguments.to, arguments.checkpoint, blend=arguments.blend, bf16=arguments.bf16, add=add_onnx
        )
        what = f"step {step}"
    elif arguments.blend or arguments.checkpoint != "latest":
        raise UserError(f"--blend and --checkpoint are for a run, and {arguments.out} is a model. Leave them out.")
    else:
        export.export_model(what := str(arguments.out), arguments.to, bf16=arguments.bf16, add=add_onnx)
    show(f"Exported {what} to {arguments.to}." + " Its model.onnx agrees with torch in ONNX Runtime." * arguments.onnx)


def _extend(arguments: commands.Extend) -> None:
    from mlm_pretrain.extending.command import extend

    show(lines(extend(arguments)))


def _inspect(arguments: commands.Inspect) -> int:
    from mlm_pretrain.spool import inspection

    expected = None
    if model := arguments.model:
        from mlm_pretrain.models.loading import start_model

        options = {name: getattr(arguments, name) for name in ("objective", "tokenizer", "max_length")}
        expected = start_model(ModelSettings(model=model, **options)).expected
    elif arguments.tokenizer or arguments.objective:
        given = "--tokenizer" if arguments.tokenizer else "--objective"
        raise UserError(f"{given} needs --model, which may be a size such as tiny.")
    report = inspection.inspect(arguments.path, expected)
    _print(report, lines(inspection.describe(report)), as_json=arguments.json)
    return 0 if report["ok"] else REFUSED


def _fill_mask(arguments: commands.FillMask) -> None:
    from mlm_pretrain.models.loading import load_model
    from mlm_pretrain.serving.fill_mask import Bert4torchFiller, describe

    masks = Bert4torchFiller(load_model(arguments.model)).fill(arguments.text, arguments.top_k)
    values = [[prediction._asdict() for prediction in mask] for mask in masks]
    _print(values, lines(describe(masks).split("\n")), as_json=arguments.json)


def _finetune(arguments: Finetune) -> None:
    with importing_torch():
        from mlm_pretrain.finetuning.command import finetune
    from mlm_pretrain.finetuning.comparison import table

    comparison = finetune(arguments)
    _print(comparison, table(comparison), as_json=arguments.json)


def _serve(arguments: serving.Serve) -> None:
    if missing := [name for name in ("fastapi", "uvicorn") if find_spec(name) is None]:
        raise UserError(
            f"`serve` needs the extra [serve], and this environment lacks {', '.join(missing)}. In the project's "
            "folder, run `pip install '.[serve]'`, or use `./run.sh serve`, which installs it."
        )
    from mlm_pretrain.serving.server import serve

    serve(arguments)


def _chat(arguments: serving.Chat) -> int:
    from mlm_pretrain.serving.console import chat

    return chat(arguments)


def _print(value: object, text: str, *, as_json: bool) -> None:
    if as_json:
        text = files.to_json(value).decode().rstrip()
        print("".join(one if one.isprintable() or one == "\n" else json.dumps(one)[1:-1] for one in text))
    else:
        show(text)


# Each function's name is its command's, and the type of its argument declares the flags.
_ON_RUNS = _status, _report, _export, _stop, _finish, _rewind, _release
_ALL = _demo, _train, *_ON_RUNS, _extend, _inspect, _eval, _finetune, _fill_mask, _serve, _chat
COMMANDS: dict[str, Any] = {run.__name__[1:].replace("_", "-"): run for run in _ALL}
