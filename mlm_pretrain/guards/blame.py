"""Which shards to blame for a divergence. The decision is only written here, and resume.py carries it out."""

import secrets

from mlm_pretrain.config.fields import flag
from mlm_pretrain.guards.divergence import Divergence
from mlm_pretrain.operations.suggested_commands import SuggestedCommands
from mlm_pretrain.run.folder import RunFolder, read_json, write_json
from mlm_pretrain.spool import format
from mlm_pretrain.spool.claims import Claims

_PROBATION_STEPS = 1000  # A run that gets this far beyond a divergence has shown that the suspects did it.


def blame(run: RunFolder, claims: Claims, divergence: Divergence, good_step: int) -> str | None:
    """Decide which shards go into quarantine, or come out. If none is to blame, return why the run must end.

    Junk is guilty. Other suspects are left out one at a time, and are innocent if the model diverges again.
    """
    trial = (read_json(run.blame) or {}).get("trial")
    if trial and divergence.step > trial["step"] + _PROBATION_STEPS:
        trial = None
    if divergence.junk:
        leaving = [_order(number, divergence, why, junk=True) for number, why in divergence.junk.items()]
        write_json(run.blame, {"trial": trial, "leaving": leaving, "acquitted": []})
        return None

    suspects, acquitted = dict(sorted(divergence.suspects.items())), []
    if trial and trial["accused"] in suspects.values():  # The user has moved it back from quarantine.
        suspects = {number: shard for number, shard in suspects.items() if shard == trial["accused"]}
    elif trial:
        suspects = {number: shard for number, shard in suspects.items() if shard in trial["others"]}
        acquitted = [trial["id"]]
    has_other_data = len(claims.numbers()) > 1 or format.candidates(format.file_names(claims.spool))
    if not suspects or (not trial and not has_other_data and (divergence.raised or not good_step)):
        write_json(run.blame, {"trial": None, "leaving": [], "acquitted": acquitted})
        again = " It happened again on other data, so no shard did it, and the suspects are back in the spool."
        return f"{divergence}.{again * bool(trial)} {_advice(run, divergence, good_step)}"

    number, accused = suspects.popitem()  # The newest, since all was well before it came.
    order = _order(
        number, divergence, "if that happens again without it, it will be moved back as innocent.", junk=False
    )
    trial = {"step": divergence.step, "id": order["id"], "accused": accused, "others": list(suspects.values())}
    write_json(run.blame, {"trial": trial, "leaving": [order], "acquitted": acquitted})
    return None


def _order(claim: int, divergence: Divergence, why: str, *, junk: bool) -> dict[str, object]:
    reason = f"while it was trained, {divergence}. {why[0].upper()}{why[1:]}"
    return {"claim": claim, "id": secrets.token_hex(8), "reason": reason, "junk": junk}


def _advice(run: RunFolder, divergence: Divergence, good_step: int) -> str:
    has_slipped = divergence.healthy_step not in (None, good_step)
    commands = SuggestedCommands(run, (divergence.healthy_step or 0) if has_slipped else good_step)
    causes = (
        f"{flag(name)} {commands.settings[name]:g}" + ("" if before is None else f", up from {before:g}")
        for name, before in divergence.raised.items()
    )
    cause = " or ".join(causes) or f"--lr {commands.settings['lr']:g}, which is too high for this model"
    remedy = commands.resume(*commands.lowering(divergence.raised) or commands.lower_rate())
    kept = f"{run.latest} is the last good model, of step {good_step}." if good_step else "No good step was saved."
    if has_slipped:
        kept = f"{run.latest} has slipped too."
        remedy = f"{commands.on_shards('rewind', '--to', divergence.healthy_step)} && {remedy}"
    return f"The likely cause is {cause}. {kept} To correct that, run `{remedy}`."
