"""A conversation in a model's chat template, trimmed to its context."""

from mlm_pretrain.serving.causal import CausalModel


class Conversation:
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
