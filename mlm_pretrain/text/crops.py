"""An embedding model's examples: crops of plain text, or pairs. Each sequence has one label, which is its role."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from enum import IntEnum

import numpy as np

from mlm_pretrain.text.records import Ids, PlainRecord, Record, StoredRecord

_SHORTEST, _LONGEST, _LONGEST_QUERY = 8, 200, 40  # tokens of a crop
_SKEW = 1.5  # towards short crops, which cost little and are what queries are like
_COVERED = 0.5  # of a passage, by its crops
_QUESTION = 12  # tokens, of a passage that is scored


class Role(IntEnum):
    """The first three are what a shard's `roles` say. A question belongs to the next answer.

    So does a short crop to the next long one, where they are scored.
    """

    QUESTION = 1
    ANSWER = 2
    NEGATIVE = 3
    SHORT_CROP = 4
    LONG_CROP = 5
    UNLIKE = 6  # a text that has nothing to do with the corpus

    @property
    def is_query(self) -> bool:
        return self in (Role.QUESTION, Role.SHORT_CROP, Role.UNLIKE)


Text = tuple[Role, Ids]  # without special tokens or a prompt


def as_questions(passages: Iterable[Ids]) -> list[Text]:
    """The first half of each passage in pieces, which its second half answers."""
    texts: list[Text] = []
    for first, second in (np.array_split(passage, 2) for passage in passages if len(passage) > 1):
        texts += ((Role.SHORT_CROP, piece) for piece in np.array_split(first, max(1, len(first) // _QUESTION)))
        texts.append((Role.LONG_CROP, second))
    return texts


@dataclass(frozen=True)
class Cropper:
    """`query` and `document` are the tokens that stand before such a text, and `limit` counts them and `end` too."""

    query: Ids
    document: Ids
    end: int
    limit: int

    def example(self, record: StoredRecord, rng: np.random.Generator) -> Record:
        plain = record.plain()
        crops = (crop for passage in self.passages(plain) for crop in self._crops(passage, rng))
        return self.record(self.pairs(plain) or [*crops])

    def scored(self, record: StoredRecord) -> Record:
        plain = record.plain()
        return self.record(self.pairs(plain) or as_questions(self.passages(plain)))

    def pairs(self, record: PlainRecord) -> list[Text]:
        if record.roles is None or record.sequence_starts is None:
            return []
        texts = np.split(record.ids[1:], record.sequence_starts - 1)
        return [(Role(role), text[text != self.end]) for role, text in zip(record.roles, texts, strict=True)]

    def passages(self, record: PlainRecord) -> list[Ids]:
        """The texts of a record that has no pairs, in equal parts where the model reads less at once."""
        if record.roles is not None:
            return []
        room, ids = self._room(self.document), record.ids[1:]
        texts = (text[text != self.end] for text in np.split(ids, np.flatnonzero(ids == self.end)))
        return [part for text in texts if len(text) for part in np.array_split(text, -(-len(text) // room))]

    def record(self, texts: Sequence[Text]) -> Record:
        befores = [self.query if role.is_query else self.document for role, _ in texts]
        pieces = zip(befores, texts, strict=True)
        sequences = [np.concatenate([before, text[: self._room(before)], [self.end]]) for before, (_, text) in pieces]
        ids = np.concatenate(sequences or [np.array([self.end])]).astype(np.int64)
        starts, labels = np.cumsum([0, *map(len, sequences)])[:-1], np.zeros_like(ids)
        labels[starts] = [role for role, _ in texts]
        return Record(ids, labels, starts[1:])

    def texts(self, example: Record) -> list[Text]:
        """The reverse of `record`."""
        roles = [Role(label) for label in example.labels[example.labelled]]
        sequences = zip(roles, np.split(example.ids, example.labelled[1:]), strict=False)
        return [(role, ids[len(self.query if role.is_query else self.document) : -1]) for role, ids in sequences]

    def _crops(self, passage: Ids, rng: np.random.Generator) -> Iterator[Text]:
        left = _COVERED * len(passage)
        while left > 0:
            size = min(len(passage), int(_SHORTEST * (_LONGEST / _SHORTEST) ** rng.random() ** _SKEW))
            start, left = rng.integers(len(passage) - size + 1), left - max(size, _LONGEST_QUERY)
            yield Role.SHORT_CROP if size <= _LONGEST_QUERY else Role.LONG_CROP, passage[start : start + size]

    def _room(self, before: Ids) -> int:
        return max(1, self.limit - len(before) - 1)
