"""Continue a prompt with the model that is being trained, and leave no trace in it."""

from collections.abc import Callable

import torch

from mlm_pretrain.common import UserError
from mlm_pretrain.models.decoder import next_logits
from mlm_pretrain.models.model import Model
from mlm_pretrain.text.model_kinds import CAUSAL

NEW_TOKENS, TOP_K = 64, 50


def encode_prompt(model: Model, text: str) -> list[int]:
    if model.kind is not CAUSAL:
        raise UserError("--sample-prompt needs a causal model, and this is a masked one. Leave it out; see fill-mask.")
    try:
        text.encode()
    except UnicodeEncodeError:
        raise UserError(f"--sample-prompt {text!r:.40} is not valid UTF-8. Put it in the --config file.") from None
    ids = model.tokenizer.backend.encode(text, add_special_tokens=False).ids  # as in the records
    if not 0 < len(ids) < model.max_length:
        raise UserError(
            f"--sample-prompt {text!r:.40} has {len(ids)} tokens, but the model continues 1 to {model.max_length - 1}. "
            "Change it."
        )
    return list(ids)


@torch.no_grad()
def continuation(
    model: Model, prompt: list[int], seed: int, stopping: Callable[[], bool] = lambda: False, top_k: int = TOP_K
) -> str:
    """The text that follows. The random numbers are its own, and the same each time, so only the model varies."""
    tokenizer, generator = model.tokenizer, torch.Generator().manual_seed(seed)
    ids, unseen, cache = list(prompt), prompt, None
    with model.in_mode(training=False):
        while len(ids) < min(len(prompt) + NEW_TOKENS, model.max_length) and not stopping():
            logits, cache = next_logits(model.network, unseen, cache)
            # A model's vocabulary may be rounded up beyond the tokenizer's.
            best, tokens = logits[: tokenizer.vocab_size].cpu().topk(min(top_k, tokenizer.vocab_size))
            # Gumbel's way to sample, because `multinomial` would end the run if a logit were not finite.
            token = int(tokens[(best - torch.empty_like(best).exponential_(generator=generator).log()).argmax()])
            if token == tokenizer.eos_id:
                break
            ids += (unseen := [token])
    # Decoded alone, the new tokens would lose their first space under many tokenizers.
    known, whole = (tokenizer.backend.decode(part, skip_special_tokens=False) for part in (prompt, ids))
    return str(whole.removeprefix(known))
