"""The sums that people ask of a run's history."""

from collections import defaultdict
from collections.abc import Iterable

from mlm_pretrain.run.journal import Line


def mean_loss(lines: Iterable[Line]) -> float | None:
    """Of steps or of shards, over all their labels."""
    learned = [line for line in lines if line["loss"] is not None]
    labels = sum(line["labels"] for line in learned)
    return sum(line["loss"] * line["labels"] for line in learned) / labels if labels else None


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
