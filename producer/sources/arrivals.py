"""When there is text to read: once, at each change of the watched files, or in turns from live pipes."""

import sqlite3
import threading
from collections.abc import Iterable, Sequence

from mlm_pretrain.config.produce import RunningSettings
from mlm_pretrain.formats.problems import Grace
from producer.sources.inputs import Source
from producer.sources.pipes import Pipe, turns
from producer.sources.reader import Reader
from producer.sources.rejections import Rejections
from producer.sources.watching import InputWatcher


class Arrivals:
    """`enough` is how many new bytes of watched files are worth reading before the inputs are quiet."""

    def __init__(
        self,
        settings: RunningSettings,
        sources: Sequence[Source],
        enough: int,
        rejections: Rejections,
        stop: threading.Event,
    ) -> None:
        self._sources, self._rejections, self._stop = sources, rejections, stop
        self._once = settings.passes == 1 and len(sources) == 1
        self._watcher = InputWatcher(sources, settings.quiet_seconds, enough, stop) if settings.watch else None
        self._pipes = {path: Pipe(source, path, stop) for source in sources for path in source.live_pipes}
        # Live text may be gone by the next start, so its readers get some time after a stop.
        self._halt = Grace(stop) if self._watcher or self._pipes else stop

    def looks(self) -> Iterable[bool]:
        """One item each time that the inputs should be read, which says whether they are quiet now."""
        return self._watcher.looks() if self._watcher else turns(self._pipes.values(), self._stop)

    def reader(self, source: Source, seed: list[int], db: sqlite3.Connection, old_until: float) -> Reader:
        finished = self._watcher.finished if self._watcher else lambda _: True
        others = [other for other in self._sources if other is not source]
        return Reader(
            source, seed, db, self._rejections, finished, self._halt, old_until, others, self._once, self._pipes
        )
