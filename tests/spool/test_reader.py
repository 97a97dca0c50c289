"""Reading shards as `shelve` would, and finding the bad ones."""

import hashlib
import json
import os
import pickle
import shelve
import tracemalloc
from contextlib import closing, suppress

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from mlm_pretrain.common.errors import BadShard
from mlm_pretrain.spool import format, safe_pickle
from mlm_pretrain.spool.reader import Shard
from mlm_pretrain.spool.writer import ShardWriter, encode
from mlm_pretrain.text.records import Expected
from tests.bad_shards import BAD, RECORDS
from tests.shards import POSITIONS, VOCABULARY, file, write_shard, write_sqlite
from tests.support import SHARED, needs_shared

EXPECTED = Expected(VOCABULARY, POSITIONS, pad_id=0, tokenizer_fingerprint="ours")
UNPADDED = [[r[key][: np.count_nonzero(r["input_ids"])] for key in r] for r in RECORDS]


def read(stem, expected=EXPECTED):
    with closing(Shard(stem, expected)) as shard:
        shard.check()
        records = [shard[n] for n in range(len(shard))]
    # Damage to the name of its labels leaves a record that the trainer masks.
    return [[ids.tolist(), (0 * ids if labels is None else labels).tolist()] for ids, labels, *_ in records]


def write_ours(stem):
    writer = ShardWriter(stem)
    for record in RECORDS:
        writer.add(encode(dict(record)))
    writer.finish(objective="mlm", tokenizer_fingerprint="ours")
    return stem


@pytest.mark.parametrize("protocol", range(2, 6))
@pytest.mark.parametrize(
    "convert",
    [list, tuple, np.array, lambda v: np.array(v, ">u2"), lambda v: list(np.array(v)), lambda v: np.repeat(v, 2)[::2]],
)
def test_any_plain_way_to_hold_integers(tmp_path, protocol, convert):
    records = [{key: convert(value) for key, value in record.items()} | {"note": ("x", 1.5)} for record in RECORDS]
    assert read(write_shard(tmp_path / "a.b", records, protocol)) == UNPADDED


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "gbk"])
def test_a_shard_from_windows(tmp_path, encoding):
    stem = write_shard(tmp_path / "a", RECORDS)
    lines = file(stem, ".dir").read_bytes().splitlines()
    file(stem, ".dir").write_bytes(b"\r\n".join(reversed(lines)))
    file(stem, ".json").write_text(f'{{"filename": "E:/语料/train", "samples_num": {len(lines)}}}\r\n', encoding)
    assert read(stem) == UNPADDED


def test_an_sqlite_shelve_is_read_without_side_files(tmp_path):
    assert read(write_sqlite(tmp_path / "a b?#", RECORDS)) == UNPADDED
    assert sorted(os.listdir(tmp_path)) == ["a b?#", "a b?#.json"]
    os.truncate(tmp_path / "a b?#", (tmp_path / "a b?#").stat().st_size - 1)
    with pytest.raises(BadShard, match="truncated"):
        Shard(tmp_path / "a b?#")


def test_only_trailing_padding_is_stripped_whatever_its_id(tmp_path):
    stem = write_shard(
        tmp_path / "a", [{"input_ids": [0, 7, 1, 2, 1, 1], "masked_lm_labels": [-100, 9, 8, 0, 0, -100]}]
    )
    assert read(stem, EXPECTED._replace(pad_id=1)) == read(stem, None) == [[[0, 7, 1, 2], [0, 9, 8, 0]]]


def test_our_shards_are_what_shelve_writes_and_batch_as_in_the_stock_trainer(tmp_path):
    ours, theirs = write_ours(tmp_path / "ours"), write_shard(tmp_path / "theirs", [dict(r) for r in RECORDS], 4)
    for suffix in (".dat", ".dir", ".bak"):
        assert file(ours, suffix).read_bytes() == file(theirs, ".dir" if suffix == ".bak" else suffix).read_bytes()
    with shelve.open(ours) as shelf:
        count = json.loads(file(ours, ".json").read_text())["samples_num"]
        labels = torch.tensor([shelf[str(index)]["masked_lm_labels"] for index in range(count)])
    assert labels.shape == (len(RECORDS), POSITIONS)
    assert Shard(ours).check().sha256 == hashlib.sha256(file(ours, ".dat").read_bytes()).hexdigest()


