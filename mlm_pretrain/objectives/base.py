"""All that the trainer asks of an objective."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import torch
from torch.nn import ModuleDict, Parameter

from mlm_pretrain.models.batch import Batch
from mlm_pretrain.models.forward import Forward
from mlm_pretrain.models.model import Model
from mlm_pretrain.objectives.step_pass import StepPass
from mlm_pretrain.run.folder import RunFolder
from mlm_pretrain.run.metric import LOSS, DivergenceLimits, Metric
from mlm_pretrain.stream.replay_buffer import ReplayBuffer
from mlm_pretrain.text.model_kinds import ModelKind
from mlm_pretrain.text.records import MakeExample, Record, StoredRecord, fixed_random


@dataclass(frozen=True, kw_only=True)
class ObjectiveSettings:
    """The settings in config/train.py that objectives may read. The defaults are for scoring a model outside a run."""

    objective: str | None = None
    teacher: str | None = None
    mask_rate: float | None = None
    seed: int = 0


class Tether(NamedTuple):
    """Weights that make up a fixed share of the EMA, and so of every checkpoint's model."""

    weights: Mapping[str, torch.Tensor]
    share: float


class Objective(ABC):
    """A model with a loss to train it by, and a score to judge it by.

    Each label of an example is one term of the loss, and a step's loss is the mean of its terms.
    """

    kinds: ClassVar[tuple[ModelKind, ...]]  # the models that it can train
    metric: ClassVar[Metric] = LOSS  # decides `best`, repeats, patience, the verdict and divergence
    guarded_by_loss: ClassVar[bool] = False  # whether divergence goes by the loss all the same
    terms: ClassVar[tuple[str, ...]] = ()  # further keys in the metrics, for which see `StepPass.record`
    spans_step: ClassVar[bool] = False  # whether `backward` calls `StepPass.gather`
    needs_sample: ClassVar[bool] = False  # whether `begin` must get a replay buffer, even under --replay 0
    must_beat_first: ClassVar[bool] = False  # whether a run that does not is taken back to its first model
    word_rate: ClassVar[float] = 1.0  # how many times the learning rate the word embeddings get

    def __init__(self, model: Model, settings: ObjectiveSettings) -> None:
        """A subclass puts what it trains besides the model, such as a projection, into `extras`.

        Extras are optimized, averaged and checkpointed like the model's weights, but are no part of the saved model.
        """
        self.model, self.settings, self.extras = model, settings, ModuleDict()
        self.tether: Tether | None = None

    def open(self, run: RunFolder, *, is_new: bool) -> None:  # noqa: B027
        """Load what `with_targets` needs. Of a run's objectives, only the one that rank 0 trains is opened."""

    def begin(self, sample: ReplayBuffer | None, dtype: torch.dtype) -> None:  # noqa: B027
        """For an opened objective on its device, before the first step and after each rollback."""

    def move_to(self, device: torch.device) -> None:
        self.model.move_to(device)
        self.extras.to(device)

    def parameters(self) -> dict[str, Parameter]:
        return dict((*self.model.network.named_parameters(), *self.extras.named_parameters("extras")))

    @abstractmethod
    def example_maker(self) -> MakeExample:
        """The function from a stored record to a training example: masking, cropping, or splitting into texts.

        It is pickled and sent to a worker process, which starts quickest if the function's module imports no torch.
        """

    def with_targets(self, examples: list[Record]) -> list[Record]:
        """A step's examples with their `targets`, where those take torch. Rank 0 calls it on the loader's thread."""
        return examples

    def held_out_examples(self, stored: Sequence[StoredRecord], *, enlarge: bool) -> list[Record]:
        """Examples that follow from the records alone. With `enlarge`, a small set may be made less noisy."""
        make = self.example_maker()
        return [make(record, fixed_random(record)) for record in stored]

    def watched_examples(self, examples: Sequence[Record]) -> Sequence[Record]:
        """What the divergence monitor scores in place of a few training examples, which have lost their `targets`."""
        return examples

    @abstractmethod
    def backward(self, step: StepPass) -> None:
        """Add the gradient of `step.weight` times the summed loss to the parameters', and `step.record` the losses."""

    @abstractmethod
    def score(self, forward: Forward, batches: Iterable[Batch]) -> dict[str, Any]:
        """A line of eval.jsonl: the mean `loss`, its `labels` and any other figures.

        If `metric` is not the loss, it also has that metric's `score`, and the `noise` within which two are alike.
        """

    @abstractmethod
    def divergence_limits(self, examples: Sequence[Record]) -> DivergenceLimits:
        """For the score of a few training examples."""
