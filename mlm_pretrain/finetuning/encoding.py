"""From examples to token ids. A word's tag is on its first piece."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from mlm_pretrain.finetuning.examples import Example


class Record(NamedTuple):
    ids: list[int]
    places: list[int]  # of the tokens that carry a label; a text's label counts as its first token's
    labels: Sequence[str]
    cut: bool = False


def encode(examples: Sequence[Example], tokenizer: Any, *, tagging: bool) -> list[list[Record]]:
    """Each example's records. A text that is too long loses its end, and a sentence becomes several records."""
    if tagging:
        return [[*_sentence(example, tokenizer)] for example in examples]
    encodings = tokenizer([example.texts[0] for example in examples], truncation=True).encodings
    return [
        [Record(encoding.ids, [0], example.labels, cut=bool(encoding.overflowing))]
        for example, encoding in zip(examples, encodings, strict=True)
    ]


def _sentence(example: Example, tokenizer: Any) -> Iterator[Record]:
    owners = tokenizer(list(example.texts), is_split_into_words=True, add_special_tokens=False).word_ids()
    sizes = np.bincount(np.array(owners, dtype=int), minlength=len(example.texts))
    # A tokenizer drops some words altogether, such as a zero-width space, and their tags need a place too.
    stand_in = tokenizer.unk_token or tokenizer.pad_token
    words = [word if size else stand_in for word, size in zip(example.texts, sizes, strict=True)]
    room = tokenizer.model_max_length - tokenizer.num_special_tokens_to_add()
    for part in pack(sizes.clip(min=1).tolist(), room):
        encoding = tokenizer(words[part], is_split_into_words=True, truncation=True)
        places = [encoding.word_to_tokens(number).start for number in range(part.stop - part.start)]
        yield Record(encoding["input_ids"], places, example.labels[part])


def pack(sizes: Sequence[int], room: int) -> Iterator[slice]:
    """Runs of items that fit in `room`. One that is too large is a run by itself."""
    start, used = 0, 0
    for place, size in enumerate(sizes):
        if used and used + size > room:
            yield slice(start, place)
            start, used = place, 0
        used += size
    yield slice(start, len(sizes))
