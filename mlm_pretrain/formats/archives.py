"""Zip and tar, member by member, with nothing unpacked to disk."""

import functools
import re
import stat
import tarfile
import zipfile
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import IO, Any, Generic, NamedTuple, TypeVar

from mlm_pretrain.formats.problems import Report, Unreadable, contained
from mlm_pretrain.formats.spreadsheets import is_spreadsheet
from mlm_pretrain.formats.streams import DAMAGE, UNFINISHED_SUFFIXES, Stream, Unpacked, damaged

MAX_DEPTH = 3  # archives, each inside the last
MAX_RATIO = 200  # Prose expands about 4 times, and logs up to 50.
ALWAYS_ALLOWED = 16 << 20  # bytes, however small the archive

# What a folder's listing leaves out, and what file managers add.
_CLUTTER = re.compile(
    r"(^|[/\\])(\.[^./\\]|(__MACOSX|PaxHeaders?[.\d]*|@eaDir)[/\\]|(Thumbs\.db|desktop\.ini)$)"
    f"|({'|'.join(map(re.escape, UNFINISHED_SUFFIXES))})$",
    re.IGNORECASE,
)
# Word files, e-books, Java's and torch's are zip files too, whose members are no corpus.
_OF_A_PROGRAM = re.compile(r"\[Content_Types\]\.xml|mimetype|META-INF/MANIFEST\.MF|[^/]+/byteorder")

Item = TypeVar("Item")


class _Member(NamedTuple):
    name: str
    open: Callable[[], Any]


class _Overflow(Unreadable):
    """It ends all the archives that are open."""

    def __init__(self) -> None:
        super().__init__(
            "archive_limit",
            f"it expands past the limit of {MAX_RATIO} times its size. If it really is text, unpack it yourself.",
        )


def is_archive(head: bytes, name: str) -> bool:
    if _is_zip(head):
        return not is_spreadsheet(head, name)
    if b"\0" in head:
        with suppress(tarfile.HeaderError):
            return bool(tarfile.TarInfo.frombuf(head[: tarfile.BLOCKSIZE], "utf-8", "replace"))
    return False


def _is_zip(head: bytes) -> bool:
    return head.startswith((b"PK\3\4", b"PK\5\6"))


