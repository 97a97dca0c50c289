"""A sample of the corpus as the first model and BM25 see it, in which a crop finds its nearest passages."""

import hashlib
from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from mlm_pretrain.models.embedder import Embedder
from mlm_pretrain.models.forward import Forward
from mlm_pretrain.models.reranker import Reranker
from mlm_pretrain.models.vector_cache import VectorCache
from mlm_pretrain.stream.replay_buffer import ReplayBuffer
from mlm_pretrain.tasks.bm25 import BM25
from mlm_pretrain.text.crops import Role, Text
from mlm_pretrain.text.records import Ids, PlainRecord

_MOST_RECORDS = 4096
_NEIGHBOURS, _SHORTLIST = 4, 10  # A teacher chooses the first number from the second.
_SHARE_OF_BM25 = 0.35
_TELLING = 96  # tokens
_PULL = 3.0  # of the neighbours, beside the crop's own vector


class _Entry(NamedTuple):
    """What the sample keeps of one record."""

    passages: list[Ids]
    vectors: Tensor
    pairs: list[tuple[bytes, bytes]]


class Neighbourhood:
    """It follows from the replay buffer as that is now, so a resume has the same one.

    `common` is what all the first model's vectors have in common, which says nothing of how alike two texts are.
    """

    def __init__(
        self,
        first: Embedder,
        forward: Forward,
        common: Tensor,
        buffer: ReplayBuffer,
        cache: VectorCache,
        teacher: Reranker | None,
    ) -> None:
        self._first, self._forward, self._common = first, forward, common
        self._buffer, self._cache, self._teacher = buffer, cache, teacher
        self._identity = hashlib.blake2b(f"{common.round(decimals=2) + 0.0} {forward.dtype}".encode()).digest()
        self._entries: dict[tuple[int, int], _Entry] = {}
        self._passages: list[Ids] = []
        self.partners: dict[bytes, set[bytes]] = {}  # by the `key_of` each text of a pair

    def update(self) -> None:
        if (places := self._buffer.sample(_MOST_RECORDS)) == list(self._entries):
            return
        self._entries = {one: self._entries.get(one) or self._entry(self._buffer.read(*one)) for one in places}
        entries = self._entries.values()
        self.partners = partners_in([pair for entry in entries for pair in entry.pairs])
        self._passages = [passage for entry in entries for passage in entry.passages]
        if self._passages:
            self._vectors = torch.cat([entry.vectors for entry in entries]).float()
            self._bm25 = BM25(self._passages, self._first.model.vocab_size)

    def targets(self, crops: Sequence[Text]) -> Tensor:
        """Each crop's first vector, moved towards its neighbours': the further, the more alike they are."""
        own = self._first.embed(self._forward, [self._first.cropper.record(crops)])
        if not self._passages:
            return own
        near = self._vectors[self._nearest([ids for _, ids in crops], own)]
        likeness = F.cosine_similarity(near - self._common, (own - self._common)[:, None], dim=-1).relu()
        return F.normalize(own + _PULL * (likeness[..., None] * near).mean(1))

    def _nearest(self, crops: Sequence[Ids], vectors: Tensor) -> Tensor:
        by_words, by_meaning = torch.from_numpy(self._bm25.scores(crops)), vectors @ self._vectors.T
        first, second = (F.layer_norm(scores, scores.shape[1:], eps=1e-12) for scores in (by_meaning, by_words))
        best = first.lerp(second, _SHARE_OF_BM25).topk(min(_SHORTLIST, len(self._passages))).indices
        if teacher := self._teacher:
            decode, lists = self._first.model.tokenizer.decode, zip(crops, best.tolist(), strict=True)
            judged = [teacher.scores(decode(crop), [decode(self._passages[n]) for n in its]) for crop, its in lists]
            best = best.gather(1, torch.from_numpy(np.argsort(-np.array(judged), kind="stable")))
        return best[:, :_NEIGHBOURS]

    def _entry(self, record: PlainRecord | None) -> _Entry:
        """A record at a time, so that no vector's last bits depend on when it was computed."""
        cropper, width = self._first.cropper, len(self._common)
        if not record or not (passages := cropper.passages(record)):
            return _Entry([], torch.empty(0, width), [*pairs_in(cropper.pairs(record) if record else [])])
        key = hashlib.blake2b(record.ids.tobytes(), digest_size=16, key=self._identity).digest()
        if not (data := self._cache.get([key], 2 * width * len(passages)).get(key)):
            example = cropper.record([(Role.LONG_CROP, passage) for passage in passages])
            self._cache.add({key: (data := self._first.embed(self._forward, [example]).half().numpy().tobytes())})
        return _Entry(passages, torch.frombuffer(bytearray(data), dtype=torch.half).view(-1, width), [])


def key_of(text: Ids) -> bytes:
    """Of its beginning, since copies of a long text may have been cut at other places."""
    return hashlib.blake2b(text[:_TELLING].tobytes(), digest_size=8).digest()


def pairs_in(texts: Sequence[Text]) -> Iterator[tuple[bytes, bytes]]:
    for (role, question), (_, answer) in pairwise(texts):
        if role == Role.QUESTION:
            yield key_of(question), key_of(answer)


def partners_in(pairs: Sequence[tuple[bytes, bytes]]) -> dict[bytes, set[bytes]]:
    partners = defaultdict(set)
    for question, answer in pairs:
        partners[question].add(answer)
        partners[answer].add(question)
    return partners
