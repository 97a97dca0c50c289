"""Every fsync and rename. When a function here returns, its effect survives a power cut."""

import errno
import json
import os
import shutil
from pathlib import Path
from typing import Any

_NO_ROOM = {errno.ENOSPC, errno.EDQUOT, errno.EFBIG}


def user_path(typed: str | os.PathLike[str]) -> Path:
    """With `~` expanded. `Path.expanduser` would raise on a name such as `~$notes.txt`."""
    return Path(os.path.expanduser(typed))


def is_disk_full(error: BaseException) -> bool:
    return isinstance(error, OSError) and error.errno in _NO_ROOM


def sync(path: Path) -> None:
    """Flush a file's contents, or a folder's list of names."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno != errno.EINVAL:  # Some network file systems cannot flush a folder.
            raise
    finally:
        os.close(descriptor)


def make_folder(path: Path) -> None:
    if not path.is_dir():
        make_folder(path.parent)
        path.mkdir(exist_ok=True)
        sync(path.parent)


def write(path: Path, data: bytes) -> None:
    """Write in place: for files in a folder that is renamed into sight afterwards."""
    path.write_bytes(data)
    sync(path)


def rename(source: Path, target: Path) -> None:
    os.replace(source, target)
    sync(target.parent)
    if source.parent != target.parent:
        sync(source.parent)


def replace(path: Path, data: bytes) -> None:
    """Give a file new contents. Readers, and a crash, see the old ones or the new ones."""
    write(_aside(path), data)
    rename(_aside(path), path)


def to_json(value: Any) -> bytes:
    """Readable JSON. Bytes in a file name that are not UTF-8 come out as escapes, and read back the same."""
    return (json.dumps(value, indent=2, ensure_ascii=False, default=str) + "\n").encode(errors="backslashreplace")


def link(path: Path, target: Path) -> None:
    """Point the symbolic link `path` at `target`, with no moment at which it is missing."""
    _aside(path).unlink(missing_ok=True)
    _aside(path).symlink_to(target)
    rename(_aside(path), path)


def truncate(path: Path, size: int) -> None:
    os.truncate(path, size)
    sync(path)


def remove(path: Path) -> None:
    """Remove a file or a whole folder, if it is there."""
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


def _aside(path: Path) -> Path:
    return path.with_name(f".{path.name}.tmp")
