"""Choose how text becomes records, by the objective."""

from collections.abc import Sequence

from mlm_pretrain.config.produce import RecordSettings
from mlm_pretrain.formats.sections import Section
from mlm_pretrain.text.tokenizer import Tokenizer
from producer.records.batching import Record
from producer.records.causal import CausalRecords, Chunker
from producer.records.masked import MaskedRecords
from producer.records.segmenting import Segmenter


class RecordMaker:
    """`work` is what a worker does with a batch, and `chunker` cuts the causal ids that it leaves uncut."""

    def __init__(
        self, settings: RecordSettings, objective: str, tokenizer: Tokenizer, segmenter: Segmenter, max_length: int
    ) -> None:
        self.chunker = Chunker(tokenizer, max_length)
        self.work: CausalRecords | MaskedRecords = (
            CausalRecords(tokenizer)
            if objective == "causal"
            else MaskedRecords(tokenizer, segmenter, max_length, settings)
        )

    def unmasked(self, texts: Sequence[str]) -> list[Record]:
        """The records of a held-out set, which the trainer masks."""
        result = self.work([Section(text, 0, len(text)) for text in texts], [0], masked=False)
        full, tail = self.chunker.cut(list(result.uncut))
        return [*result.records, *full, *([self.chunker.record(tail)] if tail else [])]
