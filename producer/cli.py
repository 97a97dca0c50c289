"""mlm-produce: arguments in, exit status out."""

import gc
import json
import os
import sys
from collections.abc import Sequence
from typing import Any

from mlm_pretrain.common import hub
from mlm_pretrain.common.program import run_program, show
from mlm_pretrain.common.signals import stop_requests
from mlm_pretrain.config.parsing import parse
from mlm_pretrain.config.produce import ProduceConfig


def main(arguments: Sequence[str] | None = None) -> int:
    return run_program(lambda: _produce(sys.argv[1:] if arguments is None else arguments))


def _produce(arguments: Sequence[str]) -> None:
    summary = run(config := parse(ProduceConfig, arguments, "mlm-produce", section="produce"))
    from producer.publishing.stats import in_words

    show(json.dumps(summary) if config.json else in_words(summary))


def run(config: ProduceConfig) -> dict[str, Any]:
    """Produce, as the only work of this process, and return the summary."""
    # Workers are the parallelism. Threads of the libraries would only compete with them, and with the trainer.
    os.environ["TOKENIZERS_PARALLELISM"] = "false"
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    gc.set_threshold(100_000)  # The offset of each token is a tuple, and none of them is in a cycle.
    with stop_requests() as stop, hub.keeping_commits(config.spool):
        from producer.pipeline import produce

        return produce(config, stop)
