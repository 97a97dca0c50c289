"""Several ranks, as real processes on gloo."""

import os
import signal
import sys

import psutil
import pytest
from safetensors.numpy import load_file

from tests import faults
from tests.distributed.launching import LOOPBACK, free_port, start_ranks, train_ranks
from tests.shards import fill, record, shard_files, write_shard
from tests.support import TRAINER, combinations, read_lines, soak, wait_until
from tests.trainers import Job

TORCHRUN = [sys.executable, "-m", "torch.distributed.run"]


def losses(job):
    return [line["loss"] for line in job.metrics]


def workers(launcher):
    """By rank."""
    found = {}
    for process in psutil.Process(launcher.pid).children(recursive=True):
        if process.status() != psutil.STATUS_ZOMBIE and "RANK" in (environment := process.environ()):
            found[int(environment["RANK"])] = process
    return found


def test_the_result_does_not_depend_on_the_number_of_ranks(processes, tmp_path, objective):
    """Steps of 5 divide unevenly, most records have no labels, and the last step has 1 record."""
    records = [record(n) | ({"masked_lm_labels": [0] * 24} if n % 5 < 3 else {}) for n in range(101)]
    if objective == "causal":
        records = [{"input_ids": [0]} if n % 5 < 3 else {"input_ids": record(n)["input_ids"]} for n in range(101)]
    options = {"dropout": 0, "batch_size": 1, "grad_accum": 5, "objective": objective}
    jobs = [Job(processes, tmp_path / str(size), **options) for size in (1, 2, 3)]
    for size, job in enumerate(jobs, 1):
        write_shard(job.spool / "train", records)
        logs = [rank.log for rank in train_ranks(job, size)]
        assert [line["samples"] for line in job.metrics] == [5] * 20 + [1]
        assert logs[1:] == [""] * (size - 1), "one log"
        assert losses(job) == pytest.approx(losses(jobs[0]), abs=1e-4)
        norms = [[line["grad_norm"] or 0 for line in one.metrics] for one in (job, jobs[0])]
        assert norms[0] == pytest.approx(norms[1], rel=1e-3)
    assert "3 ranks" in logs[0] and "1 or 2 of a step's 5 records" in logs[0]


def test_a_last_step_with_fewer_records_than_ranks_is_learned(processes, tmp_path, objective):
    jobs = [Job(processes, tmp_path / str(size), dropout=0, objective=objective) for size in (1, 3)]
    for size, job in zip((1, 3), jobs, strict=True):
        fill(job.spool, [6], labelled=objective == "mlm")
        train_ranks(job, size)
    assert jobs[1].metrics[-1]["samples"] == 2
    assert jobs[1].metrics[-1]["grad_norm"] == pytest.approx(jobs[0].metrics[-1]["grad_norm"], rel=1e-4)


@pytest.mark.slow
def test_a_run_resumes_on_any_number_of_ranks(processes, tmp_path, objective):
    options = {"dropout": 0, "schedule": "constant", "objective": objective}
    calm, job = (Job(processes, tmp_path / name, **options) for name in ("calm", "job"))
    for one in (calm, job):
        fill(one.spool, [7] * 8, labelled=False)
    calm.train()
    for size, max_steps in ((2, 3), (1, 6), (2, 9), (3, 99)):
        train_ranks(job, size, max_steps=max_steps)
    assert losses(job) == pytest.approx(losses(calm), abs=1e-4)
    assert job.ledger == [line | {"loss": pytest.approx(line["loss"], abs=1e-4)} for line in calm.ledger]
    assert not shard_files(job.spool)


@combinations([(0, "mlm"), (2, "causal")], victim=[0, 2], objective=["mlm", "causal"])
@pytest.mark.slow
def test_a_killed_rank_hangs_nothing_and_three_ranks_resume_bit_for_bit(processes, tmp_path, victim, objective):
    options = {"checkpoint_every_steps": 3, "objective": objective}
    calm, job = (Job(processes, tmp_path / name, **options) for name in ("calm", "job"))
    for one in (calm, job):
        fill(one.spool, [7] * 8, labelled=False)
    train_ranks(calm, 3)
    ranks = start_ranks(job, 3, faults.die_in_step(9), only=victim)
    assert [rank.wait(60) != 0 for rank in ranks] == [True] * 3 and None not in [rank.returncode for rank in ranks]
    assert job.checkpoints
    train_ranks(job, 3)
    assert job.history() == calm.history()


@pytest.mark.slow
def test_ranks_wait_far_longer_than_the_timeout_without_spinning(job):
    ranks = start_ranks(job, 2, collective_timeout=2)
    ranks[0].wait_for("waiting for shards")
    watched = [psutil.Process(rank.pid) for rank in ranks]
    assert max(process.cpu_percent(interval=4) for process in watched) < 5
    fill(job.spool, [8])
    ranks[0].wait_for(lambda: job.ledger)
    ranks[1].signal_group(signal.SIGTERM)  # Any rank may be the one that is told to stop.
    assert [rank.finish().log.count("checkpoint of step") for rank in ranks] == [1, 0]


def test_a_rank_that_dies_while_the_spool_is_empty_is_no_clean_stop(job):
    ranks = start_ranks(job, 2)
    ranks[0].wait_for("steps of warm-up")
    ranks[1].signal_group(signal.SIGKILL)
    ranks[0].signal_group(signal.SIGTERM)  # as torchrun then does
    assert "lost another rank" in ranks[0].finish(1).log


@pytest.mark.slow
def test_a_second_job_on_a_live_run_ends_on_all_its_ranks_with_one_message(job):
    job.start().wait_for("waiting for shards")
    assert [rank.log.count("in use by another trainer") for rank in train_ranks(job, 2, status=2)] == [1, 0]


