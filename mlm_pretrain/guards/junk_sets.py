"""Whether a held-out set came with a shard of junk. A set is too small for the screen, so its shards answer."""

import glob
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from mlm_pretrain.common import BadShard
from mlm_pretrain.run.ledger import Ledger
from mlm_pretrain.spool import format
from mlm_pretrain.spool.claims import is_set_aside
from mlm_pretrain.spool.reader import Shard

# In the order in which a shard passes through them, so that a search cannot miss one that moves on meanwhile.
_PLACES = (f"{format.PRODUCERS}/*/{format.STAGED}/", "", f"{format.CLAIMED}/*/*/", f"{format.QUARANTINE}/")
_TRIES, _PAUSE_SECONDS = 20, 0.05  # for a shard whose files are on the move


class JunkFinder:
    """A shard that has not been claimed yet is judged here by `screen`, as the supply will judge it later."""

    def __init__(self, spool: Path, ledger: Ledger, screen: Callable[[Shard], str | None] | None) -> None:
        self._spool, self._ledger, self._screen = spool, ledger, screen
        self._screened: dict[str, bool] = {}

    def junk_of(self, held_out: Path) -> str | None:
        """The name of a shard of junk that the set at this stem came with. If none is known, it is judged itself."""
        answers = {name: self._is_junk(name) for name in format.Manifest.read(held_out).shards}
        if set(answers.values()) <= {None}:
            answers = {held_out.name: self._fails_screen(held_out)}
        return next(filter(answers.get, answers), None)

    def _is_junk(self, name: str) -> bool | None:
        for _ in range(_TRIES):
            if not (stem := self._find(name)):
                lines = self._ledger.having("name", name)
                return "screened" in lines[-1] if lines else None
            with suppress(BadShard, OSError, OverflowError):
                was_stopped = format.Manifest.read(stem).screened
                return was_stopped if is_set_aside(stem) else not was_stopped and self._fails_screen(stem)
            time.sleep(_PAUSE_SECONDS)
        return None  # It is damaged, which says nothing of its text.

    def _find(self, name: str) -> Path | None:
        pattern = glob.escape(Path(name).name + format.MANIFEST)
        manifests = (path for place in _PLACES for path in self._spool.glob(place + pattern))
        return next((path.with_suffix("") for path in manifests), None)

    def _fails_screen(self, stem: Path) -> bool:
        if stem.name not in self._screened:
            self._screened[stem.name] = bool(self._screen and self._screen(Shard(stem)))
        return self._screened[stem.name]
