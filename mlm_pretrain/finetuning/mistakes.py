"""Where a model goes wrong: by class, by confusion, and row by row."""

from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import product
from typing import Any

import numpy as np

from mlm_pretrain.common import formatting
from mlm_pretrain.formats.tags import entities
from mlm_pretrain.tasks.examples import Example
from mlm_pretrain.tasks.scores import Answer

_NOTHING = "(nothing)"
_SHOWN, _WIDTH = 3, 45  # rows of each table in the terminal, and characters of a cell

_Found = set[tuple[Any, ...]]  # each as its class, and for an entity its first and last word
_Tables = dict[str, list[list[str]]]  # by title, each with its header first


class Mistakes:
    def __init__(self, examples: Sequence[Example], answers: Sequence[Answer], labels: Sequence[str]) -> None:
        self._hits, self._expected, self._given, self._confusions = (
            Counter[str](),
            Counter[str](),
            Counter[str](),
            Counter[tuple[str, str]](),
        )
        self._wrong: list[tuple[float, Example, _Found, _Found]] = []
        for example, answer in zip(examples, answers, strict=True):
            right, ours = (_found(example, its) for its in (example.labels, answer.labels))
            for counter, found in ((self._hits, right & ours), (self._expected, right), (self._given, ours)):
                counter.update(name for name, *_ in found)
            if right != ours:
                self._confusions.update(_confusions(right - ours, ours - right))
                self._wrong.append((_sureness(example, answer, labels), example, right - ours, ours - right))
        self._wrong.sort(key=lambda one: -one[0])

    def in_brief(self) -> list[str]:
        if not self._wrong:
            return ["It makes no mistake."]
        short = {
            title: [[*map(_shortened, row)] for row in rows[: 1 + _SHOWN]] for title, rows in self._tables().items()
        }
        return [*filter(None, _lines(short))]

    def in_full(self) -> list[str]:
        return [*_lines(self._tables())]

    def _tables(self) -> _Tables:
        hits, expected, given = self._hits, self._expected, self._given
        classes, confusions = [["class", "precision", "recall", "examples"]], [["label", "model-labelled", "times"]]
        rows = [["line", "sure", "label", "model-labelled", "text"]]
        for name in sorted(expected | given, key=lambda name: (hits[name] / (expected[name] + given[name]), name)):
            shares = (f"{hits[name] / its[name]:.1%}" if its[name] else "-" for its in (given, expected))
            classes.append([name, *shares, f"{expected[name]:,}"])
        for both, count in sorted(self._confusions.items(), key=lambda one: (-one[1], one[0])):
            confusions.append([*both, f"{count:,}"])
        for sure, one, missed, invented in self._wrong:
            rows.append(
                [str(one.line), f"{sure:.0%}", _shown(one, missed), _shown(one, invented), " | ".join(one.texts)]
            )
        return {
            "The weakest classes:": classes,
            "The commonest confusions:": confusions,
            "The rows that the model is most surely wrong about, whose labels may be wrong:": rows,
        }


def _lines(tables: _Tables) -> Iterator[str]:
    """A text's line breaks and control characters are spelled out, so that it stays in its row."""
    for title, rows in tables.items():
        yield title
        yield from (f"  {line}" for line in formatting.aligned([*map(formatting.printable, row)] for row in rows))
        yield ""


def _shortened(cell: str) -> str:
    return cell if len(cell) <= _WIDTH else f"{cell[: _WIDTH - 3]}..."


def _found(example: Example, labels: Sequence[str]) -> _Found:
    return {*entities(labels)} if example.words else {(label,) for label in labels}


def _confusions(missed: _Found, invented: _Found) -> Iterator[tuple[str, str]]:
    """An entity is confused only with one of the same words."""
    for place in {one[1:] for one in missed | invented}:
        yield from product(*([one[0] for one in its if one[1:] == place] or [_NOTHING] for its in (missed, invented)))


def _sureness(example: Example, answer: Answer, labels: Sequence[str]) -> float:
    """Of the surest of its wrong decisions."""
    if example.words:
        is_wrong = [right != ours for right, ours in zip(example.labels, answer.labels, strict=True)]
    elif len(answer.sureness) > 1:
        is_wrong = [(label in example.labels) != (label in answer.labels) for label in labels]
    else:
        is_wrong = [True]
    return float(np.max(answer.sureness, where=is_wrong, initial=0))


def _shown(example: Example, found: _Found) -> str:
    text, words = example.texts[0], example.words
    in_order = sorted(found, key=lambda one: (one[1:], one[0]))
    return (
        ", ".join(f"{text[words[at[0]][0] : words[at[1]][1]]}: {name}" if at else name for name, *at in in_order)
        or _NOTHING
    )
