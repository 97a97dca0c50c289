"""`settings.json`: what a run was started with, and what may change when it resumes."""

import dataclasses
import hashlib
import json
import os
import secrets
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from mlm_pretrain.common import UserError, hub, log
from mlm_pretrain.config.fields import fields_of, flag
from mlm_pretrain.config.train import (
    ModelSettings,
    OptimizingSettings,
    SteeringSettings,
    TrainConfig,
    names_a_descriptor,
    rebase_sets,
)
from mlm_pretrain.run.checkpoints import step_folders, step_of
from mlm_pretrain.run.folder import FORMAT_VERSION, RunFolder, read_json, write_json
from mlm_pretrain.spool.claims import Claims
from mlm_pretrain.text.tokenizer import Tokenizer

_FIXED = ("model", "teacher", "objective", "tokenizer", "lowercase", "weights", "from_scratch", "recipe", "seed")
_OF_SHARDS = ("inputs", "text_field", "pair_fields", "format", "encoding", "document", "keep_out", "clean")
_MAYBE_PATHS = ("model", "tokenizer", "teacher")
_UNSTORED = {"continual": False, "replay": 0.0, "teacher": None}  # what a run that does not store them had
_OF_ONE_START = ("inputs", "watch", "again", "exit_when_idle", "out")
_FOLLOWING_CONTINUAL = ("max_steps", "schedule", "warmup_steps", "decay_steps", "replay")


