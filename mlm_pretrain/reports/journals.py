"""A run's JSONL files, as seen from outside its trainer, and the sums that people ask of them."""

import json
from collections import defaultdict
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path

from mlm_pretrain.run.journal import Line


def raw_lines(path: Path, last_bytes: int | None = None) -> list[bytes]:
    """The whole lines of a file, or of its end.

    They are read rather than mapped, as `Journal` does: if a resume cut the file meanwhile, a map would end in SIGBUS.
    """
    try:
        with path.open("rb") as file:
            start = max(0, path.stat().st_size - last_bytes) if last_bytes else 0
            file.seek(start)
            return file.read().split(b"\n")[bool(start) : -1]
    except FileNotFoundError:
        return []


def parsed(raw: Iterable[bytes]) -> list[Line]:
    """Passes over any line that a crash has torn."""
    lines = []
    for text in raw:
        with suppress(ValueError):
            lines.append(json.loads(text.decode()))
    return [line for line in lines if isinstance(line, dict)]


def read(path: Path) -> list[Line]:
    return parsed(raw_lines(path))


def mean_loss(lines: Iterable[Line]) -> float | None:
    """Of steps or of shards, over all their labels."""
    learned = [line for line in lines if line["loss"] is not None]
    labels = sum(line["labels"] for line in learned)
    return sum(line["loss"] * line["labels"] for line in learned) / labels if labels else None


def held_out_sets(evaluations: Sequence[Line]) -> dict[str, list[Line]]:
    """Each set's scores in order, on its data as that is now: those of other data do not compare with them."""
    digests = {line["name"]: line["digest"] for line in evaluations}
    return {
        name: [line for line in evaluations if (line["name"], line["digest"]) == (name, digest)]
        for name, digest in digests.items()
    }


def by_source(shards: Iterable[Line]) -> list[Line]:
    """What the trained shards of each source add up to, from the most tokens to the fewest."""
    groups = defaultdict(list)
    for shard in shards:
        groups[shard["source"]].append(shard)
    totals = [
        {"source": source, "shards": len(group), "loss": mean_loss(group)}
        | {key: sum(shard[key] for shard in group) for key in ("samples", "tokens")}
        for source, group in groups.items()
    ]
    return sorted(totals, key=lambda total: -total["tokens"])
