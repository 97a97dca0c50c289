"""Hold out a small sample of new text, whose size hardly grows with the corpus, and keep it out of every pass."""

import re
import sqlite3
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

from mlm_pretrain.formats.pairs import identity, is_pair
from mlm_pretrain.formats.sections import Section
from producer.cleaning.digests import DigestSet, digest, key_of
from producer.cleaning.holdout_file import HELD_OUT, is_within
from producer.cleaning.tables import FOR_EVER, Rows
from producer.sources.inputs import label
from producer.sources.reader import KEPT, Passage

SET_BYTES = 1 << 16  # Beyond this size, the sample gains as much again each time that the text grows e-fold.
_SCOPE, _LINES = ("set aside", FOR_EVER), ("lines set aside", FOR_EVER)  # Where the state lists the sample.
_PASSED_OVER = ("passed over", FOR_EVER)
_SHORTEST_LINE = 48  # bytes
# A corpus of a few long documents would give a sample of only one or two. So a long one gives only its end.
_LONG_BYTES, _LEAST_PIECE = 4096, 1 / 16
_CANDIDATES = 20  # times as much text as a large sample needs
_LEAST_QUOTA, _LEAST_TEXT = 400, 8000  # bytes. Sampling starts at this quota, or after this much text.
_SLACK = 0.2  # of a sample, by which it may miss its size rather than cut a document
_BREAKS = [re.compile(pattern) for pattern in (r"\n", r"[。！？]|[.!?]\s", r"\s")]


class Quota(NamedTuple):
    """How much one source owes to the held-out sample, in bytes."""

    read: int = 0  # of new text, in this delivery
    owed: float = 0.0

    def carried_over(self) -> "Quota":
        """For the next delivery. Small deliveries add up to a sample, but none makes up much for earlier ones."""
        return Quota(0, min(max(self.owed, 0), _LEAST_QUOTA))


@dataclass
class Holdout:
    """The held-out text on its way to a set. It is saved with the position, and the state stores these names."""

    old_until: float = 0.0  # A file that has not changed since then may have been trained.
    quotas: dict[str, Quota] = field(default_factory=dict)  # by the source's key; as lists when they are loaded
    texts: list[str] = field(default_factory=list)  # held out since the last shard
    files: list[str] = field(default_factory=list)  # that those texts came from
    parts: list[dict[str, list[str]]] = field(default_factory=list)  # the texts and files that went with earlier shards
    closed: dict[str, Any] | None = None  # the set that is yet to be published
    sets: int = 0
    delivery_sets: int = 0


class _Piece(NamedTuple):
    text: str
    file: str
    lines: set[bytes]  # the digests of its lines


