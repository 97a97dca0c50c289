"""What each of transformers' tokenizer classes does to a text.

A named class takes only the vocabulary from `tokenizer.json`, and builds the rest anew from `tokenizer_config.json`.
"""

import json
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import tokenizers
from tokenizers import Regex, models
from tokenizers import normalizers as norm
from tokenizers import pre_tokenizers as pre

Settings = Mapping[str, Any]
Steps = tuple[list[Any], list[Any]]  # normalizers, and pre-tokenizers

GENERIC = "PreTrainedTokenizerFast"  # It takes tokenizer.json as it is, in transformers 4 and 5.


@dataclass(frozen=True)
class TokenizerClass:
    name: str
    model: type
    steps: Callable[[Settings, list[Any]], Steps]  # from the options, and SentencePiece's own normalizer if any
    options: Settings  # with their defaults
    roles: Mapping[str, str]
    pair: str | None = None  # how it frames two texts, if it is for masked models
    model_options: Settings = field(default_factory=dict)
    token_types: bool = False
    saved_by_name: bool = True  # or else as the generic class

    def options_in(self, settings: Settings) -> dict[str, Any]:
        return {key: value if settings.get(key) is None else settings[key] for key, value in self.options.items()}

    def rebuild(self, backend: tokenizers.Tokenizer, settings: Settings) -> None:
        """Parts that are as the class has them stay untouched."""
        normalizers, pre_tokenizers = self._steps_for(backend, settings)
        if _described(normalizers) != _described(steps_of(backend.normalizer)):
            backend.normalizer = _joined(norm.Sequence, normalizers)
        if _described(pre_tokenizers) != _described(steps_of(backend.pre_tokenizer)):
            backend.pre_tokenizer = _joined(pre.Sequence, pre_tokenizers)
        for key, value in self._other_model_options(backend).items():
            setattr(backend.model, key, value)
        if self.model is models.Unigram and b'"byte_fallback":true' in (state := backend.model.__getstate__()):
            values = json.loads(state)
            backend.model = models.Unigram([*map(tuple, values["vocab"])], values["unk_id"], byte_fallback=False)

    def reproduces(self, backend: tokenizers.Tokenizer, settings: Settings) -> bool:
        if not isinstance(backend.model, self.model) or self._other_model_options(backend):
            return False
        own = steps_of(backend.normalizer), steps_of(backend.pre_tokenizer)
        return [*map(_described, own)] == [*map(_described, self._steps_for(backend, settings))]

    def _steps_for(self, backend: tokenizers.Tokenizer, settings: Settings) -> Steps:
        precompiled = [step for step in steps_of(backend.normalizer) if isinstance(step, norm.Precompiled)]
        return self.steps(self.options_in(settings), precompiled[:1])

    def _other_model_options(self, backend: tokenizers.Tokenizer) -> dict[str, Any]:
        return {k: v for k, v in self.model_options.items() if (getattr(backend.model, k) or None) != (v or None)}


def steps_of(stage: Any) -> list[Any]:
    if isinstance(stage, norm.Sequence | pre.Sequence):
        return [step for part in list(stage) for step in steps_of(part)]  # type: ignore[call-overload]
    return [] if stage is None else [stage]


def _joined(sequence: Any, steps: list[Any]) -> Any:
    return sequence(steps) if len(steps) > 1 else next(iter(steps), None)


def _described(steps: list[Any]) -> list[Any]:
    return [json.loads(step.__getstate__()) | {"trim_offsets": None} for step in steps]  # That moves no id.


def _bert(options: Settings, _: list[Any]) -> Steps:
    chinese, accents, lower = (options[key] for key in ("tokenize_chinese_chars", "strip_accents", "do_lower_case"))
    return [norm.BertNormalizer(options.get("clean_text", True), chinese, accents, lower)], [pre.BertPreTokenizer()]


def _bytes(options: Settings, _: list[Any]) -> Steps:
    return [], [pre.ByteLevel(add_prefix_space=options["add_prefix_space"])]


