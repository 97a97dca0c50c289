"""Copy a checkpoint's model out of a run, whose trainer may be adding and pruning checkpoints meanwhile."""

import errno
import hashlib
import json
import secrets
import shutil
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Literal

from mlm_pretrain.common import UserError, files, hub, log
from mlm_pretrain.reports.card import model_card
from mlm_pretrain.reports.judging import remark_on_choice
from mlm_pretrain.run import checksums
from mlm_pretrain.run.checkpoints import (
    TRAINER,
    Checkpoints,
    model_file_names,
    read_progress,
    step_folders,
    step_of,
)
from mlm_pretrain.run.folder import RunFolder, read_json
from mlm_pretrain.run.journal import Journal
from mlm_pretrain.run.scores import Scores
from mlm_pretrain.text import sentence_modules

Choice = int | Literal["latest", "best"]
Add = Callable[[Path], None]  # It may add files to the folder, once the model is in it.

_CONFIG, _WEIGHTS, _CARD = "config.json", "model.safetensors", "README.md"
_OF_A_MODEL = (
    *(_CONFIG, _WEIGHTS, _CARD, "bert4torch_config.json", "generation_config.json", "chat_template.jinja", "*.model"),
    *("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json"),
    *("vocab.txt", "vocab.json", "merges.txt"),
)
_STAGING = ".exporting-"


def export(
    run: RunFolder,
    target: Path,
    choice: Choice = "latest",
    *,
    blend: float = 0.0,
    bf16: bool = False,
    add: Add = lambda _: None,
) -> int:
    """Write a model folder at `target`, whole or not at all. Return the step that it is of."""
    _find(run, choice)  # A refusal comes before any folder is made.
    if blend and not Checkpoints(run).has_first():
        pretrained = (read_json(run.settings) or {}).get("pretrained")
        raise UserError(
            f"{run.path} has no first model to blend with. Only a run that continues a pretrained model under "
            f"--continual keeps one. {'Resume it with --continual, or leave' if pretrained else 'Leave'} out --blend."
        )
    with staged(target.resolve(), "--to") as staging:
        step = _copy_chosen(run, choice, staging)
        if blend:
            _blend(staging, run.first, blend)
        if bf16:
            _to_bf16(staging)
        add(staging)
        card = model_card(run, step, target.resolve().name, staging, blend)
        (staging / _CARD).write_bytes(card.encode())
    if remark := remark_on_choice(Scores(Journal(run.evaluations).read()), step, _kept(run)):
        log.warning("%s", remark)
    return step


def names_a_model(path: Path) -> bool:
    """A model's folder or a hub name, as opposed to a run's folder."""
    is_in_a_folder = len(path.parts) > 2 or path.is_absolute() or (len(path.parts) == 2 and path.parent.exists())
    return (path / _CONFIG).is_file() or not (path.exists() or is_in_a_folder)


def export_model(name: str, target: Path, *, bf16: bool, add: Add) -> None:
    """Only a model's own files are copied, and nothing else that lies in its folder."""
    folder = hub.locate(name, _OF_A_MODEL)
    if not (folder / _WEIGHTS).is_file():
        raise UserError(f"{name} has no {_WEIGHTS}. Save it with transformers' `save_pretrained` first.")
    with staged(target.resolve(), "--to") as staging:
        for path in (path for pattern in _OF_A_MODEL for path in folder.glob(pattern)):
            shutil.copyfile(path, staging / path.name)
        for file, data in sentence_modules.fetch(name, folder).items():
            (staging / file).parent.mkdir(parents=True, exist_ok=True)
            (staging / file).write_bytes(data)
        if bf16:
            _to_bf16(staging)
        add(staging)


def _kept(run: RunFolder) -> dict[int, Path]:
    return {step_of(folder): folder for folder in (*step_folders(run.checkpoints), *step_folders(run.milestones))}


def _find(run: RunFolder, choice: Choice) -> Path:
    checkpoints, kept = step_folders(run.checkpoints), _kept(run)
    if not kept:
        raise UserError(f"{run.path} has no checkpoint yet. Wait for one, or `mlm-pretrain stop {run.path}`.")
    if choice == "latest":
        return checkpoints[-1] if checkpoints else kept[max(kept)]
    if choice == "best":
        if not run.best.is_symlink():
            raise UserError(
                f"{run.path} has no best checkpoint, which takes --eval-data or the producer's --held-out. "
                "Leave out --checkpoint."
            )
        return run.path / run.best.readlink()
    if choice not in kept:
        steps = ", ".join(map(str, sorted(kept)))
        raise UserError(f"{run.path} has no checkpoint of step {choice}. Give --checkpoint one of {steps}.")
    return kept[choice]


