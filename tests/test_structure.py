"""Imports point one way, and the light parts stay light."""

import ast
import subprocess
import sys

import pytest

from tests.support import ROOT

HEAVY = ("torch", "bert4torch", "transformers")


def imports(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def ours(*names):
    return tuple(f"mlm_pretrain.{name}" for name in names)


FORBIDDEN = {
    "mlm_pretrain": ("producer",),
    "producer": (*HEAVY, *ours("models", "training", "inference", "run", "ranks")),
    "mlm_pretrain/config": (*HEAVY, *ours("models", "training", "spool", "run", "text")),
    "mlm_pretrain/text": (*HEAVY, *ours("models", "training", "spool", "run")),
    "mlm_pretrain/spool": (*HEAVY, *ours("models", "training", "text", "run")),
    "mlm_pretrain/run": (*HEAVY, *ours("models", "training", "inference")),
    "mlm_pretrain/results": ("bert4torch", "transformers", *ours("inference", "loop", "service")),
    "mlm_pretrain/models": ("transformers", *ours("spool", "run", "training", "inference")),
    "mlm_pretrain/training": ("transformers", *ours("inference", "ranks", "loop", "service")),
    "mlm_pretrain/ranks": ("transformers", *ours("inference", "spool", "loop", "service")),
    **{f"mlm_pretrain/{name}.py": ours("inference") for name in ("loop", "dataset", "callbacks", "service")},
}


@pytest.mark.parametrize("part", FORBIDDEN)
def test_imports_point_one_way(part):
    paths = [ROOT / part] if part.endswith(".py") else list((ROOT / part).rglob("*.py"))
    assert paths
    prefixes = tuple(f"{name}." for name in FORBIDDEN[part])
    assert [(path.name, name) for path in paths for name in imports(path) if f"{name}.".startswith(prefixes)] == []


@pytest.mark.parametrize("words", ["mlm_pretrain --help", "mlm_pretrain train --help", "producer --help"])
def test_help_imports_nothing_heavy(words):
    done = subprocess.run([sys.executable, "-X", "importtime", "-m", *words.split()], capture_output=True, text=True)
    assert done.returncode == 0 and done.stdout.startswith("usage: mlm-pr")
    loaded = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "argparse" in loaded and loaded.isdisjoint([*HEAVY, "huggingface_hub", "pyarrow"])
