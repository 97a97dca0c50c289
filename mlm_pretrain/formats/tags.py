"""Words with tags: the sentence that the words spell, and the entities that the tags do."""

import re
from collections.abc import Sequence

from mlm_pretrain.formats.columns import mostly

Span = tuple[int, int]  # of characters, without the last
Entity = tuple[str, int, int]  # its type, its first word and its last

TAG = re.compile(r"(?i)O|(?P<letter>[BIESLUM])(?:[-_](?P<type>.+))?|(?P<type_first>\w{3,})-(?P<letter_last>[BI])")
CHINESE = re.compile("[\u3000-\u9fff\uff00-\uff0f\uff1a-\uff20\uff5b-\uff9f]")
ERNIE_SPACE = "\x02"  # stands between the words in ERNIE's files
PLAIN_TAG = re.compile("[Oo]|(?:[bi]|[BIESLUM])[-_].+")  # Nothing else looks so.
_AS_IOBES = {"L": "E", "U": "S", "M": "I"}  # BILOU and BMES have other letters for the same.


def spelled(words: Sequence[str]) -> tuple[str, list[Span]]:
    """The sentence, and each word's place in it. Chinese has no spaces, also between the letters of a Latin word."""
    by_character = all(len(word) == 1 for word in words) and any(map(CHINESE.match, words))
    text, places = "", []
    for word in words:
        if text and not (by_character or CHINESE.match(text[-1]) or CHINESE.match(word)):
            text += " "
        places.append((len(text), len(text) + len(word)))
        text += word
    return text, places


def are_tags(values: Sequence[str]) -> bool:
    """No column of classes is so full of `O`, or of B- and I-."""
    are_segments = {"B", "E"} <= set(values) <= set("BMIES")
    is_mostly_tags = mostly(values, PLAIN_TAG.fullmatch, 0.21) and mostly(values, TAG.fullmatch, 0.7)
    return is_mostly_tags or are_segments or mostly(values, ("O", "o").__contains__, 0.31)


def continued(tag: str) -> str:
    """The tag of what goes on from a word with this one."""
    return tag if tag == "O" else f"I{tag[1:]}"


def entities(tags: Sequence[str]) -> set[Entity]:
    """As conlleval and seqeval read them. An inside tag with nothing to continue begins one, as a bare type does."""
    found: list[Entity] = []
    open_type = None
    for place, tag in enumerate(tags):
        letter, kind = "I", tag
        if parts := TAG.fullmatch(tag):
            letter = (parts["letter"] or parts["letter_last"] or "O").upper()
            letter, kind = _AS_IOBES.get(letter, letter), parts["type"] or parts["type_first"] or ""
        if letter in "IE" and kind == open_type:
            found[-1] = kind, found[-1][1], place
        elif letter != "O":
            found.append((kind, place, place))
        open_type = kind if letter in "BI" else None
    return set(found)
