"""From each kind of vocabulary file to a `tokenizers.Tokenizer`."""

import re
from collections.abc import Mapping
from pathlib import Path

import tokenizers
from tokenizers import AddedToken, decoders, models, normalizers, pre_tokenizers, processors


def wordpiece(vocabulary: dict[str, int], lowercase: bool, unknown: str = "[UNK]") -> tokenizers.Tokenizer:
    """BERT's pipeline around a vocabulary."""
    backend = tokenizers.Tokenizer(models.WordPiece(vocabulary, unk_token=unknown))
    backend.normalizer = normalizers.BertNormalizer(lowercase=lowercase)
    backend.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    backend.decoder = decoders.WordPiece()
    if "[SEP]" in vocabulary and "[CLS]" in vocabulary:
        ends = ("[SEP]", vocabulary["[SEP]"]), ("[CLS]", vocabulary["[CLS]"])
        backend.post_processor = processors.BertProcessing(*ends)
    return backend


def from_lines(file: Path, unknown_names: list[str]) -> tokenizers.Tokenizer:
    # Only a line feed ends a line: a token may hold a carriage return, and U+2028 is one of bert-base-chinese.
    text = file.read_bytes().decode("utf-8-sig")
    end = "\n" if "\n" in text else "\r"
    tokens = [line.rstrip(" \t\r") or line.rstrip("\r") for line in text.removesuffix(end).split(end)]
    vocabulary = {token: number for number, token in enumerate(tokens)}
    unknown = next((name for name in unknown_names if name in vocabulary), "[UNK]")
    # Google's folders do not say whether they are cased, but their vocabularies show it.
    cased = any(re.fullmatch("[A-Z][a-z]+", token) for token in tokens)
    return wordpiece(vocabulary, not cased, unknown)


def from_merges(vocabulary: Path, prefix_space: bool) -> tokenizers.Tokenizer:
    backend = tokenizers.Tokenizer(models.BPE.from_file(str(vocabulary), str(vocabulary.with_name("merges.txt"))))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=prefix_space)
    backend.decoder = decoders.ByteLevel()
    end, start = backend.token_to_id("</s>"), backend.token_to_id("<s>")
    if end is not None and start is not None:
        ends = ("</s>", end), ("<s>", start)
        backend.post_processor = processors.RobertaProcessing(*ends, add_prefix_space=prefix_space)
    return backend


def from_sentencepiece(file: Path, class_name: str, roles: Mapping[str, str]) -> tokenizers.Tokenizer:
    """The vocabulary and the table of characters. The rest of the pipeline is the class's."""
    from sentencepiece.sentencepiece_model_pb2 import ModelProto  # type: ignore[attr-defined]

    proto = ModelProto.FromString(file.read_bytes())
    if proto.trainer_spec.model_type != proto.trainer_spec.UNIGRAM or not proto.pieces:
        raise ValueError("it is no unigram model, and of SentencePiece's only those are read without a tokenizer.json")
    pieces = [(piece.piece, piece.score) for piece in proto.pieces]
    unknown = proto.trainer_spec.unk_id
    pad, unk, mask, bos, eos = ((roles[f"{role}_token"], 0.0) for role in ("pad", "unk", "mask", "bos", "eos"))
    if class_name == "XLMRoberta":  # fairseq put its own tokens first.
        pieces, unknown = [bos, pad, eos, unk, *pieces[3:], mask], 3
    elif class_name == "Camembert":
        first = [("<s>NOTUSED", 0.0), pad, ("</s>NOTUSED", 0.0), unk, ("<unk>NOTUSED", -100.0)]
        pieces, unknown = [*first, *pieces[1:], mask], 3
    backend = tokenizers.Tokenizer(models.Unigram(pieces, unknown, byte_fallback=False))
    if table := proto.normalizer_spec.precompiled_charsmap:
        backend.normalizer = normalizers.Precompiled(table)
    backend.decoder = decoders.Metaspace()
    controls = [piece.piece for piece in proto.pieces if piece.type == piece.CONTROL]
    backend.add_special_tokens([AddedToken(token, normalized=False) for token in controls])
    return backend
