"""The scores against seqeval and scikit-learn, and the verdict against scipy and against chance."""

import numpy as np
import pytest
from hypothesis import assume, given
from hypothesis import strategies as st
from scipy import stats
from seqeval.metrics import f1_score as entity_f1
from seqeval.metrics.sequence_labeling import get_entities
from sklearn.metrics import accuracy_score, f1_score

from mlm_pretrain.finetuning.comparison import Result, compare, table
from mlm_pretrain.finetuning.noise import noise
from mlm_pretrain.formats.tags import entities
from mlm_pretrain.tasks.scores import Outcome, judge
from mlm_pretrain.tasks.task import Task


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.UndefinedMetricWarning")
@pytest.mark.parametrize("letters", ["BI", "BIES"], ids=["IOB1 and IOB2", "IOBES"])
@given(data=st.data())
def test_entity_f1_is_seqevals_for_any_tags(letters, data):
    tag = st.sampled_from(["O", *(f"{letter}-{kind}" for letter in letters for kind in ("PER", "work-of-art"))])
    pairs = data.draw(st.lists(st.lists(st.tuples(tag, tag), min_size=1, max_size=8), min_size=1, max_size=4))
    expected, answers = ([[pair[side] for pair in sentence] for sentence in pairs] for side in (0, 1))
    assume(any(map(get_entities, expected)))
    assert [entities(tags) for tags in answers] == [set(get_entities(tags)) for tags in answers]
    assert judge(expected, answers, tagging=True).score == pytest.approx(entity_f1(expected, answers))


def test_bilou_and_bmes_are_read_as_iobes():
    expected = set(get_entities(["B-X", "I-X", "E-X", "S-X"]))
    assert entities(["B-X", "I-X", "L-X", "U-X"]) == entities(["B-X", "M-X", "E-X", "S-X"]) == expected


@given(st.lists(st.tuples(st.sampled_from("abcd"), st.sampled_from("bcde")), min_size=1))
def test_accuracy_and_macro_f1_are_scikit_learns(pairs):
    expected, answers = zip(*pairs, strict=True)
    outcome = judge([[one] for one in expected], [[one] for one in answers], tagging=False)
    assert outcome.score == pytest.approx(accuracy_score(expected, answers))
    assert outcome.macro_f1 == pytest.approx(f1_score(expected, answers, average="macro"))


def outcomes(right):
    """From a row for each seed, which says whether each example was answered rightly."""
    return [Outcome(2 * np.array(row, dtype=int), np.full(len(row), 2), 0.5) for row in right]


def first_right(*counts, of):
    return outcomes([np.arange(of) < count for count in counts])


def comparison(*models):
    task = Task("class", [], [None] * len(models[0][0].answers), [])
    return compare(
        task, [Result(f"m{number}", {}, one) for number, one in enumerate(models)], "the test file", len(task.test)
    )


def test_on_a_large_file_the_noise_is_a_paired_t_tests():
    first, second = first_right(1000, 2000, 1500, of=5000), first_right(2000, 1200, 1900, of=5000)
    low, high = stats.ttest_rel(*([one.score for one in side] for side in (first, second))).confidence_interval()
    assert noise(first, second) == pytest.approx((high - low) / 2, rel=0.05)


@pytest.mark.parametrize("gained", [0, 1, 5, 6, 20])
def test_when_the_seeds_agree_the_verdict_is_a_sign_tests(gained):
    _, second = comparison(first_right(20, 20, of=50), first_right(20 + gained, 20 + gained, of=50))["models"]
    significant = gained and stats.binomtest(gained, gained).pvalue < 0.05
    assert second["verdict"] == ("better" if significant else "noise")


@pytest.mark.slow
def test_equally_good_models_are_rarely_told_apart():
    rng = np.random.default_rng(0)

    def model():  # It has strong and weak examples of its own, and lucky and unlucky seeds.
        return outcomes(rng.normal(0, 1, 200) + rng.normal(0, 0.1, (3, 1)) + rng.normal(0, 0.3, (3, 200)) > -0.5)

    assert sum(comparison(model(), model())["models"][1]["verdict"] != "noise" for _ in range(200)) <= 10


def test_the_table_says_it_in_words():
    models = (first_right(*counts, of=100) for counts in [(49, 50, 51), (79, 80, 81), (52, 49, 52), (9, 10, 11)])
    lines = [" ".join(line.split()) for line in table(comparison(*models)).splitlines()]
    assert lines[:2] == ["model accuracy macro F1 against the first", "m0 50.00 ± 1.00 50.00 ± 0.00"]
    assert "+30.00: better, by more than noise" in lines[2]
    assert "+1.00: within noise" in lines[3]
    assert "-40.00: worse, by more than noise" in lines[4]
    assert "+80.00: one seed cannot tell" in table(comparison(first_right(1, of=10), first_right(9, of=10)))
