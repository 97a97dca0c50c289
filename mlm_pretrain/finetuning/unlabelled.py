"""--unlabelled: a sample of its text as examples without labels, and a model that is pretrained on them."""

import json
import random
import re
import subprocess
import sys
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from mlm_pretrain.common import UserError, counted, log
from mlm_pretrain.finetuning.pretrained import Pretrained, load
from mlm_pretrain.formats import pairs
from mlm_pretrain.tasks.examples import Example
from mlm_pretrain.tasks.splitting import likeness_of
from mlm_pretrain.tasks.tagging import words_in
from mlm_pretrain.tasks.task import Task

_MOST_TEXTS = 50_000
_WORTH_SHOWING = re.compile(r"step \d+(:| on)|error|warning", re.IGNORECASE)  # The rest is of a run that will be gone.
_SENTENCE_END = re.compile(r"(?<=[.!?])\s+|(?<=[。！？])|\n")


def read_unlabelled(paths: Sequence[Path], task: Task, encoding: str | None) -> list[Example]:
    """In random order, and without copies. None is a labelled text, since any of those may be scored."""
    labelled, columns = [*task.train, *task.test], task.columns.texts
    readings = [{"pair_fields": ",".join(columns)}, {"pair_fields": pairs.AUTO}]
    if len(columns) == 1:
        readings = [{"text_field": columns[0]}, {}][:: -1 if columns[0].isdecimal() else 1]
    # Pairs often share one text, so only a whole pair counts as a test.
    request = {"inputs": [*map(str, paths)], "encoding": encoding, "most": _MOST_TEXTS}
    documents = _sample(request | {"tests": [one.texts[0] for one in labelled if len(one.texts) == 1]}, readings)
    longest = max(len(one.texts[0]) for one in labelled)
    known = {sign for one in labelled for sign in _signs(one.texts)}
    found = {
        _signs(texts)[0]: texts for document in documents for texts in _examples_in(document, len(columns), longest)
    }
    if not (kept := [texts for texts in found.values() if known.isdisjoint(_signs(texts))]):
        what = "pairs of texts" if len(columns) > 1 else "text"
        raise UserError(f"--unlabelled has no {what} besides those that are labelled. Give more, or leave it out.")
    kept = random.Random(0).sample(kept, min(len(kept), _MOST_TEXTS))
    log.info("--unlabelled gives %s besides the labelled ones", counted(len(kept), "text"))
    places = (words_in(texts[0]) if task.kind == "tags" else () for texts in kept)
    return [Example(0, texts, ("O",) * len(words), words) for texts, words in zip(kept, places, strict=True)]


def _signs(texts: tuple[str, ...]) -> list[frozenset[str]]:
    """What gives a copy away: all its texts in any order, and of a single text also each sentence."""
    sentences = _SENTENCE_END.split(texts[0]) if len(texts) == 1 else []
    return [frozenset(likeness_of(one)) for one in (texts, *([sentence] for sentence in sentences if sentence.strip()))]


def _sample(request: dict[str, Any], readings: Sequence[dict[str, str]]) -> list[str]:
    """By the first of the `readings` that finds text. producer/sampling.py is the other end."""
    errors = []
    for reading in readings:
        command = [sys.executable, "-P", "-m", "producer.sampling"]
        done = subprocess.run(
            command, input=json.dumps(request | reading), capture_output=True, text=True, close_fds=False
        )
        if not done.returncode:
            print(done.stderr, end="", file=sys.stderr)
            return list(json.loads(done.stdout))
        errors.append(done.stderr.strip().rpartition("error: ")[2])
    raise UserError(f"--unlabelled: {errors[0]}")


def _examples_in(document: str, texts: int, longest: int) -> Iterator[tuple[str, ...]]:
    """A document that is longer than any labelled text is taken by its sentences."""
    if texts > 1:
        yield from [tuple(pairs.texts_in(document)[:2])] * pairs.is_pair(document)
    else:
        pieces = _SENTENCE_END.split(document) if len(document) > longest else [document]
        yield from ((piece.strip()[: 2 * longest],) for piece in pieces if piece.strip())


def pretrained_on(
    texts: Sequence[Example], model: Pretrained, task: Task, seconds: float, device: str
) -> Pretrained | None:
    """By `mlm-pretrain train`, in a folder that is gone afterwards. None if that refuses the text."""
    with TemporaryDirectory() as folder:
        file, run = Path(folder, "texts.jsonl"), Path(folder, "run")
        file.write_text("".join(json.dumps({"text": text}) + "\n" for one in texts for text in one.texts))
        flags = f"--model={model.name}", f"--out={run}", f"--max-hours={seconds / 3600:.9f}", f"--device={device}"
        log.info("pretraining %s on the unlabelled text", model.name)
        command = [sys.executable, "-P", "-m", "mlm_pretrain", "train", str(file), *flags]
        with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True) as trainer:
            for line in trainer.stderr or ():
                if _WORTH_SHOWING.search(line):
                    print(line, end="", file=sys.stderr)
        if trainer.returncode:
            log.warning("pretraining has failed, so %s goes on without it", model.name)
            return None
        return replace(load(str(run / "latest"), task), name=model.name)
