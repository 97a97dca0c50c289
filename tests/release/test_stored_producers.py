"""Today's producer goes on from where the release's was, and the spool ends with the tokens of an unbroken run."""

import bz2
import gzip
import json
import lzma
import re
import shutil
import signal
from collections import Counter
from pathlib import Path

import pytest
import zstandard

from tests.producer.shards import original, read_records
from tests.release import texts
from tests.release.comparing import contents
from tests.release.texts import json_array, jsonl, parquet, plain, table
from tests.release.versions import flags, toml
from tests.support import ROOT

pytestmark = pytest.mark.slow

SIZE = 1_400_000  # The release notes its place after each 512 KiB of text, so this has two such places.
CAUSAL, CHINESE = {"objective": "causal"}, {"chinese": True}
FRAMING = [texts.VOCABULARY.index(token) for token in ("[PAD]", "[CLS]", "[SEP]")]
SELECTING = {"deduplicate": True, "held_out": 0.05, "held_out_file": "held/out.jsonl"}

FILES = {
    "plain.txt": (plain, SELECTING),
    "lines.txt": (lambda t: "\ufeff" + plain(t).replace("\n", "\r\n"), {"document": "line", **CAUSAL}),
    "one-document.txt": (plain, {"document": "file"}),
    "rows.jsonl": (jsonl, CAUSAL | SELECTING),
    "one-line.json": (json_array, {}),
    "indented.json": (lambda t: json_array(t, indent=2), CAUSAL),
    "wrapped.json": (lambda t: f'{{"version": 1, "data": {json_array(t)}}}', {"mask": "none"}),
    "titled.csv": (lambda t: "A title\r\n\r\n" + table(t), {}),
    "utf-16.tsv": (lambda t: table(t, delimiter="\t").encode("utf-16"), CAUSAL),
    "gb18030.txt": (lambda t: plain(t).encode("gb18030"), CHINESE | CAUSAL),
    "rows.jsonl.zst": (lambda t: zstandard.compress(jsonl(t).encode()), {"mask": "token"}),
    "array.json.gz": (lambda t: gzip.compress(json_array(t).encode(), 1), CAUSAL),
    "rows.csv.xz": (lambda t: lzma.compress(table(t, delimiter=";").encode(), preset=0), CAUSAL),
    "plain.txt.bz2": (lambda t: bz2.compress(plain(t).encode(), 1), CAUSAL),
    "rows.parquet": (parquet, {}),
}


def settings_for(models, **changes):
    return {"tokenizer": models / "bert", "shard_records": 40, "max_ready": 1000, "workers": 1, "json": True} | changes


def tokens_in(spool):
    return Counter(token for record in read_records(Path(spool)) for token in original(record) if token not in FRAMING)


def all_text(version):
    """The first release cleans nothing and holds nothing out, unless it is told to."""
    return ["--no-clean", "--held-out=0"] if version.code == ROOT else []


def check_takeover(released, today, words, ending):
    def produce(version, folder, *more):
        Path(folder, "held").mkdir(parents=True, exist_ok=True)
        placed = [word.replace("=held/", f"={folder}/held/") for word in words]
        return version.start("produce", *all_text(version), *placed, f"--spool={folder}", *more)

    def made(folder):
        return {"tokens": tokens_in(folder), "held out": contents(f"{folder}/held")}

    summary = produce(released, "whole").finish().json
    expected = made("whole")

    stopped = produce(released, "resumed", f"--max-ready={summary['shards'] // 2}")
    stopped.wait_for("paused: the spool is full")
    stopped.signal_group(ending)
    stopped.finish(0 if ending == signal.SIGTERM else -ending)
    rest = produce(today, "resumed").finish().json
    assert made("resumed") == expected
    assert 0 < rest["records"] < summary["records"]
    return summary, rest


@pytest.mark.parametrize("name", FILES)
def test_a_file_is_taken_up_in_its_middle(released, today, models, name):
    render, changes = FILES[name][0], dict(FILES[name][1])
    texts.write(Path(name), render(texts.documents(SIZE, chinese=changes.pop("chinese", False))))
    ending = signal.SIGTERM if list(FILES).index(name) % 2 else signal.SIGKILL
    whole, rest = check_takeover(released, today, [name, *flags(**settings_for(models, **changes))], ending)
    assert whole["unknown_rate"] < 0.01  # Or a wrong place would give the same tokens.
    assert whole["documents"] == 1 or 0 < rest["documents"] < whole["documents"]  # There was text left to read.


@pytest.mark.parametrize("objective", ["mlm", "causal"])
def test_a_mixture_is_taken_up_in_its_middle(released, today, models, objective):
    texts.write(Path("news.jsonl"), jsonl(texts.documents(SIZE)))
    texts.write(Path("reviews/1.csv"), table(texts.documents(60_000, seed=1), header=["n", "review"]))
    texts.write(Path("reviews/2.csv"), table(texts.documents(60_000, seed=2), header=["n", "review"]))
    sources = [
        toml(name="news", inputs=["news.jsonl"], weight=3),
        toml(inputs=["reviews"], weight=1, text_field="review"),
    ]
    Path("mix.toml").write_text("".join(f"[[produce.sources]]\n{source}" for source in sources))
    words = flags(**settings_for(models, config="mix.toml", objective=objective, deduplicate=True))
    whole, _ = check_takeover(released, today, words, signal.SIGKILL)
    assert whole["sources"][1]["passes"] > 2


