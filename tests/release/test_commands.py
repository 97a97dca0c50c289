"""The commands and flags that a release's --help lists, the ways to start them, and their exit statuses."""

import os
import shutil
import signal
import sys
import tomllib
from pathlib import Path

import pytest

from tests.release import texts
from tests.release.comparing import assert_kept, read_json
from tests.release.runs import small_run
from tests.release.versions import flags

pytestmark = pytest.mark.slow


def test_every_command_has_the_releases_arguments_and_choices(same):
    expected = same(lambda version: version.arguments())
    assert expected["produce"]["--mask"] == {"whole-word", "token", "none"}
    assert {"RUN", "--no-bf16"} < set(expected["export"]) and {"-p", "--model"} < set(expected["chat"])


def test_the_entry_points_take_words_and_return_a_status(same):
    def scenario(version):
        scripts = tomllib.loads((version.code / "pyproject.toml").read_text())["project"]["scripts"]
        return {"scripts": scripts, "statuses": version.start_script("entry_points").finish().out.splitlines()[-1]}

    scripts = {"mlm-pretrain": "mlm_pretrain.cli:main", "mlm-produce": "producer.cli:main"}
    assert same(scenario) == {"scripts": scripts, "statuses": "[0, 2, 2, 2]"}


def test_run_sh_hands_each_command_on_as_the_releases_did(release, today, processes):
    """It runs as a copy, whose environment's Python only prints its arguments."""

    def handed_on(version, words):
        shutil.copy(version.code / "run.sh", ".")
        module, *rest = processes.run("./run.sh", *words, env={"MLM_PRETRAIN_VENV": "venv"}).out.split("-m ")[1].split()
        return [module.rpartition(".")[2], *rest]

    texts.write(Path("venv/.installed"), "")
    texts.write(Path("venv/bin/python"), '#!/bin/sh\necho "$@"\n').chmod(0o755)
    for command in [*release.arguments(), "help", "--version"]:
        Path(command).mkdir()  # Today, a word that names a folder may be text to train on.
        assert handed_on(today, [command, "--flag"]) == handed_on(release, [command, "--flag"])
    for words in ([], ["--gpus", "all"]):
        assert handed_on(today, words) == handed_on(release, words)


def test_what_the_user_must_change_exits_with_2(release, today, models):
    train = ["train", *flags(**small_run(models / "bert", max_steps=1))]
    release.run(*train)
    Path("empty.txt").touch()
    Path("typo.toml").write_text("[train]\nbatchsize = 2\n")
    for words in [
        ["no-such-command"],
        ["train"],
        [*train, "--batch-size=0"],
        [*train, "--config=typo.toml"],
        [*train, "--seed=1"],
        [*train, "--grad-accum=3"],
        ["status", "no-such-run"],
        ["export", "run", "--to=spool"],
        ["fill-mask", "run", "no mask"],
        ["produce", "empty.txt", "--spool=spool", "--tokenizer=run", "--workers=1"],
        ["produce", "missing.txt", "--spool=spool", "--tokenizer=run"],
    ]:
        today.run(*words, status=2)


def test_a_closed_pipe_exits_with_1(today, processes):
    reader, writer = os.pipe()
    os.close(reader)
    processes.run(sys.executable, "-m", "mlm_pretrain", "--version", cwd=today.code, stdout=writer, status=1)
    os.close(writer)


def test_ctrl_c_exits_with_130(today, models):
    os.mkfifo("typed")
    with open("typed", "r+b", buffering=0):
        chat = today.start("chat", "-p", models / "bert", "--device=cpu", stdin=Path("typed").absolute())
        chat.wait_for("Ctrl-D")
        chat.signal_group(signal.SIGINT)
        chat.finish(130)


def test_today_sees_and_stops_a_trainer_that_the_release_started(release, today, models):
    words = flags(**small_run(models / "bert", exit_when_idle=None, flush_seconds=0))
    trainer = release.start("train", *words)
    trainer.wait_for(
        lambda: Path("run/checkpoints/step-14").exists() and "waiting" in Path("run/activity.json").read_text()
    )
    assert_kept({"state": "waiting", "step": 14}, today.run("status", "run", "--json").json)
    today.run("train", *words, status=2)
    today.run("stop", "run")
    trainer.finish(0)
    assert read_json("run/activity.json")["state"] == "stopped"
