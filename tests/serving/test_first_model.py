import shutil

import pytest
import transformers

from mlm_pretrain.run.folder import write_json
from tests import shards
from tests.models.samples import save_peer
from tests.serving.servers import lines_of, serving

TEXT = "w7 w8 [MASK] w9"


def first_answer(client):
    start, *pieces, _ = lines_of(client.post("/generate", ">", first=True))
    return start["step"], start["origin"], "".join(piece["text"] for piece in pieces)


def assert_answers_as(answer, folder):
    expected = transformers.pipeline("fill-mask", str(folder), device="cpu")(TEXT)
    assert [(one["token"], one["score"]) for one in answer["masks"][0]] == [
        (one["token"], pytest.approx(one["score"], rel=1e-5)) for one in expected
    ]


@pytest.mark.parametrize("within", ["", "latest", "checkpoints/step-1"])
def test_the_runs_own_copy_answers_as_step_0(run, within):
    run.keep_first("untrained")
    run.publish(1)
    with serving(run.path / within) as client:
        assert client.health()["has_first"]
        assert first_answer(client) == (0, None, "untrained")
        assert client.ask(">") == "step 1"


def test_a_failure_is_not_kept_and_neither_is_the_model_of_an_earlier_run(run):
    run.keep_first("one")
    run.publish(1)
    with serving(run.path) as client:
        weights = (run.folder.first / "model.safetensors").rename(run.path / "aside")
        assert "does not load" in client.post("/generate", ">", first=True).json()["error"]
        weights.rename(run.folder.first / "model.safetensors")
        assert first_answer(client)[2] == "one"

        run.checkpoints.forget_first()
        write_json(run.folder.settings, {"run_id": "another"})
        run.keep_first("two")
        assert first_answer(client)[2] == "two"


def test_a_model_that_is_no_run_has_none(masked_server):
    assert not masked_server.health()["has_first"]


@pytest.mark.slow
def test_new_weights_are_built_again_as_the_trainer_made_them(job, tmp_path):
    job.train(seed=5)  # With no data, it saves step 0.
    assert job.checkpoints == [0]
    shutil.copytree(job.run / "latest", tmp_path / "step-0")
    shards.fill(job.spool, [8])
    job.train(seed=5, keep_checkpoints=1)
    with serving(job.run) as client:
        first, newest = (client.post("/fill", TEXT, first=first).json() for first in (True, False))
    assert (first["step"], first["origin"], newest["step"], newest["origin"]) == (0, "random weights", 2, None)
    assert_answers_as(first, tmp_path / "step-0")
    assert_answers_as(newest, job.run / "latest")


@pytest.mark.slow
def test_a_pretrained_model_is_taken_from_where_it_came_from(job, tmp_path):
    save_peer(origin := tmp_path / "origin")
    shards.fill(job.spool, [4])
    job.train(model=origin)
    with serving(job.run) as client:
        moved = origin.rename(tmp_path / "moved")
        message = client.post("/fill", TEXT, first=True).json()["error"]
        assert "kept no copy of its first model" in message and f"{origin}: no such file" in message
        moved.rename(origin)
        first = client.post("/fill", TEXT, first=True).json()
    assert first["origin"] == f"{origin}, as it is now"
    assert_answers_as(first, origin)
