"""The arguments of the commands other than `train`."""

from dataclasses import MISSING, dataclass
from pathlib import Path
from typing import Literal

from mlm_pretrain.common import UserError
from mlm_pretrain.config.families import ObjectiveName
from mlm_pretrain.config.fields import setting


@dataclass(frozen=True, kw_only=True)
class OnRun:
    out: Path = setting(MISSING, "the run folder, as --out named it", positional=True, metavar="RUN")


@dataclass(frozen=True, kw_only=True)
class OnRuns:
    out: tuple[Path, ...] = setting(
        MISSING, "the run folder, as --out named it, or several to see side by side", positional=True, metavar="RUN"
    )


@dataclass(frozen=True, kw_only=True)
class Demo:
    """See it all work in about two minutes, with nothing to download."""

    out: Path | None = setting(None, "a new folder to keep everything in (default: a temporary one)", metavar="DIR")


class Stop(OnRun):
    """Have a trainer finish its step, take a checkpoint and exit. Waits until it has."""


@dataclass(frozen=True, kw_only=True)
class Finish(OnRun):
    """End a run soon, with a short decay of the learning rate to zero. A --continual run needs none."""

    steps: int | None = setting(
        None, "the steps of the decay (default: a tenth of those so far, or none with --continual)", least=1
    )


@dataclass(frozen=True, kw_only=True)
class OnShards(OnRun):
    spool: Path | None = setting(None, "where the run's spool is now, if it has been moved", metavar="DIR")


class Release(OnShards):
    """Give a stopped run's shards back to the spool, and say how many records will repeat."""


@dataclass(frozen=True, kw_only=True)
class Rewind(OnShards):
    """Make an earlier checkpoint of a stopped run the newest, and say which shards that undoes."""

    to: int = setting(MISSING, "the step of one of the run's checkpoints", metavar="STEP", least=0)


@dataclass(frozen=True, kw_only=True)
class Status(OnRuns):
    """Say whether a run is alive, how it is learning, and whether it has enough data."""

    check: bool = setting(False, "exit 1 if it has crashed, stalled, diverged, filled its disk or stopped on an error")
    json: bool = setting(False, "print JSON")


@dataclass(frozen=True, kw_only=True)
class Report(OnRuns):
    """Draw a run's curves and shards in one HTML file, which works offline."""

    to: Path | None = setting(
        None, "the file to write, runs.html for several runs (default: RUN/report.html)", metavar="FILE.html"
    )


@dataclass(frozen=True, kw_only=True)
class Export(OnRun):
    """Write a run's checkpoint, or a model, as a clean folder to ship. The trainer may be running."""

    out: Path = setting(MISSING, "a run folder, or else a model folder or a hub name", positional=True, metavar="RUN")
    to: Path = setting(MISSING, "a new or empty folder", metavar="DIR")
    onnx: bool = setting(False, "also write model.onnx, which is checked in ONNX Runtime")
    checkpoint: int | Literal["latest", "best"] = setting(
        "latest", "which checkpoint or milestone", metavar="latest|best|STEP", least=0
    )
    blend: float = setting(
        0.0, "mix in this share of the weights that a --continual run began with", metavar="SHARE", least=0, most=1
    )
    bf16: bool = setting(False, "store the weights in bfloat16, at half the size")


@dataclass(frozen=True, kw_only=True)
class Extend:
    """Write a copy of a model that has more words or more positions. Continue pretraining from that copy."""

    model: str = setting(MISSING, "a hub name, a model folder or a run folder", positional=True)
    to: Path = setting(MISSING, "a new or empty folder", metavar="DIR")
    words: Path | None = setting(None, "words or phrases to add, one a line", metavar="FILE")
    encoding: str | None = setting(None, "of --words (default: detected)", metavar="NAME")
    corpus: Path | None = setting(
        None, "text or shards to choose words from, and to count the saved tokens on", metavar="PATH"
    )
    choose: int | None = setting(
        None, "the most words to choose from --corpus (default: 1000, or none with --words)", metavar="N", least=1
    )
    positions: int | None = setting(
        None, "the most tokens that the new model reads at once", metavar="N", least=3, most=2**20
    )

    def __post_init__(self) -> None:
        if not (self.words or self.corpus or self.positions):
            raise UserError("there is nothing to add. Give --words, --corpus or --positions.")
        if self.choose and not self.corpus:
            raise UserError("--choose needs --corpus, the text to choose words from.")


@dataclass(frozen=True, kw_only=True)
class Inspect:
    """Check shards as the trainer would, without training. Exits 2 if any is bad."""

    path: Path = setting(MISSING, "a spool, or a shard's stem or any of its files", positional=True)
    model: str | None = setting(None, "also check that they fit this model or run, named as for train")
    objective: ObjectiveName | None = setting(None, "as for train")
    tokenizer: str | None = setting(None, "as for train", metavar="NAME_OR_PATH")
    max_length: int = setting(512, "as for train", least=3)
    json: bool = setting(False, "print JSON")


@dataclass(frozen=True, kw_only=True)
class Eval:
    """Score a model on held-out text, on retrieval, or on its task. The scores of two models can be compared."""

    model: str = setting(MISSING, "a hub name, a model folder or a run folder", positional=True)
    data: Path = setting(MISSING, "text, shards, a test of retrieval, or a classifier's examples", metavar="PATH")
    text_field: str | None = setting(None, "of a table of queries or examples; A,B is a pair", metavar="NAME_OR_NUMBER")
    label_field: str | None = setting(None, "of the examples, for a classifier or a tagger", metavar="NAME_OR_NUMBER")
    encoding: str | None = setting(None, "of the same (default: detected)", metavar="NAME")
    max_length: int = setting(512, "the length of the records that text is cut into", least=3)
    device: str = setting("auto", "auto, cpu, cuda or cuda:N")
    json: bool = setting(False, "print JSON")


@dataclass(frozen=True, kw_only=True)
class FillMask:
    """Show what a model predicts for each [MASK] in a text."""

    model: str = setting(MISSING, "a hub name, a model folder or a run folder", positional=True)
    text: str = setting(MISSING, "a text with [MASK] in it", positional=True)
    top_k: int = setting(5, "predictions for each mask", least=1)
    json: bool = setting(False, "print JSON")
