"""The manual's links lead somewhere, the flags that it shows exist, and its first commands work."""

import functools
import io
import re
import shlex
import shutil
import sys
import textwrap
from contextlib import redirect_stdout, suppress
from pathlib import Path

import pytest

import mlm_pretrain.cli
import producer.cli
from mlm_pretrain.text.sentence_modules import mean_pooling
from tests.finetuning.samples import as_csv, texts
from tests.guards.texts import PROSE, VOCABULARY
from tests.support import ROOT, read_lines
from tests.trainers import Fork

README = ROOT / "README.md"
PAGES = [README, *sorted(ROOT.glob("docs/*.md"))]
CODE_BLOCK = re.compile(r"^```.*?^```$", re.MULTILINE | re.DOTALL)
FLAG = re.compile(r"(?<![\w-])--?[a-z][\w-]*")
OUR_COMMAND = re.compile(r"(?:^|[ /])(mlm-produce|mlm-pretrain|-m mlm_pretrain|(?<=/)run\.sh)((?: +[^\s|&#;]+)*)")
FOREIGN_FLAGS = {"--node-rank"}  # torchrun's
MODEL = "google/bert_uncased_L-2_H-128_A-2"
# tests/test_package.py installs the package and runs the demo, and `./run.sh test` is this suite.
NOT_RUN = ("pip install .", "sudo apt-get install", "./run.sh demo", "./run.sh test")
# Stand-ins for Debian's two books, and a `head` that leaves just enough text for a held-out set.
SHELL = "bible() { cat first.txt; }; zcat() { cat second.txt; }; head() { command head -c 10000; }; "

each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))


def prose(page):
    return CODE_BLOCK.sub("", page.read_text(encoding="utf-8"))


def links(page):
    """The file and the anchor of each relative link."""
    for target in re.findall(r"\]\((?!https?:)([^)\s]+)\)", prose(page)):
        path, _, anchor = target.partition("#")
        yield (page.parent / path).resolve() if path else page, anchor


