"""The manual's links lead somewhere, and the flags that it shows exist."""

import functools
import io
import re
from contextlib import redirect_stdout, suppress

import pytest

import mlm_pretrain.cli
import producer.cli
from tests.support import ROOT

INDEX = ROOT / "docs/README.md"
PAGES = [ROOT / "README.md", *sorted(INDEX.parent.glob("*.md"))]
CODE_BLOCK = re.compile(r"^```.*?^```$", re.MULTILINE | re.DOTALL)
FLAG = re.compile(r"(?<![\w-])--?[a-z][\w-]*")
OUR_COMMAND = re.compile(r"(?:^|[ /])(mlm-produce|mlm-pretrain|-m mlm_pretrain|(?<=/)run\.sh)((?: +[^\s|&#;]+)*)")
# What the text says of torchrun's and rsync's flags, without the program's name before it.
FOREIGN_FLAGS = {"--node-rank", "--shutdown-timeout", "--remove-source-files"}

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
    """Each line of a code block, and each piece of code in the text."""
    for block in CODE_BLOCK.findall(page.read_text(encoding="utf-8")):
        yield from block.replace("\\\n", " ").splitlines()
    yield from re.findall(r"`([^`]+)`", prose(page).replace("\n", " "))


def help_of(main, *words):
    with redirect_stdout(io.StringIO()) as printed, suppress(SystemExit):
        main([*words, "--help"])
    return printed.getvalue()


@functools.cache
def flags_by_command():
    commands = re.findall(r"^  ([a-z-]+)  ", help_of(mlm_pretrain.cli.main), re.MULTILINE)
    helps = {command: help_of(mlm_pretrain.cli.main, command) for command in commands}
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


def test_the_readme_leads_to_the_index_and_the_index_to_every_page():
    assert INDEX in dict(links(ROOT / "README.md"))
    assert set(PAGES) - set(dict(links(INDEX))) == {ROOT / "README.md", INDEX}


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
