import itertools
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import transformers

from mlm_pretrain.common.errors import UserError
from mlm_pretrain.config.serving import Loading
from mlm_pretrain.serving import source
from tests import shards
from tests.serving.servers import client_of, serving
from tests.support import wait_until


def test_a_checkpoint_that_will_not_load_is_logged_and_the_old_model_goes_on(run, capsys):
    run.publish(1)
    with serving(run.path) as client:
        run.publish(2, broken=True)
        wait_until(lambda: "step-2 does not load" in capsys.readouterr().err, "the warning")
        assert (client.health()["step"], client.ask(">")) == (1, "step 1")

        shutil.rmtree(run.folder.checkpoints / "step-2")  # As a trainer that resumes sets it aside,
        run.publish(2)  # and then comes to that step again.
        wait_until(lambda: client.health()["step"] == 2)
        assert client.ask(">") == "step 2"


@pytest.mark.parametrize("moment", ["before", "after"])
def test_a_checkpoint_that_is_pruned_while_it_loads_is_passed_over(run, monkeypatch, moment):
    run.publish(1)
    load, calls = source.load, itertools.count()

    def load_and_prune(*arguments, **options):
        first = next(calls) == 0
        if first and moment == "before":
            run.publish(2)
        model = load(*arguments, **options)
        if first:
            run.publish(2)
        return model

    monkeypatch.setattr(source, "load", load_and_prune)
    assert source.Source(str(run.path), Loading(device="cpu")).current.step == 2


def test_a_served_checkpoint_does_not_depend_on_its_file(run):
    run.publish(1)
    with serving(run.path) as client:
        weights = run.folder.latest / "model.safetensors"
        with weights.open("r+b") as file:
            file.write(bytes(weights.stat().st_size))
        assert client.ask(">") == "step 1"


def test_a_milestone_has_its_step(run):
    run.publish(100)
    run.publish(101)
    assert source.Source(str(run.folder.milestones / "step-100"), Loading(device="cpu")).current.step == 100


def test_it_waits_for_a_first_checkpoint_only_if_a_trainer_runs(run, capsys):
    with pytest.raises(UserError, match="no checkpoint yet"):
        source.Source(str(run.path), Loading(device="cpu"))
    with ThreadPoolExecutor(1) as thread, run.folder.locked():
        waiting = thread.submit(source.Source, str(run.path), Loading(device="cpu"))
        wait_until(lambda: "waiting for the first checkpoint" in capsys.readouterr().err)
        run.publish(1)
        assert waiting.result().current.step == 1


@pytest.mark.slow
def test_no_request_fails_or_sees_half_a_model_while_a_trainer_publishes_and_prunes(processes, job, tmp_path):
    text, done = "w7 w8 [MASK] w9", threading.Event()
    trainer = job.start(checkpoint_every_steps=1, keep_checkpoints=1)
    shards.fill(job.spool, [4])
    trainer.wait_for("checkpoint of step 1 written")
    server = job.command("serve", job.run, "--device=cpu", "--port=0")
    client = client_of(server)

    def keep_asking():
        scores = set()
        while not done.is_set():
            response = client.fill(text)
            assert response.ok, response.text
            scores.add(response.json()[0]["score"])
        return scores

    steps = range(1, 8)
    with ThreadPoolExecutor(4) as pool:
        clients = [pool.submit(keep_asking) for _ in range(4)]
        try:
            for step in steps:
                trainer.wait_for(lambda step=step: job.checkpoints == [step])
                shutil.copytree(job.run / "latest", tmp_path / str(step))
                if step % 2:  # The others are left to be pruned, loaded or not.
                    server.wait_for(lambda step=step: client.health()["step"] == step)
                    last = client.fill(text).json()[0]["score"]
                if step != steps[-1]:
                    shards.fill(job.spool, [4], first=4 * step)
        finally:
            done.set()
    seen = set().union(*(one.result() for one in clients))

    pipelines = (transformers.pipeline("fill-mask", str(tmp_path / str(step)), device="cpu") for step in steps)
    whole = [pytest.approx(pipeline(text)[0]["score"], rel=1e-5) for pipeline in pipelines]
    assert len(seen) >= 3
    assert all(score in whole for score in seen)
    assert last == whole[-1]
    assert "warning" not in server.log
