import json

import pytest

from mlm_pretrain.cli import main
from mlm_pretrain.hardware import device
from tests.browser import page  # noqa: F401
from tests.finetuning.samples import QUICK, TEST_SENTENCES, TEST_TEXTS, as_conll, as_csv, sentences, texts
from tests.models.samples import save_peer


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(device, "tune", lambda _: None)  # Its settings would outlast the test.
    (tmp_path / "train.csv").write_text(as_csv(texts(64)))
    (tmp_path / "test.csv").write_text(as_csv(TEST_TEXTS))
    (tmp_path / "train.conll").write_text(as_conll(sentences(96)))
    (tmp_path / "test.conll").write_text(as_conll(TEST_SENTENCES))
    save_peer(tmp_path / "bert")


@pytest.fixture
def finetune(capsys):
    def finetune(*words, kind="csv", status=0):
        capsys.readouterr()
        task = f"--train=train.{kind}", f"--test=test.{kind}"
        assert main(["finetune", *task, "--device=cpu", "--json", *QUICK, *map(str, words)]) == status
        printed = capsys.readouterr()
        return printed.err if status else json.loads(printed.out)["models"]

    return finetune
