"""Stopping, through `run.sh` and without it, and restarting after a crash."""

import os
import pty
import signal
import sys
import time

import psutil
import pytest

from mlm_pretrain.common.signals import SAME_REQUEST_SECONDS
from tests import faults
from tests.shards import fill
from tests.support import ROOT, soak, wait_until
from tests.trainers import Job


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT, signal.SIGHUP])
def test_a_signal_finishes_the_step_and_takes_a_checkpoint(job, tmp_path, number):
    fill(job.spool, [40])
    trainer = job.start(faults.not_under_nohup(), faults.hold_step(3, tmp_path / "gate"))
    trainer.wait_for("held")
    trainer.signal_group(number)
    trainer.signal_group(number)
    trainer.wait_for("stopping cleanly")
    (tmp_path / "gate").touch()
    trainer.finish()
    assert job.checkpoints == [3] and len(job.metrics) == 3


def test_a_second_signal_exits_at_once_and_is_safe(processes, tmp_path):
    calm, job = (Job(processes, tmp_path / name) for name in ("calm", "job"))
    for one in (calm, job):
        fill(one.spool, [6] * 4)
    calm.train()
    trainer = job.start(faults.hold_step(4, tmp_path / "never"))
    trainer.wait_for("held")
    trainer.signal_group(signal.SIGTERM)
    trainer.wait_for("stopping cleanly")
    time.sleep(SAME_REQUEST_SECONDS + 0.1)
    trainer.signal_group(signal.SIGTERM)
    trainer.finish(128 + signal.SIGTERM)
    job.train()
    assert job.history() == calm.history()


def test_stop_waits_for_the_checkpoint_and_does_not_stop_the_next_start(job):
    fill(job.spool, [6])
    trainer = job.start()
    trainer.wait_for(lambda: job.metrics)
    assert "step-1" in job.command("stop", job.run).finish().out
    trainer.finish()
    assert "is not running" in job.command("stop", job.run).finish().out
    job.train()
    assert job.checkpoints == [1, 2]
    assert "is not a run folder" in job.command("stop", job.spool).finish(2).log


def trainer_of(script):
    return wait_until(psutil.Process(script.pid).children)[0]


@pytest.mark.parametrize("number", [soak(signal.SIGTERM), signal.SIGINT])
@pytest.mark.slow
def test_a_signal_to_the_group_of_run_sh_counts_once(job, processes, run_sh, number):
    fill(job.spool, [6])
    script = processes.start(*run_sh, "train", *job.flags())
    script.wait_for(lambda: job.metrics)
    script.signal_group(number)
    assert "Restarting" not in script.finish().log
    assert job.checkpoints == [1]


@pytest.mark.slow
def test_run_sh_under_nohup_outlives_its_terminal_and_a_crash(job, processes, run_sh, tmp_path):
    """As the README has it, from another directory, with nothing but the settings file."""
    terminal, attached = pty.openpty()
    (tmp_path / "texts").mkdir()
    (tmp_path / "texts/a.txt").write_text("\n\n".join(f"w{n} w{n + 1} w{n + 2} w9 w8 w7" for n in range(10, 90)))
    (tmp_path / "my.toml").write_text(
        f'spool = "job/spool"\nmodel = "{job.model}"\ntokenizer = "job/model"\nmax_length = 24\n'
        '[train]\nout = "job/run"\nbatch_size = 2\ngrad_accum = 2\nflush_seconds = 0\n'
    )
    options = {"cwd": tmp_path / "texts", "stdin": attached, "stdout": attached, "stderr": attached}
    script = processes.start("nohup", *run_sh, "--config", "../my.toml", **options)
    script._log = tmp_path / "texts/nohup.out"
    wait_until(script._log.exists)
    script.wait_for("steps of warm-up")
    os.close(terminal)
    os.close(attached)
    script.signal_group(signal.SIGHUP)

    trainer_of(script).kill()
    script.wait_for("killed by signal 9. Restarting")
    processes.run(*run_sh, "produce", "texts/a.txt", "--config", "my.toml", cwd=tmp_path)
    script.wait_for(lambda: job.ledger and job.checkpoints)
    processes.run(*run_sh, "stop", "--config", "my.toml", cwd=tmp_path)
    assert script.finish().log.count("Restarting") == 1


@pytest.mark.slow
def test_run_sh_passes_on_a_signal_sent_to_it_alone_and_does_not_restart_a_refusal(job, processes, run_sh):
    fill(job.spool, [4])
    script = processes.start(*run_sh, "train", *job.flags())
    script.wait_for(lambda: job.metrics)
    assert "in use by another trainer" in processes.run(*run_sh, "train", *job.flags(), status=2).log
    script.terminate()
    script.finish()
    assert job.checkpoints == [1]
    assert processes.run(*run_sh, "train", *job.flags(seed=7), status=2).log.count("error: ") == 1


def test_run_sh_says_how_to_get_a_python(processes, tmp_path):
    (old := tmp_path / "python3.8").write_text("#!/bin/sh\nexit 1\n")
    old.chmod(0o755)
    environment = {"PYTHON": str(old), "MLM_PRETRAIN_VENV": str(tmp_path / "venv")}
    log = processes.run(ROOT / "run.sh", "demo", env=environment, status=2).log
    assert "Python 3.11 or later" in log and "Install one" in log


def supervising(processes, run, program, delays):
    code = (
        "import sys; from pathlib import Path\n"
        "from mlm_pretrain.cli import supervisor as s\n"
        f"sys.exit(s.run_program(lambda: s.supervise(['sh', '-c', {program!r}], s.RunFolder(Path('.')), {delays})))"
    )
    run.mkdir()
    return processes.start(sys.executable, "-c", code, cwd=run)


def test_a_crash_loop_without_progress_is_given_up(processes, tmp_path):
    log = supervising(processes, tmp_path / "run", "exit 1", [0.01, 0.02]).finish(1).log
    assert "in 0.01 s" in log and "in 0.02 s" in log and "3 times with no new checkpoint" in log


def test_crashes_between_new_checkpoints_are_not_a_loop(processes, tmp_path):
    program = 'echo >> starts; n=$(wc -l < starts); ln -sfn "step-$n" latest; [ "$n" = 6 ]'
    assert supervising(processes, tmp_path / "run", program, [0.01, 0.02]).finish().log.count("in 0.01 s") == 5


def test_stop_reaches_a_run_between_restarts(job, processes, tmp_path):
    supervisor = supervising(processes, tmp_path / "run", "exit 1", [500])
    supervisor.wait_for("Restarting")
    job.command("stop", tmp_path / "run").finish()
    supervisor.finish()
