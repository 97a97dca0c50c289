"""Fill shards, and publish each together with the position that it brings the producer to."""

import secrets
from collections.abc import Callable
from pathlib import Path

from mlm_pretrain.common import files
from mlm_pretrain.common.errors import UserError
from mlm_pretrain.config.produce import ProduceConfig
from mlm_pretrain.spool.writer import ShardWriter, publish
from producer.publishing.accounts import Accounts
from producer.publishing.pacing import QUARANTINE_STREAK, Pacer
from producer.publishing.state import State

STAGED = "staged"
_MANIFEST_BYTES = 1024
_MAX_INDEX_LINE = 36
_DISK_CHECK_RECORDS = 1000


def recover(folder: Path, spool: Path, state: State) -> None:
    """Publish the shard that the state has recorded, if it is still staged, and delete any other."""
    state.rollback()
    for stem in state.get("shards", [])[-1:]:
        publish(folder / STAGED / stem, spool / stem)
    files.remove(folder / STAGED)


class Publisher:
    """`save` writes the position after the last added record into the state."""

    def __init__(
        self,
        folder: Path,
        config: ProduceConfig,
        state: State,
        pacer: Pacer,
        accounts: Accounts,
        save: Callable[[], None],
        manifest: dict[str, str],
    ) -> None:
        self._folder, self._config, self._state, self._pacer = folder, config, state, pacer
        self._accounts, self._save, self._manifest = accounts, save, manifest
        self._writer: ShardWriter | None = None

    def add(self, data: bytes, taken: Callable[[], None]) -> None:
        """Add a record. `taken` moves the position past it, at the moment that it is in a shard."""
        if self._writer and not self._fits(self._writer.size, self._writer.records, data):
            self.flush()
        if not self._writer or self._writer.records % _DISK_CHECK_RECORDS == 0:
            self._pacer.wait_for_disk()
        writer = self._writer = self._writer or self._new_shard(data)
        writer.add(data)
        taken()
        if writer.records >= self._config.shard_records:
            self.flush()

    def flush(self) -> None:
        """Publish the open shard, if there is one, and commit the position."""
        writer, state = self._writer, self._state
        if writer:
            writer.finish(**self._manifest)
            recent = state.get("shards", [])
            self._pacer.wait_for_trainer(recent)
            state.set("shards", [*recent, writer.stem.name][-(min(self._config.max_ready, 1000) + QUARANTINE_STREAK) :])
            state.set("shard_count", state.get("shard_count", 0) + 1)
        self._save()
        state.commit()  # From here on the shard exists: a restart would publish it.
        self._writer = None
        if writer:
            publish(writer.stem, self._config.spool / writer.stem.name)
        self._accounts.commit(writer.stem.name if writer else None)

    def close(self) -> None:
        if self._writer:
            self._writer.close()

    def _fits(self, size: int, records: int, data: bytes) -> bool:
        """Whether a shard's four files together stay within the cap with this record."""
        index = 2 * _MAX_INDEX_LINE * (records + 1)
        return size + -size % 512 + len(data) + index + _MANIFEST_BYTES <= self._config.shard_megabytes * 1e6

    def _new_shard(self, first: bytes) -> ShardWriter:
        if not self._fits(0, 0, first):
            raise UserError(f"--shard-megabytes {self._config.shard_megabytes:g} has no room for one record. Raise it.")
        files.make_folder(self._folder / STAGED)
        # The stock trainer needs `train` and no dot. The random part keeps stems apart after --again.
        stem = f"train_{self._folder.name}_{self._state.get('shard_count', 0):06d}_{secrets.token_hex(3)}"
        return ShardWriter(self._folder / STAGED / stem)
