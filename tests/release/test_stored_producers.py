"""Today's producer takes up each kind of file where a release's was, and the spool ends with each word once."""

import bz2
import gzip
import itertools
import json
import lzma
import re
import shutil
import signal
from collections import Counter
from pathlib import Path

import pytest
import zstandard

from tests.formats.reading import workbook, zipped
from tests.producer.shards import original, read_records
from tests.release import texts
from tests.release.texts import json_array, jsonl, parquet, plain, table
from tests.release.versions import flags, only, toml
from tests.support import read_lines

pytestmark = pytest.mark.slow

SIZE = 580_000  # A release notes its place after each 512 KiB of text.
CAUSAL, CHINESE = {"objective": "causal"}, {"chinese": True}
SELECTING = {"deduplicate": True, "held_out": 0.05, "held_out_file": "held.jsonl"}

FILES = {
    "plain.txt": (plain, SELECTING),
    "lines.txt": (lambda t: "\ufeff" + plain(t).replace("\n", "\r\n"), {"document": "line", **CAUSAL}),
    "one-document.txt": (plain, {"document": "file"}),
    "rows.jsonl": (jsonl, CAUSAL | SELECTING),
    "one-line.json": (json_array, {}),
    "indented.json": (lambda t: json_array(t, indent=2), CAUSAL),
    "wrapped.json": (lambda t: f'{{"version": 1, "data": {json_array(t)}}}', {"mask": "none"}),
    "titled.csv": (lambda t: "A title\r\n\r\n" + table(t), {}),
    "utf-16.tsv": (lambda t: table(t, bad_rows=False, delimiter="\t").encode("utf-16"), CAUSAL),
    "gb18030.txt": (lambda t: plain(t).encode("gb18030"), CHINESE | CAUSAL),
    "rows.jsonl.zst": (lambda t: zstandard.compress(jsonl(t).encode()), {"mask": "token"}),
    "array.json.gz": (lambda t: gzip.compress(json_array(t).encode(), 1), CAUSAL),
    "rows.csv.xz": (lambda t: lzma.compress(table(t, delimiter=";").encode(), preset=0), CAUSAL),
    "plain.txt.bz2": (lambda t: bz2.compress(plain(t).encode(), 1), CAUSAL),
    "rows.parquet": (parquet, {}),
}


def settings_for(models, **changes):
    return {"tokenizer": models / "bert", "shard_records": 40, "max_ready": 1000, "workers": 1, "json": True} | changes


def all_text(version):
    """A release cleans nothing and holds nothing out, unless it is told to."""
    return ["--no-clean", "--held-out=0"] if version.name == "today" else []


def words_in(documents):
    """Each Chinese character is a word of the vocabulary."""
    found = Counter(re.findall(r"[\u4e00-\u9fff]|\w+", " ".join(documents).lower()))
    return sum((Counter({word.removesuffix("s"): count}) for word, count in found.items()), Counter())


def published(spool="spool"):
    found = Counter(texts.VOCABULARY[token] for record in read_records(Path(spool)) for token in original(record))
    return Counter({word: count for word, count in found.items() if word.isalpha()})


def taken_up(release, today, models, *inputs, shards=2, ending=signal.SIGTERM, more=(), **changes):
    """Today's producer, which has finished what the release was stopped in the middle of."""
    words = [*inputs, *flags(**settings_for(models, spool="spool", **changes))]
    release.produce_until(shards, *words, ending=ending)
    return today.run("produce", *all_text(today), *words, *more)


@pytest.mark.parametrize("name", FILES)
def test_a_file_is_taken_up_in_its_middle(release, today, models, name):
    render, changes = FILES[name][0], dict(FILES[name][1])
    documents = texts.documents(SIZE, chinese=changes.pop("chinese", False))
    texts.write(Path(name), render(documents))
    ending = signal.SIGTERM if list(FILES).index(name) % 2 else signal.SIGKILL
    rest = taken_up(release, today, models, name, ending=ending, **changes).json

    held_out = [line["text"] for line in read_lines(Path("held.jsonl"))]
    assert bool(held_out) == ("held_out" in changes)
    if ".csv" in name:
        documents = [text for number, text in enumerate(documents) if number % 500 != 70]  # Those have a cell too many.
    assert published() + words_in(held_out) == words_in(set(documents) if "deduplicate" in changes else documents)
    assert name == "one-document.txt" or 0 < rest["documents"] < len(documents) / 2  # There was text left to read.


