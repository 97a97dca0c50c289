"""in_environment.py VENV EXTRAS GPU ARGUMENTS...: bring VENV up to date, then become `VENV/bin/python ARGUMENTS...`.

GPU is empty for a command that uses none, which then neither waits for the driver nor has torch replaced.
"""

import fcntl
import hashlib
import importlib.metadata
import json
import os
import re
import shlex
import signal
import subprocess
import sys
from pathlib import Path
from typing import NoReturn

ROOT = Path(__file__).resolve().parent.parent
sys.path.insert(0, str(ROOT))  # The project may not be installed yet.

from fitting_torch import fit_torch, say  # noqa: E402

OLDEST_TORCH = (2, 11)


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
    say(f"Found your torch {torch.version}." if keep else f"Your torch {torch.version} is too old, so not using it.")
    return Path(str(torch.locate_file(""))) if keep else None


def create(venv: Path) -> None:
    # Without --clear: the folder may be one that the user named, and it holds our lock.
    for link in venv.glob("bin/python*"):
        if not link.exists():
            link.unlink()
    if subprocess.run([sys.executable, "-m", "venv", venv], stdout=sys.stderr).returncode:
        refuse(f"{sys.executable} cannot make a virtual environment. On Debian and Ubuntu, install python3-venv.")
    if not any(venv.glob("lib/*/site-packages/torch-*.dist-info")) and (folder := own_torch()):
        # --system-site-packages would miss a torch that is itself in a virtual environment.
        packages = venv / f"lib/python{sys.version_info.major}.{sys.version_info.minor}/site-packages"
        (packages / "your-torch.pth").write_text(f"{folder}\n")


def install(venv: Path, extras: list[str]) -> None:
    python = str(venv / "bin/python")
    pins = (ROOT / "constraints.txt").read_text().splitlines()
    if not subprocess.run([python, "-Pc", "import torch"], stderr=subprocess.DEVNULL).returncode:
        pins = [pin for pin in pins if not pin.startswith("torch==")]
    (venv / "constraints.txt").write_text("\n".join(pins))
    project = f".[{','.join(extras)}]" if extras else "."
    log = venv / "install.log"
    with log.open("w") as output:
        command = [python, "-m", "pip", "install", "--no-compile", "-c", str(venv / "constraints.txt"), "-e", project]
        if subprocess.run(command, cwd=ROOT, stdin=subprocess.DEVNULL, stdout=output, stderr=output).returncode:
            say("\n".join(log.read_text(errors="replace").splitlines()[-15:]))
            refuse(
                f"pip could not install the packages; {log} has its output. With no network, see docs/installing.md."
            )
        # pip compiles on one core, and the libraries' own tests too. A file that does not compile is no failure.
        command = [python, "-Pm", "compileall", "-q", "-j0", "-x", "site-packages/.*/tests/", str(venv / "lib")]
        subprocess.run(command, stdin=subprocess.DEVNULL, stdout=output, stderr=output)


def write_stamp(stamp: Path, content: object) -> None:
    stamp.with_suffix(".new").write_text(json.dumps(content))
    stamp.with_suffix(".new").replace(stamp)


def bring_up_to_date(venv: Path, extras: set[str], *, uses_gpu: bool) -> None:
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
    if (uses_gpu or not done) and fit_torch(venv):
        if done:
            write_stamp(stamp, done := done | {"digest": ""})  # The other packages must be looked at again.
        for borrowed in venv.glob(
            "lib/*/site-packages/your-torch.pth"
        ):  # Its torchvision would not suit the new torch.
            borrowed.unlink()
    if done != wanted:
        install(venv, sorted(wanted["extras"]))
        write_stamp(stamp, wanted)
    os.close(lock)


def main(venv: str, extras: str, gpu: str, *arguments: str) -> NoReturn:
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))  # An exception ends pip as well.
    try:
        bring_up_to_date(Path(venv).absolute(), set(extras.split()), uses_gpu=bool(gpu))
    except KeyboardInterrupt:
        sys.exit(130)
    except OSError as error:
        refuse(f"cannot set up {venv} ({error}). Set MLM_PRETRAIN_VENV to a folder that you can write to.")
    python = str(Path(venv).absolute() / "bin/python")
    again = [python, str(Path(__file__).resolve()), str(Path(venv).absolute()), "EXTRA", "", "-c", ""]
    os.environ["MLM_PRETRAIN_INSTALL"] = shlex.join(again)  # for when a model or an input turns out to need an extra
    os.execv(python, [python, "-P", *arguments])  # -P: a `producer.py` in the current directory is not ours.


if __name__ == "__main__":
    main(*sys.argv[1:])
