"""Know what must not be trained in a folder: what training itself leaves there, and a dataset's test split."""

import os
from pathlib import Path

from mlm_pretrain.spool import format

_SIGNS = {
    "a run folder": [
        *([f".{role}.lock"] for role in ("supervisor", "starter", "trainer")),  # One is there before any other file.
        ["settings.json", "metrics.jsonl", "checkpoints"],
    ],
    "a spool": [[format.PRODUCERS], [format.CLAIMED], [format.HELD_OUT]],
    "a model": [["config.json", "model.safetensors"], ["config.json", "pytorch_model.bin"]],
}


def kind_of(folder: Path, is_named: bool = False) -> str | None:
    """None for a folder that may hold text."""
    is_for_testing = not is_named and folder.name.startswith(("test", "val", "dev"))
    if is_for_testing and (folder.parent / "dataset_dict.json").exists():
        return "a dataset's split for testing"
    for kind, signs in _SIGNS.items():
        if any(all(os.path.lexists(folder / name) for name in names) for names in signs):
            return kind
    return None


def is_of_a_shard(path: Path) -> bool:
    """The stock producer leaves no other sign in its spool."""
    is_part = path.suffix in (format.MANIFEST, format.DATA, format.INDEX, format.BACKUP)
    return is_part and all(os.path.lexists(path.with_suffix(suffix)) for suffix in (format.INDEX, format.DATA))


def is_of_a_retrieval_test(path: Path) -> bool:
    """In BEIR's layout, the queries and their judgments lie beside the corpus."""
    is_part = path.name == "qrels" or path.name.startswith("queries.") or path.parent.name == "qrels"
    folder = path.parents[path.parent.name == "qrels"] if is_part else None
    return bool(folder and (folder / "qrels").is_dir() and any(folder.glob("corpus.*")))
