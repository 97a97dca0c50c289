"""Shards written by plain `shelve`, as the stock producer writes them."""

import dbm.dumb
import itertools
import json
import os
import pickle
import random
import shelve
import sqlite3
from collections import OrderedDict
from contextlib import closing
from pathlib import Path

VOCABULARY, POSITIONS = 120, 24
SPECIAL = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"]
CLS, SEP, MASK = 2, 3, 4
SUFFIXES = (".bak", ".dat", ".dir", ".json")


def record(serial, labelled=True):
    """A padded record whose first three words spell its serial number."""
    rng = random.Random(serial)
    words = [5 + serial // 100**place % 100 for place in range(3)]
    words += [rng.randrange(5, VOCABULARY) for _ in range(rng.randrange(4, POSITIONS - 5))]
    ids, labels = [CLS, *words, SEP], [0] * (len(words) + 2)
    if not labelled:
        return {"input_ids": ids}
    for place in rng.sample(range(4, len(ids) - 1), rng.randint(1, 4)):
        ids[place], labels[place] = MASK, ids[place]
    padding = [0] * (POSITIONS - len(ids))
    return OrderedDict(input_ids=ids + padding, masked_lm_labels=labels + padding)


def serial_of(ids):
    return sum((int(word) - 5) * 100**place for place, word in enumerate(ids[1:4]))


def file(stem, suffix):
    return Path(f"{stem}{suffix}")


def write_shard(stem, records, protocol=None, **manifest):
    stem.parent.mkdir(parents=True, exist_ok=True)
    with shelve.Shelf(dbm.dumb.open(str(stem), "n"), protocol) as shelf:
        for index, value in enumerate(records):
            shelf[str(index)] = value
    file(stem, ".json").write_text(json.dumps({"filename": str(stem), "samples_num": len(records)} | manifest))
    return stem


def write_sqlite(stem, records):
    """As `dbm.sqlite3` of Python 3.13 does."""
    with closing(sqlite3.connect(stem, isolation_level=None)) as database:
        database.execute("PRAGMA journal_mode = wal")
        database.execute("CREATE TABLE Dict (key BLOB UNIQUE NOT NULL, value BLOB NOT NULL)")
        database.executemany(
            "INSERT INTO Dict VALUES (?, ?)", [(b"%d" % n, pickle.dumps(r)) for n, r in enumerate(records)]
        )
    file(stem, ".json").write_text(json.dumps({"samples_num": len(records)}))
    return stem


def fill(spool, sizes, labelled=True, first=0):
    """Shards of these sizes, with consecutive serial numbers."""
    ends = itertools.pairwise(itertools.accumulate(sizes, initial=first))
    return [write_shard(spool / f"train_{a:06d}", [record(n, labelled) for n in range(a, b)]) for a, b in ends]


def shard_files(folder):
    """The names of the shard files anywhere below `folder`."""
    return sorted(name for _, _, names in os.walk(folder) for name in names if name.endswith(SUFFIXES))


def write_model(folder, objective="mlm", **changes):
    """A config file and a vocabulary, for a model that takes a millisecond a step."""
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "vocab.txt").write_text("\n".join(SPECIAL + [f"w{n}" for n in range(5, VOCABULARY)]) + "\n")
    shape = {"hidden_size": 16, "num_attention_heads": 2, "num_hidden_layers": 1, "intermediate_size": 32}
    config = {"model_type": "bert", "vocab_size": VOCABULARY, "max_position_embeddings": POSITIONS, **shape}
    config |= {"hidden_dropout_prob": 0.1, "attention_probs_dropout_prob": 0.1}
    if objective == "causal":
        config = {"model_type": "gpt2", "n_positions": POSITIONS, "n_embd": 16, "n_head": 2, "n_layer": 1}
    (folder / "config.json").write_text(json.dumps(config | changes))
    return folder / "config.json"
