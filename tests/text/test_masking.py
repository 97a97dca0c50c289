import numpy as np
import pytest

from mlm_pretrain.text.masking import Masker
from tests.text.samples import toy_tokenizer


def draw(tokenizer, length, by_words, count, rate=0.15):
    """Original ids, word starts, masked ids and labels, a row for each record."""
    rng, masker, rows = np.random.default_rng(0), Masker(tokenizer, rate), []
    for _ in range(count):
        ids = rng.integers(5, tokenizer.vocab_size, length)
        starts = rng.random(length) < 0.6
        ids[[0, length // 2, -1]] = tokenizer.cls_id, tokenizer.unk_id, tokenizer.sep_id
        starts[[0, 1, length // 2, length // 2 + 1, -1]] = True
        rows.append((ids, starts, *masker(ids, starts if by_words else None, rng)[:2]))
    return map(np.array, zip(*rows, strict=True))


@pytest.mark.parametrize("by_words", [True, False])
@pytest.mark.parametrize(("length", "rate"), [(32, 0.15), (512, 0.15), (128, 0.4)])
def test_rates(by_words, length, rate):
    tokenizer = toy_tokenizer("byte-level")
    ids, _, masked, labels = draw(tokenizer, length, by_words, 100_000 // length, rate)
    chosen = labels != 0
    assert chosen.sum() / (len(ids) * (length - 3)) == pytest.approx(rate, abs=0.003)
    assert (labels[chosen] == ids[chosen]).all() and (masked[~chosen] == ids[~chosen]).all()
    assert (masked[chosen] == tokenizer.mask_id).mean() == pytest.approx(0.8, abs=0.012)
    assert (masked[chosen] == ids[chosen]).mean() == pytest.approx(0.1, abs=0.01)
    assert not chosen[:, [0, length // 2, -1]].any()
    assert set(masked[chosen]) & tokenizer.special_ids == {tokenizer.mask_id}


def test_words_are_chosen_whole_and_long_ones_as_often_as_short_ones():
    _, starts, _, labels = draw(toy_tokenizer(), 256, True, 1000)
    chosen = labels != 0
    assert (chosen[:, 1:] == chosen[:, :-1])[~starts[:, 1:]].all()
    assert chosen[~starts].mean() == pytest.approx(0.15, abs=0.005)


def test_the_smallest_records():
    tokenizer, rng = toy_tokenizer(), np.random.default_rng(0)
    masker = Masker(tokenizer)
    assert masker([2, 50, 3], [1, 1, 1], rng).labels.tolist() == [0, 50, 0]
    assert masker([2, 50, 51, 52, 3], [1, 0, 0, 0, 1], rng).labels.tolist() == [0, 50, 51, 52, 0]
    assert not masker([2, 1, 3], [1, 1, 1], rng).labels.any()
    assert len(masker([], None, rng).ids) == 0


def test_an_endless_word_does_not_hide_the_record():
    masker, rng = Masker(toy_tokenizer()), np.random.default_rng(0)
    for _ in range(50):
        assert not masker(np.full(100, 50), np.arange(100) < 6, rng).labels[5:].any()


def test_the_input_is_left_alone_and_the_generator_decides():
    masker, ids = Masker(toy_tokenizer()), np.arange(5, 205)
    first, same, other = (masker(ids, None, np.random.default_rng(seed)) for seed in (1, 1, 2))
    assert (ids == np.arange(5, 205)).all()
    assert np.array_equal(first[:2], same[:2]) and not np.array_equal(first.labels, other.labels)
