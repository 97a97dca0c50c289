"""--text-field by number and through lists, and Arrow's files."""

import gzip
import io
import json

import pyarrow
import pyarrow.feather
import pyarrow.ipc
import pytest

from mlm_pretrain.formats import json_rows
from tests.formats.reading import read_file, texts_in, zipped
from tests.formats.test_formats import parquet
from tests.producer.shards import tokens_in, tokens_of, write
from tests.text.samples import documents

TEXTS = ['"Ba, da.', "Ki, mo; nu.", 'Pa "ri".', "我们, 北京。"]
ARTICLES = [
    {"title": "No.", "paragraphs": [{"context": text, "qas": [{"text": "No."}]} for text in TEXTS[n : n + 2]]}
    for n in (0, 2)
]


def arrow(**columns):
    out, table = io.BytesIO(), pyarrow.table(columns)
    with pyarrow.ipc.new_stream(out, table.schema) as writer:
        writer.write_table(table, max_chunksize=3)
    return out.getvalue()


def feather(**columns):
    out = io.BytesIO()
    pyarrow.feather.write_feather(pyarrow.table(columns), out, chunksize=3)
    return out.getvalue()


def rows(form):
    """The first label is the column's own number, which must not make its row a header."""
    quoted = ('"' + text.replace('"', '""') + '"' for text in TEXTS)
    return "".join(form.format(*cells) + "\n" for cells in zip("2102", TEXTS, quoted, strict=True))


@pytest.mark.parametrize(
    ("name", "contents"),
    [
        ("a.tsv", rows("{0}\t{1}")),
        ("a.txt", rows("{0}\t{1}\tmore")),
        ("a.csv", rows("{0},{2}")),
        ("a.csv", "\ufeffsep=;\n" + rows("{0};{2};").replace("\n", "\r\n")),
        ("pandas.csv", "0,1,2\n" + rows("{0},{0},{2}")),
        ("a.jsonl", "".join(json.dumps([7, text]) + "\n" for text in TEXTS)),
        ("a.jsonl", "".join(json.dumps(["sport", text]) + "\n" for text in TEXTS)),
        ("a.json", json.dumps([["sport", text] for text in TEXTS])),
        ("a.parquet", parquet(label=range(4), body=TEXTS)),
    ],
    ids=range(9),
)
def test_a_column_by_its_number(name, contents):
    assert texts_in(name, contents, text_field="2") == TEXTS


def test_a_table_without_a_header_keeps_its_first_row(tmp_path, produce):
    path = write(tmp_path / "a.tsv", rows("{0}\t{1}"))
    assert tokens_in(produce(path).records) == tokens_of(TEXTS)
    assert "The fields are: '1', '2'." in produce(path, "--text-field", 3, status=2).log
    assert tokens_in(produce(path, "--text-field", 2).records) == tokens_of(TEXTS)


def test_a_number_never_takes_a_header_or_the_labels():
    assert texts_in("a.tsv", "id\tbody\n" + rows("{0}\t{1}"), text_field="2") == TEXTS
    assert "its column '1' has no text" in read_file("a.tsv", rows("{0}\t{1}"), text_field="1").said


@pytest.mark.parametrize(
    ("name", "contents", "field"),
    [
        ("a.json", json.dumps({"version": 2, "data": ARTICLES}), "data.paragraphs.context"),
        ("a.json", json.dumps({"version": 2, "data": ARTICLES}, indent=1), "paragraphs.context"),
        ("a.jsonl", "\n".join(map(json.dumps, ARTICLES)).replace("paragraphs", "段落"), "段落.context"),
        ("a.parquet", parquet(article=ARTICLES), "article.paragraphs.context"),
        ("a.arrow", arrow(article=ARTICLES), "article.paragraphs.context"),
    ],
    ids=range(5),
)
def test_a_field_is_reached_through_lists(name, contents, field):
    assert texts_in(name, contents, text_field=field) == TEXTS


@pytest.mark.parametrize("field", ["data.paragraphs.context", "paragraphs.context"])
def test_a_wrapper_may_be_over_the_limit_for_a_record(monkeypatch, field):
    monkeypatch.setattr(json_rows, "MAX_RECORD", 1000)
    wrapper = json.dumps({"tags": ["a"], "data": ARTICLES * 300, "version": {"major": 2}})
    result = read_file("a.json", wrapper * 2, text_field=field)
    assert (result.texts, result.said) == (TEXTS * 600, "")
    assert "'paragraphs.context'" in read_file("a.json", wrapper).said
    assert set(read_file("a.json", wrapper[:-1000], text_field=field).rejected) == {"bad_json"}
    assert read_file("a.json", json.dumps(dict.fromkeys(range(9000), "Ba."))).rejected == ["too_large"]


def test_a_list_of_strings_is_one_document():
    lists, texts = [TEXTS[:2], TEXTS[2:]], ["\n".join(TEXTS[:2]), "\n".join(TEXTS[2:])]
    assert texts_in("a.json", json.dumps([{"paragraphs": part} for part in lists]), text_field="paragraphs") == texts
    assert texts_in("a.parquet", parquet(text=lists)) == texts


def test_a_bad_element_of_a_list_costs_only_itself():
    line = json.dumps({"a": [{"b": "Ba."}, {"c": "No."}, {"b": 7}, {"b": "Da."}]})
    result = read_file("a.jsonl", line + '\n{"a": []}', text_field="a.b")
    assert (result.texts, result.rejected) == (["Ba.", "Da."], ["no_text_field", "not_text", "empty_text"])
    assert "The fields are: 'a.b'." in read_file("a.jsonl", f"{line}\n{line}", text_field="c.d").said


@pytest.mark.parametrize("save", [arrow, feather, parquet])
def test_columnar_files_under_any_name_and_packing(save):
    contents = save(id=range(4), Text=TEXTS)
    for packed in (contents, gzip.compress(contents), zipped({"a": contents})):
        assert texts_in("a", packed) == TEXTS
    assert read_file("a", contents[:-40]).rejected == ["damaged_file"]
    assert "'id', 'Text'" in read_file("a", contents, text_field="body").said


def test_damaged_offsets_in_arrow_cost_the_file_and_not_the_process():
    contents = arrow(text=["Ba.", "Da.", "Ki."]).replace(b"\3\0\0\0\6\0\0\0", b"\3\0\0\x70\6\0\0\0")
    assert read_file("a.arrow", contents).rejected == ["damaged_file"]


def test_a_folder_that_datasets_saved(tmp_path, produce):
    texts, folder = documents(8), tmp_path / "saved"
    names = [f"data-0000{number}-of-00002.arrow" for number in range(2)]
    write(folder / "dataset_dict.json", '{"splits": ["train", "test"]}')
    write(folder / "train" / "state.json", json.dumps({"_data_files": [{"filename": n} for n in names]}, indent=2))
    write(folder / "train" / "dataset_info.json", json.dumps({"citation": "", "description": "No."}, indent=2))
    write(folder / "train" / "cache-0123456789abcdef.arrow", arrow(text=texts))
    for number, name in enumerate(names):
        write(folder / "train" / name, arrow(text=texts[number::2]))
    write(folder / "test" / names[0], arrow(text=["Zu zu."]))
    result = produce(folder)
    assert tokens_in(result.records) == tokens_of(texts) and result.summary["rejected"] == {}
    assert "test is a dataset's split for testing" in result.log and produce(folder / "test").summary["documents"] == 1
    assert texts_in("state.json", '{"text": "Ba."}') == ["Ba."]
