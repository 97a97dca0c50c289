"""Files in S3, Google Cloud Storage and the Hugging Face hub, through fsspec.

Such a file is a `Path` like any other, in which `s3://bucket/key` has become `s3:/bucket/key`.
"""

import functools
import glob
import hashlib
import io
import logging
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path, PurePosixPath
from typing import Any, BinaryIO, cast

from mlm_pretrain.common import UserError, cause_of, extras

_GOOGLE = "Set GOOGLE_APPLICATION_CREDENTIALS, or FSSPEC_GS_TOKEN=anon for a public bucket."
_ACCESS = {
    "s3:": "Set AWS_PROFILE or the AWS keys, or FSSPEC_S3_ANON=true for a public bucket.",
    "gs:": _GOOGLE,
    "gcs:": _GOOGLE,
    "hf:": "A dataset's address begins with hf://datasets/, and a private or gated one needs HF_TOKEN.",
}
_PACKAGES = {"s3": "s3fs", "gs": "gcsfs", "gcs": "gcsfs", "hf": "fsspec"}
_VERSIONS = ("ETag", "generation", "etag", "blob_id", "mtime")  # The first of these that a listing has.
_CARD = re.compile(r"datasets/[^/]+/[^/]+/README\.md")
_BLOCK = 4 << 20
_TIMEOUT_SECONDS = 30


def is_url(path: Path) -> bool:
    return bool(path.parts) and path.parts[0] in _ACCESS


def url(path: Path) -> str:
    return path.parts[0] + "//" + "/".join(path.parts[1:])


def check(path: Path, watch: bool) -> None:
    try:
        found = any(files(path, lambda _: True))
    except OSError as error:
        raise UserError(f"cannot list {url(path)} ({error}). {_ACCESS[path.parts[0]]}") from None
    if not found and not watch:
        raise UserError(f"{url(path)}: no such file or folder. Check the address. {_ACCESS[path.parts[0]]}")


def files(path: Path, is_input: Callable[[str], bool]) -> Iterator[tuple[Path, int, int]]:
    """Of a file, a folder or a glob: each file's path, its size, and a number that changes with its contents."""
    system, name = _locate(path)
    with _as_os_error():
        system.invalidate_cache()
        _commit_of.cache_clear()
        matches = system.glob(name, detail=True) if glob.has_magic(name) else _found(system, name)
        listed = {}
        for match, facts in matches.items():
            inside = system.find(match, detail=True) if facts["type"] == "directory" else {match: facts}
            for one, its in inside.items():
                below = PurePosixPath(one).parts[len(PurePosixPath(match).parts) :]
                is_card = below and path.parts[0] == "hf:" and _CARD.fullmatch(one)
                if its["type"] == "file" and not one.endswith("/") and all(map(is_input, below)) and not is_card:
                    listed[one] = its
    for one, facts in listed.items():
        version = next((str(facts[key]) for key in _VERSIONS if facts.get(key)), "")
        yield Path(path.parts[0], one), facts["size"], int.from_bytes(hashlib.sha256(version.encode()).digest()[:7])


def open_file(path: Path) -> BinaryIO:
    system, name = _locate(path)
    with _as_os_error():
        return cast(BinaryIO, _File(_open_one_version(system, name, path.parts[0])))


def _open_one_version(system: Any, name: str, scheme: str) -> Any:
    """Each block is a request of its own, and a file may be replaced between two. Only s3fs sees to that by itself."""
    if scheme == "s3:":
        return system.open(name, "rb", block_size=_BLOCK)
    if scheme == "hf:":
        found = system.resolve_path(name)
        commit = _commit_of(found.repo_type, found.repo_id, found.revision)
        return system.open(f"{found.repo_type}s/{found.repo_id}@{commit}/{found.path_in_repo}", "rb", block_size=_BLOCK)
    return system.open(name, "rb", block_size=_BLOCK, generation=system.info(name)["generation"])


@functools.cache
def _commit_of(kind: str, repository: str, revision: str) -> str | None:
    from huggingface_hub import repo_info

    return repo_info(repository, repo_type=kind, revision=revision, timeout=_TIMEOUT_SECONDS).sha


def _found(system: Any, name: str) -> dict[str, Any]:
    try:
        facts = system.info(name)
    except FileNotFoundError:
        return {}
    return {facts["name"]: facts}


def _locate(path: Path) -> tuple[Any, str]:
    protocol = path.parts[0].removesuffix(":")
    if not extras.provide(_PACKAGES[protocol], "remote", url(path)):
        raise UserError(f"{url(path)} needs another package: pip install {_PACKAGES[protocol]}")
    import fsspec

    for name in ("fsspec", _PACKAGES[protocol]):
        logging.getLogger(name).setLevel(logging.CRITICAL)  # They would log the errors that they also raise.
    with _as_os_error():
        return fsspec.filesystem(protocol), "/".join(path.parts[1:])


@contextmanager
def _as_os_error() -> Iterator[None]:
    """Each store's client has errors of its own."""
    try:
        yield
    except Exception as error:
        raise OSError(cause_of(error)) from error


class _File(io.RawIOBase):
    def __init__(self, file: Any) -> None:
        self._file = file

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        with _as_os_error():
            return int(self._file.seek(offset, whence))

    def readinto(self, buffer: Any) -> int:
        with _as_os_error():
            return int(self._file.readinto(buffer))

    def close(self) -> None:
        self._file.close()
        super().close()
