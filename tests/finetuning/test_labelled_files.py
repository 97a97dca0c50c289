"""Labelled files as people save them."""

import csv
import io
import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from mlm_pretrain.common import UserError, log
from mlm_pretrain.config.finetune import TaskSettings
from mlm_pretrain.finetuning.task import read_task

ROWS = [
    ("Where is my card, please?", "question"),
    ('"Soon" is what you said; it is late', "complaint"),
    ("你好，卡在哪里", "question"),
    ("I waited, and waited", "complaint"),
]
SENTENCES = [[("Ada", "B-PER"), ("Byron", "I-PER"), ('"', "O"), ("#", "O")], [("1", "O"), ("Paris", "B-LOC")]]


def table(header=("text", "label"), rows=ROWS, **dialect):
    csv.writer(file := io.StringIO(), **{"lineterminator": "\n"} | dialect).writerows([header, *rows])
    return file.getvalue()


def jsonl(*objects):
    return "".join(json.dumps(one) + "\n" for one in objects)


def columns(line="{word}\t{tag}\n", before="", between="\n"):
    lines = ([line.format(word=w, tag=t, n=n) for n, (w, t) in enumerate(one, 1)] for one in SENTENCES)
    return between.join(before + "".join(one) for one in lines)


@pytest.fixture
def read(tmp_path):
    def read(train, test=None, suffix=".txt", **fields):
        paths = {name: tmp_path / f"{name}{suffix}" for name in ("train", "test")}
        for path, content in zip(paths.values(), (train, test or train), strict=True):
            path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return read_task(TaskSettings(**paths, **fields))

    return read


def pairs(examples):
    return [list(zip(example.texts, example.labels, strict=True)) for example in examples]


TABLES = {
    "clean": table(),
    **{f"separator {mark!r}": table(delimiter=mark) for mark in "\t;|"},
    "Excel": "\ufeff" + table(lineterminator="\r\n"),
    "old Mac": table(lineterminator="\r"),
    "all quoted": table(quoting=csv.QUOTE_ALL),
    "padded": table(quoting=csv.QUOTE_ALL).replace('","', '" , "'),
    "capitals": table((" TEXT", "Label ")),
    "category": table(("text", "category")),
    "one usual name": table(("Ticket", "intent")),
    "empty rows": table().replace("\n", "\n\n,\n"),
    "empty columns": table().replace("\n", ",,\n"),
    "title": "Tickets, March\n\n" + table(delimiter=";"),
    "padded title": "Text,\n,\n" + table(),
    "two files joined": table(rows=ROWS[:2]) + table(rows=ROWS[2:]),
    "pandas' index": table(("", "text", "label"), [(n, *row) for n, row in enumerate(ROWS)]),
    "more columns": table(("topic", "label", "text", "note"), [("x", label, text, "") for text, label in ROWS]),
    "no header or quoting": "".join(f"{label}\t{text}\n" for text, label in ROWS),
    "no header, label last": table(ROWS[0], ROWS[1:]),
    "jsonl": jsonl(*({"id": 1, "Text": text, "label": label} for text, label in ROWS)).replace("\n", "\r\n\r\n"),
}


@pytest.mark.parametrize("form", TABLES)
def test_each_form_of_a_table_gives_the_same(read, form):
    task = read(TABLES[form])
    assert not task.tagging
    assert pairs(task.train) == pairs(task.test) == [[row] for row in ROWS]


def test_whatever_pythons_csv_writes_is_read_back(read):
    text = st.text('ab ,;|"\n\u2028', min_size=1).map(str.strip).filter(bool)

    @settings(max_examples=40)
    @given(st.lists(text, min_size=2, max_size=6), st.sampled_from(",;|\t"))
    def check(texts, delimiter):
        rows = [(text, "xy"[number % 2]) for number, text in enumerate(texts)]
        assert pairs(read(table(rows=rows, delimiter=delimiter)).train) == [[row] for row in rows]

    check()


def test_quotes_in_tsv_do_not_swallow_rows(read):
    rows = [('"Come', "a"), ("here", "b"), ('now"', "a")]
    content = "label\ttext\n" + "".join(f"{label}\t{text}\n" for text, label in rows)
    assert pairs(read(content).train) == [[row] for row in rows]


def test_numbered_classes_keep_their_numbers_in_any_format(read):
    train = jsonl(*({"text": "a", "label": float(n) if n % 2 else n} for n in reversed(range(12))))
    assert read(train, "text,label\nb,11\n").labels == [str(n) for n in range(12)]