class HoldoutSampler:
    """Fills each source's quota with the new documents of a batch that have the lowest digests, and that `is_fit`.

    Copies share a fate: those of a chosen document are held out too, and those of one that was passed over never are.
    `holdout` gets the sample and the quotas only when their batch is saved.
    """

    def __init__(self, db: sqlite3.Connection, share: float, is_fit: Callable[[str], bool], holdout: Holdout) -> None:
        self._share, self._is_fit, self._holdout = share, is_fit, holdout
        self._quotas = dict(holdout.quotas)  # These run ahead with the reading.
        self._chosen, self._lines, self._passed_over = (
            DigestSet(db, *scope) for scope in (_SCOPE, _LINES, _PASSED_OVER)
        )
        self._cuts = Rows(db, "cuts", number=FOR_EVER)
        keys = db.execute("SELECT digest FROM seen WHERE source = ? AND pass = ?", _SCOPE)
        self._highest = max((key[8:] for (key,) in keys), default=b"")  # A higher digest needs no query.

    def hold_out(self, source: str, passages: Sequence[Passage]) -> list[str]:
        """Take the held-out text out of a batch of any pass over the source, and return it."""
        keyed = [(digest(identity(passage.section.text)), passage) for passage in passages if passage.section.body]
        # The beginning of a document that has grown is trained already.
        if self._share and (new := [(key, one) for key, one in keyed if one.is_new and not one.has_grown]):
            self._choose(source, new)
        held = []
        for key, passage in keyed:
            if self._is_chosen(key):
                held.append(self._take(passage))
            if passage.fate == KEPT and self._highest and not is_pair(passage.section.text):
                self._take_lines(passage)
        return held

    def _is_chosen(self, key: bytes) -> bool:
        return key[8:] <= self._highest and key in self._chosen

    def _choose(self, source: str, new: list[tuple[bytes, Passage]]) -> None:
        (read, owed), candidates = self._quotas.get(source, Quota()), dict[bytes, Passage]()
        for key, passage in new:
            size = _size(passage.section.body)
            if is_within(key, _CANDIDATES * SET_BYTES / (read + size) / _share_to_take(size)):
                if key in candidates or key in self._passed_over or self._is_chosen(key):
                    continue
                candidates[key] = passage
            read += size
            owed += size * min(self._share, SET_BYTES / read)
        slack = _SLACK * max(owed, min(self._share * read, SET_BYTES))
        is_due = owed >= min(_LEAST_QUOTA, self._share * _LEAST_TEXT)
        for key in sorted(candidates, key=lambda key: key[8:]):
            passage = candidates[key]
            cut = _cut_within(passage.section, owed, slack) if is_due and owed > 0 else None
            if cut is not None and (piece := _piece(passage.section, cut)) and self._is_fit(piece):
                self._add(key, passage, cut)
                owed -= _size(piece)
            else:
                self._passed_over.unsaved.add(key)
                passage.notes[self._passed_over.save] = key
                is_due &= cut is not None  # To look on for one that fits would favour short documents.
        self._quotas[source] = new[0][1].notes[partial(self._save_quota, source)] = Quota(read, owed)

    def _add(self, key: bytes, passage: Passage, cut: int) -> None:
        piece = _piece(passage.section, cut)
        self._chosen.unsaved.add(key)
        self._highest = max(self._highest, key[8:])
        self._lines.unsaved |= (lines := set(filter(None, map(_key_of_line, piece.split("\n")))))
        passage.notes |= {self._chosen.save: key, self._save: _Piece(piece, label(passage.path), lines)}
        if cut != _usual_cut(passage.section):
            self._cuts.add({key_of(passage.section.text): cut}, passage.notes)

    def _save(self, pieces: list[_Piece]) -> None:
        self._lines.save([key for piece in pieces for key in piece.lines])
        self._holdout.texts += [piece.text for piece in pieces]
        self._holdout.files = sorted({*self._holdout.files, *(piece.file for piece in pieces)})

    def _save_quota(self, source: str, quotas: list[Quota]) -> None:
        self._holdout.quotas[source] = quotas[-1]

    def _take(self, passage: Passage) -> str:
        section, key = passage.section, key_of(passage.section.text)
        cut = self._cuts.find([key]).get(key, _usual_cut(section))
        if cut <= section.start:
            passage.fate = HELD_OUT
        else:
            passage.section, passage.fate_of_piece = Section(section.text[:cut], section.start, cut), HELD_OUT
        return _piece(section, cut)

    def _take_lines(self, passage: Passage) -> None:
        """A document that has grown or been edited is cut into other sections, which only their lines give away."""
        text, start, end = passage.section
        lines = text[start:end].split("\n")
        if len(kept := [one for one in lines if not (key := _key_of_line(one)) or key not in self._lines]) < len(lines):
            body = "\n".join(kept)
            passage.section = Section(text[:start] + body + text[end:], start, start + len(body))
            passage.fate = KEPT if body.strip() else HELD_OUT


def has_sample(db: sqlite3.Connection) -> bool:
    return db.execute("SELECT 1 FROM seen WHERE source = ? AND pass = ?", _SCOPE).fetchone() is not None


def choose_lines_of(db: sqlite3.Connection, sections: Iterable[Section]) -> None:
    """For a file that was read by paragraphs and is now read by lines: hold out each line of a held-out paragraph."""
    chosen, cuts = DigestSet(db, *_SCOPE), Rows(db, "cuts", number=FOR_EVER)
    for section in sections:
        if digest(section.text) in chosen:
            cut = cuts.find([key := key_of(section.text)]).get(key, _usual_cut(section))
            lines = section.text[section.text.rfind("\n", 0, cut) + 1 : section.end].split("\n")
            chosen.save([digest(line.strip()) for line in lines])


def _key_of_line(line: str) -> bytes | None:
    """None for a short line, which is in many texts by chance."""
    return digest(line.strip()) if _size(line.strip()) >= _SHORTEST_LINE else None


def _size(text: str) -> int:
    return len(text.encode(errors="surrogatepass"))


def _piece(section: Section, cut: int) -> str:
    return section.text[cut : section.end].strip()


def _share_to_take(size: int) -> float:
    return 1.0 if size <= _LONG_BYTES else max(_LONG_BYTES / 2 / size, _LEAST_PIECE)


def _usual_cut(section: Section) -> int:
    """Where a document's held-out end begins. The state lists only other cuts, so this rule must never change."""
    return _cut(section, _share_to_take(_size(section.body)))


def _cut_within(section: Section, owed: float, slack: float) -> int | None:
    """Where to cut for a piece that a quota has room for. None if the quota is as good as met."""
    if _size(_piece(section, cut := _usual_cut(section))) <= owed + slack:
        return cut
    return _cut(section, owed / _size(section.body)) if owed > slack else None


def _cut(section: Section, piece: float) -> int:
    text, start, end = section
    if is_pair(text):
        return start
    length = round(piece * (end - start))
    breaks = (pattern.search(text, end - length, end - length // 2) for pattern in _BREAKS)
    return start if piece == 1 else next((found.end() for found in breaks if found), end - length)
