"""The one reader of a run's JSONL files."""

import errno
import json
import resource
from unittest import mock

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from mlm_pretrain.common import files
from mlm_pretrain.run import journal
from mlm_pretrain.run.journal import Journal

TORN = st.sampled_from([b'{"na', b"", b"\0\0\0", b"5", b'{"name": "\xe5"}'])
LINES = st.lists(st.builds(lambda name: {"name": name}, st.text("ab\n北\u2028", max_size=40)) | TORN, max_size=12)


def encoded(line):
    return (line if isinstance(line, bytes) else json.dumps(line, ensure_ascii=False).encode()) + b"\n"


@settings(max_examples=40)
@given(lines=LINES, unfinished=st.sampled_from([b"", b'{"name": "a"}']), block=st.integers(1, 200), keep=st.integers(0))
def test_lines_come_back_whole_wherever_the_blocks_end(tmp_path, lines, unfinished, block, keep):
    path = tmp_path / "a.jsonl"
    path.write_bytes(b"".join(map(encoded, lines)) + unfinished)
    whole = [line for line in lines if isinstance(line, dict)]
    with mock.patch.object(journal, "_BLOCK", block):
        assert Journal(path).read() == whole
        assert Journal(path).read(containing="北") == [line for line in whole if "北" in line["name"]]
        assert [*Journal(path).backwards()] == whole[::-1]
        keep %= len(whole) + 1
        places = iter(range(len(whole), 0, -1))
        Journal(path).rewind(lambda _: next(places) <= keep, lambda _: None)
        Journal(path).append({"name": "new"})
        assert Journal(path).read() == [*whole[:keep], {"name": "new"}]


@pytest.mark.parametrize("keep", range(5))
def test_a_rewind_reaches_the_lines_that_a_full_disk_has_left_in_memory(tmp_path, keep):
    lines = [{"step": step, "stays": step % 2 == 0} for step in range(1, 5)]
    expected = lines[:keep] + [line | {"stays": "revised"} for line in lines[keep:] if line["stays"]]
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    for room in range(0, len(b"".join(map(encoded, lines))) + 7, 7):
        full = Journal(tmp_path / str(room))
        resource.setrlimit(resource.RLIMIT_FSIZE, (room, limits[1]))
        try:
            full.append(*lines)
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        full.rewind(lambda line: line["step"] <= keep, lambda line: line["stays"] and line | {"stays": "revised"})
        full.sync()
        assert full.path.read_bytes() == b"".join(map(encoded, expected)), room


def test_a_reader_survives_a_resume_that_cuts_the_file(tmp_path):
    path = tmp_path / "a.jsonl"
    path.write_bytes(b"".join(encoded({"step": step}) for step in range(30_000)))
    reading = Journal(path).backwards()
    assert next(reading) == {"step": 29_999}
    Journal(path).rewind(lambda line: line["step"] <= 2, lambda _: None)
    assert [*reading][-3:] == [{"step": 2}, {"step": 1}, {"step": 0}]


def test_a_missing_file_has_no_lines_and_is_not_made(tmp_path):
    missing = Journal(tmp_path / "a.jsonl")
    missing.rewind(lambda _: False, lambda line: line)
    assert (missing.read(), [*missing.backwards()], missing.path.exists()) == ([], [], False)


def test_new_contents_that_find_no_room_leave_the_old_ones_and_take_none(tmp_path):
    def parts():
        yield b"new"
        raise OSError(errno.ENOSPC, "full")

    files.replace(path := tmp_path / "journal", [b"o", b"ld"])
    with pytest.raises(OSError, match="full"):
        files.replace(path, parts())
    assert path.read_bytes() == b"old" and list(tmp_path.iterdir()) == [path]
