"""Which build of torch suits a driver and its cards. run.sh uses this too, so: standard library only."""

import platform
import shlex
from collections.abc import Sequence
from typing import NamedTuple

from mlm_pretrain.hardware.nvidia_smi import Card

VERSION = "2.13.0"  # as in constraints.txt

_JETSONS = {53, 62, 72, 87}  # They run no other card's code.
_MISFIT_SIGNS = ("not compiled with CUDA", "driver on your system is too old", "is insufficient", "no kernel image")


class Build(NamedTuple):
    name: str
    oldest_driver: int
    x86_64: tuple[int, ...]  # the compute capabilities that it has code for
    aarch64: tuple[int, ...]

    def has_code_for(self, card: Card) -> bool:
        if (capability := card.capability) is None:
            return True
        codes = self.aarch64 if platform.machine() == "aarch64" else self.x86_64
        return capability not in _JETSONS and any(
            code // 10 == capability // 10 and code <= capability for code in codes
        )

    def command(self, python: str) -> list[str]:
        # Forced, since the libraries of CUDA 12 and 13 are different packages that overwrite each other's files.
        install = [python, "-m", "pip", "install", "--force-reinstall", f"torch=={VERSION}+{self.name}"]
        return [*install, "--extra-index-url", f"https://download.pytorch.org/whl/{self.name}"]


# In order of preference.
BUILDS = (
    DEFAULT := Build("cu130", 580, (75, 80, 86, 90, 100, 120), (80, 90, 100, 110, 120)),  # PyPI's
    Build("cu126", 525, (50, 60, 70, 75, 80, 86, 90), (80, 90)),
    Build("cu129", 525, (75, 80, 86, 90, 100, 120), (80, 90, 100, 120)),
)


def is_misfit(error: str) -> bool:
    """Whether torch's error on first using a GPU is one that another build may cure."""
    return any(sign in error for sign in _MISFIT_SIGNS)


def choose(cards: Sequence[Card]) -> Build | None:
    """A build for all the cards, or else for the newest."""
    runnable = [build for build in BUILDS if build.oldest_driver <= cards[0].driver]
    for_all = [build for build in runnable if all(map(build.has_code_for, cards))]
    for_newest = [build for build in runnable if build.has_code_for(newest(cards))]
    return next(iter(for_all or for_newest), None)


def newest(cards: Sequence[Card]) -> Card:
    return max(cards, key=lambda card: card.capability or 0)


def advice(cards: Sequence[Card], python: str) -> str:
    card = newest(cards)
    if build := choose(cards):
        return f"For {card.name} with driver {card.driver}, run `{shlex.join(build.command(python))}`."
    if not (builds := [build for build in BUILDS if build.has_code_for(card)]):
        return f"No build of torch {VERSION} has code for {card.name}. Install one that its maker supplies."
    build = min(builds, key=lambda build: build.oldest_driver)
    return (
        f"No build of torch {VERSION} runs {card.name} with driver {card.driver}. Update the driver to "
        f"{build.oldest_driver} or later, and run `{shlex.join(build.command(python))}`."
    )
