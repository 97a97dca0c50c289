"""Gather the text that is set aside, and publish it as held-out sets, the first of them before any shard."""

from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from mlm_pretrain.common import counted, files, log
from mlm_pretrain.config.produce import Passes
from mlm_pretrain.spool import format
from mlm_pretrain.spool.writer import ShardWriter, publish
from producer.cleaning.setting_aside import SET_BYTES, Chooser, Stage, has_sample
from producer.publishing.state import State
from producer.reading.sections import Section
from producer.reading.sources import Source
from producer.records.batching import Record

_FACT = "held out"
_LEAST_WATCHED = SET_BYTES // 8  # or a trickle of text would make a set of each document
_MOST_IN_SPOOL = 64


class HeldOutSets:
    """A delivery is the text that comes until the inputs are read, or quiet. Each has at least one set of its own."""

    def __init__(
        self, state: State, share: float, records_of: Callable[[Sequence[Section]], Sequence[Record]], watch: bool
    ) -> None:
        self._state, self._share, self._records_of, self._watch = state, share, records_of, watch

    def begin(self, sources: Sequence[Source], passes: Passes) -> None:
        """Take over from a producer that held nothing out, if this one has run as such."""
        state = self._state
        if not self._share or self._is_on():
            return
        positions = state.positions(sources)
        if any(position.batches for position in positions.values()):
            log.info(
                "from now on, up to %g%% of new text is held out, and none of the text that was read before. "
                "The passes so far count towards --passes %s.",
                *(100 * self._share, passes),
            )
        for source, position in positions.items():
            state.recall_passes(source, min(position.repeat, 0 if passes == "forever" else passes))
        forgetful = has_sample(state) or any(position.repeat > 1 for position in positions.values())  # or --again
        facts = {"old_until": state.last_used * forgetful, "sets": 0, "delivery_sets": 0, "read": {}, "texts": []}
        state.set(_FACT, facts)
        state.commit()

    @property
    def old_until(self) -> float:
        return float(self._facts().get("old_until", 0))

    def stages(self, is_fit: Callable[[str], bool]) -> Callable[[Source], Stage]:
        """One for each pass. They stay on without a share, since what was once held out must stay out."""
        if not self._is_on():
            return lambda _: iter
        chooser = Chooser(self._state, self._share, self._keep, is_fit)
        return lambda source: chooser.stage(self._facts()["read"].get(source.key, 0), partial(self._count, source))

    def close_if_due(self, *, delivered: bool, repeating: bool) -> None:
        """In the transaction that moves the position, so that a restart makes the same set."""
        if not (facts := self._facts()) or facts.get("closed"):
            return
        size, least = sum(len(text.encode(errors="surrogatepass")) for text in facts["texts"]), 1
        if facts["delivery_sets"] and not delivered and not repeating:
            least = SET_BYTES
        elif facts["sets"] and self._watch:
            least = _LEAST_WATCHED
        if size >= least:
            stem = format.new_set_stem(facts["sets"], self._state.folder.name)
            counts = {key: facts[key] + 1 for key in ("sets", "delivery_sets")}
            self._change(closed={"stem": stem, "texts": facts["texts"]}, texts=[], **counts)
        elif delivered and facts["read"] and self._share and not has_sample(self._state):
            log.warning("there is too little text to hold any out, so nothing will tell whether the model gets better")
        if delivered:
            self._change(delivery_sets=0, read={})

    def publish(self, staging: Path, spool: Path, **manifest: Any) -> None:
        """The set that the state has as closed. After a crash, this makes the same files again."""
        if not (closed := self._facts().get("closed")):
            return
        folder, texts = spool / format.HELD_OUT, closed["texts"]
        if records := self._records_of([Section(text, 0, len(text)) for text in texts]):
            for path in (staging, folder):
                files.make_folder(path)
            writer = ShardWriter(staging / closed["stem"])
            for record in records:
                writer.add(record.data)
            writer.finish(**manifest)
            publish(writer.stem, folder / closed["stem"])
            log.info("held out a set of %s, which trainers score and never train", counted(len(texts), "document"))
            for stem in format.candidates(format.file_names(folder))[:-_MOST_IN_SPOOL]:
                for suffix in (format.MANIFEST, *format.PARTS):
                    files.remove(format.part(folder / stem, suffix))
        self._change(closed=None)
        self._state.commit()

    def _is_on(self) -> bool:
        return bool(self._facts())

    def _keep(self, texts: list[str]) -> None:
        self._change(texts=self._facts()["texts"] + texts)

    def _count(self, source: Source, sizes: list[int]) -> None:
        read = self._facts()["read"]
        self._change(read=read | {source.key: read.get(source.key, 0) + sum(sizes)})

    def _facts(self) -> dict[str, Any]:
        return dict(self._state.get(_FACT, {}))

    def _change(self, **changes: Any) -> None:
        self._state.set(_FACT, self._facts() | changes)
