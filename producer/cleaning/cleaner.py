"""The stages of cleaning, in their order. Most take a batch at a time, to work on arrays and ask the state in bulk."""

import itertools
import sqlite3
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from mlm_pretrain.config.produce import CleaningSettings
from mlm_pretrain.formats.pairs import is_pair, texts_in
from mlm_pretrain.formats.sections import Section
from mlm_pretrain.text.tokenizer import Tokenizer
from producer.cleaning.decontaminate import TEST_OVERLAP, Decontaminator
from producer.cleaning.dedup import NEAR_DUPLICATE, Deduplicator, MinHashIndex
from producer.cleaning.digests import DUPLICATE, DigestSet, drop_copies, take_part
from producer.cleaning.dropped_samples import DroppedSamples
from producer.cleaning.holdout import Holdout, HoldoutSampler
from producer.cleaning.holdout_file import HoldoutFile
from producer.cleaning.holdout_overlap import HELD_OUT_OVERLAP, HoldoutOverlap
from producer.cleaning.junk import BOILERPLATE, ENCODED, REPETITION, UNKNOWN, JunkFilter
from producer.cleaning.tables import Rows
from producer.sources.reader import KEPT, Passage

REASONS = (DUPLICATE, NEAR_DUPLICATE, REPETITION, BOILERPLATE, ENCODED, UNKNOWN, TEST_OVERLAP, HELD_OUT_OVERLAP)
_CACHE_KILOBYTES = 8000


@dataclass
class Losses:
    """What cleaning has dropped from one batch."""

    source: str
    read: int  # characters
    characters: Counter[str] = field(default_factory=Counter)  # by the reason that they were dropped for
    parts: Counter[str] = field(default_factory=Counter)  # documents that lost something, but not their beginning
    examples: list[tuple[str, str]] = field(default_factory=list)

    def add(self, reason: str, text: str, left: int = 0, *, is_part: bool) -> None:
        self.characters[reason] += len(text) - left
        self.parts[reason] += is_part
        self.examples.append((reason, text))

    def add_dropped(self, passages: Sequence[Passage]) -> None:
        for before, passage in itertools.pairwise([passages[0], *passages]):
            if passage.fate in REASONS:
                is_part = passage.section.start > 0 and before.fate not in REASONS
                self.add(passage.fate, passage.section.body, is_part=is_part)


class Cleaner:
    """`count` gets the losses of each first pass. `folder` is the producer's own, for the examples of dropped text."""

    def __init__(
        self,
        settings: CleaningSettings,
        db: sqlite3.Connection,
        folder: Path,
        tokenizer: Tokenizer,
        test_sets: Decontaminator | None,
        holdout: Holdout | None,
        count: Callable[[list[Losses]], None],
    ) -> None:
        self._settings, self._db, self._test_sets, self._holdout, self._count = settings, db, test_sets, holdout, count
        self._junk = JunkFilter(tokenizer) if settings.clean else None
        self.samples = DroppedSamples(db, folder) if settings.clean or test_sets else None
        if self.samples:
            db.execute(f"PRAGMA cache_size = -{_CACHE_KILOBYTES}")
        overlap = HoldoutOverlap(db) if settings.clean else None
        self._overlap = overlap if overlap and (settings.held_out or overlap.has_any) else None
        self._may_hold_out = lambda text: not self._overlap or is_pair(text) or self._overlap.is_unseen(text)
        path = settings.held_out_file
        self._file = HoldoutFile(path, settings.held_out, db, self._may_hold_out) if path else None

    def forget_unsaved(self) -> None:
        """Call this whenever reading starts from the saved position: what was read ahead of that comes again."""
        self._index, self._verdicts = MinHashIndex(self._db), dict[str, Rows]()
        share = self._settings.share_to_spool
        self._sampler = self._holdout and HoldoutSampler(self._db, share, self._may_hold_out, self._holdout)
        if self._overlap:
            self._overlap.forget_unsaved()

    def by_document(self, passages: Iterator[Passage], source: str, number: int) -> Iterator[Passage]:
        """--part and --deduplicate, for one pass. What they leave out does not count towards a batch's size."""
        passages = take_part(passages, *self._settings.part_of)
        return drop_copies(passages, DigestSet(self._db, source, number)) if self._settings.deduplicate else passages

    def by_batch(self, source: str, number: int) -> Callable[[list[Passage]], None]:
        """The other stages, for one pass. Holding out comes after deduplication, so no copy and no junk is held out."""
        verdicts = self._verdicts.setdefault(source, Rows(self._db, "verdicts", source))
        taken = Rows(self._db, "taken", source, number)
        deduplicate = self._junk and Deduplicator(self._junk, self._index, verdicts, taken)

        def clean(passages: list[Passage]) -> None:
            notes, losses = passages[0].notes, Losses(source, sum(len(one.section.body) for one in passages))
            if self._test_sets:
                _cut(passages, _without_tests(passages, self._test_sets), TEST_OVERLAP, losses)
            if deduplicate:
                deduplicate(_kept(passages), notes)
            held = self._file.hold_out(_kept(passages)) if self._file else []
            held += self._sampler.hold_out(source, _kept(passages)) if self._sampler else []
            if self._overlap:
                self._overlap.add_held_out([text for text in held if not is_pair(text)], notes)
                _cut(kept := _texts(passages), self._overlap.add_trained(kept, notes), HELD_OUT_OVERLAP, losses)
            if self.samples:
                losses.add_dropped(passages)
                if not number:
                    notes[self._count] = losses
                if not number or any(passage.is_new for passage in passages):
                    notes[self.samples.save] = losses.examples

        return clean


def _kept(passages: Iterable[Passage]) -> list[Passage]:
    return [passage for passage in passages if passage.fate == KEPT]


def _texts(passages: Iterable[Passage]) -> list[Passage]:
    """Without the pairs, which are never cut, and of which several may rightly share an answer."""
    return [passage for passage in _kept(passages) if not is_pair(passage.section.text)]


def _without_tests(passages: Sequence[Passage], test_sets: Decontaminator) -> dict[int, Section | None]:
    """A pair goes whole if any of its texts overlaps a test."""
    paired = [
        (n, text) for n, one in enumerate(passages) if is_pair(one.section.text) for text in texts_in(one.section.text)
    ]
    found = test_sets.remainders(
        [*(one.section for one in passages), *(Section(text, 0, len(text)) for _, text in paired)]
    )
    owners, pairs = [*range(len(passages)), *(n for n, _ in paired)], {n for n, _ in paired}
    return {owners[index]: None if owners[index] in pairs else rest for index, rest in found.items()}


def _cut(passages: Sequence[Passage], remainders: Mapping[int, Section | None], reason: str, losses: Losses) -> None:
    for index, rest in remainders.items():
        if rest:
            losses.add(reason, passages[index].section.body, len(rest.body), is_part=True)
            passages[index].section = rest
        else:
            passages[index].fate = reason
