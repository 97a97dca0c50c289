"""--max-hours, --max-tokens and --patience: each ends the run as `finish` does, and raising it lets the run go on."""

import time
from contextlib import suppress
from dataclasses import asdict
from typing import Any

from mlm_pretrain.common import log
from mlm_pretrain.config.fields import flag
from mlm_pretrain.config.train import BudgetSettings
from mlm_pretrain.run.finish import Finish, usual_decay
from mlm_pretrain.run.folder import RunFolder, read_json, write_json
from mlm_pretrain.run.history import History
from mlm_pretrain.run.journal import Line

_NOTE_SECONDS = 10.0  # A kill gives back this much time at most, beyond what the metrics know of.


def stored_end(run: RunFolder, settings: dict[str, Any], step: int) -> dict[str, Any] | None:
    """The end that the trainer has decided on, unless its limit has changed since, or the run has gone back."""
    end = (read_json(run.budget) or {}).get("end")
    return end if end and settings.get(end["cause"]) == end["limit"] and end["from_step"] <= step else None


class Budget:
    """`started` is when this trainer started, on the monotonic clock."""

    def __init__(
        self,
        settings: BudgetSettings,
        run: RunFolder,
        history: History,
        step: int,
        started: float,
        ema: bool,
        eval_every_steps: int,
    ) -> None:
        self._settings, self._run, self._history, self._ema = settings, run, history, ema
        self._eval_every_steps = eval_every_steps
        self._end = stored_end(run, asdict(settings), step)
        self._tokens = seconds = waited = 0.0
        if settings.max_hours or settings.max_tokens:
            self._tokens, seconds = history.metrics.total("tokens"), history.metrics.total("seconds")
        if settings.max_hours:
            waited = history.metrics.total("wait_seconds")
        self._working, self._noted_at = seconds - waited, -_NOTE_SECONDS
        noted = (read_json(run.budget) or {}).get("seconds", 0.0)
        self._began = started - max(noted, seconds)

    @property
    def cause(self) -> str | None:
        """The flag that ends the run, if one does."""
        return flag(self._end["cause"]) if self._end else None

    def count(self, metrics: Line) -> None:
        self._tokens += metrics["tokens"]
        self._working += metrics["seconds"] - metrics["wait_seconds"]

    def finish(self, step: int) -> Finish | None:
        """Ask before each step. A decay begins in time to end within the hours or the tokens."""
        settings, decay = self._settings, usual_decay(step, ema=self._ema) if step else 0
        share = decay / max(1, step)
        if not self._end:
            if settings.max_tokens and self._tokens * (1 + share) >= settings.max_tokens:
                self._decide("max_tokens", step, decay)
            elif settings.max_hours and self._seconds() + share * self._working >= 3600 * settings.max_hours:
                self._decide("max_hours", step, decay)
            elif settings.patience and self._history.scores.staleness(self._eval_every_steps) >= settings.patience:
                self._decide("patience", step, decay)
        if settings.max_hours and self._seconds() >= self._noted_at + _NOTE_SECONDS:
            self.note()
        return Finish(self._end["from_step"], self._end["steps"]) if self._end else None

    def on_idle(self, step: int) -> None:
        """When the time is up, a decay does not wait for data."""
        hours, finish = self._settings.max_hours, self.finish(step)
        if hours and finish and step < sum(finish) and self._seconds() >= 3600 * hours:
            log.warning("the time is up, and there is no data for the last %d steps of the decay", sum(finish) - step)
            self._decide("max_hours", finish.from_step, step - finish.from_step)

    def note(self) -> None:
        if self._settings.max_hours or self._end or self._run.budget.exists():
            self._noted_at = self._seconds()
            with suppress(OSError):  # On a full disk, the next start decides the same again.
                write_json(self._run.budget, {"seconds": round(self._noted_at, 3), "end": self._end})

    def _seconds(self) -> float:
        return time.monotonic() - self._began

    def _decide(self, cause: str, step: int, decay: int) -> None:
        self._end = {"cause": cause, "limit": getattr(self._settings, cause), "from_step": step, "steps": decay}
        self.note()
        action = "the rate decays until" if decay else "ending at"
        log.info("to keep within %s %g: %s step %d", flag(cause), self._end["limit"], action, step + decay)
