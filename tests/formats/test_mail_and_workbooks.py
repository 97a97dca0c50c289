"""Mail and workbooks, as the libraries that users have write them."""

import mailbox
from email.message import EmailMessage

import pytest

from tests.formats.reading import read_file, texts_in, workbook, zipped

BODIES = {
    ("会议", "gb2312", "base64", "plain"): "下周一开会。",
    ("Re: café", "iso-8859-1", "quoted-printable", "plain"): "Un café " * 20 + "fin.\nFrom here on, at 10:30.",
    ("Привет", "koi8-r", "8bit", "plain"): "Как дела?",
    ("News", "utf-8", "base64", "html"): "It grew.",
}
TEXTS = [f"{subject}\n{body}" for (subject, *_), body in BODIES.items()]


def messages():
    for (subject, charset, transfer, subtype), body in BODIES.items():
        message = EmailMessage()
        message["From"], message["Subject"] = "a@example.org", subject
        content = f"<nav>Menu</nav><p>{body}</p>" if subtype == "html" else body
        message.set_content(content, subtype, charset, transfer)
        if charset == "gb2312":
            message.add_alternative("<p>No.</p>", subtype="html")
        message.add_attachment("No.", filename="notes.txt")
        yield message


def test_each_message_gives_its_subject_and_its_body(tmp_path):
    box = mailbox.mbox(tmp_path / "Inbox")
    for message in messages():
        box.add(message)
    box.close()
    assert texts_in("Inbox", (tmp_path / "Inbox").read_bytes()) == TEXTS
    singly = {f"{n}.eml": message.as_bytes().replace(b"\n", b"\r\n") for n, message in enumerate(messages())}
    assert texts_in("a.zip", zipped(singly)) == TEXTS


@pytest.mark.parametrize("suffix", [".xlsx", ".xls"])
def test_every_sheet_with_text_is_read(suffix):
    sheets = {
        "May": [["Tickets"], [], ["", "id", "Text"], ["", 1, "Ba da."], [], ["", 2, "Ki\nmo."]],
        "sums": [["month", "count"], [5, 2]],
        "June": [["id", "what was said"], [3, "Nu pa ri."]],
    }
    contents = workbook(sheets, suffix)
    for name, packed in ((f"a{suffix}", contents), ("a.zip", zipped({f"a{suffix}": contents}))):
        result = read_file(name, packed)
        assert result.texts == ["Ba da.", "Ki\nmo.", "Nu pa ri."] and "sums:0: there is no field" in result.said
        assert read_file(name, packed, result.cursors[1]).texts == ["Nu pa ri."]
    assert read_file(f"a{suffix}", contents[:600]).rejected == ["damaged_file"]
