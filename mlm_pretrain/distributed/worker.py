"""The life of one process under torchrun."""

import logging
import os
import queue
import tempfile
import threading
from collections import deque
from collections.abc import Callable
from dataclasses import replace
from datetime import timedelta
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from mlm_pretrain.common import REFUSED, UserError
from mlm_pretrain.common.program import refuse, run_program
from mlm_pretrain.config import recipes
from mlm_pretrain.config.train import DeviceSettings
from mlm_pretrain.distributed.control_channel import ControlChannel
from mlm_pretrain.distributed.launcher import Launcher
from mlm_pretrain.distributed.learners import (
    Leader,
    RankGroups,
    RankLearner,
    RankSlice,
    Restore,
    SharedRefusal,
    Start,
    TakeStep,
    together,
)
from mlm_pretrain.hardware.device import choose_device, choose_precision
from mlm_pretrain.objectives import load_objective
from mlm_pretrain.objectives.base import Objective
from mlm_pretrain.training.step import Learner, LearnerSettings, PreparedStep

_MEETING = timedelta(minutes=30)  # for ranks to start, and to build their models
_WEAKEST_FIRST = ("fp32", "fp16", "bf16")  # A card that has one has those before it.


class End(NamedTuple):
    status: int


def work(settings: DeviceSettings, lead: Callable[[Callable[..., Learner]], None], stop: threading.Event) -> int:
    """Return the job's exit status. On rank 0, `lead` is called with the way to make its Learner, and trains."""
    launcher = Launcher(stop)
    _meet()
    if dist.get_rank():
        logging.getLogger("mlm_pretrain").setLevel(logging.ERROR)
    try:
        groups = _form_groups(settings, stop, launcher)
    except UserError as error:
        status = REFUSED if dist.get_rank() else refuse(error)
        dist.barrier()  # torchrun kills the rest when one exits, so none does until the reason is printed.
    else:
        precision = _agree_on_precision(groups.device)
        if dist.get_rank():
            status = _Follower(groups).follow(launcher)
        else:
            with groups.channel.heartbeat():
                status = run_program(lambda: lead(partial(_leader, groups, precision)))
            groups.channel.send_to_all(End(status))  # This fails if a rank has died, which is then no clean stop.
    dist.destroy_process_group()
    return launcher.report(status)


def _meet() -> None:
    store, rank, size = next(dist.rendezvous("env://", timeout=_MEETING))
    # torchrun's store outlives a restart, and still has the addresses of the ranks that died.
    store = dist.PrefixStore(f"attempt-{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}", store)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=size, timeout=_MEETING)


def _form_groups(settings: DeviceSettings, stop: threading.Event, launcher: Launcher) -> RankGroups:
    with together():
        if ":" in settings.device:
            raise UserError(f"--device {settings.device} is one GPU. Choose several with CUDA_VISIBLE_DEVICES.")
        device = choose_device(settings.device, int(os.environ.get("LOCAL_RANK", 0)))
        if device.type == "cuda":
            torch.cuda.set_device(device)
    timeout = timedelta(seconds=settings.collective_timeout)
    os.environ.setdefault("NCCL_RUNTIME_CONNECT", "0")  # Or each of its algorithms takes memory when first used.
    gradients = dist.new_group(backend="nccl" if device.type == "cuda" else "gloo", timeout=timeout)
    dist.all_reduce(torch.zeros(1, device=device), group=gradients)  # NCCL takes its memory now, while there is some.
    return RankGroups(device, gradients, ControlChannel(timeout, stop, launcher.is_gone))


def _agree_on_precision(device: torch.device) -> str:
    """What `auto` stands for on every rank. With fp16 on only some, their gradients would be scaled differently."""
    choices = [""] * dist.get_world_size()
    dist.all_gather_object(choices, choose_precision("auto", device))
    return min(choices, key=_WEAKEST_FIRST.index)


def _leader(groups: RankGroups, agreed: Any, objective: Objective, settings: LearnerSettings) -> Leader:
    if settings.hardware.precision == "auto":
        settings = settings._replace(hardware=replace(settings.hardware, precision=agreed))
    return Leader(objective, settings, groups)


class _Follower:
    """A rank other than 0. A thread receives messages, and prepares each slice during the step before it."""

    _learner: RankLearner

    def __init__(self, groups: RankGroups) -> None:
        self._groups = groups
        self._orders: queue.SimpleQueue[object] = queue.SimpleQueue()
        self._prepared: deque[PreparedStep] = deque()

    def follow(self, launcher: Launcher) -> int:
        threading.Thread(target=self._receive, name="receiver", daemon=True).start()
        while not isinstance(order := self._orders.get(), End):
            try:
                self._obey(order)
            except SharedRefusal:  # Rank 0 has the same one, and will end the job.
                pass
            except UserError as error:  # Only this rank has it, as when memory runs out in the update.
                launcher.report(refuse(f"rank {dist.get_rank()}: {error}"))
                os._exit(REFUSED)
        return order.status

    def _obey(self, order: object) -> None:
        match order:
            case Start(settings, objective_settings, snapshot):
                with together(), tempfile.TemporaryDirectory() as folder:
                    snapshot.write(Path(folder))
                    dropout = recipes.dropout_for(settings.optimizing)
                    objective = load_objective(Path(folder), objective_settings, dropout)
                    self._learner = RankLearner(objective, settings, self._groups)
            case Restore(tensors):
                self._learner.load_state_tensors(tensors)
            case (TakeStep(lr, begins_shard, frozen), PreparedStep() as prepared):
                self._learner.freeze(frozen)
                self._learner.step(prepared, lr, begins_shard)
            case Exception():
                raise order

    def _receive(self) -> None:
        message = None
        try:
            while not isinstance(message, End):
                if isinstance(message := self._groups.channel.receive(), RankSlice):
                    self._prepared.append(self._learner.prepare_slice(message))
                    continue
                if isinstance(message, Restore):  # A step that was loaded ahead will not be taken.
                    self._prepared.clear()
                self._orders.put((message, self._prepared.popleft()) if isinstance(message, TakeStep) else message)
        except Exception as error:
            self._orders.put(error)
