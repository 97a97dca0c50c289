"""Pairs, from a table to the records of a spool."""

import csv
import io
import itertools
import json

import numpy as np
import openpyxl
import pyarrow
import pyarrow.parquet
import pytest

from mlm_pretrain.common import BadShard
from mlm_pretrain.run.progress import BufferExtent
from mlm_pretrain.spool.inspection import find_stems
from mlm_pretrain.spool.reader import Shard
from mlm_pretrain.stream.replay_buffer import ReplayBuffer
from tests.embedders import as_record, save_embedder
from tests.shards import SEP, write_shard
from tests.topics import spelled, texts

ROWS = [tuple(spelled(ids) for _, ids in texts(3, seed, length=5)) for seed in range(150)]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return save_embedder(tmp_path_factory.mktemp("pairs") / "model", max_position_embeddings=64)


@pytest.fixture
def produce(produce, model):
    return lambda *words, **options: produce(*words, "--tokenizer", model, **options)


def pairs_in(spool):
    """Each as its texts. A text that is of no pair stands alone."""
    found = []
    for record in (shard[n].plain() for shard in map(Shard, find_stems(spool)) for n in range(len(shard))):
        own = np.split(record.ids[1:], np.flatnonzero(record.ids == SEP))[:-1]
        for role, ids in zip(itertools.repeat(1) if record.roles is None else record.roles, own, strict=False):
            found += [[]] if role == 1 else []
            found[-1].append(spelled(ids[:-1]))
    return sorted(map(tuple, found))


def write(path, names, rows):
    records = [dict(zip(names, row, strict=False)) for row in rows]
    if path.suffix == ".jsonl":
        path.write_text("".join(json.dumps(record) + "\n" for record in records))
    elif path.suffix == ".parquet":
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(records), path)
    elif path.suffix == ".xlsx":
        book = openpyxl.Workbook()
        for row in (["Our pairs"], [], names, *rows):
            book.active.append(row)
        book.save(path)
    else:
        csv.writer(text := io.StringIO(), delimiter=";").writerows([names, *rows])
        path.write_text(text.getvalue())
    return path


@pytest.mark.parametrize("suffix", [".jsonl", ".csv", ".parquet", ".xlsx"])
@pytest.mark.parametrize(
    ("names", "flags"), [(("Query", "passage", "negative"), []), ("xyz", ["--pair-fields=x, y,z"])]
)
def test_any_table_gives_the_same_pairs(tmp_path, produce, suffix, names, flags):
    assert pairs_in(produce(write(tmp_path / f"a{suffix}", [*names], ROWS), *flags).spool) == sorted(ROWS)


@pytest.mark.parametrize("suffix", [".jsonl", ".csv", ".parquet"])
def test_a_file_that_grows_gives_each_pair_once(tmp_path, produce, suffix):
    for count in (3, 60, 150):
        produce(
            write(tmp_path / f"a{suffix}", ["question", "answer"], [row[:2] for row in ROWS[:count]]),
            spool=tmp_path / ".spool",
        )
    assert pairs_in(tmp_path / ".spool") == sorted(row[:2] for row in ROWS)


def test_a_body_without_a_title_is_plain_text_and_none_turns_pairs_off(tmp_path, produce):
    path = write(tmp_path / "a.jsonl", ["title", "text"], [ROWS[0][:2], ("", ROWS[1][0]), ROWS[2][:2]])
    assert pairs_in(produce(path).spool) == sorted([ROWS[0][:2], ROWS[1][:1], ROWS[2][:2]])
    assert pairs_in(produce(path, "--pair-fields=none").spool) == sorted([ROWS[0][1:2], ROWS[1][:1], ROWS[2][1:2]])


def test_no_word_of_an_article_is_lost_to_its_title(tmp_path, produce):
    body = spelled([*range(5, 105)] * 9)
    found = pairs_in(
        produce(write(tmp_path / "a.jsonl", ["title", "text"], [("w5 w6", body)]), "--max-length=512").spool
    )
    assert sorted(" ".join(text for texts in found for text in texts).split()) == sorted(["w5", "w6", *body.split()])
    assert sorted(map(len, found))[-2:] == [1, 2]


