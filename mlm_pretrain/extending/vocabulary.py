"""Add words to a tokenizer, so that each is found where it stands alone and all other text keeps its ids."""

import json
import re
from collections.abc import Iterable
from typing import Any, NamedTuple, cast

import tokenizers
from tokenizers import AddedToken, models, pre_tokenizers

from mlm_pretrain.text.tokenizer import Tokenizer

HAN = "\u3400-\u9fff\uf900-\ufaff\U00020000-\U000323af"
UNSPACED = f"{HAN}\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3040-\u30ff"  # and Thai, Lao, Burmese, Khmer and kana
_UNSPACED_END = re.compile(f"^[{UNSPACED}]|[{UNSPACED}]$")
_BYTES = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)

Description = dict[str, Any]  # a tokenizer.json


class Extension(NamedTuple):
    backend: tokenizers.Tokenizer
    words: list[str]  # those that were added
    pieces: dict[int, list[int]]  # each new id, and the old ids that it replaces


def pieces_of(tokenizer: Tokenizer, word: str) -> list[int]:
    """Its ids in the middle of a sentence."""
    return tokenizer.plain.encode(word if _UNSPACED_END.match(word) else f" {word}").ids


def new_words(tokenizer: Tokenizer, words: Iterable[str]) -> list[str]:
    """Those that are not one token yet, each in one of the spellings that the tokenizer cannot tell apart."""
    found: dict[str, str] = {}
    lowercase, byte_level = tokenizer.lowercase, _is_byte_level(tokenizer)
    for word in (word.lower() if lowercase else word for word in words):
        pieces = pieces_of(tokenizer, word)
        # An added token that is spelled like an old piece would get that piece's id.
        is_free = tokenizer.backend.token_to_id(word) is None or (byte_level and _is_plain(word))
        if is_free and (len(pieces) > 1 or pieces == [tokenizer.unk_id]):
            found.setdefault(_normal(tokenizer, word), word)
    return list(found.values())


def with_words(tokenizer: Tokenizer, words: Iterable[str]) -> Extension:
    words, description = new_words(tokenizer, words), json.loads(tokenizer.backend.to_str())
    pieces: dict[int, list[int]] = {}
    whole = _look_up_whole(tokenizer, description, words)
    for token in (token for forms in whole.values() for token in forms):
        number = description["model"]["vocab"][token] = tokenizer.vocab_size + len(pieces)
        pieces[number] = [piece.id for piece in tokenizer.backend.model.tokenize(token)]

    others = (word for word in words if word not in whole and tokenizer.backend.token_to_id(word) is None)
    added = {word: _as_added(tokenizer, word) for word in others}
    _mend_decoder(tokenizer, description, list(added.values()))
    backend = tokenizers.Tokenizer.from_str(json.dumps(description))
    backend.add_tokens(list(added.values()))
    pieces |= {cast(int, backend.token_to_id(word)): _replaced(tokenizer, token) for word, token in added.items()}
    return Extension(backend, [word for word in words if word in whole or word in added], pieces)


def _look_up_whole(tokenizer: Tokenizer, description: Description, words: list[str]) -> dict[str, list[str]]:
    """Have a byte-level BPE look a word up before it merges. Return the tokens that each word needs for that.

    An added token would drop the space before it, or leave that a token. These keep it, as the model's own words do.
    """
    model = description["model"]
    if model["type"] != "BPE" or not _is_byte_level(tokenizer):
        return {}
    whole = {}
    for word in filter(_is_plain, words):
        spaced, bare = (_as_bytes(space + _normal(tokenizer, word)) for space in (" ", ""))
        if spaced not in model["vocab"] and _split(tokenizer, f" {word}") == [spaced]:
            whole[word] = [spaced] if bare in model["vocab"] else [spaced, bare]
    if not whole or (not model.get("ignore_merges") and _has_unmerged_word(tokenizer)):
        return {}
    model["ignore_merges"] = True
    model["vocab"] |= {token["content"]: token["id"] for token in description["added_tokens"]}  # Or they would move.
    return whole


