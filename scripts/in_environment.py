"""in_environment.py VENV EXTRAS ARGUMENTS...: bring VENV up to date, then become `VENV/bin/python ARGUMENTS...`."""

import fcntl
import hashlib
import importlib.metadata
import json
import os
import re
import signal
import subprocess
import sys
from pathlib import Path
from typing import NoReturn

ROOT = Path(__file__).resolve().parent.parent
OLDEST_TORCH = (2, 11)


def say(message: str) -> None:
    print(message, file=sys.stderr, flush=True)


def refuse(message: str) -> NoReturn:
    say(f"error: {message}")
    sys.exit(2)


def own_torch() -> Path | None:
    """The folder with the torch that this Python already has, if it is new enough to keep."""
    try:
        torch = importlib.metadata.distribution("torch")
    except importlib.metadata.PackageNotFoundError:
        return None
    keep = tuple(map(int, re.findall(r"\d+", torch.version)[:2])) >= OLDEST_TORCH
    say(f"Keeping your torch {torch.version}." if keep else f"Your torch {torch.version} is too old, so not using it.")
    return Path(str(torch.locate_file(""))) if keep else None


def create(venv: Path) -> None:
    # Without --clear: the folder may be one that the user named, and it holds our lock.
    for link in venv.glob("bin/python*"):
        if not link.exists():
            link.unlink()
    if subprocess.run([sys.executable, "-m", "venv", venv], stdout=sys.stderr).returncode:
        refuse(f"{sys.executable} cannot make a virtual environment. On Debian and Ubuntu, install python3-venv.")
    if folder := own_torch():
        # --system-site-packages would miss a torch that is itself in a virtual environment.
        packages = venv / f"lib/python{sys.version_info.major}.{sys.version_info.minor}/site-packages"
        (packages / "your-torch.pth").write_text(f"{folder}\n")


def install(venv: Path, extras: list[str]) -> None:
    python = venv / "bin/python"
    pins = (ROOT / "constraints.txt").read_text().splitlines()
    if not subprocess.run([python, "-Pc", "import torch"], stderr=subprocess.DEVNULL).returncode:
        pins = [pin for pin in pins if not pin.startswith("torch==")]
    (venv / "constraints.txt").write_text("\n".join(pins))
    project = f".[{','.join(extras)}]" if extras else "."
    log = venv / "install.log"
    with log.open("w") as output:
        command = [str(python), "-m", "pip", "install", "-c", str(venv / "constraints.txt"), "-e", project]
        if subprocess.run(command, cwd=ROOT, stdin=subprocess.DEVNULL, stdout=output, stderr=output).returncode:
            say("\n".join(log.read_text(errors="replace").splitlines()[-15:]))
            refuse(f"pip could not install the packages; {log} has its output. Without a network, see docs/offline.md.")


def bring_up_to_date(venv: Path, extras: set[str]) -> None:
    inputs = [bytes(ROOT), bytes(venv), *((ROOT / name).read_bytes() for name in ("pyproject.toml", "constraints.txt"))]
    digest, stamp = hashlib.sha256(b"\0".join(inputs)).hexdigest(), venv / ".installed"
    venv.mkdir(parents=True, exist_ok=True)
    fcntl.flock(lock := os.open(venv, os.O_RDONLY), fcntl.LOCK_EX)  # The trainer and the producer may start together.
    done = json.loads(stamp.read_text()) if stamp.exists() and (venv / "bin/python").exists() else {}
    wanted = {"digest": digest, "extras": sorted(extras.union(done.get("extras", [])))}
    if done != wanted:
        say(f"Setting up {venv}. This happens once, and can take a few minutes.")
        if not done:
            create(venv)
        install(venv, sorted(wanted["extras"]))
        stamp.with_suffix(".new").write_text(json.dumps(wanted))
        stamp.with_suffix(".new").replace(stamp)
    os.close(lock)


def main(venv: str, extras: str, *arguments: str) -> NoReturn:
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))  # An exception ends pip as well.
    try:
        bring_up_to_date(Path(venv).absolute(), set(extras.split()))
    except KeyboardInterrupt:
        sys.exit(130)
    except OSError as error:
        refuse(f"cannot set up {venv} ({error}). Set MLM_PRETRAIN_VENV to a folder that you can write to.")
    python = str(Path(venv).absolute() / "bin/python")
    os.execv(python, [python, "-P", *arguments])  # -P: a `producer.py` in the current directory is not ours.


if __name__ == "__main__":
    main(*sys.argv[1:])
