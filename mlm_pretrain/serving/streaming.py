"""Turn tokens into text as they arrive."""

import re

from mlm_pretrain.serving.causal import CausalModel

_BROKEN = "\N{REPLACEMENT CHARACTER}"
_UNPRINTABLE = re.compile(f"[\x00-\x08\x0b-\x1f\x7f-\x9f{_BROKEN}]")


def printable(text: str) -> str:
    """Without bytes that make no character, and without the control codes that a terminal would obey."""
    return _UNPRINTABLE.sub("", text)


class TextStream:
    """A character can take several tokens, so those that end in part of one are held back."""

    def __init__(self, model: CausalModel, before: list[int]) -> None:
        self._model, self._before = model, before
        self._held: list[int] = []
        self._shown = 0  # characters of the held tokens' text

    def add(self, token: int) -> str:
        """The whole characters that `token` completes."""
        self._held.append(token)
        text = self._model.text_after(self._before, self._held)
        whole = text.rstrip(_BROKEN)
        new, self._shown = whole[self._shown :], max(self._shown, len(whole))
        if text and text == whole:
            self._before, self._held, self._shown = self._held, [], 0
        return printable(new)
