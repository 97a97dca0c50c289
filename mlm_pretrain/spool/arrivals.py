"""Sort the files in the spool's root into whole shards, shards that are still arriving, and stray files."""

import math
import time
from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from mlm_pretrain.common import BadShard, counted, files
from mlm_pretrain.spool import format
from mlm_pretrain.spool.reader import Shard

_TEXT = (".txt", ".md", ".jsonl", ".csv", ".tsv", ".parquet", ".gz", ".bz2", ".xz", ".zst")
_NAMED = 5
_SHARDS_A_LOOK = 25  # A scan of more ready shards than this is shared among several looks.


@dataclass
class _Candidate:
    signature: tuple[tuple[int, int, int], ...]
    unchanged_since: float
    problem: str | None


class Arrivals:
    """What the latest `scan` saw, less the shards that have left since. It moves nothing."""

    def __init__(self, spool: Path) -> None:
        self._spool = spool
        self._candidates: dict[str, _Candidate] = {}
        self._ready: list[str] = []
        self._unready: dict[str, _Candidate] = {}
        self._looks, self._scanned_at = 0, -math.inf
        self.names: set[str] = set()

    def look(self, poll_seconds: float, settle_seconds: float) -> bool:
        """Scan, unless there is a long queue and that would cost every claim its length. Return whether it scanned."""
        self._looks += 1
        is_due = self._looks > len(self._ready) // _SHARDS_A_LOOK or time.monotonic() - self._scanned_at >= poll_seconds
        # Only a fresh look may find that a shard has stopped arriving.
        if is_due := is_due or any(seconds >= settle_seconds for seconds in self.incomplete().values()):
            self.scan()
        return is_due

    def scan(self) -> None:
        self.names = files.with_retries(lambda: format.file_names(self._spool))
        # A shard that was whole is not looked at again until it is chosen, so a long queue costs next to nothing.
        known = self._candidates
        looked = {
            stem: known[stem] if stem in known and not known[stem].problem else self._look(stem)
            for stem in format.candidates(self.names)
        }
        self._candidates = {stem: candidate for stem, candidate in looked.items() if candidate}
        self._ready = [stem for stem, candidate in self._candidates.items() if not candidate.problem]
        self._unready = {stem: candidate for stem, candidate in self._candidates.items() if candidate.problem}
        self._looks, self._scanned_at = 0, time.monotonic()

    def ready(self) -> Sequence[str]:
        """The stems of whole shards, sorted."""
        return self._ready

    def incomplete(self) -> dict[str, float]:
        """For how many seconds each shard that is not whole has stayed unchanged."""
        now = time.monotonic()  # Our own clock, since copies keep old times.
        return {stem: now - found.unchanged_since for stem, found in self._unready.items()}

    def pick(self, stem: str) -> bool:
        """Take a shard off the ready ones, and say if it is still whole: someone may be copying over it by now."""
        candidate = self._look(stem)
        del self._ready[bisect_left(self._ready, stem)], self._candidates[stem]
        if candidate and candidate.problem:
            self._candidates[stem] = self._unready[stem] = candidate
        return bool(candidate and not candidate.problem)

    def remarks(self) -> list[str]:
        """Why the files that are here are not being trained."""
        problems = [(stem, found.problem) for stem, found in self._unready.items()]
        return [f"{stem} is not whole yet: {why}" for stem, why in problems[:_NAMED]] + self.remarks_on_stray_files()

    def remarks_on_stray_files(self) -> list[str]:
        """Remarks on the files that belong to no shard."""
        own = {stem + suffix for stem in self._candidates for suffix in (format.MANIFEST, *format.PARTS)}
        stray = sorted(name for name in self.names - own if not name.startswith("."))
        remarks = []
        text = [name for name in stray if name.lower().endswith(_TEXT) and not name.endswith(format.REASON)]
        if text:
            remarks.append(f"{_listed(text)}: raw text is not a shard. Turn it into shards with mlm-produce.")
        if others := sorted(set(stray) - set(text)):
            remarks.append(f"{_listed(others)}: not part of a shard, which needs STEM.json, STEM.dat and STEM.dir.")
        if folders := sorted(path.name for path in self._spool.glob("[!.]*/") if path.name != format.QUARANTINE):
            remarks.append(f"{_listed(folders)}: folders are not looked into. Put shards in the spool itself.")
        return remarks

    def _look(self, name: str) -> _Candidate | None:
        stem, suffixes = self._spool / name, format.data_suffixes(self.names, name)
        try:
            if not format.holds_shelve(stem, self.names):
                return None
            stats = [format.part(stem, suffix).stat() for suffix in (format.MANIFEST, *suffixes)]
        except OSError:  # Another trainer has claimed the shard.
            return None
        signature = tuple((stat.st_ino, stat.st_size, stat.st_ctime_ns) for stat in stats)
        if (known := self._candidates.get(name)) and known.signature == signature:
            return known
        try:
            Shard(stem)
        except BadShard as error:
            return _Candidate(signature, time.monotonic(), str(error))
        return _Candidate(signature, time.monotonic(), None)


def _listed(names: list[str]) -> str:
    more = f" and {counted(len(names) - _NAMED, 'more file')}" if len(names) > _NAMED else ""
    return ", ".join(names[:_NAMED]) + more
