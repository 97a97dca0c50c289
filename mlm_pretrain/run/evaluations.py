"""A run's evaluations, abridged. One that is scored at every rest gathers far more of them than any decision needs."""

from collections.abc import Iterable
from itertools import islice

from mlm_pretrain.run.checkpoints import step_folders, step_of
from mlm_pretrain.run.folder import RunFolder, read_json
from mlm_pretrain.run.journal import Line, decode, encode
from mlm_pretrain.run.scores import Scores
from mlm_pretrain.run.summary import Summarized, Summary

_MOST_LINES = 2000  # So many are left as they are.
_NEWEST = 50  # evaluations, which all stay
_AGE_BITS = 5  # Older ones lie up to a sixteenth of their age apart.


def read_scores(run: RunFolder) -> Scores:
    return Scores(Evaluations(run).abridged())


class Evaluations(Summarized):
    """Its summary's body is the lines that stay."""

    def __init__(self, run: RunFolder) -> None:
        super().__init__(run.evaluations)
        self._run = run

    def abridged(self) -> list[Line]:
        with self._summary() as summary:
            return self.abridge(self.forwards(start=summary.covers), after=decode(summary.body))

    def abridge(self, lines: Iterable[Line], after: Iterable[Line] = ()) -> list[Line]:
        """These lines, after some that are abridged already. The best step, the patience, and each set's first and
        lowest loss stay what they were.
        """
        kept, lines = list(after), iter(lines)
        while more := list(islice(lines, 2 * _MOST_LINES)):
            kept = self._thinned(kept + more)
        return kept

    def _thinned(self, lines: list[Line]) -> list[Line]:
        if len(lines) <= _MOST_LINES:
            return lines
        settings, steps = read_json(self._run.settings) or {}, sorted({line["step"] for line in lines})
        regular = [step for step in steps if step % settings.get("eval_every_steps", 1) == 0]
        kept = {*steps[-_NEWEST:], *regular[-max(_NEWEST, settings.get("patience") or 0) :], *_spread(steps)}
        kept |= {*_landmarks(Scores(lines)), *map(step_of, step_folders(self._run.checkpoints))}
        return [line for line in lines if line["step"] in kept]

    def _extended(self, old: Summary, end: int) -> tuple[dict[str, float], int, Iterable[bytes]]:
        body = list(map(encode, self.abridge(self.forwards(start=old.covers, end=end), after=decode(old.body))))
        return {}, sum(map(len, body)), body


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
