"""A name cannot forge a line or steer a terminal, wherever it is shown."""

import json
import logging
import re

import pytest

from mlm_pretrain.cli import main
from mlm_pretrain.common import UserError, formatting, log, program
from producer.cli import main as produce
from tests.shards import write_shard
from tests.text.samples import save, toy_tokenizer

NAME = "a\nforged\r\x1b[2J\x9b\u2028\u202e"
SHOWN = r"a\nforged\r\x1b[2J\x9b\u2028\u202e"


def assert_shown_safely(capsys):
    said = "".join(capsys.readouterr())
    assert SHOWN in said and "\nforged" not in said and said.replace("\n", "").isprintable()


def test_the_log_escapes_whatever_is_not_its_own(capsys, monkeypatch):
    monkeypatch.setattr(log, "handlers", [])
    monkeypatch.setattr(log, "propagate", True)
    program.set_up_log()
    log.info(f"100% of {NAME}")
    log.warning("%s, %r, %d and %.1f%%:\n  %s", OSError(NAME), "b\n", 1, 2, "论文\u3000一")
    log.log(logging.ERROR, "%s", UserError(formatting.lines(["two files:", f"  {NAME}", "  b"])))
    assert re.sub(r"(?m)^[\d-]{10} [\d:]{8} ", "> ", capsys.readouterr().err).split("\n") == [
        f"> 100% of {SHOWN}",
        f"> warning: {SHOWN}, 'b\\n', 1 and 2.0%:",
        "  论文\u3000一",
        "> error: two files:",
        f"  {SHOWN}",
        "  b",
        "",
    ]


def test_the_producers_log(tmp_path, capsys):
    (texts := tmp_path / "texts").mkdir()
    (texts / f"{NAME}.jsonl").write_text('{"text": "a good line"}\n{"text": broken\n')
    tokenizer = save(toy_tokenizer("wordpiece"), tmp_path / "tokenizer")
    produce([*map(str, [texts, "--spool", tmp_path / "spool", "--tokenizer", tokenizer, "--workers", 1])])
    assert_shown_safely(capsys)


@pytest.mark.parametrize("command", ["status", "stop", "inspect"])
def test_the_error_line(tmp_path, capsys, command):
    assert main([command, str(tmp_path / NAME)]) == 2
    assert_shown_safely(capsys)


def test_what_a_command_prints(tmp_path, capsys):
    write_shard(tmp_path / NAME, [{"input_ids": [-1]}])
    main(["inspect", str(tmp_path)])
    assert_shown_safely(capsys)
    main(["inspect", str(tmp_path), "--json"])
    said = capsys.readouterr().out
    assert said.replace("\n", "").isprintable() and SHOWN in repr(json.loads(said))
