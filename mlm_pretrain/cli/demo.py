"""The real thing, small: a trainer and a producer at work on the text that ships with Python."""

import ast
import json
import signal
import subprocess
import sys
import sysconfig
import tempfile
import time
import warnings
import zlib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import IO

import numpy as np

from mlm_pretrain.common import CRASHED, REFUSED, UserError, formatting, log
from mlm_pretrain.run.folder import RunFolder
from mlm_pretrain.text.tokenizer import Tokenizer
from mlm_pretrain.text.vocabulary import train_tokenizer

_VOCABULARY, _LENGTH = 2000, 64
_HELD_OUT_ONE_IN = 25
_SETTINGS = f"""\
spool = "spool"
model = "tiny"
tokenizer = "tokenizer"
max_length = {_LENGTH}

[train]
out = "run"
recipe = "fast"
continual = false
batch_size = 32
grad_accum = 1
max_steps = 1500
eval_data = ["held-out.jsonl"]
eval_every_steps = 300

[produce]
inputs = ["text.jsonl"]
passes = "forever"
mask = "none"
clean = false
held_out = 0
shard_records = 4000
max_ready = 2
workers = 1
"""
_EXAMPLES = (
    "Return the [MASK] of items in the list.",
    "If the file does not exist, an exception is [MASK].",
    "Return True if the name is valid, and [MASK] otherwise.",
)


def demo(out: Path | None) -> int:
    if out and out.exists() and any(out.iterdir()):
        raise UserError(f"{out} is not empty. Give --out a new folder.")
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))  # An exception ends both programs too.
    with ExitStack() as stack:
        folder = (out or Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="mlm-demo-")))).absolute()
        texts, tokenizer = _prepare(folder)
        if status := _train(folder):
            return status if status == REFUSED else CRASHED
        learned = _show(folder, texts, tokenizer)
    print(f"\nThe settings, the run and the model are in {out}." if out else "\nTo keep the run, add --out DIR.")
    return 0 if learned else CRASHED


def _documents() -> Iterator[str]:
    """The language reference, and the standard library's docstrings, which are parsed rather than imported."""
    with suppress(ImportError):
        from pydoc_data.topics import topics

        yield from (paragraph for topic in topics.values() for paragraph in topic.split("\n\n"))
    library = Path(sysconfig.get_path("stdlib"))
    for path in sorted([*library.glob("*.py"), *library.glob("*/*.py")]):
        if path.parent.name not in ("test", "site-packages", "encodings", "pydoc_data"):
            with suppress(SyntaxError, ValueError, OSError), warnings.catch_warnings(action="ignore"):
                yield from _docstrings(ast.parse(path.read_bytes()))


def _docstrings(node: ast.AST) -> Iterator[str]:
    if isinstance(node, ast.Module | ast.ClassDef | ast.FunctionDef):
        yield from (ast.get_docstring(node) or "").split("\n\n")
        for child in node.body:
            yield from _docstrings(child)


def _is_prose(text: str) -> bool:
    return len(text) > 30 and sum(character.isalpha() or character == " " for character in text) > 0.9 * len(text)


def _prepare(folder: Path) -> tuple[list[str], Tokenizer]:
    documents = dict.fromkeys(filter(_is_prose, (" ".join(text.lower().split()) for text in _documents())))
    held_out = {text for text in documents if zlib.crc32(text.encode(errors="replace")) % _HELD_OUT_ONE_IN == 0}
    texts = [text for text in documents if text not in held_out]
    log.info("training a tokenizer on %d paragraphs of Python's own documentation", len(texts))
    tokenizer = train_tokenizer(texts, _VOCABULARY, lowercase=True)

    (folder / "tokenizer").mkdir(parents=True)
    for name, data in tokenizer.files().items():
        (folder / "tokenizer" / name).write_bytes(data)
    for name, part in (("text.jsonl", texts), ("held-out.jsonl", sorted(held_out))):
        (folder / name).write_text("".join(json.dumps({"text": text}) + "\n" for text in part))
    (folder / "pretrain.toml").write_text(_SETTINGS)
    return texts, tokenizer


@contextmanager
def _program(folder: Path, *words: str, output: IO[bytes] | None = None) -> Iterator[subprocess.Popen[bytes]]:
    command = [sys.executable, "-P", "-m", *words, "--config", "pretrain.toml"]
    with subprocess.Popen(command, cwd=folder, stdout=output, stderr=output) as process:
        try:
            yield process
        finally:
            process.terminate()


def _train(folder: Path) -> int:
    run = RunFolder(folder / "run")
    log.info("starting the trainer, on an empty spool")
    with _program(folder, "mlm_pretrain", "train") as trainer:
        while trainer.poll() is None and not (run.activity.exists() and "waiting" in run.activity.read_text()):
            time.sleep(0.1)
        if trainer.returncode is None:
            log.info("starting the producer, as a second process")
            with (
                (folder / "producer.log").open("wb") as output,
                _program(folder, "producer", output=output) as producer,
            ):
                while trainer.poll() is None:
                    if producer.poll() is not None:
                        said = (folder / "producer.log").read_text().splitlines()
                        log.error("the producer ended early:\n%s", formatting.lines(said))
                        return CRASHED
                    time.sleep(0.1)
        return trainer.returncode


def _show(folder: Path, texts: list[str], tokenizer: Tokenizer) -> bool:
    """Reload the checkpoint, and say whether it has learned more than how frequent each token is."""
    from mlm_pretrain.evaluation.held_out import held_out_records
    from mlm_pretrain.hardware.device import choose_device
    from mlm_pretrain.models.loading import load_model
    from mlm_pretrain.objectives import build_objective
    from mlm_pretrain.objectives.scoring import evaluate_on
    from mlm_pretrain.serving.fill_mask import Bert4torchFiller

    model = load_model(str(folder / "run/latest"))
    print("\nThe reloaded checkpoint fills in masks:")
    for text in _EXAMPLES:
        (guesses,) = Bert4torchFiller(model).fill(text, top_k=3)
        print(f"  {text:<58}{', '.join(f'{guess.token_str} ({guess.score:.0%})' for guess in guesses)}")

    records = held_out_records(folder / "held-out.jsonl", objective := build_objective(model), _LENGTH)
    loss = evaluate_on(choose_device("cpu"), objective, records)["loss"]
    seen = [token for one in tokenizer.backend.encode_batch(texts, add_special_tokens=False) for token in one.ids]
    counts = np.bincount(seen, minlength=tokenizer.vocab_size) + 1
    labels = np.concatenate([record.labels[record.labelled] for record in records])
    baseline = -np.log(counts[labels] / counts.sum()).mean()
    print(f"\nHeld-out loss of the model:               {loss:.3f}")
    print(f"Held-out loss of token frequencies alone: {baseline:.3f}")
    return bool(loss < baseline)
