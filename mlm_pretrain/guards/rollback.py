"""Roll a run back to its last checkpoint when its model has diverged, or end it if no shard is to blame."""

from mlm_pretrain.common import log
from mlm_pretrain.guards.blame import blame
from mlm_pretrain.guards.divergence import Divergence
from mlm_pretrain.monitoring.activity import Diverged
from mlm_pretrain.monitoring.notify import Notifier
from mlm_pretrain.operations import resume
from mlm_pretrain.run import rollback_log
from mlm_pretrain.run.checkpoints import Checkpoint, Checkpoints
from mlm_pretrain.run.folder import RunFolder
from mlm_pretrain.run.history import History
from mlm_pretrain.run.progress import Progress
from mlm_pretrain.spool.claims import Claims


def roll_back(
    divergence: Divergence, run: RunFolder, history: History, claims: Claims, notifier: Notifier
) -> tuple[Checkpoint | None, Progress]:
    """Return where training goes on from. The last checkpoint is good, since a diverged model is never saved."""
    checkpoint = Checkpoints(run).recover()
    step = checkpoint.progress.step if checkpoint else 0
    log.warning("%s. Going back to step %d.", divergence, step)
    rollback_log.record(run, rollback_log.entry("ruin", divergence.step, step, str(divergence)))
    reason_to_end = blame(run, claims, divergence, step)
    progress = resume.return_to(run, checkpoint, history, claims)
    if reason_to_end:
        raise Diverged(reason_to_end)
    notifier.send("went-back", f"Went back to step {step}, since {divergence}.", step=step)
    return checkpoint, progress
