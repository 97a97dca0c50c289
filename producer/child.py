"""The producer as a trainer starts it. Its standard output is a socket, on which it answers in lines of JSON."""

import json
import logging
import os
import sys
import threading
from contextlib import suppress
from typing import Any

from mlm_pretrain.common import CRASHED, REFUSED, UserError, log
from mlm_pretrain.common.files import is_disk_full
from mlm_pretrain.common.program import run_program
from mlm_pretrain.config.parsing import parse
from mlm_pretrain.config.produce import ProduceConfig
from producer.cli import run


class _Forwarder(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        _send(level=record.levelno, message=record.getMessage(), obstacle=getattr(record, "obstacle", None))


def _send(**event: Any) -> None:
    with suppress(OSError):
        os.write(sys.stdout.fileno(), f"\n{json.dumps(event)}\n".encode())  # In one piece, on a line of its own.


def _refuse(message: str | UserError) -> int:
    _send(error=str(message))
    return REFUSED


def _end_with_parent() -> None:
    with suppress(OSError):
        os.read(sys.stdout.fileno(), 1)  # Nothing is ever sent, so this returns when the parent is gone.
    os._exit(CRASHED)


def _produce() -> None:
    log.handlers = [_Forwarder()]
    try:
        summary = run(parse(ProduceConfig, sys.argv[1:], "mlm-produce", section="produce"))
    except Exception as error:
        if is_disk_full(error):
            _send(level=logging.DEBUG, message=str(error), obstacle="disk")
        raise
    from producer.publishing.stats import in_words

    if summary["documents"] or summary["rejected"]:
        log.info("read %s", " ".join(in_words(summary).splitlines()))
    _send(summary=summary)


if __name__ == "__main__":
    threading.Thread(target=_end_with_parent, daemon=True).start()
    sys.exit(run_program(_produce, _refuse))
