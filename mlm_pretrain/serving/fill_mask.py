"""Ask a model what stands at the masks in a text."""

from dataclasses import dataclass

import numpy as np
import torch

from mlm_pretrain.common.errors import UserError
from mlm_pretrain.models.batch import Batch
from mlm_pretrain.models.forward import TunedForward
from mlm_pretrain.models.model import Model, evaluating
from mlm_pretrain.models.tuned.attention import padded_attention
from mlm_pretrain.text.objectives import MLM
from mlm_pretrain.text.records import Record


@dataclass(frozen=True)
class Prediction:
    token: int
    token_str: str
    score: float  # the probability
    sequence: str  # the text with this one mask filled


def fill_mask(model: Model, text: str, top_k: int = 5) -> list[list[Prediction]]:
    """For each mask in `text`, the `top_k` likeliest tokens, best first."""
    tokenizer = model.tokenizer
    if model.objective is not MLM:
        raise UserError("This is a causal model, which continues a text and fills no masks. Use `chat` or `serve`.")
    if top_k < 1:
        raise UserError(f"{top_k} predictions were asked for. Ask for at least one.")
    if tokenizer.mask_token not in text:  # Few people know which of the two a model uses.
        text = text.replace("[MASK]", tokenizer.mask_token).replace("<mask>", tokenizer.mask_token)
    if any("\ud800" <= character <= "\udfff" for character in text):  # How Python passes on an argument's bad bytes.
        raise UserError("The text has bytes that are not UTF-8. Convert it, or set the terminal to UTF-8.")
    ids = np.array(tokenizer.encode_masked(text), dtype=np.int64)
    masked = ids == tokenizer.mask_id
    if not masked.any():
        raise UserError(f"The text has no mask. Write {tokenizer.mask_token} where the model should fill in a token.")
    if len(ids) > model.max_length:
        raise UserError(f"The text has {len(ids)} tokens, but the model takes {model.max_length}. Shorten it.")

    # A model's vocabulary may be rounded up beyond the tokenizer's.
    probabilities = _probabilities(model, Record(ids, masked.astype(np.int64)))[:, : tokenizer.vocab_size]
    scores, tokens = probabilities.topk(min(top_k, tokenizer.vocab_size))
    places = np.flatnonzero(masked).tolist()
    return [
        [_prediction(model, ids.tolist(), place, *best) for best in zip(its_tokens, its_scores, strict=True)]
        for place, its_tokens, its_scores in zip(places, tokens.tolist(), scores.tolist(), strict=True)
    ]


@torch.no_grad()
def _probabilities(model: Model, record: Record) -> torch.Tensor:
    network = model.network
    batch = Batch.of([record], model.architecture).to(network.mlmBias.device)
    with evaluating(network):
        return TunedForward(network, torch.float32, padded_attention)(batch).softmax(-1)


def _prediction(model: Model, ids: list[int], place: int, token: int, score: float) -> Prediction:
    decode = model.tokenizer.backend.decode
    ids[place] = token
    return Prediction(
        token, decode([token], skip_special_tokens=False), score, decode(ids[1:-1], skip_special_tokens=False)
    )
