"""Read a shard's records, and check all of them before any is trained."""

import hashlib
import re
import struct
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from mlm_pretrain.common import BadShard, files
from mlm_pretrain.common.worker_process import Cancelled as Cancelled
from mlm_pretrain.spool import safe_pickle
from mlm_pretrain.spool.format import DATA, INDEX, ONE_FILE, Manifest, data_suffixes, part
from mlm_pretrain.spool.stores import COPY_AGAIN, open_store
from mlm_pretrain.text.model_kinds import KINDS, MLM, ModelKind
from mlm_pretrain.text.records import Expected, Ids, StoredRecord

_OTHER_TOKENIZER = "Was it produced with another tokenizer? Give both programs the same one."
_PAIRS = re.compile("(1,2,(3,)?)+")
_IGNORED_LABEL = -100  # transformers' way to write "no label"


@dataclass
class Contents:
    """What the full check of a shard found."""

    sha256: str
    records: int = 0
    labelled_records: int = 0
    tokens: int = 0
    labels: int = 0
    longest: int = 0


class Shard:
    """A whole shard: making one raises BadShard unless the manifest, the index and the data's length agree.

    While it is closed, it can be sent to another process.
    """

    def __init__(self, stem: Path, expected: Expected | None = None) -> None:
        self.stem = stem
        self._expected = expected
        self._checked = False
        with _readable():
            files.with_retries(self._open)

    def _open(self) -> None:
        stem = self.stem
        self.manifest = Manifest.read(stem)
        present = {stem.name + suffix for suffix in (DATA, INDEX, *ONE_FILE) if part(stem, suffix).is_file()}
        self._suffixes = data_suffixes(present, stem.name)
        if not self._suffixes:
            raise BadShard(f"{stem.name}{DATA} or {stem.name}{INDEX} is missing. Copy all the shard's files.")
        self._store = open_store(stem, self._suffixes, len(self))
        for suffix in self._suffixes:
            size = part(stem, suffix).stat().st_size
            if (promised := self.manifest.sizes.get(suffix, size)) != size:
                raise BadShard(f"{stem.name}{suffix} has {size} bytes, not {promised!r:.30}. {COPY_AGAIN}")

    @property
    def objective(self) -> ModelKind:
        return KINDS.get(self._expected.objective if self._expected else self.manifest.objective or "", MLM)

    def __len__(self) -> int:
        return self.manifest.samples_num

    def __getitem__(self, index: int) -> StoredRecord:
        if not 0 <= index < len(self):
            raise IndexError(index)
        try:
            return self._parse(safe_pickle.load(files.with_retries(lambda: self._read(index)), screened=self._checked))
        except BadShard as error:
            raise BadShard(f"record {index} {error}") from None

    def close(self) -> None:
        self._store.close()

    def check(self, cancelled: Callable[[], bool] = lambda: False) -> Contents:
        """Read every record, and raise BadShard at the first thing that could not be trained."""
        self._check_manifest()
        with _readable(), closing(self):
            contents = Contents(files.with_retries(self._checksum))
            for index in range(len(self)):
                if cancelled():
                    raise Cancelled
                ids, labels, *_ = self[index]
                self._check_record(index, ids, labels)
                contents.records += 1
                contents.tokens += len(ids)
                contents.longest = max(contents.longest, len(ids))
                if labels is not None:
                    contents.labelled_records += 1
                    contents.labels += int(np.count_nonzero(labels))
                elif self.objective.bare_records:  # Each token but the first is a label, though none is stored.
                    contents.labels += len(ids) - 1
        self._checked = True
        return contents

    def _read(self, index: int) -> bytes:
        try:
            return self._store.read(index)
        except OSError:
            self.close()  # A stale handle stays stale.
            raise

    def _parse(self, value: object) -> StoredRecord:
        if not isinstance(value, dict) or (ids := _integers(value, "input_ids")) is None or not len(ids):
            raise BadShard("is not a dictionary with at least one id in input_ids. See docs/shard-format.md.")
        labels, word_starts = _integers(value, "masked_lm_labels", len(ids)), _integers(value, "word_starts", len(ids))
        if self.objective.bare_records:
            if labels is not None:
                raise BadShard(
                    f"has masked_lm_labels, which the objective {self.objective.name!r} has no use for. Give the shard "
                    f"to another run, or produce it again with --objective {self.objective.name}."
                )
            return StoredRecord(ids, None, None)
        # Without a model the pad id is a guess: BERT's is 0 and RoBERTa's is 1, and neither ends a real sequence.
        real = ids != (self._expected.pad_id if self._expected else int(ids[-1] == 1))
        if labels is not None:
            labels[labels == _IGNORED_LABEL] = 0
            real |= labels != 0
        real[0] = True
        end = len(ids) - int(real[::-1].argmax())
        labels, word_starts = (None if column is None else column[:end] for column in (labels, word_starts))
        starts = _sequence_starts(value, end)
        return StoredRecord(ids[:end], labels, word_starts, starts, _roles(value, starts))

    def _check_manifest(self) -> None:
        if (expected := self._expected) is None:
            return
        if self.manifest.objective not in (None, expected.objective):
            raise BadShard(
                f"it was produced for the objective {self.manifest.objective!r:.30}, but this run's is "
                f"{expected.objective!r}. Give it to another run, or produce it again with --objective "
                f"{expected.objective}."
            )
        if (fingerprint := self.manifest.tokenizer_fingerprint) not in (None, expected.tokenizer_fingerprint):
            raise BadShard(
                f"its tokenizer's fingerprint is {fingerprint!s:.80}, but the model's is "
                f"{expected.tokenizer_fingerprint}. {_OTHER_TOKENIZER}"
            )

    def _checksum(self) -> str:
        """The data file's SHA-256, once every checksum in the manifest has held."""
        found = {}
        for suffix in self._suffixes:
            with part(self.stem, suffix).open("rb") as file:
                found[suffix] = hashlib.file_digest(file, "sha256").hexdigest()
            if self.manifest.sha256.get(suffix, found[suffix]) != found[suffix]:
                raise BadShard(
                    f"{self.stem.name}{suffix} was altered: its checksum is not the manifest's. {COPY_AGAIN}"
                )
        return found[self._suffixes[0]]

    def _check_record(self, index: int, ids: Ids, labels: Ids | None) -> None:
        expected = self._expected
        for noun, column in (("id", ids), ("label", labels)):
            if column is None:
                continue
            if (lowest := column.min()) < 0:
                raise BadShard(f"record {index} has the negative {noun} {lowest}. Correct the program that wrote it.")
            if expected and (highest := column.max()) >= expected.vocab_size:
                raise BadShard(
                    f"record {index} has {noun} {highest}, but the model's vocabulary has {expected.vocab_size}. "
                    + _OTHER_TOKENIZER
                )
        if expected and len(ids) > expected.max_length:
            raise BadShard(
                f"record {index} has {len(ids)} tokens, but the model has {expected.max_length} positions. "
                f"Produce it again with --max-length {expected.max_length}."
            )


