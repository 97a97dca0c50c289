"""The probe against scikit-learn's discriminant analysis."""

import numpy as np
import pytest
from seqeval.metrics import f1_score
from sklearn.covariance import ShrunkCovariance
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from sklearn.model_selection import PredefinedSplit, cross_val_predict
from sklearn.preprocessing import scale

from mlm_pretrain.tasks import linear_probe
from mlm_pretrain.tasks.examples import Example
from mlm_pretrain.tasks.linear_probe import probe

RNG = np.random.default_rng


def blobs(labels, spread):
    centres = {label: RNG(n).standard_normal(12) for n, label in enumerate(sorted(set(labels)))}
    mixing = RNG(99).standard_normal((12, 12)) * np.arange(1, 13)
    return (
        np.array([centres[label] for label in labels]) + spread * RNG(0).standard_normal((len(labels), 12))
    ) @ mixing


def theirs(vectors, labels, folds):
    analysis = LinearDiscriminantAnalysis(
        "lsqr", covariance_estimator=ShrunkCovariance(shrinkage=linear_probe._SHRINKAGE)
    )
    return cross_val_predict(analysis, scale(vectors), labels, cv=PredefinedSplit(folds))


def test_classes():
    labels = sorted(RNG(0).choice([*"abcde"], 300, p=[0.4, 0.3, 0.1, 0.1, 0.1]).tolist())
    vectors = blobs(labels, 1.5)
    outcome = probe("class", [Example(n, (str(n),), (label,)) for n, label in enumerate(labels)], vectors)
    right = theirs(vectors, labels, np.arange(300) % 10) == labels
    assert (outcome.matched / 2).tolist() == right.tolist() and 0.4 < outcome.score < 0.9
    assert outcome.standard_error == pytest.approx(right.std() / 300**0.5)


def test_tags_are_scored_by_entities_and_folded_by_sentence():
    sentences = sorted(tuple(RNG(n).choice(["O", "O", "B-X", "I-X", "B-Y"], 6).tolist()) for n in range(60))
    tags = [tag for sentence in sentences for tag in sentence]
    vectors = blobs(tags, 1.0)
    outcome = probe("tags", [Example(n, (str(n),), own) for n, own in enumerate(sentences)], vectors)
    given = theirs(vectors, tags, (np.arange(60) % 10).repeat(6)).reshape(60, 6).tolist()
    assert outcome.score == pytest.approx(f1_score([*map(list, sentences)], given)) and 0.3 < outcome.score < 0.95


def test_several_labels():
    has = RNG(0).random((200, 4)) < 0.3
    examples = [Example(n, (str(n),), tuple(np.array([*"abcd"])[row].tolist())) for n, row in enumerate(has)]
    noise = RNG(1).standard_normal((200, 4))
    assert probe("classes", examples, has + 0.05 * noise).score > 0.85 > 0.45 > probe("classes", examples, noise).score


def test_a_copy_of_a_text_does_not_give_its_label_away():
    examples = [Example(n, (str(n % 40),), (str(n % 2),)) for n in range(200)]
    assert probe("class", examples, np.tile(RNG(0).standard_normal((40, 64)), (5, 1))).score < 0.7