def test_a_mixture_is_taken_up_in_its_middle(release, today, models):
    texts.write(Path("news.jsonl"), jsonl(texts.documents(SIZE)))
    texts.write(Path("reviews/1.csv"), table(texts.documents(30_000, seed=1), header=["n", "review"]))
    texts.write(Path("reviews/2.csv"), table(texts.documents(30_000, seed=2), header=["n", "review"]))
    sources = [
        toml(name="news", inputs=["news.jsonl"], weight=3),
        toml(inputs=["reviews"], weight=1, text_field="review"),
    ]
    Path("mix.toml").write_text("".join(f"[[produce.sources]]\n{source}" for source in sources))
    mixing = {"config": "mix.toml", "deduplicate": True}
    whole = release.run("produce", *flags(**settings_for(models, spool="whole", **mixing))).json
    mixing |= {"more": ["--no-whole-texts"]}  # Where a source's last repeat ends depends on the packing.
    rest = taken_up(release, today, models, shards=whole["shards"] // 2, ending=signal.SIGKILL, **mixing).json
    assert published() == published("whole")
    assert 0 < rest["records"] < whole["records"] and whole["sources"][1]["passes"] > 2


@only("first")
@pytest.mark.parametrize(
    ("name", "form", "is_told"),
    [("wiki_00", '<doc id="1">\n{}\n</doc>\n\n', False), ("page.html", "<p>{}</p>\n", True)],
)
def test_a_file_that_was_begun_as_plain_text_gives_each_word_once(release, today, models, name, form, is_told):
    documents = texts.documents(SIZE)
    texts.write(Path(name), "".join(map(form.format, documents)))
    log = taken_up(release, today, models, name).log
    assert published() == words_in(documents) and ("begun as plain text" in log) == is_told


@only("second")
def test_an_archive_whose_members_are_now_read_differently_gives_each_word_once(release, today, models):
    documents = texts.documents(SIZE)
    forms = {
        "html": "<html><nav>Menu</nav><div class='sidebar'>Offers</div><p>{}</p></html>",
        "srt": "1\n00:00:01,000 --> 00:00:02,000\nHello\n\n2\n00:00:03,000 --> 00:00:04,000\n{}\n",
        "eml": "From: a@example.org\nSubject: Hello\nContent-Type: text/plain; charset=utf-8\n\n{}\n",
    }
    members = {
        "0.xlsx": workbook({"a": [["text"], ["Hello you"]]}),
        "1.txt": "Le café est très bon.\nHi\n".encode("cp1252"),
    }
    for number, (text, (suffix, form)) in enumerate(zip(documents, itertools.cycle(forms.items()))):
        members[f"{number}.{suffix}"] = form.format(text)
    texts.write(Path("a.zip"), zipped(members))
    done = taken_up(release, today, models, "a.zip")
    assert published() == words_in(documents) and "taken as new" not in done.log
    assert 0 < done.json["documents"] < len(documents) / 2


@only("second")
@pytest.mark.parametrize(
    ("name", "form"),
    [
        ("pages.html", "<html><footer>Ours</footer><p>{}</p></html>\n"),
        ("labelled.txt", "__label__7 {}\n"),
        ("dump.xml", "<mediawiki><page>{}</page></mediawiki>\n\n"),
    ],
)
def test_a_file_that_is_now_read_differently_gives_each_word_once(release, today, models, name, form):
    documents = [text.replace("\n", " ") for text in texts.documents(SIZE)]
    texts.write(Path(name), "".join(map(form.format, documents)))
    log = taken_up(release, today, models, name).log
    assert published() == words_in(documents) and "taken as new" not in log


@only("first")
def test_an_array_whose_lists_were_rejected_is_taken_again_with_a_warning(release, today, models):
    documents = texts.documents(SIZE)
    rows = [{"text": text.split("\n") if number % 50 == 7 else text} for number, text in enumerate(documents)]
    texts.write(Path("rows.json"), json.dumps(rows))
    log = taken_up(release, today, models, "rows.json").log
    assert published() > words_in(documents) and "all of it is taken as new" in log


@only("first")
def test_a_file_that_gave_the_release_nothing_is_read_now(release, today, models):
    texts.write(Path("texts/lists.jsonl"), jsonl([text.split("\n") for text in texts.documents(3000)]))
    texts.write(Path("texts/plain.txt"), plain(texts.documents(3000, seed=1)))
    words = ["produce", "texts", *flags(**settings_for(models, spool="spool"))]
    assert release.run(*words).json["rejected"]["not_text"] == len(texts.documents(3000))
    assert today.run(*words, *all_text(today)).json["documents"] == len(texts.documents(3000))


def test_of_files_that_the_release_has_finished_only_what_was_added_is_taken(release, today, models):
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
    for name, (first, _) in parts.items():
        texts.write(Path("texts", name), first)
    release.run(*words)
    before = published()
    assert today.run(*words).json["records"] == 0
    for name, (first, second) in parts.items():
        texts.write(Path("texts", name), first + second)
    Path("texts/plain.txt").rename("texts/renamed.txt")
    assert today.run(*words, *all_text(today)).json["documents"] == 5 * len(new)
    assert published() == before + words_in(5 * new)


@pytest.mark.parametrize("change", ["copied", "rotated", "rotated after the upgrade"])
def test_what_the_release_took_is_known_in_other_files(release, today, models, change):
    old, unread, new = (texts.documents(3000, seed=seed) for seed in range(3))
    texts.write(Path("a/texts/app.log"), plain(old))
    texts.write(Path("a/texts/rows.jsonl.gz"), gzip.compress(jsonl(old).encode()))

    def produce(version, folder):
        settings = settings_for(models, spool=f"{folder}/spool", passes=2)
        return version.run("produce", f"{folder}/texts", *all_text(version), *flags(**settings)).json["documents"]

    produce(release, "a")
    if change == "copied":
        shutil.copytree("a", "b")
        texts.write(Path("b/texts/app.log"), plain(old) + plain(unread) + plain(new))
    else:
        assert change == "rotated" or produce(today, "a") == 0
        texts.write(Path("a/texts/app.log.1.gz"), gzip.compress((plain(old) + plain(unread)).encode()))
        texts.write(Path("a/texts/app.log"), plain(new))
    assert produce(today, "b" if change == "copied" else "a") == 2 * (len(unread) + len(new))
