"""The metrics, a line per step; the ledger, a line per shard; and the evaluations."""

from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import replace
from itertools import islice

from mlm_pretrain.common import counted, log
from mlm_pretrain.run import outliers
from mlm_pretrain.run.evaluations import downsample
from mlm_pretrain.run.folder import RunFolder
from mlm_pretrain.run.journal import Journal, Line
from mlm_pretrain.run.ledger import Ledger
from mlm_pretrain.run.metric import TASK
from mlm_pretrain.run.partly_trained import PartlyTrainedFile
from mlm_pretrain.run.progress import Progress, ShardProgress, ShardSlice
from mlm_pretrain.run.scores import Scores


class History:
    def __init__(self, run: RunFolder, on_quarantine: Callable[[Line], None] = lambda note: None) -> None:
        self._run, self._on_quarantine = run, on_quarantine
        self.metrics, self.ledger, self.evaluations = Journal(run.metrics), Ledger(run.ledger), Journal(run.evaluations)
        self._partly_trained = PartlyTrainedFile(run)
        self._score(self.evaluations.forwards())

    def record_step(
        self, before: Progress, shard_slices: Sequence[ShardSlice], metrics: Line, record_losses: Sequence[float] | None
    ) -> Progress:
        """Write a step's line, and those of the shards that it retires. Return the progress after it.

        `record_losses` has each record's summed loss, and is None for a skipped step.
        """
        self.metrics.append(metrics)
        step, open_claims, losses = before.step + 1, dict(before.open), iter(record_losses or ())
        for shard in shard_slices:
            so_far = open_claims.pop(shard.claim, ShardProgress(first_step=step))
            so_far = replace(so_far, samples=so_far.samples + shard.samples, tokens=so_far.tokens + shard.tokens)
            if record_losses is None:
                so_far = replace(so_far, lost=so_far.lost + shard.samples)
            else:
                loss = sum(islice(losses, shard.samples))
                so_far = replace(so_far, labels=so_far.labels + shard.labels, loss=so_far.loss + loss)
            if shard.retires:
                self._record_trained(shard, so_far, step)
            else:
                open_claims[shard.claim] = so_far
        records = before.records + sum(shard.samples for shard in shard_slices) + metrics.get("replayed", 0)
        next_claim = max([before.next_claim, *(shard.claim + 1 for shard in shard_slices)])
        after = replace(before, step=step, records=records, next_claim=next_claim, open=open_claims)
        self._partly_trained.note(after, shard_slices)
        return after

    def scores_with(self, lines: Sequence[Line]) -> Scores:
        """As they would be if these lines were recorded."""
        return Scores([*self._scored, *lines])

    def record_evaluation(self, lines: Sequence[Line]) -> None:
        self.evaluations.append(*lines)
        self._score([*self._scored, *lines])

    def forget_set(self, digest: str) -> None:
        """Remove the scores of a published set or of the task, and their part in deciding which step is best."""

        def revise(line: Line) -> Line | None:
            if line["digest"] == digest and (line.get("from_spool") or line["name"] == TASK):
                return None
            return line | {"among": [one for one in line["among"] if one != digest]} if "among" in line else line

        self.evaluations.sync()
        self.evaluations.rewind(lambda _: False, revise)
        self._score(self.evaluations.forwards())

    def record_quarantined(self, note: Line) -> None:
        if not self.ledger.has_quarantine(note["id"]):
            log.warning("quarantined %s: %s", note["name"], note["reason"])
            self.ledger.append({"name": note["name"], "claim": note["claim"], "outcome": "quarantined"} | note)
            if "trained" in note:
                log.warning("%s of %s had been trained", counted(note["trained"], "record"), note["name"])
            self._on_quarantine(note)
        self.ledger.sync()

    def quarantines(self, ids: Sequence[str]) -> list[Line]:
        """The lines of those that are this run's."""
        return [line for one in ids for line in self.ledger.having("id", one)]

    def trained_before(self, ids: Sequence[str]) -> list[tuple[int, int]]:
        """A shard's claim at each of these quarantines, and the records that had been trained under it."""
        return [(line["claim"], line["trained"]) for line in self.quarantines(ids) if "trained" in line]

    def has_trained(self, name: str, sha256: str) -> bool:
        """All of that shard, in steps that were not undone."""
        lines = self.ledger.with_content(sha256)
        return any(line["name"] == name and not line.get("undone_samples") for line in lines)

    def record_acquitted(self, ids: Sequence[str]) -> None:
        left = [line["id"] for line in self.quarantines(ids)]

        def revise(line: Line) -> Line:
            if line.get("id") not in left:
                return line
            left.remove(line["id"])
            return line | {"outcome": "acquitted"}

        self.ledger.rewind(lambda _: not left, revise)

    def sync(self) -> None:
        for journal in (self.metrics, self.ledger, self.evaluations):
            journal.sync()

    def rewind(self, to: Progress, held: Collection[int], *, undo: bool = False) -> None:
        """Forget what came after a checkpoint, as it will happen again, given the claims that are still `held`.

        A shard that was deleted on the strength of a later checkpoint cannot happen again. Its line stays, and
        counts the records that are lost, unless the user wants to `undo` it.
        """
        lost = []

        def revise(line: Line) -> Line | None:
            if line["outcome"] != "trained":
                stale = line.get("step", 0) > to.step
                return line | {"trained": to.offset(line["claim"]), "step": to.step} if stale else line
            if line["claim"] in held or (undo and line["claim"] not in to.open):
                return None
            so_far = to.open.get(line["claim"], ShardProgress(first_step=to.step))
            lost.append(line["samples"] - so_far.samples)
            if undo:
                line |= {"labels": so_far.labels, "loss": so_far.mean_loss, "flagged": None}
            line |= {"undone_samples": lost[-1], "undone_tokens": line["tokens"] - so_far.tokens}
            return line | {"first_step": so_far.first_step, "last_step": to.step, "lost": so_far.lost + lost[-1]}

        for journal in (self.metrics, self.evaluations):
            journal.rewind(lambda line: line["step"] <= to.step, lambda line: None)
        if self._scored and self._scored[-1]["step"] > to.step:
            self._score(self.evaluations.forwards())
        self.ledger.rewind(lambda line: line["outcome"] == "trained" and line["last_step"] <= to.step, revise)
        self._partly_trained.note(to, gone=to.open.keys() - held)
        if lost and not undo:
            log.warning(
                "%s cannot be replayed: they were in %s deleted after step %d. The ledger counts them as lost.",
                counted(sum(lost), "record"),
                counted(len(lost), "shard"),
                to.step,
            )

    def last_trained_claim(self) -> int:
        """Claims that are open together retire in any order, so the highest need not have the last line."""
        trained = (line["claim"] for line in self.ledger.backwards() if line["outcome"] == "trained")
        return max(islice(trained, 1000), default=0)

    def _score(self, lines: Iterable[Line]) -> None:
        self._scored = downsample(self._run, lines)
        self.scores = Scores(self._scored)

    def _record_trained(self, shard: ShardSlice, so_far: ShardProgress, step: int) -> None:
        if self.ledger.with_content(shard.sha256):
            log.warning("%s has the same content as a shard that was already trained. Was it copied twice?", shard.name)
        loss, flagged = so_far.mean_loss, None
        if loss is not None:
            earlier = (line["loss"] for line in self.ledger.backwards() if line.get("loss") is not None)
            if flagged := outliers.remark_on(loss, so_far.labels, list(islice(earlier, outliers.NEIGHBOURS))):
                log.warning("flagged %s: %s", shard.name, flagged)
        self.ledger.append(
            {
                "name": shard.name,
                "claim": shard.claim,
                "outcome": "trained",
                "samples": so_far.samples,
                "tokens": so_far.tokens,
                "labels": so_far.labels,
                "loss": loss,
                "flagged": flagged,
                "lost": so_far.lost,
                "first_step": so_far.first_step,
                "last_step": step,
                "source": shard.source,
                "sha256": shard.sha256,
                **shard.origin,
            }
        )
