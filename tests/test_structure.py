"""Imports point one way, the light parts stay light, and each thing is known in few places."""

import ast
import graphlib
import re
import subprocess
import sys

import pytest

from mlm_pretrain.config.families import FAMILIES
from tests.imports import chain, graph, sources, within
from tests.support import ROOT

HEAVY = ("torch", "bert4torch", "transformers")


def ours(*names):
    return tuple(f"mlm_pretrain.{name}" for name in names)


STORY = ours("api", "service", "assembly", "startup", "callbacks", "progress_log", "loop", "dataset")
PARTS = ours("extending", "finetuning", "serving", "distributed", "evaluation", "training", "objectives")
PARTS += ours("models", "hardware")
LIGHT = ours("tasks", "reports", "guards", "operations", "stream", "inputs", "monitoring", "run")
LIGHT += ours("spool", "text", "formats", "config", "common")
LAYERS = (*ours("cli"), *STORY, *PARTS, *LIGHT)
FAMILY_FILES = {f"mlm_pretrain.models.families.{kind.replace('-', '_')}" for kind in FAMILIES}

TREES = sources(ROOT, "mlm_pretrain", "producer")
NAMED, LOADED = graph(TREES, for_types=True), graph(TREES, for_types=False)
LOADED["mlm_pretrain.models.families"] |= FAMILY_FILES  # It imports them by name.

# The ways to transformers: other families' networks, and the tokenizer, which the producer asks for in a child process.
for imports in (NAMED, LOADED):
    for module in ours("models.adapter", "text.auto_tokenizer"):
        imports[module] = {name for name in imports[module] if not within(name, ["transformers"])}

# Beyond what the order of the layers says, and through any number of other modules.
FORBIDDEN = {
    "mlm_pretrain": ("producer",),
    "producer": (*HEAVY, *LAYERS[:-5]),
    **dict.fromkeys(LIGHT, HEAVY),
    **dict.fromkeys(STORY, ours("finetuning", "serving")),
    **dict.fromkeys(ours("distributed", "evaluation", "training", "objectives"), ("transformers",)),
    "mlm_pretrain.distributed": ("transformers", *ours("spool")),
    "mlm_pretrain.models": ("transformers", *ours("spool", "run")),
    "mlm_pretrain.models.export": ("transformers", "bert4torch"),  # It copies from a run.
    "mlm_pretrain.serving.server": ("bert4torch",),
    "mlm_pretrain.serving.console": ("bert4torch",),
}


@pytest.mark.parametrize("part", FORBIDDEN)
def test_a_part_does_not_reach_what_it_must_do_without(part):
    modules = [
        name for name in TREES if within(name, [part]) and (name == part or name not in FORBIDDEN or "." not in part)
    ]
    assert modules
    assert [way for name in modules if (way := chain(LOADED, name, FORBIDDEN[part]))] == []
    assert [(name, other) for name in modules for other in NAMED[name] if within(other, FORBIDDEN[part])] == []


@pytest.mark.parametrize("layer", LAYERS)
def test_imports_point_down(layer):
    modules, above = [name for name in TREES if within(name, [layer])], LAYERS[: LAYERS.index(layer)]
    assert modules
    assert [(name, other) for name in modules for other in NAMED[name] if within(other, above)] == []


def test_the_producers_stages_import_only_earlier_ones():
    stages = [
        f"producer.{name}"
        for name in ("sources", "cleaning", "records", "publishing", "pipeline", "cli", "child", "sampling")
    ]
    for number, stage in enumerate(stages, 1):
        modules = [name for name in TREES if within(name, [stage])]
        assert modules
        assert [(name, other) for name in modules for other in NAMED[name] if within(other, stages[number:])] == []
    others = {name for name in TREES if name.startswith("producer") and not within(name, stages)}
    assert others == {"producer", "producer.__main__"}


def test_the_spool_takes_from_text_only_what_a_record_is():
    taken = set().union(*(NAMED[name] for name in TREES if within(name, ours("spool"))))
    assert {name for name in taken if within(name, ours("text"))} == set(ours("text.model_kinds", "text.records"))


def test_there_is_no_cycle():
    assert set(graphlib.TopologicalSorter(NAMED).static_order()) >= TREES.keys()


def test_an_import_is_followed_through_modules_packages_and_functions(tmp_path):
    files = {
        "a": "from p.b import f",
        "b": "def f():\n    from p.c import d",
        "c/d": "",
        "c/__init__": "import torch.nn",
    }
    (tmp_path / "p/c").mkdir(parents=True)
    for name, text in files.items():
        (tmp_path / f"p/{name}.py").write_text(text)
    imports = graph(sources(tmp_path, "p"), for_types=False)
    assert chain(imports, "p.a", HEAVY) == ["p.a", "p.b", "p.c.d", "p.c", "torch.nn"]
    assert chain(imports, "p.a", ["tor"]) is None


def test_every_module_is_in_the_story_or_in_a_folder_of_the_layout():
    assert {name for name in TREES if name.startswith("mlm") and not within(name, LAYERS)} == {
        "mlm_pretrain",
        "mlm_pretrain.__main__",
    }


def test_few_modules_know_all_the_settings():
    knowing = [name for name, tree in TREES.items() if "TrainConfig" in ast.unparse(tree)]
    assert 0 < len(knowing) <= 10, knowing


def test_only_the_settings_ask_for_continual():
    def asks(node):
        return "continual" in (getattr(node, "attr", None), getattr(node, "id", None), getattr(node, "value", None))

    asking = {name for name, tree in TREES.items() if any(map(asks, ast.walk(tree)))}
    assert asking == set(ours("config.train", "config.recipes", "config.features", "run.settings"))


def test_no_module_knows_a_particular_objective():
    names = "mlm", "sampled_mlm", "causal", "token_prediction", "distillation", "sampled_distillation", "embedding"
    files = set(ours(*(f"objectives.{name}" for name in names)))
    assert [name for name in TREES.keys() - files if NAMED[name] & files] == []


def test_a_family_is_its_file_and_its_line():
    assert {name for name in TREES if name.startswith("mlm_pretrain.models.families.")} == FAMILY_FILES
    assert [name for name in TREES.keys() - FAMILY_FILES if NAMED[name] & FAMILY_FILES] == []
    # BERT is the default, and bert4torch's own configs confuse it with RoBERTa.
    others = re.compile("'(" + "|".join(FAMILIES.keys() - {"bert", "roberta"}) + ")-?'")
    naming = {name for name, tree in TREES.items() if others.search(ast.unparse(tree))}
    assert naming - FAMILY_FILES == {"mlm_pretrain.config.families"}


@pytest.mark.parametrize("words", ["mlm_pretrain --help", "mlm_pretrain train --help", "producer --help"])
def test_help_imports_nothing_heavy(words):
    done = subprocess.run([sys.executable, "-X", "importtime", "-m", *words.split()], capture_output=True, text=True)
    assert done.returncode == 0 and done.stdout.startswith("usage: mlm-pr")
    loaded = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "argparse" in loaded and loaded.isdisjoint([*HEAVY, "huggingface_hub", "pyarrow"])
