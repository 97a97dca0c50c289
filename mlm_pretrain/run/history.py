"""The metrics, a line per step, and the ledger, a line per shard."""

import logging
from collections.abc import Collection, Sequence
from dataclasses import replace

from mlm_pretrain.log import counted
from mlm_pretrain.run.folder import RunFolder
from mlm_pretrain.run.journal import Journal, Line
from mlm_pretrain.run.progress import Portion, Progress, Tally

log = logging.getLogger(__name__)


class History:
    def __init__(self, run: RunFolder) -> None:
        self.metrics = Journal(run.metrics)
        self.ledger = Journal(run.ledger)

    def record_step(self, before: Progress, portions: Sequence[Portion], metrics: Line, *, skipped: bool) -> Progress:
        """Write a step's line, and those of the shards that it retires. Return the progress after it."""
        self.metrics.append(metrics)
        now = replace(before, step=before.step + 1)
        for portion in portions:
            old = now.tally if now.tally and now.claim == portion.claim else Tally(first_step=now.step)
            lost = old.lost + portion.samples * skipped
            tally = Tally(old.first_step, old.samples + portion.samples, old.tokens + portion.tokens, lost)
            now = Progress(now.step, now.records + portion.samples, portion.claim, tally)
            if portion.retires:
                self._record_trained(portion, tally, now.step)
                now = replace(now, claim=portion.claim + 1, tally=None)
        return now

    def record_quarantined(self, note: Line) -> None:
        if not self.ledger.mentions(note["id"]):
            log.warning("quarantined %s: %s", note["name"], note["reason"])
            self.ledger.append({"name": note["name"], "claim": note["claim"], "outcome": "quarantined"} | note)
        self.ledger.sync()

    def sync(self) -> None:
        self.metrics.sync()
        self.ledger.sync()

    def rewind(self, to: Progress, held: Collection[int]) -> None:
        """Forget what came after a checkpoint, as it will happen again, given the claims that are still `held`.

        A shard that was deleted on the strength of a later checkpoint cannot happen again. Its line stays, and
        counts the records that are lost.
        """
        lost = []

        def revise(line: Line) -> Line | None:
            if line["outcome"] != "trained":
                return line
            if line["claim"] in held:
                return None
            tally = to.tally if to.tally and line["claim"] == to.claim else Tally(first_step=to.step)
            lost.append(line["samples"] - tally.samples)
            return line | {"first_step": tally.first_step, "last_step": to.step, "lost": tally.lost + lost[-1]}

        self.metrics.rewind(lambda line: line["step"] <= to.step, lambda line: None)
        self.ledger.rewind(lambda line: line["outcome"] == "trained" and line["last_step"] <= to.step, revise)
        if lost:
            log.warning(
                "%s cannot be replayed: they were in %s deleted after step %d. The ledger counts them as lost.",
                counted(sum(lost), "record"),
                counted(len(lost), "shard"),
                to.step,
            )

    def last_trained_claim(self) -> int:
        return next((line["claim"] for line in self.ledger.backwards() if line["outcome"] == "trained"), 0)

    def _record_trained(self, shard: Portion, tally: Tally, step: int) -> None:
        if self.ledger.mentions(shard.sha256):
            log.warning("%s has the same content as a shard that was already trained. Was it copied twice?", shard.name)
        self.ledger.append(
            {
                "name": shard.name,
                "claim": shard.claim,
                "outcome": "trained",
                "samples": tally.samples,
                "tokens": tally.tokens,
                "lost": tally.lost,
                "first_step": tally.first_step,
                "last_step": step,
                "source": shard.source,
                "sha256": shard.sha256,
            }
        )
