"""Causal records: documents end to end, each closed by the end token, and cut wherever a record is full."""

import itertools
from collections.abc import Sequence

import numpy as np

from mlm_pretrain.formats.sections import Section
from mlm_pretrain.spool.writer import encode
from mlm_pretrain.text.tokenizer import Tokenizer
from producer.records.batching import Record, Result
from producer.records.tokenizing import TextTokenizer


class CausalRecords:
    """Runs in a worker. It leaves the ids uncut, since it does not know how many the batch before left over."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenize, self._eos_id = TextTokenizer(tokenizer, None), tokenizer.eos_id

    def __call__(self, sections: Sequence[Section], seed: Sequence[int], masked: bool = False) -> Result:
        ids, _, lengths, unknown = self._tokenize(sections)
        placed = zip(sections, [*sections[1:], None], lengths, itertools.accumulate(lengths), strict=True)
        closing = [end for one, after, length, end in placed if (length or one.start) and _ends_document(one, after)]
        return Result([], unknown, np.insert(ids, closing, self._eos_id).tolist())


def _ends_document(section: Section, following: Section | None) -> bool:
    """A long document also ends where a section of it is missing, because that was held out or a duplicate."""
    if section.is_last or following is None:
        return section.is_last
    return not (following.start and section.text[: section.end].endswith(following.text[: following.start]))


class Chunker:
    def __init__(self, tokenizer: Tokenizer, max_length: int) -> None:
        self.max_length = max_length
        self._unk_id = None if tokenizer.unk_id == tokenizer.eos_id else tokenizer.unk_id  # GPT-2 has one for both.

    def cut(self, ids: list[int]) -> tuple[list[Record], list[int]]:
        """The full records, and the tail that is left."""
        size = self.max_length
        full = len(ids) - len(ids) % size
        return [self.record(ids[start : start + size]) for start in range(0, full, size)], ids[full:]

    def record(self, ids: list[int]) -> Record:
        return Record(encode({"input_ids": ids}), len(ids), 0 if self._unk_id is None else ids.count(self._unk_id))