def taken_up(released, today, models, name, saved):
    """The words that each version makes records of, and today's log, once the release has stopped in the middle."""
    texts.write(Path(name), saved)
    words = ["produce", name, *flags(**settings_for(models, spool="spool", mask="none"))]
    stopped = released.start(*words, "--max-ready=4")
    stopped.wait_for("paused: the spool is full")
    stopped.signal_group(signal.SIGTERM)
    stopped.finish()
    log = today.run(*words, *all_text(today)).log
    found = Counter(texts.VOCABULARY[token] for record in read_records(Path("spool")) for token in record["input_ids"])
    return Counter({word: found[word] for word in texts.WORDS}), log


def words_in(documents):
    return Counter(word.removesuffix("s") for text in documents for word in re.findall(r"\w+", text.lower()))


@pytest.mark.parametrize(
    ("name", "form", "is_told"),
    [("wiki_00", '<doc id="1">\n{}\n</doc>\n\n', False), ("page.html", "<p>{}</p>\n", True)],
)
def test_a_file_that_was_begun_as_plain_text_gives_each_word_once(released, today, models, name, form, is_told):
    documents = texts.documents(SIZE)
    found, log = taken_up(released, today, models, name, "".join(map(form.format, documents)))
    assert found == words_in(documents) and ("begun as plain text" in log) == is_told


def test_an_array_whose_lists_were_rejected_is_taken_again_with_a_warning(released, today, models):
    documents = texts.documents(SIZE)
    rows = [{"text": text.split("\n") if number % 50 == 7 else text} for number, text in enumerate(documents)]
    found, log = taken_up(released, today, models, "rows.json", json.dumps(rows))
    assert found > words_in(documents) and "all of it is taken as new" in log


def test_a_file_that_gave_the_release_nothing_is_read_now(released, today, models):
    texts.write(Path("texts/lists.jsonl"), jsonl([text.split("\n") for text in texts.documents(3000)]))
    texts.write(Path("texts/plain.txt"), plain(texts.documents(3000, seed=1)))
    words = ["produce", "texts", *flags(**settings_for(models, spool="spool"))]
    assert released.run(*words).json["rejected"]["not_text"] == len(texts.documents(3000))
    assert today.run(*words, *all_text(today)).json["documents"] == len(texts.documents(3000))


def test_of_files_that_the_release_has_finished_only_what_was_added_is_taken(same, released, models):
    old, new = texts.documents(4000), texts.documents(3000, seed=1)
    parts = {
        "plain.txt": (plain(old).encode(), plain(new).encode()),
        "rows.jsonl": (jsonl(old).encode(), jsonl(new).encode()),
        "rows.csv": (table(old).encode(), table(new, header=None).encode()),
        "rows.jsonl.gz": (gzip.compress(jsonl(old).encode()), gzip.compress(jsonl(new).encode())),
        "utf-16.txt": (plain(old).encode("utf-16"), plain(new).encode("utf-16")[2:]),
        "unchanged.json": (json_array(old).encode(), b""),
        "unchanged.parquet": (parquet(old), b""),
    }
    words = ["produce", "texts", *flags(**settings_for(models, spool="spool", max_length=64))]

    def scenario(version):
        for name, (first, _) in parts.items():
            texts.write(Path("texts", name), first)
        released.run(*words)
        assert version.run(*words).json["records"] == 0
        for name, (first, second) in parts.items():
            texts.write(Path("texts", name), first + second)
        Path("texts/plain.txt").rename("texts/renamed.txt")
        return {"documents": version.run(*words, *all_text(version)).json["documents"], "tokens": tokens_in("spool")}

    assert same(scenario)["documents"] == 5 * len(new)


@pytest.mark.parametrize("change", ["copied", "rotated", "rotated after the upgrade"])
def test_what_the_release_took_is_known_in_other_files(released, today, models, change):
    old, unread, new = (texts.documents(3000, seed=seed) for seed in range(3))
    texts.write(Path("a/texts/app.log"), plain(old))
    texts.write(Path("a/texts/rows.jsonl.gz"), gzip.compress(jsonl(old).encode()))

    def produce(version, folder):
        settings = settings_for(models, spool=f"{folder}/spool", passes=2)
        return version.run("produce", f"{folder}/texts", *all_text(version), *flags(**settings)).json["documents"]

    produce(released, "a")
    if change == "copied":
        shutil.copytree("a", "b")
        texts.write(Path("b/texts/app.log"), plain(old) + plain(unread) + plain(new))
    else:
        assert change == "rotated" or produce(today, "a") == 0
        texts.write(Path("a/texts/app.log.1.gz"), gzip.compress((plain(old) + plain(unread)).encode()))
        texts.write(Path("a/texts/app.log"), plain(new))
    assert produce(today, "b" if change == "copied" else "a") == 2 * (len(unread) + len(new))
