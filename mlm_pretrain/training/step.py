"""One optimizer step: records in, new weights out. No files are touched here."""

import logging
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from mlm_pretrain.config.recipes import RECIPES
from mlm_pretrain.config.train import TrainConfig
from mlm_pretrain.models.batch import Batch
from mlm_pretrain.models.model import Model
from mlm_pretrain.records import Record
from mlm_pretrain.training import device as devices
from mlm_pretrain.training.memory import explaining_out_of_memory, gpu_advice
from mlm_pretrain.training.optimizers import build_optimizer, load_optimizer_tensors, optimizer_tensors
from mlm_pretrain.training.paths import choose_path

log = logging.getLogger(__name__)

_ADVISE_AFTER = 3  # steps, by when the optimizer's state exists and long records have been seen


class Prepared(NamedTuple):
    batches: list[tuple[int, Batch]]  # each with its seed for dropout
    labels: int
    share: float  # of a full step's records


class Outcome(NamedTuple):
    loss: float | None  # None if the step had no labels
    grad_norm: float | None  # before clipping
    finite: bool  # if not, the weights and the optimizer are as they were


class LossScale(NamedTuple):
    """fp16 gradients underflow unless the loss is scaled up, and overflow if it is scaled too far."""

    value: float
    good_steps: int = 0

    def after_good_step(self) -> "LossScale":
        return LossScale(self.value * 2) if self.good_steps + 1 >= 2000 else LossScale(self.value, self.good_steps + 1)


class Learner:
    """A model on its device, with its optimizer."""

    def __init__(self, model: Model, config: TrainConfig, device: torch.device) -> None:
        self.model, self.config, self.device = model, config, device
        self.precision = devices.choose_precision(config.precision, device)
        dtype = devices.PRECISIONS[self.precision]
        self._scale = LossScale(2.0**16) if dtype == torch.float16 else None
        self._steps_taken = 0

        devices.tune(device)
        with explaining_out_of_memory(config, device):
            network = model.network.to(device)
            network.tie_weights()  # A move to some devices makes new parameters.
            network.gradient_checkpoint = config.activation_checkpointing
            self.path, self._forward = choose_path(model, device, dtype, config.compile)
            self._parameters = {name: p for name, p in network.named_parameters() if p.requires_grad}
            # Every gradient and then the loss, in one buffer: one operation clears, scales or reduces them all.
            sizes = [parameter.numel() for parameter in self._parameters.values()]
            self.totals = torch.zeros(sum(sizes) + 1, device=device)
        self.gradient, self._loss = self.totals[:-1], self.totals[-1]
        self._gradients = self.gradient.split(sizes)
        self.optimizer = build_optimizer(self._parameters, config, dtype)

    def describe(self) -> str:
        return f"{devices.describe(self.device)}, {self.precision}, {self.path}"

    def prepare(self, records: Sequence[Record], position: int) -> Prepared:
        """The host's share of a step, safe on another thread. `position` is the first record's place in the stream."""
        batches = []
        for start in range(0, len(records), self.config.batch_size):
            # A record without labels adds nothing to the loss or the gradient.
            if useful := [record for record in records[start : start + self.config.batch_size] if record.labels.any()]:
                batch = Batch.of(useful, self.model.architecture)
                seed = np.random.SeedSequence(self.config.seed, spawn_key=[position + start]).generate_state(
                    1, np.uint64
                )
                batches.append((int(seed[0]), self._pinned(batch)))
        labels = sum(len(batch.labels) for _, batch in batches)
        return Prepared(batches, labels, len(records) / self.config.step_size)

    def _pinned(self, batch: Batch) -> Batch:
        if self.device.type != "cuda":
            return batch
        with torch.cuda.device(self.device):  # A new thread would otherwise start a context on GPU 0.
            return batch.map(Tensor.pin_memory)

    def step(self, prepared: Prepared, lr: float) -> Outcome:
        if not prepared.labels:
            return Outcome(None, None, finite=True)
        with explaining_out_of_memory(self.config, self.device):
            loss, norm = self._measure(prepared)
            finite = math.isfinite(loss) and math.isfinite(norm)
            if finite:
                self.update(lr)
        self._steps_taken += 1
        if self._steps_taken == _ADVISE_AFTER and self.device.type == "cuda":
            self._advise()
        return Outcome(loss, norm, finite)

    def _measure(self, prepared: Prepared) -> tuple[float, float]:
        """Leave the clipped gradient in place, and return the loss and the gradient's norm."""
        scale = self._scale
        while True:
            self.accumulate(prepared)
            loss, norm = torch.stack([self._loss, self.clip()]).tolist()  # The step's one wait for the device.
            if math.isfinite(norm):
                return loss, norm
            if self._scale is None or self._scale.value <= 1 or not math.isfinite(loss):
                self._scale = scale  # It was not the cause.
                return loss, norm
            self._scale = LossScale(self._scale.value / 2)

    def accumulate(self, prepared: Prepared) -> None:
        """Fill `totals` with the gradient and the mean loss over all the step's labels."""
        self.model.network.train()
        self.totals.zero_()
        for parameter, gradient in zip(self._parameters.values(), self._gradients, strict=True):
            parameter.grad = gradient.view_as(parameter)  # Each time, since a callback may have called zero_grad().
        weight = prepared.share * (self._scale.value if self._scale else 1.0)
        for seed, batch in prepared.batches:
            self._seed_dropout(seed)
            batch = batch.to(self.device)
            loss = F.cross_entropy(self._forward(batch).float(), batch.labels, reduction="sum") / prepared.labels
            (loss * weight).backward()
            self._loss += loss.detach()
        if self._scale:
            self.gradient /= self._scale.value

    def _seed_dropout(self, seed: int) -> None:
        cuda = self.device.type == "cuda"
        (torch.cuda.default_generators[self.device.index] if cuda else torch.default_generator).manual_seed(seed)

    def clip(self) -> Tensor:
        """Limit the gradient's norm as the recipe says, and return what it was."""
        norm = torch.nn.utils.get_total_norm(self._gradients)
        if limit := RECIPES[self.config.recipe].clip:
            self.gradient *= (limit / (norm + 1e-6)).clamp(max=1.0)
        return norm

    def update(self, lr: float) -> None:
        for group in self.optimizer.param_groups:
            group["lr"] = lr
        self.optimizer.step()
        if self._scale:
            self._scale = self._scale.after_good_step()

    def _advise(self) -> None:
        peak, resting = torch.cuda.max_memory_allocated(self.device), torch.cuda.memory_allocated(self.device)
        capacity = torch.cuda.mem_get_info(self.device)[0] + torch.cuda.memory_reserved(self.device)
        log.info(gpu_advice(self.config, peak, resting, capacity))

    def state_tensors(self) -> dict[str, Tensor]:
        """All that an exact resume needs besides the weights. The tensors are live: copy them before the next step."""
        tensors = optimizer_tensors(self.optimizer, self._parameters)
        if self._scale:
            tensors["loss_scale"] = torch.tensor(self._scale, dtype=torch.float64)
        return tensors

    def load_state_tensors(self, tensors: dict[str, Tensor]) -> None:
        tensors = dict(tensors)
        scale = tensors.pop("loss_scale", None)
        if self._scale and scale is not None:  # A run may resume in another precision.
            self._scale = LossScale(float(scale[0]), int(scale[1]))
        with explaining_out_of_memory(self.config, self.device):
            load_optimizer_tensors(self.optimizer, self._parameters, tensors)
