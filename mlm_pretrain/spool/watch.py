"""Notice when files come into a folder or leave it."""

import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from watchdog import events
from watchdog.observers import Observer

from mlm_pretrain.common import log

# Not reads, or a scan of the folder would cause the next one; and not each write of a copy, only its end.
_CHANGES: list[type[events.FileSystemEvent]] = [
    events.FileCreatedEvent,
    events.FileClosedEvent,
    events.FileMovedEvent,
    events.FileDeletedEvent,
]


def disable_move_delay() -> bool:
    """When a file leaves, as at each claim, watchdog holds all events back for 0.5 s in case it turns up again.

    Turn that off, and say whether there was such a thing to turn off.
    """
    for module, name in (
        ("inotify_move_event_grouper", "InotifyMoveEventGrouper"),
        ("inotify_buffer", "InotifyBuffer"),
    ):
        queue = getattr(sys.modules.get(f"watchdog.observers.{module}"), name, None)
        if queue and hasattr(queue, "delay"):
            queue.delay = 0.0
            return True
    return False


@contextmanager
def watching(folder: Path, changed: threading.Event) -> Iterator[None]:
    """Set `changed` at each change. Wait on it with a timeout: network file systems send no events."""
    handler = events.FileSystemEventHandler()
    handler.on_any_event = lambda event: changed.set()  # type: ignore[method-assign]
    with observing(folder, handler, _CHANGES):
        yield


@contextmanager
def observing(
    folder: Path,
    handler: events.FileSystemEventHandler,
    kinds: list[type[events.FileSystemEvent]],
    recursive: bool = False,
) -> Iterator[None]:
    """Tell `handler` of changes, unless the system has no watches left. The caller must also poll."""
    disable_move_delay()
    observer = Observer()
    try:
        observer.schedule(handler, str(folder), recursive=recursive, event_filter=kinds)
        observer.start()
    except OSError as error:
        log.warning("cannot watch %s (%s), so changes are found by polling alone", folder, error)
    try:
        yield
    finally:
        if observer.is_alive():
            observer.stop()
            observer.join()
