"""What a tokenizer makes of a user's text: whether it can fit at all, and which parts of it are lost."""

import re
import unicodedata
from collections.abc import Callable, Iterable, Iterator
from itertools import accumulate, islice
from typing import Any, Literal, NamedTuple

from mlm_pretrain.common import UserError

PIECE = 8192  # characters, which take some milliseconds to tokenize
_OVERLAP = 512  # characters, which is more than a token or one of WordPiece's words has
_DOUBT = 8  # tokens a piece. How a run of one character is cut up depends on where it starts.
_ALPHABET = 8192  # different characters, which is more than real texts have

# White space as tokenizers see it. Python counts four control codes too.
_SPACES = "".join(one for one in map(chr, range(0x3001)) if one.isspace() and one not in "\x1c\x1d\x1e\x1f")
_WORD = r"[^\W\u2e80-\u9fff]+|\S"  # Chinese and Japanese have no spaces to go by.
_UNSEEN = ("Z", "M", "Cc", "Cf")  # Unicode's spaces, accents and codes, which tokenizers drop by design

Kind = Literal["text", "unread", "mask"]


class Part(NamedTuple):
    kind: Kind
    text: str


def encode(text: str, to_ids: Callable[[str], list[int]], added: Iterable[Any], context: int, label: str) -> list[int]:
    """The text's ids. A long one is counted first, only as far as it fits, since a tokenizer takes 500 bytes a token.

    The number of characters would not tell: any number of them can be one token, or none. `added` is the tokenizer's
    added tokens.
    """
    if len(text) > PIECE:
        totals = accumulate(_least_tokens(_without_swallowed_spaces(text, added), to_ids))
        if any(total > context for total in totals):
            raise UserError(f"{label} has more than the {context:,} tokens that the model takes. Shorten it.")
    return to_ids(text)


def added_tokens(tokenizer: Any) -> Iterable[Any]:
    """Of transformers' tokenizer."""
    try:
        return list(tokenizer.added_tokens_decoder.values())
    except NotImplementedError:  # Mistral's own has none.
        return []


def _without_swallowed_spaces(text: str, added: Iterable[Any]) -> str:
    """Some tokens, such as RoBERTa's mask, take in all the spaces on one side, however many pieces those fill."""
    for token in added:
        if token.lstrip:
            *before, last = text.split(token.content)
            text = token.content.join([*(part.rstrip(_SPACES) for part in before), last])
        if token.rstrip:
            first, *after = text.split(token.content)
            text = token.content.join([first, *(part.lstrip(_SPACES) for part in after)])
    return text


def _least_tokens(text: str, to_ids: Callable[[str], list[int]]) -> Iterator[int]:
    """What each piece adds to the characters before it. So counted, a word that is cut in two is not counted twice."""
    for start in range(0, len(text), PIECE):
        before = text[max(0, start - _OVERLAP) : start]
        added = len(to_ids(before + text[start : start + PIECE])) - len(to_ids(before))
        yield added - _DOUBT if added else 0


def parts_of(text: str, tokenizer: Any, mask_id: int | None = None) -> list[Part]:
    """The whole text, cut at its masks and at what transformers' tokenizer does not know or drops."""
    parts, done = [], 0
    for start, end, kind in sorted([*_masks_and_unknown(text, tokenizer, mask_id), *_dropped(text, tokenizer)]):
        marked = text[max(start, done) : end].lstrip()  # Places can overlap, and take in the spaces around them.
        if marked:
            start, marked = end - len(marked), marked.rstrip()
            parts += [Part("text", text[done:start]), Part(kind, marked)]
            done = start + len(marked)
    return [part for part in (*parts, Part("text", text[done:])) if part.text]


def _masks_and_unknown(text: str, tokenizer: Any, mask_id: int | None) -> Iterator[tuple[int, int, Kind]]:
    unknown_id = tokenizer.unk_token_id
    for token, (start, end) in _spans(text, tokenizer):
        if token == mask_id:
            yield start, end, "mask"
        elif token == unknown_id and text[start:end].strip() != tokenizer.unk_token:
            yield start, end, "unread"


def _dropped(text: str, tokenizer: Any) -> Iterator[tuple[int, int, Kind]]:
    """By trying each character, since the tokens' places are wrong after one that BPE has dropped."""
    alphabet = islice(dict.fromkeys(unicodedata.normalize("NFC", text)), _ALPHABET)
    lost = "".join(one for one in alphabet if not tokenizer.decode(_ids(one, tokenizer)).strip())
    for run in re.finditer(f"[{re.escape(lost)}]+", text) if lost else ():
        if seen := [one for one in dict.fromkeys(run[0]) if not unicodedata.category(one).startswith(_UNSEEN)]:
            yield run.start() + run[0].index(seen[0]), run.start() + max(map(run[0].rindex, seen)) + 1, "unread"


def _spans(text: str, tokenizer: Any) -> list[tuple[int, tuple[int, int]]]:
    """Each token with its place in the text. A tokenizer that is written in Python tells only its word's."""
    if tokenizer.is_fast:
        encoded = tokenizer(text, add_special_tokens=False, return_offsets_mapping=True)
        return list(zip(encoded["input_ids"], encoded["offset_mapping"], strict=True))
    words = re.finditer("|".join([*map(re.escape, tokenizer.all_special_tokens), _WORD]), text)
    return [(token, word.span()) for word in words for token in _ids(word[0], tokenizer)]


def _ids(text: str, tokenizer: Any) -> list[int]:
    return list(tokenizer(text, add_special_tokens=False)["input_ids"])
