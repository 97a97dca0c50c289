"""The sources that the settings describe, and the files that they have now."""

import dataclasses
import fnmatch
import functools
import glob
import hashlib
import math
import os
import shutil
import stat
import tempfile
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO, NamedTuple

from mlm_pretrain.common import UserError, log, user_path
from mlm_pretrain.config.produce import ReadingSettings, SourceConfig
from mlm_pretrain.formats import encodings, pairs
from mlm_pretrain.formats.detection import before_rotation, is_numbered
from mlm_pretrain.formats.rows import Reading
from mlm_pretrain.formats.streams import UNFINISHED_SUFFIXES, Stream
from producer.sources import not_text, remote

STDIN = Path("-")


class Signature(NamedTuple):
    """Changes whenever a file does."""

    inode: int
    size: int
    modified: int

    @classmethod
    def of(cls, status: os.stat_result) -> "Signature":
        return cls(status.st_ino, status.st_size, status.st_mtime_ns)

    @property
    def version(self) -> str:
        """What of it a copy with `cp -a` keeps."""
        return f"{self.size} {self.modified}"


@dataclasses.dataclass(eq=False)
class Source:
    """The inputs that share a weight. Outside a mixture there is one."""

    name: str
    inputs: tuple[Path, ...]
    reading: Reading
    weight: float
    excluded: frozenset[Path]  # What the producer itself writes must not come back as input.
    copies: dict[Path, BinaryIO] = dataclasses.field(default_factory=dict)  # of pipes
    left_out: set[Path] = dataclasses.field(default_factory=set)  # the folders of runs, spools and models among them
    began: float = math.inf  # when its producer first ran
    # A watcher's listing, and what it could not read. It spares each pass the scan.
    watched: Callable[[], tuple[dict[Path, Signature], dict[Path, OSError]]] | None = None

    @property
    def key(self) -> str:
        """Its name in the state. A name may come from a path that is not valid Unicode."""
        return ascii(self.name)[1:-1]

    @property
    def seed(self) -> int:
        return int.from_bytes(hashlib.sha256(ascii(self.name).encode()).digest()[:4])

    @property
    def pipes(self) -> list[Path]:
        return [path for path in self.inputs if is_pipe(path)]

    @property
    def local(self) -> list[Path]:
        return [path for path in self.inputs if not is_pipe(path) and not remote.is_url(path)]

    @property
    def only_pipes(self) -> bool:
        return len(self.pipes) == len(self.inputs)

    @property
    def live_pipes(self) -> list[Path]:
        """Those whose text is gone once it is read."""
        return [] if self.copies or (self.pipes == [STDIN] and os.path.isfile(0)) else self.pipes

    def files(self, unreadable: Callable[[Path, OSError], None] = lambda *_: None) -> dict[Path, Signature]:
        if not self.watched:
            return self.scan(unreadable)
        found, errors = self.watched()
        for path, error in errors.items():
            unreadable(path, error)
        return found

    def scan(self, unreadable: Callable[[Path, OSError], None]) -> dict[Path, Signature]:
        """Each regular file once, however many names it has, sorted by path."""
        found: dict[object, tuple[Path, Signature]] = {}
        folders: set[tuple[int, int]] = set()
        own = {(status.st_dev, status.st_ino) for status in map(os.stat, filter(os.path.exists, self.excluded))}
        waiting = [match for path in self.local for match in _matches(path, self.excluded)]
        waiting += self._rotated(waiting)
        while waiting:
            path = waiting.pop()
            try:
                status = os.stat(path)
                identity = status.st_dev, status.st_ino
                is_test = path not in self.inputs and not_text.is_of_a_retrieval_test(path)
                if identity in own or is_test or not_text.is_of_a_shard(path):  # A link may lead to what is its own.
                    continue
                if stat.S_ISREG(status.st_mode):
                    entry = path, Signature.of(status)
                    found[identity] = min(entry, found[identity]) if identity in found else entry
                elif stat.S_ISDIR(status.st_mode) and identity not in folders:
                    folders.add(identity)
                    waiting += self._inputs_in(path)
            except OSError as error:
                unreadable(Path(error.filename), error)
        for url in filter(remote.is_url, self.inputs):
            try:
                found |= {path: (path, Signature(0, *facts)) for path, *facts in remote.files(url, is_input)}
            except OSError as error:
                unreadable(url, error)
        return dict(sorted(found.values(), key=lambda entry: entry[0].parts))

    def _rotated(self, named: list[Path]) -> list[Path]:
        """What rotation has made of these logs since the producer began, which has the lines that it has not read."""
        logs, found = {(path.parent, path.name.lower()) for path in [*self.local, *named]}, []
        for folder in {path.parent for path in [*self.local, *named] if not os.path.isdir(path)}:
            with suppress(OSError):
                for name in os.listdir(folder):
                    is_rotated = (folder, before_rotation(name)) in logs and is_numbered(name)
                    with suppress(OSError):
                        if is_rotated and (path := folder / name).is_file() and path.stat().st_mtime >= self.began:
                            found.append(path)
        return found

    def _inputs_in(self, folder: Path) -> list[Path]:
        names = os.listdir(folder)  # First, or a run that begins now could be listed before it is known as one.
        if kind := not_text.kind_of(folder, is_named=folder in self.inputs):
            if folder not in self.left_out:
                self.left_out.add(folder)
                log.info("%s is %s, so it is not taken as text", folder, kind)
            return []
        return [folder / name for name in sorted(names) if is_input(name)]

    def covers(self, path: Path) -> bool:
        """Whether its inputs name the file, or a folder above it. Here a glob's `*` also reaches across folders."""
        patterns = (str(one).replace("**/", "*") for one in self.inputs)
        return any(map(path.is_relative_to, self.inputs)) or any(
            fnmatch.fnmatchcase(f"{path}/", f"{pattern}/*") for pattern in patterns
        )

    def signature(self, path: Path, listed: Signature) -> Signature | None:
        """As it is now, or None if the file is gone. A remote file is taken to be as it was listed."""
        try:
            return listed if remote.is_url(path) else Signature.of(os.stat(path))
        except OSError:
            return None

    def moved(self, root: Path, to: Path) -> "Source":
        inputs = tuple(
            sorted(to / path.relative_to(root) if path.is_relative_to(root) else path for path in self.inputs)
        )
        name = _name_of(inputs) if self.name == _name_of(self.inputs) else self.name
        return dataclasses.replace(self, name=name, inputs=inputs)

    def open(self, path: Path) -> BinaryIO:
        if remote.is_url(path):
            return remote.open_file(path)
        if path in self.copies:
            os.lseek(self.copies[path].fileno(), 0, os.SEEK_SET)
            return open(self.copies[path].fileno(), "rb", buffering=0, closefd=False)
        return open(0 if path == STDIN else path, "rb", buffering=0, closefd=path != STDIN)

    def copy_pipes(self, folder: Path, stop: threading.Event) -> None:
        """Make pipes readable more than once. The copies have no names, so no crash can leave them behind."""
        for path in self.pipes:
            copy = tempfile.TemporaryFile(dir=folder)  # noqa: SIM115 - it lives as long as the program
            with self.open(path) as pipe:
                shutil.copyfileobj(Stream(pipe, stop), copy)
            copy.flush()
            self.copies[path] = copy


