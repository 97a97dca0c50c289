"""`mlm-pretrain chat`: a line in, an answer out."""

import io
import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import torch

from mlm_pretrain.common import REFUSED, UserError, program
from mlm_pretrain.common.formatting import lines
from mlm_pretrain.config.serving import Chat, Decoding
from mlm_pretrain.serving.causal import CausalModel
from mlm_pretrain.serving.conversation import Conversation, TextStream, printable
from mlm_pretrain.serving.fill_mask import MaskedModel, describe
from mlm_pretrain.serving.quantization import return_freed_memory
from mlm_pretrain.serving.source import Source
from mlm_pretrain.serving.worker import Cancelled


def _answer(
    model: CausalModel | MaskedModel, talk: Conversation | None, text: str, decoding: Decoding, cancelled: Cancelled
) -> None:
    if isinstance(model, MaskedModel):
        print(printable(describe(model.fill(text))), flush=True)
        return
    prompt = talk.prompt_for(text) if talk else model.encode(text)
    stream = TextStream(model, before=[] if talk else prompt)

    def show(token: int) -> None:
        print(printable(stream.add(token)), end="", flush=True)

    tokens = model.generate(prompt, decoding, cancelled, on_token=show)
    print(flush=True)
    if talk:
        talk.record(text, printable(model.decode(tokens)))


def chat(config: Chat) -> int:
    if config.threads:
        torch.set_num_threads(config.threads)
    source = Source(config.model, config, small=config.low_memory)
    model, talk = source.current.model, None
    if not isinstance(model, CausalModel | MaskedModel):
        raise UserError(f"{config.model} neither continues a text nor fills masks. Use `mlm-pretrain serve`.")
    if isinstance(model, MaskedModel):
        hint = f"Type a text with {model.mask_token} in it."
    elif model.tokenizer.chat_template:
        hint, talk = "Type a message.", Conversation(model, config.tokens_to_generate)
    else:
        hint = "Type a text for the model to continue."
    for stream in (sys.stdin, sys.stdout):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="replace")
    program.show(lines([source.describe(), f"{hint} Ctrl-C stops an answer; exit or Ctrl-D leaves."]), sys.stderr)

    refused = False
    for text in _lines():
        try:
            with _ctrl_c() as interrupted:
                _answer(model, talk, text, config, interrupted.is_set)
        except UserError as error:
            program.refuse(error)
            refused = True
        if config.low_memory:
            return_freed_memory()
    return REFUSED if refused and not sys.stdin.isatty() else 0  # A script has no other way to notice.


def _lines() -> Iterator[str]:
    at_terminal = sys.stdin.isatty()
    if at_terminal:
        with suppress(ImportError):
            import readline  # noqa: F401  (gives `input` editing and history)
    while True:
        try:
            line = input("> " if at_terminal and sys.stdout.isatty() else "").removesuffix("\r")
        except KeyboardInterrupt:
            if not at_terminal:
                raise
            print(file=sys.stderr)
            continue
        except EOFError:
            print(end="\n" * at_terminal, file=sys.stderr)
            return
        if line.strip() == "exit":
            return
        if line.strip():
            yield line


@contextmanager
def _ctrl_c() -> Iterator[threading.Event]:
    """An event instead of an exception, so that an answer ends between two tokens and is kept as far as it got."""
    interrupted = threading.Event()
    previous = signal.signal(signal.SIGINT, lambda *_: interrupted.set())
    try:
        yield interrupted
    finally:
        signal.signal(signal.SIGINT, previous)
