"""Find the folder that a model's name stands for."""

import re
import sys
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path

from mlm_pretrain.common import UserError, cause_of, user_path

_HUB_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?(@\w[\w./-]*)?", re.ASCII)
_LFS_POINTER = b"version https://git-lfs.github.com/spec/"
_commits: dict[str, str] = {}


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
    try:
        folder = _download(*split(name), list(patterns))
    except Exception as error:  # Which HTTP library raises depends on huggingface_hub's version.
        raise UserError(_why_not(name, error)) from error
    _commits[name] = folder.name
    return folder


def split(name: str) -> tuple[str, str | None]:
    """A hub name's repository, and the revision that it pins. A path stays whole."""
    if user_path(name).exists() or not _HUB_NAME.fullmatch(name):
        return name, None
    repository, _, revision = name.partition("@")
    return repository, revision or None


def commit_of(name: str) -> str | None:
    """The commit whose files `locate` last gave for this name, if it is a hub name."""
    return _commits.get(name)


def refuse_pointer(path: Path) -> None:
    """A clone made without git-lfs has a few lines of text in place of each large file."""
    with suppress(OSError), path.open("rb") as file:
        if _LFS_POINTER in file.read(len(_LFS_POINTER) + 3):  # after any byte-order mark
            raise UserError(
                f"{path} is a git-lfs pointer, not the file itself. Install git-lfs and run `git lfs pull` in "
                f"{path.parent}, or give the model's hub name."
            )


def _download(repository: str, revision: str | None, patterns: list[str]) -> Path:
    """File by file, as transformers does.

    Some mirrors cannot list a commit, and `snapshot_download` then fails, or hands out a part of the model in silence.
    """
    from huggingface_hub import hf_hub_download, model_info, snapshot_download
    from huggingface_hub.utils import disable_progress_bars, filter_repo_objects

    if not sys.stderr.isatty():
        disable_progress_bars()
    cached = partial(snapshot_download, repository, revision=revision, allow_patterns=patterns, local_files_only=True)
    try:
        siblings = model_info(repository, revision=revision).siblings or ()
    except Exception:
        with suppress(OSError):
            return Path(cached())
        raise
    # A file in a subfolder comes only if a pattern names a subfolder.
    nested = [pattern for pattern in patterns if "/" in pattern]
    listed = [file.rfilename for file in siblings]
    wanted = [*filter_repo_objects([file for file in listed if "/" not in file], allow_patterns=patterns)]
    wanted += filter_repo_objects(listed, allow_patterns=nested) if nested else []
    paths = [Path(hf_hub_download(repository, file, revision=revision)) for file in wanted]
    return paths[0].parents[wanted[0].count("/")] if paths else Path(cached())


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
        return f"{repository} has no revision {revision or 'main'!r}. After the @, give a branch, a tag or a commit."
    return (
        f"{name} is not a folder here, and the model hub did not supply it ({cause_of(error)}). Check the name, and "
        "for a private model set HF_TOKEN. Without a network, give a folder that holds the model's files, or set "
        "HF_ENDPOINT to a mirror."
    )
