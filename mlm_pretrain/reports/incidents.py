"""What has gone wrong on the way to a run's newest checkpoint."""

from dataclasses import dataclass
from itertools import takewhile

from mlm_pretrain.common import counted
from mlm_pretrain.reports.totals import Counts
from mlm_pretrain.run.folder import RunFolder
from mlm_pretrain.run.journal import Journal, Line
from mlm_pretrain.run.ledger import trained_after
from mlm_pretrain.run.progress import Progress

_CAUSES = {"rewind": "it was rewound", "ruin": "the model went bad", "damage": "a checkpoint was damaged"}


@dataclass(frozen=True)
class Incidents:
    rollback_log: list[Line]
    skipped: int  # steps
    lost: int  # records that never reached the weights, or whose steps were undone for good
    quarantined: int  # shards
    is_owed_records: bool  # Going back has cost some, and no shard has been trained since.

    @classmethod
    def read(cls, run: RunFolder, latest: Progress, counts: Counts) -> "Incidents":
        """The journals may have gone on beyond `latest`, with steps that a resume would drop."""
        metrics, ledger, rollback_log = Journal(run.metrics), Journal(run.ledger), Journal(run.rollback_log).read()
        skipped, lost, quarantined = counts
        if skipped:
            later = takewhile(lambda line: line["step"] > latest.step, metrics.backwards())
            skipped -= sum("skipped" in line for line in later)
        if lost:
            lost -= sum(line["lost"] for line in trained_after(latest.step, ledger))
        lost += sum(trained.lost for trained in latest.open.values())
        lost += sum(line.get("dropped", 0) for line in rollback_log)
        costly = [line["to_step"] for line in rollback_log if line["cause"] != "ruin"]
        is_owed = bool(lost and costly and not any(trained_after(costly[-1], ledger)))
        return cls(rollback_log, skipped, lost, quarantined, is_owed)

    def __str__(self) -> str:
        sentences = []
        if self.rollback_log:
            last = self.rollback_log[-1]
            times = f" {len(self.rollback_log):,} times, last" * (len(self.rollback_log) > 1)
            steps = f"from step {last['from_step']:,} to {last['to_step']:,}"
            sentences.append(f"The run went back{times} {steps}, as {_CAUSES[last['cause']]}.")
        counts = {"step": (self.skipped, "skipped"), "record": (self.lost, "lost")}
        for noun, (number, fate) in (counts | {"shard": (self.quarantined, "quarantined")}).items():
            if number:
                sentences.append(f"{counted(number, noun)} {'was' if number == 1 else 'were'} {fate}.")
        return " ".join(sentences)
