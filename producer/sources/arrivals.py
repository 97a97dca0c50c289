"""When there is text to read: once, at each change of the watched files, or in turns from live pipes."""

import threading
from collections.abc import Iterable, Sequence
from pathlib import Path

from mlm_pretrain.config.produce import RunningSettings
from mlm_pretrain.formats.problems import Grace
from producer.sources.inputs import Source
from producer.sources.pipes import Pipe, turns
from producer.sources.watching import InputWatcher


class Arrivals:
    """`enough` is how many new bytes of watched files are worth reading before the inputs are quiet."""

    def __init__(
        self, settings: RunningSettings, sources: Sequence[Source], enough: int, stop: threading.Event
    ) -> None:
        self.sources, self._stop = sources, stop
        self.once = settings.passes == 1 and len(sources) == 1  # Text that any pass has had is not read again.
        self._watcher = InputWatcher(sources, settings.quiet_seconds, enough, stop) if settings.watch else None
        self.pipes = {path: Pipe(source, path, stop) for source in sources for path in source.live_pipes}
        # Live text may be gone by the next start, so its readers get some time after a stop.
        self.halt = Grace(stop) if self._watcher or self.pipes else stop

    def looks(self) -> Iterable[bool]:
        """One item each time that the inputs should be read, which says whether they are quiet now."""
        return self._watcher.looks() if self._watcher else turns(self.pipes.values(), self._stop)

    def finished(self, path: Path) -> bool:
        """Whether the file's writer is done with it."""
        return not self._watcher or self._watcher.finished(path)
