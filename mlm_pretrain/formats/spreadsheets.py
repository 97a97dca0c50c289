"""Excel's workbooks, and OpenDocument's."""

import re
from collections.abc import Iterator
from typing import Any

from mlm_pretrain.formats.problems import Unreadable
from mlm_pretrain.formats.streams import Unpacked

_NAME = re.compile(r"(?i)\.(xls[xmb]?|ods)(\.(gz|bz2|xz|zst))?$")
_SIGNATURES = (b"PK\3\4", b"\xd0\xcf\x11\xe0")  # Word's files have the same, and some .xls files are text.


def is_spreadsheet(head: bytes, name: str) -> bool:
    return head.startswith(_SIGNATURES) and bool(_NAME.search(name))


def sheets(contents: Unpacked) -> Iterator[tuple[str, Iterator[list[str]]]]:
    """The name and the rows of each sheet that is not hidden."""
    from python_calamine import CalamineError, CalamineWorkbook, SheetVisibleEnum

    try:
        book = CalamineWorkbook.from_filelike(contents.with_seeking("a workbook"))
        for sheet in book.sheets_metadata:
            if sheet.visible == SheetVisibleEnum.Visible:
                rows = book.get_sheet_by_name(sheet.name, load_merged_cells=False).to_python(skip_empty_area=False)
                yield sheet.name, ([*map(_as_shown, row)] for row in rows)
    except CalamineError as error:
        raise Unreadable("damaged_file", f"cannot read it as a workbook ({error}). Save it as CSV.") from None


def _as_shown(cell: Any) -> str:
    return str(int(cell) if isinstance(cell, float) and cell.is_integer() else cell)
