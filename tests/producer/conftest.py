import itertools
import json
from types import SimpleNamespace

import pytest

from producer.cli import main
from tests.producer.shards import ALL_TEXT, read_records
from tests.support import PRODUCER
from tests.text.samples import KINDS, save, toy_tokenizer


@pytest.fixture(scope="session")
def tokenizer_folders(tmp_path_factory):
    return {kind: save(toy_tokenizer(kind), tmp_path_factory.mktemp(kind)) for kind in KINDS}


@pytest.fixture
def produce(tmp_path, capsys, tokenizer_folders, monkeypatch):
    """Runs the program in this process, into a new spool unless it is given one."""
    numbers = itertools.count()
    monkeypatch.setenv("TOKENIZERS_PARALLELISM", "false")

    def run(*arguments, kind="wordpiece", spool=None, status=0, defaults=False):
        spool = spool or tmp_path / f".spool{next(numbers)}"
        common = ["--spool", spool, "--tokenizer", tokenizer_folders[kind], "--workers", 1, "--json"]
        found = main([str(word) for word in [*common, *([] if defaults else ALL_TEXT), *arguments]])
        out, log = capsys.readouterr()
        assert found == status, log
        summary = json.loads(out) if out else None
        return SimpleNamespace(spool=spool, summary=summary, log=log, records=read_records(spool))

    return run


@pytest.fixture
def command(tmp_path, tokenizer_folders):
    """The start of a command line for a real process, which fills `tmp_path / "spool"`."""
    places = ["--spool", tmp_path / "spool", "--tokenizer", tokenizer_folders["wordpiece"]]
    return [*PRODUCER, *places, "--json", *ALL_TEXT]
