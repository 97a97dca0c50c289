"""Chinese words."""

import functools
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from mlm_pretrain.formats.word_lists import read_words

_REACH = 16  # Text this near to a Chinese character is segmented with it, for words such as T恤.


class Segmenter:
    def __init__(self, dictionary: Path | None, encoding: str | None = None) -> None:
        self._dictionary = read_words(dictionary, "--user-dictionary", encoding) if dictionary else {}

    @functools.cached_property
    def _jieba(self) -> Any:
        import rjieba  # It loads its dictionary on import, which other languages need not wait for.

        if not self._dictionary:
            return rjieba
        jieba = rjieba.Jieba()
        for word, frequency in self._dictionary.items():
            jieba.add_word(word, frequency, None)
        return jieba

    def inside_words(self, codes: NDArray[np.uint32], han: NDArray[np.bool_]) -> NDArray[np.bool_]:
        """Which characters continue a Chinese word. `han` says which are Chinese."""
        seen = np.pad(han, (_REACH + 1, _REACH)).cumsum(dtype=np.int32)
        wanted = seen[2 * _REACH + 1 :] > seen[: len(han)]
        wanted[1:-1] &= ~((codes[1:-1] == ord("\n")) & han[:-2] & han[2:])  # Hard wrapping breaks lines inside words.
        positions = np.flatnonzero(wanted)
        words = self._jieba.cut(codes[positions].tobytes().decode("utf-32-le"))
        lengths = np.fromiter(map(len, words), np.intp, len(words))
        inside = han.copy()
        inside[1:] |= han[:-1]
        inside[positions[lengths.cumsum() - lengths]] = False
        return inside
