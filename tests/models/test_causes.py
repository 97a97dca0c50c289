"""A model that does not load says why, and one that is only saved oddly loads."""

import json
from types import SimpleNamespace

import numpy as np
import pytest
from safetensors.torch import load_file, save_file
from transformers import AutoTokenizer

from mlm_pretrain.common import UserError
from mlm_pretrain.progress_log import claim_warnings
from mlm_pretrain.run.folder import RunFolder
from mlm_pretrain.run.settings import Settings
from mlm_pretrain.spool.format import Manifest
from mlm_pretrain.startup import _load
from mlm_pretrain.text.masking import Masker
from tests.models.samples import VOCABULARY, assert_same_logits, save_peer, settings, start

POINTER = "version https://git-lfs.github.com/spec/v1\noid sha256:0123\nsize 17756393\n"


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


def begin(tmp_path, model, **options):
    (out := tmp_path / "run").mkdir(exist_ok=True)
    objective, _ = _load(settings(model, out=out, **options), RunFolder(out), Settings(RunFolder(out)), None)
    return objective.model, Settings(RunFolder(out))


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
    on_claim = claim_warnings(0.15, run)
    for _ in range(2):
        on_claim(SimpleNamespace(name="a", shard=shard, contents=SimpleNamespace(labelled_records=0)))
    assert caplog.text.count("the same --lowercase") == warnings
