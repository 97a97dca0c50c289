"""Report the lines and files that cannot be read, and how others are read."""

from collections import Counter
from pathlib import Path

from mlm_pretrain.common import UserError, log
from mlm_pretrain.formats.problems import Report, Unreadable
from producer.sources.inputs import label

_LOGGED = 20  # rejected lines of one file


class Rejections:
    """Reports each bad line or file once, however many passes meet it, and gives each kind of advice once."""

    def __init__(self, gives_advice: bool = True) -> None:
        self._gives_advice = gives_advice
        self.counts: Counter[str] = Counter()
        self.first: str | None = None
        self.overflow: Path | None = None  # The file that lists what would flood the log.
        self._last_line: dict[Path, tuple[int, int]] = {}  # with the number of its member before it
        self._lines: Counter[Path] = Counter()
        self._files: set[Path] = set()
        self._topics: set[str] = set()

    def of_lines(self, path: Path) -> Report:
        """What one reading of a file reports its bad lines to."""
        return _FileReport(self, path, self._last_line.get(path, (0, 0)))

    def line(self, path: Path, spot: tuple[int, int], reason: str, report: str) -> None:
        self._last_line[path] = spot
        self._lines[path] += 1
        self._report(path, reason, report, self._lines[path])

    def file(self, path: Path, error: Unreadable | OSError) -> None:
        if isinstance(error, OSError):
            error = Unreadable("unreadable_file", f"cannot read it ({error.strerror or error}).")
        if path not in self._files:
            self._files.add(path)
            self._report(path, error.reason, f"{label(path)}: {error}")

    def advise(self, topic: str, advice: str) -> None:
        if self._gives_advice and topic not in self._topics:
            self._topics.add(topic)
            log.warning("%s Other such files are not named.", advice)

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
        try:
            with self.overflow.open("a", encoding="utf-8", errors="backslashreplace") as file:
                print(report, file=file)
        except OSError:  # A full disk must not pass for a fault of the file that is being read.
            log.warning("%s", report)


class _FileReport(Report):
    def __init__(self, rejections: Rejections, path: Path, reported: tuple[int, int]) -> None:
        super().__init__()
        self._rejections, self._path, self._reported = rejections, path, reported

    def reject(self, reason: str, line: int, message: str) -> None:
        if (spot := (self.members, line)) > self._reported:
            self._rejections.line(self._path, spot, reason, f"{self._name}{f':{line}' if line else ''}: {message}")

    def advise(self, topic: str, message: str) -> None:
        self._rejections.advise(topic, f"{self._name}: {message}")

    @property
    def _name(self) -> str:
        return f"{label(self._path)} > {self.member}" if self.member else label(self._path)