def _neox(options: Settings, _: list[Any]) -> Steps:
    return [norm.NFC()], _bytes(options, [])[1]


def _qwen2(options: Settings, _: list[Any]) -> Steps:
    words = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+"
    split = pre.Split(Regex(words + r"|\s+(?!\S)|\s+"), "isolated")
    return [norm.NFC()], [split, pre.ByteLevel(add_prefix_space=options["add_prefix_space"], use_regex=False)]


def _llama(options: Settings, _: list[Any]) -> Steps:
    scheme = ("always" if options["legacy"] else "first") if options["add_prefix_space"] else "never"
    return [], [pre.Metaspace(prepend_scheme=scheme, split=False)]


def _metaspace(options: Settings, otherwise: str = "never") -> Any:
    return pre.Metaspace(prepend_scheme="always" if options["add_prefix_space"] else otherwise)


def _xlm_roberta(options: Settings, precompiled: list[Any]) -> Steps:
    return precompiled, [pre.WhitespaceSplit(), _metaspace(options)]


def _albert(options: Settings, precompiled: list[Any]) -> Steps:
    steps: list[Any] = [norm.Replace("``", '"'), norm.Replace("''", '"')]
    steps += [] if options["keep_accents"] else [norm.NFKD(), norm.StripAccents()]
    steps += [norm.Lowercase()] if options["do_lower_case"] else []
    return steps + precompiled, [pre.WhitespaceSplit(), _metaspace(options)]


def _rembert(options: Settings, precompiled: list[Any]) -> Steps:
    steps = _albert(options, precompiled)[0]
    return [*steps[:2], norm.Replace(Regex(" {2,}"), " "), *steps[2:]], [_metaspace(options)]


def _big_bird(options: Settings, _: list[Any]) -> Steps:
    return [norm.Replace(Regex(r" +\z"), ""), norm.Replace(Regex(" {2,}"), "▁")], [_metaspace(options)]


def _deberta_v2(options: Settings, precompiled: list[Any]) -> Steps:
    steps: list[Any] = [norm.Lowercase()] if options["do_lower_case"] else []
    if precompiled:
        steps += [*precompiled, norm.Strip(left=False), norm.Replace(Regex(" {2,}"), " ")]
    else:
        steps += [norm.Replace(Regex(r"\s{2,}|[\n\r\t]"), " "), norm.NFC(), norm.Strip(left=False)]
    return steps, [*([pre.Punctuation("isolated")] if options["split_by_punct"] else []), _metaspace(options, "first")]


def _roles(tokens: str) -> dict[str, str]:
    roles = ("pad_token", "unk_token", "cls_token", "sep_token", "mask_token", "bos_token", "eos_token")
    return dict(zip(roles, tokens.split(), strict=False))


_ONE_SEP, _TWO_SEPS = "{cls} $A {sep} $B:1 {sep}:1", "{cls} $A {sep} {sep} $B {sep}"
_SQUARE, _ANGLED = _roles("[PAD] [UNK] [CLS] [SEP] [MASK] [CLS] [SEP]"), _roles("<pad> <unk> <s> </s> <mask> <s> </s>")
_END_OF_TEXT = dict.fromkeys(("unk_token", "bos_token", "eos_token"), "<|endoftext|>")
_CASING = {"do_lower_case": True, "tokenize_chinese_chars": True, "strip_accents": None}
_SPACE, _NO_SPACE = {"add_prefix_space": True}, {"add_prefix_space": False}
_WORDPIECE = {"continuing_subword_prefix": "##", "max_input_chars_per_word": 100}
_BPE = {"dropout": None, "ignore_merges": False, "continuing_subword_prefix": "", "end_of_word_suffix": ""}

