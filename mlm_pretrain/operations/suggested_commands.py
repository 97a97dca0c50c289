"""The commands that advice names: whole, quoted for a shell, and right from any folder."""

import shlex
from collections.abc import Mapping
from itertools import count
from pathlib import Path

from mlm_pretrain.config.fields import NONE, flag
from mlm_pretrain.config.recipes import RECIPES
from mlm_pretrain.operations.moved_spool import find_spool
from mlm_pretrain.run.budget import stored_end
from mlm_pretrain.run.folder import RunFolder, read_json

_BY_PRODUCER = "run your mlm-produce command with `--again`"


def command(*words: object) -> str:
    return shlex.join(["mlm-pretrain", *map(str, words)])


class SuggestedCommands:
    """For a run whose newest checkpoint is of `step`. A resume keeps its settings, so commands name only changes."""

    def __init__(self, run: RunFolder, step: int, *, is_running: bool = False, spool: Path | None = None) -> None:
        self._run, self._path, self._step, self._is_running = run, run.path.resolve(), step, is_running
        self.settings = read_json(run.settings) or {}
        self.spool, self._own_spool = find_spool(run, self.settings, spool), run.spool.resolve()
        self._moved = ["--spool", self.spool] * (self.spool not in (Path(self.settings["spool"]), self._own_spool))
        self._inputs: list[str] = self.settings.get("inputs") or []

    def on_shards(self, name: str, *flags: object) -> str:
        """The command `rewind` or `release`, with --spool if that has moved."""
        return command(name, self._path, *flags, *self._moved)

    def export(self, *flags: object) -> str:
        return command("export", self._path, *flags, "--to", self._unused("model"))

    def resume(self, *flags: object) -> str:
        """The command to resume, which first lifts whatever has ended the run."""
        before = [command("stop", self._path)] * self._is_running
        if self._run.finish.exists() and (read_json(self._run.activity) or {}).get("state") == "finished":
            before.append(shlex.join(["rm", str(self._run.finish)]))
        if self._step >= (self.settings["max_steps"] or self._step + 1):
            flags += "--max-steps", 2 * self._step
        if end := stored_end(self._run, self.settings, self._step):
            flags += flag(end["cause"]), NONE
        sources = [*self._inputs, *self._moved] if self._moved else []  # Either, given alone, replaces both.
        return " && ".join([*before, command("train", *sources, "--out", self._path, *flags)])

    def again(self, *flags: object) -> str:
        """How to go over the same text once more, in words."""
        if self._inputs:
            return f"run `{self.resume('--again', *flags)}` (add the inputs, if they have changed since)"
        return _BY_PRODUCER + f", and `{self.resume(*flags)}`" * bool(flags or not self._is_running)

    def afresh(self, *flags: object) -> str:
        """How to make a new run on the same text, in words."""
        if self.settings["schedule"] == "growing":  # With a rate alone, a new run would have a constant one.
            flags += "--schedule", "growing"
        if self._inputs and self.spool != self._own_spool:
            flags += ("--again",)
        words = shlex.join(map(str, ["--out", self._unused("retry"), *flags]))
        text = f"run your first train command with `{words}`"
        steps = [f"run `{command('stop', self._path)}`"] * self._is_running + [_BY_PRODUCER] * (not self._inputs)
        return ", then ".join([*steps, text])

    def rate(self, factor: float) -> list[str]:
        return ["--lr", f"{self.settings['lr'] * factor:.2g}"]

    def lower_rate(self) -> list[str]:
        """The flags for a third of the rate, or for the recipe's highest if the rate is far above that."""
        recipe = RECIPES[self.settings["recipe"]]
        return self.rate(min(1 / 3, recipe.lr_from_scratch / (self.settings["lr"] or 1)))

    def lowering(self, before: Mapping[str, float | None]) -> list[str]:
        """The flags that take back each of these settings, if it has been raised since."""
        raised = {name: was for name, was in before.items() if (self.settings[name] or 0) > (was or 0)}
        return [word for name, was in raised.items() for word in (flag(name), NONE if was is None else f"{was:g}")]

    def _unused(self, ending: str) -> Path:
        paths = (Path(f"{self._path}-{ending}" + f"-{number}" * (number > 1)) for number in count(1))
        return next(path for path in paths if not path.exists())
