"""Junk is stopped before any step has it, and all language passes."""

import argparse
import math
import random
import re
import signal
import string
from pathlib import Path

import numpy as np
import pytest

from mlm_pretrain.guards.junk_screen import JunkScreen, judge
from mlm_pretrain.spool.inspection import find_stems
from mlm_pretrain.spool.reader import Shard
from mlm_pretrain.text.tokenizer import Tokenizer, wordpiece
from producer.cli import main as produce
from tests import faults
from tests.guards.texts import (
    PROSE,
    TOKENIZER,
    VOCABULARY,
    feed,
    held_out_loss,
    in_cyrillic,
    junk,
    move_back,
    outcomes,
    reader,
    records,
)
from tests.shards import SPECIAL
from tests.support import soak
from tests.text.samples import save, toy_tokenizer


def verdict(text, count=200, change=lambda ids: ids):
    return judge([change(np.array(one["input_ids"])) for one in records(text, count, length=128)], TOKENIZER)


@pytest.mark.parametrize(
    ("kind", "words"),
    [
        ("base64", "encoded bytes"),
        ("repeated", "repeats the same few lines"),
        ("script", "unknown to the vocabulary"),
        ("numbers", "hardly a word"),
        ("letters", "no order"),
        ("stuffed", "no order"),
        ("shuffled", "no order"),
        ("misread", "wrong encoding"),
    ],
)
def test_each_kind_of_junk_is_named(kind, words):
    assert words in verdict(junk(kind))


@pytest.mark.parametrize(
    ("written", "read"), [("utf-8", "cp1252"), ("utf-8", "cp437"), ("utf-8", "mac-roman"), ("cp1251", "latin-1")]
)
def test_wrong_encodings_are_named_where_the_vocabulary_can_write_them(written, read):
    tokenizer, text = toy_tokenizer("byte-level"), in_cyrillic(PROSE[:5000])
    real, misread = (
        tokenizer.plain.encode(one).ids for one in (text, text.encode(written, "ignore").decode(read, "replace"))
    )
    assert judge(np.array_split(real, 20), tokenizer) is None
    assert "wrong encoding" in judge(np.array_split(misread, 20), tokenizer)


def test_another_tokenizers_ids_are_named():
    others = np.r_[:5, np.roll(np.arange(5, len(VOCABULARY)), -len(VOCABULARY) // 10)]
    assert "never give these ids" in verdict(PROSE, change=others.__getitem__)


def log_lines():
    rng = random.Random(0)
    lines = (
        f"12:{n // 60 % 60}:{n % 60} info worker {rng.randrange(9)} finished job {n} without error" for n in range(3000)
    )
    return "\n".join(lines)


def trace_lines():
    rng = random.Random(0)
    return "\n".join(f"info trace {rng.randbytes(32).hex()} {rng.randbytes(16).hex()} ok" for _ in range(500))


@pytest.mark.parametrize("count", [1, 5, 40, 200])
@pytest.mark.parametrize("kind", ["prose", "code", "logs", "hashes", "new language"])
def test_language_passes_however_little_there_is(kind, count):
    texts = {"prose": PROSE, "code": Path(argparse.__file__).read_text(), "logs": log_lines(), "hashes": trace_lines()}
    assert verdict(texts.get(kind) or in_cyrillic(PROSE), count) is None


@pytest.mark.parametrize("kind", ["prose", "code"])
@pytest.mark.parametrize("count", [1, 4, 20])
@pytest.mark.parametrize("copies", [4, 40])
def test_a_little_text_passes_when_another_producer_has_repeated_it(kind, count, copies):
    text = PROSE if kind == "prose" else Path(argparse.__file__).read_text()
    assert judge([np.array(one["input_ids"]) for one in records(text, count, length=128)] * copies, TOKENIZER) is None


@pytest.mark.parametrize(("objective", "passes"), [("mlm", 4), ("mlm", 40), ("causal", 300)])
def test_passes_make_no_boilerplate_of_a_little_text_and_hide_none(tmp_path, objective, passes):
    options = ["--tokenizer", save(TOKENIZER, tmp_path / "tokenizer"), "--objective", objective, "--passes", passes]
    options += ["--max-length", 128, "--workers", 1, "--no-clean", "--held-out", 0]

    def verdicts(name, text, *more):
        (tmp_path / f"{name}.txt").write_text(text)
        assert not produce([*map(str, [tmp_path / f"{name}.txt", "--spool", tmp_path / name, *options, *more])])
        return {JunkScreen(TOKENIZER)(Shard(stem)) for stem in find_stems(tmp_path / name)}

    for name, text in {"line": PROSE[:100], "page": PROSE[:2000], "log": log_lines()[:2000]}.items():
        assert verdicts(name, text) == {None}, name
    [reason] = verdicts("boilerplate", junk("repeated")[:40_000], "--passes", 4)
    assert "repeats the same few lines" in reason


@pytest.mark.parametrize("objective", ["mlm", soak("causal")])
@pytest.mark.slow
def test_junk_between_good_shards_changes_nothing_and_is_trained_if_moved_back(processes, tmp_path, objective):
    options = {"objective": objective, "continual": True, "max_steps": None}
    clean, dirty = (
        reader(processes, tmp_path / "clean", screen=False, **options),
        reader(processes, tmp_path / "dirty", **options),
    )
    kinds, log = ("base64", "repeated", "script"), ""
    for number, kind in enumerate(kinds):
        for job in (clean, dirty):
            feed(job, f"good-{number}", first=160 * number)
        feed(dirty, kind, junk(kind))
        clean.train()
        log += dirty.train(faults.die_in_step(3), status=-signal.SIGKILL).log + dirty.train().log

    assert dirty.weights == clean.weights and held_out_loss(dirty) < math.log(len(VOCABULARY)) - 0.5
    assert [name for name, outcome in outcomes(dirty).items() if outcome == "quarantined"] == list(kinds)
    assert log.count("does not read as language") == 3 and "flagged" not in log
    reason = (dirty.spool / "quarantine/repeated.reason.txt").read_text()
    assert "here to" in reason and "To train it all the same, move its files back" in reason

    feed(dirty, "repeated", junk("repeated"))
    dirty.train()
    assert dirty.weights == clean.weights, "the same junk, sent again, is no plea for it"
    move_back(dirty)
    dirty.train()
    assert set(outcomes(dirty).values()) == {"trained"}


def test_greek_is_not_taken_for_a_wrong_encoding_nor_single_words_for_shuffled_ones():
    greek = "αβγδεζηθικλμνξοπρστυφχψω"
    known = sorted(set(re.findall("[a-z]{3,}", PROSE.lower())))
    words = sorted({word + end for word in known for end in ("", "s", "ed", "ing")})
    vocabulary = [*SPECIAL, *greek, *(f"##{letter}" for letter in greek), *words]
    tokenizer = Tokenizer(wordpiece({token: number for number, token in enumerate(vocabulary)}, lowercase=True))
    text = re.sub("[^a-x ]", "", PROSE[:30_000].lower()).translate(str.maketrans(string.ascii_lowercase[:24], greek))
    assert judge(np.array_split(tokenizer.plain.encode(text).ids, 200), tokenizer) is None
    assert judge([np.array(tokenizer.plain.encode(word).ids) for word in words], tokenizer) is None
    assert judge(np.array_split(tokenizer.plain.encode(" ".join(words)).ids, 100), tokenizer) is None
