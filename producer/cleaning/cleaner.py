"""--clean and --keep-out. Their stages take a batch at a time, since they work on arrays and ask the state in bulk."""

import itertools
import sqlite3
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field

from mlm_pretrain.formats.sections import Section
from producer.cleaning.decontaminate import TEST_OVERLAP, Decontaminator
from producer.cleaning.dedup import NEAR_DUPLICATE, Deduplicator, MinHashIndex
from producer.cleaning.digests import DUPLICATE
from producer.cleaning.dropped_samples import DroppedSamples
from producer.cleaning.holdout import Stage
from producer.cleaning.holdout_overlap import HELD_OUT_OVERLAP, HoldoutOverlap
from producer.cleaning.junk import BOILERPLATE, ENCODED, REPETITION, UNKNOWN, JunkFilter
from producer.cleaning.tables import Notes, Rows
from producer.sources.reader import KEPT, Passage

REASONS = (DUPLICATE, NEAR_DUPLICATE, REPETITION, BOILERPLATE, ENCODED, UNKNOWN, TEST_OVERLAP, HELD_OUT_OVERLAP)
_CACHE_KILOBYTES = 8000


@dataclass
class Losses:
    """Of one batch."""

    source: str
    read: int  # characters
    characters: Counter[str] = field(default_factory=Counter)  # by the reason that they were dropped for
    parts: Counter[str] = field(default_factory=Counter)  # documents that lost something, but not their beginning
    examples: list[tuple[str, str]] = field(default_factory=list)

    def add(self, reason: str, text: str, left: int = 0, *, is_part: bool) -> None:
        self.characters[reason] += len(text) - left
        self.parts[reason] += is_part
        self.examples.append((reason, text))


@dataclass
class Cleaner:
    """Without `junk`, it only keeps test texts out. `count` gets the losses of each first pass."""

    db: sqlite3.Connection
    junk: JunkFilter | None
    kept_out: Decontaminator | None
    holds_out: bool
    count: Callable[[list[Losses]], None]
    samples: DroppedSamples

    def __post_init__(self) -> None:
        self.db.execute(f"PRAGMA cache_size = -{_CACHE_KILOBYTES}")
        leaks = HoldoutOverlap(self.db) if self.junk else None
        self._leaks = leaks if leaks and (self.holds_out or leaks.has_any) else None

    def begin(self) -> None:
        """Reading goes on from what is saved, so forget what was read ahead of that."""
        self._originals, self._verdicts = MinHashIndex(self.db), dict[str, Rows]()
        if self._leaks:
            self._leaks.forget_unsaved()

    def may_hold_out(self, text: str) -> bool:
        return not self._leaks or self._leaks.is_unseen(text)

    def stage(self, source: str, number: int, hold_out: Stage) -> Callable[[list[Passage]], None]:
        """For one pass. Text is held out halfway, so that no copy and no junk is, and what overlaps it goes after."""
        verdicts = self._verdicts.setdefault(source, Rows(self.db, "verdicts", source))
        screen = self.junk and Deduplicator(
            self.junk, self._originals, verdicts, Rows(self.db, "taken", source, number)
        )

        def clean(passages: list[Passage]) -> None:
            notes, losses = passages[0].notes, Losses(source, sum(len(one.section.body) for one in passages))
            if self.kept_out:
                _cut(passages, self.kept_out.remainders([one.section for one in passages]), TEST_OVERLAP, losses)
            if screen:
                screen(_kept(passages), notes)
            self._hold_out(_kept(passages), hold_out, notes, losses)
            for before, passage in itertools.pairwise([passages[0], *passages]):
                if passage.fate in REASONS:
                    is_part = passage.section.start > 0 and before.fate not in REASONS
                    losses.add(passage.fate, passage.section.body, is_part=is_part)
            if not number:
                notes[self.count] = losses
            if not number or any(passage.is_new for passage in passages):
                notes[self.samples.save] = losses.examples

        return clean

    def _hold_out(self, passages: list[Passage], hold_out: Stage, notes: Notes, losses: Losses) -> None:
        held = hold_out(passages)
        if self._leaks:
            self._leaks.hold(held, notes)
            _cut(kept := _kept(passages), self._leaks.train(kept, notes), HELD_OUT_OVERLAP, losses)


def _kept(passages: Iterable[Passage]) -> list[Passage]:
    return [passage for passage in passages if passage.fate == KEPT]


def _cut(passages: Sequence[Passage], remainders: Mapping[int, Section | None], reason: str, losses: Losses) -> None:
    for index, rest in remainders.items():
        if rest:
            losses.add(reason, passages[index].section.body, len(rest.body), is_part=True)
            passages[index].section = rest
        else:
            passages[index].fate = reason
