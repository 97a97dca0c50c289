"""transformers is asked once for a tokenizer, in a process of its own, and never for one that we saved."""

import json
import sys

import pytest

from mlm_pretrain.text import auto_tokenizer
from mlm_pretrain.text.tokenizer import Tokenizer
from tests.text.samples import documents, save, toy_tokenizer
from tests.text.test_as_transformers import WORDS, bare, write

# Each process of the producer refuses both libraries, and notes the programs that it starts.
WATCHED = """
import sys

def watch(event, arguments):
    assert event != "import" or arguments[0].split(".")[0] not in ("torch", "transformers"), arguments[0]
    if event == "subprocess.Popen":
        print("started", *arguments[1], file=sys.stderr)

sys.addaudithook(watch)
from producer.cli import main
sys.exit(main(sys.argv[1:]))
"""


def test_no_process_of_the_producer_imports_it_and_only_the_first_start_asks(processes, tmp_path):
    model, cache = bare(tmp_path / "model", "bert"), {"HF_ASSETS_CACHE": str(tmp_path / "cache")}
    write(tmp_path, "a.txt", "\n\n".join(documents(50)))

    def start(spool):
        words = [tmp_path / "a.txt", "--model", model, "--spool", tmp_path / spool, "--workers=2", "--no-clean"]
        return processes.start(sys.executable, "-c", WATCHED, *words, "--json", env=cache)

    at_once = [producer.finish() for producer in [start("a"), start("b")]]
    later = start("c").finish()
    assert any("auto_tokenizer" in producer.log for producer in at_once) and "started" not in later.log
    (tokens,) = {json.loads(producer.out)["tokens"] for producer in [*at_once, later]}
    assert tokens > 0


@pytest.fixture
def questions(monkeypatch, tmp_path):
    asked, ask = [], auto_tokenizer.ask
    monkeypatch.setattr("huggingface_hub.constants.HF_ASSETS_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(auto_tokenizer, "ask", lambda *question: asked.append(question) or ask(*question))
    return asked


def test_an_entry_follows_the_content_and_not_the_folder(tmp_path, questions):
    first = Tokenizer.load(bare(tmp_path / "a", "bert"))
    write(folder := bare(tmp_path / "b", "bert"), "config.json", {"model_type": "bert", "hidden_size": 8})
    assert Tokenizer.load(folder).files() == first.files() and len(questions) == 1
    write(folder, "tokenizer_config.json", {"do_lower_case": False})
    assert first.lowercase and not Tokenizer.load(folder).lowercase
    write(folder, "vocab.txt", "\n".join(reversed(WORDS)))
    assert Tokenizer.load(folder).fingerprint != first.fingerprint


@pytest.mark.parametrize("damage", [lambda _: b"", lambda data: data[:-9], lambda data: data[:99] + b"??" + data[101:]])
def test_a_damaged_entry_is_made_again(tmp_path, questions, damage):
    expected = Tokenizer.load(folder := bare(tmp_path / "a", "bert")).files()
    (entry,) = tmp_path.glob("cache/*/*/*")
    entry.write_bytes(damage(entry.read_bytes()))
    assert [Tokenizer.load(folder).files() for _ in range(2)] == [expected] * 2 and len(questions) == 2


def test_a_cache_that_cannot_be_written_stops_nothing(tmp_path, questions):
    (tmp_path / "cache").write_text("no folder")
    assert Tokenizer.load(bare(tmp_path / "a", "bert")).vocab_size == len(WORDS)


def test_what_we_saved_is_taken_as_it_is_until_someone_edits_it(tmp_path, questions):
    folder = save(toy_tokenizer(), tmp_path / "saved")
    assert Tokenizer.load(folder).files() == toy_tokenizer().files() and not questions
    write(folder, "added_tokens.json", {"covid": toy_tokenizer().vocab_size})
    assert Tokenizer.load(folder).vocab_size == toy_tokenizer().vocab_size + 1
    (folder / "added_tokens.json").unlink()
    settings = json.loads((folder / "tokenizer_config.json").read_text())
    write(folder, "tokenizer_config.json", settings | {"do_lower_case": True})
    assert Tokenizer.load(folder).lowercase and not toy_tokenizer().lowercase
