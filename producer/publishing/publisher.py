"""Fill shards, and publish each together with the position that it brings the producer to."""

import itertools
import json
import math
import secrets
import threading
import time
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from mlm_pretrain.common import UserError, files, log
from mlm_pretrain.config.produce import PublishingSettings
from mlm_pretrain.formats.problems import Stopped
from mlm_pretrain.spool.format import MAX_FILES, STAGED
from mlm_pretrain.spool.writer import ShardWriter, publish
from mlm_pretrain.text.tokenizer import Tokenizer
from producer.publishing.backpressure import QUARANTINE_STREAK, Backpressure
from producer.publishing.holdout_sets import HoldoutSets
from producer.publishing.state import State
from producer.publishing.stats import Stats
from producer.records.batching import Record
from producer.records.mixing import Feed
from producer.sources.inputs import Source, label

SAVE_SECONDS = 10.0  # at most, between saves of the position and the open shard
SHARD_SECONDS = 15.0  # at least, between the partly filled shards of an input that is never quiet
_MANIFEST_BYTES = 1024
_FILE_NAME_BYTES = 400  # of the manifest's bytes
_MAX_INDEX_LINE = 36
_DISK_CHECK_RECORDS = 1000


def manifest_of(sources: Sequence[Source], objective: str, tokenizer: Tokenizer) -> dict[str, Any]:
    """What the manifests of all a producer's shards and held-out sets have in common."""
    origin = ", ".join(source.name or " ".join(map(label, source.inputs)) for source in sources)
    of_tokenizer = {"tokenizer_fingerprint": tokenizer.fingerprint, "lowercase": tokenizer.lowercase}
    return {"objective": objective, **of_tokenizer, "source": origin[:120]}