def resolves(path, anchor):
    if not path.exists() or not anchor:
        return path.exists()
    headings = re.findall(r"^#+ (.+)", prose(path), re.MULTILINE)
    return anchor in {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def snippets(page):
    """Each line of a code block but for a command's output, and each piece of code in the text."""
    for block in CODE_BLOCK.findall(page.read_text(encoding="utf-8")):
        lines = block.replace("\\\n", " ").splitlines()
        yield from (line for line in lines if lines[0] != "```console" or line.startswith("$ "))
    yield from re.findall(r"`([^`]+)`", prose(page).replace("\n", " "))


def commands(page):
    blocks = re.findall(r"^```sh\n(.*?)^```$", page.read_text(encoding="utf-8"), re.MULTILINE | re.DOTALL)
    return [line for line in "".join(blocks).replace("\\\n", "").splitlines() if not line.startswith(NOT_RUN)]


def help_of(main, *words):
    with redirect_stdout(io.StringIO()) as printed, suppress(SystemExit):
        main([*words, "--help"])
    return printed.getvalue()


@functools.cache
def flags_by_command():
    names = re.findall(r"^  ([a-z-]+)  ", help_of(mlm_pretrain.cli.main), re.MULTILINE)
    helps = {command: help_of(mlm_pretrain.cli.main, command) for command in names}
    helps["produce"] = help_of(producer.cli.main)
    helps["test"] = re.search(r"run\.sh test .*", (ROOT / "run.sh").read_text())[0]
    return {command: set(FLAG.findall(text)) for command, text in helps.items()} | {"help": set(), "--version": set()}


def command_and_flags(program, words):
    if program == "mlm-produce":
        words = ["produce", *words]
    elif not words or "/" in words[0] or (words[0].startswith("-") and words[0] != "--version"):
        words = ["train", *words]
    return words[0], {word.partition("=")[0] for word in words[1:] if FLAG.match(word)}


@each_page
def test_links_and_anchors_resolve(page):
    assert [link for link in links(page) if not resolves(*link)] == []


def test_the_readme_leads_to_every_page():
    assert set(PAGES) - set(dict(links(README))) == {README}


def test_pages_that_the_source_names_exist():
    folders = ("mlm_pretrain", "producer", "scripts", "benchmarks", "examples", "tests")
    sources = [ROOT / "run.sh", *ROOT.glob("*.toml"), *(path for f in folders for path in (ROOT / f).rglob("*.py"))]
    text = "\n".join(path.read_text(encoding="utf-8") for path in sources)
    named = set(re.findall(r"(docs/[\w-]+\.md)(?:#([\w-]+))?", text))
    assert named and [(name, anchor) for name, anchor in named if not resolves(ROOT / name, anchor)] == []


@each_page
def test_commands_have_the_flags_shown_with_them(page):
    for snippet in snippets(page):
        for program, rest in OUR_COMMAND.findall(snippet):
            command, flags = command_and_flags(program, rest.replace("'", " ").split())
            assert command in flags_by_command(), snippet
            assert flags <= flags_by_command()[command], snippet


@each_page
def test_flags_named_alone_belong_to_some_command(page):
    named = {flag for code in re.findall(r"`(-[^`]+)`", prose(page)) for flag in FLAG.findall(code)}
    assert named - FOREIGN_FLAGS - set().union(*flags_by_command().values()) == set()


@pytest.fixture
def follow(processes, tmp_path, monkeypatch):
    """Runs a page's commands as they stand, and returns all that they print.

    A folder with the model's hub name holds a very small model. run.sh is a copy, and its environment's Python skips
    the script that installs, so that nothing changes the environment of these tests.
    """
    from transformers import BertConfig, BertForMaskedLM, set_seed

    monkeypatch.chdir(tmp_path)
    set_seed(0)
    shape = {"hidden_size": 16, "num_attention_heads": 2, "num_hidden_layers": 1, "intermediate_size": 32}
    BertForMaskedLM(BertConfig(vocab_size=len(VOCABULARY), max_position_embeddings=128, **shape)).save_pretrained(MODEL)
    Path(MODEL, "vocab.txt").write_text("\n".join(VOCABULARY) + "\n")
    Path("first.txt").write_text(textwrap.fill(PROSE[:10_000]).replace(".\n", ".\n\n"))
    Path("second.txt").write_text(textwrap.fill(PROSE[50_000:60_000]).replace(".\n", ".\n\n"))

    for name in ("run.sh", "pretrain.toml"):
        shutil.copy(ROOT / name, name)
    (python := Path(".venv/bin/python")).parent.mkdir(parents=True)
    python.write_text(f'#!/bin/sh\n[ "$1" = -c ] || shift 4\nexec {shlex.quote(sys.executable)} "$@"\n')
    python.chmod(0o755)
    Path(".venv/.installed").touch()
    monkeypatch.delenv("MLM_PRETRAIN_VENV", raising=False)

    def follow(page):
        started = []
        for line in commands(page):
            program, *words = shlex.split(line, comments=True)
            if program == "mlm-pretrain":
                started.append(processes.start_as(Fork, words).finish())
            elif line.endswith("&"):
                started.append(processes.start("bash", "-c", f"{line} wait $!"))
                started[-1].wait_for("waiting for shards")
            else:
                started.append(processes.run("bash", "-c", SHELL + line))
        return "".join(process.finish().out for process in started)

    return follow


@pytest.mark.slow
def test_the_commands_of_the_readme_work(follow):
    Path("texts").mkdir()
    shutil.copy("first.txt", "texts")
    for seed, name in enumerate(("train.csv", "test.csv")):
        Path(name).write_text(as_csv(texts(16, seed)))
    teacher = shutil.copytree(MODEL, "sentence-transformers/all-MiniLM-L6-v2")
    for name, data in mean_pooling(16, 128).items():
        Path(teacher, name).parent.mkdir(exist_ok=True)
        Path(teacher, name).write_bytes(data)
    printed = follow(README)
    assert Path("shipped/model.onnx").exists()
    for part in ("The model is in runs/pretrain/latest", "accuracy", "runs/pretrain: waiting", "has stopped"):
        assert part in printed


@pytest.mark.slow
def test_the_commands_of_the_walk_through_work(follow):
    assert "unto moses." in follow(ROOT / "docs/walkthrough.md")
    names = {"texts/bible.txt", "texts/python.txt", "texts/dictionary.txt"}
    assert {line["name"] for line in read_lines(Path("runs/pretrain/eval.jsonl"))} == names
    assert [line["outcome"] for line in read_lines(Path("runs/pretrain/shards.jsonl"))] == ["trained"] * 3
    assert Path("runs/pretrain/report.html").exists() and Path("my-model/model.safetensors").exists()
