"""Give the shards of a stopped or abandoned run back to the spool."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from mlm_pretrain.common import UserError, counted, log
from mlm_pretrain.operations import resume
from mlm_pretrain.operations.moved_spool import find_spool
from mlm_pretrain.operations.suggested_commands import command
from mlm_pretrain.run.checkpoints import Checkpoints
from mlm_pretrain.run.folder import RunFolder
from mlm_pretrain.run.history import History
from mlm_pretrain.run.settings import Settings
from mlm_pretrain.spool.claims import Claims
from mlm_pretrain.spool.format import CLAIMED


def release(path: Path, spool: Path | None = None) -> str:
    """`path` is a run folder or, if that is lost, the run's folder of claims. Return what was done, in words."""
    if path.absolute().parent.name == CLAIMED and path.is_dir():
        claims = Claims(path.absolute().parent.parent, path.absolute().name)
        with claims.owned():
            return f"{_give_all_back(claims)} Without the run folder, it is not known how many records will repeat."
    with taken_over(path, spool, may_give_up=True) as (run, history, claims):
        progress = resume.return_to(run, Checkpoints(run).recover(), history, claims)
        repeating = sum(trained.samples for trained in progress.open.values())
        return f"{_give_all_back(claims)} {counted(repeating, 'record')} will repeat."


@contextmanager
def taken_over(
    path: Path, spool: Path | None, *, may_give_up: bool = False
) -> Iterator[tuple[RunFolder, History, Claims]]:
    """Stand in for the trainer of a run that has stopped. Unless it `may_give_up` its claims, they must be found."""
    run = RunFolder.existing(path)
    if run.is_live():
        raise UserError(f"{path} is being trained. First end that with `{command('stop', run.path)}`.")
    with run.locked():
        settings, history = Settings(run), History(run)
        spool, keep = find_spool(run, settings.stored, spool), settings.stored["keep_shards"]
        claims = Claims(spool, settings.run_id, history.record_quarantined, keep=keep)
        remedy = (
            "Mount it, or give --spool the place that it was moved to, or if it is lost, the folder that replaces it."
        )
        if not spool.is_dir():
            raise UserError(f"the spool {spool} is not there. {remedy}")
        if run.holding.exists() and not claims.folder.is_dir():
            missing = (
                f"the shards that {path} has claimed are not in {spool}. If they are elsewhere, give that --spool."
            )
            if not may_give_up:
                giving_up = command("release", run.path, "--spool", spool)
                raise UserError(f"{missing} If they are gone for good, first run `{giving_up}`.")
            log.warning("%s The run goes on without them.", missing)
        settings.check_owner(claims)
        with resume.holding(run, claims):
            yield run, history, claims


def _give_all_back(claims: Claims) -> str:
    numbers = claims.numbers()
    for number in reversed(numbers):
        claims.give_back(number)
    return f"Gave {counted(len(numbers), 'shard')} back to {claims.spool}."
