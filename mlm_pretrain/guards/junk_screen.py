"""The junk screen: whether records are language.

No model is asked, since loss cannot tell junk from a new domain. So a verdict follows from the records and the
tokenizer alone: it is the same for a new model and a trained one, and after a resume. When in doubt, they pass.
"""

import copy
import random
import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing
from functools import cache
from itertools import chain, pairwise
from statistics import fmean

from mlm_pretrain.common import formatting
from mlm_pretrain.spool.reader import Shard
from mlm_pretrain.text.records import Ids
from mlm_pretrain.text.tokenizer import Tokenizer

_SAMPLE_TOKENS, _FEWEST_TOKENS = 64_000, 500  # Below the fewest, nothing is judged.
_WORD_ORDER, _LETTER_ORDER = 0.25, 0.12  # Language has more than these, by `_order`.
_PHRASE = 6  # words
_MOST_COPIES = 64  # A producer that does not say how often it went over its text may have done so dozens of times.

# In the scripts up to Arabic, spaces part the words. In the others, each character counts as one.
_WORD = re.compile(r"[^\W_\u0900-\U0010ffff]+|[^\W_]")


class JunkScreen:
    """Judges a shard by a sample of all its parts. It can be sent to another process."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer

    def __call__(self, shard: Shard) -> str | None:
        """Why a shard is junk. None if it passes, or is back from quarantine."""
        return None if shard.manifest.screened else judge(_sample(shard), self._tokenizer)

    def is_surely_language(self, shard: Shard) -> bool:
        """Whether a shard is clearly language. Passing the screen is not enough, as a small shard of anything does."""
        records, tokenizer = _sample(shard), self._tokenizer
        words = [_WORD.findall(tokenizer.backend.decode(row).lower()) for row in _unframed(records, tokenizer)]
        return sum(map(len, words)) >= 2000 and _word_order(words)[0] > _WORD_ORDER and not judge(records, tokenizer)

    def __reduce__(self) -> tuple[type["JunkScreen"], tuple[Tokenizer]]:
        tokenizer = copy.copy(self._tokenizer)
        vars(tokenizer).pop("plain", None)  # A pickle would lose its way with special tokens, so it is made again.
        return JunkScreen, (tokenizer,)


def judge(records: Sequence[Ids], tokenizer: Tokenizer) -> str | None:
    rows = _unframed(records, tokenizer)
    if sum(map(len, rows)) < _FEWEST_TOKENS:
        return None
    if not (fault := next(_faults(rows, tokenizer), None)):
        return None
    sample = tokenizer.backend.decode(max(rows[:8], key=len), skip_special_tokens=False)
    return f'it does not read as language: {fault} It has: "{formatting.printable(sample[:200])}"'


def _sample(shard: Shard) -> list[Ids]:
    """At most one pass's records, since text that is there many times gives no more to judge by."""
    records, tokens, one_pass = [], 0, len(shard) // shard.manifest.passes
    with closing(shard):
        for index in random.Random(0).sample(range(len(shard)), min(one_pass, _SAMPLE_TOKENS)):
            records.append(shard[index].plain().ids)
            if (tokens := tokens + len(records[-1])) >= _SAMPLE_TOKENS:
                break
    return records


def _unframed(records: Sequence[Ids], tokenizer: Tokenizer) -> list[list[int]]:
    framing = tokenizer.special_ids - {tokenizer.unk_id} | {tokenizer.eos_id}
    return [[token for token in record.tolist() if token not in framing] for record in records]


def _faults(rows: list[list[int]], tokenizer: Tokenizer) -> Iterator[str]:
    """The signs of junk. Each limit lies between the values of real text and of junk, and nearer to junk's."""
    if (share := _share(token == tokenizer.unk_id for row in rows for token in row)) > 0.3:
        yield (
            f"{share:.0%} of its tokens are unknown to the vocabulary. "
            "Is it in a script that the model lacks, decoded wrongly, or not text?"
        )
    texts = [tokenizer.backend.decode(row).strip("\ufffd") for row in rows]  # A record may end within a character.
    allowed = 0.04 if _common_ones_are_short(rows, tokenizer) else 0
    has_all_scripts = _share(len(set(map(_script, text))) > 9 for text in texts[::4]) > 0.8
    if has_all_scripts or _unproducible(rows[::4], texts[::4], tokenizer) > allowed:
        yield "the model's tokenizer would never give these ids. Was it produced with another one?"
    visible = "".join("".join(texts).split())
    if _odd_neighbours(texts) > 0.1 * len(visible) or _is_utf8_in_disguise(visible):
        yield "its characters are a jumble, as after a wrong encoding. Produce it from the original, with --encoding."
    words = [_WORD.findall(text.lower()) for text in texts]
    if _copies(words) > _MOST_COPIES:
        yield "it repeats the same few lines."
    least, most = _word_order(words)
    if least < _WORD_ORDER:  # Words in order vouch for whatever is between them, such as a log's numbers and hashes.
        spelled = [word for row in words for word in row if word.isalpha()]
        if len(visible) > 2000 and sum(map(len, spelled)) < 0.1 * len(visible):
            yield "it is numbers, symbols or encoded bytes, with hardly a word."
        if most < _WORD_ORDER or _order(chain.from_iterable(map(pairwise, spelled)))[1] < _LETTER_ORDER:
            yield "its words or its letters come in no order, as if they were shuffled or random."


