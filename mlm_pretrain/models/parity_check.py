"""Whether a forward pass computes, on this very device, what its reference computes."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from mlm_pretrain.hardware.device import without_tf32
from mlm_pretrain.models.batch import Batch, Layout
from mlm_pretrain.models.forward import Forward
from mlm_pretrain.models.model import Model
from mlm_pretrain.models.tuned.attention import flash_attention, is_flash
from mlm_pretrain.models.tuned.embedding import gradient_of
from mlm_pretrain.models.tuned.forward import TunedForward
from mlm_pretrain.text.records import Record

_MOST_TRIAL_TOKENS = 4096
_TOLERANCE, _GPU_TOLERANCE = 1e-3, 1e-2
# The gradient of attention's scores is a small difference of large terms, and kernels round it each in their own way.
_ATTENTION_TOLERANCE = 0.1


class BatchSize(NamedTuple):
    records: int
    length: int


class ParityCheck:
    """Compares passes with the reference, and leaves no gradients. `compile_for` is as for `choose_forward`."""

    def __init__(self, model: Model, device: torch.device, dtype: torch.dtype, compile_for: BatchSize | None) -> None:
        self._model, self._network, reference = model, model.network, model.architecture.reference
        self._tuned = model.architecture.tuned or TunedForward
        self._check_batch = self._trial_batch = _check_batch(model).to(device)
        if compile_for:  # The compiler tunes its kernels for the first size that it meets.
            length = min(compile_for.length, model.max_length, _MOST_TRIAL_TOKENS)
            records = min(compile_for.records, _MOST_TRIAL_TOKENS // length)
            self._trial_batch = _random_batch(model, [length] * (records - 1) + [max(1, length - 1)]).to(device)

        with without_tf32(device):
            self._exact = self._measure(reference(model.network))
        # Allow a few times the error that this precision causes in the reference. A GPU's fp32 products are TF32.
        rounding = torch.zeros(2)
        if dtype != torch.float32 or device.type == "cuda":
            rounding = self._distances(reference(model.network, dtype))
        tolerance = _GPU_TOLERANCE if device.type == "cuda" else _TOLERANCE
        self._tolerances = 4 * rounding + torch.tensor([tolerance, _ATTENTION_TOLERANCE])

    def disagreement(self, forward: Forward) -> float | None:
        """The pass's relative distance from the reference, or None if rounding explains that."""
        try:
            self._try_training(forward)
            if isinstance(forward, TunedForward) and is_flash(forward.attention):
                _check_flash_dropout(self._check_batch.ids.device, forward.dtype)
            distances = self._distances(forward)
        finally:
            self._network.zero_grad()
        return None if (distances <= self._tolerances).all() else distances.max().item()

    def _try_training(self, forward: Forward) -> None:
        """Run a training pass, as dropout and activation checkpointing have their own kernels and compiled graphs."""
        with self._model.in_mode(training=True), forward.in_one_step():
            forward.backpropagate(self._trial_batch, 1 / len(self._trial_batch.labels))
        if not self._tuned.telling_gradients(self._network)[0][self._trial_batch.ids].isfinite().all():
            raise FloatingPointError("its gradient is not finite")
        self._network.zero_grad()

    def _distances(self, forward: Forward) -> Tensor:
        """The largest relative error outside attention, and the one inside."""
        errors = torch.stack(list(map(_distance, self._measure(forward), self._exact))).cpu()
        return torch.stack([errors[:-1].max(), errors[-1]])

    def _measure(self, forward: Forward) -> list[Tensor]:
        """Without dropout: each label's loss, and the gradient at both ends of the network and in attention."""
        batch = self._check_batch
        with self._model.in_mode(training=False), forward.in_one_step():
            losses = forward.backpropagate(batch, 1 / len(batch.labels))
        # A tied head's gradient can drown what comes back through the layers, so one parameter is from the bottom.
        # A new model attends almost evenly, so nothing else would show wrong queries or keys.
        words, lowest, scoring = self._tuned.telling_gradients(self._network)
        head, attention = gradient_of(forward.head.weight), torch.cat([gradient.flatten() for gradient in scoring])
        linears = [
            one for one in self._network.modules() if isinstance(one, torch.nn.Linear) and one is not forward.head
        ]
        biases = torch.cat([losses[:0], *(gradient_of(one.bias) for one in linears if one.bias is not None)])
        self._network.zero_grad()
        return [losses, lowest, words[batch.ids], head[batch.labels], biases, attention]


def _check_flash_dropout(device: torch.device, dtype: torch.dtype) -> None:
    """The private kernel must drop at the rate that it is given, and the same weights in the backward pass."""
    size, rate = 64, 0.25
    layout, even = Layout.of([size]).map(lambda tensor: tensor.to(device)), torch.zeros(size, 8, size).to(device, dtype)
    value = (even + torch.eye(size).to(even)[:, None]).requires_grad_()  # The result is then the weights themselves.
    weights = flash_attention(even, even, value, layout, layout, rate)
    weights.backward(torch.ones_like(weights))
    weights, gradient = weights.detach().float(), gradient_of(value)[..., 0].float()
    misses = [(weights == 0).float().mean() - rate, weights.mean() * size - 1, _distance(gradient, weights.sum(0).T)]
    if not torch.stack(misses).abs().max() < 0.02:
        raise FloatingPointError("its dropout is wrong")


@torch.no_grad()
def scoring_disagreement(model: Model, device: torch.device, forward: Forward) -> float | None:
    """As `ParityCheck.disagreement`, for a pass in fp32 of which only the logits are wanted."""
    batch = _check_batch(model).to(device)
    with model.in_mode(training=False), without_tf32(device):
        found, exact = forward(batch), model.architecture.reference(model.network)(batch)
    distance = _distance(found, exact).item()
    return None if distance <= _TOLERANCE else distance


def _distance(found: Tensor, exact: Tensor) -> Tensor:
    distance: Tensor = (found - exact).norm() / exact.norm().clamp(min=1e-30)
    return distance


def _check_batch(model: Model) -> Batch:
    return _random_batch(model, [(model.architecture.tuned or TunedForward).probe_length(model.network), 7, 13])


def _random_batch(model: Model, lengths: list[int]) -> Batch:
    """Random ids, with a label at every third position."""
    rng = np.random.default_rng(0)
    records = []
    for length in lengths:
        ids, labels = rng.integers(1, model.vocab_size, (2, min(length, model.max_length)))
        records.append(Record(ids, labels * (np.arange(len(ids)) % 3 == 0)))
    return model.batch(records)