def _copy_chosen(run: RunFolder, choice: Choice, staging: Path) -> int:
    folder = _find(run, choice)
    while True:
        try:
            _copy(folder, staging, sealed=folder.parent == run.checkpoints)
            return step_of(folder)
        except OSError as error:
            if error.errno not in (errno.ENOENT, errno.ESTALE):  # NFS takes a deleted file from its readers.
                raise
            tried, folder = folder, _find(run, choice)
            if folder == tried:  # So it was not pruned.
                raise _damaged(folder, f"{Path(error.filename or 'a file').name} is missing") from None


def _copy(folder: Path, staging: Path, *, sealed: bool) -> None:
    """All files are opened first, since pruning cannot take an open file away. A milestone has no checksums."""
    with ExitStack() as stack:
        digests = _checksums(folder) if sealed else {}
        names = digests or {_CONFIG, _WEIGHTS, *model_file_names(folder)}
        opened = {name: stack.enter_context((folder / name).open("rb")) for name in names}
        for name, source in opened.items():
            (staging / name).parent.mkdir(parents=True, exist_ok=True)
            with (staging / name).open("w+b") as copy:
                shutil.copyfileobj(source, copy)
                copy.seek(0)
                if sealed and hashlib.file_digest(copy, "sha256").hexdigest() != digests[name]:
                    raise _damaged(folder, f"{name} has changed")


def _checksums(folder: Path) -> dict[str, str]:
    """Of the model's files, without the trainer's."""
    with suppress(ValueError, KeyError, TypeError, AttributeError):
        read_progress(folder)  # It refuses a later release's checkpoint.
        digests = checksums.read(folder)
        if any(name.startswith(f"{TRAINER}/") for name in digests):
            return {name: digest for name, digest in digests.items() if not name.startswith(f"{TRAINER}/")}
    raise _damaged(folder, f"its {TRAINER} folder cannot be read")


def _damaged(folder: Path, damage: str) -> UserError:
    return UserError(f"{folder} is damaged: {damage}. Choose another with --checkpoint STEP.")


def _blend(folder: Path, first: Path, share: float) -> None:
    from safetensors.torch import load, load_file, save

    data, ours = b"", load_file(folder / _WEIGHTS)
    with suppress(OSError, UserError):
        if hashlib.sha256(found := (first / _WEIGHTS).read_bytes()).hexdigest() == _checksums(first).get(_WEIGHTS):
            data = found
    if not data:
        raise UserError(
            f"{first} is damaged. Remove it and resume the run, which takes the first model from its source again, "
            "or leave out --blend."
        )
    theirs = load(data)
    if {name: tensor.shape for name, tensor in theirs.items()} != {name: tensor.shape for name, tensor in ours.items()}:
        raise UserError(f"{first} has another shape than the run's model: its source had changed. Leave out --blend.")
    mixed = {name: tensor.lerp(theirs[name], share) for name, tensor in ours.items()}
    files.replace(folder / _WEIGHTS, save(mixed, metadata={"format": "pt"}))


def _to_bf16(folder: Path) -> None:
    from safetensors.torch import load_file, save

    tensors = load_file(folder / _WEIGHTS)
    halved = {name: tensor.bfloat16() if tensor.is_floating_point() else tensor for name, tensor in tensors.items()}
    files.replace(folder / _WEIGHTS, save(halved, metadata={"format": "pt"}))
    config = json.loads((folder / _CONFIG).read_bytes())
    (folder / _CONFIG).write_bytes(files.to_json(config | {"dtype": "bfloat16"}))


def require_free(target: Path, flag: str) -> None:
    if target.exists() and not (target.is_dir() and all(path.name.startswith(_STAGING) for path in target.iterdir())):
        raise UserError(f"{target} exists and is not an empty folder. Remove it, or choose another {flag}.")


@contextmanager
def staged(target: Path, flag: str) -> Iterator[Path]:
    """A hidden folder that becomes `target`. An empty `target` is filled instead, as it may be a mount point."""
    require_free(target, flag)
    exists = target.exists()
    staging = (target if exists else target.parent) / f"{_STAGING}{secrets.token_hex(4)}"
    files.make_folder(staging)
    try:
        yield staging
        for path in staging.glob("*/**/*"):
            files.sync(path)
        for path in sorted(staging.iterdir(), key=lambda path: path.name == _WEIGHTS):  # No model until it is whole.
            files.sync(path)
            if exists:
                files.rename(path, target / path.name)
        if not exists:
            files.sync(staging)
            files.rename(staging, target)
    finally:
        files.remove(staging)
