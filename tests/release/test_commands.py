"""The commands and flags that the release's --help lists, the ways to start them, and their exit statuses."""

import os
import re
import signal
import tomllib
from pathlib import Path

import pytest

from tests.release.comparing import assert_kept, contents
from tests.release.runs import small_run
from tests.release.versions import flags
from tests.support import ROOT

pytestmark = pytest.mark.slow


def test_each_side_runs_its_own_code(released, today):
    for version in (released, today):
        forked = version.ask("locations")
        script = "import mlm_pretrain.cli as a, producer.cli as b; print(a.__file__, b.__file__, sep='\\n')"
        spawned = version.python("-c", script).finish().out.splitlines()  # as ranks and workers are
        assert all(Path(file).is_relative_to(version.code) for file in [*forked, *spawned])
    assert today.code == ROOT != released.code


def test_every_command_lists_the_releases_arguments_choices_and_defaults(same):
    expected = same(lambda version: {name: version.arguments(name) for name in [*version.commands(), "produce"]})
    assert expected["train"]["--batch-size"]["default"] == {"7"}
    assert expected["serve"]["--port"]["default"] == {"$PORT", "8000"}
    assert expected["produce"]["--mask"]["choices"] == {"whole-word", "token", "none"}
    assert {"RUN", "--no-bf16"} < set(expected["export"]) and {"-p", "--model"} < set(expected["chat"])


def test_the_entry_points_take_words_and_return_a_status(same):
    def scenario(version):
        scripts = tomllib.loads((version.code / "pyproject.toml").read_text())["project"]["scripts"]
        return {"scripts": scripts, "statuses": version.start_script("entry_points").finish().out.splitlines()[-1]}

    scripts = {"mlm-pretrain": "mlm_pretrain.cli:main", "mlm-produce": "producer.cli:main"}
    assert same(scenario) == {"scripts": scripts, "statuses": "[0, 2, 2, 2]"}


def test_what_the_user_must_change_exits_with_2(same, released, models):
    def scenario(version):
        train = ["train", *flags(**small_run(models / "bert", max_steps=1))]
        released.run(*train)
        Path("empty.txt").touch()
        Path("typo.toml").write_text("[train]\nbatchsize = 2\n")
        mistakes = [
            ["no-such-command"],
            ["train"],
            [*train, "--no-such-flag"],
            [*train, "--batch-size=0"],
            [*train, "--config=typo.toml"],
            [*train, "--seed=1"],
            [*train, "--grad-accum=3"],
            *([command, "no-such-run"] for command in ("status", "report", "stop", "finish", "release")),
            ["export", "run", "--to=spool"],
            ["fill-mask", "run", "no mask"],
            ["fill-mask", models / "gpt2", "a <mask>"],
            ["produce", "empty.txt", "--spool=spool", "--tokenizer=run", "--workers=1"],
            ["produce", "missing.txt", "--spool=spool", "--tokenizer=run"],
        ]
        return [version.run(*words, status=2).returncode for words in mistakes]

    same(scenario)


def test_a_closed_pipe_exits_with_1(released, today):
    reader, writer = os.pipe()
    os.close(reader)
    for version in (released, today):
        version.python("-m", "mlm_pretrain", "--version", stdout=writer).finish(1)
    os.close(writer)


def test_ctrl_c_exits_with_130(released, today, models):
    os.mkfifo("typed")
    with open("typed", "r+b", buffering=0):
        for version in (released, today):
            chat = version.start("chat", "-p", models / "bert", "--device=cpu", stdin=Path("typed").absolute())
            chat.wait_for("Ctrl-D")
            chat.signal_group(signal.SIGINT)
            chat.finish(130)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_second_signal_exits_at_once(same, models, number):
    def scenario(version):
        trainer = version.start_script("train_and_hang", settings=small_run(models / "bert"))
        trainer.wait_for("hanging")
        # Signals that come close together count as one, so go on until one counts.
        trainer.wait_for(lambda: trainer.poll() is not None or trainer.signal_group(number))
        return trainer.returncode

    assert same(scenario) == 128 + number


@pytest.mark.parametrize("how", ["stop", "SIGTERM", "SIGINT", "SIGHUP"])
def test_a_waiting_trainer_stops_cleanly(same, models, how):
    def scenario(version):
        trainer = version.start("train", *flags(**small_run(models / "bert", exit_when_idle=None, flush_seconds=0)))
        trainer.wait_for(Path("run/checkpoints/step-14").exists)
        if how == "stop":
            version.run("stop", "run")
        else:
            trainer.signal_group(signal.Signals[how])
        trainer.finish(0)
        return contents("run")["activity.json"]

    assert same(scenario)["state"] == "stopped"


def test_today_sees_and_stops_a_trainer_that_the_release_started(released, today, models):
    words = flags(**small_run(models / "bert", exit_when_idle=None, flush_seconds=0))
    trainer = released.start("train", *words)
    trainer.wait_for(
        lambda: Path("run/checkpoints/step-14").exists() and "waiting" in Path("run/activity.json").read_text()
    )
    assert today.run("status", "run", "--json").json["state"] == "waiting"
    today.run("train", *words, status=2)
    today.run("stop", "run")
    trainer.finish(0)


def test_run_sh_has_the_releases_commands(released, today, processes, run_sh, models):
    def run(*words):
        return processes.run(*run_sh, *words, env={"COLUMNS": "200"})

    def listed(text):
        return set(re.findall(r"\./run\.sh (\S+)", text)) | set(re.findall(r"--[a-z]+|\b[A-Z_]{6,}\b", text))

    assert_kept(listed(processes.run(released.code / "run.sh", "--help").out), listed(run("--help").out))
    assert run("--version").out.startswith("mlm-pretrain ")
    assert run("help").out == today.run("help").out
    for command in {*released.commands(), "produce"} - {"serve", "chat"}:  # Those two would install their extra.
        assert run(command, "--help").out == today.run(command, "--help").out

    # With no command it trains, and it reads pretrain.toml, as `produce` and `status` do.
    shipped = tomllib.loads((ROOT / "pretrain.toml").read_text())
    settings = small_run(models / "bert", max_steps=1)
    run(*flags(**settings))
    unflagged = {key: value for key, value in (shipped | shipped["train"]).items() if key not in settings}
    numbers = {key: value for key, value in unflagged.items() if isinstance(value, int | float)}
    assert numbers and numbers.items() <= contents("run")["settings.json"].items()
    run("produce", "held.txt", "--spool=made", "--passes=1", "--tokenizer", models / "bert", "--max-length=32")
    assert list(Path("made").glob("train*.json"))
    status = processes.start(*run_sh, "status")
    status.wait()
    assert shipped["train"]["out"] in status.out + status.log


def test_run_sh_obeys_its_variables(processes, work):
    refused = processes.run(
        ROOT / "run.sh", "help", env={"PYTHON": "no-python", "MLM_PRETRAIN_VENV": str(work)}, status=2
    )
    assert "no-python" in refused.log
