"""The name that a producer's progress is kept under, and the lock on it."""

import dataclasses
import hashlib
import itertools
import json
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from mlm_pretrain.common import files, locks
from mlm_pretrain.common.errors import UserError
from mlm_pretrain.config.fields import flag
from mlm_pretrain.config.produce import ProduceConfig
from mlm_pretrain.text.tokenizer import Tokenizer
from producer.publishing.state import State
from producer.reading.sources import Source

PRODUCERS = ".producers"


def record_settings(config: ProduceConfig, tokenizer: Tokenizer) -> dict[str, Any]:
    """The settings that cannot change while a producer goes on from where it was."""
    fixed = {
        key: getattr(config, key) for key in ("objective", "max_length", "mask", "held_out", "deduplicate", "part")
    }
    return {"tokenizer": tokenizer.fingerprint, "lowercase": tokenizer.lowercase, **fixed}


def name_of(config: ProduceConfig, sources: Sequence[Source], tokenizer: Tokenizer) -> str:
    if config.name:
        return config.name
    inputs = [(source.name, [*map(str, source.inputs)], dataclasses.astuple(source.reading)) for source in sources]
    settings = [inputs, record_settings(config, tokenizer), config.seed, config.mask_rate]
    return hashlib.sha256(json.dumps(settings).encode()).hexdigest()[:10]


@contextmanager
def own_folder(spool: Path, name: str, only_pipes: bool) -> Iterator[Path]:
    """Lock the producer's folder. Producers of pipes share no input, so each takes the first folder that is free."""
    with ExitStack() as stack:
        for number in itertools.count(1):
            folder = spool / PRODUCERS / (name if number == 1 else f"{name}-{number}")
            files.make_folder(folder)
            refusal = (
                f"another producer with these inputs and settings is running ({folder}). Wait for it or stop it. "
                "To split a corpus between producers, give each its --part."
            )
            try:
                stack.enter_context(locks.hold(folder / "lock", refusal))
                break
            except UserError:
                if not only_pipes:
                    raise
        yield folder


def require_same_settings(state: State, settings: dict[str, Any], name: str) -> None:
    for key, value in state.get("settings", settings).items():
        if settings[key] != value:
            raise UserError(
                f"the producer {name!r} has run with another {flag(key)} ({value}, and now {settings[key]}). "
                "Change it back, choose another --name, or start over with --again."
            )
    state.set("settings", settings)
