"""The sums that people ask of a run's history."""

from collections import Counter, defaultdict
from collections.abc import Iterable

from mlm_pretrain.run.journal import Line


def mean_loss(lines: Iterable[Line]) -> float | None:
    """Of steps or of shards, over all their labels."""
    learned = [line for line in lines if line["loss"] is not None]
    labels = sum(line["labels"] for line in learned)
    return sum(line["loss"] * line["labels"] for line in learned) / labels if labels else None


def in_steps(shard: Line, key: str) -> int:
    """A shard's `samples` or `tokens`, without those whose steps were taken back."""
    return int(shard[key] - shard.get(f"undone_{key}", 0))


def by_source(shards: Iterable[Line]) -> list[Line]:
    """What the shards of each source add up to, from the most tokens to the fewest."""
    groups = defaultdict[str | None, Counter[str]](Counter)
    for shard in shards:
        sums = groups[shard["source"]]
        sums.update({key: in_steps(shard, key) for key in ("samples", "tokens")}, shards=1)
        if shard["loss"] is not None:
            sums.update(labels=shard["labels"], loss=shard["loss"] * shard["labels"])
    totals = [
        {"source": source, "shards": sums["shards"], "loss": sums["loss"] / sums["labels"] if sums["labels"] else None}
        | {key: sums[key] for key in ("samples", "tokens")}
        for source, sums in groups.items()
    ]
    return sorted(totals, key=lambda total: -total["tokens"])
