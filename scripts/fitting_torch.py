"""Give an environment the build of torch that this machine's GPUs need, unless the torch that it has works."""

import subprocess
import sys
from pathlib import Path

from mlm_pretrain.hardware import nvidia_smi, torch_builds
from mlm_pretrain.hardware.nvidia_smi import Card

_TRIAL = "import torch; torch.ones(1, device='cuda').item()"
_TRIAL_SECONDS = 300
_REQUESTED = "lib/*/site-packages/torch-*.dist-info/REQUESTED"  # pip's mark on a package that was asked for by name


def say(message: str) -> None:
    print(message, file=sys.stderr, flush=True)


def fit_torch(venv: Path) -> bool:
    """Return whether torch was installed. It never refuses: a command that needs the GPU does, with the reason."""
    try:
        cards = nvidia_smi.cards()
    except nvidia_smi.DriverFault:
        return False
    settled, machine = venv / ".gpus", repr(sorted({(card.driver, card.capability or 0) for card in cards}))
    if not cards or (settled.exists() and settled.read_text() == machine):
        return False
    if (needed := _needs_another(venv, cards)) is None:
        return False
    installed = needed and _install(venv, cards)
    settled.write_text(machine)  # Also after a failure, or each start would wait for an index that is out of reach.
    return installed


def _needs_another(venv: Path, cards: list[Card]) -> bool | None:
    """None if that cannot be told now, as when the GPU is busy."""
    try:
        trial = subprocess.run(
            [venv / "bin/python", "-Pc", _TRIAL], capture_output=True, errors="replace", timeout=_TRIAL_SECONDS
        )
    except subprocess.TimeoutExpired:
        return None
    if not trial.returncode:
        return False
    if "No module named 'torch'" in trial.stderr:  # The default build comes with the other packages.
        return None if torch_builds.choose(cards) == torch_builds.DEFAULT else True
    return True if torch_builds.is_misfit(trial.stderr) and not nvidia_smi.gpus_are_hidden() else None


def _install(venv: Path, cards: list[Card]) -> bool:
    python, log = str(venv / "bin/python"), venv / "install-torch.log"
    advice = torch_builds.advice(cards, python)
    if not (build := torch_builds.choose(cards)):
        say(f"warning: {advice}")
        return False
    if any(venv.glob(_REQUESTED)):
        say(f"warning: the torch that you installed in {venv} cannot use the GPU. {advice}")
        return False
    card = torch_builds.newest(cards)
    say(f"Installing torch's {build.name} build, for {card.name} with driver {card.driver}. This can take minutes.")
    with log.open("w") as output:
        if subprocess.run(build.command(python), stdin=subprocess.DEVNULL, stdout=output, stderr=output).returncode:
            say(f"warning: pip could not install it, so only the CPU can be used; {log} has its output. {advice}")
            return False
    for mark in venv.glob(_REQUESTED):  # It is not the user's, and may be replaced in its turn.
        mark.unlink()
    return True
