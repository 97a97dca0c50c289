"""Score a run's model on its held-out sets, and keep the scores comparable as sets come and change."""

import math
from collections.abc import Callable, Sequence
from pathlib import Path

from mlm_pretrain.common import UserError, log
from mlm_pretrain.evaluation.held_out import HeldOut
from mlm_pretrain.evaluation.published import PublishedSets
from mlm_pretrain.evaluation.scoring import describe, evaluate, evaluate_model
from mlm_pretrain.models.loading import load_model
from mlm_pretrain.run.checkpoints import Checkpoints, step_of
from mlm_pretrain.run.folder import RunFolder
from mlm_pretrain.run.history import History
from mlm_pretrain.run.journal import Line
from mlm_pretrain.training.step import Learner

_NEAR_BEST = 0.005  # of the loss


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
        return any(self._last_step(one) is None for one in self._sets())

    def score(self, step: int, stopping: Callable[[], bool], *, near_best: bool = False) -> list[Line]:
        """On the sets that have not scored this step: on all of them, or on none if `stopping()` comes first.

        With `near_best`, a model that is worse than the best is first blended with it, as little as will mend that.
        """
        if (lines := self._lines(step, stopping)) and near_best:
            lines = self._blend_with_best(step, lines)
        if lines:
            self._history.record_evaluation(lines)
        for line in lines:
            log.info("step %d on %s: %s", step, line["name"], describe(line))
        return lines

    def _lines(self, step: int, stopping: Callable[[], bool]) -> list[Line]:
        deciding = [*self._given[:1], *self.published.current]
        marks = {"among": [one.digest for one in deciding]} if self.published.current else {}
        lines = []
        for one in self._sets():
            if (last := self._last_step(one)) == step:
                continue
            if (scores := evaluate(self._learner, one.records, stopping)) is None:
                return []
            decides = any(one is other for other in deciding)
            line = {"step": step, "name": one.name, **scores, "digest": one.digest, "decides": decides, **marks}
            if last is None and step:
                self._note_change(one)
                line["earlier"] = self._earlier(one, step)
            lines.append(line | {"from_spool": True} if one.from_spool else line)
        return lines

    def _blend_with_best(self, step: int, lines: list[Line]) -> list[Line]:
        self._settle()
        scores, folders = self._history.scores_with(lines), self._kept_models()
        if (best := next((one for one in scores.steps_by_merit if one in folders), None)) is None:
            return lines
        model, limit = None, scores.overall[best] * (1 + _NEAR_BEST)
        for quarters in range(1, 5):
            if self._history.scores_with(lines).overall.get(step, math.inf) <= limit:
                break
            model = model or load_model(str(folders[best]))
            self._learner.blend_ema(model, 1 / (5 - quarters))
            lines = [line | {"blend": quarters / 4, "blend_with": best} for line in self._lines(step, lambda: False)]
        if model:
            log.info("step %d scored better, so the model is now %.0f%% of that one", best, 100 * lines[0]["blend"])
        return lines

    def _kept_models(self) -> dict[int, Path]:
        """The first and the best, by their steps."""
        checkpoints = Checkpoints(self._run)
        folders = {0: self._run.first} if checkpoints.has_first() else {}
        return folders | ({step_of(best): best} if (best := checkpoints.best()) else {})

    def _sets(self) -> list[HeldOut]:
        return [*self._given, *self.published.current]

    def _last_step(self, one: HeldOut) -> int | None:
        lines = self._history.scores.sets.get(one.name)
        return lines[-1]["step"] if lines and lines[-1]["digest"] == one.digest else None

    def _note_change(self, one: HeldOut) -> None:
        scores = self._history.scores
        if one.name in scores.sets:
            log.warning(
                "the held-out data has changed: %s is not what was scored until step %d, so those scores no longer "
                "count. To keep a baseline, give further text as a further --eval-data.",
                *(one.name, scores.sets[one.name][-1]["step"]),
            )
        former = [name for name in scores.deciding if not scores.is_published(name)]
        if former and self._given and one is self._given[0]:
            self._settle()
            Checkpoints(self._run).keep_best()

    def _earlier(self, one: HeldOut, step: int) -> dict[str, float]:
        """Without these, a new set would make the present model the best, whatever it is, and show no gain."""
        self._settle()
        losses, folders = {}, self._kept_models()
        folders.pop(step, None)
        for earlier, folder in folders.items():
            try:
                scores = evaluate_model(load_model(str(folder)), one.records, self._learner.device)
                losses[str(earlier)] = scores["loss"]
            except UserError as error:
                log.warning("step %d cannot be scored on %s: %s", earlier, one.name, error)
        return losses
