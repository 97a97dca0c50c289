"""The trainer's settings, in the groups that its parts receive."""

import re
from collections.abc import Mapping
from dataclasses import InitVar, dataclass
from functools import update_wrapper
from pathlib import Path
from types import MappingProxyType
from typing import Any, Literal, Self

from mlm_pretrain.common import UserError, user_path
from mlm_pretrain.config.families import ObjectiveName
from mlm_pretrain.config.fields import Group, Lowercase, fields_of, setting
from mlm_pretrain.config.produce import Document, Format

REPLAY = 0.5
SET_LENGTH = 125_000  # steps, without --continual
# Under --grad-accum auto, a step has a 250th of the records so far, within these bounds.
FIRST_STEP, FULL_STEP, GROWTH_STEPS = 8, 112, 250

_DECAYING = ("linear", "cosine", "wsd")
_STOCK = {"continual": False, "grad_accum": 16}


def _seconds(default: float | None, help: str) -> Any:
    return setting(default, help, metavar="SECONDS", least=0)


def split_name(text: str) -> tuple[str, Path]:
    """NAME=PATH, or a PATH that gives its own name."""
    if (named := re.fullmatch(r"([^/=]+)=(.+)", text)) and not Path(text).exists():
        return named[1], user_path(named[2])
    return Path(text).absolute().stem.replace("=", "_"), user_path(text)


def names_a_descriptor(path: Path | str) -> bool:
    """Whether it is standard input or a shell's `<(...)`. Unlike a named pipe, no other process can open those."""
    return str(path) in ("-", "/dev/stdin") or str(path).startswith(("/dev/fd/", "/proc/self/fd/"))


def rebase_sets(base: Path, sets: tuple[str, ...]) -> tuple[str, ...]:
    return tuple(f"{name}={base / path}" for name, path in map(split_name, sets))


@dataclass(frozen=True, kw_only=True)
class InputSettings(Group):
    """For the producer that is started for an INPUT. What is left open is as in mlm-produce, or in [produce]."""

    inputs: tuple[Path, ...] = setting(
        (), "text to train on: files, folders or globs", positional=True, metavar="INPUT"
    )
    watch: bool = setting(False, "stay when the text is trained, and take new text as it comes")
    again: bool = setting(False, "take all the text again, and not only what is new")
    text_field: str | None = setting(
        None, "the field or column with the text (default: text)", metavar="NAME", clearable=True
    )
    pair_fields: str | None = setting(
        None,
        "the fields of a pair, or none (default: by their names, for an embedding model)",
        metavar="A,B[,NEGATIVE]",
    )
    format: Format | None = setting(
        None, "the format of the inputs (default: from each file's name and contents)", clearable=True
    )
    encoding: str | None = setting(
        None, "for files with no byte-order mark (default: detected)", metavar="NAME", clearable=True
    )
    document: Document | None = setting(
        None, "what one document is in plain text (default: from each file)", clearable=True
    )
    keep_out: tuple[Path, ...] = setting(
        (), "drop documents that overlap this test file; repeatable", metavar="FILE", clearable=True
    )
    clean: bool | None = setting(None, "drop copies and junk (default: on)")
    config_file: Path | None = setting(None, "the file of --config, for its [produce]", flag=False)


@dataclass(frozen=True, kw_only=True)
class ModelSettings(Group):
    """What a new run starts from."""

    model: str = setting(
        "",
        "a hub name or NAME@REVISION, a model or run folder, a config file, or tiny, mini, base or large",
        maybe_path=True,
    )
    # Any file of objectives/ may be named, which only the trainer can tell. --help lists the plain ones.
    objective: ObjectiveName | Literal["embedding"] | str | None = setting(
        None, "predict masked tokens or the next token, or improve vectors (default: the model's, and mlm for a size)"
    )
    teacher: str | None = setting(
        None,
        "an embedding model to learn from; an embedding model also takes a cross-encoder",
        metavar="MODEL",
        maybe_path=True,
    )
    tokenizer: str | None = setting(
        None, "the tokenizer, if it is not the model's own", metavar="NAME_OR_PATH", maybe_path=True
    )
    lowercase: Lowercase = setting(
        "auto",
        "lowercase text, as the producer does; --lowercase=auto also where the tokenizer does not, "
        "if its vocabulary has no capitals",
    )
    weights: Path | None = setting(None, "start from these weights, such as the stock bert_model.ckpt", metavar="FILE")
    from_scratch: bool = setting(False, "take the model's shape and tokenizer, but not its weights")
    max_length: int = setting(512, "the positions of a new model, and the length of evaluation records", least=3)


