"""For --watch: keep a listing of the inputs, and say when they are worth another look.

watchdog tells of changes at once. A scan backs it up, since network file systems and linked folders send no events.
"""

import os
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from functools import partial
from pathlib import Path

from watchdog import events

from mlm_pretrain.common import log
from mlm_pretrain.formats.problems import Stopped
from mlm_pretrain.spool.watch import observing
from producer.sources.inputs import Signature, Source, is_input

SETTLE_SECONDS = 5.0  # Writers pause in the middle of a line, so this is the least wait for the rest of one.
GATHER_SECONDS = 5.0  # at most, that new text waits for more
SCAN_SECONDS, REMOTE_SCAN_SECONDS = 1.0, 30.0  # at least, between scans that no event has asked for
_TICK_SECONDS = 0.1
_ABSENT = Signature(0, 0, 0)
_CHANGES: list[type[events.FileSystemEvent]] = [  # not reads, which we make ourselves
    *(events.FileCreatedEvent, events.FileModifiedEvent, events.FileMovedEvent, events.FileDeletedEvent),
    *(events.DirCreatedEvent, events.DirMovedEvent, events.DirDeletedEvent),
]


class InputWatcher(events.FileSystemEventHandler):
    """Each look ends in a short record, so a trickle of text may gather for a moment, or until it is `enough` bytes."""

    def __init__(self, sources: Sequence[Source], quiet_seconds: float, enough: int, stop: threading.Event) -> None:
        self._quiet, self._enough, self._stop = quiet_seconds, enough, stop
        self._settle = max(quiet_seconds, SETTLE_SECONDS)
        self._listings: dict[Source, dict[Path, Signature]] = {source: {} for source in sources}
        self._unreadable: dict[Source, dict[Path, OSError]] = {}
        self._since: dict[Path, float] = {}  # each file's last change, on our own clock
        self._arrivals: set[Path] = set()  # that no look has met quiet yet
        self._touched: set[str] = set()  # by events, in another thread
        self._own: tuple[str, ...] = ()  # paths whose changes are no news
        self._changed, self._grown = time.monotonic(), enough
        self._scanned = self._scan_took = 0.0
        self._scan_wanted = True
        has_remote = any(len(source.local) < len(source.inputs) for source in sources)
        self._scan_seconds = REMOTE_SCAN_SECONDS if has_remote else SCAN_SECONDS

    def on_any_event(self, event: events.FileSystemEvent) -> None:
        for path in map(os.fsdecode, filter(None, (event.src_path, event.dest_path))):
            if not f"{path}{os.sep}".startswith(self._own):
                self._touched.add(path)

    def finished(self, path: Path) -> bool:
        """Whether a file has stayed unchanged for so long that its end can be taken as it is."""
        self._refresh()  # Endless passes never come back to `looks`.
        if time.monotonic() - self._since.get(path, time.monotonic()) < self._settle:
            return False
        listed = ((source, listing[path]) for source, listing in self._listings.items() if path in listing)
        return any(source.signature(path, signature) == signature for source, signature in listed)

    def looks(self) -> Iterator[bool]:
        """Yield when it is time to read, and whether all is quiet, so that a partly filled shard should go out."""
        with ExitStack() as stack:
            for folder, recursive in self._folders().items():
                stack.enter_context(observing(folder, self, _CHANGES, recursive))
            for source in self._listings:
                source.watched = partial(self._listing, source)
            self._refresh()
            self._arrivals.clear()
            log.info("watching for new files and appended lines")
            looked = 0.0
            while True:
                now = time.monotonic()
                quiet = any(looked < self._changed + seconds <= now for seconds in (self._quiet, self._settle))
                arrived = {path for path in self._arrivals if self._since.get(path, 0) + self._quiet <= now}
                has_gathered = self._grown >= self._enough or (self._grown and looked + GATHER_SECONDS <= now)
                if quiet or has_gathered or (arrived and looked + self._quiet <= now):
                    looked, self._grown, self._arrivals = now, 0, self._arrivals - arrived
                    yield quiet
                if self._stop.wait(_TICK_SECONDS):
                    raise Stopped
                self._refresh()

    def _folders(self) -> dict[Path, bool]:
        """Those to watch, and whether to any depth. A file is watched through its folder, as it may be replaced."""
        folders: dict[Path, bool] = {}
        for path in (path for source in self._listings for path in source.local):
            folder = next(filter(os.path.isdir, (path, *path.parents)))
            folders[folder] = folders.get(folder) or not (path.is_file() and path.parent == folder)
        return folders

    def _listing(self, source: Source) -> tuple[dict[Path, Signature], dict[Path, OSError]]:
        self._refresh(at_once=True)
        return dict(self._listings[source]), self._unreadable[source]

    def _refresh(self, *, at_once: bool = False) -> None:
        """A file that grows costs one `stat`. Any other change asks for a scan, which a large tree gets less often."""
        for _ in range(len(self._touched)):
            path = Path(self._touched.pop())
            having = [source for source, listing in self._listings.items() if path in listing]
            for source in having:
                listing = self._listings[source]
                new = source.signature(path, listing[path])
                if new and new.inode == listing[path].inode and new.size >= listing[path].size:
                    self._note(path, listing[path], new)
                    listing[path] = new
                else:
                    self._scan_wanted = True
            self._scan_wanted |= not having and is_input(path.name)
        pause = max(self._scan_seconds, 50 * self._scan_took)
        if self._scan_wanted:
            pause = 0 if at_once else 3 * self._scan_took
        if time.monotonic() >= self._scanned + pause:
            self._scan()

    def _scan(self) -> None:
        began, self._scan_wanted = time.monotonic(), False
        for source, before in self._listings.items():
            self._unreadable[source] = {}
            self._listings[source] = source.scan(self._unreadable[source].__setitem__)
            for path, signature in self._listings[source].items():
                self._note(path, before.pop(path, _ABSENT), signature)
            for path in before:
                self._since.pop(path, None)
        self._own = tuple(f"{path}{os.sep}" for source in self._listings for path in source.excluded | source.left_out)
        self._scanned = time.monotonic()
        self._scan_took = self._scanned - began

    def _note(self, path: Path, old: Signature, new: Signature) -> None:
        if old != new:
            self._since[path] = self._changed = time.monotonic()
            is_rotated = old is not _ABSENT and (new.inode != old.inode or new.size < old.size)
            self._grown += self._enough if is_rotated else new.size - old.size  # The next rotation may delete it.
        if old is _ABSENT:
            self._arrivals.add(path)
