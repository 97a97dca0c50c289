"""Read a spool as the stock trainer would, and say what should be in it."""

import dbm.dumb
import json
import shelve
from collections import Counter

from tests.text.samples import toy_tokenizer

# Most tests compare the records with all of their text. Flags that they give come later, and win.
ALL_TEXT = ["--no-clean", "--held-out", 0]


def stems(spool):
    return sorted(path.with_suffix("") for path in spool.glob("train*.json"))


def read_shard(stem):
    count = json.loads(stem.with_suffix(".json").read_text())["samples_num"]
    with shelve.Shelf(dbm.dumb.open(str(stem), "r")) as shelf:
        assert len(shelf) == count
        return [shelf[str(number)] for number in range(count)]


def read_records(spool):
    return [record for stem in stems(spool) for record in read_shard(stem)]


def original(record):
    labels = record.get("masked_lm_labels") or [0] * len(record["input_ids"])
    return [label or token for token, label in zip(record["input_ids"], labels, strict=True)]


def spans(records, kind="wordpiece"):
    """The stretches of text between separators, unmasked."""
    tokenizer, found = toy_tokenizer(kind), []
    for record in records:
        first, *ids = original(record)
        assert first == tokenizer.cls_id
        while tokenizer.sep_id in ids:
            end = ids.index(tokenizer.sep_id)
            found.append(tuple(ids[:end]))
            ids = ids[end + 1 :]
        assert set(ids) <= {tokenizer.pad_id}
    assert all(found)
    return found


def tokens_in(records, kind="wordpiece"):
    return Counter(token for span in spans(records, kind) for token in span)


def ids_of(text, kind="wordpiece"):
    return tuple(toy_tokenizer(kind).plain.encode(text).ids)


def tokens_of(texts, kind="wordpiece"):
    return Counter(token for text in texts for token in ids_of(text, kind))


def jsonl(texts, **more):
    return "".join(json.dumps({"text": text, **more}, ensure_ascii=False) + "\n" for text in texts)


def write(path, contents):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(contents if isinstance(contents, bytes) else contents.encode())
    return path


def append(path, contents):
    with path.open("ab") as file:
        file.write(contents if isinstance(contents, bytes) else contents.encode())


def debris(spool):
    """Whatever is neither part of a whole shard nor a producer's state."""
    whole = {stem.with_suffix(suffix) for stem in stems(spool) for suffix in (".json", ".dat", ".dir", ".bak")}
    return [p for p in spool.rglob("*") if p.is_file() and p not in whole and p.name not in ("state.sqlite", "lock")]
