"""--teacher of an embedding model: a larger one, or a cross-encoder, which says which passages suit a text best."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray

from mlm_pretrain.models.adapter import load_embedding_model
from mlm_pretrain.models.configs import is_fine_tuned
from mlm_pretrain.models.teacher import Teacher, source_of


class Reranker:
    def __init__(self, name: str, cache: Path) -> None:
        source = source_of(name)
        self._judge = load_embedding_model(source, "CrossEncoder") if is_fine_tuned(source) else Teacher(name, cache)

    def move_to(self, device: torch.device) -> None:
        (self._judge.move_to if isinstance(self._judge, Teacher) else self._judge.to)(device)

    def scores(self, text: str, passages: Sequence[str]) -> NDArray[np.float32]:
        """Higher is better. They are all 0 for a text that an embedding model cannot read."""
        if not isinstance(self._judge, Teacher):
            scores = self._judge.predict([(text, passage) for passage in passages], show_progress_bar=False)
            return np.asarray(scores).reshape(len(passages), -1)[:, -1]
        # One at a time, so that no vector's last bits depend on the company in which it was first computed.
        own, *others = (self._judge.vectors([one])[0].astype(np.float32) for one in (text, *passages))
        return np.array(others) @ own / np.linalg.norm(others, axis=1).clip(min=1)
