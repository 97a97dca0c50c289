"""One optimizer step: examples in, new weights out. No files are touched here."""

import math
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from mlm_pretrain.common import UserError, log
from mlm_pretrain.config.recipes import RECIPES
from mlm_pretrain.config.train import DeviceSettings, ModelSettings, OptimizingSettings
from mlm_pretrain.guards.spikes import SpikeDetector
from mlm_pretrain.hardware import device as devices
from mlm_pretrain.hardware import memory
from mlm_pretrain.models.forward_choice import choose_forward, scoring_forward
from mlm_pretrain.models.parity_check import BatchSize
from mlm_pretrain.models.tuned.round_sizes import is_small
from mlm_pretrain.objectives.base import Objective
from mlm_pretrain.objectives.scoring import evaluate
from mlm_pretrain.objectives.step_pass import MicroBatch, StepPass
from mlm_pretrain.text.records import Record, count_labels
from mlm_pretrain.training.ema import EMA, LIVE, restore_live_weights
from mlm_pretrain.training.freezing import freeze
from mlm_pretrain.training.gradient_buffer import GradientBuffer
from mlm_pretrain.training.micro_batches import MicroBatchPlan, micro_batches
from mlm_pretrain.training.network_changes import NetworkChanges
from mlm_pretrain.training.optimizers import RATE, LossScale, build_optimizer, load_optimizer_tensors, optimizer_tensors

_REPORT_MEMORY_AFTER = 3  # steps, by when the optimizer's state exists and long records have been seen
_RECENT_NORMS, _LOSS_SCALE = "recent_norms", "loss_scale"  # in the state


class LearnerSettings(NamedTuple):
    optimizing: OptimizingSettings
    hardware: DeviceSettings
    max_length: int = ModelSettings.max_length  # of the records to expect
    skip_spikes: bool = False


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
    finite: bool  # If not, the update was skipped: the weights and the optimizer are unchanged.
    record_losses: list[float]  # the summed loss of each record, in order
    terms: dict[str, float]  # the means of `Objective.terms`
    spike: bool = False  # A spike's update is skipped too.

    @property
    def skipped(self) -> bool:
        return self.spike or not self.finite


