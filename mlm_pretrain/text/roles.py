"""Which tokens are special, by what a `tokenizer_config.json` says."""

from typing import Any

from mlm_pretrain.text import classes
from mlm_pretrain.text.classes import Settings

USUAL_NAMES = {
    "pad_token": ("[PAD]", "<pad>"),
    "unk_token": ("[UNK]", "<unk>", "<|endoftext|>"),
    "cls_token": ("[CLS]", "<s>"),
    "sep_token": ("[SEP]", "</s>"),
    "mask_token": ("[MASK]", "<mask>"),
    "bos_token": ("[CLS]", "<s>", "<|endoftext|>"),  # Last, since RoBERTa has it too, as an unused leftover.
    "eos_token": ("[SEP]", "</s>", "<|endoftext|>"),
}


def names_for(role: str, settings: Settings) -> list[str]:
    """What the token may be called, with the likeliest first."""
    kind = classes.named(settings.get("tokenizer_class"))
    names = [_content(settings.get(role)), kind and kind.roles.get(role), *USUAL_NAMES[role]]
    return list(dict.fromkeys(name for name in names if isinstance(name, str) and name))


def listed_extras(settings: Settings) -> list[str]:
    """The special tokens without a role. transformers 5 lists them under a key where 4 wants a dictionary."""
    lists = (settings.get(key) for key in ("additional_special_tokens", "extra_special_tokens"))
    return list(dict.fromkeys(_content(token) for tokens in lists if isinstance(tokens, list) for token in tokens))


def named_extras(settings: Settings) -> dict[str, str]:
    """Those with a role that only this model has, such as `image_token`."""
    extras = settings.get("extra_special_tokens")
    named = {key: _content(token) for key, token in settings.items() if key.endswith("_token")}
    named |= {key: _content(token) for key, token in extras.items()} if isinstance(extras, dict) else {}
    return {key: token for key, token in named.items() if isinstance(token, str) and key not in USUAL_NAMES}


def _content(token: Any) -> Any:
    return token.get("content") if isinstance(token, dict) else token
