"""`mlm-pretrain chat`: a line in, an answer out."""

import io
import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import torch

from mlm_pretrain.common.errors import UserError
from mlm_pretrain.common.log import REFUSED
from mlm_pretrain.config.serving import Chat, Decoding
from mlm_pretrain.serving.causal import CausalModel
from mlm_pretrain.serving.conversation import Conversation
from mlm_pretrain.serving.fill_mask import MaskedModel, describe
from mlm_pretrain.serving.low_memory import return_freed_memory
from mlm_pretrain.serving.source import Source
from mlm_pretrain.serving.streaming import TextStream, printable


class _Filling:
    def __init__(self, model: MaskedModel) -> None:
        self._model, self.hint = model, f"Type a text with {model.mask_token} in it."

    def answer(self, text: str, interrupted: threading.Event) -> None:
        print(printable(describe(self._model.fill(text))), flush=True)


class _Continuing:
    hint = "Type a text for the model to continue."

    def __init__(self, model: CausalModel, decoding: Decoding) -> None:
        self._model, self._decoding = model, decoding

    def answer(self, text: str, interrupted: threading.Event) -> None:
        prompt = self._model.encode(text)
        self._stream(prompt, TextStream(self._model, before=prompt), interrupted)

    def _stream(self, prompt: list[int], stream: TextStream, interrupted: threading.Event) -> list[int]:
        def show(token: int) -> None:
            print(stream.add(token), end="", flush=True)

        tokens = self._model.generate(prompt, self._decoding, interrupted.is_set, on_token=show)
        print(flush=True)
        return tokens


class _Talking(_Continuing):
    hint = "Type a message."

    def __init__(self, model: CausalModel, decoding: Decoding) -> None:
        super().__init__(model, decoding)
        self._conversation = Conversation(model, decoding.tokens_to_generate)

    def answer(self, text: str, interrupted: threading.Event) -> None:
        tokens = self._stream(self._conversation.prompt_for(text), TextStream(self._model, before=[]), interrupted)
        self._conversation.record(text, printable(self._model.decode(tokens)))


def chat(config: Chat) -> int:
    if config.threads:
        torch.set_num_threads(config.threads)
    source = Source(config.model, config, small=config.low_memory)
    model = source.current.model
    mode: _Filling | _Continuing
    if isinstance(model, MaskedModel):
        mode = _Filling(model)
    else:
        mode = (_Talking if model.tokenizer.chat_template else _Continuing)(model, config)
    for stream in (sys.stdin, sys.stdout):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="replace")
    print(f"{source.describe()}\n{mode.hint} Ctrl-C stops an answer; exit or Ctrl-D leaves.", file=sys.stderr)

    refused = False
    for text in _lines():
        try:
            with _ctrl_c() as interrupted:
                mode.answer(text, interrupted)
        except UserError as error:
            print(f"error: {error}", file=sys.stderr)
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
