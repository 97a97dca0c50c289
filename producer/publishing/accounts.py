"""Count what was read, rejected and published, and tell the user."""

import logging
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from tqdm import tqdm

from mlm_pretrain.common.errors import UserError
from mlm_pretrain.common.formatting import counted
from mlm_pretrain.config.produce import ProduceConfig
from producer.reading.problems import Reject, Unreadable
from producer.reading.sources import Source, label
from producer.records.masked import Finished

log = logging.getLogger(__name__)

MANY_UNKNOWN = 0.01
_LOGGED = 20  # rejected lines of one file


@dataclass
class Position:
    """Where a source stands, over all runs."""

    batches: int = 0  # taken up so far, which seeds the next
    pass_number: int = 0  # of the pending records
    repeat: int = 0  # the pass that repeating has come to
    clock: float = 0.0  # tokens given, divided by the weight
    has_text: bool = False
    pass_tokens: int = 0
    pass_records: int = 0
    measured: bool = False  # The first pass has ended, so its tokens and records are known.
    tail: list[int] = field(default_factory=list)  # causal tokens that do not fill a record yet
    due: int = 0  # the next records that hold something of the passes that were asked for


class Rejections:
    """Reports each bad line or file once, however many passes meet it."""

    def __init__(self) -> None:
        self.counts: Counter[str] = Counter()
        self.first: str | None = None
        self.overflow: Path | None = None  # The file that lists what would flood the log.
        self._last_line: dict[Path, int] = {}
        self._lines: Counter[Path] = Counter()
        self._files: set[Path] = set()

    def of_lines(self, path: Path) -> Reject:
        """What one reading of a file reports its bad lines to."""
        reported = self._last_line.get(path, 0)

        def reject(reason: str, number: int, message: str) -> None:
            if number > reported:
                self._last_line[path] = number
                self._line(path, reason, f"{label(path)}:{number}: {message}")

        return reject

    def file(self, path: Path, error: Unreadable | OSError) -> None:
        if isinstance(error, OSError):
            error = Unreadable("unreadable_file", f"cannot read it ({error.strerror or error}).")
        if path not in self._files:
            self._files.add(path)
            self._report(error.reason, f"{label(path)}: {error}")

    def unreadable(self, error: OSError) -> None:
        self.file(Path(error.filename), error)

    def forget(self, path: Path) -> None:
        """The file has new contents, with faults of their own."""
        self._last_line.pop(path, None)
        self._files.discard(path)

    def no_text(self) -> UserError:
        return UserError(f"no text was found. {self.first or 'The inputs are empty: check their paths.'}")

    def _line(self, path: Path, reason: str, report: str) -> None:
        self._lines[path] += 1
        if self._lines[path] <= _LOGGED or not self.overflow:
            self._report(reason, report)
            return
        if self._lines[path] == _LOGGED + 1:
            log.warning("%s: more lines are rejected. They are listed in %s", label(path), self.overflow)
        self.counts[reason] += 1
        with self.overflow.open("a", encoding="utf-8", errors="backslashreplace") as file:
            print(report, file=file)

    def _report(self, reason: str, report: str) -> None:
        self.counts[reason] += 1
        self.first = self.first or report
        log.warning("%s", report)


