"""`status --check` and --notify."""

import errno
import json
import os
import shlex
import signal
import sys
import time

import psutil
import pytest

from tests import faults
from tests.guards.texts import feed, junk
from tests.support import read_lines, wait_until


@pytest.fixture
def events(job, tmp_path):
    job.settings["notify"] = f"cat >> {shlex.quote(str(tmp_path / 'events'))}  # secret-token"
    return lambda: [(line["event"], line["message"]) for line in read_lines(tmp_path / "events")]


def check(job, status):
    return json.loads(job.command("status", job.run, "--check", "--json").finish(status).out)


def age_pulse(job):
    os.utime(job.run / ".pulse", (time.time() - 100,) * 2)


def test_a_quarantine_and_the_end_are_told_and_a_name_stays_text(job, events, tmp_path):
    name = "$(touch pwned); 'x\""
    feed(job, name, junk("numbers"))
    job.train(screen=True)
    feed(job, "good")
    log = job.train(max_steps=3).log
    assert sorted(event for event, _ in events()) == ["finished", "quarantined", "stopped"]
    assert name in dict(events())["quarantined"] and not os.path.exists("pwned")
    assert check(job, 0)["state"] == "finished"
    assert "secret-token" not in log + (job.run / "settings.json").read_text()


def test_a_divergence_is_told(job, events):
    for number in range(2):
        feed(job, f"good-{number}", first=160 * number)
    job.train(lr=3, status=2)
    assert sorted(event for event, _ in events()) == ["diverged", "quarantined", "went-back"]
    assert "--lr 3" in dict(events())["diverged"]


def test_a_slow_or_failing_command_holds_nothing_up(job, tmp_path):
    feed(job, "junk", junk("numbers"))
    gate = tmp_path / "gate"
    trainer = job.start(screen=True, notify=f"while ! test -e {gate}; do sleep 0.05; done; exit 7")
    trainer.wait_for("quarantined junk")
    feed(job, "good")
    trainer.wait_for(lambda: len(job.metrics) == 10)
    gate.touch()
    trainer.wait_for("--notify failed on the event 'quarantined': it exited with 7")
    check(job, 0)


def test_a_crash_is_told_and_has_no_time_left(job, events):
    feed(job, "good")
    job.train(faults.failing_checkpoints([errno.EIO]), status=1)
    assert [event for event, _ in events()] == ["crashed"]
    status = check(job, 1)
    assert (status["state"], status["seconds_left"]) == ("crashed", None)
    job.command("status", job.run).finish(0)


def test_a_full_disk_shows_for_as_long_as_it_lasts(job, events, tmp_path):
    feed(job, "good")
    (full := tmp_path / "full").touch()
    trainer = job.start(faults.disk_full_while(full))
    trainer.wait_for("the disk is full")
    assert check(job, 1)["state"] == "disk-full"
    full.unlink()
    trainer.wait_for(lambda: "disk-full" not in job.command("status", job.run).finish().out)
    check(job, 0)
    assert [event for event, _ in events()] == ["disk-full"]


def test_a_hung_trainer_stops_its_heartbeat_and_says_so(job, events, tmp_path):
    feed(job, "good")
    trainer = job.start(faults.impatient_heartbeat(), faults.hold_step(2, tmp_path / "gate"))
    trainer.wait_for("held")
    trainer.wait_for(lambda: events() and time.time() - (job.run / ".pulse").stat().st_mtime > 0.5)
    age_pulse(job)
    assert check(job, 1)["state"] == events()[0][0] == "stalled"
    (tmp_path / "gate").touch()
    wait_until(lambda: job.command("status", job.run, "--check").wait(60) == 0)


@pytest.mark.slow
def test_the_supervisor_tells_of_a_frozen_trainer_and_of_a_killed_one(processes, job, events):
    supervisor = processes.start(sys.executable, "-m", "mlm_pretrain.cli.supervisor", *job.flags())
    supervisor.wait_for("waiting for shards")
    (trainer,) = psutil.Process(supervisor.pid).children()
    trainer.send_signal(signal.SIGSTOP)
    wait_until(lambda: trainer.status() == psutil.STATUS_STOPPED)
    age_pulse(job)
    assert check(job, 1)["state"] == "stalled"
    supervisor.wait_for(events)
    trainer.kill()
    supervisor.wait_for(lambda: len(events()) == 2)
    assert [event for event, _ in events()] == ["stalled", "crashed"] and "signal 9" in events()[1][1]


def test_a_start_that_failed_needs_attention_until_one_succeeds(job):
    feed(job, "good")
    job.train()
    job.train(seed=5, status=2)
    assert "cannot resume" in check(job, 1)["error"]
    job.train()
    check(job, 0)
