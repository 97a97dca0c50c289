"""The verdict on a run's `latest`: what its scores say, what went wrong on the way, and what to do about it.

It comes from the run folder alone, so the log, `status` and the report give the same.
"""

from dataclasses import replace
from typing import Any

from mlm_pretrain.config.features import Features
from mlm_pretrain.reports.advice import Advisor
from mlm_pretrain.reports.incidents import Incidents
from mlm_pretrain.reports.judging import Verdict, judge
from mlm_pretrain.reports.totals import Counts
from mlm_pretrain.run.checkpoints import read_progress, step_folders, step_of
from mlm_pretrain.run.folder import RunFolder, read_json
from mlm_pretrain.run.history import History
from mlm_pretrain.run.journal import Journal
from mlm_pretrain.run.progress import Progress
from mlm_pretrain.run.scores import Scores
from mlm_pretrain.text.sentence_modules import MODULES

_HARM_TO_VECTORS = (
    "This is an embedding model, and predicting masks makes its vectors worse, whatever the loss does. "
    "For better vectors, start a new run from the first model without --objective."
)


def read_verdict(run: RunFolder, scores: Scores, counts: Counts | None = None) -> Verdict:
    settings, latest = read_json(run.settings) or {}, _latest(run)
    scores, incidents = scores.up_to(latest.step), Incidents.read(run, latest, counts or Counts.read(run))
    if latest.step:
        has_ended_repeats = Features.of(settings).repeats and not latest.delivery
        verdict = judge(scores, settings, latest.step, is_final=has_ended_repeats)
    else:
        done = "saved" if Journal(run.metrics).first() else "trained"
        verdict = Verdict("unknown", f"No verdict yet: no step has been {done}.")
    advice = Advisor(run, latest, scores, incidents).on(verdict) if settings else ""
    harm = _HARM_TO_VECTORS * (settings.get("objective") == "mlm" and (run.latest / MODULES).exists())
    return replace(verdict, text=" ".join(filter(None, (verdict.text, harm, str(incidents), advice))))


def closing_words(history: History, settings: dict[str, Any]) -> str:
    """The verdict, for the log of a trainer that has come to rest."""
    run, last = RunFolder(history.metrics.path.parent), next(history.metrics.backwards(), {})
    warm_up = remark_on_warm_up(last.get("step", 0), last.get("lr"), settings)
    return " ".join(filter(None, (read_verdict(run, history.scores).text, warm_up)))


def remark_on_warm_up(step: int, rate: float | None, settings: dict[str, Any]) -> str | None:
    """A warning for a run that has come to rest within its warm-up."""
    if not 0 < step < (settings.get("warmup_steps") or 0) or rate is None:
        return None
    return (
        f"The run got no further than its warm-up: step {step:,} of {settings['warmup_steps']:,}, at a rate of "
        f"{rate:.1e}. To reach the full rate sooner on further text, resume it with `--warmup-steps {step}`."
    )


def _latest(run: RunFolder) -> Progress:
    if not (folders := step_folders(run.checkpoints)):
        return Progress()
    try:
        return read_progress(folders[-1])
    except (OSError, ValueError, KeyError, TypeError):  # It is damaged, or was pruned this instant.
        return Progress(step_of(folders[-1]))
