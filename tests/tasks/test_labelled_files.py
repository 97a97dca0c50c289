"""Labelled files as people save them."""

import csv
import io
import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from mlm_pretrain.common import UserError, log
from mlm_pretrain.config.finetune import TaskSettings
from mlm_pretrain.tasks.task import read_task
from tests.finetuning.samples import label_studio
from tests.formats.reading import workbook, zipped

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


def spans(row):
    return jsonl(row('Ada Byron "#', [[0, 9, "PER"]]), row("1 Paris", [[2, 7, "LOC"]]))


@pytest.fixture
def read(tmp_path):
    def read(train, test=None, suffix=".txt", **fields):
        paths = {name: tmp_path / f"{name}{suffix}" for name in ("train", "test")}
        for path, content in zip(paths.values(), (train, test or train), strict=True):
            path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return read_task(TaskSettings(**paths, **fields))

    return read


@pytest.fixture
def warnings(monkeypatch):
    said = []
    monkeypatch.setattr(log, "warning", lambda message, *values: said.append(message % values))
    return said


def pairs(examples):
    words = ([one.texts[0][slice(*word)] for word in one.words] or one.texts for one in examples)
    return [list(zip(texts, example.labels, strict=True)) for texts, example in zip(words, examples, strict=True)]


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
    "unusual names": table(("said", "kind")),
    "names like a pair's": table(("v1", "v2")),
    "names like an id's": table(("Comments", "Class Index")),
    "French": table(("Texte", "Catégorie")),
    "Markdown": table(rows=[("---", ":-:"), *ROWS], delimiter="|"),
    "by id": json.dumps({f"doc{n}": {"text": text, "label": label} for n, (text, label) in enumerate(ROWS)}),
    "a list for each column": json.dumps(dict(zip(("text", "label"), zip(*ROWS, strict=True), strict=True))),
    "Excel's ordinary CSV": table(delimiter=";").encode("gbk"),
    "no header or quoting": "".join(f"{label}\t{text}\n" for text, label in ROWS),
    "no header, label last": table(ROWS[0], ROWS[1:]),
    "jsonl": jsonl(*({"id": 1, "Text": text, "label": label} for text, label in ROWS)).replace("\n", "\r\n\r\n"),
}


@pytest.mark.parametrize("form", TABLES)
def test_each_form_of_a_table_gives_the_same(read, form):
    task = read(TABLES[form])
    assert task.kind == "class"
    assert pairs(task.train) == pairs(task.test) == [[row] for row in ROWS]


def test_whatever_pythons_csv_writes_is_read_back(read):
    text = st.text('ab ,;|"\n\u2028', min_size=1).map(str.strip).filter(lambda text: "a" in text)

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
    "header, commas and sentence ids": table(
        ("Sentence #", "Word", "Tag"),
        [(f"S {n}" * (not k), *word) for n, one in enumerate(SENTENCES) for k, word in enumerate(one)],
    ),
    "sentence ids": "".join(f"s{n}\t{word}\t{tag}\n" for n, one in enumerate(SENTENCES) for word, tag in one),
    "title": "Our sentences\nMay 2024\n\n" + columns(),
    "all quoted": columns('"{word}"\t"{tag}"\n').replace('"""', '""""'),
    "sentence ids last": table(
        ("word", "tag", "sent_id"), [(*word, n) for n, one in enumerate(SENTENCES) for word in one]
    ).replace("\nByron", "\n\nByron"),
    "numbers of sentences last": "".join(f"{w}\t{t}\t{n}\n" for n, one in enumerate(SENTENCES) for w, t in one),
    "WikiANN": columns("en:{word}\t{tag}\n"),
    "tag first": columns("{tag}\t{word}\n"),
    "underscores": columns().replace("-", "_"),
    "lower case": columns().replace("B-", "b-").replace("\tO", "\to"),
    "types alone": columns().replace("B-", "").replace("I-", ""),
    "BIOES": columns().replace("I-", "E-").replace("B-LOC", "S-LOC"),
    "word/tag": "\n".join(" ".join(map("/".join, one)) for one in SENTENCES),
    "jsonl": jsonl(*({"id": 1, "tokens": [w for w, _ in one], "ner_tags": [t for _, t in one]} for one in SENTENCES)),
    "ERNIE": "text_a\tlabel\n" + "\n".join("\t".join(map("\2".join, zip(*one, strict=True))) for one in SENTENCES),
    "lists in CSV": table(("words", "tags"), [[*map(list, zip(*one, strict=True))] for one in SENTENCES]),
    "doccano": spans(lambda text, found: {"id": 1, "text": text, "label": found, "Comments": []}),
    "doccano with relations": spans(
        lambda text, found: {
            "text": text,
            "entities": [{"id": 1, "label": kind, "start_offset": a, "end_offset": b} for a, b, kind in found],
            "relations": [],
        }
    ),
    "spaCy": spans(lambda text, found: [text, {"entities": found}]),
    "CLUENER": spans(lambda text, found: {"text": text, "label": {k: {text[a:b]: [[a, b - 1]]} for a, b, k in found}}),
    "Label Studio": spans(
        lambda text, found: label_studio(text, [{"start": a, "end": b, "labels": [k]} for a, b, k in found])
    ),
    "header": "Word\tTag\n" + columns(),
}


