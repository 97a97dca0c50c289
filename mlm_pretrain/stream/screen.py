"""Whether records are language.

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
from itertools import chain, pairwise

from mlm_pretrain.common import formatting
from mlm_pretrain.spool.reader import Shard
from mlm_pretrain.text.records import Ids
from mlm_pretrain.text.tokenizer import Tokenizer

# Below the fewest tokens nothing is judged, and below the fewest pairs of words not their order.
_SAMPLE_TOKENS, _FEWEST_TOKENS, _FEWEST_PAIRS = 64_000, 500, 5_000
_PHRASE = 6  # words
_MOST_COPIES = 64  # A producer that does not say how often it went over its text may have done so dozens of times.

# In the scripts up to Arabic, spaces part the words. In the others, each character counts as one.
_WORD = re.compile(r"[^\W_\u0900-\U0010ffff]+|[^\W_]")
# What bytes above 127 become in a Western code page, and what a decoder leaves where it gives up.
_MISREAD = re.compile(f"[\x80-\xff{bytes(range(128, 160)).decode('cp1252', 'replace')}]")


class Screen:
    """`judge_shard`, in a form that can be sent to another process."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer

    def __call__(self, shard: Shard) -> str | None:
        return judge_shard(shard, self._tokenizer)

    def __reduce__(self) -> tuple[type["Screen"], tuple[Tokenizer]]:
        tokenizer = copy.copy(self._tokenizer)
        vars(tokenizer).pop("plain", None)  # A pickle would lose its way with special tokens, so it is made again.
        return Screen, (tokenizer,)


def judge_shard(shard: Shard, tokenizer: Tokenizer) -> str | None:
    """Why a shard is junk, from a sample of all its parts. None if it passes, or is back from quarantine."""
    return None if shard.manifest.screened else judge(_sample(shard), tokenizer)


def is_surely_language(shard: Shard, tokenizer: Tokenizer) -> bool:
    """It is not enough to pass, as a small shard of anything does."""
    records = _sample(shard)
    words = [_WORD.findall(tokenizer.backend.decode(row).lower()) for row in _unframed(records, tokenizer)]
    return sum(map(len, words)) >= 2000 and _gain_from_order(words) > 0.025 and not judge(records, tokenizer)


def judge(records: Sequence[Ids], tokenizer: Tokenizer) -> str | None:
    rows = _unframed(records, tokenizer)
    if sum(map(len, rows)) < _FEWEST_TOKENS:
        return None
    if not (fault := next(_faults(rows, tokenizer), None)):
        return None
    sample = tokenizer.backend.decode(max(rows[:8], key=len), skip_special_tokens=False)
    return f'it does not read as language: {fault} It has: "{formatting.printable(sample[:200])}"'


def _sample(shard: Shard) -> list[Ids]:
    """No more records than one pass has, since a little text is no more to judge by for being there many times."""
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
    """Each limit lies between the values of real text and of junk, and nearer to junk's."""
    if (share := _share(token == tokenizer.unk_id for row in rows for token in row)) > 0.3:
        yield (
            f"{share:.0%} of its tokens are unknown to the vocabulary. "
            "Is it in a script that the model lacks, decoded wrongly, or not text?"
        )
    texts = [tokenizer.backend.decode(row).strip("\ufffd") for row in rows]  # A record may end within a character.
    if _unproducible(rows[::4], texts[::4], tokenizer) > (0.04 if _common_ones_are_short(rows, tokenizer) else 0):
        yield "the model's tokenizer would never give these ids. Was it produced with another one?"
    if _share(_scripts(text) > 8 for text in texts[::4]) > 0.8:
        yield "each record is a jumble of scripts. Was it produced with another tokenizer?"
    visible = "".join("".join(texts).split())
    if _is_misread_as_western(visible) or _is_utf8_in_disguise(visible):
        yield "it was decoded with the wrong encoding. Produce it again from the original, with --encoding."
    if _share(map(str.isalpha, visible)) < 0.1:
        yield "it is numbers or symbols, with hardly a letter."
    words = [_WORD.findall(text.lower()) for text in texts]
    if _copies(words) > _MOST_COPIES:
        yield "it repeats the same few lines."
    if _gain_from_order(words) < 0.008:
        if _share(not (word.isalpha() or word.isdigit()) for row in words for word in row for _ in word) > 0.8:
            yield "it is encoded bytes, such as base64."
        if sum(len(row) - 1 for row in words) >= _FEWEST_PAIRS:
            yield "its words come in no order, as if they were shuffled or random."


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
    """As in any language, but for lists of keywords. Another tokenizer's common ids stand for any words at all."""
    common = (tokenizer.backend.decode([token]) for token, _ in Counter(chain(*rows)).most_common(20))
    return _share(sum(map(str.isalpha, text)) <= 3 for text in common) >= 0.5


def _is_misread_as_western(text: str) -> bool:
    found = _MISREAD.findall(text)
    return len(found) > 0.35 * len(text) or sum(not one.isalpha() for one in found) > 0.12 * len(text)


def _is_utf8_in_disguise(text: str) -> bool:
    """Whether its bytes in some older encoding are nearly all UTF-8, which chance does not bring about."""
    eastern = re.sub("[\u0370-\u04ff]", "", text)  # Real Greek and Cyrillic would often be, in the first two.
    for stored in (eastern.encode("gbk", "ignore"), eastern.encode("sjis", "ignore"), text.encode("cp1251", "ignore")):
        before, after = (sum(byte > 127 for byte in data) for data in (stored, stored.decode(errors="ignore").encode()))
        if after > 0.7 * before > 0.2 * len(text):
            return True
    return False


def _gain_from_order(words: list[list[str]]) -> float:
    """How many fewer different pairs of neighbours there are than with half of them turned round.

    Language says "of the" far more often than "the of". Shuffling ends that, even within a short line.
    """
    rng, pairs = random.Random(0), [pair for row in words for pair in pairwise(row)]
    return 1 - len(set(pairs)) / len({pair[:: rng.choice((1, -1))] for pair in pairs}) if pairs else 0.0


def _scripts(text: str) -> int:
    return len({unicodedata.name(letter, "?").split()[0] for letter in set(text) if letter.isalpha()})
