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
_SHOWN, _WIDTH = 3, 140  # of each kind in the terminal, and characters of a line

_Found = set[tuple[Any, ...]]  # each as its class, and for an entity its first and last word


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
                self._wrong.append((_sureness(example, answer, labels), example, right, ours))
        self._wrong.sort(key=lambda one: -one[0])

    def in_brief(self) -> list[str]:
        return [line[:_WIDTH] for line in self._lines(_SHOWN) if line] if self._wrong else ["It makes no mistake."]

    def in_full(self) -> list[str]:
        return [*self._lines(None)]

    def _lines(self, most: int | None) -> Iterator[str]:
        """A text's line breaks and control characters are spelled out, so that it stays in its row."""
        hits, expected, given = self._hits, self._expected, self._given
        names = sorted(expected | given, key=lambda name: (hits[name] / (expected[name] + given[name]), name))
        shares = [
            (name, *(f"{hits[name] / its[name]:.1%}" if its[name] else "-" for its in (given, expected)))
            for name in names
        ]
        confusions = sorted(self._confusions.items(), key=lambda one: (-one[1], one[0]))
        tables: dict[str, list[Sequence[str]]] = {
            "The weakest classes:": [
                ("class", "precision", "recall", "examples"),
                *((*row, f"{expected[row[0]]:,}") for row in shares[:most]),
            ],
            "The commonest confusions:": [
                ("label", "model-labelled", "times"),
                *((*both, f"{count:,}") for both, count in confusions[:most]),
            ],
            "The rows that the model is most surely wrong about, whose labels may be wrong:": [
                ("line", "sure", "label", "model-labelled", "text"),
                *(
                    (str(one.line), f"{sure:.0%}", _shown(one, right), _shown(one, ours), " | ".join(one.texts))
                    for sure, one, right, ours in self._wrong[:most]
                ),
            ],
        }
        for title, rows in tables.items():
            yield from (
                title,
                *(f"  {line}" for line in formatting.aligned([*map(formatting.printable, row)] for row in rows)),
                "",
            )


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
