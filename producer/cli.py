"""mlm-produce: arguments in, exit status out."""

import argparse
import gc
import json
import os
import sys
from collections.abc import Sequence
from pathlib import Path

from mlm_pretrain.common.program import run_program, show
from mlm_pretrain.common.signals import stop_requests
from mlm_pretrain.config.parsing import parse, read_file
from mlm_pretrain.config.produce import ProduceConfig
from mlm_pretrain.config.train import OptimizingSettings


def main(arguments: Sequence[str] | None = None) -> int:
    return run_program(lambda: _produce(sys.argv[1:] if arguments is None else arguments))


def _produce(arguments: Sequence[str]) -> None:
    config = parse(ProduceConfig, arguments, "mlm-produce", section="produce")
    # Workers are the parallelism. Threads of the libraries would only compete with them, and with the trainer.
    os.environ["TOKENIZERS_PARALLELISM"] = "false"
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    gc.set_threshold(100_000)  # The offset of each token is a tuple, and none of them is in a cycle.
    with stop_requests() as stop:
        from producer.pipeline import produce
        from producer.publishing.accounts import in_words

        summary = produce(config, stop, _step_size(arguments))
    show(json.dumps(summary) if config.json else in_words(summary))


def _step_size(arguments: Sequence[str]) -> int:
    """The records in one of the trainer's steps, by the same settings file."""
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    parser.add_argument("--config", type=Path)
    path = parser.parse_known_args(arguments)[0].config
    values = read_file(OptimizingSettings, path, "train") if path else {}
    return OptimizingSettings(**{key: values[key] for key in values.keys() & {"batch_size", "grad_accum"}}).step_size