def _sequence_starts(record: dict[str, object], length: int) -> Ids | None:
    if (starts := _integers(record, "sequence_starts")) is None or not len(starts):
        return None
    if starts[0] < 2 or starts[-1] >= length or (starts[1:] <= starts[:-1]).any():
        raise BadShard("has sequence_starts that are not rising positions of its texts. See docs/shard-format.md.")
    return starts


def _roles(record: dict[str, object], starts: Ids | None) -> Ids | None:
    if (roles := _integers(record, "roles")) is None or not len(roles):
        return None
    if starts is None or len(roles) != len(starts) + 1 or not _PAIRS.fullmatch(",".join(map(str, roles)) + ","):
        raise BadShard("has roles that are not 1, 2 and perhaps 3 for each pair's sequences. See docs/shard-format.md.")
    return roles


def _integers(record: dict[str, object], key: str, length: int | None = None) -> Ids | None:
    value = record.get(key)
    if value is None:
        return None
    if isinstance(value, safe_pickle.Array) and value.values.ndim == 1 and value.values.dtype.kind in "biu":
        column = value.values.astype(np.int64)
    else:
        try:
            if not isinstance(value, list | tuple):
                raise TypeError
            column = np.empty(len(value), np.int64)
            struct.pack_into(f"{len(value)}q", column.data, 0, *value)  # Unlike np.array, it takes only integers.
        except (TypeError, struct.error):
            raise BadShard(f"has {key} that are not a flat list of integers. See docs/shard-format.md.") from None
    if length not in (None, len(column)):
        raise BadShard(f"has {length} input_ids but {len(column)} {key}. Both must have the same length.")
    return column


@contextmanager
def _readable() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        name = Path(error.filename).name if error.filename else "it"
        raise BadShard(f"{name} cannot be read ({error.strerror}). Check the file and its permissions.") from None
