"""A tokenizer's fingerprint and case are in shards, runs and producers' names, so they stay what each release made."""

import json
import shutil
from pathlib import Path

import pytest
import tokenizers

from tests.producer.shards import read_records
from tests.release import texts
from tests.release.test_stored_producers import all_text

pytestmark = pytest.mark.slow


def folders(models):
    """The models as they are, and folders to which transformers would add tokens, or whose class does not suit."""
    lines, backend = "\n".join(texts.VOCABULARY), (models / "roberta/tokenizer.json").read_text()
    forms = {
        "cased": {"vocab.txt": lines + "\nSee", "config.json": {"model_type": "bert"}},
        "no-config": {"vocab.txt": "\ufeff" + lines.replace("\n", "\r\n")},
        "added": {"vocab.txt": lines, "added_tokens.json": {"covid": len(texts.VOCABULARY)}},
        "chinese-gpt2": {"vocab.txt": lines, "config.json": {"model_type": "gpt2"}},
        "no-end-of-text": {"config.json": {"model_type": "gpt2"}},
        "absent-pad": {"tokenizer.json": backend, "tokenizer_config.json": {"pad_token": "[PAD]"}},
        "bytes-for-bert": {"tokenizer.json": backend, "config.json": {"model_type": "bert"}},
    }
    for name, files in forms.items():
        for file, value in files.items():
            texts.write(Path(name, file), value if isinstance(value, str) else json.dumps(value))
    tokenizers.Tokenizer.from_str(backend).model.save("no-end-of-text")
    return [*forms, *(shutil.copytree(model, model.name) for model in sorted(models.iterdir()))]


def test_each_form_of_a_tokenizer_gives_the_same_fingerprint_case_ids_and_name(release, today, models):
    texts.write(Path("a.txt"), "See " + texts.documents(300)[0].replace("\n", " ") + " covid")

    def produced(version, folder):
        spool = Path(f"{version.name}-{folder}")
        words = ["a.txt", "--tokenizer", folder, "--spool", spool, "--workers=1", "--objective=causal"]
        version.run("produce", *words, "--max-length=64", *all_text(version))
        manifest = json.loads(min(spool.glob("*.json")).read_text())
        (name,) = (state.name for state in spool.glob(".producers/*"))
        return manifest["tokenizer_fingerprint"], name, [list(record["input_ids"]) for record in read_records(spool)]

    for folder in folders(models):
        assert produced(today, folder) == produced(release, folder), folder
