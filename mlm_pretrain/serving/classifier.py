"""A fine-tuned classifier or tagger, which answers as transformers' pipeline does."""

from collections.abc import Callable, Sequence
from typing import Any

from mlm_pretrain.common import UserError
from mlm_pretrain.serving import out_of_memory
from mlm_pretrain.tasks.examples import Kind

COLUMNS = "labelled_columns"  # in config.json: how `finetune` read its files, so that `eval` does the same


class Classifier:
    def __init__(self, network: Any, tokenizer: Any, context: int) -> None:
        self.network, self.tokenizer, self.context = network, tokenizer, context
        tokenizer.model_max_length, has_several = context, network.config.problem_type == "multi_label_classification"
        self.kind = "tagger" if type(network).__name__.endswith("ForTokenClassification") else "classifier"
        self.task: Kind = "tags" if self.kind == "tagger" else "classes" if has_several else "class"
        self.takes_pairs = len(getattr(network.config, COLUMNS, {}).get("texts", ())) > 1
        self._pipeline: Any = None

    @out_of_memory.explaining("classifying", "Ask with a shorter text.")
    def answers(
        self, inputs: Sequence[str | dict[str, str]], top_k: int | None, cancelled: Callable[[], bool]
    ) -> list[list[dict[str, Any]]]:
        """For each text, its entities, or its likeliest classes. A classifier reads only what fits its context."""
        if self.task == "tags" and not all(isinstance(text, str) for text in inputs):
            raise UserError("inputs: a tagger takes texts, and no pairs. Send each as a string.")
        if not self._pipeline:
            from transformers import pipeline  # It takes seconds, and no other model needs it.

            task = "token-classification" if self.task == "tags" else "text-classification"
            self._pipeline = pipeline(task, self.network, tokenizer=self.tokenizer, device=self.network.device)
        options: dict[str, Any] = {"top_k": top_k, "truncation": True}
        if self.task == "tags":
            options = {"aggregation_strategy": "first", "stride": self.context // 8}
        found = (self._pipeline([text], **options)[0] for text in inputs if not cancelled())
        return [[one | {"score": float(one["score"])} for one in its] for its in found]
