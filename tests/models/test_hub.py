"""A hub name stands for one commit, and the cache serves when the hub does not."""

import io
import json
import shutil
import threading
from functools import partial

import pytest
from transformers import AutoTokenizer

from mlm_pretrain.cli import main
from mlm_pretrain.common import UserError
from mlm_pretrain.common import hub as our_hub
from mlm_pretrain.config.serving import Loading
from mlm_pretrain.models.loading import load_model, start_again
from mlm_pretrain.serving.source import Source
from mlm_pretrain.text.tokenizer import Tokenizer
from producer.cli import main as produce
from tests.models.hubs import NEW, OLD, Hub, point_at
from tests.models.samples import assert_same_logits, save_peer, start
from tests.shards import fill
from tests.text.test_as_transformers import assert_same, bare


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "new"


@pytest.fixture
def peer(folder):
    return save_peer(folder)


@pytest.fixture
def older(tmp_path):
    """It has another shape and another vocabulary."""
    model, vocabulary = save_peer(tmp_path / "old", num_hidden_layers=1), tmp_path / "old/vocab.txt"
    vocabulary.write_text(vocabulary.read_text().replace("w9\n", "old\n"))
    return model


def forget():
    """As a new process has."""
    for name in ("_commits", "_silent_at"):
        getattr(our_hub, name, {}).clear()


@pytest.fixture
def hub(tmp_path, folder, peer, monkeypatch):
    with Hub({NEW: folder, OLD: tmp_path / "old"}) as server:
        point_at(server.url, tmp_path / "cache", monkeypatch.setattr)
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.closing.set()
        server.shutdown()
    forget()


@pytest.fixture
def train(job, hub, tmp_path):
    job.settings["model"] = "some/model"
    return partial(job.train, partial(point_at, hub.url, tmp_path / "cache"))


def stored(job):
    return json.loads((job.run / "settings.json").read_text())


def test_a_gated_model(hub):
    hub.gated = True
    with pytest.raises(UserError, match=r"some/model is gated.*HF_TOKEN"):
        start("some/model")


def test_a_sentencepiece_model_is_fetched_if_there_is_nothing_else(hub, tmp_path):
    hub.commits[NEW] = bare(tmp_path / "bare", "deberta-v2")
    assert_same(Tokenizer.load("some/model"), AutoTokenizer.from_pretrained(tmp_path / "bare"))


def test_an_interrupted_download_of_a_sharded_model_resumes(hub, folder, peer):
    (folder / "model.safetensors").unlink()
    peer.save_pretrained(folder, max_shard_size="30KB")
    parts = [file.name for file in folder.iterdir() if file.name.startswith("model")]
    assert len(parts) > 3
    for name in parts:  # in the hub's order, so that each attempt gets one file further
        hub.failing = [name]
        with pytest.raises(UserError, match="did not supply"):
            start("some/model")
    hub.failing = []
    assert_same_logits(start("some/model"), peer)
    assert len(hub.sent) == len(set(hub.sent))

    (folder / min(parts)).unlink()
    with pytest.raises(UserError, match=f"lacks {min(parts)}"):
        start(folder)


def test_a_revision_can_be_pinned(hub, older):
    assert_same_logits(load_model("some/model@v1"), older)
    assert_same_logits(load_model(f"some/model@{OLD}"), older)
    with pytest.raises(UserError, match="no revision 'v2'"):
        start("some/model@v2")


@pytest.mark.parametrize("lists_commits", [True, False])
def test_a_push_during_the_download_mixes_no_commits(hub, older, tmp_path, lists_commits):
    hub.main, hub.lists_commits, hub.after_sending = OLD, lists_commits, partial(setattr, hub, "main", NEW)
    (tmp_path / "old/tf_model.h5").write_text("unwanted")
    assert_same_logits(model := load_model("some/model"), older)
    assert model.tokenizer.backend.token_to_id("old") and "tf_model.h5" not in hub.sent
    assert [path.name for path in tmp_path.glob("cache/*/snapshots/*")] == [OLD]


def test_nor_does_one_while_the_server_loads(hub, older):
    hub.main, hub.after_sending = OLD, partial(setattr, hub, "main", NEW)
    model = Source("some/model", Loading(device="cpu")).current.model
    assert model.network.config.num_hidden_layers == 1 and "old" in model.tokenizer.get_vocab()


@pytest.mark.timeout(120)
@pytest.mark.parametrize("command", ["fill-mask", "chat", "finetune"])
def test_on_a_silent_network_the_cache_serves_after_one_wait(hub, tmp_path, monkeypatch, command):
    (task := tmp_path / "task.csv").write_text("text,label\n" + "w5 w6,yes\nw7 w8,no\n" * 4)
    words = {
        "fill-mask": ["fill-mask", "some/model", "[MASK]"],
        "chat": ["chat", "-p", "some/model", "--device", "cpu"],
        "finetune": ["finetune", "some/model", f"--train={task}", f"--test={task}", "--epochs=1", "--seeds=1"],
    }[command]
    monkeypatch.chdir(tmp_path)  # finetune writes its mistakes there.
    monkeypatch.setattr("sys.stdin", io.StringIO())
    monkeypatch.setattr("mlm_pretrain.hardware.device.tune", lambda _: None)  # Its settings would outlast the test.
    assert main(words) == 0
    forget()
    hub.silent = True
    monkeypatch.setattr(our_hub, "_TIMEOUT", 0.2, raising=False)
    assert main(words) == 0 and len(hub.unanswered) <= 1


@pytest.mark.timeout(120)
def test_without_a_cache_it_says_so(hub, monkeypatch):
    hub.silent = True
    monkeypatch.setattr(our_hub, "_TIMEOUT", 0.2, raising=False)
    with pytest.raises(UserError, match=r"did not supply it.*timed out"):
        start("some/model")


def test_a_run_keeps_its_commit_for_a_resume_and_for_its_first_model(job, train, hub, older):
    hub.main = OLD
    fill(job.spool, [8])
    train()
    hub.main = NEW
    shutil.rmtree(job.spool)
    assert "as it is now" not in train(continual=True).log
    assert_same_logits(load_model(job.run / "first"), older)
    assert_same_logits(start_again(stored(job)), older)
    train(model=f"some/model@{OLD}")
    assert "cannot resume" in train(model=f"some/model@{NEW}", status=2).log
    assert stored(job)["revisions"] == {"model": OLD}


@pytest.mark.parametrize("first", ["producer", "trainer"])
def test_the_programs_of_one_spool_keep_one_tokenizer(job, train, hub, older, tmp_path, first):
    def deliver(name, word):
        (tmp_path / "texts").mkdir(exist_ok=True)
        (tmp_path / "texts" / name).write_text(f"w5 old {word} w7\n")
        options = ["--tokenizer=some/model", "--max-length=16", "--workers=1", "--passes=1", "--no-clean"]
        assert not produce([str(tmp_path / "texts"), f"--spool={job.spool}", "--held-out=0", *options])

    hub.main = OLD
    if first == "trainer":
        train()
        hub.main = NEW
    deliver("a.txt", "w6")
    hub.main = NEW
    deliver("b.txt", "w8")
    train()
    assert [(line["outcome"], line["samples"]) for line in job.ledger] == [("trained", 1)] * 2
    assert stored(job)["revisions"] == {"model": OLD}
