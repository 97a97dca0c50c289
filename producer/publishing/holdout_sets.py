"""Publish the text that was held out as held-out sets, the first of them before any shard."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from mlm_pretrain.common import counted, files, log
from mlm_pretrain.config.produce import Passes
from mlm_pretrain.formats.sections import Section
from mlm_pretrain.spool import format
from mlm_pretrain.spool.writer import ShardWriter, publish
from producer.cleaning.holdout import SET_BYTES, Holdout, Quota, has_sample
from producer.publishing.state import State
from producer.records.batching import Record
from producer.records.causal import CausalRecords, Chunker
from producer.records.masked import MaskedRecords
from producer.sources.inputs import Source

_FACT = "held out"
_LEAST, _LEAST_WATCHED = 256, SET_BYTES // 8  # bytes, or a trickle of text would make a set of each document
_MOST_IN_SPOOL = 64


@dataclass
class HoldoutSets:
    """A delivery is the text that comes until the inputs are read, or quiet. All but the smallest get their own set.

    `holdout` is None if this producer has never had a share to hold out. Without a share it stays on, since what was
    once held out must stay out.
    """

    state: State
    spool: Path
    work: CausalRecords | MaskedRecords
    chunker: Chunker
    watch: bool
    holdout: Holdout | None = None

    def begin(self, sources: Sequence[Source], passes: Passes, share: float) -> None:
        """Turn holding out on. If the producer has run without it, the text that it read then is never held out."""
        state = self.state
        if state.get(_FACT, None) or not (share or has_sample(state)):
            return
        positions = state.positions(sources)
        if any(position.batches for position in positions.values()):
            log.info(
                "from now on, about %g%% of new text is held out, and none of the text that was read before",
                100 * share,
            )
        for source, position in positions.items():
            state.recall_passes(source, min(position.repeat, 0 if passes == "forever" else passes))
        # After --again or a repeat, the state no longer says which text was read, so the files' times must.
        has_forgotten = has_sample(state) or any(position.repeat > 1 for position in positions.values())
        state.set(_FACT, {"old_until": state.last_used * has_forgotten})
        state.commit()

    def load(self) -> None:
        stored = self.state.get(_FACT, {})
        stored.pop("read", None)  # States of format 2 have it.
        self.holdout = Holdout(**stored) if stored else None

    def save(self) -> None:
        if self.holdout:
            self.state.set(_FACT, vars(self.holdout))

    @property
    def old_until(self) -> float:
        return self.holdout.old_until if self.holdout else 0.0

    def close_if_due(self, *, delivered: bool, repeating: bool) -> None:
        """Call it in the transaction that moves the position, so that a restart makes the same set."""
        if not (holdout := self.holdout) or holdout.closed:
            return
        if holdout.texts:
            latest_shard = self.state.get("shards", [])[-1:]
            holdout.parts.append({"texts": holdout.texts, "files": holdout.files, "shards": latest_shard})
            holdout.texts, holdout.files = [], []
        # The junk of a quarantined shard would spoil the set of the good text that follows it.
        holdout.parts = [part for part in holdout.parts if not any(map(self._is_quarantined, part["shards"]))]
        size = sum(len(text.encode(errors="surrogatepass")) for part in holdout.parts for text in part["texts"])
        if size >= self._least_size(holdout, is_last=delivered or repeating):
            self._close(holdout)
        elif delivered and any(read for read, _ in holdout.quotas.values()) and not has_sample(self.state):
            log.warning("there is too little text to hold any out yet, so nothing tells whether the model gets better")
        if delivered:
            holdout.delivery_sets = 0
            holdout.quotas = {source: Quota(*quota).carried_over() for source, quota in holdout.quotas.items()}

    def publish(self, staging: Path, manifest: dict[str, Any]) -> None:
        """Publish the closed set, if there is one. After a crash, this makes the same files again."""
        if not self.holdout or not (closed := self.holdout.closed):
            return
        folder, texts = self.spool / format.HELD_OUT, closed["texts"]
        if records := self._records_of(texts):
            for path in (staging, folder):
                files.make_folder(path)
            writer = ShardWriter(staging / closed["stem"])
            for record in records:
                writer.add(record.data)
            writer.finish(**manifest, **closed.get("origin", {}))
            publish(writer.stem, folder / closed["stem"])
            log.info("held out a set of %s, which trainers score and never train", counted(len(texts), "document"))
            for stem in format.candidates(format.file_names(folder))[:-_MOST_IN_SPOOL]:
                for suffix in (format.MANIFEST, *format.PARTS):
                    files.remove(format.part(folder / stem, suffix))
        self.state.set(_FACT, vars(self.holdout) | {"closed": None})
        self.state.commit()
        self.holdout.closed = None  # Only now: on a full disk the set stays closed, and is tried again.

    def _records_of(self, texts: Sequence[str]) -> list[Record]:
        """Without masks, which the trainer gives them."""
        result = self.work([Section(text, 0, len(text)) for text in texts], [0], masked=False)
        full, tail = self.chunker.cut(list(result.uncut))
        return [*result.records, *full, *([self.chunker.record(tail)] if tail else [])]

    def _least_size(self, holdout: Holdout, is_last: bool) -> int:
        if not holdout.sets:
            return 1
        if holdout.delivery_sets and not is_last:
            return SET_BYTES
        # A trainer keeps only a few sets, so those of a service that runs for long must not stay small.
        return min(_LEAST << min(holdout.sets - 1, 16), _LEAST_WATCHED) if self.watch else _LEAST

    def _close(self, holdout: Holdout) -> None:
        parts = holdout.parts
        texts, paths, shards = ([item for part in parts for item in part[key]] for key in ("texts", "files", "shards"))
        origin = format.origin_of({"files": sorted(set(paths))}) | {"shards": list(dict.fromkeys(shards))}
        stem = format.new_set_stem(holdout.sets, self.state.folder.name)
        holdout.closed, holdout.parts = {"stem": stem, "texts": texts, "origin": origin}, []
        holdout.sets += 1
        holdout.delivery_sets += 1

    def _is_quarantined(self, stem: str) -> bool:
        return format.part(self.spool / format.QUARANTINE / stem, format.MANIFEST).exists()
