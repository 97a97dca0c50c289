"""`rewind`: make an earlier checkpoint the newest."""

import shlex
from collections.abc import Iterator
from pathlib import Path

from mlm_pretrain.common import UserError, counted, formatting
from mlm_pretrain.operations import resume
from mlm_pretrain.operations.release import taken_over
from mlm_pretrain.operations.suggested_commands import SuggestedCommands
from mlm_pretrain.run import probe_store, rollback_log
from mlm_pretrain.run.checkpoints import Checkpoints, find_damage, read_progress, step_of
from mlm_pretrain.run.folder import RunFolder, write_json
from mlm_pretrain.run.history import History
from mlm_pretrain.run.ledger import trained_after
from mlm_pretrain.run.progress import Progress
from mlm_pretrain.spool.claims import Claims
from mlm_pretrain.stream.replay_buffer import ReplayBuffer


def rewind(path: Path, step: int, spool: Path | None = None) -> str:
    """Return what was done, in words."""
    with taken_over(path, spool) as (run, history, claims):
        checkpoints = Checkpoints(run)
        newest = resume.return_to(run, checkpoints.recover(), history, claims)
        target = _checkpoint_of(run, step)
        undone, held = _trained_since(target, newest, history, claims), {*claims.numbers(), *claims.archived()}

        # The ledger forgets a deleted shard that began after the step, so its records are counted here.
        dropped = sum(records for number, _, records in undone if number not in {*target.open, *held})
        entry = rollback_log.entry("rewind", newest.step, step, "it was rewound by hand") | {"dropped": dropped}
        line = entry if step < newest.step else None
        write_json(run.rewinding, {"step": step, "line": line})  # From here on, any start finishes it.
        resume.return_to(run, checkpoints.recover(), history, claims)
        checkpoints.mark_best(history.scores)
        if run.replay.exists():
            ReplayBuffer(run.replay, target.replay)  # Opening it cuts it back.
        return formatting.lines(_account(path, run, step, undone, claims))


def _checkpoint_of(run: RunFolder, step: int) -> Progress:
    folders = {step_of(folder): folder for folder in Checkpoints(run).folders()}
    if step not in folders:
        remedy = f"Give --to one of {', '.join(map(str, folders))}." if folders else "It has none yet."
        if (milestone := run.milestones / f"step-{step}").exists():
            model = shlex.quote(str(milestone))
            remedy += f" A milestone has no optimizer, but a run with another --out can start from `--model {model}`."
        raise UserError(f"{run.path} has no checkpoint of step {step}. {remedy}")
    if damage := find_damage(folders[step]):
        raise UserError(f"{folders[step]} is damaged: {damage}. Give --to another step.")
    return read_progress(folders[step])


def _trained_since(target: Progress, newest: Progress, history: History, claims: Claims) -> list[tuple[int, str, int]]:
    """Each claim's number and name, and its records that were trained after `target`."""
    shards = [(line["claim"], line["name"], line["samples"]) for line in trained_after(target.step, history.ledger)]
    shards += [(number, claims.stem(number).name, trained.samples) for number, trained in newest.open.items()]
    return [(n, name, count - target.offset(n)) for n, name, count in sorted(shards) if count > target.offset(n)]


def _account(
    path: Path, run: RunFolder, step: int, undone: list[tuple[int, str, int]], claims: Claims
) -> Iterator[str]:
    held, commands = claims.numbers(), SuggestedCommands(run, step, spool=claims.spool)
    as_then = commands.lowering(probe_store.kept_in(run.latest).get("settings", {}))
    yield f"{path} is back at step {step}, which undoes {counted(len(undone), 'shard')}{':' if undone else '.'}"
    for number, name, records in undone:
        fate = "it still exists, and will be trained again" if number in held else "it was deleted"
        yield f"  {name}: {counted(records, 'record')}; {fate}"
    if any(number in held for number, _, _ in undone):
        yield f"To leave one out, run `{commands.on_shards('release')}`, and remove its files from {claims.spool}."
    if any(number not in held for number, _, _ in undone):
        yield f"To train the deleted ones after all, {commands.again(*as_then)}."
    yield f"To go on from here, run `{commands.resume(*as_then)}`."
    if run.undone.exists():
        yield f"The later models are in {run.undone}, until you remove them."
