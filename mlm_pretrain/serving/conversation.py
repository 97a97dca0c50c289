"""The text of a chat: a conversation that is trimmed to the model's context, and answers that show as they arrive."""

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
        return new

    def rest(self) -> str:
        """What is still held back at the end: bytes that made no character."""
        return self._model.text_after(self._before, self._held)[self._shown :]


class Conversation:
    """In the model's chat template."""

    def __init__(self, model: CausalModel, answer_tokens: int) -> None:
        self._model = model
        self._room = model.context - min(answer_tokens, model.context // 2)
        self._messages: list[dict[str, str]] = []

    def prompt_for(self, question: str) -> list[int]:
        """The question, after as many of the latest exchanges as leave room for an answer."""
        for start in range(0, len(self._messages) + 1, 2):
            messages = [*self._messages[start:], {"role": "user", "content": question}]
            prompt = self._model.tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_dict=False)
            if len(prompt) <= self._room:
                break
        self._model.checked(prompt, "With the chat template, the text")  # A refused question costs no history.
        del self._messages[:start]
        return list(prompt)

    def record(self, question: str, answer: str) -> None:
        self._messages += [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]
