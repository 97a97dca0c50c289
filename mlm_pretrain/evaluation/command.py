"""`mlm-pretrain eval` of a pretrained model."""

import torch

from mlm_pretrain.common import user_path
from mlm_pretrain.config.commands import Eval
from mlm_pretrain.evaluation.held_out import held_out_records
from mlm_pretrain.evaluation.retrieval import RetrievalTask
from mlm_pretrain.models.loading import load_model
from mlm_pretrain.objectives import build_objective
from mlm_pretrain.objectives.scoring import describe, evaluate_on, forward_on
from mlm_pretrain.run.folder import RunFolder
from mlm_pretrain.run.journal import Line
from mlm_pretrain.spool.inspection import find_stems
from mlm_pretrain.tasks import ranking
from mlm_pretrain.tasks.retrieval import is_beir, read_retrieval
from mlm_pretrain.text.sentence_modules import MODULES


def evaluate_model(arguments: Eval, device: torch.device) -> tuple[Line, str]:
    """The figures, and the same in words."""
    objective = build_objective(load_model(arguments.model))
    data, model = arguments.data, objective.model
    if (is_beir(data) or (MODULES in model.kept_files and not find_stems(data))) and (
        test := read_retrieval(data, arguments.text_field, arguments.encoding)
    ):
        task = RetrievalTask(test, model, RunFolder.around(user_path(arguments.model)))
        means = task.compare(model, forward_on(device, objective), lambda: False)
        return {"queries": len(test.queries), "retrieval": means}, ranking.table(means, len(test.queries))
    scores = evaluate_on(device, objective, held_out_records(data, objective, arguments.max_length))
    return scores, describe(scores)
