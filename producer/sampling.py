"""A program for `finetune --unlabelled`: a request in JSON comes in, and a random sample of documents goes out."""

import json
import random
import sys
import threading
from itertools import accumulate, takewhile
from typing import Any

from mlm_pretrain.common.program import run_program
from mlm_pretrain.config.produce import ReadingSettings
from mlm_pretrain.formats.sections import Section
from producer.cleaning.decontaminate import Decontaminator
from producer.records.vocabulary import sample
from producer.sources.inputs import sources_of

_MOST_CHARACTERS = 8_000_000


def _sample(most: int, tests: list[str], **reading: Any) -> None:
    texts = [*sample(sources_of(ReadingSettings(**reading), [], watch=False), 0, 0.0, threading.Event())]
    texts = random.Random(0).sample(texts, min(most, len(texts)))
    fitting = takewhile(lambda size: size <= _MOST_CHARACTERS, accumulate(map(len, texts)))
    sections = [Section(text, 0, len(text)) for text, _ in zip(texts, fitting, strict=False)]
    left = dict(enumerate(sections)) | (Decontaminator(tests).remainders(sections) if tests else {})
    json.dump([section.body for section in left.values() if section], sys.stdout)


if __name__ == "__main__":
    sys.exit(run_program(lambda: _sample(**json.load(sys.stdin))))
