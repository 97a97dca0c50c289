"""Read a list of words as people type it."""

import json
import re
import unicodedata
from pathlib import Path

from mlm_pretrain.common import UserError

_INVISIBLE = re.compile("[\ufeff\u200b\u200e\u200f\u2060\xad\x1a]")
_COMMENT = re.compile(r"#+(\s|$)")
_BULLET = re.compile(r"^([-*•]|\d+[.)])\s+")
_QUOTED = re.compile(r"""^(?:"([^"]+)"|'([^']+)'|“([^”]+)”)$""")
_AS_FOR_JIEBA = re.compile(r"(\S*[\u3400-\u9fff]\S*) +\d+(?: +[a-z]+)?")  # the word, its frequency, its part of speech
_SEPARATORS = ",;\t，；、"
_SEVERAL = re.compile(r"[;\t，；、]|,(?![\w']{1,3}[-,])")  # but not 1,25-dihydroxyvitamin
_LONGEST = 100  # characters


def read_words(path: Path) -> list[str]:
    try:
        data = path.read_bytes()
        text = data.decode(json.detect_encoding(data))
    except OSError as error:
        raise UserError(f"{path}: {error.strerror}. Check --words.") from None
    except UnicodeError:
        raise UserError(f"{path} is not text in UTF-8. Save it as UTF-8, with one word a line.") from None
    lines = unicodedata.normalize("NFC", _INVISIBLE.sub("", text)).splitlines()
    words = [word for number, line in enumerate(lines, 1) if (word := _word(line, f"{path}, line {number}"))]
    if not words:
        raise UserError(f"{path} has no words. Write one on each line.")
    return list(dict.fromkeys(words))


def _word(line: str, where: str) -> str:
    if _COMMENT.match(line := line.strip()):
        return ""
    word = _QUOTED.sub(r"\1\2\3", _BULLET.sub("", line).strip(_SEPARATORS + " "))
    if entry := _AS_FOR_JIEBA.fullmatch(word):
        word = entry[1]
    if _SEVERAL.search(word) or len(word) > _LONGEST or re.search(r"[\0-\x08]", word):
        raise UserError(
            f"{where} is not one word or phrase: {line[:60]!r}. Give --words one a line and nothing else, "
            "or give running text as --corpus."
        )
    return " ".join(word.split())
