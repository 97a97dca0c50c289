"""Read a file without the rest of the producer, and make files to read."""

import io
import tarfile
import threading
import zipfile
from types import SimpleNamespace

import openpyxl
import xlwt

from mlm_pretrain.formats.documents import Cursor, read
from mlm_pretrain.formats.problems import Report, Unreadable
from mlm_pretrain.formats.rows import Reading
from mlm_pretrain.formats.streams import Stream


class Listener(Report):
    def __init__(self):
        super().__init__()
        self.rejected, self.said, self.advice = [], "", []

    def reject(self, reason, line, message):
        self.rejected.append(reason)
        self.said += f"{self.member}:{line}: {message}\n"

    def advise(self, topic, message):
        self.advice.append(message)


def read_file(name, contents, start=Cursor(), finished=True, **settings):  # noqa: B008
    stream = Stream(io.BytesIO(as_bytes(contents)), threading.Event())
    heard, texts, cursors = Listener(), [], []
    try:
        for section, cursor in read(stream, name, Reading(**settings), start, heard, lambda: finished):
            texts.append(section.body)
            cursors.append(cursor)
    except Unreadable as error:
        heard.reject(error.reason, 0, str(error))
    return SimpleNamespace(texts=texts, cursors=cursors, position=stream.position, **vars(heard))


def texts_in(name, contents, **settings):
    """Of a file with no fault, which can also be taken up after each of them."""
    whole = read_file(name, contents, **settings)
    assert whole.said == ""
    for count, cursor in enumerate(whole.cursors, start=1):
        assert read_file(name, contents, cursor, **settings).texts == whole.texts[count:]
    return whole.texts


def as_bytes(contents):
    return contents if isinstance(contents, bytes) else contents.encode()


def zipped(members, method=zipfile.ZIP_DEFLATED):
    out = io.BytesIO()
    with zipfile.ZipFile(out, "w", method) as archive:
        for name, contents in members.items():
            archive.writestr(name, contents)
    return out.getvalue()


def tarred(members, compression=""):
    out = io.BytesIO()
    with tarfile.open(fileobj=out, mode=f"w:{compression}") as archive:
        for name, contents in members.items():
            info = tarfile.TarInfo(name)
            info.size = len(data := as_bytes(contents))
            archive.addfile(info, io.BytesIO(data))
    return out.getvalue()


def workbook(sheets, suffix=".xlsx"):
    out = io.BytesIO()
    book = openpyxl.Workbook(write_only=True) if suffix == ".xlsx" else xlwt.Workbook()
    for name, rows in sheets.items():
        sheet = book.create_sheet(name) if suffix == ".xlsx" else book.add_sheet(name)
        for number, row in enumerate(rows):
            if suffix == ".xlsx":
                sheet.append(row)
            else:
                for column, cell in enumerate(row):
                    sheet.write(number, column, cell)
    book.save(out)
    return out.getvalue()