class Accounts:
    """This run's totals. Work counts only once it is committed, so the totals of a stopped run are true."""

    def __init__(self, config: ProduceConfig, sources: Sequence[Source], step_size: int) -> None:
        self._config, self._sources, self._step_size = config, sources, step_size
        self.rejections = Rejections()
        self.positions: Mapping[str, Position] = {}
        self.totals: Counter[str] = Counter()
        self._by_source: Counter[str] = Counter()
        self._open: Counter[str] = Counter()
        self._open_by_source: Counter[str] = Counter()
        self._unknown: Counter[str] = Counter()
        self._passes = {source.name: 0.0 for source in sources}
        self._warned = self._said_steps = False
        layout = "{percentage:3.0f}%|{bar}| {elapsed}<{remaining}{postfix}"
        self._bar = tqdm(total=1.0, bar_format=layout, disable=None, leave=False)

    def add_batch(self, source: str, counts: Counter[str], unknown: Counter[str], passes: float) -> None:
        self._open += counts
        self._unknown = Counter(dict((self._unknown + unknown).most_common(200)))
        self._passes[source] = passes
        self._bar.n = self._progress()
        tokens = self.totals["tokens"] + self._open["tokens"]
        self._bar.set_postfix_str(f"{tokens:,} tokens, {counted(self.totals['shards'], 'shard')}", refresh=False)
        self._bar.update(0)
        if self._config.passes == "forever" and not self._said_steps:
            self._say_steps()

    def add_record(self, source: str, record: Finished) -> None:
        self._open["records"] += 1
        self._open["tokens"] += record.tokens
        self._open["unknown"] += record.unknown
        self._open_by_source[source] += record.tokens

    def commit(self, shard: str | None) -> None:
        if shard:
            self._open["shards"] += 1
            progress = "" if self._config.passes == "forever" else f" ({self._progress():.0%} read)"
            log.info("published %s: %s%s", shard, counted(self._open["records"], "record"), progress)
        self.totals += self._open
        self._by_source += self._open_by_source
        self.rollback()
        self._warn_of_unknown()

    def rollback(self) -> None:
        self._open, self._open_by_source = Counter(), Counter()

    def close(self) -> None:
        self._bar.close()

    def steps_per_pass(self) -> float | None:
        if not self.positions or not all(position.measured for position in self.positions.values()):
            return None
        records = max(self.positions[source.name].pass_records / source.weight for source in self._sources)
        return round(records / self._step_size, 2)

    def summary(self) -> dict[str, Any]:
        totals = self.totals
        summary: dict[str, Any] = {key: totals[key] for key in ("documents", "tokens", "records", "shards", "held_out")}
        summary["unknown_rate"] = totals["unknown"] / max(1, totals["tokens"])
        summary["rejected"] = dict(self.rejections.counts + Counter(duplicate=totals["duplicates"]))
        summary["steps_per_pass"], summary["step_size"] = self.steps_per_pass(), self._step_size
        if len(self._sources) > 1:
            summary["sources"] = [self._describe(source) for source in self._sources]
        return summary

    def _describe(self, source: Source) -> dict[str, Any]:
        tokens, position = self._by_source[source.name], self.positions.get(source.name, Position())
        passes = round(tokens / position.pass_tokens, 2) if position.measured and position.pass_tokens else None
        share = tokens / max(1, self.totals["tokens"])
        return {"name": source.name, "weight": source.weight, "share": share, "tokens": tokens, "passes": passes}

    def _progress(self) -> float:
        passes = min(self._passes.values())
        return passes % 1 if self._config.passes == "forever" else min(1.0, passes / self._config.passes)

    def _say_steps(self) -> None:
        """An endless run has no summary to say it in, and a small corpus takes many passes to fill its first shard."""
        steps = self.steps_per_pass()
        if steps is None or not any(position.pass_records for position in self.positions.values()):
            return
        self._said_steps = True
        log.info("%s", _steps_sentence(steps, self._step_size))
        if steps < 1:
            log.warning("every step will repeat the same text, which a model learns by heart. Add text, or --passes N.")

    def _warn_of_unknown(self) -> None:
        rate = self.totals["unknown"] / max(1, self.totals["tokens"])
        if self._warned or rate <= MANY_UNKNOWN:
            return
        self._warned = True
        capitals = sum(count for text, count in self._unknown.items() if text != text.lower())
        if capitals > 0.3 * self._unknown.total() and not self._config.lowercase:
            remedy = "The vocabulary may have no capitals: give --lowercase, here and to the trainer."
        else:
            remedy = "Check --encoding, choose a --tokenizer for this language, or make one with --train-tokenizer."
        examples = ", ".join(repr(text) for text, _ in self._unknown.most_common(8))
        log.warning("%.1f%% of the tokens are unknown to the tokenizer, such as %s. %s", 100 * rate, examples, remedy)


def _steps_sentence(steps: float, step_size: int) -> str:
    amount = "less than one step" if steps < 1 else f"{steps:,.1f} steps"
    return f"One pass feeds {amount} of {counted(step_size, 'record')}."


def in_words(summary: Mapping[str, Any]) -> str:
    nouns = ("document", "token", "record", "shard")
    lines = [", ".join(counted(summary[f"{noun}s"], noun) for noun in nouns) + "."]
    if summary["tokens"]:
        lines.append(f"Unknown tokens: {summary['unknown_rate']:.2%}.")
    if summary["held_out"]:
        lines.append(f"Held out: {counted(summary['held_out'], 'document')}.")
    if summary["rejected"]:
        lines.append(f"Rejected: {', '.join(f'{reason} {n:,}' for reason, n in summary['rejected'].items())}.")
    for source in summary.get("sources", []):
        passes = "less than one pass" if source["passes"] is None else f"{source['passes']:g} passes"
        lines.append(
            f"{source['name']}: {source['share']:.1%} of the tokens (weight {source['weight']:.1%}), {passes}."
        )
    if summary["steps_per_pass"] is not None:
        lines.append(_steps_sentence(summary["steps_per_pass"], summary["step_size"]))
    return "\n".join(lines)
