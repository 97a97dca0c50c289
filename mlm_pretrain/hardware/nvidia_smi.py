"""What the driver says of this machine's GPUs. run.sh asks before anything is installed, so: standard library only."""

import os
import re
import subprocess
from typing import NamedTuple

PATIENCE_SECONDS = 30.0


class Card(NamedTuple):
    name: str
    driver: int  # its major version
    capability: int | None  # 75 for compute capability 7.5; None if the driver does not say


class DriverFault(Exception):
    """nvidia-smi is there, but fails. The message says how."""


def is_installed() -> bool:
    return any(os.path.lexists(os.path.join(folder, "nvidia-smi")) for folder in os.get_exec_path())


def gpus_are_hidden() -> bool:
    """The usual ways to ask for the CPU. The last is Slurm's, in a job that has no GPU."""
    return os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1", "NoDevFiles")


def cards() -> list[Card]:
    """All the machine's GPUs, since nvidia-smi does not heed CUDA_VISIBLE_DEVICES."""
    if not is_installed():
        return []
    try:
        listing = _query("name,driver_version,compute_cap")
    except DriverFault as fault:
        if "compute_cap" not in str(fault):
            raise
        listing = _query("name,driver_version")  # Old drivers do not know that field.
    rows = re.findall(r"^(.+?), (\d+)\.[\d.]+(?:, (\d+)\.(\d))?", listing, re.MULTILINE)
    return [Card(name, int(driver), int(major + minor) if major else None) for name, driver, major, minor in rows]


def _query(fields: str) -> str:
    command = ["nvidia-smi", f"--query-gpu={fields}", "--format=csv,noheader"]
    try:
        process = subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=subprocess.STDOUT)
    except OSError as error:
        raise DriverFault(f"nvidia-smi cannot be run ({error.strerror})") from None
    try:
        output = process.communicate(timeout=PATIENCE_SECONDS)[0].decode(errors="replace")
    except subprocess.TimeoutExpired:
        raise DriverFault(f"nvidia-smi gave no answer in {PATIENCE_SECONDS:g} seconds") from None
    finally:
        process.kill()  # With no wait, unlike subprocess.run: a process that is stuck in the driver does not die.
    if process.returncode:
        said = " ".join(output.split())[:500] or "no message"
        raise DriverFault(f"nvidia-smi failed with status {process.returncode} ({said})")
    return output
