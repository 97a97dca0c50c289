"""A model that does not load says why, and one that is only saved oddly loads."""

import hashlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

import numpy as np
import pytest
from huggingface_hub import constants, hf_api
from safetensors.torch import load_file, save_file
from transformers import AutoTokenizer

from mlm_pretrain.common import UserError
from mlm_pretrain.models.loading import load_model, start_again
from mlm_pretrain.run.folder import RunFolder
from mlm_pretrain.run.settings import Settings
from mlm_pretrain.service import _load
from mlm_pretrain.spool.format import Manifest
from mlm_pretrain.text.masking import Masker
from mlm_pretrain.text.tokenizer import Tokenizer
from mlm_pretrain.training.announcing import claim_warnings
from tests.models.samples import VOCABULARY, assert_same_logits, save_peer, settings, start
from tests.text.test_as_transformers import assert_same, bare

POINTER = "version https://git-lfs.github.com/spec/v1\noid sha256:0123\nsize 17756393\n"
OLD, NEW = "a" * 40, "b" * 40


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "model"


@pytest.fixture
def peer(folder):
    return save_peer(folder)


@pytest.mark.parametrize("name", ["model.safetensors", "pytorch_model.bin", "config.json", "vocab.txt"])
def test_a_git_lfs_pointer(folder, peer, name):
    if name.endswith(".bin"):
        (folder / "model.safetensors").unlink()
    (folder / name).write_text(POINTER)
    with pytest.raises(UserError, match=f"{name} is a git-lfs pointer"):
        start(folder)


@pytest.mark.parametrize("blank", ["\n", "\r\n\r\n", " \n"])
def test_blank_lines_at_the_end_of_a_vocabulary_do_not_count(folder, peer, blank):
    with (folder / "vocab.txt").open("a", newline="") as file:
        file.write(blank)
    model = start(folder)
    assert_same_logits(model, peer)
    assert Masker(model.tokenizer, 0.9)([9] * 20_000, None, np.random.default_rng(0)).ids.max() == VOCABULARY - 1


def test_a_blank_line_that_shifts_the_ids_is_named(folder, peer):
    (folder / "vocab.txt").write_text((folder / "vocab.txt").read_text().replace("w9\n", "\nw9\n"))
    with pytest.raises(UserError, match=r"Line 10 of its vocab\.txt is blank"):
        start(folder)


def test_words_that_were_added_to_the_tokenizer_alone(folder, peer):
    tokenizer = AutoTokenizer.from_pretrained(folder)
    tokenizer.add_tokens(["covid", "mrna"])
    tokenizer.save_pretrained(folder)
    with pytest.raises(UserError, match=r"2 more tokens \(covid, mrna\).*mlm-pretrain extend"):
        start(folder)


@pytest.mark.parametrize("prefix", ["module.", "_orig_mod.", "module._orig_mod.", "_orig_mod.module."])
def test_a_wrappers_prefix_is_dropped(folder, peer, prefix):
    tensors = load_file(folder / "model.safetensors")
    save_file({prefix + name: tensor.clone() for name, tensor in tensors.items()}, folder / "other")
    (folder / "other").replace(folder / "model.safetensors")
    assert_same_logits(start(folder), peer)


