"""A model that is used for its vectors, with its own pooling, prompts and length."""

from collections.abc import Callable, Sequence

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from mlm_pretrain.common.worker_process import Cancelled
from mlm_pretrain.models.batch import Batch
from mlm_pretrain.models.forward import Forward
from mlm_pretrain.models.model import Model
from mlm_pretrain.models.pooling import Pooling
from mlm_pretrain.text import sentence_modules
from mlm_pretrain.text.crops import Cropper, Role
from mlm_pretrain.text.records import Record

_AT_A_TIME = 2048  # tokens


class Embedder:
    """A model without sentence-transformers' files gives the mean of its tokens' vectors, as it would there."""

    def __init__(self, model: Model) -> None:
        files = model.kept_files
        if sentence_modules.MODULES not in files:
            files = sentence_modules.mean_pooling(model.architecture.hidden_size, model.max_length)
        self.model, self.pooling, self._usage = model, Pooling(files), sentence_modules.Usage.of(files)
        tokenizer, prompts = model.tokenizer, (self._usage.prompt(kind).rstrip() for kind in ("query", "document"))
        query, document = (np.array([tokenizer.cls_id, *tokenizer.plain.encode(prompt).ids]) for prompt in prompts)
        limit = min(self._usage.limit or tokenizer.max_length or model.max_length, model.max_length)
        self.cropper = Cropper(query, document, tokenizer.sep_id, limit)
        self.width = self.pooling(torch.ones(1, 1, model.architecture.hidden_size), torch.ones(1, 1)).shape[1]
        # By role. The first token counts as part of a prompt, if there is one.
        sizes = (len(query if role.is_query else document) for role in Role)
        self._prompts = torch.tensor([0, *(size if size > 1 else 0 for size in sizes)])

    def move_to(self, device: torch.device) -> None:
        self.model.move_to(device)
        self.pooling.to(device)
        self._prompts = self._prompts.to(device)

    def examples(self, texts: Sequence[str], role: Role) -> list[Record]:
        """One for each text, in the tokens that sentence-transformers would give it."""
        tokenizer = self.model.tokenizer
        written = [self._usage.written(text, "query" if role.is_query else "document") for text in texts]
        encodings = tokenizer.backend.encode_batch_fast(written, add_special_tokens=False)
        rows = (np.array([tokenizer.cls_id, *one.ids[: self.cropper.limit - 2], tokenizer.sep_id]) for one in encodings)
        return [Record(ids, np.pad([int(role)], (0, len(ids) - 1))) for ids in rows]

    def vectors(self, forward: Forward, batch: Batch) -> Tensor:
        """Of length 1, for each sequence of a batch whose labels are roles."""
        states, layout = forward.encode(batch.at_every_token()).float(), batch.token_layout
        return F.normalize(self.pooling(layout.pad(states), layout.real, self._prompts[batch.labels][:, None]))

    @torch.no_grad()
    def embed(self, forward: Forward, examples: Sequence[Record], stopping: Callable[[], bool] = bool) -> Tensor:
        """The vectors of all the examples' sequences, on the CPU. It raises Cancelled once `stopping()`."""
        sequences = sorted(
            enumerate(one for example in examples for one in example.sequences()), key=lambda one: len(one[1].ids)
        )
        batches = np.cumsum([len(one.ids) for _, one in sequences]) // _AT_A_TIME
        parts = []
        with forward.in_one_step():
            for places in np.split(np.arange(len(sequences)), np.flatnonzero(np.diff(batches)) + 1):
                if stopping():
                    raise Cancelled
                batch = self.model.batch([sequences[place][1] for place in places]).to(self.model.device)
                parts.append(self.vectors(forward, batch).cpu())
        return torch.cat(parts)[np.argsort([number for number, _ in sequences])]
