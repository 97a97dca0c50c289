"""`settings.json`: what a run was started with, and what may change when it resumes."""

import dataclasses
import hashlib
import json
import os
import secrets
from contextlib import suppress
from pathlib import Path
from typing import Any

from mlm_pretrain.common import UserError, hub, log
from mlm_pretrain.config.fields import flag
from mlm_pretrain.config.train import ModelSettings, OptimizingSettings, TrainConfig
from mlm_pretrain.run.folder import RunFolder, read_json, write_json
from mlm_pretrain.spool.claims import Claims
from mlm_pretrain.text.tokenizer import Tokenizer

_FIXED = ("model", "objective", "tokenizer", "lowercase", "weights", "from_scratch", "recipe", "seed")
_MAYBE_PATHS = ("model", "tokenizer")
_ONCE_IMPLIED = {
    "continual": False,
    "replay": 0,
}  # in a run from before these settings, whose other new ones are not set


class Settings:
    """The stored settings of a run, which has none until its first start has got as far as loading the model."""

    def __init__(self, run: RunFolder) -> None:
        self._run = run
        self.stored: dict[str, Any] = read_json(run.settings) or {}
        if not self.stored and (run.metrics.exists() or any(run.checkpoints.glob("*"))):
            raise UserError(f"{run.path} has checkpoints or metrics but no settings.json. Choose another --out.")
        self.run_id: str = self.stored.get("run_id") or secrets.token_hex(6)

    def check_spool(self, spool: Path) -> None:
        """Refuse to go on where that would strand, or later delete, shards that are claimed and not yet trained."""
        old, new = Claims(Path(self.stored.get("spool", spool)), self.run_id), Claims(spool, self.run_id)
        release = f"`mlm-pretrain release {self._run.path}`"
        if self._run.holding.exists() and not old.folder.is_dir() and not new.folder.is_dir():
            raise UserError(
                f"{self._run.path} has shards claimed in {old.folder}, which is not there. Is the spool mounted? "
                f"If they are gone for good, {release} lets the run go on without them."
            )
        if old.spool.resolve() != spool.resolve() and old.numbers() and not self._twin(old):
            raise UserError(
                f"{self._run.path} still holds shards in {old.spool}, but --spool is now {spool}. Resume with the "
                f"old spool, or first give them back with {release}."
            )
        self.check_owner(new)

    def check_owner(self, claims: Claims) -> None:
        if claims.numbers() and (twin := self._twin(claims)):
            raise UserError(
                f"{self._run.path} and {twin} are copies of one run, and that one holds shards in {claims.spool}. "
                f"Give this one its own --spool, or first run `mlm-pretrain release {twin}`."
            )

    def _twin(self, claims: Claims) -> Path | None:
        """The owner of these claims, if that is another folder with this run's id."""
        owner = Path(claims.owner() or self._run.path)
        with suppress(UserError, OSError):
            if not owner.samefile(self._run.path) and Settings(RunFolder(owner)).run_id == self.run_id:
                return owner
        return None

    def fits(self, config: TrainConfig) -> bool:
        with suppress(UserError):
            return bool(self.resume(config))
        return False

    def resume(self, config: TrainConfig) -> TrainConfig:
        """Refuse a change that the checkpoint does not fit, and keep what was fixed at the first start."""
        config = dataclasses.replace(config, objective=config.objective or self.stored["objective"])
        if config.lowercase == "auto":  # It is decided once, and the released pretrain.toml said true.
            config = dataclasses.replace(config, lowercase=self.stored["lowercase"])
        for name, commit in self.stored.get("revisions", {}).items():  # A pin of what the run has is no change.
            if hub.split(getattr(config, name) or "") == (hub.split(self.stored[name])[0], commit):
                config = dataclasses.replace(config, **{name: self.stored[name]})
        given, stored = _values(config), self.stored
        for name in _FIXED if stored["pretrained"] else (*_FIXED, "max_length"):
            if not _same(name, given[name], stored[name]):
                raise self._refusal(flag(name), _shown(stored[name]), _shown(given[name]))
        for name, fingerprint in _fingerprints(config).items():
            if stored["fingerprints"].get(name, fingerprint) != fingerprint:
                raise self._refusal(flag(name), "as it was then", f"what {given[name] or given['model']} holds now")
        config = self._with_its_step(config)
        if stored["schedule"] == "growing" and config.continual:  # Or a lower --lr could raise the rate.
            config = dataclasses.replace(config, schedule=config.schedule or "growing")
        if config.warmup_steps is None and (stored.get("continual") or not config.continual):
            return dataclasses.replace(config, warmup_steps=stored["warmup_steps"])
        return config

    def _with_its_step(self, config: TrainConfig) -> TrainConfig:
        was = OptimizingSettings(batch_size=self.stored["batch_size"], grad_accum=self.stored["grad_accum"])
        if config.grad_accum == "auto" and was.grad_accum != "auto":
            cut = was if was.step_size % config.batch_size else config
            return dataclasses.replace(config, batch_size=cut.batch_size, grad_accum=was.step_size // cut.batch_size)
        if was.grad_accum == "auto" and config.grad_accum != "auto":
            raise self._refusal(
                "--grad-accum", "auto, under which --batch-size alone cuts a step", str(config.grad_accum)
            )
        if config.step_size != was.step_size:
            then, now = (f"{one.step_in_words} = {one.step_size}" for one in (was, config))
            raise self._refusal("a step (--batch-size × --grad-accum) of", f"{then} records", now)
        return config

    def save(self, config: TrainConfig, *, pretrained: bool, resumed: bool) -> None:
        given = _values(config)
        given |= {
            name: self.stored[name] for name in _MAYBE_PATHS if _same(name, given[name], self.stored.get(name, ""))
        }
        fingerprints = self.stored["fingerprints"] if resumed else _fingerprints(config)
        values = {"run_id": self.run_id, **given, "pretrained": pretrained, "fingerprints": fingerprints}
        if revisions := self.stored.get("revisions") if resumed else _revisions(config):
            values["revisions"] = revisions
        before = dict.fromkeys(given) | _ONCE_IMPLIED | self.stored if self.stored else given
        changes = [
            f"{flag(name)} from {_shown(before[name])} to {_shown(value)}"
            for name, value in given.items()
            if before[name] != value
        ]
        if changes:
            log.info("changed since the last start: %s", "; ".join(changes))
        is_new = config.continual or config.replay or config.anchor or config.grad_accum == "auto"
        write_json(self._run.settings, values | {"format_version": 2 if is_new else 1})
        self.stored = values

    def _refusal(self, setting: str, was: str, now: str) -> UserError:
        return UserError(
            f"{self._run.path} was started with {setting} {was}, and cannot resume with {now}. Change it back, or "
            f"start a new run from this one's weights, with another --out and --model {self._run.path}."
        )


def _values(config: TrainConfig) -> dict[str, Any]:
    """Paths are made absolute, so that the same run is recognised from any directory."""
    values: dict[str, Any] = dataclasses.asdict(config) | {"max_steps": config.end}
    del values["notify"]  # It may hold a secret, and these go into the log and the report.
    for name, value in values.items():
        if isinstance(value, Path):
            values[name] = str(value.resolve())
        elif isinstance(value, tuple):
            values[name] = list(value)
    for name in _MAYBE_PATHS:
        if values[name] and os.path.exists(values[name]):
            values[name] = os.path.abspath(values[name])
    return values


def _revisions(config: ModelSettings) -> dict[str, str]:
    """The commit that each hub name stood for."""
    return {name: commit for name in _MAYBE_PATHS if (commit := hub.commit_of(getattr(config, name) or ""))}


def _fingerprints(config: ModelSettings) -> dict[str, str]:
    """Of the local files that the settings name, which can change while their names stay."""
    found = {}
    model = Path(config.model)
    with suppress(OSError, ValueError):
        shape = json.loads((model / "config.json" if model.is_dir() else model).read_bytes())
        found["model"] = hashlib.sha256(json.dumps(shape, sort_keys=True).encode()).hexdigest()
    if os.path.exists(tokenizer := config.tokenizer or config.model):
        with suppress(UserError):
            found["tokenizer"] = Tokenizer.load(tokenizer, config.lowercase).fingerprint
    return found


def _same(name: str, given: Any, stored: Any) -> bool:
    """What a run started from may have been removed since, or moved along with the whole project."""
    if given == stored or name not in (*_MAYBE_PATHS, "weights") or not given or not stored:
        return bool(given == stored)
    return os.path.isabs(stored) and not os.path.exists(stored) and Path(given).name == Path(stored).name


def _shown(value: object) -> str:
    return "(not set)" if value is None else str(value).lower() if isinstance(value, bool) else str(value)