def _share(flags: Iterable[bool]) -> float:
    counts = Counter(flags)
    return counts[True] / max(1, counts.total())


def _copies(rows: list[list[str]]) -> float:
    """How many words there are for each that is in no earlier phrase. Even logs have many such."""
    seen: set[tuple[str, ...]] = set()
    new = 0
    for row in rows:
        length, known = min(_PHRASE, len(row)), []
        for start, phrase in enumerate(zip(*(row[skipped:] for skipped in range(length)), strict=False)):
            if phrase in seen:
                known.append(start)
            seen.add(phrase)
        new += sum(max(0, b - a - length) for a, b in pairwise([-length, *known, len(row)]))
    return sum(map(len, rows)) / max(1, new)


def _unproducible(rows: list[list[int]], texts: list[str], tokenizer: Tokenizer) -> float:
    """The share of the tokens that do not come back when their text is tokenized again."""
    ours, again = Counter(chain(*rows)), Counter(chain(*(tokenizer.plain.encode(text).ids for text in texts)))
    # Cutting a record out of its text changes a token at each end.
    lost = sum(count for token, count in (ours - again).items() if token != tokenizer.unk_id) - len(rows)
    return lost / max(1, ours.total())


def _common_ones_are_short(rows: list[list[int]], tokenizer: Tokenizer) -> bool:
    """Whether common tokens are short words, as in language. Another tokenizer's ids stand for any words at all."""
    common = (tokenizer.backend.decode([token]) for token, _ in Counter(chain(*rows)).most_common(20))
    return _share(sum(map(str.isalpha, text)) <= 3 for text in common) >= 0.5


def _odd_neighbours(texts: list[str]) -> int:
    """How often two scripts, or a letter and a symbol, meet without a space. Or two accented Western letters do."""
    meetings = Counter(pairwise(map(_script, unicodedata.normalize("NFC", " ".join(texts)))))
    odd = meetings["WESTERN", "WESTERN"]
    for pair, count in meetings.items():
        is_mixed = len(set(pair) - {"LATIN", "WESTERN"}) == 2  # Latin letters turn up within any script.
        odd += count * (all(pair) and (is_mixed or pair.count("SYMBOL") == 1))
    return odd


@cache
def _script(character: str) -> str:
    """Empty for what may stand anywhere: ASCII but for letters, and punctuation, digits, accents and emoji."""
    category, is_wide = unicodedata.category(character), unicodedata.east_asian_width(character) == "W"
    if character.isalpha() and category != "Lm":
        is_western = "\x80" < character <= "\xff"
        return "WIDE" if is_wide else "WESTERN" if is_western else unicodedata.name(character, "?").split()[0]
    is_symbol = category[0] == "S" or category in ("No", "Cc", "Co")
    return "SYMBOL" if is_symbol and not is_wide and not character.isascii() else ""


def _is_utf8_in_disguise(text: str) -> bool:
    """Whether its bytes in some older encoding are nearly all UTF-8, which chance does not bring about."""
    eastern = re.sub("[\u0370-\u04ff]", "", text)  # Real Greek and Cyrillic would often be, in the first two.
    for part, encoding in ((eastern, "gbk"), (eastern, "sjis"), (text, "cp1251"), (text, "mac-roman")):
        stored = part.encode(encoding, "ignore")
        before, after = (sum(byte > 127 for byte in data) for data in (stored, stored.decode(errors="ignore").encode()))
        if after > 0.7 * before > 0.2 * len(text):
            return True
    return False


def _word_order(words: list[list[str]]) -> tuple[float, float]:
    return _order((a, b) for row in words for a, b in pairwise(row) if a.isalpha() or b.isalpha())


def _order(pairs: Iterable[tuple[str, str]]) -> tuple[float, float]:
    """Bounds on how fixed the order of pairs is: 0 if neighbours come either way round, and 1 if always the same way.

    Language says "of the" far more often than "the of", and "th" than "ht". What is shuffled or random does not.
    """
    last: dict[tuple[str, str], tuple[int, str]] = {}
    votes = []
    for place, (a, b) in enumerate(pairs):
        then, first = last.get(either_way := (a, b) if a < b else (b, a), (place, a))
        if a != b and place - then > 3:  # A list such as "New Delhi, New York" turns its pairs round at once.
            votes.append(1 if first == a else -1)
        last[either_way] = place, a
    mean, doubt = (fmean(votes), 3 / len(votes) ** 0.5) if votes else (0, 1)
    return mean - doubt, mean + doubt
