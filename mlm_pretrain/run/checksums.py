"""A checkpoint's list of its files and their SHA-256, in the form that `sha256sum -c` reads."""

import hashlib
from pathlib import Path

FILE = "trainer/SHA256SUMS"


def read(checkpoint: Path) -> dict[str, str]:
    """The digests, by the files' names. Raises ValueError if the list cannot be parsed."""
    listed = (line.split("  ", 1) for line in (checkpoint / FILE).read_text().splitlines())
    return {name: digest for digest, name in listed}


def listing(digests: dict[str, str]) -> bytes:
    return "".join(f"{digest}  {name}\n" for name, digest in digests.items()).encode()


def sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
