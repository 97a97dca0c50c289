"""Train a new WordPiece tokenizer."""

from collections import Counter
from collections.abc import Iterable

from tokenizers import trainers

from mlm_pretrain.common import UserError
from mlm_pretrain.text.tokenizer import Tokenizer, wordpiece

SPECIAL_TOKENS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"]
ALPHABET_SHARE = 0.9  # Rare characters must leave some of a small vocabulary for words.


def train_tokenizer(texts: Iterable[str], vocab_size: int, lowercase: bool = False) -> Tokenizer:
    """Learn at most `vocab_size` tokens from `texts`, which are held in memory. The same texts give the same ids."""
    sample = list(texts)
    backend = wordpiece({}, lowercase)
    characters: Counter[str] = Counter()
    for text in sample:
        characters.update(backend.normalizer.normalize_str(text))

    alphabet: list[str] = []
    continuations: list[str] = []
    for character, _ in sorted(characters.items(), key=lambda item: (-item[1], item[0])):
        if len(SPECIAL_TOKENS) + len(alphabet) + len(continuations) + 2 > ALPHABET_SHARE * vocab_size:
            break
        if not character.isspace():
            alphabet.append(character)
            if len(backend.pre_tokenizer.pre_tokenize_str(backend.normalizer.normalize_str("a" + character))) == 1:
                continuations.append("##" + character)
    if not alphabet:
        raise UserError(
            f"cannot train a vocabulary of {vocab_size} tokens: it needs some text, and room for its letters."
        )

    # The trainer numbers continuations in hash order and breaks ties by number. Naming them first fixes the result.
    trainer = trainers.WordPieceTrainer(
        vocab_size=vocab_size,
        special_tokens=SPECIAL_TOKENS + continuations,
        initial_alphabet=alphabet,
        limit_alphabet=len(alphabet),
        show_progress=False,
    )
    backend.train_from_iterator(sample, trainer)
    return Tokenizer(wordpiece(backend.get_vocab(), lowercase), name="the new tokenizer")
