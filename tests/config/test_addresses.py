"""Only what the producer reads may be an address. Anywhere else, one would become a local folder called `hf:`."""

from pathlib import Path

import pytest

from mlm_pretrain import TrainConfig, UserError, load_model
from mlm_pretrain.cli import main
from mlm_pretrain.cli.commands import COMMANDS
from mlm_pretrain.config.fields import fields_of, flag
from mlm_pretrain.config.parsing import parse, read_file
from mlm_pretrain.config.produce import ProduceConfig
from producer.cli import main as produce

ADDRESS = "hf://org/name"
KINDS = [ProduceConfig, *(command.__annotations__["arguments"] for command in COMMANDS.values())]


@pytest.mark.parametrize("kind", KINDS)
def test_every_flag_and_key_for_a_path_refuses_an_address(tmp_path, kind):
    for name, field in fields_of(kind).items():
        if (
            "Path" in str(field.type) and name not in ("inputs", "keep_out", "unlabelled", "config_file")
        ) or name == "eval_data":
            with pytest.raises(UserError, match=f"not an address.*{ADDRESS}"):
                parse(kind, [ADDRESS] if field.metadata.get("positional") else [flag(name), ADDRESS], "program")
            if kind in (ProduceConfig, TrainConfig):
                (tmp_path / "file.toml").write_text(f"{name} = '{ADDRESS}'")
                with pytest.raises(UserError, match="not an address"):
                    read_file(kind, tmp_path / "file.toml", "train")


@pytest.mark.parametrize("given", [{"out": ADDRESS}, {"out": Path(ADDRESS)}, {"eval_data": [f"news={ADDRESS}"]}])
def test_so_does_python(given):
    with pytest.raises(UserError, match="not an address"):
        TrainConfig(**{"model": "tiny", "spool": "spool", "out": "run"} | given)


def test_nothing_is_written(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    assert main(["export", "run", "--to", ADDRESS]) == 2 and "--to takes a path" in capsys.readouterr().err
    assert produce(["text.txt", "--spool=spool", "--train-tokenizer=100", "--tokenizer", ADDRESS]) == 2
    assert "--tokenizer takes a path" in capsys.readouterr().err
    with pytest.raises(UserError):
        load_model(ADDRESS)
    assert not list(tmp_path.iterdir())


def test_inputs_and_names_with_a_colon_are_taken():
    words = [ADDRESS, "--keep-out", ADDRESS, "--spool", "runs/at 10:/a:b", "--tokenizer", "t"]
    config = parse(ProduceConfig, words, "program")
    assert config.inputs == config.keep_out == (Path(ADDRESS),) and config.spool == Path("runs/at 10:/a:b")
