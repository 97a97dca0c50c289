"""Find the folder that a model's name stands for. Within a process, a hub name stands for one commit."""

import math
import re
import sys
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from functools import partial
from pathlib import Path
from typing import Any
from urllib.parse import quote

from mlm_pretrain.common import UserError, cause_of, files, log, user_path

_REVISIONS = ".revisions"  # in a spool: a file for each hub name, with its commit
_HUB_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?(@\w[\w./-]*)?", re.ASCII)
_COMMIT = re.compile("[0-9a-f]{40}")
_LFS_POINTER = b"version https://git-lfs.github.com/spec/"
_TIMEOUT, _ASK_AGAIN_AFTER = 10.0, 60.0  # seconds
_commits: dict[str, str] = {}
_silent_at: dict[str, float] = {}  # when the hub gave no answer. A model takes many requests, and one wait is enough.
_spool: ContextVar[Path] = ContextVar("spool")


def locate(name: str, patterns: Sequence[str]) -> Path:
    """Return the local path of a file, a folder, a run folder's newest checkpoint, or a hub model.

    Of a hub model, only the files that match `patterns` are downloaded. NAME@REVISION pins a branch, tag or commit.
    """
    path = user_path(name)
    if (path / "settings.json").is_file() and (path / "checkpoints").is_dir():
        if not (path / "latest").exists():
            raise UserError(f"{name} is a run with no checkpoint yet. Wait for one, or `mlm-pretrain stop {name}`.")
        path = path / "latest"
    if path.exists():
        return path.resolve()  # Through `latest` once, so that all files come from one checkpoint.
    if not _HUB_NAME.fullmatch(name) or name.endswith((".json", ".txt")):
        raise UserError(f"{name}: no such file or folder. Check the path.")
    if name not in _commits and (commit := _kept_commit(name)):
        _commits[name] = commit
        log.info("taking %s at %.7s, the commit that %s was begun with", name, commit, _spool.get())
    try:
        folder = _download(name, list(patterns))
    except Exception as error:  # Which HTTP library raises depends on huggingface_hub's version.
        raise UserError(_why_not(name, error)) from error
    _commits[name] = folder.name
    _keep_commit(name)
    return folder


def split(name: str) -> tuple[str, str | None]:
    """A hub name's repository, and the revision that it pins. A path stays whole."""
    if user_path(name).exists() or not _HUB_NAME.fullmatch(name):
        return name, None
    repository, _, revision = name.partition("@")
    return repository, revision or None


def commit_of(name: str) -> str | None:
    """The commit whose files `locate` gives for this name, if it is a hub name."""
    return _commits.get(name)


@contextmanager
def keeping_commits(spool: Path, own: Mapping[str, str] = {}) -> Iterator[None]:
    """Have hub names stand for a run's `own` commits, or else for those that the spool was begun with.

    The spool keeps the commit of each name that is located meanwhile, so its producers and trainers share a tokenizer.
    """
    _commits.clear()
    _commits.update(own)
    token = _spool.set(spool)
    try:
        for name in own:
            _keep_commit(name)
        yield
    finally:
        _spool.reset(token)


def for_transformers(name: str) -> dict[str, Any]:
    """The arguments with which `from_pretrained` takes the same files as `locate`."""
    repository, revision = split(name)
    return {
        "pretrained_model_name_or_path": repository,
        "revision": _commits.get(name, revision),
        "local_files_only": name in _silent_at,  # transformers' listings have no timeout.
    }


def refuse_pointer(path: Path) -> None:
    """A clone made without git-lfs has a few lines of text in place of each large file."""
    with suppress(OSError), path.open("rb") as file:
        if _LFS_POINTER in file.read(len(_LFS_POINTER) + 3):  # after any byte-order mark
            raise UserError(
                f"{path} is a git-lfs pointer, not the file itself. Install git-lfs and run `git lfs pull` in "
                f"{path.parent}, or give the model's hub name."
            )


