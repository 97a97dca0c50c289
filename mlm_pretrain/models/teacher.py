"""--teacher: a frozen embedding model, whose vector for a text is computed once and then kept in a cache."""

import hashlib
import re
import threading
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from mlm_pretrain.common import UserError, hub, log, user_path
from mlm_pretrain.models.adapter import load_embedding_model
from mlm_pretrain.models.configs import CONFIG_FILES, is_fine_tuned
from mlm_pretrain.models.text_encoders import fastest_encoder
from mlm_pretrain.models.vector_cache import VectorCache
from mlm_pretrain.text.sentence_modules import MODULES

WIDTH = 512  # of every teacher's vectors once they are turned, so that only rank 0 has to know the teacher

Vectors = NDArray[np.int8]

_SYLLABLE = re.compile("[\u3040-\u30ff\u3400-\u9fff\uac00-\ud7af]")  # It is worth about three letters.
_MOST_UNKNOWN, _MOST_TOKENS_A_LETTER = 0.2, 0.6
_FULL_VOCABULARY = 10_000  # A smaller one spells out any language.


class Teacher:
    """Safe on any thread. A vector has 8 bits a dimension, and is zero for a text that the teacher cannot read."""

    def __init__(self, name: str, cache: Path) -> None:
        self._name, self._lock, theirs = name, threading.Lock(), _load(name)
        self.dtype = torch.float32  # of its products. 8 bits a dimension keep less than bf16 does.
        if not hasattr(theirs.tokenizer, "unk_token_id"):
            raise UserError(
                f"--teacher {name} has no tokenizer of transformers'. Choose a model that is a transformer."
            )
        # What all its vectors have in common says nothing of a text, and is nine tenths of some teachers' vectors.
        rng, self._tokenizer = np.random.default_rng(0), theirs.tokenizer
        texts = [self._tokenizer.decode(rng.integers(len(self._tokenizer), size=12)) for _ in range(64)]
        self._encoder = fastest_encoder(source_of(name), theirs, texts)
        self._mean = self._encode(texts).mean(0)
        size = max(WIDTH, len(self._mean))
        self._turn = np.linalg.qr(rng.standard_normal((size, size)))[0][: len(self._mean), :WIDTH]
        self._identity = hashlib.blake2b((self._mean.round(2) + 0.0).tobytes()).digest()
        self._cache = VectorCache(cache)

    def move_to(self, device: torch.device) -> None:
        self._encoder.move_to(device)

    def vectors(self, texts: Sequence[str]) -> Vectors:
        keys = [hashlib.blake2b(text.encode(), digest_size=16, key=self._identity).digest() for text in texts]
        with self._lock:
            known = self._cache.get(keys, WIDTH)
            if new := {key: text for key, text in zip(keys, texts, strict=True) if key not in known}:
                found = dict(zip(new, map(np.ndarray.tobytes, self._compute([*new.values()])), strict=True))
                self._cache.add(found)
                known |= found
        return np.stack([np.frombuffer(known[key], np.int8) for key in keys])

    def require_language(self, texts: Sequence[str]) -> None:
        with self._lock:
            unread = [text for text in texts if not self._can_read(text)]
        if 2 * sum(map(len, unread)) > sum(map(len, texts)):
            raise UserError(
                f"--teacher {self._name} does not know the language of this text: its vocabulary has no words for "
                f"most of it, such as {max(unread, key=len)!r:.40}. Choose a teacher of that language, or a "
                "multilingual one such as sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2."
            )

    def _compute(self, texts: list[str]) -> Vectors:
        turned = (self._encode(texts) - self._mean) @ self._turn
        scaled = 127 * turned / np.abs(turned).max(1, keepdims=True).clip(min=1e-9)
        return (scaled.round() * np.array([*map(self._can_read, texts)])[:, None]).astype(np.int8)

    def _encode(self, texts: list[str]) -> NDArray[np.float64]:
        return self._encoder.encode(texts, self.dtype).double().numpy()

    def _can_read(self, text: str) -> bool:
        """A tokenizer gives a foreign script the unknown token, or else spells it out in letters or bytes."""
        tokenizer, words = self._tokenizer, [word for word in text[:2000].split() if any(map(str.isalpha, word))]
        ids = tokenizer(" ".join(words), add_special_tokens=False, verbose=False).input_ids
        letters = sum(map(len, words)) + 2 * len(_SYLLABLE.findall(text[:2000]))
        is_spelled_out = len(ids) > 2 + _MOST_TOKENS_A_LETTER * letters and len(tokenizer) >= _FULL_VOCABULARY
        return not is_spelled_out and ids.count(tokenizer.unk_token_id) <= _MOST_UNKNOWN * len(ids)


def _folder_of(name: str) -> Path:
    try:
        return hub.locate(name, (*CONFIG_FILES, MODULES))
    except UserError as error:
        raise UserError(f"--teacher: {error}") from None


def source_of(name: str) -> str:
    """The model's folder or hub name."""
    folder = _folder_of(name)
    return str(folder) if user_path(name).exists() else name


def _load(name: str) -> Any:
    if is_fine_tuned(source_of(name)):
        raise UserError(
            f"--teacher {name} is a classifier or a cross-encoder, which gives no vector for a text. "
            "Choose an embedding model, such as sentence-transformers/all-MiniLM-L6-v2."
        )
    if not (_folder_of(name) / MODULES).is_file():
        log.warning("--teacher %s is no sentence-transformers model, so the mean of its tokens' vectors is used", name)
    return load_embedding_model(source_of(name))
