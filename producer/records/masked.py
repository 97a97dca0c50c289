"""Masked records: whole sentences between separators, shuffled within a batch. Runs in a worker, with no state."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from mlm_pretrain.config.produce import RecordSettings
from mlm_pretrain.formats import pairs
from mlm_pretrain.formats.sections import Section
from mlm_pretrain.spool.writer import encode
from mlm_pretrain.text.masking import Masker
from mlm_pretrain.text.tokenizer import Tokenizer
from producer.records.batching import Record, Result
from producer.records.packing import Span, pack, pack_pairs
from producer.records.segmenting import Segmenter
from producer.records.tokenizing import INSIDE_WORD, TextTokenizer


class MaskedRecords:
    def __init__(self, tokenizer: Tokenizer, segmenter: Segmenter, max_length: int, settings: RecordSettings) -> None:
        self._tokenizer, self._max_length, self._mask = tokenizer, max_length, settings.mask
        self._tokenize, self._whole_texts = TextTokenizer(tokenizer, segmenter), settings.whole_texts
        self._masker = Masker(tokenizer, settings.mask_rate)

    def __call__(self, sections: Sequence[Section], seed: Sequence[int], masked: bool = True) -> Result:
        rng, mask = np.random.default_rng(seed), self._mask if masked else "none"
        ordered = sorted(sections)  # So that the records do not depend on how the documents were spread over files.
        shuffled = [ordered[index] for index in rng.permutation(len(ordered)).tolist()]
        texts = [section for section in shuffled if not pairs.is_pair(section.text)]
        paired = [pairs.texts_in(section.text) for section in shuffled if pairs.is_pair(section.text)]
        parts = [Section(text, 0, len(text)) for pair in paired for text in pair]
        tokens = self._tokenize(texts + parts, segmented=mask != "token")
        records = pack(
            tokens._replace(lengths=tokens.lengths[: len(texts)]), self._max_length, whole_texts=self._whole_texts
        )
        records += pack_pairs(tokens, [*map(len, paired)], self._max_length)
        word_starts, order = tokens.levels > INSIDE_WORD, rng.permutation(len(records))
        return Result([self._finish(records[n], tokens.ids, word_starts, mask, rng) for n in order], tokens.unknown)

    def _finish(
        self, spans: list[Span], all_ids: NDArray[Any], all_starts: NDArray[Any], mask: str, rng: np.random.Generator
    ) -> Record:
        count = sum(span.end - span.start for span in spans)
        ids = np.full(count + len(spans) + 1, self._tokenizer.sep_id)
        starts = np.ones(len(ids), dtype=np.uint8)
        ids[0], at, sequence_starts = self._tokenizer.cls_id, 1, []
        for number, (start, end, is_whole, _) in enumerate(spans):
            if number and (is_whole or spans[number - 1].is_whole):
                sequence_starts.append(at)
            ids[at : at + end - start] = all_ids[start:end]
            starts[at + 1 : at + end - start] = all_starts[start + 1 : end]
            at += end - start + 1
        if mask == "none":
            record = {"input_ids": ids.tolist(), "word_starts": starts.tolist()}
        else:
            masked, labels, *_ = self._masker(ids, starts if mask == "whole-word" else None, rng)
            padding = self._max_length - len(ids)  # The stock trainer stacks labels as they are.
            record = {
                "input_ids": masked.tolist() + [self._tokenizer.pad_id] * padding,
                "masked_lm_labels": labels.tolist() + [0] * padding,
            }
            if mask == "whole-word":  # for the fresh masks of replay
                record["word_starts"] = starts.tolist() + [0] * padding
        if sequence_starts:
            record["sequence_starts"] = sequence_starts
        if spans[0].role:
            record["roles"] = [span.role for span in spans]
        return Record(encode(record), count, int(np.count_nonzero(ids == self._tokenizer.unk_id)))
