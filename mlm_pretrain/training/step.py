"""One optimizer step: records in, new weights out. No files are touched here."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from mlm_pretrain.common import UserError, log
from mlm_pretrain.config.recipes import RECIPES
from mlm_pretrain.config.train import DeviceSettings, ModelSettings, OptimizingSettings
from mlm_pretrain.guards import spikes
from mlm_pretrain.guards.spikes import SpikeDetector
from mlm_pretrain.hardware import device as devices
from mlm_pretrain.hardware import memory
from mlm_pretrain.models.batch import Batch
from mlm_pretrain.models.forward_choice import choose_forward, scoring_forward
from mlm_pretrain.models.model import Model
from mlm_pretrain.models.parity_check import BatchSize
from mlm_pretrain.text.records import Record
from mlm_pretrain.training.ema import EMA, LIVE, restore_live_weights
from mlm_pretrain.training.freezing import freeze
from mlm_pretrain.training.gradient_buffer import GradientBuffer
from mlm_pretrain.training.micro_batches import MicroBatchPlan
from mlm_pretrain.training.network_changes import NetworkChanges
from mlm_pretrain.training.optimizers import build_optimizer, load_optimizer_tensors, optimizer_tensors
from mlm_pretrain.training.scorer import Score, Scorer

_ADVISE_AFTER = 3  # steps, by when the optimizer's state exists and long records have been seen


class MicroBatch(NamedTuple):
    batch: Batch
    slots: Tensor  # [labels]: the place in the step of each label's record
    seed: int  # for dropout


class PreparedStep(NamedTuple):
    batches: list[MicroBatch]
    labels: int
    records: int
    share: float  # of a full step's records
    plan: MicroBatchPlan  # that made the batches
    split_again: Callable[[MicroBatchPlan], list[MicroBatch]]


class StepResult(NamedTuple):
    loss: float | None  # None if the step had no labels
    grad_norm: float | None  # before clipping
    finite: bool  # if not, the weights and the optimizer are as they were
    record_losses: list[float]  # the summed loss of each record, in order
    spike: bool = False  # A spike is skipped too: the weights and the optimizer are unchanged.

    @property
    def skipped(self) -> bool:
        return self.spike or not self.finite


class LossScale(NamedTuple):
    """fp16 gradients underflow unless the loss is scaled up, and overflow if it is scaled too far."""

    value: float
    good_steps: int = 0

    def after_good_step(self) -> "LossScale":
        return LossScale(self.value * 2) if self.good_steps + 1 >= 2000 else LossScale(self.value, self.good_steps + 1)


class Learner:
    """A model on its device, with its optimizer. `max_length` is that of the records to expect."""

    def __init__(
        self,
        model: Model,
        optimizing: OptimizingSettings,
        hardware: DeviceSettings,
        device: torch.device,
        max_length: int = ModelSettings.max_length,
    ) -> None:
        self.model, self.optimizing, self.device = model, optimizing, device
        self.precision = devices.choose_precision(hardware.precision, device)
        dtype = devices.PRECISIONS[self.precision]
        self._scale = LossScale(2.0**16) if dtype == torch.float16 else None
        self._steps_taken = 0
        self._ema: EMA | None = None
        self._spikes = SpikeDetector() if optimizing.continual else None
        self._plan = MicroBatchPlan.first(optimizing.batch_size, hardware.micro_batch_tokens, device)
        self._explaining_memory = partial(memory.if_out_of_memory, memory.lack_of_memory(optimizing, hardware, device))

        devices.tune(device)
        with self._explaining_memory():
            model.move_to(device)
            if hardware.activation_checkpointing:
                model.architecture.keep_fewer_activations(model.network)
            compile_for = BatchSize(optimizing.batch_size, max_length) if hardware.compile else None
            self.forward_name, self._forward = choose_forward(model, device, dtype, compile_for)
            self._changes = NetworkChanges(model.network, freeze(model, optimizing.freeze))
            self._parameters = {name: p for name, p in model.network.named_parameters() if p.requires_grad}
            self._gradients = GradientBuffer(list(self._parameters.values()), optimizing.step_size)
        self.totals, self.gradient = self._gradients.buffer, self._gradients.gradient
        self._scorer = Scorer(model, scoring_forward(model, self.forward_name, device), device)
        self.optimizer = build_optimizer(self._parameters, optimizing, dtype)

    def keep_ema(self) -> None:
        """From the weights as they are now. Of several ranks, only the first needs one."""
        with self._explaining_memory():
            self._ema = EMA(self._parameters)

    def blend_ema(self, model: Model, share: float) -> None:
        """Mix another model's weights into what a checkpoint holds. Those that training goes on from stay."""
        if self._ema:
            self._ema.blend(dict(model.network.named_parameters()), share)

    def ema_weights(self) -> AbstractContextManager[None]:
        """For a while, make the model what a checkpoint holds: the average, if one is kept."""
        return self._ema.applied() if self._ema else nullcontext()

    @contextmanager
    def live_weights(self) -> Iterator[None]:
        """For a while, score the weights that training goes on from."""
        average, self._ema = self._ema, None
        try:
            yield
        finally:
            self._ema = average

    def frozen(self) -> set[str]:
        """The parameters that a callback holds still."""
        return {name for name, parameter in self._parameters.items() if not parameter.requires_grad}

    def freeze(self, names: set[str]) -> None:
        for name, parameter in self._parameters.items():
            parameter.requires_grad_(name not in names)

    def check_hooks(self) -> None:
        """Make what they have done to the network count, or refuse it."""
        self._changes.refuse_changes()
        changed, reference = self._changes.expecting_calls(), self.model.architecture.reference
        if not (missed := [module for module in changed if not self._forward.calls(module)]):
            return
        self.forward_name, self._forward = reference.name, reference(self.model.network, self._forward.dtype)
        self._scorer = self._scorer._replace(forward=reference(self.model.network))
        if not all(map(self._forward.calls, missed)):
            raise UserError("A callback has hooked the whole model, which training never calls. Hook one of its parts.")
        where = missed[0] or "the model"
        log.info("a callback has hooked %s, so training takes %s, which is slower", where, reference.name)

    def describe(self) -> str:
        return f"{devices.describe(self.device)}, {self.precision}, {self.forward_name}"

    def prepare(self, records: Sequence[Record], position: int, first_slot: int = 0) -> PreparedStep:
        """The host's share of a step, which is safe on another thread.

        `position` is the first record's place in the whole stream, and `first_slot` its place in the step.
        """
        plan, batches_by = self._plan, partial(self._micro_batches, records, position, first_slot)
        labels = sum(len(record.labelled) for record in records)
        share = len(records) / self.optimizing.step_size_at(position)
        return PreparedStep(batches_by(plan), labels, len(records), share, plan, batches_by)

    def _micro_batches(
        self, records: Sequence[Record], position: int, first_slot: int, plan: MicroBatchPlan
    ) -> list[MicroBatch]:
        batches = []
        for chosen in plan.split(records):
            batch = self.model.batch([records[index] for index in chosen])
            slots = torch.from_numpy(np.repeat(chosen, batch.label_layout.lengths) + first_slot)
            entropy = np.random.SeedSequence(self.optimizing.seed, spawn_key=[position + chosen[0]])
            seed = int(entropy.generate_state(1, np.uint64)[0])
            batches.append(MicroBatch(batch.map(self._pin), self._pin(slots), seed))
        return batches

    def _pin(self, tensor: Tensor) -> Tensor:
        if self.device.type != "cuda":
            return tensor
        with torch.cuda.device(self.device):  # A new thread would otherwise start a context on GPU 0.
            return tensor.pin_memory()

    def step(self, prepared: PreparedStep, lr: float, begins_shard: bool = False) -> StepResult:
        if not prepared.labels:
            return StepResult(None, None, True, [0.0] * prepared.records)
        with self._explaining_memory():
            norm, losses = self._measure(prepared)
            loss = sum(losses) / prepared.labels
            finite = math.isfinite(loss) and math.isfinite(norm)
            # A short step's gradient is scaled down by its share, and is noisier by that share's root.
            size = norm / math.sqrt(prepared.share)
            spike = finite and self._spikes is not None and self._spikes.is_spike(size, begins_shard)
            if finite and not spike:
                self.update(lr)
        self._steps_taken += 1
        if self._steps_taken == _ADVISE_AFTER and self.device.type == "cuda":
            self._advise()
        return StepResult(loss, norm, finite, losses[: prepared.records], spike)

    def _measure(self, prepared: PreparedStep) -> tuple[float, list[float]]:
        """Leave the clipped gradient in place, and return its former norm and the records' losses."""
        scale = self._scale
        while True:
            self.accumulate(prepared)
            if self._scale:
                self.gradient /= self._scale.value
            norm, *losses = torch.cat([self.clip()[None], self._gradients.losses]).tolist()  # The step's only wait.
            if math.isfinite(norm):
                return norm, losses
            if self._scale is None or self._scale.value <= 1 or not math.isfinite(sum(losses)):
                self._scale = scale  # It was not the cause.
                return norm, losses
            self._scale = LossScale(self._scale.value / 2)

    def accumulate(self, prepared: PreparedStep) -> None:
        """Fill `totals` with the gradient of the mean loss over the step's labels, and with the records' losses."""
        while not self._attempt(prepared):
            memory.release_failed_attempt()
            log.info("%s ran out of memory, so the step is repeated with %s at a time", self.device, self._plan)

    def _attempt(self, prepared: PreparedStep, on_layer_done: Callable[[], None] | None = None) -> bool:
        """False if memory ran out, and a finer cut is worth a try. `on_layer_done` goes to the last micro-batch."""
        batches = prepared.batches if prepared.plan == self._plan else prepared.split_again(self._plan)
        weight = prepared.share / prepared.labels * (self._scale.value if self._scale else 1.0)
        self.model.network.train()
        self._gradients.reset()
        with self._forward.in_one_step():
            for number, (batch, slots, seed) in enumerate(batches, 1):
                self._seed_dropout(seed)
                try:
                    done = on_layer_done if number == len(batches) else None
                    losses = self._forward.backpropagate(batch.to(self.device), weight, done)
                except (MemoryError, RuntimeError) as error:
                    if not (
                        memory.is_out_of_memory(error) and (finer := self._plan.halved(batch.token_layout.lengths))
                    ):
                        raise
                    self._plan = finer
                    return False
                self._gradients.losses.index_add_(0, slots.to(self.device, non_blocking=True), losses)
        return True

    def _seed_dropout(self, seed: int) -> None:
        cuda = self.device.type == "cuda"
        (torch.cuda.default_generators[self.device.index] if cuda else torch.default_generator).manual_seed(seed)

    def clip(self) -> Tensor:
        """Limit the gradient's norm as the recipe says, and return what it was."""
        norm = torch.nn.utils.get_total_norm(self._gradients.parts.values())
        if limit := RECIPES[self.optimizing.recipe].clip:
            self.gradient *= (limit / (norm + 1e-6)).clamp(max=1.0)
        return norm

    def update(self, lr: float) -> None:
        for group in self.optimizer.param_groups:
            group["lr"] = lr
        self.optimizer.step()
        if self._ema:
            self._ema.update()
        if self._scale:
            self._scale = self._scale.after_good_step()

    def score(self, records: Sequence[Record]) -> Score:
        """Of the model that a checkpoint would hold. Training is not affected."""
        with self.ema_weights():
            return self._scorer.score(records)

    def _advise(self) -> None:
        peak, resting = torch.cuda.max_memory_allocated(self.device), torch.cuda.memory_allocated(self.device)
        capacity = torch.cuda.mem_get_info(self.device)[0] + torch.cuda.memory_reserved(self.device)
        if self._plan.records < math.inf:
            log.info(memory.gpu_advice(self.optimizing, peak, resting, capacity))
        else:
            log.info(memory.gpu_peak(peak, capacity))

    def state_tensors(self) -> dict[str, Tensor]:
        """All that an exact resume needs besides the weights. The tensors are live: copy them before the next step."""
        tensors = optimizer_tensors(self.optimizer, self._parameters)
        if self._ema:
            tensors |= self._ema.state_tensors()
        if self._spikes:
            tensors[spikes.STATE] = torch.tensor(self._spikes.state(), dtype=torch.float64)
        if self._scale:
            tensors["loss_scale"] = torch.tensor(self._scale, dtype=torch.float64)
        return tensors

    def start_over(self, model: Model) -> None:
        """Take the weights of a model of the same shape, and forget all else."""
        weights = model.network.named_parameters()
        self.load_state_tensors({LIVE + name: value.detach() for name, value in weights if name in self._parameters})
        if self._ema:
            self._ema = None  # so that two are never in memory
            self.keep_ema()

    def load_state_tensors(self, tensors: dict[str, Tensor]) -> None:
        tensors = dict(tensors)
        averaged_steps = restore_live_weights(self._parameters, tensors)
        if self._ema:
            self._ema.steps = averaged_steps
        recent_norms = tensors.pop(spikes.STATE, torch.zeros(1))
        self._spikes = self._spikes and SpikeDetector(recent_norms.tolist())
        scale = tensors.pop("loss_scale", None)
        if self._scale and scale is not None:  # A run may resume in another precision.
            self._scale = LossScale(float(scale[0]), int(scale[1]))
        with self._explaining_memory():
            load_optimizer_tensors(self.optimizer, self._parameters, tensors)
