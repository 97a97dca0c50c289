"""Report the lines and files that cannot be read."""

from collections import Counter
from pathlib import Path

from mlm_pretrain.common import UserError, log
from producer.reading.problems import Reject, Unreadable
from producer.reading.sources import label

_LOGGED = 20  # rejected lines of one file


class Rejections:
    """Reports each bad line or file once, however many passes meet it."""

    def __init__(self) -> None:
        self.counts: Counter[str] = Counter()
        self.first: str | None = None
        self.overflow: Path | None = None  # The file that lists what would flood the log.
        self._last_line: dict[Path, int] = {}
        self._lines: Counter[Path] = Counter()
        self._files: set[Path] = set()

    def of_lines(self, path: Path) -> Reject:
        """What one reading of a file reports its bad lines to."""
        reported = self._last_line.get(path, 0)

        def reject(reason: str, number: int, message: str) -> None:
            if number > reported:
                self._last_line[path] = number
                self._lines[path] += 1
                self._report(path, reason, f"{label(path)}:{number}: {message}", self._lines[path])

        return reject

    def file(self, path: Path, error: Unreadable | OSError) -> None:
        if isinstance(error, OSError):
            error = Unreadable("unreadable_file", f"cannot read it ({error.strerror or error}).")
        if path not in self._files:
            self._files.add(path)
            self._report(path, error.reason, f"{label(path)}: {error}")

    def forget(self, path: Path) -> None:
        """The file has new contents, with faults of their own."""
        self._last_line.pop(path, None)
        self._files.discard(path)

    def no_text(self) -> UserError:
        return UserError(f"no text was found. {self.first or 'The inputs are empty: check their paths.'}")

    def _report(self, path: Path, reason: str, report: str, lines: int = 0) -> None:
        self.counts[reason] += 1
        self.first = self.first or report
        if lines <= _LOGGED or not self.overflow:
            log.warning("%s", report)
            return
        if lines == _LOGGED + 1:
            log.warning("%s: more lines are rejected. They are listed in %s", label(path), self.overflow)
        with self.overflow.open("a", encoding="utf-8", errors="backslashreplace") as file:
            print(report, file=file)
