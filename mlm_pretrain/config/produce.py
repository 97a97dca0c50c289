"""The producer's settings, in the groups that its parts receive."""

import re
from dataclasses import MISSING, dataclass
from pathlib import Path
from typing import Literal

from mlm_pretrain.common import UserError
from mlm_pretrain.config.families import ObjectiveName
from mlm_pretrain.config.fields import Group, Lowercase, setting

Format = Literal[
    "text",
    "json",
    "jsonl",
    "csv",
    "tsv",
    "excel",
    "parquet",
    "arrow",
    "html",
    "xml",
    "mail",
    "subtitles",
    "conll",
    "tagged",
]
Document = Literal["file", "paragraph", "line"]
Passes = int | Literal["forever"]

USUAL_LENGTH = 512


@dataclass(frozen=True, kw_only=True)
class SourceConfig(Group):
    """One corpus of a mixture. What it does not say about reading comes from the producer's settings."""

    inputs: tuple[Path, ...] = setting(MISSING, "files, folders or globs", flag=False)
    weight: float = setting(MISSING, "its share of the tokens, relative to the other weights", above=0, flag=False)
    name: str | None = setting(None, "what the summary calls it (default: its inputs)")
    format: Format | None = setting(None, "as --format")
    document: Document | None = setting(None, "as --document")
    text_field: str | None = setting(None, "as --text-field")
    encoding: str | None = setting(None, "as --encoding")
    pair_fields: str | None = setting(None, "as --pair-fields")


@dataclass(frozen=True, kw_only=True)
class ReadingSettings(Group):
    """Where the text is, and what a document is."""

    inputs: tuple[Path, ...] = setting((), "files, folders, globs, or - for stdin", positional=True, metavar="INPUT")
    sources: tuple[SourceConfig, ...] = setting((), "the corpora of a mixture, with their weights", flag=False)
    format: Format | None = setting(None, "the format of the inputs (default: from each file's name and contents)")
    document: Document | None = setting(
        None, "what one document is in plain text (default: paragraph or line, from each file)"
    )
    text_field: str = setting(
        "text",
        "the field with the text, if there are several; a.b is a nested one, and 2 the second column",
        metavar="NAME",
    )
    encoding: str | None = setting(None, "for files with no byte-order mark (default: detected)", metavar="NAME")
    pair_fields: str | None = setting(
        None,
        "the fields of a pair, or none (default: by their names, for an embedding model)",
        metavar="A,B[,NEGATIVE]",
    )


@dataclass(frozen=True, kw_only=True)
class CleaningSettings(Group):
    """Which documents are left out."""

    deduplicate: bool = setting(False, "drop exact copies of a document, however short")
    clean: bool = setting(True, "drop copies, junk, and whatever overlaps held-out text (default: on)")
    keep_out: tuple[Path, ...] = setting((), "drop documents that overlap this test file; repeatable", metavar="FILE")
    held_out: float = setting(
        0.05, "set about this share of new text aside, for the trainer to score", metavar="SHARE", least=0, below=1
    )
    held_out_file: Path | None = setting(None, "add the whole share to this JSONL file instead", metavar="FILE")
    part: str = setting(
        "1/1", "take one of N parts of the corpus, and leave the rest to other producers", metavar="K/N"
    )

    @property
    def part_of(self) -> tuple[int, int]:
        """K and N of `--part`."""
        number, parts = self.part.split("/")
        return int(number), int(parts)

    @property
    def share_to_file(self) -> float:
        return self.held_out if self.held_out_file else 0.0

    @property
    def share_to_spool(self) -> float:
        return self.held_out - self.share_to_file


@dataclass(frozen=True, kw_only=True)
class TokenizerSettings(Group):
    """The tokenizer, and the objective that it is for."""

    model: str | None = setting(
        None, "the model that the records are for: a hub name, or a model or run folder", maybe_path=True
    )
    tokenizer: str | None = setting(
        None,
        "a hub name, a model or run folder, or a tokenizer's file (default: the model's)",
        metavar="NAME_OR_PATH",
        maybe_path=True,
    )
    objective: ObjectiveName | None = setting(
        None, "what the records are for (default: the objective of the model that has the tokenizer, or mlm)"
    )
    train_tokenizer: int | None = setting(
        None, "first train a tokenizer of this size into the folder --tokenizer, unless it has one", least=50
    )
    lowercase: Lowercase = setting(
        "auto", "lowercase text, as the trainer does; auto does if the tokenizer says so or has no capitals"
    )


