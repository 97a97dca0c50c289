"""Count what was read and published, and tell the user."""

from collections import Counter
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

from tqdm import tqdm

from mlm_pretrain.common import counted, formatting, log
from mlm_pretrain.config.produce import Passes
from mlm_pretrain.config.train import FULL_STEP
from mlm_pretrain.text.tokenizer import Tokenizer
from producer.cleaning.cleaner import REASONS, Losses
from producer.cleaning.decontaminate import TEST_OVERLAP
from producer.cleaning.dropped_samples import DroppedSamples
from producer.cleaning.junk import UNKNOWN
from producer.cleaning.words import is_garbled
from producer.records.batching import Batch, Record, Result
from producer.records.mixing import Position
from producer.sources.inputs import Source
from producer.sources.reader import KEPT
from producer.sources.rejections import Rejections

MANY_UNKNOWN = 0.01
# With a source's key, or a reason, these make the keys that count characters.
_READ, _LOST, _DROPPED = "read", "lost", "dropped"


class Stats:
    """This run's totals. Work counts only once it is committed, so the totals of a stopped run are true."""

    def __init__(self, sources: Sequence[Source], passes: Passes, rejections: Rejections) -> None:
        self._sources, self._passes, self._rejections = sources, passes, rejections
        self.tokenizer: Tokenizer | None = None  # once it is loaded
        self.samples: DroppedSamples | None = None  # if anything cleans
        self.positions = {source: Position() for source in sources}
        self.totals: Counter[Hashable] = Counter()  # As a key, a source counts its tokens.
        self._open: Counter[Hashable] = Counter()  # since the last commit
        self._in_shard: Counter[Hashable] = Counter()  # Records count only once their shard is published.
        self._unknown: Counter[str] = Counter()  # the commonest causes of unknown tokens
        self._passes_read = dict.fromkeys(sources, 0.0)
        self._warned_of: set[Hashable] = set()
        layout = "{percentage:3.0f}%|{bar}| {elapsed}<{remaining}{postfix}"
        self._bar = tqdm(total=1.0, bar_format=layout, disable=None, leave=False)

    def add_batch(self, source: Source, batch: Batch, result: Result) -> None:
        self._open.update({KEPT: batch.fates[KEPT]} if batch.end.pass_number else batch.fates)  # Drops count once.
        self._unknown = Counter(dict((self._unknown + result.unknown).most_common(200)))
        self._passes_read[source] = batch.end.pass_number + batch.end.progress
        self._bar.n = self._progress()
        tokens = self.totals["tokens"] + self._in_shard["tokens"]
        self._bar.set_postfix_str(f"{tokens:,} tokens, {counted(self.totals['shards'], 'shard')}", refresh=False)
        self._bar.update(0)

    def add_losses(self, batches: list[Losses]) -> None:
        for losses in batches:
            self._open.update(losses.parts)
            self._open.update({(_DROPPED, reason): count for reason, count in losses.characters.items()})
            self._open.update({(_READ, losses.source): losses.read, (_LOST, losses.source): losses.characters.total()})

    def add_record(self, source: Source, record: Record) -> None:
        self._in_shard.update({"records": 1, "tokens": record.tokens, "unknown": record.unknown, source: record.tokens})

    def commit(self, shard: str | None) -> None:
        if shard:
            self._open += self._in_shard + Counter(shards=1)
            self._in_shard.clear()
            progress = "" if self._passes == "forever" else f" ({self._progress():.0%} read)"
            log.info("published %s: %s%s", shard, counted(self._open["records"], "record"), progress)
        self.totals += self._open
        self._open.clear()
        self._warn_of_unknown()
        if self.samples:
            self.samples.write()
            self._warn_of_losses(self.samples)
            self._warn_of_thinned_sources()

    def rollback(self) -> None:
        self._in_shard.clear()
        self._open.clear()

    def close(self) -> None:
        self._bar.close()

    def summary(self) -> dict[str, Any]:
        totals = self.totals
        summary: dict[str, Any] = {key: totals[key] for key in ("documents", "tokens", "records", "shards", "held_out")}
        summary["unknown_rate"] = totals["unknown"] / max(1, totals["tokens"])
        summary["rejected"] = dict(self._rejections.counts + Counter({reason: totals[reason] for reason in REASONS}))
        if self.samples:
            summary["dropped_share"] = self._dropped_share()
            summary["dropped_sample"] = str(self.samples.path) if self.samples.path.exists() else None
        summary["steps_per_pass"], summary["step_size"] = self._steps_per_pass(), FULL_STEP
        if len(self._sources) > 1:
            summary["sources"] = [self._describe(source) for source in self._sources]
        return summary

    def _steps_per_pass(self) -> float | None:
        if not self.totals["tokens"] or not all(position.measured for position in self.positions.values()):
            return None
        tokens = max(position.pass_tokens / source.weight for source, position in self.positions.items())
        return round(tokens * self.totals["records"] / self.totals["tokens"] / FULL_STEP, 2)

    def _describe(self, source: Source) -> dict[str, Any]:
        tokens, position = self.totals[source], self.positions[source]
        passes = round(tokens / position.pass_tokens, 2) if position.measured and position.pass_tokens else None
        share = tokens / max(1, self.totals["tokens"])
        return {"name": source.name, "weight": source.weight, "share": share, "tokens": tokens, "passes": passes}

    def _progress(self) -> float:
        passes = min(self._passes_read.values())
        return passes % 1 if self._passes == "forever" else min(1.0, passes / self._passes)

    def _warn_of_unknown(self) -> None:
        rate = self.totals["unknown"] / max(1, self.totals["tokens"])
        if rate <= MANY_UNKNOWN or not self._is_first_warning("unknown tokens"):
            return
        examples = ", ".join(repr(text) for text, _ in self._unknown.most_common(8))
        remedy = _remedy_for(self._unknown, self.tokenizer)
        log.warning(
            "%.1f%% of the tokens are unknown to the tokenizer, mostly for %s. %s", 100 * rate, examples, remedy
        )

    def _dropped_share(self) -> float:
        lost, read = (sum(self.totals[key, source.key] for source in self._sources) for key in (_LOST, _READ))
        return lost / max(1, read)

    def _is_first_warning(self, topic: Hashable) -> bool:
        is_first = topic not in self._warned_of
        self._warned_of.add(topic)
        return is_first

    def _warn_of_losses(self, samples: DroppedSamples) -> None:
        if self._dropped_share() <= 0.5 or not self._is_first_warning("losses"):
            return
        reason = max(REASONS, key=lambda reason: self.totals[_DROPPED, reason])
        remedy = {UNKNOWN: "choose a --model for this language, or give --no-clean", TEST_OVERLAP: "check --keep-out"}
        log.warning(
            "dropped most of the text so far (%.0f%%), chiefly as %s. %s has examples. If they are good text, %s.",
            *(100 * self._dropped_share(), reason, samples.path, remedy.get(reason, "give --no-clean")),
        )

    def _warn_of_thinned_sources(self) -> None:
        """A source whose text another has too may be left with a few documents, and the same weight."""
        for source in self._sources if len(self._sources) > 1 else ():
            lost, read = (self.totals[key, source.key] for key in (_LOST, _READ))
            if lost > read / 2 and self._is_first_warning(source):
                log.warning(
                    "the source %s has lost %.0f%% of its text so far, and the rest repeats to meet its weight. "
                    "Lower that, take its copies out of the other sources, or give --no-clean.",
                    *(source.name, 100 * lost / read),
                )


