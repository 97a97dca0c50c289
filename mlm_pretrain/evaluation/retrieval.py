"""Score a model on a test of retrieval, beside the model that its run began with and BM25."""

import zlib
from collections.abc import Callable

import torch

from mlm_pretrain.common import UserError, log
from mlm_pretrain.evaluation.task import steps_apart
from mlm_pretrain.hardware.device import without_tf32
from mlm_pretrain.models.embedder import Embedder
from mlm_pretrain.models.forward import Forward
from mlm_pretrain.models.forward_choice import choose_scoring_forward
from mlm_pretrain.models.loading import load_model
from mlm_pretrain.models.model import Model
from mlm_pretrain.models.snapshot import model_tensors
from mlm_pretrain.objectives.base import Objective
from mlm_pretrain.run.checkpoints import Checkpoints
from mlm_pretrain.run.folder import RunFolder
from mlm_pretrain.run.journal import Line
from mlm_pretrain.run.metric import TASK, TASK_METRICS
from mlm_pretrain.tasks import ranking
from mlm_pretrain.tasks.retrieval import Retrieval
from mlm_pretrain.text.crops import Role
from mlm_pretrain.text.model_kinds import MLM


class RetrievalTask:
    """It takes the place of a held-out set, as a `TaskProbe` does."""

    name, from_spool = TASK, False

    def __init__(self, test: Retrieval, model: Model, run: RunFolder | None) -> None:
        if model.kind != MLM:
            raise UserError("a test of retrieval needs an encoder, and this model is causal. Choose another of either.")
        self._test, self._run, embedder = test, run, Embedder(model)
        self._queries = embedder.examples(test.queries, Role.QUESTION)
        self._documents = embedder.examples(test.documents, Role.ANSWER)
        self._others = {"BM25": ranking.measure_bm25(test)}
        self.digest = f"{zlib.crc32(ascii(test).encode()):08x}"
        log.info("scoring %s", test.describe())

    def steps_apart(self, tokens_in_a_step: int) -> int:
        return steps_apart(sum(len(one.ids) for one in (*self._queries, *self._documents)), tokens_in_a_step)

    def score(self, objective: Objective, forward: Forward, stopping: Callable[[], bool]) -> Line:
        """A line of eval.jsonl. Its noise is that of the difference from the first model, or else from BM25."""
        means = self.compare(objective.model, forward, stopping)
        metric, noise = TASK_METRICS["retrieval"], means.get(ranking.FIRST, means["BM25"])["noise"]
        line = {"loss": None, "labels": len(self._queries), "score": means[ranking.MODEL][metric.name]}
        return line | {"noise": max(noise, 0.1), "retrieval": means, **metric.to_json()}

    def compare(self, model: Model, forward: Forward, stopping: Callable[[], bool]) -> dict[str, dict[str, float]]:
        own = self._measure(model, forward, stopping)
        if ranking.FIRST not in self._others and self._run and Checkpoints(self._run).has_first():
            (first := load_model(self._run.first)).move_to(model.device)
            is_same = all(map(torch.equal, *(model_tensors(one).values() for one in (first, model))))
            its = own if is_same else self._measure(first, choose_scoring_forward(first, model.device), stopping)
            self._others[ranking.FIRST] = its
        return ranking.summary({**self._others, ranking.MODEL: own})

    def _measure(self, model: Model, forward: Forward, stopping: Callable[[], bool]) -> ranking.ByQuery:
        (embedder := Embedder(model)).move_to(model.device)
        with model.in_mode(training=False), without_tf32(model.device):
            queries, documents = (embedder.embed(forward, one, stopping) for one in (self._queries, self._documents))
        return ranking.measure(self._test, lambda some: (queries[some] @ documents.T).numpy())