@dataclass(frozen=True, kw_only=True)
class RecordSettings(Group):
    """How documents become records."""

    max_length: int | None = setting(
        None,
        f"tokens in a record, with the special ones (default: {USUAL_LENGTH}, or as many as the model takes if fewer)",
        least=3,
        most=2**17,
    )
    mask: Literal["whole-word", "token", "none"] = setting("whole-word", "none leaves masking to the trainer")
    whole_texts: bool = setting(True, "keep a text that fits a record whole, as a sequence of its own (default: on)")
    mask_rate: float = setting(0.15, "the share of tokens to mask", above=0, below=1)
    user_dictionary: Path | None = setting(None, "more Chinese words, one a line, as jieba takes them", metavar="FILE")
    seed: int = setting(0, "decides order and masks", least=0, below=2**63)


@dataclass(frozen=True, kw_only=True)
class PublishingSettings(Group):
    """The size of shards, and when to wait for the trainer."""

    spool: Path = setting(MISSING, "the folder to publish shards in", metavar="DIR")
    shard_records: int = setting(10_000, "the most records in a shard", least=1, most=5_000_000)
    shard_megabytes: float = setting(500.0, "the largest size of a shard", above=0)
    max_ready: int = setting(40, "pause while this many shards wait in the spool", least=1)
    min_free_gigabytes: float | None = setting(
        None, "pause while the spool's disk has less room than this (default: 5% of the disk, at most 2)", least=0
    )


@dataclass(frozen=True, kw_only=True)
class RunningSettings(Group):
    """How long the producer goes on, and from where."""

    passes: Passes = setting(
        1, "how often to publish each text; the trainer repeats it anyway", metavar="N|forever", least=1
    )
    again: bool = setting(False, "forget what this producer has produced, and start over")
    watch: bool = setting(False, "keep running, and take new files and appended lines as they come")
    quiet_seconds: float = setting(
        10.0, "with --watch, publish a partly filled shard after this long without new text", metavar="SECONDS", least=0
    )
    workers: int | None = setting(None, "processes that tokenize (default: half the cores, at most 4)", least=1)
    name: str | None = setting(None, "the name that progress is kept under (default: a hash of inputs and settings)")
    json: bool = setting(False, "print the summary as JSON")


@dataclass(frozen=True, kw_only=True)
class ProduceConfig(
    ReadingSettings, CleaningSettings, TokenizerSettings, RecordSettings, PublishingSettings, RunningSettings
):
    """Turn text into shards in a spool. The same command, run again, takes only what is new."""

    everyday = ("inputs", "spool", "model", "max_length", "text_field", "watch")

    def __post_init__(self) -> None:
        super().__post_init__()
        if not self.inputs and not self.sources:
            raise UserError("there is no INPUT. Name files, folders or globs, or list [[produce.sources]] in --config.")
        if self.train_tokenizer and not self.tokenizer:
            raise UserError("there is no --tokenizer. Give it the folder to save the new tokenizer in.")
        if not self.tokenizer and not self.model:
            raise UserError("there is no --model or --tokenizer. Give one a hub name or a model folder.")
        if self.held_out_file and not self.held_out:
            raise UserError("with --held-out 0, --held-out-file would stay empty. Give a share, such as 0.01.")
        if self.name is not None and not re.fullmatch(r"[\w-]{1,40}", self.name):
            raise UserError(f"--name {self.name!r} becomes part of file names. Use up to 40 letters, digits, - and _.")
        if not re.fullmatch(r"[0-9]+/[0-9]+", self.part) or not 1 <= self.part_of[0] <= self.part_of[1]:
            raise UserError(f"--part must be K/N with K from 1 to N, such as 2/3, not {self.part!r}.")
