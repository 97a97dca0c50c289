"""From a batch of text to finished records. This is the work that workers share, and it keeps no state."""

from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from mlm_pretrain.config.produce import ProduceConfig
from mlm_pretrain.spool.writer import encode
from mlm_pretrain.text.masking import Masker
from mlm_pretrain.text.tokenizer import Tokenizer
from producer.reading.sections import Section
from producer.records.packing import Span, pack
from producer.records.segmenting import Dictionary, Segmenter
from producer.records.tokenizing import INSIDE_WORD, TextTokenizer


class Finished(NamedTuple):
    """A record as a shard stores it."""

    data: bytes
    tokens: int  # to learn from: no separators, no padding
    unknown: int


class Result(NamedTuple):
    """What a worker makes of a batch."""

    records: list[Finished]
    unknown: Counter[str]  # examples of unknown tokens
    uncut: Sequence[int] = ()  # ids that go on from the last batch's, and are yet to be cut into records


Work = Callable[[Sequence[Section], Sequence[int]], Result]  # from a batch and its seed


class Recorder:
    def __init__(self, tokenizer: Tokenizer, dictionary: Dictionary, config: ProduceConfig) -> None:
        self._tokenizer, self._max_length, self._mask = tokenizer, config.max_length, config.mask
        self._tokenize = TextTokenizer(tokenizer, None if config.mask == "token" else Segmenter(dictionary))
        self._masker = Masker(tokenizer, config.mask_rate)

    def __call__(self, sections: Sequence[Section], seed: Sequence[int]) -> Result:
        unknown: Counter[str] = Counter()
        if not sections:
            return Result([], unknown)
        rng = np.random.default_rng(seed)
        ordered = sorted(sections)  # So that the records do not depend on how the documents were spread over files.
        tokens = self._tokenize([ordered[index] for index in rng.permutation(len(ordered)).tolist()], unknown)
        word_starts = tokens.levels > INSIDE_WORD
        records = pack(tokens, self._max_length)
        order = rng.permutation(len(records))
        return Result([self._finish(records[n], tokens.ids, word_starts, rng) for n in order], unknown)

    def _finish(
        self, spans: list[Span], all_ids: NDArray[Any], all_starts: NDArray[Any], rng: np.random.Generator
    ) -> Finished:
        count = sum(end - start for start, end in spans)
        ids = np.full(count + len(spans) + 1, self._tokenizer.sep_id)
        starts = np.ones(len(ids), dtype=np.uint8)
        ids[0], at = self._tokenizer.cls_id, 1
        for start, end in spans:
            ids[at : at + end - start] = all_ids[start:end]
            starts[at + 1 : at + end - start] = all_starts[start + 1 : end]
            at += end - start + 1
        if self._mask == "none":
            record = {"input_ids": ids.tolist(), "word_starts": starts.tolist()}
        else:
            masked, labels = self._masker(ids, starts if self._mask == "whole-word" else None, rng)
            padding = self._max_length - len(ids)  # The stock trainer stacks labels as they are.
            record = {
                "input_ids": masked.tolist() + [self._tokenizer.pad_id] * padding,
                "masked_lm_labels": labels.tolist() + [0] * padding,
            }
        return Finished(encode(record), count, int(np.count_nonzero(ids == self._tokenizer.unk_id)))