class Settings:
    """The stored settings of a run, which has none until its first start has got as far as loading the model."""

    def __init__(self, run: RunFolder) -> None:
        self._run = run
        self.stored: dict[str, Any] = _UNSTORED | stored if (stored := read_json(run.settings)) else {}
        self._before = self.stored
        if not self.stored and (run.metrics.exists() or any(run.checkpoints.glob("*"))):
            raise UserError(f"{run.path} has checkpoints or metrics but no settings.json. Choose another --out.")
        self.run_id: str = self.stored.get("run_id") or secrets.token_hex(6)

    def complete(self, config: TrainConfig) -> TrainConfig:
        """Add what the user did not give: the run's own values, or the defaults if it is new."""
        given = config.given
        # A run that has made no step has nothing to keep, so a first command that was wrong can be typed anew.
        has_trained = any(map(step_of, step_folders(self._run.checkpoints)))
        kept = self._kept(given) if has_trained or not config.model else {}
        values = kept | given
        if not values.get("model"):
            raise UserError(f"a new run needs --model: {fields_of(TrainConfig)['model'].metadata['help']}.")
        if not config.spool:
            values["spool"] = self._spool(kept.get("spool"), has_input=bool(values.get("inputs")))
        if not values["spool"]:
            raise UserError("there is nothing to train on. Name text as INPUT, or give the --spool of mlm-produce.")
        if values.get("inputs") and (file := values.get("config_file")) and not os.path.exists(file):
            raise UserError(f"{self._run.path} was started with the settings of {file}, which is gone. Give --config.")
        if values.get("inputs") and not values.get("watch") and values.get("exit_when_idle") is None:
            values["exit_when_idle"] = 0.0
        return TrainConfig(**values)

    def _kept(self, given: Mapping[str, Any]) -> dict[str, Any]:
        stored = {name: self.stored[name] for name in fields_of(TrainConfig) if name in self.stored}
        left_open = set(_OF_ONE_START)
        # If nothing says where text comes from, it is as last time. But a pipe is not there again.
        if not given.keys() & {"inputs", "spool"} and not any(map(names_a_descriptor, stored.get("inputs", ()))):
            left_open -= {"inputs", "watch"}
        if given.get("continual", stored.get("continual")) != stored.get("continual"):
            left_open.update(_FOLLOWING_CONTINUAL)
        if "task" in given and str(Path(given["task"] or "").resolve()) != stored.get("task"):
            left_open.update(fields_of(SteeringSettings))  # Another file has other columns.
        if given.get("schedule") == "wsd" != stored.get("schedule"):  # No other schedule has used it.
            left_open.add("decay_steps")
        return {name: value for name, value in stored.items() if name not in left_open}

    def _spool(self, stored: str | None, *, has_input: bool) -> Path | str | None:
        """The spool for a run that names none. Its own is found again when the run has been moved."""
        own = self._run.spool
        return own if has_input and (own.exists() or not stored) else stored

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

    def commits(self) -> dict[str, str]:
        """The commit of each hub name that the run began from."""
        return {self.stored[name]: commit for name, commit in self.stored.get("revisions", {}).items()}

    def fits(self, config: TrainConfig) -> bool:
        """Whether what a run without a step has made so far suits these settings, its own shards included."""
        given, of_shards = _values(config), (*_OF_SHARDS, "max_length") if config.inputs else ()
        with suppress(UserError):
            return bool(self.resume(config)) and all(given[name] == self.stored.get(name) for name in of_shards)
        return False

    def resume(self, config: TrainConfig) -> TrainConfig:
        """Refuse a change that the checkpoint does not fit, and keep what was fixed at the first start."""
        config = dataclasses.replace(config, objective=config.objective or self.stored["objective"])
        if config.lowercase == "auto":  # The first start has decided what auto means.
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
        return self._with_its_step(config)

    def _with_its_step(self, config: TrainConfig) -> TrainConfig:
        was = OptimizingSettings(batch_size=self.stored["batch_size"], grad_accum=self.stored["grad_accum"])
        if config.grad_accum == "auto" and was.grad_accum != "auto":
            kept = was if was.step_size % config.batch_size else config
            return dataclasses.replace(config, batch_size=kept.batch_size, grad_accum=was.step_size // kept.batch_size)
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
        before = given | self.stored
        changes = [
            f"{flag(name)} from {_shown(before[name])} to {_shown(value)}"
            for name, value in given.items()
            if before[name] != value and name not in (*_OF_ONE_START, "config_file")
        ]
        if changes:
            log.info("changed since the last start: %s", "; ".join(changes))
        write_json(self._run.settings, values | {"format_version": FORMAT_VERSION})
        self.stored = values

    def take_back_inputs(self) -> None:
        """Restore the earlier input settings: the producer has refused these, so they must not hold next time."""
        earlier = {name: self._before[name] for name in (*_OF_SHARDS, "max_length") if name in self._before}
        write_json(self._run.settings, self.stored | earlier | {"format_version": FORMAT_VERSION})

    def _refusal(self, setting: str, was: str, now: str) -> UserError:
        further = "" if setting == "--model" else f" To go on from this one's weights, add --model {self._run.path}."
        return UserError(
            f"{self._run.path} was started with {setting} {was}, and cannot resume with {now}. Change it back, or "
            f"start a new run with another --out.{further}"
        )


def _values(config: TrainConfig) -> dict[str, Any]:
    """Paths are made absolute, so that the same run is recognised from any directory."""
    values: dict[str, Any] = dataclasses.asdict(config)
    values["eval_data"] = rebase_sets(Path.cwd(), config.eval_data)
    del values["notify"]  # The command may hold a secret, and the settings go into the log and the report.
    for name, value in values.items():
        if isinstance(value, Path):
            values[name] = str(value.resolve())
        elif isinstance(value, tuple):
            values[name] = [_anchored(item) if isinstance(item, Path) else item for item in value]
    for name in _MAYBE_PATHS:
        if values[name] and os.path.exists(values[name]):
            values[name] = os.path.abspath(values[name])
    return values


def _anchored(path: Path) -> str:
    """Standard input and an address such as s3://bucket are the same from anywhere."""
    return str(path) if str(path) == "-" or (path.parts and path.parts[0].endswith(":")) else os.path.abspath(path)


def _revisions(config: ModelSettings) -> dict[str, str]:
    """The commit that each hub name stood for."""
    return {name: commit for name in _MAYBE_PATHS if (commit := hub.commit_of(getattr(config, name) or ""))}


def _fingerprints(config: ModelSettings) -> dict[str, str]:
    """Digests of the local files that the settings name, which can change while their names stay."""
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
    """Whether a setting is unchanged. A file that the run began from may since have been removed, or moved."""
    if given == stored or name not in (*_MAYBE_PATHS, "weights") or not given or not stored:
        return bool(given == stored)
    return os.path.isabs(stored) and not os.path.exists(stored) and Path(given).name == Path(stored).name


def _shown(value: object) -> str:
    return "(not set)" if value is None else str(value).lower() if isinstance(value, bool) else str(value)
