"""Tests of retrieval, against ir-measures and sentence-transformers."""

import json
import math
from collections import Counter

import ir_measures
import pytest
from sentence_transformers import SentenceTransformer

from mlm_pretrain.cli import main
from mlm_pretrain.common import UserError
from mlm_pretrain.config.train import SteeringSettings
from mlm_pretrain.evaluation.task import read_task
from mlm_pretrain.hardware import device
from mlm_pretrain.tasks.bm25 import as_terms
from mlm_pretrain.tasks.retrieval import Retrieval, read_retrieval
from mlm_pretrain.tasks.task import Task
from tests.embedders import save_embedder, write_collection
from tests.support import read_lines

THEIRS = {"nDCG@10": "nDCG@10", "recall@10": "R@10", "recall@100": "R@100", "MRR@10": "RR"}


def measured(qrels, queries, documents, scores):
    """trec_eval's reciprocal rank has no cut-off, so it gets the first ten."""
    run = {
        query: dict(zip(documents, map(float, row), strict=True)) for query, row in zip(queries, scores, strict=True)
    }
    top = {query: dict(sorted(its.items(), key=lambda one: one[::-1])[-10:]) for query, its in run.items()}
    found = {}
    for name, measure in ((name, ir_measures.parse_measure(theirs)) for name, theirs in THEIRS.items()):
        found[name] = (
            100 * ir_measures.pytrec_eval.calc_aggregate([measure], qrels, top if "MRR" in name else run)[measure]
        )
    return found


def bm25(query, documents):
    counts, average = (
        [Counter(one.split()) for one in documents],
        sum(len(one.split()) for one in documents) / len(documents),
    )
    for own in counts:
        found_in = {word: sum(word in one for one in counts) for word in query.split()}
        rarity = {word: math.log(1 + (len(counts) - n + 0.5) / (n + 0.5)) for word, n in found_in.items()}
        damping = 1.5 * (0.25 + 0.75 * own.total() / average)
        yield round(sum(rarity[word] * own[word] / (own[word] + damping) for word in query.split()), 5)


def test_eval_prints_what_ir_measures_does(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr("mlm_pretrain.objectives.scoring.tune", lambda _: device)
    model, qrels = save_embedder(tmp_path / "model"), write_collection(folder := tmp_path / "collection", documents=130)
    queries = {row["_id"]: row["text"] for row in read_lines(folder / "queries.jsonl")}
    documents = {row["_id"]: f"{row['title']} {row['text']}".strip() for row in read_lines(folder / "corpus.jsonl")}
    theirs = SentenceTransformer(str(model))
    cosines = theirs.encode_query([*queries.values()]) @ theirs.encode_document([*documents.values()]).T
    by_words = [[*bm25(query, documents.values())] for query in queries.values()]

    assert main(["eval", str(model), "--data", str(folder), "--json"]) == 0
    found = json.loads(capsys.readouterr().out)
    assert found["queries"] == len(qrels) and 0 < found["retrieval"]["BM25"].pop("noise") < 30
    assert found["retrieval"]["this model"] == pytest.approx(measured(qrels, queries, documents, cosines))
    assert found["retrieval"]["BM25"] == pytest.approx(measured(qrels, queries, documents, by_words))
    assert main(["eval", str(model), "--data", str(folder)]) == 0
    assert f"{found['retrieval']['this model']['nDCG@10']:.2f}" in capsys.readouterr().out


def test_chinese_is_indexed_by_characters_and_their_pairs():
    as_terms(["GPU的合同法 v2"], numbers := {})
    assert {*numbers} == {"gpu", "的", "的合", "合", "合同", "同", "同法", "法", "v2"}


TABLE = Retrieval(
    ["how to pay", "where is it"],
    ["by card or cash", "not this one", "at any bank", "in the post"],
    [{0: 1, 2: 1}, {3: 1}],
)


@pytest.mark.parametrize(
    ("name", "text"),
    [
        (
            "a.csv",
            "query,passage,negative\nhow to pay,by card or cash,not this one\n"
            "how to pay,at any bank,\nwhere is it,in the post,\n",
        ),
        (
            "a.csv",
            "Our FAQ\n\nQUESTION;Answer;Neg\nhow to pay;by card or cash;not this one\n;;\n"
            "how to pay;at any bank;\nwhere is it;in the post;\n",
        ),
        (
            "a.jsonl",
            '{"query": "how to pay", "pos": ["by card or cash", "at any bank"], "neg": ["not this one"]}\n'
            '{"query": "where is it", "pos": ["in the post"], "neg": []}\n',
        ),
    ],
)
def test_a_table_of_queries_gives_the_same_in_any_form(tmp_path, name, text):
    (tmp_path / name).write_text(text)
    assert read_retrieval(tmp_path / name) == TABLE


@pytest.mark.parametrize("column", ["label", "category"])
def test_pairs_with_labels_stay_a_task_of_classes(tmp_path, column):
    rows = "".join(f"what is number {n},it is the one after {n - 1},{'yes' if n % 2 else 'no'}\n" for n in range(12))
    (path := tmp_path / "a.csv").write_text(f"question,passage,{column}\n" + rows)
    for fields in (None, "question,passage"):
        assert isinstance(read_task(SteeringSettings(task=path, task_text_field=fields), None), Task)


def test_named_columns_count_whatever_else_the_table_has(tmp_path):
    (path := tmp_path / "a.csv").write_text(
        "q,gold,source\n" + "".join(f"ask {n},say {n},s{n % 2}\n" for n in range(6))
    )
    assert len(read_retrieval(path, "q,gold").queries) == 6
    with pytest.raises(UserError, match=r"it has no field 'silver'\. Give --text-field"):
        read_retrieval(path, "q,silver")


def test_queries_that_would_be_trained_are_refused(tmp_path):
    (path := tmp_path / "a.csv").write_text("query,passage\nhow to pay,by card or cash\n")
    with pytest.raises(UserError, match="is also an INPUT, so its queries would be trained"):
        read_task(SteeringSettings(task=path), None, [tmp_path])


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("qrels/test.tsv", "query-id\tcorpus-id\tscore\nq0\td0\thigh\n", "a whole number in each row"),
        ("qrels/test.tsv", "query-id\tcorpus-id\tscore\nother\td0\t1\n", "has queries that .* lacks: 'other'"),
        ("corpus.jsonl", '{"name": "d0", "text": "a b"}\n', "needs the fields _id and text"),
        ("corpus.csv", "_id,text\n", "2 files where one named corpus should be"),
    ],
)
def test_a_faulty_collection_is_refused_with_the_cause(tmp_path, name, text, message):
    write_collection(tmp_path)
    (tmp_path / name).write_text(text)
    with pytest.raises(UserError, match=message):
        read_retrieval(tmp_path)


def test_a_sample_keeps_every_judged_document_of_its_queries(tmp_path):
    write_collection(tmp_path, documents=200)
    whole = read_retrieval(tmp_path)

    def judged(test):
        return {
            q: sorted((test.documents[d] if d >= 0 else "", g) for d, g in its.items())
            for q, its in zip(test.queries, test.judgments, strict=True)
        }

    part = whole.sample(2, 70)
    assert (len(part.queries), len(part.documents)) == (2, 70) and judged(part).items() <= judged(whole).items()
