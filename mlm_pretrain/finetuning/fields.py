"""Which of a file's fields or columns hold the text and the label."""

from collections.abc import Sequence
from pathlib import Path

from mlm_pretrain.common import UserError
from mlm_pretrain.config.finetune import TaskSettings
from mlm_pretrain.finetuning.examples import some

# The first of each wins over the others.
_TEXT_NAMES = ("text", "sentence", "content", "review", "utterance", "query", "question", "message", "文本", "内容")
_LABEL_NAMES = ("label", "labels", "category", "class", "intent", "target", "sentiment", "topic", "标签", "类别")


def plain(name: str) -> str:
    return name.strip().casefold()


def names_a_field(cells: Sequence[str], settings: TaskSettings) -> bool:
    """Whether this row could be a header."""
    given = [plain(name) for name in (settings.text_field, settings.label_field) if name and not name.isdecimal()]
    return not {*_TEXT_NAMES, *_LABEL_NAMES, *given}.isdisjoint(map(plain, cells))


def choose_fields(path: Path, names: Sequence[str], settings: TaskSettings) -> tuple[int, int]:
    """The places in `names` of the text and of the label. Of two fields, one is enough to know."""
    text = _place(path, names, settings.text_field, _TEXT_NAMES, "--text-field")
    label = _place(path, names, settings.label_field, _LABEL_NAMES, "--label-field")
    others = [place for place, name in enumerate(names) if name.strip() and place not in (text, label)]
    if len(others) == 1 and (text is None) != (label is None):
        text, label = others[0] if text is None else text, others[0] if label is None else label
    if text is None or label is None or text == label:
        raise UserError(
            f"{path}: it is not clear which of {some(names)} is the text and which the label. "
            "Say so with --text-field and --label-field."
        )
    return text, label


def column_number(path: Path, given: str, width: int, flag: str) -> int:
    """The place of a column that the user counted from 1."""
    if not (given.isdecimal() and 1 <= int(given) <= width):
        raise UserError(f"{path} has no column {given!r}. Give {flag} a number from 1 to {width}.")
    return int(given) - 1


def _place(path: Path, names: Sequence[str], given: str | None, usual: Sequence[str], flag: str) -> int | None:
    def places(*wanted: str) -> list[int]:
        return [place for place, name in enumerate(names) if plain(name) in wanted]

    found = places(plain(given)) if given else places(usual[0]) or places(*usual)
    if given and not found:
        if not given.isdecimal():
            raise UserError(f"{path} has no field {given!r}. Give {flag} one of {some(names)}.")
        return column_number(path, given, len(names), flag)
    return found[0] if len(found) == 1 else None
