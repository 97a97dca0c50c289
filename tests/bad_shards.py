"""Ways to spoil a shard that holds RECORDS, each with a part of the reason that it should get."""

import hashlib
import json
import os

from tests.shards import POSITIONS, VOCABULARY, file, record, write_shard

RECORDS = [record(serial) for serial in range(9000, 9006)]


class Payload:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


def manifest(**values):
    return content(".json", json.dumps({"samples_num": len(RECORDS)} | values))


def content(suffix, text):
    return lambda stem: file(stem, suffix).write_text(text)


def edit(suffix, change):
    return lambda stem: file(stem, suffix).write_bytes(change(file(stem, suffix).read_bytes()))


def last_record(**value):
    return lambda stem: write_shard(stem, [*RECORDS, value])


def alter_an_id(stem):
    manifest(sha256={".dat": hashlib.sha256(file(stem, ".dat").read_bytes()).hexdigest()})(stem)
    edit(".dat", lambda data: data.replace(b"K\x04", b"K\x09", 1))(stem)


BAD = {
    "empty manifest": (content(".json", ""), "manifest is empty"),
    "broken manifest": (content(".json", '{"samples_num": '), "not valid JSON"),
    "list manifest": (content(".json", "[6]"), "not a JSON object"),
    "no count": (content(".json", "{}"), "has no samples_num"),
    "text count": (manifest(samples_num="6"), "samples_num '6'"),
    "zero count": (manifest(samples_num=0), "samples_num 0"),
    "high count": (manifest(samples_num=7), "samples_num is 7, but the index has 6"),
    "low count": (manifest(samples_num=5), "samples_num is 5, but the index has 6"),
    "later format": (manifest(format_version=2), "Upgrade mlm-pretrain"),
    "other tokenizer": (manifest(tokenizer_fingerprint="theirs"), "another tokenizer"),
    "other objective": (manifest(objective="causal"), "objective 'causal'"),
    "other size": (manifest(sizes={".dat": 5}), "bytes, not 5"),
    "altered data": (alter_an_id, "was altered"),
    "truncated data": (edit(".dat", lambda data: data[:-1]), "is truncated"),
    "zeroed data": (edit(".dat", lambda data: data[:1024].ljust(len(data), b"\0")), "record 2 is damaged"),
    "empty index": (content(".dir", ""), "the index has 0"),
    "torn index": (edit(".dir", lambda data: data[:-4]), "line 6 of the index"),
    "gap in the keys": (edit(".dir", lambda data: data.replace(b"'3'", b"'6'")), 'not "0" to "5"'),
    "overlap": (edit(".dir", lambda data: data.replace(b"(512,", b"(0,")), "the same place"),
    "high id": (last_record(input_ids=[2, VOCABULARY]), f"record 6 has id {VOCABULARY}, but the model's vocabulary"),
    "high label": (last_record(input_ids=[2, 4], masked_lm_labels=[0, 500]), "has label 500"),
    "negative id": (last_record(input_ids=[2, -1]), "negative id"),
    "short labels": (last_record(input_ids=[2, 4], masked_lm_labels=[0]), "2 input_ids but 1 masked_lm_labels"),
    "long record": (last_record(input_ids=[9] * (POSITIONS + 1)), f"--max-length {POSITIONS}"),
    "no ids": (last_record(text="hello"), "input_ids"),
    "fractions": (last_record(input_ids=[2.5]), "not a flat list of integers"),
    "nested ids": (last_record(input_ids=[[2, 3]]), "not a flat list of integers"),
    "code": (lambda stem: last_record(input_ids=Payload(stem.parent / "it ran"))(stem), "mkdir.*was not run"),
}
