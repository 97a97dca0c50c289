"""What the release could read stays readable, and what it rejected is counted under the same reason."""

import gzip
import json
from pathlib import Path

import pytest

from tests.release.comparing import shards
from tests.release.texts import documents, json_array, jsonl, plain, table, write
from tests.release.versions import flags

pytestmark = pytest.mark.slow

TEXTS, CHINESE = documents(3000), documents(3000, chinese=True)
BIG5 = "我們在臺北的大學研究語言模型。\n今天天氣很好，學生和老師都在圖書館學習歷史文化。\n\n" * 20
NESTED = "".join(json.dumps({"page": {"body": text}}) + "\n" for text in TEXTS)

INPUTS = {
    "big5.txt": (BIG5.encode("big5"), {}),
    "utf-16-without-mark.txt": (plain(TEXTS).encode("utf-16-le"), {}),
    "gbk.csv": (table(CHINESE).encode("gbk"), {}),
    "latin-1.txt": ("Un café crème.\n\nDéjà vu.\n".encode("latin-1"), {"encoding": "latin-1"}),
    "old-mac.md": (plain(TEXTS).replace("\n", "\r"), {}),
    "jsonl.txt": (jsonl(TEXTS), {}),
    "array.txt": (json_array(TEXTS), {}),
    "strings.json": (json.dumps(TEXTS), {}),
    "one-after-another.json": ("".join(json.dumps({"Text": text}, indent=1) for text in TEXTS), {}),
    "nested.jsonl": (NESTED, {"text_field": "page.body"}),
    "bars.csv": (table(TEXTS, delimiter="|"), {}),
}


def produce(version, models, path, **settings):
    # Byte-level ids keep every character, so equal records mean equal text.
    words = flags(spool="spool", tokenizer=models / "gpt2", max_length=16, workers=1, json=True, **settings)
    return {"summary": version.run("produce", path, *words).json, "shards": shards()}


@pytest.mark.parametrize("name", INPUTS)
def test_an_input_gives_the_same_text(same, models, name):
    data, settings = INPUTS[name]
    assert same(lambda version: produce(version, models, write(Path(name), data), **settings))["shards"]


def test_bad_input_costs_the_same_and_keeps_its_reason(same, models):
    def scenario(version):
        good = jsonl(TEXTS)
        write(Path("in/rows.jsonl"), good + '{"other": "a"}\n{"text": ""}\n{"text": 7}\n{"te\n' + good)
        write(Path("in/bytes.txt"), plain(CHINESE).encode() + b"a \xff b\n\n" + plain(TEXTS).encode())
        write(Path("in/rows.csv"), table(TEXTS) + "1,2,3\r\n" + table(CHINESE, header=None))
        write(Path("in/cut.txt.gz"), gzip.compress(plain(documents(9000, seed=1)).encode(), 0)[:-100])
        write(Path("in/picture.png"), b"\x89PNG\r\n\x1a\n" + bytes(range(256)))
        write(Path("in/ignored.tmp"), "It is not read.")
        return produce(version, models, "in", deduplicate=True)

    reasons = {"bad_bytes", "bad_json", "bad_row", "no_text_field", "empty_text", "not_text", "binary_file"}
    assert set(same(scenario)["summary"]["rejected"]) == {*reasons, "damaged_file", "duplicate"}
