"""The toy objective's examples. They import no torch, as a worker process may make them."""

import numpy as np

from mlm_pretrain.text.records import Record


def two_crops(record, rng):
    """The text is cut at a random place. Each part is a sequence of its own, with one label."""
    first, *words, last = record.plain().ids
    cut = rng.integers(len(words) // 3, 2 * len(words) // 3)
    ids, second = np.array([first, *words[:cut], last, first, *words[cut:], last]), cut + 2
    return Record(ids, np.isin(np.arange(len(ids)), [0, second]).astype(np.int64), np.array([second]))
