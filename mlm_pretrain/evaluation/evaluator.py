"""Score a run's model on its held-out sets, and keep the scores comparable as sets come and change."""

import math
from collections.abc import Callable, Sequence
from pathlib import Path

from mlm_pretrain.common import UserError, log
from mlm_pretrain.common.worker_process import Cancelled
from mlm_pretrain.evaluation.held_out import HeldOut
from mlm_pretrain.evaluation.published import PublishedSets
from mlm_pretrain.objectives import load_objective
from mlm_pretrain.objectives.scoring import describe, evaluate_on
from mlm_pretrain.run.checkpoints import Checkpoints, step_of
from mlm_pretrain.run.folder import RunFolder
from mlm_pretrain.run.history import History
from mlm_pretrain.run.journal import Line
from mlm_pretrain.run.metric import score_in
from mlm_pretrain.training.step import Learner


class Evaluator:
    """`settle` returns once no checkpoint is being written or pruned, and `best` is up to date."""

    def __init__(
        self,
        learner: Learner,
        run: RunFolder,
        history: History,
        given: Sequence[HeldOut],
        published: PublishedSets,
        settle: Callable[[], None],
    ) -> None:
        self._learner, self._run, self._history, self._settle = learner, run, history, settle
        self._given, self.published = given, published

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
            lines = self._blend_with_best(step, lines) if near_best else lines
            self._history.record_evaluation(lines)
        for line in lines:
            log.info("step %d on %s: %s", step, line["name"], describe(line))
        return lines

    def _lines(self, step: int, stopping: Callable[[], bool]) -> list[Line]:
        deciding = [*self._given[:1], *self.published.current]
        marks = {"among": [held_out.digest for held_out in deciding]} if self.published.current else {}
        lines = []
        for held_out in self._sets():
            if (last := self._last_step(held_out)) == step:
                continue
            with self._learner.ema_weights():
                line = {"step": step, "name": held_out.name, **self._learner.score(held_out.records, stopping)}
            line |= {"digest": held_out.digest, "decides": any(held_out is other for other in deciding), **marks}
            if last is None and step:
                self._warn_if_changed(held_out)
                line["earlier"] = self._earlier_scores(held_out, step)
            lines.append(line | {"from_spool": True} if held_out.from_spool else line)
        return lines

    def _blend_with_best(self, step: int, lines: list[Line]) -> list[Line]:
        """Only the EMA, which a checkpoint holds, is blended. Training goes on from the live weights."""
        self._settle()
        scores, folders = self._history.scores_with(lines), self._first_and_best()
        best = next((earlier for earlier in scores.steps_by_merit if earlier in folders), None)
        if best is None or not (ema := self._learner.ema):
            return lines
        weights, limit = None, scores.overall[best] + scores.least_gain(scores.overall[best]) / 2
        for quarters in range(1, 5):
            if self._history.scores_with(lines).overall.get(step, math.inf) <= limit:
                break
            weights = weights or load_objective(folders[best], self._learner.objective.settings).parameters()
            ema.blend(weights, 1 / (5 - quarters))
            lines = [line | {"blend": quarters / 4, "blend_with": best} for line in self._lines(step, lambda: False)]
        if weights:
            log.info("step %d scored better, so the model is now %.0f%% of that one", best, 100 * lines[0]["blend"])
        return lines

    def _first_and_best(self) -> dict[int, Path]:
        checkpoints = Checkpoints(self._run)
        folders = {0: self._run.first} if checkpoints.has_first() else {}
        return folders | ({step_of(best): best} if (best := checkpoints.best()) else {})

    def _sets(self) -> list[HeldOut]:
        return [*self._given, *self.published.current]

    def _last_step(self, held_out: HeldOut) -> int | None:
        lines = self._history.scores.sets.get(held_out.name)
        return lines[-1]["step"] if lines and lines[-1]["digest"] == held_out.digest else None

    def _warn_if_changed(self, held_out: HeldOut) -> None:
        if lines := self._history.scores.sets.get(held_out.name):
            log.warning(
                "the held-out data has changed: %s is not what was scored until step %d, so those scores no longer "
                "count. To keep a baseline, give further text as a further --eval-data.",
                *(held_out.name, lines[-1]["step"]),
            )

    def _earlier_scores(self, held_out: HeldOut, step: int) -> dict[str, float | None]:
        """What the first and the best model score on a new set, or that set would make the present model the best."""
        self._settle()
        scores, folders = {}, self._first_and_best()
        folders.pop(step, None)
        for earlier, folder in folders.items():
            try:
                objective = load_objective(folder, self._learner.objective.settings)
                scores[str(earlier)] = score_in(evaluate_on(self._learner.device, objective, held_out.records))
            except UserError as error:
                log.warning("step %d cannot be scored on %s: %s", earlier, held_out.name, error)
        return scores
