"""Know each file by its text, so that renaming, rotating, compressing or moving it repeats nothing.

A file continues a text if it begins with all that was taken of it, and the text's own file is gone or holds it no more.
"""

import itertools
import os
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from mlm_pretrain.common import log
from mlm_pretrain.formats.detection import before_rotation
from mlm_pretrain.formats.documents import Cursor
from mlm_pretrain.formats.problems import Unreadable
from producer.sources.catalogue import Catalogue, Text
from producer.sources.contents import Contents, Prefix, keys
from producer.sources.inputs import Signature, label
from producer.sources.marks import Marks

Files = Mapping[Path, Signature]

# A file that keeps its name and inode is not read whole again for each line that it gains, once it is this long.
WHOLLY_CHECKED = 16 << 20
KEPT_GONE = 1000  # texts that are remembered though their files are gone, since a rotated log may yet turn up
_GUESSES = 8  # texts that are alike. Trying each costs reading the file.
_MANY_BYTES = 256
_LOGGED = 10  # files of one listing


class Changed(Exception):
    """The files are no longer as they were listed."""


@dataclass
class Identities:
    catalogue: Catalogue
    marks: Marks
    contents: Contents
    finished: Callable[[Path], bool]
    on_rewritten: Callable[[Path], None]
    _files: Files = field(default_factory=dict)
    _listings: int = 0
    _logged: int = 0
    _arrivals: int = 0  # new texts, since any were forgotten

    def sort_out(self, files: Files) -> None:
        """Give each text whose file has changed to the file that continues it, if there is one."""
        self._files, self._listings, self._logged = files, self._listings + 1, 0
        unknown = {path: signature for path, signature in files.items() if not self.known(path, signature)}
        if not unknown:
            return
        loose = {t for t in self.catalogue.texts.values() if not t.path or files.get(t.path) != t.signature}
        if not loose:
            return
        by_inode, by_key = defaultdict(list), defaultdict[tuple[int, str], list[Text]](list)
        for text in sorted(loose, key=lambda text: text.number):
            by_inode[text.signature.inode or None].append(text)
            for sign in {"", text.signature.version, before_rotation(text.path.name) if text.path else ""}:
                by_key[text.key, sign].append(text)

        def alike(path: Path) -> list[Text]:
            """Thousands of mails may begin alike. Such a beginning says nothing without the name, or the version."""
            signs = ("", files[path].version, before_rotation(path.name))
            groups = (by_key.get(one, []) for one in itertools.product(keys(self.contents.beginning(path)), signs))
            texts = dict.fromkeys(text for group in groups if len(group) <= _GUESSES for text in group)
            return sorted(texts, key=lambda text: (not _is_copy(text, path, files[path]), -text.prefix.length))

        at = dict(self.catalogue.at)
        likeliest_first: list[Callable[[Path], Iterable[Text | None]]] = [
            lambda path: [text for text in by_inode[files[path].inode] if text.path == path],
            lambda path: [text for text in by_inode[files[path].inode] if text.signature == files[path]],
            lambda path: [at.get(path)],
            alike,
            lambda path: by_inode[files[path].inode][-1:],  # Last, since a new file gets the inode of a deleted one.
        ]
        tried = set()
        for candidates in likeliest_first:
            for path in list(unknown):
                with suppress(Unreadable, OSError):
                    for text in filter(None, candidates(path)):
                        if text in loose and (text, path) not in tried:
                            tried.add((text, path))
                            if self._adopt(text, path, unknown[path]):
                                loose.remove(text)
                                del unknown[path]
                                break

    def forget_gone(self) -> None:
        """Each new text displaces the oldest whose file is gone, so that an inbox does not make the state grow."""
        if self._arrivals:
            unlisted = [text for text in self.catalogue.texts.values() if text.path not in self._files]
            gone = (text for text in unlisted[:-KEPT_GONE] if not (text.path and os.path.lexists(text.path)))
            for text in itertools.islice(gone, self._arrivals):
                self.catalogue.remove(text)
                self.marks.forget(text.number)
            self._arrivals = 0

    def known(self, path: Path, signature: Signature) -> Text | None:
        text = self.catalogue.at.get(path)
        return text if text and text.signature == signature else None

    def text_in(self, path: Path, listed: Signature) -> Text | None:
        """Asked just before the file is read, which may be days after the listing. None means that it must wait."""
        now, text = self.contents.source.signature(path, listed), self.known(path, listed)
        if not now or now.inode != listed.inode or now.size < listed.size:
            raise Changed
        if text and now != listed and self._was_taken(text) and not self._adopt(text, path, now):
            raise Changed
        return text or self._new(path, now)

    def _new(self, path: Path, signature: Signature) -> Text | None:
        before = self.catalogue.at.get(path)
        if before and not self._was_taken(before):
            self.catalogue.remove(before)
        elif before and self._adopt(before, path, signature):  # It raises, if the file is only damaged.
            return before
        beginning = self.contents.beginning(path)
        if not self.finished(path) and self._may_be_copy_in_progress(beginning):
            return None
        if path in self.catalogue.at:
            log.warning("%s no longer holds what was read from it, so all of it is taken as new", label(path))
        elif self._listings > 1 and not before:
            self._say("found the new file %s", label(path))
        if path in self.catalogue.at or not before:
            self.on_rewritten(path)
            self._arrivals += 1
        return self.catalogue.add(path, signature, beginning)

    def _may_be_copy_in_progress(self, beginning: bytes) -> bool:
        """If it is, the original is about to go."""
        for text in self.catalogue.beginning_alike(beginning):
            original = self._files.get(text.path) if text.path else None
            if len(beginning) <= max(text.prefix.length, original.size if original else 0):
                return True
        return False

    def _was_taken(self, text: Text) -> bool:
        return self.marks.furthest(text.number) != Cursor()

    def _adopt(self, text: Text, path: Path, signature: Signature) -> bool:
        """If the file continues the text."""
        if (cursor := self.marks.furthest(text.number)) == Cursor():
            return False
        beginning, prefix = self.contents.beginning(path), text.prefix
        same_file = (text.path, text.signature.inode) == (path, signature.inode)
        if _is_copy(text, path, signature) and text.key in keys(beginning):
            continues = True
        elif not _is_proof(text, path, beginning):
            continues = False
        elif not cursor.place.offset:  # A JSON array, Parquet or an archive changes its last bytes as it grows.
            continues, prefix = self.contents.fits(path, cursor), Prefix()
        elif same_file and prefix.length > WHOLLY_CHECKED:
            continues = text.key in keys(beginning) and self.contents.fits(path, cursor)
        else:
            continues = self.contents.begins_with(path, prefix) and self.contents.fits(path, cursor)
        if continues:
            if text.path != path:
                self._say("%s continues %s", label(path), label(text.path) if text.path else "a file that is gone")
            self.catalogue.move(text, path, signature, beginning, prefix)
        return continues

    def _say(self, message: str, *names: str) -> None:
        self._logged += 1
        if self._logged <= _LOGGED:
            log.info(message + " (more are not listed)" * (self._logged == _LOGGED), *names)


