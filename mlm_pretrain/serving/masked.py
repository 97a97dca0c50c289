"""Fill masks through transformers' pipeline, whose answers the server promises, with any masked model that it knows."""

from typing import Any

from mlm_pretrain.common.errors import UserError


class MaskedModel:
    """transformers' model and tokenizer. `context` is the most tokens that a text can have."""

    kind = "masked"

    def __init__(self, network: Any, tokenizer: Any, context: int) -> None:
        from transformers import FillMaskPipeline  # Seconds and megabytes that a causal model can do without.

        self.network, self.tokenizer, self.context = network, tokenizer, context
        self._pipeline = FillMaskPipeline(model=network, tokenizer=tokenizer, device=network.device)

    def checked(self, text: str, label: str = "The text") -> str:
        """The text with the model's own mask token. `label` is what an error calls it."""
        mask = self.tokenizer.mask_token
        if mask not in text:
            text = text.replace("[MASK]", mask).replace("<mask>", mask)
        ids = self.tokenizer(text)["input_ids"]
        if self.tokenizer.mask_token_id not in ids:
            raise UserError(f"{label} has no mask. Write {mask} where the model should fill in a token.")
        if len(ids) > self.context:
            raise UserError(f"{label} has {len(ids):,} tokens, but the model takes {self.context:,}. Shorten it.")
        return text

    def fill(self, text: str) -> list[list[dict[str, Any]]]:
        """For each mask, the five likeliest tokens, best first."""
        found = self._pipeline(self.checked(text))
        return [found] if isinstance(found[0], dict) else list(found)