@dataclass(frozen=True, kw_only=True)
class OptimizingSettings(Group):
    """The steps, and the learning rate of each."""

    recipe: Literal["default", "stock", "fast"] = setting("default", "the optimizer, and the defaults that suit it")
    continual: bool = setting(
        True,
        "replay, averaged weights and no last step; --no-continual is for a run of a set length "
        "(default: on, except with --recipe stock)",
    )
    max_steps: int | None = setting(
        None,
        f"optimizer steps in the whole run (default: none, or {SET_LENGTH} with --no-continual)",
        least=1,
        clearable=True,
    )
    batch_size: int = setting(7, "records in a micro-batch, where --micro-batch-tokens does not choose", least=1)
    grad_accum: int | Literal["auto"] = setting(
        "auto",
        f"micro-batches in a step; auto grows a step from {FIRST_STEP} to {FULL_STEP} records as the run gets longer",
        metavar="N|auto",
        least=1,
    )
    lr: float | None = setting(None, "the peak learning rate (default: the recipe's)", least=0)
    schedule: Literal["linear", "cosine", "constant", "wsd", "cosine-restarts", "growing"] | None = setting(
        None,
        "the rate after warm-up; wsd is constant, then a linear decay; growing rises with a step's records "
        "(default: the recipe's)",
    )
    warmup_steps: int | None = setting(None, "steps of linear warm-up (default: the recipe's)", least=0)
    decay_steps: int | None = setting(None, "steps of wsd's final decay (default: the recipe's)", least=0)
    restart_steps: int = setting(1000, "the first period of cosine-restarts", least=1)
    restart_multiplier: int = setting(1, "how many times longer each period is than the one before", least=1)
    restart_floor: float = setting(0.0, "the learning rate that each period decays to", least=0)
    weight_decay: float = setting(0.01, "weight decay, for all but biases and norms", least=0)
    dropout: float | None = setting(
        None, "all dropout rates (default: the recipe's or the model's)", least=0, below=1, clearable=True
    )
    freeze: int | Literal["embeddings"] | None = setting(
        None,
        "hold the embeddings still, or those and the lowest N layers",
        metavar="embeddings|N",
        least=1,
        clearable=True,
    )
    mask_rate: float | None = setting(
        None, "the share of tokens to mask in records without labels (default: the recipe's)", above=0, below=1
    )
    seed: int = setting(0, "decides new weights, the order of data, masks and dropout", least=0, below=2**63)
    steps_per_epoch: int = setting(625, "what callbacks see as an epoch", least=1)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.max_steps is None and not self.continual:
            object.__setattr__(self, "max_steps", SET_LENGTH)
        if self.schedule == "cosine-restarts" and self.lr is not None and self.restart_floor > self.lr:
            raise UserError(f"--restart-floor {self.restart_floor:g} is above the peak rate of {self.lr:g}. Lower it.")
        if self.max_steps is None and self.schedule in _DECAYING:
            raise UserError(
                f"--schedule {self.schedule} decays until the last step, and --continual has none. "
                "Give --max-steps, or --schedule constant."
            )

    @property
    def step_size(self) -> int:
        """The records in one optimizer step, once it has stopped growing."""
        return FULL_STEP if self.grad_accum == "auto" else self.batch_size * self.grad_accum

    def step_size_at(self, position: int) -> int:
        """The records in a step, after so many. A small corpus needs small steps to make enough of them."""
        grown = max(FIRST_STEP, position // GROWTH_STEPS)
        return min(grown, FULL_STEP) if self.grad_accum == "auto" else self.step_size

    @property
    def step_in_words(self) -> str:
        return f"{FIRST_STEP} to {FULL_STEP}" if self.grad_accum == "auto" else f"{self.batch_size} × {self.grad_accum}"


@dataclass(frozen=True, kw_only=True)
class BudgetSettings(Group):
    """When to end, on a finished model. Each counts over all of a run's starts."""

    max_hours: float | None = setting(
        None, "hours that the trainer may run, its waits for data included", above=0, clearable=True
    )
    max_tokens: int | None = setting(None, "tokens to train on, replayed ones included", least=1, clearable=True)
    patience: int | None = setting(
        None, "end after this many evaluations in a row with no new best", least=1, clearable=True
    )


@dataclass(frozen=True, kw_only=True)
class StreamSettings(Group):
    """What each step has besides new records, against forgetting."""

    replay: float | None = setting(
        None,
        f"the share of a step that repeats earlier records (default: {REPLAY} with --continual, else 0)",
        metavar="SHARE",
        least=0,
        below=1,
    )
    anchor: Path | None = setting(
        None,
        "general text or shards to mix into every step, so that the model keeps what it knew",
        metavar="PATH",
        clearable=True,
    )


@dataclass(frozen=True, kw_only=True)
class DeviceSettings(Group):
    """Where and how a step is computed."""

    device: str = setting("auto", "auto, cpu, cuda or cuda:N")
    gpus: int | Literal["all"] = setting(1, "share each step among this many GPUs", metavar="N|all", least=1)
    collective_timeout: float = setting(600.0, "give up on a rank that is this late", metavar="SECONDS", above=0)
    precision: Literal["auto", "fp32", "bf16", "fp16"] = setting("auto", "auto is bf16 where the device has it")
    micro_batch_tokens: int | Literal["auto"] | None = setting(
        "auto",
        "cut the same step by tokens; auto is what is fastest on the device, and none is by --batch-size",
        metavar="N|auto|none",
        least=1,
        clearable=True,
    )
    compile: bool = setting(False, "compile the model with torch.compile")
    activation_checkpointing: bool = setting(False, "recompute each layer in the backward pass, to save memory")


@dataclass(frozen=True, kw_only=True)
class CheckpointSettings(Group):
    """When checkpoints are taken, and which are kept."""

    out: Path = setting(Path("runs/pretrain"), "the run folder, for checkpoints, metrics and the ledger", metavar="DIR")
    checkpoint_every_steps: int = setting(625, "take a checkpoint at least this often", least=1)
    checkpoint_min_seconds: float = _seconds(300.0, "shards and new bests within this time may share a checkpoint")
    keep_checkpoints: int = setting(3, "how many of the newest checkpoints to keep", least=1)
    milestone_steps: int = setting(10_000, "keep the weights of every Nth step for good", least=1)


@dataclass(frozen=True, kw_only=True)
class EvaluationSettings(Group):
    """Watching the model learn."""

    eval_data: tuple[str, ...] = setting(
        (),
        "held-out text or shards; repeat it for more sets, of which the first decides RUN/best",
        metavar="[NAME=]PATH",
        rebase=rebase_sets,
        clearable=True,
    )
    eval_every_steps: int = setting(625, "how often to evaluate", least=1)
    sample_prompt: tuple[str, ...] = setting(
        (), "a text that a causal model continues in the log; repeat it for more", metavar="TEXT", clearable=True
    )
    sample_every_steps: int = setting(625, "how often to continue the prompts", least=1)
    tensorboard: bool = setting(False, "also write TensorBoard events, to RUN/tensorboard")
    notify: str | None = setting(
        None, "a shell command that gets each fault, and the end, as JSON on standard input", metavar="COMMAND"
    )


@dataclass(frozen=True, kw_only=True)
class SteeringSettings(Group):
    """Your task, whose score then decides RUN/best, the verdict and when to rest."""

    task: Path | None = setting(
        None, "labelled examples as for `finetune`, or queries with their passages", metavar="PATH", clearable=True
    )
    task_text_field: str | None = setting(
        None, "its column of text, if it leaves a doubt; A,B is a pair", metavar="NAME_OR_NUMBER", clearable=True
    )
    label_field: str | None = setting(
        None, "the same for the label or the tags", metavar="NAME_OR_NUMBER", clearable=True
    )
    label_separator: str | None = setting(None, "what stands between a text's several labels, or none", metavar="MARK")


@dataclass(frozen=True, kw_only=True)
class SpoolSettings(Group):
    """Waiting for shards, and what becomes of them."""

    spool: Path = setting(None, "the folder that shards arrive in (default: RUN/spool, for an INPUT)", metavar="DIR")
    keep_shards: bool = setting(False, "move trained shards to the spool's .archive folder instead of deleting them")
    screen: bool | None = setting(None, "quarantine shards that are not language (default: with --continual)")
    settle_seconds: float = _seconds(60.0, "quarantine an incomplete shard that stays unchanged this long")
    flush_seconds: float = _seconds(60.0, "after waiting this long, train the leftover records as a short step")
    poll_seconds: float = setting(5.0, "how often to look at a spool that sends no events", metavar="SECONDS", above=0)
    exit_when_idle: float | None = _seconds(
        None, "stop after resting this long (default: never, or at once with an INPUT)"
    )


@dataclass(frozen=True, kw_only=True)
class TrainConfig(
    InputSettings,
    ModelSettings,
    OptimizingSettings,
    BudgetSettings,
    StreamSettings,
    DeviceSettings,
    CheckpointSettings,
    EvaluationSettings,
    SteeringSettings,
    SpoolSettings,
):
    """Train a model on text, or on the shards that arrive in a spool. The same command, run again, resumes."""

    everyday = ("inputs", "model", "task", "teacher", "out", "watch", "spool", "max_hours", "lr", "eval_data", "gpus")

    # The values that nobody chose. As an argument, it lets `dataclasses.replace` hand them on to its copy.
    _defaults: InitVar[Mapping[str, Any]] = MappingProxyType({})

    def __new__(cls, **passed: Any) -> Self:
        vars(config := super().__new__(cls))["_passed"] = set(passed)
        return config

    def __post_init__(self, _defaults: Mapping[str, Any]) -> None:
        values, fields = vars(self), fields_of(TrainConfig)
        chosen = {name for name in values.pop("_passed") if (name, values.get(name)) not in _defaults.items()}
        defaults = {name: field.default for name, field in fields.items() if name not in chosen}
        values |= defaults
        if self.recipe == "stock":
            values |= {name: value for name, value in _STOCK.items() if name in defaults}
        if self.schedule in _DECAYING and self.max_steps is None and "continual" in defaults:
            values["continual"] = False
        super().__post_init__()
        values["_defaults"] = {name: values[name] for name in defaults}

    @property
    def given(self) -> dict[str, Any]:
        """The settings that the user chose. For the others, a run that resumes keeps its own values."""
        return {name: getattr(self, name) for name in fields_of(TrainConfig) if name not in vars(self)["_defaults"]}


update_wrapper(TrainConfig.__new__, TrainConfig.__init__, assigned=())  # So that `inspect.signature` shows the fields.
