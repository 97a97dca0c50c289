"""Turn each source's batches into a stream of records, and interleave the streams by their weights."""

import dataclasses
import itertools
from collections import deque
from collections.abc import Callable, Iterator, Sequence

from mlm_pretrain.common.errors import UserError
from mlm_pretrain.config.produce import ProduceConfig
from producer.cleaning.held_out import HeldOutFile
from producer.publishing.accounts import Accounts, Position
from producer.publishing.state import State
from producer.records.batching import Batch, Reader
from producer.records.causal import Cutter
from producer.records.masked import Finished, Result
from producer.records.workers import Workers


class Feed:
    """One source's records. Reading runs ahead, but the state learns of a batch only when its records are next."""

    def __init__(
        self,
        reader: Reader,
        config: ProduceConfig,
        state: State,
        workers: Workers,
        cutter: Cutter,
        held_out: HeldOutFile | None,
        accounts: Accounts,
    ) -> None:
        self.source = reader.source
        self._reader, self._state, self._workers = reader, state, workers
        self._cutter, self._held_out, self._accounts = cutter, held_out, accounts
        # The passes that are owed take up whatever is new. Repeats come after them, for as long as they are wanted.
        self._owed = 0 if config.passes == "forever" else config.passes
        self._repeats = config.passes == "forever" or self.source.weight < 1
        self.position = Position(**state.get(f"source {self.source.name}", {}))
        self._records = state.pending(self.source.name)  # The next one is last.
        self._records_saved = True
        if self.source.only_pipes:  # What came through a pipe in an earlier run says nothing of this one.
            old = self.position
            self.position = Position(
                old.batches, clock=old.clock, has_text=bool(self._records or old.tail), tail=old.tail
            )
        self.rewind()

    def rewind(self) -> None:
        """Look at the files again."""
        self._reader.in_flight.clear()
        self._ahead: deque[tuple[Batch, Callable[[], Result]]] = deque()
        self._tasks = self._start_batches()
        self._made_in_pass = 0

    def peek(self) -> Finished | None:
        while not self._records and self._upcoming():
            self._take_up(*self._ahead.popleft())
        return self._records[-1] if self._records else None

    def take(self) -> None:
        record = self._records.pop()
        self.position.due = max(0, self.position.due - 1)
        self.position.clock += record.tokens / self.source.weight
        self._accounts.add_record(self.source.name, record)

    def owes(self) -> bool:
        """Whether records of the passes that were asked for are still to come."""
        while not (self._records and self.position.pass_number < self._owed):
            batch = self._upcoming()
            if not batch or batch.pass_number >= self._owed:
                # A source that repeats has text to fill its tail up with.
                return self._repeats and self.position.due > 0 and self.peek() is not None
            if self._records and batch.sections:
                return True
            self._take_up(*self._ahead.popleft())
        return True

    def last_record(self) -> Finished | None:
        """When no more text will come to fill it, the tail as a short record."""
        if self._repeats or self._records or not self.position.tail:
            return None
        self._records, self._records_saved = [self._cutter.record(self.position.tail)], False
        self.position.tail = []
        return self._records[-1]

    def save(self) -> None:
        self._state.set(f"source {self.source.name}", dataclasses.asdict(self.position))
        if self._records_saved:
            self._state.trim_pending(self.source.name, len(self._records))
        else:
            self._state.set_pending(self.source.name, self._records)
        self._records_saved = True

    def _start_batches(self) -> Iterator[tuple[Batch, Callable[[], Result]]]:
        repeats = itertools.count(max(self._owed, self.position.repeat)) if self._repeats else ()
        count = self.position.batches
        for number in itertools.chain(range(self._owed), repeats):
            for batch in self._reader.batches(number):
                count += bool(batch.sections)
                yield batch, self._workers.start(batch.sections, self._reader.seed(1, count))

    def _upcoming(self) -> Batch | None:
        self._ahead += itertools.islice(self._tasks, self._workers.appetite - len(self._ahead))
        return self._ahead[0][0] if self._ahead else None

    def _take_up(self, batch: Batch, result: Callable[[], Result]) -> None:
        name, number, position = self.source.name, batch.pass_number, self.position
        records, unknown, uncut = result()
        tokens = len(uncut) + sum(record.tokens for record in records)
        cut, position.tail = self._cutter.cut([*position.tail, *uncut])
        records += reversed(cut)
        self._state.set_marks(name, number, batch.marks)
        self._state.add_seen(name, number, batch.digests)
        self._reader.in_flight -= {(number, key) for key in batch.digests}
        if self._held_out:
            self._held_out.add(batch.held_out)
        if batch.sections:
            self._records, self._records_saved = records, False
            position.batches, position.pass_number = position.batches + 1, number
            if number < self._owed:
                position.due = len(records) + bool(position.tail)
        position.has_text |= bool(tokens) or batch.counts.total() > batch.counts["documents"]
        if number == 0:
            position.pass_records += len(records)
            position.pass_tokens += tokens
            position.measured |= batch.ends_pass
        self._accounts.add_batch(name, batch.counts, unknown, number + batch.progress)
        self._made_in_pass += tokens
        if batch.ends_pass:
            self._end_pass(batch)

    def _end_pass(self, batch: Batch) -> None:
        if batch.pass_number >= self._owed:
            self.position.repeat = batch.pass_number + 1
            if batch.pass_number:  # The first pass is the record of what is not new.
                self._state.forget_pass(self.source.name, batch.pass_number)
            if batch.whole_pass and not self._made_in_pass:  # Repeating nothing would never end.
                self._ahead.clear()
                self._tasks = iter(())
        self._made_in_pass = 0


def mixed(feeds: Sequence[Feed], config: ProduceConfig, final: bool) -> Iterator[tuple[Feed, Finished]]:
    """Offer the next record of the source that is furthest behind its weight. `Feed.take` accepts it.

    A mixture ends when every source has had its passes, so all but the one that lasts longest repeat.
    `final` says that no new text is about to come.
    """
    while config.passes == "forever" or any(feed.owes() for feed in feeds):
        offers = [(feed, record) for feed in feeds if (record := feed.peek())]
        if not offers:
            return
        feed, record = min(offers, key=lambda offer: offer[0].position.clock)
        for idle in (other for other in feeds if not other.peek()) if len(offers) < len(feeds) else ():
            if not config.watch:
                raise UserError(
                    f"the source {idle.source.name} has no text, so its weight cannot be met. Check its inputs."
                )
            idle.position.clock = max(idle.position.clock, feed.position.clock)  # It must not catch up in a burst.
        yield feed, record
    if final:
        yield from ((feed, record) for feed in feeds if (record := feed.last_record()))