@needs_shared
@pytest.mark.parametrize(
    "kind", ["stock", "python38", "windows", "numpy1", "numpy2", "unpadded", "rewritten", "sqlite"]
)
def test_the_ids_of_real_shards(kind):
    records = read(SHARED / "shards" / kind / "train_20240101000000", None)
    expected = json.loads((SHARED / "shards/expected.json").read_text())
    assert [sum(map(sum, column)) for column in zip(*records, strict=True)] == [
        expected["input_id_sum"],
        expected["label_id_sum"],
    ]


@pytest.mark.parametrize("name", BAD)
def test_a_bad_shard_gets_its_reason(tmp_path, name):
    spoil, reason = BAD[name]
    spoil(stem := write_shard(tmp_path / name, RECORDS))
    with pytest.raises(BadShard, match=reason):
        read(stem)
    assert not (tmp_path / "it ran").exists()


def with_huge_record(stem):
    file(stem, ".dir").write_text(f"'0', (0, {format.MAX_RECORD_BYTES + 1})\n")
    file(stem, ".json").write_text('{"samples_num": 1}')
    os.truncate(file(stem, ".dat"), 1 << 33)


@pytest.mark.parametrize(
    "inflate",
    [
        lambda s: os.truncate(file(s, ".json"), 1 << 33),
        lambda s: os.truncate(file(s, ".dir"), 1 << 33),
        with_huge_record,
    ],
)
def test_past_a_limit_it_refuses_in_little_memory(tmp_path, inflate):
    inflate(stem := write_shard(tmp_path / "a", RECORDS))
    tracemalloc.start()
    with pytest.raises(BadShard, match="over the limit of"):
        Shard(stem)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 4 << 20


@pytest.mark.parametrize(
    "data",
    [
        b"\x80\x04]r\x00\x00\x00\x08.",  # a memo index that costs 2 GB
        b"(lp134217728\n.",
        b"\x80\x05\x96" + (1 << 31).to_bytes(8, "little") + b".",  # a length
        b"\x80\x04})" + b"\x85" * 1_000_000 + b"Ns.",  # a key whose hash overflows the stack
        pickle.dumps(np.array([None])),
    ],
    ids=["memo", "text memo", "length", "nesting", "objects"],
)
def test_a_small_pickle_cannot_ask_for_much(data):
    tracemalloc.start()
    with pytest.raises(BadShard):
        safe_pickle.load(data)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 4 << 20


@pytest.fixture(scope="module")
def originals(tmp_path_factory):
    folder = tmp_path_factory.mktemp("originals")
    write_shard(folder / "numpy", [{key: np.array(value) for key, value in record.items()} for record in RECORDS])
    write_shard(folder / "stock", RECORDS), write_ours(folder / "ours"), write_sqlite(folder / "sqlite", RECORDS)
    return {path: path.read_bytes() for path in sorted(folder.iterdir()) if path.suffix != ".bak"}


@settings(max_examples=500)
@given(data=st.data())
def test_damaged_bytes_are_a_bad_shard_or_a_trainable_one_and_never_a_crash(originals, data):
    path = data.draw(st.sampled_from(list(originals)))
    damaged = bytearray(originals[path])
    used = [at for at, byte in enumerate(damaged) if byte]  # Much of a shard is filling.
    for at, cut, new in data.draw(
        st.lists(
            st.tuples(st.sampled_from(used), st.sampled_from([1, 1, 0, 4, 9999]), st.binary(max_size=4)),
            min_size=1,
            max_size=3,
        )
    ):
        damaged[at : at + (len(new) if cut == 1 else cut)] = new
    path.write_bytes(damaged)
    records = None
    with suppress(BadShard):
        records = read(path.with_suffix(""))
    path.write_bytes(originals[path])

    if records is not None and path.stem == "ours":
        assert records == UNPADDED, "the checksums let no change through"
    for ids, labels in records or []:
        assert 0 < len(ids) == len(labels) <= POSITIONS and all(0 <= value < VOCABULARY for value in ids + labels)
