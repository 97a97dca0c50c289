"""Continue a text with a causal model."""

from collections.abc import Callable
from typing import Any

import torch
from transformers import StoppingCriteriaList

from mlm_pretrain.common import UserError
from mlm_pretrain.config.serving import Decoding
from mlm_pretrain.serving import out_of_memory, prompts

_COLDEST = 1e-6  # Dividing by less can overflow the logits, and picks the same token anyway.


class CausalModel:
    """transformers' model and tokenizer. `context` is the most tokens that a text and its continuation can have."""

    kind = "causal"

    def __init__(self, network: Any, tokenizer: Any, context: int) -> None:
        self.network, self.tokenizer, self.context = network, tokenizer, context
        self._added = prompts.added_tokens(tokenizer)

    def encode(self, text: str, label: str = "The text") -> list[int]:
        """The ids of a prompt. `label` is what an error calls it."""
        prompt = prompts.encode(
            text, lambda piece: self.tokenizer(piece)["input_ids"], self._added, self.context, label
        )
        return self.checked(prompt, label)

    def checked(self, prompt: list[int], label: str) -> list[int]:
        if not prompt:
            raise UserError(f"{label} has no tokens. Give some text to continue.")
        if len(prompt) >= self.context:
            raise UserError(
                f"{label} has {len(prompt):,} tokens, but the model can continue at most {self.context - 1:,}. "
                "Shorten it."
            )
        return prompt

    def decode(self, ids: list[int]) -> str:
        return str(self.tokenizer.decode(ids, skip_special_tokens=True, clean_up_tokenization_spaces=False))

    def text_after(self, before: list[int], new: list[int]) -> str:
        """The text that `new` adds. Decoded alone, it would lose its first space under many tokenizers."""
        known, whole = self.decode(before), self.decode(before + new)
        return whole[len(known) :] if whole.startswith(known) else self.decode(new)

    @out_of_memory.explaining("generating", "Ask with a shorter text, or for fewer tokens or beams.")
    def generate(
        self,
        prompt: list[int],
        decoding: Decoding,
        cancelled: Callable[[], bool],
        *,
        num_beams: int = 1,
        on_token: Callable[[int], None] | None = None,
    ) -> list[int]:
        """The new tokens, up to the end of the context. `cancelled` is asked after each."""
        ids = torch.tensor([prompt], device=self.network.device)
        sampling = {"temperature": max(decoding.temperature, _COLDEST), "top_k": decoding.top_k}

        def is_done(beams: torch.Tensor, *_: object, **__: object) -> torch.Tensor:
            return torch.full(beams.shape[:1], cancelled(), device=beams.device)

        output = self.network.generate(
            input_ids=ids,
            attention_mask=torch.ones_like(ids),
            max_new_tokens=min(decoding.tokens_to_generate, self.context - len(prompt)),
            num_beams=num_beams,
            do_sample=decoding.do_sample,
            **(sampling if decoding.do_sample else {}),
            stopping_criteria=StoppingCriteriaList([is_done]),
            streamer=_Streamer(on_token) if on_token else None,
            # The model's own generation_config.json could say otherwise.
            use_cache=True,
            num_return_sequences=1,
            return_dict_in_generate=False,
        )
        return list(output[0, len(prompt) :].tolist())


class _Streamer:
    """`generate` puts the prompt first, and then each new token."""

    def __init__(self, on_token: Callable[[int], None]) -> None:
        self._on_token, self._past_prompt = on_token, False

    def put(self, ids: torch.Tensor) -> None:
        if self._past_prompt:
            for token in ids.flatten().tolist():
                self._on_token(token)
        self._past_prompt = True

    def end(self) -> None:
        pass