class Learner:
    """An objective and its model on their device, with the optimizer."""

    def __init__(self, objective: Objective, settings: LearnerSettings, device: torch.device) -> None:
        model, optimizing, hardware = objective.model, settings.optimizing, settings.hardware
        self.objective, self.model, self.optimizing, self.device = objective, model, optimizing, device
        self.precision = devices.choose_precision(hardware.precision, device)
        dtype = devices.PRECISIONS[self.precision]
        self._scale = LossScale(2.0**16) if dtype == torch.float16 else None
        self._steps_taken = 0
        self.ema: EMA | None = None
        self._spikes = SpikeDetector() if settings.skip_spikes else None
        shape = model.architecture
        model_size = shape.hidden_size * shape.num_hidden_layers
        self._plan = MicroBatchPlan.first(optimizing, hardware.micro_batch_tokens, device, model_size)
        self._explaining_memory = partial(memory.if_out_of_memory, memory.lack_of_memory(optimizing, hardware, device))

        are_small = is_small(optimizing.batch_size * settings.max_length, shape.hidden_size)
        devices.tune(device, shapes_repeat=are_small and dtype == torch.bfloat16)
        with self._explaining_memory():
            objective.move_to(device)
            if hardware.activation_checkpointing:
                shape.keep_fewer_activations(model.network)
            compile_for = BatchSize(optimizing.batch_size, settings.max_length) if hardware.compile else None
            self.forward_name, self._forward = choose_forward(model, device, dtype, compile_for)
            self._changes = NetworkChanges(model.network, freeze(model, optimizing.freeze))
            self._parameters = {name: p for name, p in objective.parameters().items() if p.requires_grad}
            self.buffer = GradientBuffer(list(self._parameters.values()), optimizing.step_size, objective.terms)
        self._forward.use_round_sizes(True)
        self.scoring_forward = scoring_forward(model, self.forward_name, device)
        self.optimizer = build_optimizer(self._parameters, optimizing, dtype, objective.word_rate)

    def describe(self) -> str:
        return f"{devices.describe(self.device)}, {self.precision}, {self.forward_name}"

    def prepare(self, records: Sequence[Record], position: int, first_slot: int = 0) -> PreparedStep:
        """The host's share of a step, which is safe on another thread.

        `position` is the first record's place in the whole stream, and `first_slot` its place in the step.
        """
        plan, split = (
            self._plan,
            partial(micro_batches, self.model, records, self.optimizing.seed, position, first_slot),
        )
        share = len(records) / self.optimizing.step_size_at(position)
        return PreparedStep(split(plan), count_labels(records), len(records), share, plan, split)

    def step(self, prepared: PreparedStep, lr: float, begins_shard: bool = False) -> StepResult:
        if not prepared.labels:
            return StepResult(None, None, True, [0.0] * prepared.records, {})
        with self._explaining_memory():
            norm, losses, terms = self._compute_gradient(prepared)
            loss = sum(losses) / prepared.labels
            finite = all(map(math.isfinite, (loss, norm, *terms.values())))
            # A short step's gradient is scaled down by its share, and is noisier by that share's root.
            size = norm / math.sqrt(prepared.share)
            spike = finite and self._spikes is not None and self._spikes.is_spike(size, begins_shard)
            if finite and not spike:
                self.update(lr)
        self._steps_taken += 1
        if self._steps_taken == _REPORT_MEMORY_AFTER and self.device.type == "cuda":
            log.info(memory.gpu_peak(self.device))
        return StepResult(loss, norm, finite, losses[: prepared.records], terms, spike)

    def _compute_gradient(self, prepared: PreparedStep) -> tuple[float, list[float], dict[str, float]]:
        """Leave the clipped gradient in place. Return its former norm, the records' losses, and the other terms."""
        scale = self._scale
        while True:
            self.accumulate(prepared)
            if self._scale:
                self.buffer.gradient /= self._scale.value
            norm, *sums = torch.cat([self.clip()[None], self.buffer.sums]).tolist()  # The step's only wait.
            if math.isfinite(norm) or not self._scale or self._scale.value <= 1 or not math.isfinite(sum(sums)):
                break
            self._scale = LossScale(self._scale.value / 2)
        if not math.isfinite(norm):  # A lower loss scale did not cure it, so the scale stays as it was.
            self._scale = scale
        terms = {name: total / prepared.labels for name, total in zip(self.buffer.terms, sums, strict=False)}
        return norm, sums[len(terms) :], terms

    def accumulate(self, prepared: PreparedStep) -> None:
        """Fill `buffer` with the gradient of the mean loss over the step's labels, and with the records' losses."""
        while not self._attempt(prepared):
            memory.release_failed_attempt()
            log.info("%s ran out of memory, so the step is repeated with %s at a time", self.device, self._plan)

    def _attempt(self, prepared: PreparedStep, **among_ranks: Any) -> bool:
        """False if memory ran out, and smaller micro-batches are worth a try. `among_ranks` go to the `StepPass`."""
        batches = prepared.batches if prepared.plan == self._plan else prepared.split_again(self._plan)
        weight = prepared.share / prepared.labels * (self._scale.value if self._scale else 1.0)
        step = StepPass(self._forward, batches, weight, self.buffer.losses, self.buffer.terms, **among_ranks)
        self.model.network.train()
        self.objective.extras.train()
        self.buffer.reset()
        try:
            with self._forward.in_one_step():
                self.objective.backward(step)
        except (MemoryError, RuntimeError) as error:
            finer = step.current and self._plan.halved(step.current.lengths)
            if not (finer and memory.is_out_of_memory(error)):
                raise
            self._plan = finer
            return False
        return True

    def clip(self) -> Tensor:
        """Limit the gradient's norm as the recipe says, and return what it was."""
        norm = torch.nn.utils.get_total_norm(self.buffer.parts.values())
        if limit := RECIPES[self.optimizing.recipe].clip:
            self.buffer.gradient *= (limit / (norm + 1e-6)).clamp(max=1.0)
        return norm

    def update(self, lr: float) -> None:
        for group in self.optimizer.param_groups:
            group["lr"] = lr * group.get(RATE, 1)
        self.optimizer.step()
        if self.ema:
            self.ema.update(self.objective.tether)
        if self._scale:
            self._scale = self._scale.after_good_step()

    def keep_ema(self) -> None:
        """Start an EMA from the weights as they are now. Of several ranks, only the first needs one."""
        self.ema = None  # so that two are never in memory
        with self._explaining_memory():
            self.ema = EMA(self._parameters)

    @torch.no_grad()
    def blend(self, weights: Mapping[str, Tensor], share: float) -> None:
        """Move what a checkpoint holds this share of the way to other weights. An EMA's live weights stay."""
        with self.ema_weights():
            for name, parameter in self._parameters.items():
                parameter.lerp_(weights[name].to(parameter.device), share)

    def ema_weights(self) -> AbstractContextManager[None]:
        """For a while, make the model what a checkpoint holds: the EMA, if one is kept."""
        return self.ema.applied() if self.ema else nullcontext()

    def score(self, examples: Sequence[Record], stopping: Callable[[], bool] = lambda: False) -> dict[str, Any]:
        """`evaluate` on the weights as they are now. Training is not affected."""
        return evaluate(self.objective, self.scoring_forward, examples, stopping)

    def frozen(self) -> set[str]:
        """The parameters that a callback has frozen."""
        return {name for name, parameter in self._parameters.items() if not parameter.requires_grad}

    def freeze(self, names: set[str]) -> None:
        for name, parameter in self._parameters.items():
            parameter.requires_grad_(name not in names)

    def check_hooks(self) -> None:
        """Take the reference pass if a callback has hooked a module that the tuned one never calls."""
        self._changes.refuse_changes()
        changed, reference = self._changes.expecting_calls(), self.model.architecture.reference
        self._forward.use_round_sizes(not changed)
        if not (missed := [module for module in changed if not self._forward.calls(module)]):
            return
        self.forward_name, self._forward = reference.name, reference(self.model.network, self._forward.dtype)
        self.scoring_forward = reference(self.model.network)
        if not all(map(self._forward.calls, missed)):
            raise UserError("A callback has hooked the whole model, which training never calls. Hook one of its parts.")
        where = missed[0] or "the model"
        log.info("a callback has hooked %s, so training takes %s, which is slower", where, reference.name)

    def state_tensors(self) -> dict[str, Tensor]:
        """All that an exact resume needs besides the weights. The tensors are live: copy them before the next step."""
        tensors = optimizer_tensors(self.optimizer, self._parameters)
        if self.ema:
            tensors |= self.ema.state_tensors()
        if self._spikes:
            tensors[_RECENT_NORMS] = torch.tensor(self._spikes.state(), dtype=torch.float64)
        if self._scale:
            tensors[_LOSS_SCALE] = torch.tensor(self._scale, dtype=torch.float64)
        return tensors

    def load_state_tensors(self, tensors: dict[str, Tensor]) -> None:
        tensors = dict(tensors)
        averaged_steps = restore_live_weights(self._parameters, tensors)
        if self.ema:
            self.ema.steps = averaged_steps
        recent_norms = tensors.pop(_RECENT_NORMS, torch.zeros(1))
        self._spikes = self._spikes and SpikeDetector(recent_norms.tolist())
        scale = tensors.pop(_LOSS_SCALE, None)
        if self._scale and scale is not None:  # A run may resume in another precision.
            self._scale = LossScale(float(scale[0]), int(scale[1]))
        with self._explaining_memory():
            load_optimizer_tensors(self.optimizer, self._parameters, tensors)

    def start_over(self, saved: Objective) -> None:
        """For a rollback: take the weights of a saved objective, and forget the optimizer's state and the EMA."""
        weights = saved.parameters()
        self.load_state_tensors({LIVE + name: weights[name].detach() for name in self._parameters})
        if self.ema:
            self.keep_ema()
