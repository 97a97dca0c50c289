"""Flags and the settings file."""

import re
from dataclasses import fields, replace
from pathlib import Path

import pytest

from mlm_pretrain.common.errors import UserError
from mlm_pretrain.config.fields import flag, groups_of
from mlm_pretrain.config.parsing import as_flags, parse
from mlm_pretrain.config.produce import ProduceConfig
from mlm_pretrain.config.recipes import resolve
from mlm_pretrain.config.train import SpoolSettings, TrainConfig
from tests.support import ROOT

REQUIRED = ["--spool", "s", "--out", "o", "--model", "tiny"]


def train(*words):
    return parse(TrainConfig, [str(word) for word in words], "train", "train")


def test_the_shipped_file_names_only_the_paths_and_the_model():
    trainer = train("--config", ROOT / "pretrain.toml")
    producer = parse(ProduceConfig, ["a", "--config", str(ROOT / "pretrain.toml"), "b"], "produce", "produce")
    assert trainer.given.keys() == {"spool", "out", "model", "config_file"}
    assert trainer.model == producer.model and trainer.model.endswith("bert-base-chinese")
    assert trainer.spool == producer.spool == ROOT / "spool" and producer.inputs == (Path("a"), Path("b"))
    assert train("texts", "--config", ROOT / "pretrain.toml").spool is None, "an input gets the run's own"


def test_flags_and_python_have_the_same_defaults():
    config = train("--model", "tiny")
    assert config == TrainConfig(model="tiny") and config.out == Path("runs/pretrain")
    assert (config.continual, config.max_steps, config.grad_accum, config.step_size) == (True, None, "auto", 112)
    assert (config.lowercase, config.micro_batch_tokens, config.weight_decay) == ("auto", "auto", 0.01)


@pytest.mark.parametrize(
    ("words", "expected"),
    [
        (["--recipe=stock"], (False, 125_000, 16, 3125)),
        (["--no-continual"], (False, 125_000, "auto", 3125)),
        (["--schedule=linear"], (False, 125_000, "auto", 3125)),
        (["--no-continual", "--max-steps=1000"], (False, 1000, "auto", 25)),
        (["--recipe=stock", "--continual"], (True, None, 16, 3125)),
    ],
)
def test_a_run_of_a_set_length(words, expected):
    config = resolve(train(*REQUIRED, *words), pretrained=True)
    assert (config.continual, config.max_steps, config.grad_accum, config.warmup_steps) == expected


def test_a_copy_remembers_what_the_user_chose():
    config = replace(TrainConfig(model="tiny", batch_size=7), recipe="stock")
    assert config.given == {"model": "tiny", "batch_size": 7, "recipe": "stock"} and config.grad_accum == 16


def test_flags_beat_the_section_which_beats_the_top_and_paths_start_at_the_file(tmp_path):
    (tmp_path / "bert").mkdir()
    text = 'spool = "s"\nout = "o"\nmodel = "bert"\nseed = 1\nlr = 1\nkeep_shards = true\n'
    text += "[train]\nseed = 2\nmax-steps = 1e5\n"
    (tmp_path / "a.toml").write_text(text, encoding="utf-8-sig", newline="\r\n")
    config = train("--lr", "3e-4", "--config", tmp_path / "a.toml", "--out", "here", "--no-keep-shards")
    assert (config.lr, config.seed, config.max_steps, config.keep_shards) == (3e-4, 2, 100_000, False)
    assert (config.spool, config.out, config.model) == (tmp_path / "s", Path("here"), str(tmp_path / "bert"))


def test_settings_survive_being_turned_into_flags():
    config = train(*REQUIRED, "--gpus", "all", "--no-lowercase", "--keep-shards", "--lr", "1e-7", "--seed", 2**62 + 1)
    config = replace(config, inputs=("a b", "c"), anchor="none", eval_data="none")
    assert train(*as_flags(config.given)).given == config.given and config.seed == 2**62 + 1


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--batch-size", "0"], "--batch-size must be at least 1, not 0"),
        (["--batch-size", "1.5"], "--batch-size must be a whole number"),
        (["--lr", "nan"], "--lr must be a number"),
        (["--dropout", "1"], "--dropout must be below 1"),
        (["--recipe", "best"], "'default' or 'stock' or 'fast', not 'best'"),
        (["--max-step", "5"], "unrecognized arguments: --max-step"),
        (["--config", "missing.toml"], "missing.toml: No such file"),
    ],
)
def test_a_bad_flag_is_named(words, message):
    with pytest.raises(UserError, match=message):
        train(*REQUIRED, *words)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("[train]\nmax_step = 5", "unknown setting 'max_step'. Did you mean 'max_steps'"),
        ("[trian]\nseed = 5", "Did you mean 'train'"),
        ("seed = true", "seed must be a whole number"),
        ('keep_shards = "yes"', "must be true or false"),
        ("model = tiny", "not valid TOML.*line 1"),
    ],
)
def test_a_bad_file_is_named(tmp_path, text, message):
    (tmp_path / "a.toml").write_text(text + "\n")
    with pytest.raises(UserError, match=message):
        train("--config", tmp_path / "a.toml")


def test_a_tilde_is_a_home_folder_only_if_there_is_one():
    config = train(*REQUIRED, "--spool", "~/s", "--out", "~$run")
    assert (config.spool, config.out) == (Path.home() / "s", Path("~$run"))


def test_python_callers_get_the_same_checks():
    assert TrainConfig(spool="s", out="o", model="tiny").spool == Path("s")
    with pytest.raises(UserError, match="--grad-accum must be at least 1"):
        TrainConfig(spool="s", out="o", model="tiny", grad_accum=0)


@pytest.mark.parametrize("kind", [TrainConfig, ProduceConfig])
def test_each_setting_is_in_one_group(kind):
    grouped = [field.name for group in groups_of(kind) for field in fields(group)]
    assert sorted(grouped) == sorted(field.name for field in fields(kind))


def test_a_part_gets_its_own_group_and_no_more():
    spool = train(*REQUIRED, "--keep-shards", "--lr", "1").only(SpoolSettings)
    assert spool == SpoolSettings(spool="s", keep_shards=True) and not hasattr(spool, "lr")


def test_help_has_the_everyday_flags_first_and_then_each_other_flag_once_in_its_group(capsys):
    with pytest.raises(SystemExit):
        train("--help")
    _, *parts = re.split(r"(?m)^(\w+):$", capsys.readouterr().out)
    shown = {title: re.findall(r"(?m)^  (--[\w-]+)", text) for title, text in zip(parts[::2], parts[1::2], strict=True)}
    assert [*shown] == [
        "options",
        "everyday",
        "input",
        "model",
        "optimizing",
        "budget",
        "stream",
        "device",
        "checkpoint",
        "evaluation",
        "steering",
        "spool",
    ]
    assert {*REQUIRED[::2], "--watch"} < {*shown["everyday"]} and "--precision" in shown["device"]
    listed = [name for names in shown.values() for name in names]
    flags = [flag(field.name) for field in fields(TrainConfig) if field.name not in ("inputs", "config_file")]
    assert sorted(listed) == sorted(["--config", *flags])
