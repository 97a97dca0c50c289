"""Keep a few of the documents that were dropped for each reason, for the user to read."""

import itertools
import json
import sqlite3
from collections import defaultdict
from pathlib import Path

from mlm_pretrain.common import files
from producer.cleaning.digests import key_of
from producer.cleaning.tables import Rows

_EACH, _LONGEST = 20, 2000  # documents, and characters of one


class DroppedSamples:
    """Keeps the documents with the lowest digests: a fair draw from all runs, however they were interrupted."""

    def __init__(self, db: sqlite3.Connection, folder: Path) -> None:
        self._db, self.path = db, folder / "dropped.jsonl"

    def save(self, batches: list[list[tuple[str, str]]]) -> None:
        by_reason = defaultdict(set)
        for reason, text in itertools.chain(*batches):
            by_reason[reason].add((key_of(text[:_LONGEST]), text[:_LONGEST]))
        for reason, items in by_reason.items():
            rows = Rows(self._db, "samples", reason)
            rows.save([dict(sorted(items)[:_EACH])])
            rows.keep_first(_EACH)

    def write(self) -> None:
        """Write dropped.jsonl from the state, if it has changed."""
        rows = self._db.execute("SELECT source, value FROM samples ORDER BY source, key")
        lines = [json.dumps({"reason": reason, "text": text}, ensure_ascii=False) + "\n" for reason, text in rows]
        data = "".join(lines).encode()
        if not data:
            self.path.unlink(missing_ok=True)
        elif not self.path.exists() or self.path.read_bytes() != data:
            files.replace(self.path, data)
