"""Compare what today's code gives with what a release gave."""

import hashlib
import json
import math
from pathlib import Path


def assert_kept(released, today, where=""):
    """`today` is `released`, but for keys that it has added and for rounding."""
    if isinstance(released, dict) and isinstance(today, dict):
        for key, value in released.items():
            assert key in today, f"{where}/{key} is gone"
            assert_kept(value, today[key], f"{where}/{key}")
    elif isinstance(released, list) and isinstance(today, list):
        assert len(today) == len(released), f"{where} had {len(released)} items, and has {len(today)}"
        for index, pair in enumerate(zip(released, today, strict=True)):
            assert_kept(*pair, f"{where}/{index}")
    elif isinstance(released, set):
        assert released <= today, f"{where} has lost {released - today}"
    elif isinstance(released, float) and isinstance(today, float):
        assert math.isclose(today, released, rel_tol=1e-3), f"{where} was {released!r}, and is {today!r}"
    else:
        assert type(today) is type(released) and today == released, f"{where} was {released!r}, and is {today!r}"


def shape(value, path=""):
    """What a program relies on where the values may differ: each key, and the type of each value but null."""
    if isinstance(value, dict):
        return {path}.union(*(shape(item, f"{path}/{key}") for key, item in value.items()))
    if isinstance(value, list):
        return {path}.union(*(shape(item, f"{path}/[]") for item in value))
    return {path} if value is None else {path, f"{path}: {type(value).__name__}"}


def read_json(path):
    return json.loads(Path(path).read_bytes())


def digests(folder):
    """Of the files at any depth."""
    return {path: hashlib.sha256(path.read_bytes()).hexdigest() for path in Path(folder).rglob("*") if path.is_file()}
