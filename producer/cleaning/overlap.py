"""Cut runs of words out of the texts that have them, sentence by sentence."""

import itertools
import re

import numpy as np

from mlm_pretrain.formats.sections import Section
from producer.cleaning.words import Array, Runs, Words

PHRASE = 12  # words. Two texts that share so many in a row overlap.
_SENTENCE_END = re.compile(r"\n|[。！？]|[.!?](?=\s)|\Z")


def spans(words: Words, runs: Runs) -> dict[int, Array]:
    """For each text that has any of the runs, by its index: the offsets of each run's first and last word."""
    order = runs[0].argsort()
    first, end = runs[0][order], runs[1][order]
    texts, edges = np.unique(text_of := words.text_of[first], return_index=True)
    places = np.stack([words.starts[first], words.starts[end - 1]], axis=1) - words.character_edges[text_of, None]
    return dict(zip(texts.tolist(), np.split(places, edges)[1:], strict=True))


def without(section: Section, places: Array) -> Section | None:
    """The section without the sentences and lines that these spans touch, or None if those are half of it."""
    text, start, end = section
    body = section.body
    ends = [found.end() for found in _SENTENCE_END.finditer(body)]
    touched = {n for first, last in np.searchsorted(ends, places, "right").tolist() for n in range(first, last + 1)}
    rest = "".join(body[a:b] for n, (a, b) in enumerate(itertools.pairwise([0, *ends])) if n not in touched)
    if len(rest) <= len(body) / 2:
        return None
    return Section(text[:start] + rest + text[end:], start, start + len(rest))
