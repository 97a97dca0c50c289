"""An embedding model's score without labels. docs/embeddings.md says how well it follows real judgments."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from mlm_pretrain.text.crops import Role

SCALE = 20.0  # from cosines to logits
_COST_OF_MOVING = 0.1  # of the score, if texts unlike the corpus were arranged wholly anew
_MOST_QUESTIONS, _LEAST_NOISE = 4000, 1e-3
_TIE = 1e-6  # in cosines, which rounding moves less


def retrieval_score(vectors: Tensor, roles: Tensor, texts: Tensor, first: Tensor | None) -> dict[str, Any]:
    """How high the questions rank their answers, less a share for how far the model has moved on unlike text.

    Copies have the same number in `texts`. The noise is two standard errors of the difference from the `first` model.
    """
    merits, loss = _merits(vectors, roles, texts)
    line = {"loss": loss, "labels": len(merits), "score": merits.mean().item(), "noise": _noise(merits)}
    if first is None:
        return line
    rows, columns = torch.triu_indices(count := int((unlike := roles == Role.UNLIKE).sum()), count, 1)
    likenesses = torch.stack([(own[unlike] @ own[unlike].T)[rows, columns] for own in (vectors, first)])
    moved, noise = 1 - likenesses.corrcoef()[0, 1].item(), _noise(merits - _merits(first, roles, texts)[0])
    return line | {"score": line["score"] * (1 - _COST_OF_MOVING * moved), "noise": noise, "moved": moved}


def _noise(values: Tensor) -> float:
    return max(2 * values.std(correction=0).item() / math.sqrt(len(values)), _LEAST_NOISE)


def _merits(vectors: Tensor, roles: Tensor, texts: Tensor) -> tuple[Tensor, float]:
    """For each answer, from 1 if its questions rank it first to 0 if last, by the rank's logarithm. Also the loss.

    A tie counts against the answer, and another answer to the same question does not. Pairs are often few, so for
    them half is by the loss, which is a smooth logarithm of the rank.
    """
    is_answer = (roles == Role.ANSWER) | (roles == Role.LONG_CROP)
    questions, answers = (
        ((roles == Role.QUESTION) | (roles == Role.SHORT_CROP)).nonzero()[:, 0],
        is_answer.nonzero()[:, 0],
    )
    right, candidates = answers[torch.searchsorted(answers, questions)], is_answer | (roles == Role.NEGATIVE)
    asked, given = (places[:: math.ceil(len(questions) / _MOST_QUESTIONS)] for places in (questions, right))
    is_right = torch.zeros(len(asked), len(texts), dtype=torch.bool).scatter_(1, texts[asked, None], True)
    rows, copies = (texts[asked, None] == texts[questions]).nonzero(as_tuple=True)
    is_right[rows, texts[right[copies]]] = True
    leads = vectors[asked] @ vectors[candidates].T - (vectors[asked] * vectors[given]).sum(1, keepdim=True)
    leads = leads.masked_fill(is_right[:, texts[candidates]], -torch.inf)
    log_ranks, losses = (~(leads < -_TIE)).sum(1).log1p(), F.pad(SCALE * leads, (1, 0)).logsumexp(1)
    log_ranks = torch.where(roles[asked] == Role.QUESTION, (log_ranks + losses) / 2, log_ranks)
    _, owners, counts = given.unique(return_inverse=True, return_counts=True)
    return 1 - owners.bincount(log_ranks) / counts / math.log(max(2, leads.shape[1])), losses.mean().item()
