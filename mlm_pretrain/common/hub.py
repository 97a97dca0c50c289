"""Find the folder that a model's name stands for."""

import re
import sys
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path

from mlm_pretrain.common import UserError, cause_of, user_path

_HUB_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?", re.ASCII)


def locate(name: str, patterns: Sequence[str]) -> Path:
    """Return the local path of a file, a folder, a run folder's newest checkpoint, or a hub model.

    Of a hub model, only the files that match `patterns` are downloaded.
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
        return _download(name, list(patterns))
    except Exception as error:  # Which HTTP library raises depends on huggingface_hub's version.
        raise UserError(
            f"{name} is not a folder here, and the model hub did not supply it ({cause_of(error)}). Check the name. "
            "Without a network, give a folder that holds the model's files, or set HF_ENDPOINT to a mirror."
        ) from error


def _download(name: str, patterns: list[str]) -> Path:
    """File by file, as transformers does.

    Some mirrors cannot list a commit, and `snapshot_download` then fails, or hands out a part of the model in silence.
    """
    from huggingface_hub import hf_hub_download, model_info, snapshot_download
    from huggingface_hub.utils import disable_progress_bars, filter_repo_objects

    if not sys.stderr.isatty():
        disable_progress_bars()
    cached = partial(snapshot_download, name, allow_patterns=patterns, local_files_only=True)
    try:
        listed = [file.rfilename for file in model_info(name).siblings or () if "/" not in file.rfilename]
    except Exception:
        with suppress(OSError):
            return Path(cached())
        raise
    paths = [hf_hub_download(name, file) for file in filter_repo_objects(listed, allow_patterns=patterns)]
    return Path(paths[0]).parent if paths else Path(cached())