@dataclass
class Publisher:
    """`watch` says that more text may come, so that having found none yet is no fault."""

    settings: PublishingSettings
    sources: Sequence[Source]
    manifest: dict[str, Any]
    state: State
    sets: HoldoutSets
    stats: Stats
    watch: bool
    stop: threading.Event
    _writer: ShardWriter | None = None

    def __post_init__(self) -> None:
        # Live text may be gone by the next start. Other files can be read again, so timing never ends their shards.
        self.is_live = self.watch or any(source.live_pipes for source in self.sources)
        self._backpressure = Backpressure(self.settings, self.stop, self._save_if_due)
        self._published, self._save_at = time.monotonic(), math.inf
        self._staging = self.state.folder / STAGED

    @property
    def has_unsaved(self) -> bool:
        return self._save_at < math.inf

    def resume(self, feeds: Sequence[Feed]) -> None:
        """Open the shard that was open at the last save."""
        self._feeds, by_key = feeds, {feed.source.key: feed for feed in feeds}
        self._positions = {feed.source: feed.position for feed in feeds}
        for key, *row in self.state.execute("SELECT * FROM open_shard ORDER BY rowid"):
            feed = by_key.get(key, feeds[0])
            feed.position.has_text = True
            self._write(feed.source, Record(*row))
        if self._writer:
            named, passes = self.state.get("open shard", None)
            self._named, self._passes = set(named), set(passes)
            self._unsaved.clear()

    def add(self, records: Iterable[tuple[Feed, Record]], *, until_stop: bool = True) -> None:
        """Put the records into shards. A feed moves past its record only once that is in a shard."""
        for feed, record in records:
            if self._writer and not self._has_room(self._writer, record):
                self.flush()
            if not self._writer or self._writer.records % _DISK_CHECK_RECORDS == 0:
                self._backpressure.wait_for_disk()
            writer = self._write(feed.source, record)
            if self._files.get(feed.source) is not feed.position.files:
                self._files[feed.source] = feed.position.files
                self._named.update(feed.position.files)
            self._passes.add(feed.position.pass_number)
            feed.take()
            if writer.records >= self.settings.shard_records:
                self.flush()
            if until_stop and self.stop.is_set():
                raise Stopped

    def settle(self, patience: float = 0.0) -> None:
        """More text will come. Publish what has waited for long, unless the trainers are behind, and save the rest."""
        is_overdue = time.monotonic() - self._published >= max(SHARD_SECONDS, patience)
        if self._writer and is_overdue and self._backpressure.is_half_empty():
            self.flush()
        else:
            self.save()

    def after_batch(self) -> None:
        self._save_if_due()
        self._save_soon()

    def save(self) -> None:
        """Make the work so far durable, without publishing any. Where shards end does not depend on it."""
        for feed in self._feeds if self.is_live else ():
            feed.take_up_read()
        if self._has_text():
            if writer := self._writer:
                rows = ((key, writer.read(offset, size), *counts) for key, offset, size, *counts in self._unsaved)
                self.state.executemany("INSERT INTO open_shard VALUES (?, ?, ?, ?)", rows)
                self.state.set("open shard", [sorted(self._named), sorted(self._passes)])
                self._unsaved.clear()
            self.state.save(self._positions)
            self.sets.save()
            self.state.commit()
            self.stats.commit(None)
        self._save_at = math.inf

    def flush(self, *, delivered: bool = False) -> None:
        """Publish the open shard, if there is one, and commit the position. If `delivered`, no more text is at hand."""
        writer, state, positions = self._writer, self.state, self._positions
        if writer:
            recent = state.get("shards", [])
            self._backpressure.wait_for_trainer(recent)
            writer.finish(**self.manifest, **self._origins(writer), passes=len(self._passes))
            remembered = min(self.settings.max_ready, 1000) + QUARANTINE_STREAK
            state.set("shards", [*recent, writer.stem.name][-remembered:])
            state.set("shard_count", state.get("shard_count", 0) + 1)
            state.execute("DELETE FROM open_shard")
            self._published = time.monotonic()
        if self._has_text():
            state.save(positions)
            self.sets.close_if_due(delivered=delivered, repeating=all(one.pass_number for one in positions.values()))
            self.sets.save()
        else:
            state.rollback()  # With no text found, the next run must read everything again, to say again what is wrong.
        state.commit()  # From here on the shard exists: a restart would publish it.
        self._writer, self._save_at = None, self._save_at if self.is_live else math.inf
        self._publish(writer.stem.name if writer else None)
        self.stats.commit(writer.stem.name if writer else None)

    def close(self) -> None:
        """Give up the open shard, and the work since the last save."""
        writer, self._writer = self._writer, None
        self.stats.rollback()
        if writer:
            writer.close()

    def recover(self) -> None:
        """Publish what the state has recorded, if it is still staged, and delete anything else."""
        self.state.rollback()
        self.sets.load()
        self._publish(*self.state.get("shards", [None])[-1:])
        files.remove(self._staging)

    def _save_soon(self) -> None:
        self._save_at = min(self._save_at, time.monotonic() + SAVE_SECONDS)

    def _save_if_due(self) -> None:
        if time.monotonic() >= self._save_at:
            self.save()

    def _has_text(self) -> bool:
        return self.watch or any(position.has_text for position in self._positions.values())

    def _write(self, source: Source, record: Record) -> ShardWriter:
        writer = self._writer = self._writer or self._new_shard(record.data)
        writer.add(record.data)
        self._unsaved.append((source.key, writer.size - len(record.data), len(record.data), *record[1:]))
        self.stats.add_record(source, record)
        self._save_soon()
        return writer

    def _publish(self, stem: str | None) -> None:
        try:
            self.sets.publish(self._staging, self.manifest)
        except Exception as error:
            if not files.is_disk_full(error):
                raise
            self.state.rollback()
            log.warning("the disk is full, so a held-out set waits for the next shard, or the next start")
        if stem:
            publish(self._staging / stem, self.settings.spool / stem)

    def _origins(self, writer: ShardWriter) -> dict[str, Any]:
        """The files that a shard's batches were read from, as many as there is room for."""
        room = self._room(writer.size, writer.records) + _FILE_NAME_BYTES
        names = sorted(self._named)[:MAX_FILES]
        sizes = itertools.accumulate(len(json.dumps(name)) + 8 for name in names)
        names = [name for name, size in zip(names, sizes, strict=True) if size <= room]
        return {"files": names} | ({"more_files": more} if (more := len(self._named) - len(names)) else {})

    def _room(self, size: int, records: int) -> float:
        """The bytes that a shard's four files together leave of --shard-megabytes."""
        return self.settings.shard_megabytes * 1e6 - size - 2 * _MAX_INDEX_LINE * records - _MANIFEST_BYTES

    def _has_room(self, writer: ShardWriter, record: Record) -> bool:
        return writer.records < self.settings.shard_records and self._fits(writer.size, writer.records, record.data)

    def _fits(self, size: int, records: int, data: bytes) -> bool:
        return self._room(size + -size % 512 + len(data), records + 1) >= 0

    def _new_shard(self, first: bytes) -> ShardWriter:
        if not self._fits(0, 0, first):
            cap = self.settings.shard_megabytes
            raise UserError(f"--shard-megabytes {cap:g} has no room for one record. Raise it.")
        files.make_folder(self._staging)
        self._unsaved: list[tuple[str, int, int, int, int]] = []  # source, offset, size, tokens, unknown
        self._named, self._passes = set[str](), set[int]()
        self._files: dict[Source, list[str]] = {}  # of each source's latest batch
        # The stock trainer needs `train` and no dot. The random part keeps stems apart after --again.
        stem = f"train_{self.state.folder.name}_{self.state.get('shard_count', 0):06d}_{secrets.token_hex(3)}"
        return ShardWriter(self._staging / stem)
