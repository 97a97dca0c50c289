"""Chinese words."""

import functools
import re
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from mlm_pretrain.common import UserError
from mlm_pretrain.formats import encodings
from mlm_pretrain.formats.problems import Unreadable

_REACH = 16  # Text this near to a Chinese character is segmented with it, for words such as T恤.
_ENTRY = re.compile(r"(.+?)(?:\s+([0-9]{1,15}))?(?:\s+[a-z]+)?")  # the word, its frequency, its part of speech


def _read_dictionary(path: Path) -> dict[str, int | None]:
    try:
        data = path.read_bytes()
        text = data.decode(encodings.marked(data) or encodings.detect(data) or "utf-8")
    except OSError as error:
        raise UserError(f"{path}: {error.strerror}. Check --user-dictionary.") from None
    except (Unreadable, UnicodeError):
        raise UserError(f"{path}: the user dictionary's encoding is in doubt. Save it as UTF-8.") from None
    entries = (_ENTRY.fullmatch(line.strip()) for line in text.lstrip("\ufeff").splitlines())
    return {entry[1]: int(entry[2]) if entry[2] else None for entry in entries if entry}


class Segmenter:
    def __init__(self, dictionary: Path | None) -> None:
        self._dictionary = _read_dictionary(dictionary) if dictionary else {}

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
