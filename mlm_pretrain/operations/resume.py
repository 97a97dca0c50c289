"""Bring a run's history and claims back into line with its newest whole checkpoint."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

from mlm_pretrain.common import files, log
from mlm_pretrain.run import rollback_log
from mlm_pretrain.run.checkpoints import Checkpoint
from mlm_pretrain.run.folder import RunFolder, read_json
from mlm_pretrain.run.history import History
from mlm_pretrain.run.progress import Progress
from mlm_pretrain.spool.claims import Claims


@contextmanager
def holding(run: RunFolder, claims: Claims) -> Iterator[None]:
    """Own the run's claims, and keep a note in the run folder for as long as there may be any."""
    with claims.owned(run.path):
        if not run.holding.exists():
            files.write(run.holding, b"")
            files.sync(run.path)
        yield
        if not claims.numbers():
            files.remove(run.holding)
            files.sync(run.path)


def return_to(run: RunFolder, checkpoint: Checkpoint | None, history: History, claims: Claims) -> Progress:
    """Return where training goes on from. Afterwards, the claims that are left all have records to train."""
    progress = checkpoint.progress if checkpoint else Progress()
    claims.discard(progress.has_retired)
    claims.restore(progress.has_retired)
    claims.begun, claims.begun_by_step = {number: progress.offset(number) for number in progress.open}, progress.step
    rewinding = read_json(run.rewinding)
    history.rewind(progress, claims.numbers(), undo=bool(rewinding))
    if rewinding:
        if line := rewinding.get("line"):
            rollback_log.record(run, line)
        files.remove(run.rewinding)
        files.sync(run.path)
    for gone in sorted(progress.open.keys() - claims.numbers()):
        log.info("claim %d was partly trained and is gone, so training goes on with the next shard", gone)
    _carry_out_blame(run, history, claims)
    held = claims.numbers()
    return replace(progress, open={number: trained for number, trained in progress.open.items() if number in held})


def next_claim_number(progress: Progress, history: History) -> int:
    """The lowest number that a new claim may have: not one whose shard has had any part in the history."""
    return max(progress.next_claim, history.last_trained_claim() + 1)


def _carry_out_blame(run: RunFolder, history: History, claims: Claims) -> None:
    """Quarantine and acquit as guards/blame.py last decided, in so far as the ledger does not show it yet."""
    plan = read_json(run.blame) or {"leaving": [], "acquitted": []}
    for shard in plan["leaving"]:
        if shard["claim"] in claims.numbers() and not history.quarantines([shard["id"]]):
            claims.quarantine(shard["claim"], shard["reason"], screened=shard["junk"], quarantine_id=shard["id"])
    if held := [line for line in history.quarantines(plan["acquitted"]) if line["outcome"] == "quarantined"]:
        for line in held:
            claims.acquit(line)
            log.info("%s is innocent, and is back in the spool", line["name"])
        history.record_acquitted(plan["acquitted"])
