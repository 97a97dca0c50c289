"""`train INPUT`: the producer that a run starts for itself."""

import logging
from dataclasses import asdict
from itertools import islice
from pathlib import Path

from mlm_pretrain.common import UserError, counted, log
from mlm_pretrain.config.families import EMBEDDING
from mlm_pretrain.config.parsing import read_file
from mlm_pretrain.config.produce import ProduceConfig
from mlm_pretrain.config.train import InputSettings
from mlm_pretrain.formats import pairs
from mlm_pretrain.inputs.producer_process import ProducerProcess
from mlm_pretrain.run.folder import RunFolder
from mlm_pretrain.run.history import History
from mlm_pretrain.spool import format
from mlm_pretrain.text.tokenizer import Tokenizer

_OWN_NAME = "own"  # One name for any inputs, so that naming a further file takes only that one.


class OwnProducer:
    """Starts and watches the producer of `train INPUT`. Without an INPUT, it does nothing."""

    def __init__(
        self, settings: InputSettings, run: RunFolder, spool: Path, history: History, objective: str | None
    ) -> None:
        self._settings, self._run, self._spool, self._history = settings, run, spool, history
        self._in_file = (
            read_file(ProduceConfig, file, "produce") if (file := settings.config_file) and settings.inputs else {}
        )
        seeks_pairs = objective == EMBEDDING and not (settings.text_field or "text_field" in self._in_file)
        self.pair_fields = settings.pair_fields or self._in_file.get("pair_fields", pairs.AUTO if seeks_pairs else None)
        self._producer: ProducerProcess | None = None
        self.has_an_end = bool(settings.inputs) and not settings.watch

    def start(self, tokenizer: Tokenizer, objective: str, max_length: int) -> None:
        if self._producer or not self._settings.inputs:
            return
        settings = asdict(self._settings) | {"spool": self._spool, "pair_fields": self.pair_fields}
        settings |= {"objective": objective, "max_length": max_length}
        if self._spool.resolve() == self._run.spool.resolve():
            settings["name"] = _OWN_NAME
            # No other trainer reads these shards, so this one masks at its own rate.
            if "mask_rate" not in self._in_file:
                settings["mask"] = self._in_file.get("mask", "none")
        log.info("reading the text")
        self._producer = ProducerProcess(settings, tokenizer, self._run.tokenizer, logging.INFO)

    def close(self) -> None:
        if self._producer:
            self._producer.close()

    def is_producing(self) -> bool:
        """Whether the producer has not finished. One that has failed has not."""
        return self._producer is not None and (self._producer.is_running() or self.failure() is not None)

    def lacks_room(self) -> bool:
        """Whether it waits for room on the disk, which training and a checkpoint can make."""
        return self._producer is not None and self._producer.obstacle.get("kind") == "disk"

    def failure(self) -> Exception | None:
        if not self._producer:
            return None
        if self.has_an_end and self._producer.obstacle.get("kind") == "quarantine":  # The producer would wait for ever.
            return UserError(self._producer.obstacle["message"].removeprefix("paused: "))
        return self._producer.failure

    def require_trained_text(self, step: int) -> None:
        """For a run at rest: refuse if it has no step, or if all the shards that were made just now are bad."""
        made = self._producer.summary.get("shards", 0) if self._producer else 0
        lines = list(islice(self._history.ledger.backwards(), made or 1))
        is_all_bad = bool(lines) and all(line["outcome"] == "quarantined" for line in lines)
        if is_all_bad and (made or not step):
            reason = self._spool / format.QUARANTINE / (lines[0]["stem"] + format.REASON)
            raise UserError(
                f"no {'new ' * bool(step)}text could be trained: {counted(len(lines), 'shard')} went into quarantine, "
                f"since {lines[0]['reason']} See {reason}."
            )
        if not step:
            raise UserError("no text could be trained: all of it was dropped, held out, or taken by an earlier run.")
