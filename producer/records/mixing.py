"""Turn each source's batches into a stream of records, and interleave the streams by their weights."""

import itertools
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field

from mlm_pretrain.common import UserError
from mlm_pretrain.config.produce import Passes
from producer.records.batching import Batch, Record, Result
from producer.records.causal import Chunker
from producer.sources.inputs import Source
from producer.sources.reader import KEPT, Reader


@dataclass
class Position:
    """Where a source stands, over all runs."""

    batches: int = 0  # how many were taken up so far; the count seeds the next batch
    pass_number: int = 0  # of the pending records
    repeat: int = 0  # the pass that repeating has come to
    clock: float = 0.0  # tokens given, divided by the weight
    has_text: bool = False
    pass_tokens: int = 0
    measured: bool = False  # The first pass has ended, so its tokens are known.
    tail: list[int] = field(default_factory=list)  # causal tokens that do not fill a record yet
    due: int = 0  # how many of the next records hold text of the passes that --passes asks for
    files: list[str] = field(default_factory=list)  # that the pending records were made of
    pending: list[Record] = field(default_factory=list)  # made, and in no shard yet; the next one is last


@dataclass
class Feed:
    """One source's records. Reading runs ahead, but the position moves past a batch only when its records are next."""

    reader: Reader
    position: Position
    passes: Passes
    chunker: Chunker
    count: Callable[[Source, Batch, Result], None]
    forget_pass: Callable[[Source, int], None]
    after_batch: Callable[[], None]  # It may save the position.

    def __post_init__(self) -> None:
        self.source = self.reader.source
        # The owed passes, those of --passes, read whatever is new. Repeats follow while the mixture needs them.
        self._owed = 0 if self.passes == "forever" else self.passes
        self._repeats = self.passes == "forever" or self.source.weight < 1
        self.ahead: deque[Batch] = deque()  # read, and not yet taken up
        self.follow(iter(()))
        if not self._repeats and self.position.pass_number >= self._owed:
            self._give_up_pass()

    def _give_up_pass(self) -> None:
        """An earlier run made more passes. What it left is a repeat, unless it met text before the first pass did."""
        position = self.position
        if not self.reader.is_ahead_of_first(position.pass_number):
            position.pending, position.tail, position.due = [], [], 0
        position.pass_number = 0

    def pass_numbers(self) -> Iterator[int]:
        repeats = itertools.count(max(self._owed, self.position.repeat)) if self._repeats else ()
        return itertools.chain(range(self._owed), repeats)

    def follow(self, batches: Iterator[Batch]) -> None:
        """Go on with these batches, which start at the position."""
        self._batches, self._made_in_pass = batches, 0
        self._next: Batch | None = None
        self.ahead.clear()

    def peek(self) -> Record | None:
        while not self.position.pending and (batch := self._upcoming()):
            self._take_up(batch)
            self.after_batch()
        return self.position.pending[-1] if self.position.pending else None

    def take(self) -> None:
        """Move past the record that `peek` gave."""
        self.position.due = max(0, self.position.due - 1)
        self.position.clock += self.position.pending.pop().tokens / self.source.weight

    def owes(self) -> bool:
        """Whether records of the passes that were asked for are still to come."""
        position = self.position
        while self.passes != "forever" and not (position.pending and position.pass_number < self._owed):
            batch = self._upcoming()
            if not batch or batch.end.pass_number >= self._owed:
                # A source that repeats has text to fill its tail up with.
                return self._repeats and position.due > 0 and self.peek() is not None
            if position.pending and batch.sections:
                break
            self._take_up(batch)
            self.after_batch()
        return True

    def last_record(self) -> Record | None:
        """When no more text will come to fill it, the tail as a short record."""
        if self._repeats or self.position.pending or not self.position.tail:
            return None
        self.position.pending, self.position.tail = [self.chunker.record(self.position.tail)], []
        return self.peek()

    def take_up_read(self) -> None:
        """Move the position past what has been read, so that saving it saves that text. A later pass can wait."""
        while self._next or self.ahead:
            batch = self._next = self._next or self.ahead.popleft()
            if self.position.pending and batch.end.pass_number > self.position.pass_number:
                return
            self._take_up(batch)

    def take_up_first_pass(self) -> None:
        """Read on to the end of the first pass."""
        while (batch := self._upcoming()) and not batch.end.pass_number:
            self._take_up(batch)

    def rest(self) -> Iterator[tuple["Feed", Record]]:
        """Read no more, and offer the records that are made already."""
        self.follow(iter(()))
        while record := self.peek() or self.last_record():
            yield self, record

    def _upcoming(self) -> Batch | None:
        self._next = self._next or next(self._batches, None)
        return self._next

    def _take_up(self, batch: Batch) -> None:
        number, position, result = batch.end.pass_number, self.position, batch.result()
        self._next = None
        batch.end.save()
        for write, items in batch.notes.items():
            write(items)
        cut, position.tail = self.chunker.cut([*position.tail, *result.uncut])
        records = [*result.records, *reversed(cut)]
        tokens = len(result.uncut) + sum(record.tokens for record in result.records)
        if batch.sections:
            position.files = [*position.files, *batch.end.files] if position.pending else batch.end.files
            position.pending = records + position.pending
            position.batches, position.pass_number = position.batches + 1, number
            if number < self._owed:
                position.due = len(position.pending) + bool(position.tail)
        position.has_text |= bool(tokens) or (number == 0 and batch.fates.total() > batch.fates[KEPT])
        if number == 0:
            position.pass_tokens += tokens
            position.measured |= batch.ends_pass
        self.count(self.source, batch, result)
        self._made_in_pass += tokens
        if batch.ends_pass:
            self._end_pass(number, batch.end.is_whole)

    def _end_pass(self, number: int, is_whole: bool) -> None:
        if number >= self._owed:
            self.position.repeat = number + 1
            if number:  # The first pass is the record of what is not new.
                self.forget_pass(self.source, number)
            if is_whole and not self._made_in_pass:  # Repeating nothing would never end.
                self.follow(iter(()))
        self._made_in_pass = 0


def mixed(feeds: Sequence[Feed], watch: bool, final: bool) -> Iterator[tuple[Feed, Record]]:
    """Offer the next record of the source that is furthest behind its weight. `Feed.take` accepts it.

    A mixture ends when every source has had its passes, so all but the one that lasts longest repeat.
    `final` says that no new text is about to come.
    """
    while any(feed.owes() for feed in feeds):
        offers = [(feed, record) for feed in feeds if (record := feed.peek())]
        if not offers:
            return
        feed, record = min(offers, key=lambda offer: offer[0].position.clock)
        for idle in (other for other in feeds if not other.peek()) if len(offers) < len(feeds) else ():
            if not watch:
                raise UserError(
                    f"the source {idle.source.name} has no text, so its weight cannot be met. Check its inputs. "
                    "With --clean, they may be all junk, or copies of another source's."
                )
            idle.position.clock = max(idle.position.clock, feed.position.clock)  # Or it would catch up in a burst.
        yield feed, record
    if final:
        yield from ((feed, record) for feed in feeds if (record := feed.last_record()))