def is_pipe(path: Path) -> bool:
    return path == STDIN or path.is_fifo() or path.is_char_device()


def is_input(name: str) -> bool:
    """Of what a folder holds."""
    return not name.startswith(".") and not name.endswith(UNFINISHED_SUFFIXES)


def label(path: Path) -> str:
    return "standard input" if path == STDIN else remote.url(path) if remote.is_url(path) else str(path)


def sources_of(
    settings: ReadingSettings, own: Iterable[object], watch: bool, *, seek_pairs: bool = False
) -> list[Source]:
    """Inputs on the command line replace the mixture of the file, as any flag overrides it."""
    described = [SourceConfig(inputs=settings.inputs, weight=1)] if settings.inputs else settings.sources
    excluded = frozenset(_real(user_path(path)) for path in own if isinstance(path, str | Path))
    total = sum(source.weight for source in described)
    sources: list[Source] = []
    for source in described:
        inputs = tuple(sorted(set(map(_absolute, source.inputs))))
        for path in inputs:
            _check(path, excluded, watch)
        keys = (field.name for field in dataclasses.fields(Reading))
        reading = Reading(**{key: getattr(source, key) or getattr(settings, key) for key in keys})
        unnamed = pairs.AUTO if seek_pairs and reading.text_field == Reading.text_field else None
        encoding, fields = encodings.checked(reading.encoding), pairs.checked(reading.pair_fields or unnamed)
        reading = dataclasses.replace(reading, encoding=encoding, pair_fields=fields)
        name = source.name or ("" if settings.inputs else _name_of(inputs))
        if any(other.name == name for other in sources):
            raise UserError(f"two sources are called {name!r}. Give each its own name, or merge them.")
        sources.append(Source(name, inputs, reading, source.weight / total, excluded))
    return sources


def _real(path: Path) -> Path:
    return Path(os.path.realpath(path))  # `Path.resolve` raises on a loop of links.


def _absolute(path: Path) -> Path:
    """A link to a file keeps its name, which tells the format. In the hub's cache, its target's name is a hash."""
    if is_pipe(path) or remote.is_url(path):
        return path
    return _real(path.parent) / path.name if path.suffix and path.is_file() else _real(path)


def _check(path: Path, excluded: frozenset[Path], watch: bool) -> None:
    if _real(path) in excluded:
        raise UserError(f"{path} is an input, and also the spool or another of the producer's files. Keep them apart.")
    if remote.is_url(path):
        remote.check(path, watch)
    elif is_pipe(path):
        if watch:
            raise UserError(f"--watch cannot follow {label(path)}. Append the text to a file, and watch that.")
    elif not any(_matches(path, excluded)) and not (watch and glob.has_magic(str(path))):
        if ":/" in str(path):
            raise UserError(f"{path}: no such file or folder. Of URLs, only s3://, gs:// and hf:// can be read.")
        raise UserError(f"{path}: no such file or folder. Check the path.")


def _matches(path: Path, excluded: frozenset[Path]) -> Iterator[Path]:
    """A path, or what it matches as a glob. A wide glob also reaches into spools and runs, whose files are not text."""
    if os.path.lexists(path):
        yield path
        return
    root = next(filter(os.path.isdir, path.parents))  # The brackets in a folder such as `news [2024]` are no pattern.
    avoided = [own for own in excluded if not root.is_relative_to(own)]

    @functools.cache
    def is_avoided(folder: Path) -> bool:
        is_own = any(map(_real(folder).is_relative_to, avoided))
        return is_own or (folder != root and (bool(not_text.kind_of(folder)) or is_avoided(folder.parent)))

    for name in sorted(glob.iglob(str(path.relative_to(root)), root_dir=root, recursive=True)):
        if not is_avoided((root / name).parent):
            yield root / name


def _name_of(inputs: Iterable[Path]) -> str:
    return " ".join(map(label, inputs))
