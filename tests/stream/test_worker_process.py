"""Shards are checked and decoded in processes of their own, once that is worth it."""

import os
import pickle
import signal
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress

import numpy as np
import psutil
import pytest

from mlm_pretrain.common import worker_process
from mlm_pretrain.common.flat import PackedRows
from mlm_pretrain.guards.junk_screen import JunkScreen
from mlm_pretrain.text.records import CausalRecord, PlainRecord
from tests import faults
from tests.guards.texts import TOKENIZER, feed, junk, reader
from tests.shards import write_shard
from tests.support import wait_until

SCRIPT = """
import signal, sys, time
from mlm_pretrain.common import worker_process
print("imported", flush=True)
for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
    signal.signal(number, lambda *_: None)
worker_process._WORTH_A_PROCESS = 0
program = "import sys, time; print('torch' in sys.modules, 'working', file=sys.stderr); time.sleep(99)"
worker_process.WorkerProcess(program).call(exec)
"""


def has_ended(process):
    with suppress(psutil.NoSuchProcess):
        return process.status() == psutil.STATUS_ZOMBIE
    return True


def test_a_run_is_the_same_bit_for_bit_when_decoding_moves_to_a_worker_process(processes, tmp_path):
    jobs = [reader(processes, tmp_path / name, continual=True) for name in ("here", "aside")]
    for job in jobs:
        feed(job, "first", count=40)
        feed(job, "second", count=40, first=40)
        feed(job, "junk", junk("base64"))
        write_shard(job.spool / "bad", [{"input_ids": [-1]}])
    jobs[0].train(faults.worker_process_after(99))
    trainer = jobs[1].start(faults.worker_process_after(1e-9), flush_seconds=0)
    trainer.wait_for(lambda: len(jobs[1].ledger) == 4)
    helpers = psutil.Process(trainer.pid).children()
    assert len(helpers) == 2 and not any("libtorch" in one.path for h in helpers for one in h.memory_maps())
    trainer.signal_group(signal.SIGTERM)
    trainer.finish()
    assert all(map(has_ended, helpers))
    ours, theirs = (job.history() for job in jobs)
    assert ours[::2] == theirs[::2]
    assert [line.get("reason") for line in ours[1]] == [line.get("reason") for line in theirs[1]]
    assert [line["outcome"] for line in theirs[1]] == ["quarantined", "trained", "quarantined", "trained"]


def test_the_process_outlasts_signals_to_the_group_but_not_its_parent(processes, tmp_path):
    (tmp_path / "script.py").write_text(SCRIPT)
    parent = processes.start(sys.executable, tmp_path / "script.py")
    (child,) = wait_until(psutil.Process(parent.pid).children)
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        parent.signal_group(number)
    parent.wait_for("False working")
    parent.kill()
    wait_until(lambda: has_ended(child), timeout=20)
    assert parent.out == "imported\n" and "Traceback" not in parent.log


@pytest.mark.parametrize(("ending", "error"), [("closed", worker_process.Cancelled), ("killed", RuntimeError)])
def test_a_call_ends_with_its_process(monkeypatch, tmp_path, ending, error):
    monkeypatch.setattr(worker_process, "_WORTH_A_PROCESS", 0)
    program = f"import os, time; os.symlink(str(os.getpid()), {str(tmp_path / 'pid')!r}); time.sleep(99)"
    with ThreadPoolExecutor(1) as thread, closing(worker_process.WorkerProcess(program)) as helper:
        call = thread.submit(helper.call, exec)
        wait_until((tmp_path / "pid").is_symlink)
        helper.close() if ending == "closed" else os.kill(int(os.readlink(tmp_path / "pid")), signal.SIGKILL)
        assert type(call.exception(20)) is error


def test_the_screens_tokenizer_still_takes_special_tokens_for_text_in_another_process():
    expected = TOKENIZER.plain.encode("[MASK]").ids
    assert pickle.loads(pickle.dumps(JunkScreen(TOKENIZER)))._tokenizer.plain.encode("[MASK]").ids == expected


@pytest.mark.parametrize("extreme", [0, 255, 256, 2**16, 2**63 - 1, -1])
def test_flat_records_arrive_as_they_were(extreme):
    ids = np.array([extreme, 7, 0])
    rows = [CausalRecord.of(ids), PlainRecord(ids[:1], None, None), PlainRecord(ids[:0], ids, None)]

    def spelt(rows):
        return [(type(row), [None if one is None else (one.dtype, one.tolist()) for one in row]) for row in rows]

    for some in (rows, rows[1:2], []):
        assert spelt(pickle.loads(pickle.dumps(PackedRows(some)))) == spelt(some)