COLUMNS = {
    "tabs": columns(),
    "spaces": columns("  {word}   {tag} \n"),
    "Windows": "\ufeff" + columns(between="\t\n\n").replace("\n", "\r\n"),
    "CoNLL-2003": columns("{word} NNP B-NP {tag}\n", before="-DOCSTART- -X- -X- O\n\n"),
    "numbered, with comments": columns("{n}\t{word}\t{tag}\t_\n", before="# id = 1\n"),
    "header": "Word\tTag\n" + columns(),
}


@pytest.mark.parametrize("form", COLUMNS)
def test_each_form_of_columns_gives_the_same(read, form):
    task = read(COLUMNS[form])
    assert task.tagging and pairs(task.train) == SENTENCES


def test_flags_settle_what_a_file_leaves_open(read):
    rows, expected = [(text, "x", label) for text, label in ROWS], [[row] for row in ROWS]
    assert pairs(read(table(("a", "b", "c"), rows), text_field="A", label_field="c").train) == expected
    assert pairs(read(table(rows[0], rows[1:]), text_field="1", label_field="3").train) == expected
    assert pairs(read(table(("said", "kind")), label_field="kind").train) == expected
    assert pairs(read(columns("x {word} {tag} O\n"), text_field="2", label_field="3").train) == SENTENCES


REFUSALS = [
    (table() + "one, two,question\n", "train.txt, line 6: 3 fields, not 2"),
    (table() + "alone\n,question\n", "2 bad rows.*line 6: it has no label.*line 7: it has no text"),
    (table() + '"open,question\nmore,complaint\n', "line 6: a quote is not closed"),
    (table(("said", "kind")), "line 1: .* may be a header. If it is, add --label-field 'kind'"),
    (table(("sentence1", "sentence2", "label"), [("a", "b", "c")]), "not clear which .* --text-field"),
    (table(rows=ROWS[:1]), "only the label 'question'"),
    (table(rows=[]), "has no examples"),
    (table().encode("gb18030"), "line 4: this is not UTF-8"),
    ("\n", "is empty"),
    ("Just some\nlines of prose\n", "not a text and a label"),
    (jsonl({"text": "a", "label": 1}, {"text": "b"}) + "{", "line 2: 'label' is missing.*line 3: it is not a JSON"),
    (jsonl({"text": "a", "label": ["x", "y"]}, {"text": "a", "label": 0.5}), "2 bad rows.*one text or class"),
    (jsonl({"text": "\ud83d", "label": "x"}), "line 1: .*surrogate"),
    (json.dumps([{"text": "a", "label": "x"}]), "is not JSONL"),
    (columns() + "#tag\tb-per\n", "line 8: 'b-per' is not a tag"),
    ("word,label\nAda,B-PER\nran,O\n", "not in CoNLL columns"),
    (columns() + "stray\nRome\tLOC\n", "line 8: 1 column, where .* 2.*line 9: 'LOC' is not a tag"),
]


@pytest.mark.parametrize(("content", "message"), REFUSALS, ids=[message for _, message in REFUSALS])
def test_a_refusal_names_the_cause(read, content, message):
    with pytest.raises(UserError, match=f"(?s){message}"):
        read(content)


def test_the_two_files_must_belong_together(read):
    with pytest.raises(UserError, match=r"train\.txt has tagged words, but .*test\.txt has labelled texts"):
        read(columns(), table())
    with pytest.raises(UserError, match=r"lacks: '0', '1', first on line 2\. Spell them as .* 'complaint', 'question'"):
        read(table(), "text,label\na,0\nb,1\n")
    with pytest.raises(UserError, match="has no entity"):
        read(columns(), "a\tO\n")
    with pytest.raises(UserError, match="no column of tags"):
        read("The\tDET\ncat\tNOUN\n", suffix=".conll")


def test_a_rare_unseen_label_is_named_and_stays_in_the_test(read, monkeypatch):
    warnings = []
    monkeypatch.setattr(log, "warning", lambda message, *values: warnings.append(message % values))
    task = read(table(), table() + "Thanks,praise\n")
    assert len(task.test) == 5 and task.labels == ["complaint", "question"]
    assert "lacks: 'praise', first on line 6. No model can get these right (1 of 5)" in warnings[0]