def _kept_commit(name: str) -> str | None:
    with suppress(LookupError, OSError, ValueError):
        if _COMMIT.fullmatch(commit := _commit_file(name).read_text().strip()):
            return commit
    return None


def _keep_commit(name: str) -> None:
    if not _kept_commit(name):
        with suppress(LookupError, OSError):  # A full disk must not stop a start, and the next one tries again.
            files.make_folder(_commit_file(name).parent)
            files.replace(_commit_file(name), _commits[name].encode())


def _commit_file(name: str) -> Path:
    """Raises LookupError outside `keeping_commits`."""
    return _spool.get() / _REVISIONS / quote(name, safe="")


def _download(name: str, patterns: list[str]) -> Path:
    """File by file, as transformers does.

    Some mirrors cannot list a commit, and `snapshot_download` then fails, or hands out a part of the model in silence.
    """
    from huggingface_hub import hf_hub_download, snapshot_download
    from huggingface_hub.errors import HfHubHTTPError
    from huggingface_hub.utils import disable_progress_bars

    if not sys.stderr.isatty():
        disable_progress_bars()
    repository, branch = split(name)
    revision = _commits.get(name, branch)
    cached = partial(snapshot_download, repository, revision=revision, allow_patterns=patterns, local_files_only=True)
    if time.monotonic() < _silent_at.get(name, -math.inf) + _ASK_AGAIN_AFTER:
        with suppress(OSError):
            return Path(cached())
    _silent_at.pop(name, None)
    try:
        wanted = _matching_files(repository, revision, branch, patterns)
    except Exception as error:
        if not isinstance(error, HfHubHTTPError):
            _silent_at[name] = time.monotonic()
        with suppress(OSError):
            return Path(cached())
        raise
    if not wanted:
        return Path(cached())
    for file in wanted:  # The first download resolves the branch, so that the cache finds it without a network.
        folder = Path(hf_hub_download(repository, file, revision=revision)).parents[file.count("/")]
        revision = folder.name
    return folder


def _matching_files(repository: str, revision: str | None, branch: str | None, patterns: list[str]) -> list[str]:
    from huggingface_hub import model_info
    from huggingface_hub.errors import HfHubHTTPError
    from huggingface_hub.utils import filter_repo_objects

    try:
        siblings = model_info(repository, revision=revision, timeout=_TIMEOUT).siblings
    except HfHubHTTPError:
        if revision == branch:
            raise
        siblings = model_info(repository, revision=branch, timeout=_TIMEOUT).siblings  # A mirror may list no commit.
    # A file in a subfolder comes only if a pattern names a subfolder.
    nested = [pattern for pattern in patterns if "/" in pattern]
    listed = [file.rfilename for file in siblings or ()]
    wanted = [*filter_repo_objects([file for file in listed if "/" not in file], allow_patterns=patterns)]
    return [*wanted, *(filter_repo_objects(listed, allow_patterns=nested) if nested else ())]


def _why_not(name: str, error: Exception) -> str:
    from huggingface_hub.errors import GatedRepoError, RevisionNotFoundError

    repository, revision = split(name)
    causes = (error, error.__cause__)
    if any(isinstance(cause, GatedRepoError) for cause in causes):
        return (
            f"{repository} is gated. Accept its terms on its page of the model hub, and set HF_TOKEN to an access "
            "token of that account."
        )
    if any(isinstance(cause, RevisionNotFoundError) for cause in causes):
        revision = _commits.get(name, revision or "main")
        return f"{repository} has no revision {revision!r}. After the @, give a branch, a tag or a commit."
    return (
        f"{name} is not a folder here, and the model hub did not supply it ({cause_of(error)}). Check the name, and "
        "for a private model set HF_TOKEN. Without a network, give a folder that holds the model's files, or set "
        "HF_ENDPOINT to a mirror."
    )
