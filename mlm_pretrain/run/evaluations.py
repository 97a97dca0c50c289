"""A run's evaluations, downsampled. A run that is scored at every rest would otherwise fill the memory with them."""

from collections.abc import Iterable
from itertools import islice

from mlm_pretrain.run.checkpoints import step_folders, step_of
from mlm_pretrain.run.folder import RunFolder, read_json
from mlm_pretrain.run.journal import Journal, Line
from mlm_pretrain.run.scores import Scores

_MOST_LINES = 2000  # So many are left as they are.
_NEWEST = 50  # evaluations, which all stay
_AGE_BITS = 5  # Older ones lie up to a sixteenth of their age apart.


def read_scores(run: RunFolder) -> Scores:
    return Scores(downsample(run, Journal(run.evaluations).forwards()))


def downsample(run: RunFolder, lines: Iterable[Line]) -> list[Line]:
    """The best step, the patience, and each set's first and best score stay what they were."""
    kept: list[Line] = []
    lines = iter(lines)
    while more := list(islice(lines, 2 * _MOST_LINES)):
        kept += more
        if len(kept) > _MOST_LINES:
            steps = _steps_to_keep(run, kept)
            kept = [line for line in kept if line["step"] in steps]
    return kept


def _steps_to_keep(run: RunFolder, lines: list[Line]) -> set[int | None]:
    settings, steps = read_json(run.settings) or {}, sorted({line["step"] for line in lines})
    regular = [step for step in steps if step % settings.get("eval_every_steps", 1) == 0]
    recent = {*steps[-_NEWEST:], *regular[-max(_NEWEST, settings.get("patience") or 0) :]}
    return {*recent, *_spread(steps), *_landmarks(Scores(lines)), *map(step_of, step_folders(run.checkpoints))}


def _spread(steps: list[int]) -> Iterable[int]:
    """The first in each span. Spans double with age, and nest, so that doing it again later loses no more."""
    sizes = ((max(0, (steps[-1] - step).bit_length() - _AGE_BITS), step) for step in reversed(steps))
    return {(bits, step >> bits): step for bits, step in sizes}.values()


def _landmarks(scores: Scores) -> set[int | None]:
    """The best step, and of each set the first, the last, those scored `earlier`, and the lowest since any set came."""
    found, starts = {scores.best_step}, {0, *map(scores.since, scores.sets)}
    for name, (first, *later) in scores.sets.items():
        curve = scores.curve(name)
        found |= {first["step"], (later or [first])[-1]["step"], *map(int, first.get("earlier", ()))}
        by_merit = sorted(curve, key=curve.__getitem__)
        found |= {next((step for step in by_merit if step >= start), None) for start in starts}
    return found
