"""The sums that people ask of a run's history."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable
from itertools import islice
from typing import NamedTuple

from mlm_pretrain.common import formatting
from mlm_pretrain.run.folder import RunFolder
from mlm_pretrain.run.journal import Journal, Line

LOSS_STEPS = 100


class Counts(NamedTuple):
    """Of a run's whole journals. Each is a pass over a long file, so `status` and its verdict share them."""

    skipped: int  # steps
    lost: int  # records
    quarantined: int  # shards

    @classmethod
    def read(cls, run: RunFolder) -> "Counts":
        skipped, ledger = Journal(run.metrics).count('"skipped": ['), Journal(run.ledger)
        return cls(skipped, int(ledger.total("lost")), ledger.count('"outcome": "quarantined"'))


def mean_loss(lines: Iterable[Line]) -> float | None:
    """Of steps or of shards, over all their labels."""
    learned = [line for line in lines if line["loss"] is not None]
    labels = sum(line["labels"] for line in learned)
    return sum(line["loss"] * line["labels"] for line in learned) / labels if labels else None


def recent_loss(run: RunFolder, step: int) -> Line:
    """Over the last tenth of the steps at most, since the mean of a whole short run says little about its end."""
    done = (line for line in Journal(run.metrics).backwards() if line["step"] <= step and line["loss"] is not None)
    lines = list(islice(done, min(LOSS_STEPS, math.ceil(step / 10))))
    steps = [line["step"] for line in lines] or [step]
    return {"loss": mean_loss(lines), "first_step": steps[-1], "last_step": steps[0]}


def describe_loss(recent: Line) -> str:
    first, last = recent["first_step"], recent["last_step"]
    when = f"over steps {first:,}–{last:,}" if first < last else f"at step {last:,}"
    return f"{formatting.loss(recent['loss'])} {when}"


def in_steps(shard: Line, key: str) -> int:
    """A shard's `samples` or `tokens`, without those whose steps were taken back."""
    return int(shard[key] - shard.get(f"undone_{key}", 0))


def by_source(shards: Iterable[Line]) -> list[Line]:
    """What the shards of each source add up to, from the most tokens to the fewest."""
    groups = defaultdict[str | None, Counter[str]](Counter)
    for shard in shards:
        groups[shard["source"]].update({key: in_steps(shard, key) for key in ("samples", "tokens")}, shards=1)
    totals: list[Line] = [{"source": source, **sums} for source, sums in groups.items()]
    return sorted(totals, key=lambda total: -total["tokens"])