@pytest.mark.parametrize("form", COLUMNS)
def test_each_form_of_columns_gives_the_same(read, form):
    task = read(COLUMNS[form])
    assert task.kind == "tags" and pairs(task.train) == SENTENCES


def test_flags_settle_what_a_file_leaves_open(read):
    rows, expected = [(text, "x", label) for text, label in ROWS], [[row] for row in ROWS]
    assert pairs(read(table(("a", "b", "c"), rows), text_field="A", label_field="c").train) == expected
    assert pairs(read(table(rows[0], rows[1:]), text_field="1", label_field="3").train) == expected
    assert pairs(read(table(("said", "kind")), label_field="kind").train) == expected
    assert pairs(read(columns("x {word} {tag} O\n"), text_field="2", label_field="3").train) == SENTENCES


PAIRS = [("Is it red?", "The car is red.", "yes"), ("Is it red?", "It is a blue one.", "no")] * 2


@pytest.mark.parametrize(
    "names", ["text text_pair", "sentence1 sentence2", "text_a text_b", "premise hypothesis", "question passage"]
)
def test_both_texts_of_a_pair_are_taken(read, names):
    task = read(table((*names.split(), "label"), PAIRS))
    assert [(*one.texts, *one.labels) for one in task.train] == PAIRS


def test_two_columns_of_text_that_may_be_no_pair(read):
    content = table(("title", "text", "label"), [(f"Title no {n}", *row) for n, row in enumerate(ROWS)])
    with pytest.raises(UserError, match=r"any of 'title', 'text' could be the text.*'title,text'"):
        read(content)
    assert read(content, text_field="title,text").train[0].texts == ("Title no 0", ROWS[0][0])


SEVERAL = [("a b", ["plot"]), ("c d", ["plot", "cast"]), ("e f", ["cast"]), ("g h", [])]
FLAGS = [(text, int("plot" in found), int("cast" in found)) for text, found in SEVERAL]


@pytest.mark.parametrize(
    ("content", "flags"),
    [
        (jsonl(*({"text": text, "label": found} for text, found in SEVERAL)), {}),
        (jsonl(*(label_studio(text, [{"choices": found}]) for text, found in SEVERAL)), {}),
        (jsonl(*({"text": text, "cats": {"plot": a, "cast": b}} for text, a, b in FLAGS)), {"label_field": "cats"}),
        ("".join(" ".join([*(f"__label__{one}" for one in found), text]) + "\n" for text, found in SEVERAL), {}),
        (table(rows=SEVERAL), {}),
        (table(rows=[(text, "#".join(found)) for text, found in SEVERAL]), {"label_separator": "#"}),
        (table(("text", "plot", "cast"), FLAGS), {"label_field": "plot,cast"}),
    ],
    ids=range(7),
)
def test_several_labels_for_a_text(read, content, flags):
    task = read(content, **flags)
    assert task.kind == "classes" and [(*one.texts, [*one.labels]) for one in task.test] == SEVERAL


def test_a_label_with_a_separator_may_be_one_class(read):
    rows = [("a b", "good"), ("c d", "very good"), ("e f", "Sci/Tech"), ("g h", "cash, cheque")]
    assert pairs(read(table(rows=rows)).train) == [[row] for row in rows]
    assert read(table(rows=[*ROWS, ("a b", "question complaint")]), label_separator="none").kind == "class"


def test_spellings_of_one_class(read, warnings):
    task = read(table() + "Hi there,QUESTION\nOne more,1.0\n", "text,label\nHi you,Com plaint\nAnd me,1\n")
    assert task.labels == ["complaint", "question", "1"] and [one.labels for one in task.test] == [
        ("complaint",),
        ("1",),
    ]
    assert "'QUESTION is question', '1.0 is 1', 'Com plaint is complaint'" in warnings[-1]


def test_notes_beside_the_examples_are_passed_over_but_another_split_is_not(read, warnings):
    sheets = {"notes": [["Exported today"]], "data": [("text", "label"), *ROWS]}
    assert len(read(workbook(sheets), suffix=".xlsx").train) == 4 and "notes" in warnings[0]
    with pytest.raises(UserError, match="several sets of examples"):
        read(zipped({"train.csv": table(), "test.csv": table()}), suffix=".zip")


