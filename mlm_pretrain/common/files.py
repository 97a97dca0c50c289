"""Every fsync and rename. When a function here returns, its effect survives a power cut."""

import errno
import json
import os
import secrets
import shutil
import time
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, TypeVar

T = TypeVar("T")

_NO_ROOM = {errno.ENOSPC, errno.EDQUOT, errno.EFBIG}
_TRANSIENT = {errno.EIO, errno.ESTALE, errno.ETIMEDOUT, errno.EAGAIN, errno.ENOMEM, errno.ENFILE, errno.EMFILE}
_PAUSES = (0.1, 0.5, 2.5)  # seconds
_LEFTOVER = ".leftover-"


def user_path(typed: str | os.PathLike[str]) -> Path:
    """With `~` expanded. `Path.expanduser` would raise on a name such as `~$notes.txt`."""
    return Path(os.path.expanduser(typed))


def is_disk_full(error: BaseException) -> bool:
    in_sqlite = getattr(error, "sqlite_errorname", None) in ("SQLITE_FULL", "SQLITE_IOERR_WRITE")  # or a used-up quota
    return in_sqlite or (isinstance(error, OSError) and error.errno in _NO_ROOM)


def with_retries(read: Callable[[], T]) -> T:
    """Read, and try again for a few seconds after a transient error, as on a network file system."""
    for pause in _PAUSES:
        try:
            return read()
        except OSError as error:
            if error.errno not in _TRANSIENT:
                raise
        time.sleep(pause)
    return read()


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


def write(path: Path, data: bytes | Iterable[bytes]) -> None:
    """Write in place: for files in a folder that is renamed into sight afterwards."""
    with path.open("wb") as file:
        file.writelines([data] if isinstance(data, bytes) else data)
    sync(path)


def rename(source: Path, target: Path) -> None:
    os.replace(source, target)
    sync(target.parent)
    if source.parent != target.parent:
        sync(source.parent)


def replace(path: Path, data: bytes | Iterable[bytes]) -> None:
    """Give a file new contents. Readers, and a crash, see the old ones or the new ones."""
    try:
        write(_temporary(path), data)
    except OSError:
        _temporary(path).unlink(missing_ok=True)  # On a full disk, it has taken the last of the room.
        raise
    rename(_temporary(path), path)


def to_json(value: Any) -> bytes:
    """Readable JSON. Bytes in a file name that are not UTF-8 come out as escapes, and read back the same."""
    return (json.dumps(value, indent=2, ensure_ascii=False, default=str) + "\n").encode(errors="backslashreplace")


def link(path: Path, target: Path) -> None:
    """Point the symbolic link `path` at `target`, with no moment at which it is missing."""
    _temporary(path).unlink(missing_ok=True)
    _temporary(path).symlink_to(target)
    rename(_temporary(path), path)


def truncate(path: Path, size: int) -> None:
    os.truncate(path, size)
    sync(path)


def remove(path: Path) -> None:
    """Remove a file or a whole folder, if it is there.

    NFS keeps a file that someone has open, and so its folder. That gets a hidden name, and goes with a later one.
    """
    if path.is_symlink() or path.is_file():
        path.unlink(missing_ok=True)
        return
    for folder in (*path.parent.glob(f"{_LEFTOVER}*"), path):
        shutil.rmtree(folder, ignore_errors=True)
    if path.exists():
        rename(path, path.with_name(_LEFTOVER + secrets.token_hex(4)))


def _temporary(path: Path) -> Path:
    return path.with_name(f".{path.name}.tmp")
