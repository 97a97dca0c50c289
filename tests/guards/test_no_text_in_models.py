"""A model folder is what users copy and upload, so none has the ids of their text."""

import itertools
import json
import re
import shutil
import signal
import subprocess

import numpy as np
import pytest

from mlm_pretrain.run.checkpoints import find_damage
from tests import faults
from tests.shards import CLS, SEP, fill, write_shard
from tests.stream.runs import pretrain
from tests.trainers import Job


def begun(processes, folder):
    options = {"continual": True, "screen": False, "checkpoint_every_steps": 2, "checkpoint_min_seconds": 3600}
    job = Job(processes, folder, max_steps=4, exit_when_idle=0, **options)
    fill(job.spool, [40])
    job.train()
    return job


def holders(job):
    """The run's folders that have a long list of numbers in a JSON file."""
    found = (path for path in job.run.rglob("*.json*") if re.search(rb"(\d+,\s*){7}", path.read_bytes()))
    return {path.relative_to(job.run).parts[0] for path in found}


def are_whole(job):
    command = ["sha256sum", "-c", "--quiet", "trainer/SHA256SUMS"]
    return not any(subprocess.run(command, cwd=one).returncode or find_damage(one) for one in job.run.glob("check*/s*"))


def as_released(job):
    """With the records in each checkpoint."""
    [stored] = job.run.glob("replay/probe-*")
    for folder in job.run.glob("checkpoints/step-*"):
        state = json.loads((path := folder / "trainer/probe.json").read_text())
        del state["records_sha256"]
        path.write_text(json.dumps(state | {"records": json.loads(stored.read_text())}))
        names = [line[66:] for line in (folder / "trainer/SHA256SUMS").read_text().splitlines()]
        (folder / "trainer/SHA256SUMS").write_bytes(subprocess.check_output(["sha256sum", *names], cwd=folder))
    stored.unlink()
    return job


def probe(job):
    return (job.run / "latest/trainer/probe.json").read_text()


def test_no_file_of_any_model_folder_has_a_record_or_its_words(processes, tmp_path):
    ids = [17, 93, 58, 41, 106, 77]
    job = pretrain(Job(processes, tmp_path, continual=True, screen=False, max_steps=6, keep_checkpoints=1))
    job.settings |= {"checkpoint_every_steps": 2, "milestone_steps": 2, "eval_every_steps": 2}
    records = [{"input_ids": [CLS, *ids * 3, SEP]}] * 40
    write_shard(job.spool / "train", records)
    job.train(eval_data=write_shard(tmp_path / "held/out", records))
    job.command("export", job.run, "--to", job.run / "export", "--blend", 0.5).finish()

    forms = [rb"\D{1,20}".join(b"%d" % one for one in ids)]  # as numbers or words, which are w17 and so on
    forms += [re.escape(np.array(ids, kind).tobytes()) for kind in ("u1", "<u2", "<u4", "<u8")]
    paths = [path for path in job.run.rglob("*") if path.is_file()]
    found = {path.relative_to(job.run).parts[0] for path in paths if re.search(b"|".join(forms), path.read_bytes())}
    assert found == {"replay"}
    assert all(any(job.run.glob(f"{one}/*.safetensors")) for one in ("latest", "best", "first", "milestones/*"))


def test_only_replay_has_the_probes_records_and_the_run_goes_on_without_it(processes, tmp_path):
    job = begun(processes, tmp_path)
    assert holders(job) == {"replay"}
    [old] = job.run.glob("replay/probe-*")
    shutil.rmtree(job.run / "replay")
    assert "takes new ones" in job.train(max_steps=8).log
    assert len(job.metrics) == 8 and holders(job) == {"replay"} and not old.exists()


def test_a_released_runs_checkpoints_lose_them_and_it_resumes_exactly(processes, tmp_path):
    calm, job = begun(processes, tmp_path / "calm"), as_released(begun(processes, tmp_path / "job"))
    for name in ("step-1", "step-3"):
        shutil.copytree(job.run / "latest", job.run / "damaged" / name)
    with (job.run / "damaged/step-3/trainer/probe.json").open("a") as file:
        file.write("damage")
    assert holders(job) == {"checkpoints", "damaged"}
    job.train()
    assert holders(job) == {"replay"} and are_whole(job) and find_damage(job.run / "damaged/step-3")
    for one in (calm, job):
        one.command("rewind", one.run, "--to", 2).finish()
        one.train(max_steps=8)
    assert job.weights == calm.weights and probe(job) == probe(calm)


@pytest.mark.slow
def test_a_kill_at_any_point_of_that_leaves_them_whole(processes, tmp_path):
    job = begun(processes, tmp_path / "job")
    expected = probe(job)
    shutil.copytree(as_released(job).run, tmp_path / "released", symlinks=True)
    for number in itertools.count(1):
        shutil.rmtree(job.run)
        shutil.copytree(tmp_path / "released", job.run, symlinks=True)
        if job.start(faults.die_at_operation(job.run, "MainThread", number)).wait(60) != -signal.SIGKILL:
            break
        assert are_whole(job), number
        job.train()
        assert holders(job) == {"replay"} and are_whole(job) and probe(job) == expected, number
        assert "probe.json" in (job.run / "latest/trainer/SHA256SUMS").read_text()
    assert number > 12
