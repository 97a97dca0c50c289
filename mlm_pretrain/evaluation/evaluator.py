"""Score a run's model on its held-out sets, and keep the scores comparable as sets come and change."""

import math
from collections.abc import Callable, Sequence
from pathlib import Path

from mlm_pretrain.common import UserError, log
from mlm_pretrain.common.worker_process import Cancelled
from mlm_pretrain.evaluation.held_out import HeldOut
from mlm_pretrain.evaluation.published import PublishedSets
from mlm_pretrain.evaluation.retrieval import RetrievalTask
from mlm_pretrain.evaluation.task import TaskProbe
from mlm_pretrain.objectives import load_objective
from mlm_pretrain.objectives.scoring import describe, forward_on
from mlm_pretrain.run.checkpoints import Checkpoints, step_of
from mlm_pretrain.run.folder import RunFolder
from mlm_pretrain.run.history import History
from mlm_pretrain.run.journal import Line
from mlm_pretrain.run.metric import TASK, score_in
from mlm_pretrain.training.step import Learner

UsersTask = TaskProbe | RetrievalTask
Scored = HeldOut | UsersTask


class Evaluator:
    """`settle` returns once no checkpoint is being written or pruned, and `best` is up to date."""

    def __init__(
        self,
        learner: Learner,
        run: RunFolder,
        history: History,
        given: Sequence[HeldOut],
        published: PublishedSets,
        task: UsersTask | None,
        settle: Callable[[], None],
    ) -> None:
        self._learner, self._run, self._history, self._settle = learner, run, history, settle
        self._given, self.published, self.task = given, published, task
        if not task and (lines := history.scores.sets.get(TASK)):  # It would go on deciding.
            history.forget_set(lines[-1]["digest"])

    def has_new_set(self, with_shards: Sequence[str] | None = None) -> bool:
        self.published.take_new(with_shards)
        return any(self._last_step(held_out) is None for held_out in self._sets())

    def score(self, step: int, stopping: Callable[[], bool], *, near_best: bool = False) -> list[Line]:
        """Score the sets that have no line for this step: all of them, or none if `stopping()` comes first.

        With `near_best`, a model that is worse than the best is first blended with it, as little as will mend that.
        """
        try:
            lines = self._lines(step, stopping)
        except Cancelled:
            return []
        if lines:
            self._record(lines := self._blend_with_best(step, lines) if near_best else lines)
        return lines

    def mend(self, step: int, save: Callable[[], None]) -> None:
        """If the step's model has lost to the first, blend it with the best, and `save` that."""
        scores, is_strict = self._history.scores, self._learner.objective.must_beat_first
        if not (self.task or is_strict) or not step or not {0, step} <= scores.overall.keys() or scores.blend == (1, 0):
            return
        allowed = scores.to_beat_first if is_strict else scores.overall[0] + scores.noise
        if scores.overall[step] > allowed and (lines := self._blend_with_best(step, [])):
            save()  # First, so that no crash leaves a score that is better than the checkpoint.
            self._record(lines)

    def _record(self, lines: list[Line]) -> None:
        self._history.record_evaluation(lines)
        for line in lines:
            log.info("step %d on %s: %s", line["step"], line["name"], describe(line))

    def _lines(self, step: int, stopping: Callable[[], bool], *, again: bool = False) -> list[Line]:
        learner, current, deciding = self._learner, self.published.current, self._deciding()
        marks = {"among": [*dict.fromkeys(one.digest for one in (*deciding, *current))]} if current else {}
        lines = []
        for held_out in self._sets():
            if (last := self._last_step(held_out)) == step and not again:
                continue
            with learner.ema_weights():
                figures = held_out.score(learner.objective, learner.scoring_forward, stopping)
            line = {"step": step, "name": held_out.name, **figures}
            line |= {"digest": held_out.digest, "decides": any(held_out is other for other in deciding), **marks}
            if last is None and step:
                self._warn_if_changed(held_out)
                line["earlier"] = self._earlier_scores(held_out, step)
            lines.append(line | {"from_spool": True} if held_out.from_spool else line)
        return lines

    def _blend_with_best(self, step: int, lines: list[Line]) -> list[Line]:
        self._settle()
        scores, folders = self._history.scores_with(lines), self._first_and_best()
        best = next((earlier for earlier in scores.steps_by_merit if earlier in folders), None)
        if best is None:
            return lines
        weights, limit = None, scores.overall[best] + scores.least_gain(scores.overall[best]) / 2
        if self._learner.objective.must_beat_first and 0 in folders.keys() & scores.overall.keys():
            best = best if scores.overall[best] <= scores.to_beat_first else 0
            limit = min(limit, scores.to_beat_first)
        for quarters in range(1, 5):
            if self._history.scores_with(lines).overall.get(step, math.inf) <= limit:
                break
            weights = weights or load_objective(folders[best], self._learner.objective.settings).parameters()
            self._learner.blend(weights, 1 / (5 - quarters))
            marks = {"blend": quarters / 4, "blend_with": best}
            lines = [line | marks for line in self._lines(step, lambda: False, again=True)]
        if weights:
            log.info("step %d scored better, so the model is now %.0f%% of that one", best, 100 * lines[0]["blend"])
        return lines

    def _first_and_best(self) -> dict[int, Path]:
        checkpoints = Checkpoints(self._run)
        folders = {0: self._run.first} if checkpoints.has_first() else {}
        return folders | ({step_of(best): best} if (best := checkpoints.best()) else {})

    def _deciding(self) -> list[Scored]:
        return [self.task] if self.task else [*self._given[:1], *self.published.current]

    def _sets(self) -> list[Scored]:
        return [*([self.task] if self.task else []), *self._given, *self.published.current]

    def _last_step(self, held_out: Scored) -> int | None:
        """None for a set that is new, or has begun or ceased to decide as a task came or went."""
        last = self._history.scores.sets.get(held_out.name, [{}])[-1]
        decides = any(held_out is one for one in self._deciding())
        return last["step"] if (last.get("digest"), last.get("decides")) == (held_out.digest, decides) else None

    def _warn_if_changed(self, held_out: Scored) -> None:
        if (lines := self._history.scores.sets.get(held_out.name)) and lines[-1]["digest"] != held_out.digest:
            log.warning(
                "the held-out data has changed: %s is not what was scored until step %d, so those scores no longer "
                "count. To keep a baseline, give further text as a further --eval-data.",
                *(held_out.name, lines[-1]["step"]),
            )

    def _earlier_scores(self, held_out: Scored, step: int) -> dict[str, float | None]:
        """What the first and the best model score on a new set, or that set would make the present model the best."""
        self._settle()
        scores, folders = {}, self._first_and_best()
        folders.pop(step, None)
        for earlier, folder in folders.items():
            try:
                objective = load_objective(folder, self._learner.objective.settings)
                forward = forward_on(self._learner.device, objective)
                scores[str(earlier)] = score_in(held_out.score(objective, forward, lambda: False))
            except UserError as error:
                log.warning("step %d cannot be scored on %s: %s", earlier, held_out.name, error)
        return scores
