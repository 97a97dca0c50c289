"""Deduplication for --clean: drop exact copies, near copies and junk.

A document is judged once, by whichever pass over its source comes to it first. Later passes look the verdict up by its
digest, so they drop the same documents, and take each of the others once more.
"""

import sqlite3
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from mlm_pretrain.formats.pairs import is_pair
from producer.cleaning.digests import DUPLICATE, key_of
from producer.cleaning.junk import BOILERPLATE, JunkFilter, made_of_common_lines
from producer.cleaning.minhash import Fingerprint, fingerprints
from producer.cleaning.tables import Notes, Rows
from producer.cleaning.words import Words
from producer.sources.reader import Passage

NEAR_DUPLICATE = "near_duplicate"
SHORTEST = 32  # bytes, without spaces. A heading, a query or a line of code may rightly come again.


class MinHashIndex:
    """The fingerprints of the documents that any source has kept."""

    def __init__(self, db: sqlite3.Connection) -> None:
        self.bands, self.sketches = Rows(db, "bands"), Rows(db, "sketches")

    def add(self, prints: Mapping[int, Fingerprint], notes: Notes) -> None:
        self.bands.add({band: key for key, one in prints.items() for band in one.bands + one.forms}, notes)
        self.sketches.add({key: one.sketch for key, one in prints.items() if one.sketch}, notes)


@dataclass
class Deduplicator:
    """For one pass over one source. `verdicts` are shared by all its passes, and `taken` is what this pass has kept."""

    junk: JunkFilter
    index: MinHashIndex
    verdicts: Rows
    taken: Rows

    def __call__(self, passages: Sequence[Passage], notes: Notes) -> None:
        keyed = [(key_of(body), one) for one in passages if _is_long_enough(body := one.section.body)]
        by_key = dict(reversed(keyed))
        # Pairs that share a long answer look like near copies, so only exact copies of a pair go.
        verdicts = self.verdicts.find(by_key) | {key: None for key, one in keyed if is_pair(one.section.text)}
        had, takes = self.taken.find(verdicts), dict[int, None]()
        if unjudged := {key: by_key[key] for key, _ in keyed if key not in verdicts}:
            verdicts |= self._judge(unjudged, set(verdicts), notes)
        for key, passage in keyed:
            if verdicts[key] or key in had or key in takes:
                passage.fate = verdicts[key] or DUPLICATE
            else:
                takes[key] = None
        self.taken.add(takes, notes)

    def _judge(self, passages: Mapping[int, Passage], judged: set[int], notes: Notes) -> dict[int, str | None]:
        """The reason to drop each new document, or None. `judged` has the keys of the batch's other documents."""
        keys, words = list(passages), Words([passage.section.body for passage in passages.values()])
        reasons = {keys[place]: reason for place, reason in self.junk.reasons(words).items()}
        prints = {key: one for key, one in zip(keys, fingerprints(words), strict=True) if key not in reasons}
        recut = {key for key, passage in passages.items() if passage.has_grown or not passage.is_new}
        copies = self._copies(prints, recut, judged).items()
        # A file that two sources list is wanted in both.
        reasons |= {key: reason for key, reason in copies if not (reason == DUPLICATE and passages[key].is_shared)}
        left = np.array([key not in reasons for key in keys])
        reasons |= {keys[place]: BOILERPLATE for place in made_of_common_lines(words, left)}
        self.index.add({key: one for key, one in prints.items() if key not in reasons}, notes)
        self.verdicts.add(verdicts := {key: reasons.get(key) for key in keys}, notes)
        return verdicts

    def _copies(self, prints: Mapping[int, Fingerprint], recut: set[int], judged: set[int]) -> dict[int, str]:
        """Which documents are copies. One that has grown is `recut`, and is no copy of its own earlier version."""
        listed = self.index.bands.find(band for one in prints.values() for band in one.bands + one.forms_of_original)
        candidates = set(listed.values())
        sketches = self.index.sketches.find(candidates)
        gone = self.verdicts.find(candidates).keys() - self.taken.find(candidates) - judged if recut else set()
        reasons = {}
        for key, one in prints.items():
            found = {listed[form] for form in one.forms_of_original if form in listed}
            near = {listed[band] for band in one.bands if band in listed}
            found.update(other for other in near if one.resembles(sketches.get(other, "")))
            if found - gone if key in recut else found:
                reasons[key] = DUPLICATE if key in found else NEAR_DUPLICATE
            else:
                listed.update(dict.fromkeys(one.bands + one.forms, key))
                sketches[key] = one.sketch
        return reasons


def _is_long_enough(text: str) -> bool:
    return len(text) > 8 * SHORTEST or len(b"".join(text.encode().split())) >= SHORTEST