def _is_proof(text: Text, path: Path, beginning: bytes) -> bool:
    """Whether beginning with all of the text would show that the file continues it: "Thanksgiving" and "Thank" do not.

    It takes two of three signs. The inode is none, since a new file gets that of a deleted one.
    """
    length = text.prefix.length
    is_long = (length or text.signature.size) >= _MANY_BYTES
    ends_line = beginning[:length].rstrip(b"\0")[-1:] in b"\r\n" or beginning[length : length + 1] in b"\r\n"
    return is_long + ends_line + (text.path is not None and _keeps_name(text.path, path)) >= 2


def _keeps_name(old: Path, new: Path) -> bool:
    """As app.log does in app.log.1, app.log.2.gz, app.log.old or app-2025.log."""
    stem, suffix = map(re.escape, os.path.splitext(before_rotation(old.name)))
    return bool(re.fullmatch(rf"{stem}([.-]\d[\w.-]*)?{suffix}(\.\w+)?", before_rotation(new.name)))


def _is_copy(text: Text, path: Path, signature: Signature) -> bool:
    """As `cp -a` or `mv` leaves it. That and its beginning spare reading a whole corpus again."""
    same_name = text.path is not None and text.path.name == path.name
    return text.signature.version == signature.version and (same_name or text.signature.inode == signature.inode)
