"""What `./run.sh test` runs. Arguments after the choice of suite go to pytest."""

import os
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent

# One more than the cores, since many tests spend their time waiting for a process.
PYTEST = ["-m", "pytest", f"--numprocesses={min((os.cpu_count() or 1) + 1, 4)}", "--dist=worksteal"]


def commands(arguments: list[str]) -> list[list[str]]:
    match arguments:
        case ["--slow", *rest]:
            return [[*PYTEST, "-m", "slow and not soak", *rest]]
        case ["--soak", *rest]:
            return [["-m", "pytest", "-m", "soak", "--timeout=0", *rest]]
        case ["--gpu", *rest]:
            gpu = "import sys, torch; torch.cuda.is_available() or sys.exit('error: torch finds no GPU here.')"
            return [["-c", gpu], ["-m", "pytest", "-m", "gpu", *rest] if rest else ["benchmarks/everything.py"]]
    return [["-m", "ruff", "check"], ["-m", "ruff", "format", "--check"], ["-m", "mypy"], [*PYTEST, *arguments]]


if __name__ == "__main__":
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # Hundreds of the tests' processes would each compile the project.
    for command in commands(sys.argv[1:]):
        if status := subprocess.run([sys.executable, *command], cwd=ROOT).returncode:
            sys.exit(status)
