"""What the producer takes from the model, and what it says when its settings do not fit that."""

import json
import string

import pytest

from producer.cli import main
from tests.producer.shards import read_records, write

SPECIAL = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"]


@pytest.fixture
def run(produce, tmp_path):
    """With a tokenizer that does not lowercase, and in which "see" is 5."""

    def run(*words, more=(), config=None, settings=None, text="See", **options):
        (folder := tmp_path / "model").mkdir(exist_ok=True)
        (folder / "vocab.txt").write_text("\n".join([*SPECIAL, "see", *more, *string.digits]))
        (folder / "tokenizer_config.json").write_text(json.dumps({"do_lower_case": False} | (settings or {})))
        (folder / "config.json").write_text(json.dumps(config or {"model_type": "bert"}))
        with (tmp_path / "a.txt").open("a") as file:
            file.write(f"{text}\n\n")
        return produce(tmp_path / "a.txt", "--tokenizer", folder, "--mask", "none", *words, **options)

    return run


def words_in(spool):
    return [record["input_ids"][1:-1] for record in read_records(spool)]


@pytest.mark.parametrize(("more", "expected"), [([], 5), (["See"], 6)])
def test_only_a_vocabulary_without_capitals_is_lowercased(run, more, expected):
    done = run(more=more)
    assert words_in(done.spool) == [[expected]] and "has capitals" not in done.log
    assert [json.loads(path.read_text())["lowercase"] for path in done.spool.glob("*.json")] == [not more]


@pytest.mark.parametrize("name", [[], ["--name", "mine"]])
def test_a_producer_that_lowercased_a_cased_vocabulary_is_warned_and_goes_on(run, name):
    first = run("--lowercase", *name, more=["See"])
    second = run("--lowercase=auto", *name, more=["See"], spool=first.spool)
    assert "has capitals" in first.log and "has capitals" in second.log
    assert words_in(first.spool) == [[5], [5]]


@pytest.mark.parametrize(
    ("config", "longest"),
    [
        ({"model_type": "bert", "max_position_embeddings": 64}, 64),
        ({"model_type": "roberta", "max_position_embeddings": 66, "pad_token_id": 1}, 64),
        ({"model_type": "gpt2", "n_positions": 32}, 32),
    ],
)
def test_a_length_beyond_the_models_positions_gets_a_warning(run, config, longest):
    assert "positions" not in run("--max-length", longest, config=config).log
    assert f"has positions for {longest} tokens" in run("--max-length", longest + 1, config=config).log.splitlines()[0]


@pytest.mark.parametrize(("positions", "length"), [(64, 64), (1024, 512)])
def test_a_model_alone_gives_the_tokenizer_and_the_length(tmp_path, run, capsys, positions, length):
    run(config={"model_type": "bert", "max_position_embeddings": positions})
    path, spool = write(tmp_path / "b.txt", " ".join(f"See {n}" for n in range(600))), tmp_path / "spool"
    assert main([str(path), "--model", str(tmp_path / "model"), "--spool", str(spool), "--workers", "1"]) == 0
    assert {len(record["input_ids"]) for record in read_records(spool)} == {length}
    assert 5 in read_records(spool)[0]["input_ids"] and "positions" not in capsys.readouterr().err


def test_an_added_special_token_is_one_token(run):
    done = run(settings={"additional_special_tokens": ["[URL]"]}, text="see [URL] [MASK]")
    assert words_in(done.spool) == [[5, 16, 1, 1, 1]]


def test_a_tokenizer_that_needs_its_own_code_is_refused(run):
    done = run(settings={"tokenizer_class": "BertJapaneseTokenizer"}, status=2)
    assert "BertJapaneseTokenizer" in done.log and not done.records
