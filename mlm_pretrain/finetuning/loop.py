"""Train a network with a new head, and have it answer."""

import itertools
import math
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits, cross_entropy

from mlm_pretrain.common import log
from mlm_pretrain.finetuning.embedding import only_rows
from mlm_pretrain.finetuning.encoding import Record
from mlm_pretrain.finetuning.first_token import only_first_token
from mlm_pretrain.finetuning.plan import is_small_model
from mlm_pretrain.formats.tags import continued
from mlm_pretrain.hardware import cpu
from mlm_pretrain.hardware.device import choose_precision, without_tf32
from mlm_pretrain.serving.batches import padded
from mlm_pretrain.tasks.scores import Answer, answer_of

_WARMUP = 0.1  # of the steps
_SHORT = 100  # tokens
_TINY_STEP = 2**17  # tokens × width
_MICRO_BATCH = 4096  # tokens, with padding


def train(network: Any, steps: Sequence[Sequence[Record]], lr: float, deadline: float = math.inf) -> Iterator[float]:
    """Take each step, and yield its loss. Where that would not end by the `deadline`, the schedule is shortened."""
    records = [*{id(record): record for step in steps for record in step}.values()]
    used, began = {token for record in records for token in record.ids}, time.monotonic()
    if _has_several_labels(network):
        _begin_at_the_priors(network, records)
    _choose_attention(network, records)
    warmup = int(_WARMUP * len(steps)) / len(steps)
    network.train(not is_small_model(network.config))
    with only_rows(network, used | {network.config.pad_token_id}), _products_for(network, steps):
        optimizer = torch.optim.AdamW(network.parameters(), lr, weight_decay=0.0, fused=True)
        for number, step in enumerate(steps):
            # A slow first step must not change a run that has time enough.
            late = (time.monotonic() - began) / max(1e-9, deadline - began)
            if (done := max(number / len(steps), late if late > _WARMUP / 2 else 0)) >= 1:
                log.warning("--max-minutes has left time for only %d of %d steps", number, len(steps))
                return
            optimizer.param_groups[0]["lr"] = lr * (done / warmup if done < warmup else (1 - done) / (1 - warmup))
            loss, count = torch.zeros((), device=network.device), sum(len(record.places) or 1 for record in step)
            for some in _micro_batches(step):
                with _in_half_precision(network):
                    share = _loss(network, some) / count
                share.backward()
                loss += share.detach()
            torch.nn.utils.clip_grad_norm_(network.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()
            yield loss.item()


def _choose_attention(network: Any, records: Sequence[Record]) -> None:
    """On a CPU, torch's fused attention takes far longer for short texts than plain products do."""
    if network.device.type == "cpu" and sum(len(record.ids) for record in records) <= _SHORT * len(records):
        network.set_attn_implementation("eager")


def _products_for(network: Any, steps: Sequence[Sequence[Record]]) -> AbstractContextManager[None]:
    tokens = sum(len(record.ids) for step in steps for record in step) / len(steps)
    is_tiny = network.device.type == "cpu" and tokens * network.config.hidden_size <= _TINY_STEP
    return cpu.multiplying_with_mkl() if is_tiny else nullcontext()


def _in_half_precision(network: Any) -> torch.autocast:
    """A small model's products are too small to gain by it."""
    has_bf16 = choose_precision("auto", network.device) == "bf16"
    return torch.autocast(network.device.type, torch.bfloat16, enabled=has_bf16 and not is_small_model(network.config))


@torch.no_grad()
def predict(network: Any, examples: Sequence[Sequence[Record]], *, exact: bool = True) -> list[Answer]:
    _choose_attention(network.eval(), [record for records in examples for record in records])
    order = sorted(range(len(examples)), key=lambda number: len(examples[number][0].ids))
    with without_tf32(network.device) if exact else _in_half_precision(network):
        batches = _micro_batches(record for number in order for record in examples[number])
        logits = torch.cat([_logits(network, records) for records in batches]).float().cpu()
    names, has_several = [label for _, label in sorted(network.config.id2label.items())], _has_several_labels(network)
    chances = (logits.sigmoid() if has_several else logits.softmax(-1)).numpy()
    rows = (answer_of(row, names, has_several=has_several) for row in chances)
    answers = {n: _of_words(examples[n], rows) if examples[n][0].words else next(rows) for n in order}
    return [answers[number] for number in range(len(examples))]


def _of_words(records: Sequence[Record], of_tokens: Iterator[Answer]) -> Answer:
    """Words that make one token, as Chinese characters may, have one entity."""
    tags, sureness = [], []
    for record in records:
        answers = [next(of_tokens) for _ in record.places]
        for before, own in itertools.pairwise([None, *record.words]):
            (tag,), (sure,), _ = Answer(["O"], np.ones(1, np.float32)) if own is None else answers[own]
            tags.append(continued(tag) if own == before else tag)
            sureness.append(sure)
    return Answer(tags, np.array(sureness))


def _has_several_labels(network: Any) -> bool:
    return bool(network.config.problem_type == "multi_label_classification")


def _loss(network: Any, records: Sequence[Record]) -> Tensor:
    logits = _logits(network, records)
    if not any(record.places or record.words for record in records):
        loss_of = binary_cross_entropy_with_logits if _has_several_labels(network) else cross_entropy
        return loss_of(logits.float(), _classes(network, records).to(network.device), reduction="sum")
    labels = [network.config.label2id[label] for record in records for label in record.labels]
    return cross_entropy(logits.float(), torch.tensor(labels, dtype=torch.long, device=network.device), reduction="sum")


def _classes(network: Any, records: Sequence[Record]) -> Tensor:
    numbers = network.config.label2id
    chances = np.zeros((len(records), len(numbers)), np.float32)
    for row, record in zip(chances, records, strict=True):
        if record.chances is None:
            row[[numbers[label] for label in record.labels]] = 1
        else:
            row[:] = record.chances
    return torch.from_numpy(chances)


def _begin_at_the_priors(network: Any, records: Sequence[Record]) -> None:
    """Most texts lack most classes. A head that has to learn that first spoils the layers below it."""
    *_, head = (module for module in network.modules() if isinstance(module, torch.nn.Linear))
    if head.bias is not None:
        head.bias.detach().copy_(_classes(network, records[:10_000]).mean(0).logit(1e-3))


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
    inputs = padded([record.ids for record in records], network.config.pad_token_id, network.device)
    if records[0].segments:
        inputs["token_type_ids"] = padded([record.segments for record in records], 0, network.device)["input_ids"]
    with only_first_token(network):
        logits: Tensor = network(**inputs).logits
    if logits.ndim == 2:
        return logits
    places = [row * logits.shape[1] + place for row, record in enumerate(records) for place in record.places]
    return logits.flatten(0, 1)[places]
