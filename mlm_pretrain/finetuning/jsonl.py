"""Labelled texts as one JSON object a line."""

import json
import re
from pathlib import Path
from typing import Any

from mlm_pretrain.common import UserError
from mlm_pretrain.config.finetune import TaskSettings
from mlm_pretrain.finetuning.examples import BadRow, Example, require_good
from mlm_pretrain.finetuning.fields import choose_fields, plain


def is_json(path: Path, text: str) -> bool:
    return path.suffix.lower() in (".jsonl", ".ndjson", ".json") or bool(re.match(r'\s*(\[\s*)?\{\s*"', text))


def read_jsonl(path: Path, text: str, settings: TaskSettings) -> list[Example]:
    if re.match(r"\s*(\[|\{\s*\n)", text):
        raise UserError(
            f"{path} is not JSONL, which has one whole object on each line. `jq -c '.[]'` makes that of an array."
        )
    rows = {number: _object(line) for number, line in enumerate(text.split("\n"), 1) if line.strip()}
    names = [*dict.fromkeys(name for row in rows.values() for name in row or ())]
    fields = [names[place] for place in choose_fields(path, names, settings)] if names else ["text", "label"]
    return require_good(path, [_example(number, row, *fields) for number, row in rows.items()])


def _object(line: str) -> dict[str, Any] | None:
    try:
        value = json.loads(line)
    except ValueError:
        return None
    return {plain(name): item for name, item in value.items()} if isinstance(value, dict) else None


def _example(line: int, row: dict[str, Any] | None, text_field: str, label_field: str) -> Example | BadRow:
    if row is None:
        return BadRow(line, "it is not a JSON object")
    text, label = row.get(text_field), row.get(label_field)
    if isinstance(label, float) and label.is_integer():
        label = int(label)  # As pandas writes a column that once had a gap.
    if isinstance(label, int):
        label = json.dumps(label)
    for field, value in ((text_field, text), (label_field, label)):
        if not isinstance(value, str | None):
            return BadRow(line, f"{field!r} must be one text or class, not {json.dumps(value):.40}")
        if not (value or "").strip():
            return BadRow(line, f"{field!r} is missing or empty")
        if re.search("[\ud800-\udfff]", str(value)):
            return BadRow(line, f"{field!r} has half of a surrogate pair, as when an emoji is cut in two")
    return Example(line, (str(text).strip(),), (str(label).strip(),))