def _has_unmerged_word(tokenizer: Tokenizer) -> bool:
    """Whether the vocabulary has a word that its merges never make, so that a look-up would change its ids."""
    backend, model, added = tokenizer.backend, tokenizer.backend.model, tokenizer.backend.get_added_tokens_decoder()
    return any(
        _split(tokenizer, backend.decode([number])) == [token]
        for token, number in backend.get_vocab().items()
        if number not in added and len(model.tokenize(token)) > 1
    )


def _as_added(tokenizer: Tokenizer, word: str) -> AddedToken:
    if _UNSPACED_END.search(word):
        # Nothing marks where such a word ends, unless it has letters too and BERT sets its characters apart.
        is_mixed = not re.fullmatch(f"[{UNSPACED}]+", word)
        is_set_apart = is_mixed and _normal(tokenizer, word).strip() != _normal(tokenizer, word)
        return AddedToken(word, single_word=is_set_apart, normalized=is_mixed and not _marks_starts(tokenizer))
    if _marks_starts(tokenizer):
        return AddedToken(word, single_word=True, lstrip=True, rstrip=True, normalized=False)
    # A model that writes text must not lose the white space before a word.
    writes_bytes = _is_byte_level(tokenizer) and "mask_token" not in tokenizer.ids_by_role
    keeps_space = writes_bytes or isinstance(tokenizer.backend.model, models.WordPiece)
    return AddedToken(word, single_word=True, lstrip=not keeps_space, normalized=True)


def _replaced(tokenizer: Tokenizer, token: AddedToken) -> list[int]:
    """bert-base-chinese knows `iphone` and not `iPhone`, for which that is a better start than the unknown token."""
    space = " " * (token.lstrip and not token.rstrip)
    spellings = [tokenizer.plain.encode(space + word).ids for word in (token.content, token.content.lower())]
    return min(spellings, key=lambda ids: tokenizer.unk_id in ids)


def _mend_decoder(tokenizer: Tokenizer, description: Description, added: list[AddedToken]) -> None:
    """A decoder gives back no space that an added token took, and a byte-level one reads its ö as a byte."""
    decoder, steps = description["decoder"], []
    spellings = {(_normal(tokenizer, one.content) if one.normalized else one.content): one for one in added}
    if spaced := "|".join(re.escape(text) for text, token in spellings.items() if token.lstrip):
        steps.append(_replacing(rf"\A(?=(?:{spaced})\z)", "▁" if "▁" in str(decoder) else " "))
    if _is_byte_level(tokenizer):
        misread = [text for text, token in spellings.items() if not token.lstrip and re.search("[\xa1-\u0143]", text)]
        steps += [_replacing(rf"\A{re.escape(text)}\z", _as_bytes(text)) for text in misread]
    if steps and decoder:
        description["decoder"] = {"type": "Sequence", "decoders": [*steps, decoder]}


def _replacing(pattern: str, content: str) -> Description:
    return {"type": "Replace", "pattern": {"Regex": pattern}, "content": content}


def _is_plain(word: str) -> bool:
    """Letters alone, of a script whose words a byte-level tokenizer keeps in one piece."""
    return word.isalpha() and all(letter.lower() != letter.upper() for letter in word)


def _is_byte_level(tokenizer: Tokenizer) -> bool:
    return _split(tokenizer, " a") == ["Ġa"]


def _marks_starts(tokenizer: Tokenizer) -> bool:
    """Llama 2's normalizer puts a ▁ before every stretch of text, and so before what follows an added token."""
    return _normal(tokenizer, "a").startswith("▁")


def _normal(tokenizer: Tokenizer, text: str) -> str:
    return tokenizer.backend.normalizer.normalize_str(text) if tokenizer.backend.normalizer else text


def _split(tokenizer: Tokenizer, text: str) -> list[str]:
    splitter = tokenizer.backend.pre_tokenizer
    return [piece for piece, _ in splitter.pre_tokenize_str(text)] if splitter else [text]


def _as_bytes(text: str) -> str:
    return _BYTES.pre_tokenize_str(text)[0][0]
