"""The arguments of `finetune`."""

from dataclasses import MISSING, dataclass
from pathlib import Path

from mlm_pretrain.common import UserError
from mlm_pretrain.config.fields import Group, setting


@dataclass(frozen=True, kw_only=True)
class TaskSettings(Group):
    """Texts or pairs with labels, or sentences with entities."""

    train: Path = setting(MISSING, "the examples to learn from", metavar="FILE")
    test: Path | None = setting(None, "the examples to score on (default: parts of --train)", metavar="FILE")
    text_field: str | None = setting(
        None, "the column with the text, if the files leave a doubt; A,B is a pair", metavar="NAME_OR_NUMBER"
    )
    label_field: str | None = setting(
        None, "the same for the label or the tags; A,B,C are classes with 0 and 1", metavar="NAME_OR_NUMBER"
    )
    label_separator: str | None = setting(None, "what stands between a text's several labels, or none", metavar="MARK")
    encoding: str | None = setting(None, "of both files (default: detected)", metavar="NAME")


@dataclass(frozen=True, kw_only=True)
class TuningSettings(Group):
    """How each model is fine-tuned."""

    lr: float | None = setting(None, "the peak learning rate (default: by the model's size)", above=0)
    epochs: int | None = setting(None, "passes over --train (default: by its size)", least=1)
    batch_size: int = setting(16, "examples in a step", least=1)


@dataclass(frozen=True, kw_only=True)
class TeachingSettings(Group):
    """Text without labels, from which the last model learns too."""

    unlabelled: tuple[Path, ...] = setting((), "files, folders or globs, as for train; repeatable", metavar="PATH")
    teacher: str | None = setting(
        None, "a larger model that labels that text (default: the model itself)", metavar="MODEL", maybe_path=True
    )
    max_minutes: float = setting(30.0, "a bound on the time that is spent on that text", above=0)


@dataclass(frozen=True, kw_only=True)
class Finetune(TaskSettings, TeachingSettings, TuningSettings):
    """Fine-tune models on your task, and say whether they differ by more than noise."""

    models: tuple[str, ...] = setting(
        MISSING,
        "hub names, model folders or runs; a run alone is compared with the model that it began from",
        positional=True,
        metavar="MODEL",
    )
    seeds: int = setting(3, "how many times to fine-tune each model", least=1)
    save: Path | None = setting(None, "a new or empty folder for the last model's first seed", metavar="DIR")
    device: str = setting("auto", "auto, cpu, cuda or cuda:N")
    mistakes: Path | None = setting(
        None, "the file to list them in (default: mistakes.txt, or DIR-mistakes.txt with --save)", metavar="FILE"
    )
    json: bool = setting(False, "print JSON")

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.teacher and not self.unlabelled:
            raise UserError("--teacher needs text to label. Give --unlabelled, or leave it out.")
        if self.save and self.mistakes_file.resolve().is_relative_to(self.save.resolve()):
            raise UserError(
                "--mistakes has your texts, which must not ship with the model. Name a file outside --save."
            )
        if self.mistakes_file.resolve() in {
            path.resolve() for path in (self.train, self.test, *self.unlabelled) if path
        }:
            raise UserError(f"the mistakes would overwrite {self.mistakes_file}. Give --mistakes another file.")

    @property
    def mistakes_file(self) -> Path:
        return self.mistakes or Path(f"{self.save.resolve()}-mistakes.txt" if self.save else "mistakes.txt")