BERT = TokenizerClass("Bert", models.WordPiece, _bert, _CASING, _SQUARE, _ONE_SEP, _WORDPIECE, token_types=True)
_GPT2 = TokenizerClass("GPT2", models.BPE, _bytes, _NO_SPACE, _END_OF_TEXT, None, _BPE, saved_by_name=False)
_ROBERTA = replace(_GPT2, name="Roberta", roles=_ANGLED, pair=_TWO_SEPS)
_XLM_R = TokenizerClass("XLMRoberta", models.Unigram, _xlm_roberta, _SPACE, _ANGLED, _TWO_SEPS, saved_by_name=False)
_ALBERT = TokenizerClass(
    "Albert",
    models.Unigram,
    _albert,
    _SPACE | {"do_lower_case": True, "keep_accents": False},
    _SQUARE | _roles("<pad> <unk>"),
    _ONE_SEP,
    token_types=True,
)
_CLASSES = [
    BERT,
    replace(BERT, name="DistilBert", token_types=False),
    replace(BERT, name="MPNet", roles=_ANGLED | {"unk_token": "[UNK]"}, pair=_TWO_SEPS, token_types=False),
    replace(
        BERT, name="Funnel", options=_CASING | {"clean_text": True}, roles=_ANGLED | _roles("<pad> <unk> <cls> <sep>")
    ),
    _GPT2,
    replace(_GPT2, name="GPTNeoX", steps=_neox),
    replace(_GPT2, name="Qwen2", steps=_qwen2),
    replace(
        _GPT2,
        name="Llama",
        roles={},
        steps=_llama,
        options=_SPACE | {"legacy": False},
        model_options=_BPE | {"byte_fallback": True},
    ),
    _ROBERTA,
    replace(_ROBERTA, name="Deberta", roles=_SQUARE, token_types=True),
    _XLM_R,
    replace(_XLM_R, name="Camembert"),
    _ALBERT,
    replace(_ALBERT, name="RemBert", steps=_rembert, options=_SPACE | {"do_lower_case": False, "keep_accents": True}),
    replace(
        _ALBERT,
        name="BigBird",
        steps=_big_bird,
        options=_SPACE,
        roles=_roles("<pad> <unk> [CLS] [SEP] [MASK] <s> </s>"),
    ),
    replace(
        _ALBERT,
        name="DebertaV2",
        steps=_deberta_v2,
        options=_SPACE | {"do_lower_case": False, "split_by_punct": False},
        roles=_SQUARE,
    ),
]


def _key(name: str) -> str:
    """The same for a class and the model type that it is named after."""
    return re.sub(r"Tokenizer(Fast)?$|[-_]", "", name).lower()


_BY_NAME = {_key(one.name): one for one in _CLASSES}
_BY_NAME |= {
    _key(alias): one
    for one, aliases in (
        (BERT, "ConvBert Electra Ernie LayoutLM Lxmert MegatronBert MobileBert NomicBert SqueezeBert"),
        (_ROBERTA, "Bart Data2VecText IBert Longformer Mra Mvp RobertaPreLayerNorm"),
        (_XLM_R, "Gte JinaEmbeddingsV3 Xmod"),
        (_ALBERT, "FNet Yoso"),
    )
    for alias in aliases.split()
}
_GENERIC_NAMES = {*map(_key, (GENERIC, "TokenizersBackend", "PythonBackend"))}
# For these models transformers takes tokenizer.json as it is, whatever class the folder names.
_GENERIC_MODELS = {*map(_key, ("ModernBert", "Nystromformer", "XLMRobertaXL"))}
# These cut text with code of their own, which no tokenizer.json can describe.
_IN_PYTHON = re.compile(
    "bartpho|bertgeneration|bertjapanese|bertlegacy|bertweet|biogpt|byt5|canine|cpm|cpmant|ctrl|esm|flaubert|fsmt"
    "|gptneoxjapanese|gptsw3|perceiver|phobert|prophetnet|rocbert|roformer|tapas|xlm"
)


def named(name: str | None) -> TokenizerClass | None:
    """By the name of a class, or by a model type."""
    return _BY_NAME.get(_key(name or ""))


def is_generic(name: str | None, model_type: str | None) -> bool:
    return _key(name or "") in _GENERIC_NAMES or _key(model_type or "") in _GENERIC_MODELS


def is_python(name: str | None) -> bool:
    return bool(_IN_PYTHON.fullmatch(_key(name or "").replace("tokenizer", "")))