class Archive(Generic[Item]):
    """What `read_file` makes of every member, in the order that they are stored. A bad member costs that member."""

    def __init__(
        self, contents: Unpacked, read_file: Callable[[Unpacked, str], Iterator[Item]], report: Report
    ) -> None:
        self._contents, self._read_file, self._report = contents, read_file, report
        self._size, self._expanded = contents.stream.size(), 0

    def __iter__(self) -> Iterator[Item]:
        self._contents.on_expansion = self._expand
        return self._items(self._contents, [])

    def _items(self, archive: Unpacked, outer: list[str]) -> Iterator[Item]:
        if len(outer) == MAX_DEPTH:
            raise Unreadable("archive_limit", f"archives are read {MAX_DEPTH} deep, and this is deeper. Unpack it.")
        for member in _without_clutter(self._zip(archive) if _is_zip(archive.head) else self._tar(archive)):
            path = " > ".join([*outer, member.name])
            self._report.enter(path)
            try:
                with contained():
                    yield from self._of_member(member, outer)
            except Unreadable as error:
                if isinstance(error, _Overflow):
                    raise
                if archive.damage or (archive.has_ended and not _is_zip(archive.head)):
                    raise Unreadable(error.reason, f"at {self._report.member}: {error}") from None
                self._report.enter(path)  # again, after any members of its own
                self._report(error.reason, 0, str(error))

    def _of_member(self, member: _Member, outer: list[str]) -> Iterator[Item]:
        try:
            with member.open() as file:
                contents = Unpacked(Stream(file, self._contents.stream.stop, is_member=True))
                contents.on_expansion = self._expansion_of(contents.stream)
                if is_archive(contents.head, member.name):
                    yield from self._items(contents, [*outer, member.name])
                else:
                    yield from self._read_file(contents, re.split(r"[/\\]", member.name)[-1])
        except DAMAGE as error:
            raise damaged(error) from None

    def _zip(self, archive: Unpacked) -> Iterator[_Member]:
        try:
            opened = zipfile.ZipFile(archive.with_seeking("a zip file"))
        except (*DAMAGE, ValueError, NotImplementedError) as error:
            raise Unreadable("damaged_file", f"cannot list its members ({error}). Is it cut short?") from None
        if any(map(_OF_A_PROGRAM.fullmatch, opened.namelist())):
            raise Unreadable("binary_file", "it is a program's own file, and not text. Export its text.")
        members = [info for info in opened.infolist() if not info.filename.endswith("/") and not _is_link(info)]
        self._expand(sum(info.file_size for info in members))
        return (_Member(info.filename, functools.partial(_unzip, opened, info)) for info in members)

    def _tar(self, archive: Unpacked) -> Iterator[_Member]:
        end = 0
        try:
            # Zeros end an archive, but `cat` may have put another after it.
            with tarfile.open(fileobj=archive, mode="r|", tarinfo=_Header, ignore_zeros=True) as opened:
                while info := opened.next():
                    end = opened.offset
                    opened.members.clear()  # type: ignore[attr-defined]  # There may be millions.
                    if info.issparse():
                        self._expand(info.size)
                    elif archive.stream.packing and self._contents.stream.seekable:
                        self._check(self._expanded + info.size)
                    if info.isfile():
                        yield _Member(info.name, functools.partial(opened.extractfile, info))
                if opened.offset == end:
                    raise EOFError
        except DAMAGE as error:
            raise damaged(error) from None

    def _expansion_of(self, member: Stream) -> Callable[[int], None]:
        """A compressed member does not say its size. So as not to trust it for long, it has the limit by itself too."""
        total = 0

        def expand(size: int) -> None:
            nonlocal total
            if (total := total + size) > max(ALWAYS_ALLOWED, MAX_RATIO * member.position):
                raise _Overflow
            self._expand(size)

        return expand

    def _expand(self, size: int) -> None:
        self._expanded += size
        self._check(self._expanded)

    def _check(self, total: int) -> None:
        if total > max(ALWAYS_ALLOWED, MAX_RATIO * max(self._size, self._contents.stream.position)):
            raise _Overflow


def _without_clutter(members: Iterator[_Member]) -> Iterator[_Member]:
    left_out, has_others = None, False
    for member in members:
        if _CLUTTER.search(member.name):
            left_out = member.name
        else:
            has_others = True
            yield member
    if left_out and not has_others:
        raise Unreadable("unreadable_file", f"all its members are hidden or temporary, as {left_out!r} is. Unpack it.")


def _is_link(info: zipfile.ZipInfo) -> bool:
    return stat.S_ISLNK(info.external_attr >> 16)


def _unzip(opened: zipfile.ZipFile, info: zipfile.ZipInfo) -> IO[bytes]:
    if info.flag_bits & 1:
        raise Unreadable("unreadable_file", "it needs a password. Unpack it yourself.")
    try:
        return opened.open(info)
    except (NotImplementedError, ValueError):
        method = zipfile.compressor_names.get(info.compress_type, info.compress_type)  # type: ignore[attr-defined]
        raise Unreadable("unreadable_file", f"Python cannot unzip it (method {method}). Unpack it yourself.") from None


class _Header(tarfile.TarInfo):
    """`tarfile` passes over a damaged header, and over the members after it, without a word."""

    @classmethod
    def fromtarfile(cls, archive: tarfile.TarFile) -> "_Header":
        try:
            return super().fromtarfile(archive)
        except tarfile.TruncatedHeaderError:  # type: ignore[attr-defined]
            raise EOFError from None
        except tarfile.InvalidHeaderError as error:  # type: ignore[attr-defined]
            raise tarfile.ReadError(f"a member's header is damaged: {error}") from None