def test_one_ranks_trouble_is_everyones_and_is_reported_once(job):
    fill(job.spool, [16])
    ranks = train_ranks(job, 2, faults.poison_steps({2}), only=1, max_steps=3)
    assert [line["loss"] is None for line in job.metrics] == [False, True, False]

    ranks = train_ranks(job, 2, faults.out_of_memory(), only=1, status=2, micro_batch_tokens="none")
    assert "rank 1: " in ranks[0].log and "--batch-size" in ranks[0].log and ranks[1].log == ""
    for changes in ({"seed": 9}, {"device": "abacus"}):
        assert [rank.log.count("error: ") for rank in train_ranks(job, 2, status=2, **changes)] == [1, 0]


def test_a_rank_that_cannot_update_does_not_go_on_with_old_weights(job):
    fill(job.spool, [16])
    leader, follower = start_ranks(job, 2, faults.out_of_memory_in_the_update(), only=1)
    assert "rank 1: " in follower.finish(2).log
    assert leader.wait(60) == 1 and len(job.metrics) <= 1


def test_gradients_are_reduced_once_a_step(job, tmp_path):
    fill(job.spool, [24])
    train_ranks(job, 2, faults.note_reductions(tmp_path / "sizes"), only=0, batch_size=1, grad_accum=8)
    state = load_file(job.run / "latest/trainer/optimizer.safetensors")
    gradients_and_losses = sum(tensor.size for name, tensor in state.items() if name.endswith("/exp_avg")) + 8
    sizes = [size for size in read_lines(tmp_path / "sizes") if size > 1]
    assert len(job.metrics) == 3 and sum(sizes) == 3 * gradients_and_losses
    assert sizes == sizes[:3] * 3, "its one layer, what is below and what is above, and the same in every step"


@pytest.mark.slow
def test_gpus_under_nohup_run_sh_restarts_after_a_kill_and_stops_with_one_checkpoint(processes, run_sh, tmp_path):
    calm, job = (Job(processes, tmp_path / name) for name in ("calm", "job"))
    for one in (calm, job):
        fill(one.spool, [40], labelled=False)
    script = processes.start("nohup", *run_sh, "train", *job.flags(gpus=2))
    script.wait_for("checkpoint of step 10 written")
    script.signal_group(signal.SIGHUP)
    for number, victim in enumerate([lambda: workers(script)[1], lambda: psutil.Process(script.pid).children()[0]], 1):
        before = workers(script).values()
        victim().kill()
        script.wait_for(lambda: script.log.count("resuming at step 10") == number)  # noqa: B023
        wait_until(lambda: all(not old.is_running() or old.status() == psutil.STATUS_ZOMBIE for old in before))  # noqa: B023

    train_ranks(calm, 2)
    for one in (calm, job):
        fill(one.spool, [8], labelled=False, first=40)
    script.wait_for(lambda: len(job.metrics) == 12)
    script.signal_group(signal.SIGTERM)
    assert script.wait(60) == 0
    log = script.log  # It has torchrun's traceback of the kill.
    assert log.count("checkpoint of step 12 written") == 1 and log.count("Restarting") == 2
    train_ranks(calm, 2)
    assert job.history() == calm.history()


@pytest.mark.slow
def test_a_refusal_is_printed_once_and_not_restarted(job, processes, run_sh):
    fill(job.spool, [4])
    job.train()
    log = processes.run(*run_sh, "train", *job.flags(gpus=2, seed=3), status=2).log
    assert log.count("error: ") == 1 and "Restarting" not in log
    torchrun = [
        *TORCHRUN,
        "--master-addr=127.0.0.1",
        f"--master-port={free_port()}",
        "--nproc-per-node=2",
        *TRAINER[1:],
    ]
    assert processes.run(*torchrun, "train", *job.flags(lr=-1), env=LOOPBACK, status=1).log.count("--lr must be") == 1


@pytest.mark.slow
@pytest.mark.parametrize("with_restarts", [False, soak(True)])
def test_two_nodes_share_no_folder_and_train_as_two_ranks_do(processes, tmp_path, with_restarts):
    calm, job = (Job(processes, tmp_path / name) for name in ("calm", "job"))
    (elsewhere := tmp_path / "elsewhere").mkdir()
    flags = job.flags(spool="spool", out="run", model="model/config.json")

    def start_nodes():
        common = [
            *TORCHRUN,
            "--nnodes=2",
            "--max-restarts=3",
            "--master-addr=127.0.0.1",
            f"--master-port={free_port()}",
        ]
        return [
            processes.start(*common, f"--node-rank={node}", *TRAINER[1:], "train", *flags, cwd=folder, env=LOOPBACK)
            for node, folder in enumerate([job.folder, elsewhere])
        ]

    def feed(first):
        for one in (calm, job):
            fill(one.spool, [12], labelled=False, first=first)
        train_ranks(calm, 2)
        nodes[0].wait_for(f"checkpoint of step {first // 4 + 3} written")

    nodes = start_nodes()
    feed(0)
    if with_restarts:
        workers(nodes[1])[1].kill()
        nodes[0].wait_for("resuming at step 3")
        feed(12)
        os.kill(nodes[0].pid, signal.SIGTERM)
        nodes[0].wait(60)
        assert "stopped at step 6" in nodes[0].log
        assert nodes[1].wait(60) == 0

        nodes = start_nodes()
        feed(24)
    job.command("stop", job.run).finish()
    assert [node.wait(60) for node in nodes] == [0, 0]
    assert job.history() == calm.history()
    assert list(elsewhere.iterdir()) == []