def _remedy_for(unknown: Counter[str], tokenizer: Tokenizer | None) -> str:
    def share(test: Callable[[str], bool]) -> float:
        return sum(count for text, count in unknown.items() if test(text)) / max(1, unknown.total())

    lacks_capitals = tokenizer and not tokenizer.lowercase and not tokenizer.has_capitals
    if lacks_capitals and share(lambda text: text != text.lower()) > 0.3:
        return "The vocabulary has no capitals: give --lowercase, here and to the trainer. The producer starts over."
    if share(lambda text: not any(map(str.isalnum, text))) > 0.5 and share(is_garbled) < 0.1:
        return (
            "The vocabulary lacks these marks. They are never masked, and do little harm. To have them learnt, "
            "add them with `mlm-pretrain extend --words`, or replace them in the text with marks that it has."
        )
    return (
        "The vocabulary lacks them. Choose a --model for this language, make a tokenizer with --train-tokenizer, "
        "or add them with `mlm-pretrain extend --words`. If your text has no such characters, check --encoding."
    )


def in_words(summary: Mapping[str, Any]) -> str:
    nouns = ("document", "token", "record", "shard")
    lines = [", ".join(counted(summary[f"{noun}s"], noun) for noun in nouns) + "."]
    if summary["tokens"]:
        lines.append(f"Unknown tokens: {summary['unknown_rate']:.2%}.")
    if summary["held_out"]:
        lines.append(f"Held out: {counted(summary['held_out'], 'document')}.")
    if summary["rejected"]:
        lines.append(f"Rejected: {', '.join(f'{reason} {n:,}' for reason, n in summary['rejected'].items())}.")
    if summary.get("dropped_share"):
        lines.append(f"Dropped: {summary['dropped_share']:.2%} of the text. Examples: {summary['dropped_sample']}")
    for source in summary.get("sources", []):
        passes = "less than one pass" if source["passes"] is None else f"{source['passes']:g} passes"
        lines.append(
            f"{source['name']}: {source['share']:.1%} of the tokens (weight {source['weight']:.1%}), {passes}."
        )
    return formatting.lines(lines)