REFUSALS = [
    (table() + "one, two,question\n", "train.txt, line 6: the table has 2 columns, and this row 3"),
    (table() + "alone,\n,question\n", "2 bad rows.*line 6: it has no label.*line 7: it has no text"),
    (table() + '"open,question\nmore,complaint\n', "line 6: a quote is not closed"),
    (
        table(("What they said to us", "Kind of it")),
        "only line 1 .* may be a header. If it is, add --label-field 'Kind of it'",
    ),
    (table(("text", "topic", "sentiment"), [(*row, "good") for row in ROWS]), "any of 'topic', 'sentiment' could be"),
    (table(("id", "label"), [(f"a{n}", "xy"[n % 2]) for n in range(6)]), "there is no column of text"),
    (table(rows=[(f"img_{n}.jpg", "xy"[n % 2]) for n in range(6)]), "no column of text among"),
    (table() + "Both,question|complaint\n", "looks like several. If so, give --label-separator '|'"),
    (table(rows=[("a b", n / 7) for n in range(20)]), "regression is not supported"),
    (table(("Tweet", "Target", "Stance"), [(*row, "xy"[n // 2]) for n, row in enumerate(ROWS)]), "'Target', 'Stance'"),
    (table(("source", "target", "label"), [(text, f"{text} too", label) for text, label in ROWS]), "could be the text"),
    ("".join(f"Is it red?{n // 2}\t{a}\t{b}\n" for n, (a, b) in enumerate(ROWS)), "'1', '2' could be the text"),
    (jsonl({"text": "a", "label": "x", "answer": "reject"}), "rejects or ignores some rows"),
    (jsonl(*[{"text": "We saw Ada", "label": [[1, 2, "PER"]]}] * 6), "must count characters, and not words"),
    (jsonl({"text": "Ada", "label": {"PER": [3]}}), "line 1: its entities are no list of spans"),
    (table(rows=ROWS[:1]), "only the label 'question'"),
    (table(rows=[]), "has no examples"),
    ("\n", "no examples. Check the path"),
    ("Just some\nlines of prose\n", "it has no labels"),
    (jsonl({"text": "a", "label": 1}, {"text": "b"}) + "{", "line 2: it has no label.*line 3: it is not valid JSON"),
    (jsonl({"text": "a\ud83d", "label": "x"}), "line 1: .*surrogate"),
    (jsonl({"tokens": ["a", "b"], "ner_tags": [0, 3]}), "write their names in their place"),
    (jsonl({"text": "Ada", "label": [[0, 9, "PER"]]}), "line 1: the characters 0 to 9"),
    (columns("{word}\t{tag}\tO\n"), "any of '2', '3' could be the tags"),
    (columns() + "stray\nRome\tLOC\n", "'LOC', beside 'Rome', is not a tag.*line 8: the table has 2 columns"),
]


@pytest.mark.parametrize(("content", "message"), REFUSALS, ids=[message for _, message in REFUSALS])
def test_a_refusal_names_the_cause(read, content, message):
    with pytest.raises(UserError, match=f"(?s){message}"):
        read(content)


def test_the_two_files_must_belong_together(read):
    with pytest.raises(UserError, match=r"train\.txt has tagged words, but .*test\.txt has a label for each text"):
        read(columns(), table())
    with pytest.raises(UserError, match=r"lacks: '0', '1', first on line 2\. Spell them as .* 'complaint', 'question'"):
        read(table(), "text,label\na,0\nb,1\n")
    for unlabelled in (
        "index,text\n0,a b\n1,c d\n",
        "text,label\na b,-1\nc d,-1\n",
        "text,label\na b,\n",
        "a b\nc d\n",
    ):
        with pytest.raises(UserError, match="the test file has no labels"):
            read(table(rows=[(text, n % 2) for n, (text, _) in enumerate(ROWS)]), unlabelled)
    with pytest.raises(UserError, match="has no entity"):
        read(columns(), "a\tO\n")
    with pytest.raises(UserError, match="no column of tags"):
        read("The\tDET\ncat\tNOUN\n", suffix=".conll")


def test_a_column_that_training_left_unused_is_no_label_of_the_test(read):
    with pytest.raises(UserError, match="the test file has no labels"):
        read(
            table(("text", "label", "shift"), [(text, n % 2, n // 2) for n, (text, _) in enumerate(ROWS)]),
            table(("text", "shift"), [(text, n // 2) for n, (text, _) in enumerate(ROWS)]),
        )


def test_a_text_in_brackets_is_no_list(read):
    assert read(table() + "[1],question\n").train[-1].texts == ("[1]",)


def test_a_rare_unseen_label_is_named_and_stays_in_the_test(read, warnings):
    task = read(table(), table() + "Thanks,praise\n")
    assert len(task.test) == 5 and task.labels == ["complaint", "question"]
    assert "lacks: 'praise', first on line 6. No model can get these right (1 of 5)" in warnings[0]
