"""Train a network with a new head, and have it answer."""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch
import transformers
from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits, cross_entropy
from torch.nn.utils.rnn import pad_sequence

from mlm_pretrain.finetuning.embedding import only_rows
from mlm_pretrain.finetuning.encoding import Record
from mlm_pretrain.finetuning.plan import wants_dropout
from mlm_pretrain.formats.tags import continued
from mlm_pretrain.hardware.device import without_tf32

_WARMUP = 0.1  # of the steps
_MICRO_BATCH = 4096  # tokens, with padding


def train(network: Any, steps: Sequence[Sequence[Record]], lr: float) -> Iterator[float]:
    """Take each step, and yield its loss."""
    used = {token for step in steps for record in step for token in record.ids}
    if _has_several_labels(network):
        _begin_at_the_priors(network, [record for step in steps for record in step])
    with only_rows(network.train(wants_dropout(network.config)), used | {network.config.pad_token_id}):
        optimizer = torch.optim.AdamW(network.parameters(), lr, weight_decay=0.0, fused=True)
        schedule = transformers.get_linear_schedule_with_warmup(optimizer, int(_WARMUP * len(steps)), len(steps))
        for step in steps:
            loss, count = torch.zeros((), device=network.device), sum(len(record.places) or 1 for record in step)
            for records in _micro_batches(step):
                share = _loss(network, records) / count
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
        logits = torch.cat([_logits(network, records) for records in batches]).cpu()
    names = network.config.id2label
    if _has_several_labels(network):
        answers = [[names[k] for k, is_on in enumerate(row) if is_on] for row in (logits > 0).tolist()]
    else:
        chosen = (names[number] for number in logits.argmax(-1).tolist())
        answers = [[label for record in examples[n] for label in _answers(record, chosen)] for n in order]
    return [answer for _, answer in sorted(zip(order, answers, strict=True))]


def _answers(record: Record, chosen: Iterator[str]) -> list[str]:
    """A text's class, or each word's tag. Words that make one token, as Chinese characters may, have one entity."""
    if not record.words:
        return [next(chosen)]
    tags = [next(chosen) for _ in record.places]
    pairs = itertools.pairwise([None, *record.words])
    return ["O" if own is None else continued(tags[own]) if own == before else tags[own] for before, own in pairs]


def _has_several_labels(network: Any) -> bool:
    return bool(network.config.problem_type == "multi_label_classification")


def _loss(network: Any, records: Sequence[Record]) -> Tensor:
    logits = _logits(network, records)
    if _has_several_labels(network):
        return binary_cross_entropy_with_logits(logits, _classes(network, records).to(logits), reduction="sum")
    labels = [network.config.label2id[label] for record in records for label in record.labels]
    return cross_entropy(logits, torch.tensor(labels, dtype=torch.long, device=network.device), reduction="sum")


def _classes(network: Any, records: Sequence[Record]) -> Tensor:
    return torch.tensor([[label in record.labels for label in network.config.label2id] for record in records])


def _begin_at_the_priors(network: Any, records: Sequence[Record]) -> None:
    """Most texts lack most classes. A head that has to learn that first spoils the layers below it."""
    *_, head = (module for module in network.modules() if isinstance(module, torch.nn.Linear))
    if head.bias is not None:
        head.bias.detach().copy_(_classes(network, records[:10_000]).float().mean(0).logit(1e-3))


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
    """A row for each text, or for each token that carries a tag."""

    def padded(rows: Iterable[Sequence[int]], padding: int = 0) -> Tensor:
        return pad_sequence([*map(torch.tensor, rows)], batch_first=True, padding_value=padding).to(network.device)

    ids = padded((record.ids for record in records), network.config.pad_token_id)
    segments = {"token_type_ids": padded(record.segments for record in records)} if records[0].segments else {}
    logits: Tensor = network(
        input_ids=ids, attention_mask=padded([1] * len(record.ids) for record in records), **segments
    ).logits
    if logits.ndim == 2:
        return logits
    places = [row * ids.shape[1] + place for row, record in enumerate(records) for place in record.places]
    return logits.flatten(0, 1)[places]
