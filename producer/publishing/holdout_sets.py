"""Gather the text that is set aside, and publish it as held-out sets, the first of them before any shard."""

from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from mlm_pretrain.common import counted, files, log
from mlm_pretrain.config.produce import Passes
from mlm_pretrain.formats.sections import Section
from mlm_pretrain.spool import format
from mlm_pretrain.spool.writer import ShardWriter, publish
from producer.cleaning.holdout import SET_BYTES, Held, HoldoutSampler, Quota, Stage, has_sample
from producer.publishing.state import State
from producer.records.batching import Record
from producer.sources.inputs import Source

_FACT = "held out"
_LEAST, _LEAST_WATCHED = 256, SET_BYTES // 8  # bytes, or a trickle of text would make a set of each document
_MOST_IN_SPOOL = 64


class HoldoutSets:
    """A delivery is the text that comes until the inputs are read, or quiet. All but the smallest get their own set.

    The state has the `texts` and `files` that were set aside since the last shard, and the `parts` that earlier
    shards have left for the next set.
    """

    def __init__(
        self,
        state: State,
        spool: Path,
        share: float,
        records_of: Callable[[Sequence[Section]], Sequence[Record]],
        watch: bool,
    ) -> None:
        self._quarantine = spool / format.QUARANTINE
        self._state, self._share, self._records_of, self._watch = state, share, records_of, watch

    def begin(self, sources: Sequence[Source], passes: Passes) -> None:
        """Take over from a producer that held nothing out, if this one has run as such."""
        state = self._state
        if self._is_on() or not (self._share or has_sample(state)):
            return
        positions = state.positions(sources)
        if any(position.batches for position in positions.values()):
            log.info(
                "from now on, about %g%% of new text is held out, and none of the text that was read before",
                100 * self._share,
            )
        for source, position in positions.items():
            state.recall_passes(source, min(position.repeat, 0 if passes == "forever" else passes))
        forgetful = has_sample(state) or any(position.repeat > 1 for position in positions.values())  # or --again
        state.set(_FACT, {"old_until": state.last_used * forgetful})
        state.commit()

    @property
    def old_until(self) -> float:
        return float(self._facts()["old_until"])

    def stages(self, is_fit: Callable[[str], bool]) -> Callable[[Source], Stage]:
        """One for each source. They stay on without a share, since what was once held out must stay out."""
        if not self._is_on():
            return lambda _: lambda _: []
        chooser = HoldoutSampler(self._state, self._share, is_fit, self._quotas(), self._keep, self._save_quota)
        return lambda source: partial(chooser.set_aside, source.key)

    def close_if_due(self, *, delivered: bool, repeating: bool) -> None:
        """In the transaction that moves the position, so that a restart makes the same set."""
        if not self._is_on() or (facts := self._facts())["closed"]:
            return
        parts = facts["parts"]
        if facts["texts"]:
            parts.append(
                {"texts": facts["texts"], "files": facts["files"], "shards": self._state.get("shards", [])[-1:]}
            )
        # The junk of a quarantined shard would spoil the set of the good text that follows it.
        parts = [part for part in parts if not any(map(self._is_quarantined, part["shards"]))]
        self._change(texts=[], files=[], parts=parts)
        size = sum(len(text.encode(errors="surrogatepass")) for part in parts for text in part["texts"])
        if size >= self._least_size(is_last=delivered or repeating):
            self._close(parts)
        elif delivered and any(quota.read for quota in self._quotas().values()) and not has_sample(self._state):
            log.warning("there is too little text to hold any out yet, so nothing tells whether the model gets better")
        if delivered:
            self._change(delivery_sets=0, quotas={key: quota.carried_over() for key, quota in self._quotas().items()})

    def _least_size(self, is_last: bool) -> int:
        facts = self._facts()
        if not facts["sets"]:
            return 1
        if facts["delivery_sets"] and not is_last:
            return SET_BYTES
        # A trainer keeps only a few sets, so those of a service that runs for long must not stay small.
        return min(_LEAST << min(facts["sets"] - 1, 16), _LEAST_WATCHED) if self._watch else _LEAST

    def _close(self, parts: list[dict[str, list[str]]]) -> None:
        facts = self._facts()
        texts, paths, shards = ([item for part in parts for item in part[key]] for key in ("texts", "files", "shards"))
        paths = sorted(set(paths))
        origin: dict[str, Any] = {"files": paths[: format.MAX_FILES], "shards": list(dict.fromkeys(shards))}
        if more := len(paths[format.MAX_FILES :]):
            origin["more_files"] = more
        stem = format.new_set_stem(facts["sets"], self._state.folder.name)
        counts = {key: facts[key] + 1 for key in ("sets", "delivery_sets")}
        self._change(closed={"stem": stem, "texts": texts, "origin": origin}, parts=[], **counts)

    def _is_quarantined(self, stem: str) -> bool:
        return format.part(self._quarantine / stem, format.MANIFEST).exists()

    def publish(self, staging: Path, spool: Path, **manifest: Any) -> None:
        """The set that the state has as closed. After a crash, this makes the same files again."""
        if not (closed := self._facts()["closed"]):
            return
        folder, texts = spool / format.HELD_OUT, closed["texts"]
        if records := self._records_of([Section(text, 0, len(text)) for text in texts]):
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
        self._change(closed=None)
        self._state.commit()

    def _is_on(self) -> bool:
        return bool(self._state.get(_FACT, {}))

    def _keep(self, sample: list[Held]) -> None:
        facts = self._facts()
        paths = sorted({*facts["files"], *(held.file for held in sample)})
        self._change(texts=facts["texts"] + [held.text for held in sample], files=paths)

    def _quotas(self) -> dict[str, Quota]:
        return {source: Quota(*quota) for source, quota in self._facts()["quotas"].items()}

    def _save_quota(self, source: str, quotas: list[Quota]) -> None:
        self._change(quotas=self._quotas() | {source: quotas[-1]})

    def _facts(self) -> dict[str, Any]:
        counts = {"old_until": 0, "sets": 0, "delivery_sets": 0, "quotas": {}}
        return counts | {"texts": [], "files": [], "parts": [], "closed": None} | dict(self._state.get(_FACT, {}))

    def _change(self, **changes: Any) -> None:
        self._state.set(_FACT, self._facts() | changes)
