"""Train a network with a new head, and have it answer."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch
import transformers
from torch import Tensor
from torch.nn.functional import cross_entropy
from torch.nn.utils.rnn import pad_sequence

from mlm_pretrain.finetuning.embedding import only_rows
from mlm_pretrain.finetuning.encoding import Record
from mlm_pretrain.finetuning.plan import wants_dropout
from mlm_pretrain.hardware.device import without_tf32

_WARMUP = 0.1  # of the steps
_MICRO_BATCH = 4096  # tokens, with padding


def train(network: Any, steps: Sequence[Sequence[Record]], lr: float) -> Iterator[float]:
    """Take each step, and yield its loss."""
    used = {token for step in steps for record in step for token in record.ids}
    with only_rows(network.train(wants_dropout(network.config)), used | {network.config.pad_token_id}):
        optimizer = torch.optim.AdamW(network.parameters(), lr, weight_decay=0.0, fused=True)
        schedule = transformers.get_linear_schedule_with_warmup(optimizer, int(_WARMUP * len(steps)), len(steps))
        for step in steps:
            loss, count = torch.zeros((), device=network.device), sum(len(record.labels) for record in step)
            for records in _micro_batches(step):
                labels = [network.config.label2id[label] for record in records for label in record.labels]
                targets = torch.tensor(labels, device=network.device)
                share = cross_entropy(_logits(network, records), targets, reduction="sum") / count
                share.backward()
                loss += share.detach()
            torch.nn.utils.clip_grad_norm_(network.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()
            schedule.step()
            yield loss.item()


@torch.no_grad()
def predict(network: Any, examples: Sequence[Sequence[Record]]) -> list[list[str]]:
    """Each example's labels."""
    network.eval()
    order = sorted(range(len(examples)), key=lambda number: len(examples[number][0].ids))
    with without_tf32(network.device):
        batches = _micro_batches(record for number in order for record in examples[number])
        chosen = iter(torch.cat([_logits(network, records).argmax(-1) for records in batches]).tolist())
    names = network.config.id2label
    answers = {n: [names[next(chosen)] for record in examples[n] for _ in record.places] for n in order}
    return [answers[number] for number in range(len(examples))]


def _micro_batches(records: Iterable[Record]) -> Iterator[list[Record]]:
    batch: list[Record] = []
    longest = 0
    for record in records:
        if batch and (len(batch) + 1) * max(longest, len(record.ids)) > _MICRO_BATCH:
            yield batch
            batch, longest = [], 0
        batch.append(record)
        longest = max(longest, len(record.ids))
    yield batch


def _logits(network: Any, records: Sequence[Record]) -> Tensor:
    """A row for each label of the records."""
    rows = [torch.tensor(record.ids) for record in records]
    ids = pad_sequence(rows, batch_first=True, padding_value=network.config.pad_token_id)
    mask = pad_sequence([torch.ones_like(row) for row in rows], batch_first=True)
    logits: Tensor = network(input_ids=ids.to(network.device), attention_mask=mask.to(network.device)).logits
    if logits.ndim == 2:
        return logits
    places = [row * ids.shape[1] + place for row, record in enumerate(records) for place in record.places]
    return logits.flatten(0, 1)[places]
