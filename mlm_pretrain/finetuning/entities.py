"""The entities that a sentence's tags spell, as conlleval and seqeval read them."""

import re
from collections.abc import Sequence

TAG = re.compile(r"O|[BIESLUM](-.+)?")

_AS_IOBES = {"L": "E", "U": "S", "M": "I"}  # BILOU and BMES have other letters for the same.


def entities(tags: Sequence[str]) -> set[tuple[str, int, int]]:
    """The type, first word and last word of each. An inside tag with nothing to continue begins an entity."""
    found: list[tuple[str, int, int]] = []
    open_type = None
    for place, tag in enumerate(tags):
        letter, kind = _AS_IOBES.get(tag[0], tag[0]), tag[2:]
        if letter in "IE" and kind == open_type:
            found[-1] = kind, found[-1][1], place
        elif letter != "O":
            found.append((kind, place, place))
        open_type = kind if letter in "BI" else None
    return set(found)
