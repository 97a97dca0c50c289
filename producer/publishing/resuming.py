"""Find a producer's state by its name, and check that it fits the settings of this run."""

import dataclasses
import hashlib
import itertools
import json
import os
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from functools import partial
from pathlib import Path
from typing import Any

from mlm_pretrain.common import UserError, files, locks, log
from mlm_pretrain.config.fields import flag
from mlm_pretrain.config.produce import USUAL_LENGTH, ProduceConfig
from mlm_pretrain.formats import pairs
from mlm_pretrain.spool.format import PRODUCERS
from mlm_pretrain.text.tokenizer import Tokenizer
from producer.cleaning.holdout import choose_lines_of, has_sample
from producer.publishing import moved_inputs
from producer.publishing.state import State, last_used, stored_fact
from producer.sources.contents import Contents
from producer.sources.inputs import Source
from producer.sources.marks import reopen_fruitless

REJECTED = "rejected.txt"  # in a producer's folder
# These cannot change while a producer goes on from where it was.
_FIXED = ("max_length", "mask", "held_out", "deduplicate", "part")


def identify(
    config: ProduceConfig, sources: Sequence[Source], tokenizer: Tokenizer, objective: str, longest: int | None
) -> tuple[str, dict[str, Any], Tokenizer]:
    """The name of the folder with the producer's state, the settings that it must keep, and its tokenizer.

    Where the user leaves the case or the length open, a producer that has begun keeps what it began with.
    """
    given = {"tokenizer": tokenizer.fingerprint, "lowercase": tokenizer.lowercase, "objective": objective}
    # A share that goes to the spool may come and go, since it is only ever of new text.
    given |= {key: getattr(config, key) for key in _FIXED} | {"held_out": config.share_to_file}
    cases, lengths = [tokenizer.lowercase], [config.max_length or USUAL_LENGTH]
    if config.lowercase == "auto":
        cases.append(not tokenizer.lowercase)
    if not config.max_length and longest and longest < USUAL_LENGTH:
        lengths.insert(0, longest)
    choices: list[dict[str, Any]] = [
        given | {"lowercase": case, "max_length": length} for length in lengths for case in cases
    ]

    def name(fixed: dict[str, Any], sources: Sequence[Source] = sources) -> str:
        return config.name or _name_of(sources, fixed, config.seed, config.mask_rate)

    producers = config.spool / PRODUCERS
    moved_inputs.follow(producers, sources, namers := [partial(name, fixed) for fixed in choices])
    moved_inputs.take_over_overlapping(producers, sources, namers)
    begun = [fixed for fixed in choices if (producers / name(fixed)).is_dir()]
    if config.name:
        begun = [fixed for fixed in begun if fixed == stored_fact(producers / config.name, "settings")]
    fixed = max(begun, key=lambda fixed: last_used(producers / name(fixed)), default=choices[0])
    if fixed["lowercase"] != tokenizer.lowercase:
        tokenizer = Tokenizer.load(tokenizer.name, fixed["lowercase"])
        if tokenizer.lowercase:
            tokenizer.warn_if_cased()
    return name(fixed), fixed, tokenizer


def _name_of(sources: Sequence[Source], *settings: Any) -> str:
    """Stored states are found by this hash, so what goes into it must never change."""
    inputs = [
        (source.name, [*map(str, source.inputs)], source.reading.by_paragraphs_if_open().stored) for source in sources
    ]
    return hashlib.sha256(json.dumps([inputs, *settings]).encode()).hexdigest()[:10]


@contextmanager
def own_state(spool: Path, name: str, only_pipes: bool) -> Iterator[State]:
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
        yield stack.enter_context(closing(State(folder)))


def begin(
    state: State, sources: Sequence[Source], settings: dict[str, Any], again: bool, stop: threading.Event
) -> bool:
    """Say whether an earlier run goes on. If it does, `settings` must be its own."""
    # A producer that has read the columns as plain text would take what it has held out for new pairs.
    seeks_pairs = state.get("seeks pairs", not state.get("settings", None)) and settings["objective"] != "causal"
    for source in (one for one in sources if one.reading.pair_fields == pairs.AUTO and not seeks_pairs):
        source.reading = dataclasses.replace(source.reading, pair_fields=None)
    if again:
        if state.get("began by paragraphs", False) and has_sample(state):
            for source in sources:
                choose_lines_of(state, Contents(source, stop).paragraphs_of_files_by_line())
        state.forget_everything()
        files.remove(state.folder / REJECTED)
    name = state.folder.name
    for key, value in state.get("settings", settings).items():
        if settings[key] != value:
            raise UserError(
                f"the producer {name!r} has run with another {flag(key)} ({value}, and now {settings[key]}). "
                "Change it back, or start over with --again."
            )
    state.set("settings", settings)
    state.set("seeks pairs", any(source.reading.pair_fields for source in sources))
    if state.get("readings", readings := [one.reading.stored for one in sources]) != readings:
        reopen_fruitless(state)
    state.set("readings", readings)
    state.set("inputs", [*map(str, sources[0].inputs)])
    state.set("began", began := state.get("began", state.last_used or time.time()))
    for source in sources:
        source.began = began
    state.commit()
    resumed = any(position.batches for position in state.positions(sources).values())
    if not any(source.pipes for source in sources):
        if resumed:
            log.info("going on from the last run on these inputs, with only what is new. --again starts over.")
        elif not again and len(os.listdir(state.folder.parent)) > 1:
            log.info("starting from the beginning: this spool's other producers had other inputs or settings")
    return resumed
