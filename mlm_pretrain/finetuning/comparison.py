"""The models' scores side by side, as JSON and as a table."""

from collections.abc import Sequence
from statistics import fmean, stdev
from typing import Any, NamedTuple

from mlm_pretrain.common import counted, formatting
from mlm_pretrain.finetuning.noise import noise
from mlm_pretrain.tasks.scores import Outcome
from mlm_pretrain.tasks.task import Task

_VERDICTS = {
    "better": "better, by more than noise (±{noise})",
    "worse": "worse, by more than noise (±{noise})",
    "noise": "within noise (±{noise})",
    "unknown": "one seed cannot tell that from noise",
}
_ROLES = {"alone": "the labels alone", "teacher": "the labels, as the teacher"}
_ROUNDING = 1e-9


class Result(NamedTuple):
    model: str
    facts: dict[str, Any]
    outcomes: list[Outcome]  # one for each seed, and for a teacher just one


def compare(task: Task, results: Sequence[Result], scored_on: str, examples: int) -> dict[str, Any]:
    first, *others = results
    return {
        "metric": task.metric,
        "train_examples": len(task.train),
        "test_examples": examples,
        "scored_on": scored_on,
        "models": [_summary(first), *(_summary(other) | _against(first, other) for other in others)],
    }


def _summary(result: Result) -> dict[str, Any]:
    summary = {"model": result.model, **_statistics([outcome.score for outcome in result.outcomes])}
    if macro_f1 := [outcome.macro_f1 for outcome in result.outcomes if outcome.macro_f1 is not None]:
        summary["macro_f1"] = _statistics(macro_f1)
    return summary | result.facts


def _statistics(scores: list[float]) -> dict[str, Any]:
    return {"mean": fmean(scores), "spread": stdev(scores) if len(scores) > 1 else None, "scores": scores}


def _against(first: Result, other: Result) -> dict[str, Any]:
    difference = fmean(one.score for one in other.outcomes) - fmean(one.score for one in first.outcomes)
    if (margin := noise(first.outcomes, other.outcomes * (len(first.outcomes) // len(other.outcomes)))) is None:
        verdict = "unknown"
    else:
        verdict = "noise" if abs(difference) <= margin + _ROUNDING else "better" if difference > 0 else "worse"
    return {"difference": difference, "noise": margin, "verdict": verdict}


def table(comparison: dict[str, Any]) -> str:
    return formatting.lines([*formatting.aligned(rows_of(comparison)), "", legend(comparison)])


def rows_of(comparison: dict[str, Any]) -> list[tuple[str, ...]]:
    """With the titles first."""
    models = comparison["models"]
    columns = {"model": [model["model"] for model in models]}
    if "role" in models[0]:
        columns["trained with"] = [model.get("trained_with") or _ROLES[model["role"]] for model in models]
        columns["weights"] = [f"{model['parameters'] / 1e6:,.1f}M" for model in models]
        columns["ms a text"] = [f"{model['milliseconds']:.1f}" for model in models]
    columns[comparison["metric"].replace("_f1", " F1")] = [_figure(model) for model in models]
    if "macro_f1" in models[0]:
        columns["macro F1"] = [_figure(model["macro_f1"]) for model in models]
    if len(models) > 1:
        columns["against the first"] = ["", *map(_verdict, models[1:])]
    return [tuple(columns), *zip(*columns.values(), strict=True)]


def legend(comparison: dict[str, Any]) -> str:
    seeds, examples = len(comparison["models"][0]["scores"]), counted(comparison["test_examples"], "test example")
    basis = f"mean ± standard deviation of {seeds} seeds" if seeds > 1 else "one seed"
    source = "" if comparison["scored_on"] == "the test file" else f", from {comparison['scored_on']}"
    return f"In percent: {basis}, on {examples}{source}."


def _figure(statistics: dict[str, Any]) -> str:
    spread = statistics["spread"]
    return f"{100 * statistics['mean']:.2f}" + ("" if spread is None else f" ± {100 * spread:.2f}")


def _verdict(model: dict[str, Any]) -> str:
    words = _VERDICTS[model["verdict"]].format(noise=f"{100 * (model['noise'] or 0):.2f}")
    return f"{100 * model['difference']:+.2f}: {words}"
