"""nDCG, recall and MRR of a ranking, as trec_eval computes them."""

from collections.abc import Callable, Iterator, Mapping, Sequence

import numpy as np
from numpy.typing import NDArray

from mlm_pretrain.common import formatting
from mlm_pretrain.tasks.bm25 import BM25, as_terms
from mlm_pretrain.tasks.retrieval import Retrieval

MEASURES = ("nDCG@10", "recall@10", "recall@100", "MRR@10")
FIRST, MODEL = "first model", "this model"

ByQuery = NDArray[np.float64]  # [queries, MEASURES], in percent

_DISCOUNTS = 1 / np.log2(np.arange(2, 12))
_AT_A_TIME = 2**24  # scores


def measure(test: Retrieval, scores_of: Callable[[slice], NDArray[np.float32]]) -> ByQuery:
    """`scores_of` gives some of the queries' scores for every document."""
    size = max(1, _AT_A_TIME // len(test.documents))
    rows = (row for start in range(0, len(test.queries), size) for row in scores_of(slice(start, start + size)))
    return 100 * np.array([_measures(scores, grades) for scores, grades in zip(rows, test.judgments, strict=True)])


def measure_bm25(test: Retrieval) -> ByQuery:
    numbers: dict[str, int] = {}
    documents, queries = as_terms(test.documents, numbers), as_terms(test.queries, numbers)
    bm25 = BM25(documents, len(numbers))
    return measure(test, lambda some: bm25.scores(queries[some]))


def _measures(scores: NDArray[np.float32], grades: Mapping[int, int]) -> list[float]:
    if not (ideal := sorted((grade for grade in grades.values() if grade > 0), reverse=True)):
        return [0.0] * len(MEASURES)
    ranked = np.argsort(-scores, kind="stable")[:100].tolist()
    gains = np.array([max(0, grades.get(document, 0)) for document in ranked])
    ranks = np.flatnonzero(gains) + 1
    ndcg = _discounted(gains) / _discounted(np.array(ideal))
    reciprocal = 1 / ranks[0] if len(ranks) and ranks[0] <= 10 else 0.0
    return [ndcg, (ranks <= 10).sum() / len(ideal), len(ranks) / len(ideal), reciprocal]


def _discounted(gains: NDArray[np.int64]) -> float:
    return float(gains[:10] @ _DISCOUNTS[: len(gains)])


def summary(results: Mapping[str, ByQuery]) -> dict[str, dict[str, float]]:
    """Each one's means. For all but the MODEL, also its `noise`: two standard errors of the difference in nDCG@10."""
    means = {name: dict(zip(MEASURES, values.mean(0).tolist(), strict=True)) for name, values in results.items()}
    for name in results.keys() - {MODEL}:
        differences = (results[MODEL] - results[name])[:, 0]
        means[name]["noise"] = 2 * float(differences.std()) / max(1, len(differences) - 1) ** 0.5
    return means


def table(means: Mapping[str, Mapping[str, float]], queries: int) -> str:
    def cells(own: Mapping[str, float]) -> Iterator[str]:
        yield from (f"{own[name]:.2f}" for name in MEASURES)
        gain = means[MODEL][MEASURES[0]] - own[MEASURES[0]]
        yield f"{gain:+.2f}, with a noise of {own['noise']:.2f}" if "noise" in own else ""

    rows: list[Sequence[str]] = [("", *MEASURES, f"{MODEL}'s gain in {MEASURES[0]}")]
    rows += ((name, *cells(own)) for name, own in means.items())
    legend = f"In percent, on {queries:,} queries. The noise is two standard errors over them."
    return formatting.lines([*formatting.aligned(rows), "", legend])
