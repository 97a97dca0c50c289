"""While the producer turns the text of a flag into records, the trainer can be stopped, and never hangs."""

import functools
import os
import resource
import signal

import pytest

from tests import faults
from tests.shards import fill
from tests.support import ROOT, has_ended, producers_of, read_lines, wait_until


@pytest.mark.parametrize(("flag", "ending"), [("eval_data", "stop"), ("anchor", "stop"), ("eval_data", "kill")])
def test_the_producer_ends_with_the_trainer(job, tmp_path, flag, ending):
    (text := tmp_path / "text.txt").write_text("w6 w7 w8\n" * 5_000_000)
    trainer = job.start(faults.with_environment({"TMPDIR": tmp_path}), **{flag: text})
    (producer,) = wait_until(lambda: producers_of(trainer))
    if ending == "stop":
        job.command("stop", job.run).finish()
        assert "stopped at step 0" in trainer.finish().log
        assert not list(tmp_path.rglob("*.dir"))
    else:
        os.kill(trainer.pid, signal.SIGKILL)
    wait_until(lambda: has_ended(producer))
    assert not list(tmp_path.glob("tmp*/spool/*.json")), "it did not go on to the end"


@pytest.mark.parametrize("flag", ["eval_data", "anchor"])
def test_no_room_for_the_tokens_is_an_error_that_names_the_folder(job, tmp_path, flag):
    fill(job.spool, [8])
    (text := tmp_path / "text.txt").write_text("w6 w7 w8\n" * 50_000)
    limit = functools.partial(resource.setrlimit, resource.RLIMIT_FSIZE, (100_000, 100_000))
    log = job.train(limit, status=2, **{flag: text}).log
    assert "has no room for the tokens of" in log and ("TMPDIR" in log) == (flag == "eval_data")


def test_a_disk_that_is_only_nearly_full_holds_nothing_up(job, tmp_path):
    fill(job.spool, [8])
    (text := tmp_path / "text.txt").write_text("w6 w7 w8\n" * 500)
    (site := tmp_path / "site").mkdir()  # The producer is a new interpreter, which runs this first.
    (site / "sitecustomize.py").write_text("import shutil\nshutil.disk_usage = lambda _: (10**12, 10**12, 10**8)\n")
    job.train(faults.with_environment({"PYTHONPATH": f"{site}{os.pathsep}{ROOT}"}), eval_data=text, anchor=text)
    assert job.metrics and read_lines(job.run / "eval.jsonl")