def test_passages_may_be_objects_in_lists(tmp_path, produce):
    rows = [(query, [{"docid": 1, "text": answer}], [{"text": other}]) for query, answer, other in ROWS]
    path = write(tmp_path / "a.jsonl", ["query", "positive_passages", "negative_passages"], rows)
    assert pairs_in(produce(path).spool) == sorted(ROWS)


def test_a_held_out_question_is_trained_with_none_of_its_negatives(tmp_path, produce):
    rows = [(question, answer, other[2]) for question, answer, _ in ROWS for other in ROWS[:5]]
    done = produce(write(tmp_path / "a.csv", ["anchor", "positive", "negative"], rows), defaults=True)
    held, trained = ({pair[0] for pair in pairs_in(folder)} for folder in (done.spool / ".held-out", done.spool))
    assert 0 < len(held) < 15 and held == {row[0] for row in ROWS} - trained


def test_a_producer_that_began_with_plain_text_goes_on_so(tmp_path, produce):
    path = write(tmp_path / "a.jsonl", ["title", "text"], [row[:2] for row in ROWS])
    produce(path, "--pair-fields=none", spool=tmp_path / ".spool")
    assert pairs_in(produce(path, "--passes=2", spool=tmp_path / ".spool").spool) == sorted(
        2 * [row[1:2] for row in ROWS]
    )


def test_the_longest_texts_give_way(tmp_path, produce):
    long = spelled(range(5, 105))
    path = write(tmp_path / "a.jsonl", ["query", "pos", "neg"], [("w5 w6", long, long)])
    assert pairs_in(produce(path).spool) == [("w5 w6", spelled(range(5, 34)), spelled(range(5, 34)))]


def test_cleaning_and_holding_out_take_whole_pairs_and_spare_a_shared_answer(tmp_path, produce):
    answer = spelled(range(5, 45))
    rows = [(spelled(ids), answer) for _, ids in texts(200, length=6)]
    (tmp_path / "test.txt").write_text(f"{rows[7][0]}\n")
    done = produce(
        write(tmp_path / "a.csv", ["question", "answer"], rows + rows[:9]),
        "--keep-out",
        tmp_path / "test.txt",
        defaults=True,
    )
    held = pairs_in(done.spool / ".held-out")
    assert held and sorted(pairs_in(done.spool) + held) == sorted(rows[:7] + rows[8:])


@pytest.mark.parametrize(
    ("names", "flags", "message"),
    [
        (["sentence1", "sentence2", "label"], [], "its column 'label' may say that some rows are no pairs"),
        (
            ["a", "b", "c"],
            ["--pair-fields=a,d"],
            "it has no field 'd'. Give --pair-fields some of these: 'a', 'b', 'c'",
        ),
        (["a", "b", "c"], ["--pair-fields=a"], "takes two or three different names"),
    ],
)
def test_what_may_be_no_pairs_is_refused(tmp_path, produce, names, flags, message):
    path = write(tmp_path / "a.jsonl", names, [(*row[:2], n > 60) for n, row in enumerate(ROWS)])
    assert message in produce(path, *flags, status=2).log


def test_replay_keeps_the_roles(tmp_path):
    record = Shard(write_shard(tmp_path / "a", [as_record(([5], [6], [7, 8]), ([9], [119]))]))[0].plain()
    (buffer := ReplayBuffer(tmp_path / "replay", BufferExtent())).offer([record], np.random.default_rng(0))
    (again,) = buffer.draw(1, np.random.default_rng(0))
    assert again.roles.tolist() == [1, 2, 3, 1, 2] and again.ids.tolist() == record.ids.tolist()


@pytest.mark.parametrize("roles", [[1], [2, 1], [1, 3], [1, 2, 3]])
def test_roles_that_are_no_pairs_make_a_bad_shard(tmp_path, roles):
    with pytest.raises(BadShard, match="has roles that are not"):
        Shard(write_shard(tmp_path / "a", [as_record(([5], [6])) | {"roles": roles}])).check()
