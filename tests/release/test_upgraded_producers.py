"""A producer that either release began goes on under today's defaults: it repeats no text, and loses none."""

import io
import itertools
import json
import random
import zipfile
from collections import Counter
from pathlib import Path

import pytest

from tests.producer.shards import original, read_records, read_shard
from tests.release import texts
from tests.release.comparing import digests
from tests.release.runs import shipped_file
from tests.release.versions import flags, only

pytestmark = pytest.mark.slow

# Each sentence spells its own number, so it is known again however it was cut or packed.
DIGITS, OTHERS = texts.WORDS[:10], texts.WORDS[10:]
_OF_TOKEN = {texts.VOCABULARY.index(word): str(digit) for digit, word in enumerate(DIGITS)}


@pytest.fixture
def words():
    """Its vocabulary has no capitals, and it does not lowercase, like the shipped model's. It takes 64 tokens."""
    texts.write(Path("model/vocab.txt"), "\n".join(texts.VOCABULARY))
    texts.write(Path("model/tokenizer_config.json"), '{"do_lower_case": false}')
    texts.write(Path("model/config.json"), '{"model_type": "bert", "max_position_embeddings": 64}')
    return ["texts", *flags(spool="spool", tokenizer="model", shard_records=20, workers=1, json=True)]


def sentences(numbers):
    def sentence(number):
        rng = random.Random(number)
        start, end = (rng.choices(OTHERS, k=rng.randint(2, 7)) for _ in range(2))
        return " ".join([*start, *(DIGITS[int(digit)] for digit in f"{number:05d}"), *end]) + "."

    return list(map(sentence, numbers))


def numbers_in(records):
    runs = (itertools.groupby(original(record), _OF_TOKEN.__contains__) for record in records)
    spelt = ("".join(map(_OF_TOKEN.get, run)) for groups in runs for is_number, run in groups if is_number)
    return Counter(int(digits) for digits in spelt if len(digits) == 5)


def trained():
    return numbers_in(read_records(Path("spool")))


def held_out():
    stems = (path.with_suffix("") for path in Path("spool/.held-out").glob("*.json"))
    return numbers_in(record for stem in stems for record in read_shard(stem))


def assert_goes_on(today, words, old):
    """First with nothing new, and then with a new file."""
    before, new = trained(), range(50_000, 50_200)
    for everything in (old, [*old, *new]):
        log = today.run("produce", *words, "--max-ready=1000").log
        assert "going on from the last run" in log and "taken as new" not in log
        now, aside = trained(), held_out()
        assert now == {number: before[number] or 1 for number in everything if number not in aside}
        assert aside.keys().isdisjoint(before) and set(aside.values()) <= {1}
        texts.write(Path("texts/new.txt"), texts.plain(sentences(new)))
    assert 5 < len(aside.keys() & new) < 15 and len(list(Path("spool/.producers").iterdir())) == 1


@pytest.mark.parametrize("is_finished", [False, True])
def test_with_bare_defaults(release, today, words, is_finished):
    texts.write(Path("texts/old.txt"), texts.plain(sentences(old := range(1500))))
    release.run("produce", *words) if is_finished else release.produce_until(1, *words)
    assert_goes_on(today, words, old)
    assert {len(record["input_ids"]) for record in read_records(Path("spool"))} == {512}
    assert not any(json.loads(path.read_text()).get("lowercase") for path in Path("spool").glob("*.json"))


@pytest.mark.parametrize("shards", [1, 4, 8])  # in its first pass, its second, and a late one
def test_with_the_shipped_file(release, today, words, shards):
    texts.write(Path("texts/old.txt"), texts.plain(sentences(old := range(1500))))
    release.produce_until(shards, *words, *shipped_file(release, "model"))
    assert max(trained().values()) in {1: [1], 4: [2], 8: [3, 4]}[shards]
    assert_goes_on(today, [*words, *(shipped_file(today, "model") if shards != 4 else [])], old)


@only("second")
@pytest.mark.parametrize("name", ["lines.txt", "lines.zip"])
def test_in_the_middle_of_a_file_that_is_now_read_by_line(release, today, words, name):
    data = "\n".join(sentences(old := range(4000))).encode()
    if name.endswith("zip"):
        with zipfile.ZipFile(file := io.BytesIO(), "w") as archive:
            archive.writestr("lines.txt", data)
        data = file.getvalue()
    texts.write(Path("texts", name), data)
    release.produce_until(1, *words, *shipped_file(release, "model"))
    assert_goes_on(today, words, old)


@only("second")
def test_text_that_a_later_pass_had_begun_is_published_once(release, today, words):
    texts.write(Path("texts/old.txt"), texts.plain(sentences(range(1500))))
    producer = release.start("produce", *words, *shipped_file(release, "model"), "--max-ready=1")
    producer.wait_for("paused: the spool is full")
    texts.write(Path("texts/late.txt"), texts.plain(sentences(late := range(1500, 3000))))
    Path("taken").mkdir()
    while not trained().keys() & late:
        for path in list(Path("spool").glob("train*")):
            path.rename("taken" / Path(path.name))
        pauses = producer.log.count("paused")
        producer.wait_for(lambda pauses=pauses: producer.log.count("paused") > pauses)
    producer.terminate()
    producer.finish()
    assert len(trained().keys() & late) < len(late) / 2
    today.run("produce", *words, "--max-ready=1000")
    counts = trained() + numbers_in(read_records(Path("taken"))) + held_out()
    assert {counts[number] for number in late} == {1} and counts.keys() == set(range(3000))


def test_the_release_refuses_a_state_that_today_has_taken_over(release, today, words):
    texts.write(Path("texts/old.txt"), texts.plain(sentences(range(100))))
    for version in (release, today):
        version.run("produce", *words)
    texts.write(Path("texts/new.txt"), texts.plain(sentences(range(100, 200))))
    before = digests("spool")
    assert "Upgrade mlm-pretrain" in release.run("produce", *words, status=2).log
    assert digests("spool") == before