class Hub(BaseHTTPRequestHandler):
    def do_GET(self):
        hub, path = self.server.hub, self.path.partition("?")[0]
        described = path.startswith("/api/")
        revision, name = (path.partition("/revision/")[2] or "main", "") if described else path.split("/")[-2:]
        commit = {"main": NEW, "v1": OLD, NEW: NEW, OLD: OLD}.get(revision)
        files = {file.name: file for file in hub.commits[commit].iterdir()} if commit else {}
        status, headers, body = 200, {"X-Repo-Commit": commit}, b""
        if not commit:
            status, headers = 404, {"X-Error-Code": "RevisionNotFound"}
        elif described:
            body = json.dumps({"id": "some/model", "siblings": [{"rfilename": name} for name in files]}).encode()
        elif hub.gated:
            status, headers = 401, {"X-Error-Code": "GatedRepo"}
        elif name in hub.failing or name not in files:
            status, headers = 403, {}
        else:
            body = files[name].read_bytes()
            hub.sent += [name] * (self.command == "GET")
        self.send_response(status)
        for header in (headers | {"Content-Length": len(body), "ETag": hashlib.sha1(body).hexdigest()}).items():
            self.send_header(*header)
        self.end_headers()
        self.wfile.write(body if self.command == "GET" else b"")

    do_HEAD = do_GET

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(tmp_path, folder, peer, monkeypatch):
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.hub = SimpleNamespace(commits={NEW: folder, OLD: folder}, gated=False, failing=(), sent=[])
        url = f"http://127.0.0.1:{server.server_port}"
        monkeypatch.setattr(hf_api.api, "endpoint", url)
        template = url + "/{repo_id}/resolve/{revision}/{filename}"
        values = {"ENDPOINT": url, "HUGGINGFACE_CO_URL_TEMPLATE": template, "HF_HUB_CACHE": str(tmp_path / "cache")}
        for name, value in (values | {"HF_HUB_OFFLINE": False}).items():
            monkeypatch.setattr(constants, name, value)
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server.hub
        server.shutdown()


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


def begin(tmp_path, model, **options):
    (out := tmp_path / "run").mkdir(exist_ok=True)
    model, _ = _load(settings(model, out=out, **options), Settings(RunFolder(out)), None)
    return model, Settings(RunFolder(out))


def test_a_revision_can_be_pinned_and_the_run_records_its_own(hub, tmp_path, peer):
    hub.commits[OLD] = tmp_path / "old"
    older = save_peer(tmp_path / "old", num_hidden_layers=1)
    assert_same_logits(load_model("some/model@v1"), older)
    assert begin(tmp_path, "some/model@v1")[1].stored["revisions"] == {"model": OLD}
    model, stored = begin(tmp_path, "some/model")
    assert_same_logits(model, peer)
    assert stored.stored["revisions"] == {"model": NEW}
    assert stored.fits(settings(f"some/model@{NEW}")) and not stored.fits(settings(f"some/model@{OLD}"))
    with pytest.raises(UserError, match="no revision 'v2'"):
        start("some/model@v2")


def test_a_first_model_is_built_again_from_the_runs_commit_though_the_hub_has_moved_on(hub, tmp_path, peer):
    hub.commits[OLD] = tmp_path / "old"
    older = save_peer(tmp_path / "old", num_hidden_layers=1)
    stored = begin(tmp_path, "some/model")[1].stored
    assert_same_logits(start_again(stored), peer)
    assert_same_logits(start_again(stored | {"revisions": {"model": OLD}}), older)


@pytest.mark.parametrize("cased", [False, True])
def test_auto_lowercases_only_a_vocabulary_without_capitals(tmp_path, folder, peer, cased, caplog):
    (folder / "tokenizer_config.json").write_text('{"do_lower_case": false}')
    (folder / "vocab.txt").write_text((folder / "vocab.txt").read_text().replace("w9\n", "See\n" if cased else "see\n"))
    model, stored = begin(tmp_path, folder, lowercase="auto")
    assert model.tokenizer.lowercase != cased and "has capitals" not in caplog.text
    assert stored.fits(settings(folder, lowercase="auto")) and stored.fits(settings(folder, lowercase=True)) != cased

    model, stored = begin(tmp_path, folder, lowercase=True)
    assert model.tokenizer.lowercase and ("has capitals" in caplog.text) == cased
    assert stored.resume(settings(folder, lowercase="auto")).lowercase is True


@pytest.mark.parametrize(
    ("shards", "run", "warnings"), [(True, False, 1), (False, True, 1), (None, True, 0), (True, True, 0)]
)
def test_a_producer_and_a_trainer_that_disagree_on_case(tmp_path, caplog, shards, run, warnings):
    (tmp_path / "a.json").write_text(json.dumps({"samples_num": 1, "lowercase": shards}))
    shard = SimpleNamespace(manifest=Manifest.read(tmp_path / "a"))
    on_claim = claim_warnings(None, 0.15, run)
    for _ in range(2):
        on_claim(SimpleNamespace(name="a", shard=shard, contents=SimpleNamespace(labelled_records=0)))
    assert caplog.text.count("the same --lowercase") == warnings
