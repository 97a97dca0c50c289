import platform

import pytest
import torch

from mlm_pretrain.hardware import nvidia_smi as driver
from mlm_pretrain.hardware import torch_builds
from mlm_pretrain.hardware.nvidia_smi import Card
from tests.gpus import A100, listing
from tests.support import ROOT


@pytest.mark.parametrize(
    ("machine", "version", "capabilities", "build"),
    [
        ("x86_64", 580, [90], "cu130"),
        ("x86_64", 570, [90], "cu126"),
        ("x86_64", 525, [89], "cu126"),
        ("x86_64", 580, [70], "cu126"),
        ("x86_64", 570, [120], "cu129"),
        ("x86_64", 595, [103], "cu130"),
        ("x86_64", 580, [80, 61], "cu126"),
        ("x86_64", 580, [61, 120], "cu130"),
        ("x86_64", 515, [80], None),
        ("x86_64", 535, [37], None),
        ("aarch64", 550, [90], "cu126"),
        ("aarch64", 540, [87], None),
    ],
)
def test_the_build_follows_the_driver_and_the_cards(monkeypatch, machine, version, capabilities, build):
    monkeypatch.setattr(platform, "machine", lambda: machine)
    chosen = torch_builds.choose([Card("a card", version, capability) for capability in capabilities])
    assert (chosen and chosen.name) == build


def test_when_no_build_fits_the_advice_says_what_would():
    advice = torch_builds.advice([Card("A100", 470, 80)], "/my env/python")
    assert "driver to 525 or later" in advice and "'/my env/python' -m pip install" in advice and "+cu126" in advice
    assert "has code for K80" in torch_builds.advice([Card("K80", 470, 37)], "python")


def test_the_table_is_that_of_the_pinned_torch():
    assert f"torch=={torch_builds.VERSION}" in (ROOT / "constraints.txt").read_text().split()
    if not torch.__version__.startswith(torch_builds.VERSION):
        pytest.skip("this is another torch")
    for build in torch_builds.BUILDS:
        theirs = torch.cuda.PYTORCH_RELEASES_CODE_CC[f"{build.name[2:4]}.{build.name[4:]}"]
        assert theirs == {"x86_64": set(build.x86_64), "aarch64": set(build.aarch64)}


def test_cards_are_read_among_warnings_and_from_an_old_driver(nvidia_smi):
    nvidia_smi(listing("WARNING: infoROM is corrupted", A100, "B200, 535.9, 10.0", "GRID, 535.9, [N/A]"))
    assert driver.cards() == [Card("NVIDIA A100", 535, 80), Card("B200", 535, 100), Card("GRID", 535, None)]
    nvidia_smi("""case $1 in *compute_cap) echo 'Field "compute_cap" is not valid'; exit 2; esac; echo 'T4, 470.82'""")
    assert driver.cards() == [Card("T4", 470, None)]
