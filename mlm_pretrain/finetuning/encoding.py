"""From examples to token ids. A text is cut into tokens whole, as transformers' pipeline will cut it."""

import bisect
import itertools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from mlm_pretrain.formats.tags import continued
from mlm_pretrain.tasks.examples import Example
from mlm_pretrain.tasks.scores import Chances


class Record(NamedTuple):
    ids: list[int]
    labels: Sequence[str]  # of the text, or one for each of `places`
    places: Sequence[int] = ()  # of the tokens that carry a tag
    words: Sequence[int | None] = ()  # For each word, which of `places` has its tag. A tokenizer drops some words.
    segments: Sequence[int] = ()  # of a pair, if the model tells its two texts apart by them
    cut: bool = False
    chances: Chances | None = None  # of each class, which are then learned instead of the labels


def encode(examples: Sequence[Example], tokenizer: Any) -> list[list[Record]]:
    """Each example's records. A text that is too long loses its end, and a sentence becomes several records."""
    if examples[0].words:
        return [[*_sentence(example, tokenizer)] for example in examples]
    batch = tokenizer(*map(list, zip(*(example.texts for example in examples), strict=True)), truncation=True)
    segments = batch.get("token_type_ids", [()] * len(examples))
    return [
        [Record(encoding.ids, example.labels, segments=its, cut=bool(encoding.overflowing))]
        for example, encoding, its in zip(examples, batch.encodings, segments, strict=True)
    ]


def _sentence(example: Example, tokenizer: Any) -> Iterator[Record]:
    (text,), words = example.texts, example.words
    starts = [start for start, _ in tokenizer(text, add_special_tokens=False, verbose=False).encodings[0].offsets]
    edges = [0, *(bisect.bisect_left(starts, end) for _, end in words)]
    room = tokenizer.model_max_length - tokenizer.num_special_tokens_to_add()
    for part in pack([after - before for before, after in itertools.pairwise(edges)], room):
        offset = words[part.start][0] if part.start else 0
        (encoding,) = tokenizer(text[offset : words[part.stop - 1][1]], truncation=True).encodings
        places = [range(start - offset, end - offset) for start, end in words[part]]
        yield _tagged(encoding, places, example.labels[part])


def _tagged(encoding: Any, words: Sequence[range], tags: Sequence[str]) -> Record:
    """The pipeline asks the first piece of all that it takes for a word: also after a hyphen, and a space by itself."""
    spaces = {place for place, token in enumerate(encoding.tokens[:-1]) if token in ("Ġ", "▁")}
    by_token: dict[int, str] = {}
    firsts, owners = [], encoding.word_ids
    for characters, tag in zip(words, tags, strict=True):
        # The space that is put before a text has the place of its first character.
        tokens = [token + (token in spaces) for token in map(encoding.char_to_token, characters) if token is not None]
        firsts.append(first := tokens[0] if tokens else None)
        for token in tokens:
            if token - 1 in spaces:
                by_token.setdefault(token - 1, tag if tag == continued(tag) else "O")
            if token == first or owners[token] != owners[token - 1]:
                by_token.setdefault(token, tag if token == first else continued(tag))
    number_of: dict[int | None, int] = {token: number for number, token in enumerate(by_token)}
    return Record(encoding.ids, [*by_token.values()], [*by_token], [*map(number_of.get, firsts)])


def pipeline_joins(example: Example, tokenizer: Any) -> bool:
    """Whether the pipeline takes the word at an entity's start, or after its end, for a piece of the one before."""
    (text,), tags = example.texts, example.labels
    edges = [start for n, (start, _) in enumerate(example.words) if n and tags[n] != continued(tags[n - 1])]
    if not getattr(tokenizer.backend_tokenizer.model, "continuing_subword_prefix", None):
        return any(text[start - 1] != " " for start in edges)
    (encoding,) = tokenizer(text, verbose=False).encodings
    pieces = zip(encoding.tokens, encoding.offsets, strict=True)
    return any(
        start in edges and len(token) != end - start and token != tokenizer.unk_token for token, (start, end) in pieces
    )


def pack(sizes: Sequence[int], room: int) -> Iterator[slice]:
    """Runs of items that fit in `room`. One that is too large is a run by itself."""
    start, used = 0, 0
    for place, size in enumerate(sizes):
        if used and used + size > room:
            yield slice(start, place)
            start, used = place, 0
        used += size
    yield slice(start, len(sizes))
