"""What to do about a verdict. The advice follows from its cause, and each command in it can be run as it stands."""

from contextlib import suppress

from mlm_pretrain.config.train import REPLAY, OptimizingSettings
from mlm_pretrain.operations.suggested_commands import SuggestedCommands
from mlm_pretrain.reports.incidents import Incidents
from mlm_pretrain.reports.judging import Verdict, clearly_better
from mlm_pretrain.run.checkpoints import Checkpoints, step_of
from mlm_pretrain.run.folder import RunFolder, read_json
from mlm_pretrain.run.metric import TASK
from mlm_pretrain.run.progress import Progress
from mlm_pretrain.run.scores import Scores
from mlm_pretrain.spool import format
from mlm_pretrain.spool.claims import Claims

_MORE_REPLAY = 0.75
_MANY = 0.1  # of the records


class Advisor:
    """`scores` and `incidents` are those up to `latest`."""

    def __init__(self, run: RunFolder, latest: Progress, scores: Scores, incidents: Incidents) -> None:
        self._checkpoints, self._latest, self._scores, self._incidents = Checkpoints(run), latest, scores, incidents
        activity = read_json(run.activity) or {}
        state = activity.get("state") if run.is_live() else None
        self._is_training, self._is_running = state == "training", state in ("training", "waiting")
        self._has_failed = bool(activity.get("error"))
        self._commands = SuggestedCommands(run, latest.step, is_running=self._is_running)
        self._settings = self._commands.settings

    def on(self, verdict: Verdict) -> str:
        if self._has_failed:  # The error has the remedy, and no other would work before it.
            return ""
        if verdict.set:
            return self._for_set(verdict.set)
        if verdict.kind == "overfitting" and self._is_training and self._will_repeat():
            return "When it comes to rest, the trainer blends its best model back in."
        if verdict.kind in ("worse", "overfitting"):
            return self._for_loss()
        if self._latest.step and not self._scores.sets:
            return f"{self._catch_up()} {self._hold_out()}".strip()
        if self._is_training:
            return ""
        return self._catch_up() or self._further(verdict)

    def _catch_up(self) -> str:
        """Advice for a run that has not trained all that it was given."""
        if not self._is_running and self._has_shards_left():
            return f"Shards are waiting. To train them, run `{self._commands.resume()}`."
        if self._incidents.is_owed_records:
            return f"To train the lost records after all, {self._commands.again()}."
        if not self._is_running and self._will_repeat():
            return f"It has not finished repeating its text. To go on, run `{self._commands.resume()}`."
        return ""

    def _further(self, verdict: Verdict) -> str:
        """Advice for a run that has nothing left to train, and has lost nothing of what it knew."""
        if self._incidents.quarantined and verdict.kind in ("no-gain", "unknown"):
            return f"The reasons are in {self._commands.spool / format.QUARANTINE}, each with its remedy."
        if verdict.kind == "no-gain":
            return self._for_no_gain()
        if verdict.kind == "improving" and not self._latest.delivery:
            return f"New text should help further. To go over the same text once more, {self._commands.again()}."
        return "" if verdict.kind == "unknown" else "It takes new text to get further."

    def _has_shards_left(self) -> bool:
        spool = self._commands.spool
        with suppress(OSError):
            held = Claims(spool, self._settings["run_id"]).numbers()
            return not all(map(self._latest.has_retired, held)) or bool(format.candidates(format.file_names(spool)))
        return False

    def _will_repeat(self) -> bool:
        """Repeats take a score to go by, and a corpus that has not outgrown the replay buffer."""
        return bool(self._latest.delivery and self._scores.overall and not self._latest.replay.lowest)

    def _for_no_gain(self) -> str:
        scores, commands = self._scores, self._commands
        if scores.blend and not scores.blend[1]:
            return self._retry()
        if scores.deciding == [TASK] and self._incidents.lost <= _MANY * self._latest.records:
            return "Text that is more like the task's, or a `--teacher`, may help. More labels lessen the noise."
        if self._incidents.lost > _MANY * self._latest.records:
            return f"To train the lost records after all, {commands.again()}."
        if max(scores.overall.values()) - min(scores.overall.values()) > scores.least_gain(scores.at_start):
            share = scores.noise / max(abs(scores.at_start), scores.noise)
            return f"On so little text, a gain under {share:.1%} may be chance. Add more text."
        return f"The {scores.metric.name} has hardly moved. For a higher rate, {commands.again(*commands.rate(3))}."

    def _for_set(self, name: str) -> str:
        """Advice for a set on which the model has got worse, while on others it has not."""
        scores, commands, settings = self._scores, self._commands, self._settings
        if not scores.is_published(name):
            if not self._checkpoints.has_first():
                return "To protect it from here on, resume with `--anchor PATH`, of other text like it."
            return f"To win some of it back, run `{commands.export('--blend', 0.5)}`."
        if name == scores.deciding[-1] and scores.since(name):  # No later text can have displaced it.
            is_early = self._is_training or scores.since(name) == max(scores.overall)
            return self._catch_up() or ("Look again once its text is trained." if is_early else self._for_loss())
        replay = settings.get("replay") or 0
        more = _MORE_REPLAY if replay else REPLAY
        step = OptimizingSettings(batch_size=settings["batch_size"], grad_accum=settings["grad_accum"]).step_size_at(0)
        has_room = round(more * step) + bool(settings.get("anchor")) < step
        return f"To mix that text in anew, {commands.again(*['--replay', more] * (more > replay and has_room))}."

    def _for_loss(self) -> str:
        kept = [step for step in map(step_of, self._checkpoints.folders()) if step]
        best = clearly_better(self._scores, self._latest.step, kept)
        if best is None or self._scores.overall[best] >= self._scores.at_start:
            return self._retry()
        return f"To keep step {best:,}, which is better, run `{self._commands.export('--checkpoint', best)}`."

    def _retry(self) -> str:
        retry = f"For a new run at a lower rate, {self._commands.afresh(*self._commands.lower_rate())}."
        is_given = any(name != TASK and not self._scores.is_published(name) for name in self._scores.deciding)
        return retry + " That will not help if the --eval-data is unlike the text that is trained." * is_given

    def _hold_out(self) -> str:
        text = "more text" if self._settings.get("inputs") else "more text, produced without `--held-out 0`"
        return f"A verdict takes {text}, or a text of your own that is not trained, as `--eval-data FILE`."
