"""Real English from Python's own manual, junk of several kinds, and a small model that learns them in seconds."""

import base64
import functools
import json
import random
import re
import string
from collections import Counter
from pydoc_data.topics import topics

from mlm_pretrain.text.tokenizer import Tokenizer, wordpiece
from tests.shards import CLS, SEP, SPECIAL, write_model, write_shard
from tests.trainers import Job

LENGTH = 32
PROSE = re.sub(r"[-=*+|]{3,}", " ", " ".join(dict.fromkeys(" ".join(topics.values()).split("\n\n"))))
_LETTERS = [*string.ascii_lowercase, *string.digits, *"абвгдежзиклмнопрстуфхцчшыэюя", *"ð¿¸°²µ¾½¼º»±³´·€ƒ„†‡ˆ‹‚…"]
_WORDS = [word for word, _ in Counter(re.findall("[a-z]{2,}", PROSE.lower())).most_common(600)]
VOCABULARY = [*SPECIAL, *string.punctuation, *_LETTERS, *(f"##{letter}" for letter in _LETTERS), *_WORDS]
TOKENIZER = Tokenizer(wordpiece({token: number for number, token in enumerate(VOCABULARY)}, lowercase=True))


def in_cyrillic(text):
    """A language with the same statistics, and no token in common."""
    return text.lower().translate(str.maketrans(string.ascii_lowercase, "абвгдежзиклмнопрстуфхцчшыэ"))


def junk(kind, seed=0):
    rng = random.Random(seed)
    words = PROSE.split()[:30_000]
    return {
        "base64": base64.encodebytes(rng.randbytes(50_000)).decode(),
        "repeated": f"click here to accept all {rng.choice(_WORDS)} cookies\n" * 5000,
        "script": "".join(chr(rng.randrange(0x4E00, 0x5000)) + "," * (rng.random() < 0.3) for _ in range(50_000)),
        "numbers": ", ".join(f"{rng.gauss(0, 9):.2f}" for _ in range(10_000)),
        "shuffled": " ".join(rng.sample(words, len(words))),
        "letters": "".join(rng.choices(string.ascii_lowercase + "   ", k=50_000)),
        "stuffed": " ".join(rng.choices(_WORDS[100:200], k=30_000)),
        "misread": in_cyrillic(PROSE[:50_000]).encode().decode("cp1252", "replace"),
    }[kind]


@functools.cache
def _ids(text):
    return TOKENIZER.plain.encode(text).ids


def records(text, count, first=0, length=LENGTH):
    ids, size = _ids(text), length - 2
    rows = [[CLS, *ids[place * size :][:size], SEP] for place in range(first, first + count)]
    assert len(rows[-1]) == length
    return [{"input_ids": row} for row in rows]


def reader(processes, folder, objective="mlm", **settings):
    """A job with steps of 16 records, and a checkpoint after each shard."""
    usual = {"batch_size": 16, "grad_accum": 1, "max_length": LENGTH, "schedule": "constant", "warmup_steps": 5}
    job = Job(processes, folder, objective=objective, **usual | {"checkpoint_min_seconds": 0} | settings)
    shape = {"max_position_embeddings": LENGTH, "vocab_size": len(VOCABULARY), "hidden_size": 32}
    write_model(job.model.parent, objective, **shape if objective == "mlm" else {"n_positions": LENGTH})
    (job.model.parent / "vocab.txt").write_text("\n".join(VOCABULARY) + "\n")
    return job


def feed(job, name, text=PROSE, count=160, first=0):
    return write_shard(job.spool / name, records(text, count, first))


def held_out_loss(job):
    stem = write_shard(job.folder / "held/out", records(PROSE, 100, first=3000))
    return json.loads(job.command("eval", job.run, "--data", stem, "--json").finish().out)["loss"]


def outcomes(job):
    return {line["name"]: line["outcome"] for line in job.ledger}


def move_back(job):
    for path in sorted((job.spool / "quarantine").iterdir()):
        path.rename(job.spool / path.name)
