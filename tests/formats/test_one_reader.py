"""One task, written in every form, gives the same rows as a corpus, a labelled file and a test file to keep out."""

import bz2
import csv
import gzip
import io
import json

import pyarrow
import pyarrow.parquet
import pytest
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st

from mlm_pretrain.config.finetune import TaskSettings
from mlm_pretrain.config.produce import ReadingSettings
from mlm_pretrain.tasks.task import read_task
from producer.cleaning.kept_out_files import texts_to_keep_out
from producer.sources.inputs import sources_of
from tests.finetuning.samples import label_studio
from tests.formats.reading import read_file, tarred, workbook, zipped

WORDS = ["where", "is", "my", "card,", '"soon"', "it's", "late;", "the", "café", "a|b", "£5", "text", "fee."]
TEXTS = st.lists(st.sampled_from(WORDS), min_size=2, max_size=9).map(lambda words: " ".join(["We", "ask", *words]))
LABELS = st.sampled_from([("pos", "neg"), ("0", "1"), ("question", "card_lost")])
HEADERS = st.sampled_from([("text", "label"), ("Review", " Category"), ("said", "kind"), None])


def table(header, rows, titled):
    title = [["Tickets of May"], []] if titled and header else []
    return [*title, ["id", *header] if header else [], *([number, *row] for number, row in enumerate(rows, 100))]


def delimited(mark, **dialect):
    def write(header, rows, titled):
        csv.writer(out := io.StringIO(), delimiter=mark, **dialect).writerows(table(header, rows, titled))
        return out.getvalue()

    return write


def objects(header, rows):
    return [dict(zip(("id", *(header or ("text", "label"))), (n, *row), strict=True)) for n, row in enumerate(rows)]


def parquet(header, rows, _):
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(objects(header, rows)), out := io.BytesIO())
    return out.getvalue()


def by_column(header, rows, _):
    found = objects(header, rows)
    return json.dumps({name: {n: row[name] for n, row in enumerate(found)} for name in found[0]})


FORMS = {
    "a.csv": delimited(","),
    "semicolons.csv": delimited(";", quoting=csv.QUOTE_ALL),
    "bars.txt": delimited("|"),
    "a.tsv": delimited("\t", lineterminator="\n"),
    "unquoted.txt": lambda *task: "\n".join("\t".join(map(str, row)) for row in table(*task)),
    "a.xlsx": lambda *task: workbook({"Sheet": table(*task)}),
    "a.xls": lambda *task: workbook({"Sheet": table(*task)}, ".xls"),
    "a.parquet": parquet,
    "a.jsonl": lambda header, rows, _: "\n".join(json.dumps(row, ensure_ascii=False) for row in objects(header, rows)),
    "a.json": lambda header, rows, _: json.dumps({"data": objects(header, rows)}, indent=1),
    "pandas.json": by_column,
    "doccano.jsonl": lambda _, rows, __: "\n".join(json.dumps({"text": a, "label": [b]}) for a, b in rows),
    "studio.json": lambda _, rows, __: json.dumps([label_studio(a, [{"choices": [b]}]) for a, b in rows]),
    "fasttext.txt": lambda _, rows, __: "".join(f"__label__{label} {text}\n" for text, label in rows),
}
PACKINGS = {
    "": lambda name, data: data,
    ".gz": lambda name, data: gzip.compress(data),
    ".bz2": lambda name, data: bz2.compress(data),
    ".zip": lambda name, data: zipped({f"data/{name}": data}),
    ".tgz": lambda name, data: tarred({name: data}, "gz"),
}


@pytest.mark.parametrize("name", FORMS)
@settings(
    max_examples=15, derandomize=True, deadline=None, phases=[Phase.generate], suppress_health_check=list(HealthCheck)
)
@given(
    texts=st.lists(TEXTS, min_size=6, max_size=12, unique=True),
    labels=LABELS,
    header=HEADERS,
    titled=st.booleans(),
    encoding=st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "cp1252"]),
    packing=st.sampled_from(list(PACKINGS)),
)
def test_every_form_gives_the_same_rows(tmp_path, name, texts, labels, header, titled, encoding, packing):
    rows = [(text, labels[number % 2]) for number, text in enumerate([*texts, "We can’t pay the café’s fee"])]
    data = FORMS[name](header, rows, titled)
    path = tmp_path / (name + packing)
    path.write_bytes(PACKINGS[packing](name, data if isinstance(data, bytes) else data.encode(encoding)))

    assert [(*one.texts, *one.labels) for one in read_task(TaskSettings(train=path, test=path)).test] == rows
    corpus = sources_of(ReadingSettings(inputs=(path,)), [], watch=False)
    assert list(texts_to_keep_out([path], corpus)) == [text for text, _ in rows]
    assert read_file(path.name, path.read_bytes()).texts == [text for text, _ in rows]


@pytest.mark.parametrize(
    ("name", "data", "text"),
    [
        ("a.txt", b"My card is gone,card lost\nWhere is it,card arrival\n", "My card is gone"),
        ("a.txt", b"Well, it is gone\nSo, where is it\n", "Well, it is gone"),
        ("a.zip", zipped({"a.png": b"\x89PNG\r\n\x1a\n" + bytes(99), "a.csv": "text,label\nBa da,x\n"}), "Ba da"),
    ],
    ids=["table", "prose", "beside a picture"],
)
def test_a_tiny_test_file_is_kept_out(tmp_path, name, data, text):
    (path := tmp_path / name).write_bytes(data)
    found = texts_to_keep_out([path], sources_of(ReadingSettings(inputs=(path,)), [], watch=False))
    assert text in "\n".join(found).splitlines()
