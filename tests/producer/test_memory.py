"""Everything streams."""

import json
import sys

import pytest
from tokenizers import Tokenizer, models, pre_tokenizers

from tests.formats.test_formats import parquet
from tests.producer.shards import ALL_TEXT, jsonl, write
from tests.support import soak
from tests.text.samples import documents

pytestmark = [pytest.mark.slow, pytest.mark.skipif(sys.platform != "linux", reason="reads the peak from /proc")]

# Not getrusage, whose peak includes that of the process that started this one.
MEASURED = "import sys, producer.cli as c; status = c.main(); print(open('/proc/self/status').read()); sys.exit(status)"


@pytest.fixture
def peak(tmp_path, processes):
    """The summary, and the most megabytes that the producer held. The tokenizer is the quickest there is."""
    words = {word: n for n, word in enumerate(["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"])}
    tokenizer = Tokenizer(models.WordLevel(words, "[UNK]"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    command = [sys.executable, "-c", MEASURED, "--spool", tmp_path / "spool", "--tokenizer", tmp_path, "--json"]

    def run(*arguments):
        out = processes.run(*command, "--workers", 1, *ALL_TEXT, *arguments).out
        return json.loads(out.splitlines()[0]), int(out.split("VmHWM:")[1].split()[0]) / 1000

    return run


@pytest.mark.parametrize(
    ("name", "save"),
    [("a.jsonl", jsonl), soak("a.json", json.dumps), soak("a.parquet", lambda texts: parquet(text=texts))],
)
def test_ten_times_the_corpus_takes_the_same_memory(tmp_path, peak, name, save):
    texts = documents(60_000)
    _, small = peak(write(tmp_path / "small" / name, save(texts[:6000])), "--deduplicate")
    summary, large = peak(write(tmp_path / "large" / name, save(texts)), "--deduplicate")
    assert summary["documents"] == len(set(texts))
    assert large < small + 10


@pytest.mark.parametrize("times", [12, soak(51)])
def test_one_line_of_many_megabytes(tmp_path, peak, times):
    block = ("a" * 99 + " ") * 10_000
    small_summary, small = peak(write(tmp_path / "small.txt", block * 4))
    summary, large = peak(write(tmp_path / "large.txt", block * 4 * times))
    assert (tmp_path / "large.txt").stat().st_size == 4e6 * times
    assert (summary["documents"], summary["tokens"]) == (1, small_summary["tokens"] * times)
    assert large < small + 10
