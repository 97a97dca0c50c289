"""What the training benchmarks share: running our trainer and the peers as processes, and reading what they did."""

import json
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from dataclasses import asdict, dataclass, replace
from pathlib import Path

PEERS = Path(__file__).with_name("peers.py")
ALL_OF_IT = ("--no-clean", "--held-out=0")  # for the producer


@dataclass
class Run:
    steps: list[dict]
    seconds: float  # of the whole process
    peak_bytes: int  # resident
    log: str


def flags(**options):
    return [word for name, value in options.items() for word in (f"--{name.replace('_', '-')}", str(value))]


def run_python(*arguments, as_lines=True):
    """Run to the end. The `steps` are the lines of JSON in its standard output, or else all of that."""
    with tempfile.TemporaryFile("w+") as out, tempfile.TemporaryFile("w+") as log:
        started = time.perf_counter()
        process = subprocess.Popen([sys.executable, *map(str, arguments)], stdout=out, stderr=log)
        _, status, usage = os.wait4(process.pid, 0)
        seconds, process.returncode = time.perf_counter() - started, os.waitstatus_to_exitcode(status)
        out.seek(0)
        log.seek(0)
        if process.returncode:
            sys.exit(f"{' '.join(process.args)} failed:\n{log.read()}")
        lines = [json.loads(line) for line in out if line.startswith('{"')] if as_lines else out.read()
        return Run(lines, seconds, usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024), log.read())


def run_peer(name, **options):
    return run_python(PEERS, name, *flags(**options))


def run_ours(shards, folder, *extra, **options):
    """The real `train` command, of a set length, on a copy of the spool `shards`. That and the run go into `folder`."""
    spool = shutil.copytree(shards, folder / "spool", copy_function=os.link)
    words = flags(spool=spool, out=folder / "run", **options)
    run = run_python("-m", "mlm_pretrain", "train", "--no-continual", *extra, *words)
    run.steps = [json.loads(line) for line in (folder / "run" / "metrics.jsonl").read_text().splitlines()]
    return run


def write_peer_config(path, size, vocab_size, max_length, objective="mlm", dropout=0.1, family="bert"):
    """The shape of one of our sizes. Whether the decoder is tied is left to each library's default."""
    from mlm_pretrain.models.configs import of_size  # It imports torch, and a child's peak starts at its parent's.

    rates = {"hidden_dropout_prob": dropout, "attention_probs_dropout_prob": dropout}
    config = asdict(replace(of_size(size, vocab_size), **rates)) | {"max_position_embeddings": max_length}
    del config["tie_word_embeddings"], config["model_type"]
    if objective == "causal":
        config = of_size(size, vocab_size, "gpt2").for_transformers() | {"n_positions": max_length}
        config |= dict.fromkeys(("embd_pdrop", "resid_pdrop", "attn_pdrop"), dropout)
    elif family == "modernbert":
        config = of_size(size, vocab_size, family).for_transformers() | {"max_position_embeddings": max_length}
        config |= dict.fromkeys(("embedding_dropout", "mlp_dropout", "attention_dropout"), dropout)
    path.write_text(json.dumps(config))
    return path


def excerpt(source, path, kilobytes):
    """Write the whole lines of a file's start, or with a negative size those of its end."""
    data = source.read_bytes()
    lines = (
        data[: 1000 * kilobytes].rpartition(b"\n")[0] if kilobytes > 0 else data[1000 * kilobytes :].partition(b"\n")[2]
    )
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(lines)
    return path


def score(folder, paths, length=512):
    """A model's loss on each text or spool, with the masks that `eval` makes."""
    import torch

    from mlm_pretrain.evaluation.held_out import held_out_records
    from mlm_pretrain.models.loading import load_model
    from mlm_pretrain.objectives import build_objective
    from mlm_pretrain.objectives.scoring import evaluate_on

    objective = build_objective(load_model(str(folder)))
    sets = [held_out_records(Path(path), objective, length) for path in paths]
    return [evaluate_on(torch.device("cpu"), objective, one)["loss"] for one in sets]


def probe_score(model, labelled):
    """What `train --task` would score the model, in percent."""
    import torch

    from mlm_pretrain.config.train import SteeringSettings
    from mlm_pretrain.evaluation.task import TaskProbe, read_task
    from mlm_pretrain.models.loading import load_model
    from mlm_pretrain.objectives import build_objective
    from mlm_pretrain.objectives.scoring import forward_on

    objective = build_objective(load_model(str(model)))
    probe = TaskProbe(read_task(SteeringSettings(task=labelled), None), objective.model)
    return probe.score(objective, forward_on(torch.device("cpu"), objective), lambda: False)["score"]


def spread(values, digits=0):
    """The median, and the range."""
    return f"{statistics.median(values):,.{digits}f} ({min(values):,.{digits}f}–{max(values):,.{digits}f})"


def print_table(header, rows):
    for row in (header, ["---"] * len(header), *rows):
        print("| " + " | ".join(map(str, row)) + " |")
