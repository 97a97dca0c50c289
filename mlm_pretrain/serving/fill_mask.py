"""Ask a model what stands at the masks in a text."""

import re
from collections.abc import Callable, Iterable
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from mlm_pretrain.common import UserError
from mlm_pretrain.models.tuned.attention import padded_attention
from mlm_pretrain.serving import out_of_memory, prompts
from mlm_pretrain.serving.embedding import Vectors
from mlm_pretrain.text.model_kinds import MLM
from mlm_pretrain.text.records import Record

if TYPE_CHECKING:  # A server does without bert4torch.
    from mlm_pretrain.models.model import Model


class Prediction(NamedTuple):
    token: int
    token_str: str
    score: float  # the probability
    sequence: str  # the text with this one mask filled


class MaskedText(NamedTuple):
    text: str  # with the model's own mask token
    ids: list[int]
    places: list[int]  # of the masks among the ids


class MaskFiller:
    """A subclass says how its library encodes, computes and decodes. `context` is the most tokens in a text."""

    _encode: Callable[[str], list[int]]
    _decode: Callable[[list[int]], str]
    _added: Iterable[Any]  # the tokenizer's added tokens

    def __init__(self, mask_token: str, mask_id: int, vocab_size: int, context: int) -> None:
        self.mask_token, self.context, self._mask_id, self._vocab_size = mask_token, context, mask_id, vocab_size

    def checked(self, text: str, label: str = "The text") -> MaskedText:
        """`label` is what an error calls the text."""
        # Few people know whether a model uses [MASK] or <mask>.
        text = text.replace("[MASK]", self.mask_token).replace("<mask>", self.mask_token)
        if re.search("[\ud800-\udfff]", text):  # Python's form of an argument's bad bytes
            raise UserError(f"{label} has bytes that are not UTF-8. Convert it, or set the terminal to UTF-8.")
        may_have_mask = self.mask_token.lower() in text.lower()
        ids = prompts.encode(text, self._encode, self._added, self.context, label) if may_have_mask else []
        if not (places := [place for place, token in enumerate(ids) if token == self._mask_id]):
            raise UserError(f"{label} has no mask. Write {self.mask_token} where the model should fill in a token.")
        if len(ids) > self.context:
            raise UserError(f"{label} has {len(ids):,} tokens, but the model takes {self.context:,}. Shorten it.")
        return MaskedText(text, ids, places)

    def fill(self, text: str, top_k: int = 5) -> list[list[Prediction]]:
        """For each mask, the `top_k` likeliest tokens, best first."""
        return self.predict(self.checked(text), top_k)

    @out_of_memory.explaining("filling masks", "Ask with a shorter text.")
    @torch.no_grad()
    def predict(self, masked: MaskedText, top_k: int = 5) -> list[list[Prediction]]:
        text, ids, places = masked
        # A model's vocabulary may be rounded up beyond the tokenizer's.
        probabilities = self._logits(text, places).float().softmax(-1)[:, : self._vocab_size]
        scores, tokens = probabilities.topk(min(top_k, probabilities.shape[1]))

        def prediction(place: int, token: int, score: float) -> Prediction:
            filled = [*ids[:place], token, *ids[place + 1 :]]
            return Prediction(token, self._decode([token]), score, self._sequence(filled, len(places)))

        return [
            [prediction(place, *best) for best in zip(its_tokens, its_scores, strict=True)]
            for place, its_tokens, its_scores in zip(places, tokens.tolist(), scores.tolist(), strict=True)
        ]

    def _logits(self, text: str, places: list[int]) -> Tensor:
        raise NotImplementedError

    def _sequence(self, ids: list[int], masks: int) -> str:
        return self._decode(ids[1:-1])


class Bert4torchFiller(MaskFiller):
    """For `fill-mask` and the demo. It takes any model that the trainer does, also with bert4torch's weight names."""

    def __init__(self, model: "Model") -> None:
        if model.kind is not MLM:
            raise UserError("This is a causal model, which continues a text and fills no masks. Use `chat` or `serve`.")
        if model.lacking:
            raise UserError("This is an embedding model, which has no head to fill masks with. Use `serve` or `eval`.")
        self._model, tokenizer = model, model.tokenizer
        super().__init__(tokenizer.mask_token, tokenizer.mask_id, tokenizer.vocab_size, model.max_length)
        self._encode = tokenizer.encode_masked
        self._decode = partial(tokenizer.backend.decode, skip_special_tokens=False)
        self._added = tokenizer.backend.get_added_tokens_decoder().values()

    def _logits(self, text: str, places: list[int]) -> Tensor:
        model, family, ids = self._model, self._model.architecture, np.array(self._encode(text))
        network = model.network
        forward = family.tuned(network, torch.float32, padded_attention) if family.tuned else family.reference(network)
        batch = model.batch([Record(ids, np.bincount(places, minlength=len(ids)))])
        with model.in_mode(training=False):
            return forward(batch.to(next(network.parameters()).device))


class MaskedModel(MaskFiller):
    """Any masked model and tokenizer of transformers. It answers as their pipeline does, which the server promises."""

    kind = "masked"
    vectors: Vectors | None = None  # if it is an embedding model too

    def __init__(self, network: Any, tokenizer: Any, context: int) -> None:
        self.network, self.tokenizer = network, tokenizer
        self._encode, self._decode = lambda text: tokenizer(text)["input_ids"], tokenizer.decode
        self._added = prompts.added_tokens(tokenizer)
        vocab_size = max(tokenizer.get_vocab().values()) + 1
        super().__init__(tokenizer.mask_token, tokenizer.mask_token_id, vocab_size, context)

    def _logits(self, text: str, places: list[int]) -> Tensor:
        return self.network(**self.tokenizer(text, return_tensors="pt").to(self.network.device)).logits[0, places]

    def _sequence(self, ids: list[int], masks: int) -> str:
        shown = [token for token in ids if token != self.tokenizer.pad_token_id]
        return str(self.tokenizer.decode(shown, skip_special_tokens=masks == 1))


def describe(masks: list[list[Prediction]]) -> str:
    return "\n\n".join("\n".join(f"{p.score:6.1%}  {p.token_str}\t{p.sequence}" for p in mask) for mask in masks)
