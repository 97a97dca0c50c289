"""Fill shards, and publish each together with the position that it brings the producer to."""

import itertools
import json
import secrets
import threading
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from mlm_pretrain.common import UserError, files, log
from mlm_pretrain.config.produce import PublishingSettings
from mlm_pretrain.spool.format import MAX_FILES
from mlm_pretrain.spool.writer import ShardWriter, publish
from mlm_pretrain.text.tokenizer import Tokenizer
from producer.publishing.accounts import Accounts
from producer.publishing.held_out_sets import HeldOutSets
from producer.publishing.pacing import QUARANTINE_STREAK, Pacer
from producer.publishing.state import State, is_disk_full
from producer.reading.problems import Stopped
from producer.reading.sources import Source, label
from producer.records.batching import Record
from producer.records.mixing import Feed

STAGED = "staged"
_MANIFEST_BYTES = 1024
_OF_THOSE_FOR_FILES = 400
_MAX_INDEX_LINE = 36
_DISK_CHECK_RECORDS = 1000


@dataclass
class Publisher:
    """`watch` says that more text may come, so that having found none yet is no fault."""

    settings: PublishingSettings
    state: State
    accounts: Accounts
    held_out: HeldOutSets
    objective: str
    tokenizer: Tokenizer
    watch: bool
    stop: threading.Event
    _writer: ShardWriter | None = None

    def __post_init__(self) -> None:
        self._pacer = Pacer(self.settings, self.stop)

    def add(self, records: Iterable[tuple[Feed, Record]]) -> None:
        """Each feed moves past its record at the moment that this is in a shard."""
        for feed, record in records:
            if self._writer and not self._fits(self._writer.size, self._writer.records, record.data):
                self.flush()
            if not self._writer or self._writer.records % _DISK_CHECK_RECORDS == 0:
                self._pacer.wait_for_disk()
            writer = self._writer = self._writer or self._new_shard(record.data)
            writer.add(record.data)
            if self._files.get(feed.source) is not feed.position.files:
                self._files[feed.source] = feed.position.files
                self._named.update(feed.position.files)
            self._passes.add(feed.position.pass_number)
            feed.take()
            self.accounts.add_record(feed.source, record)
            if writer.records >= self.settings.shard_records:
                self.flush()
            if self.stop.is_set():
                raise Stopped

    def flush(self, *, delivered: bool = False) -> None:
        """Publish the open shard, if there is one, and commit the position. If `delivered`, no more text is at hand."""
        writer, state, positions = self._writer, self.state, self.accounts.positions
        if writer:
            writer.finish(**self._manifest(), **self._origins(writer), passes=len(self._passes))
            recent = state.get("shards", [])
            self._pacer.wait_for_trainer(recent)
            remembered = min(self.settings.max_ready, 1000) + QUARANTINE_STREAK
            state.set("shards", [*recent, writer.stem.name][-remembered:])
            state.set("shard_count", state.get("shard_count", 0) + 1)
        if self.watch or any(position.has_text for position in positions.values()):
            state.save(positions)
            self.held_out.close_if_due(
                delivered=delivered, repeating=all(one.pass_number for one in positions.values())
            )
        else:
            state.rollback()  # With no text found, the next run must read everything again, to say again what is wrong.
        state.commit()  # From here on the shard exists: a restart would publish it.
        self._writer = None
        self._publish(writer.stem.name if writer else None)
        self.accounts.commit(writer.stem.name if writer else None)

    def close(self) -> None:
        """Give up the open shard, and the work that was done for it."""
        writer, self._writer = self._writer, None
        self.accounts.rollback()
        if writer:
            writer.close()

    def recover(self) -> None:
        """Publish what the state has recorded, if it is still staged, and delete anything else."""
        self.state.rollback()
        self._publish(*self.state.get("shards", [None])[-1:])
        files.remove(self.state.folder / STAGED)

    def _publish(self, stem: str | None) -> None:
        try:
            self.held_out.publish(self.state.folder / STAGED, self.settings.spool, **self._manifest())
        except Exception as error:
            if not is_disk_full(error):
                raise
            self.state.rollback()
            log.warning("the disk is full, so a held-out set waits for the next shard, or the next start")
        if stem:
            publish(self.state.folder / STAGED / stem, self.settings.spool / stem)

    def _manifest(self) -> dict[str, Any]:
        origin = ", ".join(source.name or " ".join(map(label, source.inputs)) for source in self.accounts.sources)
        of_tokenizer = {"tokenizer_fingerprint": self.tokenizer.fingerprint, "lowercase": self.tokenizer.lowercase}
        return {"objective": self.objective, **of_tokenizer, "source": origin[:120]}

    def _origins(self, writer: ShardWriter) -> dict[str, Any]:
        """The files that a shard's batches were read from, as many as there is room for."""
        room = self._room(writer.size, writer.records) + _OF_THOSE_FOR_FILES
        names = sorted(self._named)[:MAX_FILES]
        sizes = itertools.accumulate(len(json.dumps(name)) + 8 for name in names)
        names = [name for name, size in zip(names, sizes, strict=True) if size <= room]
        return {"files": names} | ({"more_files": more} if (more := len(self._named) - len(names)) else {})

    def _room(self, size: int, records: int) -> float:
        """What a shard's four files together leave of the cap."""
        return self.settings.shard_megabytes * 1e6 - size - 2 * _MAX_INDEX_LINE * records - _MANIFEST_BYTES

    def _fits(self, size: int, records: int, data: bytes) -> bool:
        return self._room(size + -size % 512 + len(data), records + 1) >= 0

    def _new_shard(self, first: bytes) -> ShardWriter:
        if not self._fits(0, 0, first):
            cap = self.settings.shard_megabytes
            raise UserError(f"--shard-megabytes {cap:g} has no room for one record. Raise it.")
        files.make_folder(self.state.folder / STAGED)
        self._named: set[str] = set()
        self._passes: set[int] = set()
        self._files: dict[Source, list[str]] = {}  # of each source's latest batch
        # The stock trainer needs `train` and no dot. The random part keeps stems apart after --again.
        stem = f"train_{self.state.folder.name}_{self.state.get('shard_count', 0):06d}_{secrets.token_hex(3)}"
        return ShardWriter(self.state.folder / STAGED / stem)
