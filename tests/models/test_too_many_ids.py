"""A tokenizer with an id that the model has no row for is refused at loading, by every command."""

import io

import pytest
import transformers

from mlm_pretrain.cli import main
from mlm_pretrain.serving import server
from tests.gpus import raising
from tests.models.samples import save_peer

COMMANDS = [
    "train --model model --spool spool --out run --exit-when-idle 0 --device cpu",
    "eval model --data task.csv --device cpu",
    "serve model --port 0 --device cpu",
    "chat -p model --device cpu",
    "fill-mask model [MASK]",
    "finetune model --train task.csv --test task.csv --device cpu --epochs 1",
    "extend model --to longer --positions 1024",
    "inspect . --model model",
]


def add_a_token(folder, rows):
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    tokenizer.add_tokens([f"new{number}" for number in range(len(tokenizer), rows + 1)])
    tokenizer.save_pretrained(folder)


def repeat_a_line(folder, rows):
    """There are then no more tokens than rows, but the last one's id is too high."""
    (folder / "tokenizer.json").unlink(missing_ok=True)
    tokens = (folder / "vocab.txt").read_text().splitlines()
    tokens += [tokens[-1]] * (rows - len(tokens) + 1)
    (folder / "vocab.txt").write_text("\n".join(tokens) + "\n")


@pytest.mark.parametrize("damage", [add_a_token, repeat_a_line])
def test_every_command_refuses_it(tmp_path, monkeypatch, capsys, damage):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("sys.stdin", io.StringIO())
    monkeypatch.setattr(server, "run", raising(AssertionError("it serves")))
    monkeypatch.setattr(server.signal, "signal", lambda *_: None)
    monkeypatch.setattr(
        "mlm_pretrain.hardware.device.tune", lambda _, **__: None
    )  # Its settings would outlast the test.
    (tmp_path / "task.csv").write_text("text,label\n" + "a b,yes\nb a,no\n" * 10)
    (model := tmp_path / "model").mkdir()
    save_peer(model)
    damage(model, rows := transformers.AutoConfig.from_pretrained(model).vocab_size)
    for command in COMMANDS:
        assert main(command.split()) == 2, command
        assert f"a vocabulary of {rows}, but the tokenizer has {rows + 1} tokens" in capsys.readouterr().err, command
