"""An embedding model's vectors, as sentence-transformers gives them."""

import copy
import hashlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from mlm_pretrain.models.pooling import Pooling
from mlm_pretrain.serving import out_of_memory
from mlm_pretrain.serving.batches import by_length, padded
from mlm_pretrain.text.sentence_modules import Usage

_LONGEST_TOKEN = 100  # characters


class Vectors:
    """`body` is a network without a head. `digest` changes with its weights."""

    def __init__(self, body: Any, tokenizer: Any, context: int, files: Mapping[str, bytes]) -> None:
        self._body, self._tokenizer, self._usage = body, tokenizer, Usage.of(files)
        # A copy, since a tokenizer's file may ask for padding, and another thread may use its settings.
        self._backend = copy.deepcopy(tokenizer.backend_tokenizer)
        self._backend.no_padding()
        self.pooling = Pooling(files).to(body.device)
        self.context = min(self._usage.limit or tokenizer.model_max_length, context)
        self._backend.enable_truncation(self.context)
        digest = hashlib.sha256()
        for name, weights in body.named_parameters():
            if not name.startswith("pooler."):  # It is not used, and may be random.
                digest.update(weights.detach().cpu().contiguous().view(torch.uint8).numpy())
        self.digest = digest.hexdigest()[:8]

    @out_of_memory.explaining("computing vectors", "Ask with fewer or shorter texts.")
    @torch.no_grad()
    def of(
        self, texts: Sequence[str], kind: str | None, cancelled: Callable[[], bool]
    ) -> tuple[NDArray[np.float32], int]:
        """A row for each text, whose end is cut off where it is too long. Also the tokens that were read."""
        rows = [self._ids(self._usage.written(text[: _LONGEST_TOKEN * self.context], kind)) for text in texts]
        prompt = len(self._ids(self._usage.written("", kind))) - 1 if self._usage.prompt(kind) else 0
        vectors: dict[int, NDArray[np.float32]] = {}
        for numbers in by_length([*map(len, rows)]):
            if cancelled():
                break
            inputs = padded([rows[number] for number in numbers], self._tokenizer.pad_token_id or 0, self._body.device)
            pooled = self.pooling(self._body(**inputs).last_hidden_state.float(), inputs["attention_mask"], prompt)
            vectors.update(zip(numbers, pooled.cpu().numpy(), strict=True))
        return np.array([vectors[number] for number in sorted(vectors)]), sum(map(len, rows))

    def _ids(self, text: str) -> list[int]:
        return list(self._backend.encode(text).ids)


class EmbeddingModel:
    """One that has no head for masks."""

    kind = "embedding"

    def __init__(self, network: Any, tokenizer: Any, vectors: Vectors) -> None:
        self.network, self.tokenizer, self.vectors, self.context = network, tokenizer, vectors, vectors.context
