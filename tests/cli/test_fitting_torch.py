"""run.sh, from a Python that has no packages, with stand-ins for pip, torch, the driver and the program."""

import json
import venv

import pytest

from tests.gpus import A100, V100, listing
from tests.support import ROOT

TORCH = """
import os
def ones(*_, **__):
    if __version__ not in os.environ["WORKING"].split():
        raise RuntimeError(os.environ["FAULT"])
    return type("Tensor", (), {"item": int})
"""
PIP = f"""
import importlib.util, os, pathlib, shutil, sys, sysconfig
packages = pathlib.Path(sysconfig.get_path("purelib"))
named = [word.removeprefix("torch==") for word in sys.argv if word.startswith("torch==")]
with open(os.environ["PIP_CALLS"], "a") as calls:
    print(*named or ["project"], file=calls)
if named and os.environ.get("OFFLINE"):
    sys.exit("no index")
if named or not importlib.util.find_spec("torch"):
    version, = named or ["2.13.0"]
    for old in packages.glob("torch-*"):
        shutil.rmtree(old)
    (info := packages / f"torch-{{version}}.dist-info").mkdir()
    (info / "METADATA").write_text(f"Name: torch\\nVersion: {{version}}")
    if named:
        (info / "REQUESTED").touch()
    shutil.rmtree(packages / "__pycache__", ignore_errors=True)  # as pip does: two builds have files of one size
    (packages / "torch.py").write_text(f"__version__ = {{version!r}}" + {TORCH!r})
"""
MODULES = {
    "pip": PIP,
    "venv": "import os, sys; os.execv(sys.executable, [sys.executable, '-Im', 'venv', '--without-pip', sys.argv[1]])",
    "mlm_pretrain": "import torch; print(torch.__version__)",
}
CU126, CU130 = "2.13.0+cu126", "2.13.0+cu130"
COMMAND = f"-m pip install --force-reinstall torch=={CU126} --extra-index-url https://download.pytorch.org/whl/cu126"


class Box:
    def __init__(self, folder, processes, driver):
        self._processes, self._calls, self.driver = processes, folder / "calls", driver
        self.venv, self.python = folder / "venv", folder / "theirs/bin/python"
        venv.create(folder / "theirs", symlinks=True)
        (modules := folder / "modules").mkdir()
        for name, code in MODULES.items():
            (modules / f"{name}.py").write_text(code)
        paths = {"PYTHON": self.python, "MLM_PRETRAIN_VENV": self.venv, "PYTHONPATH": modules, "PIP_CALLS": self._calls}
        self._environment = {name: str(path) for name, path in paths.items()}
        self._environment |= {"WORKING": CU126, "FAULT": "CUDA error: no kernel image is available"}

    def run(self, command="eval", **environment):
        """The torch that the program got, and what pip was asked for."""
        self._calls.write_text("")
        done = self._processes.run(ROOT / "run.sh", command, env=self._environment | environment)
        self.log = done.log
        return done.out.strip(), self._calls.read_text().split()

    def install(self, python, version):
        self._processes.run(python, "-m", "pip", f"torch=={version}", env=self._environment)


@pytest.fixture
def box(tmp_path, processes, nvidia_smi):
    nvidia_smi("exit 0")
    return Box(tmp_path, processes, lambda *cards: nvidia_smi(listing(*cards)))


@pytest.mark.slow
def test_an_older_driver_gets_its_build_once_and_a_new_card_gets_another(box):
    box.driver(A100)
    assert box.run("status") == (CU126, [CU126, "project"])
    assert box.run() == (CU126, [])
    box.driver("NVIDIA B200, 580.65.06, 10.0")
    assert box.run(WORKING=CU130) == (CU130, [CU130, "project"])


@pytest.mark.slow
@pytest.mark.parametrize("script", ["echo 'NVIDIA H100, 580.65.06, 9.0'", "echo 'Driver/library mismatch'; exit 18"])
def test_a_new_driver_or_a_failing_one_gets_the_default(box, nvidia_smi, script):
    nvidia_smi(script)
    assert box.run() == ("2.13.0", ["project"])


def test_an_earlier_environment_is_mended_when_the_build_is_at_fault_and_the_gpu_is_wanted(box):
    assert box.run() == ("2.13.0", ["project"])
    stamp = json.loads((box.venv / ".installed").read_text())
    box.driver(V100)
    assert box.run("stop") == ("2.13.0", [])
    assert box.run(CUDA_VISIBLE_DEVICES="") == ("2.13.0", [])
    assert box.run(FAULT="CUDA-capable device(s) is/are busy or unavailable") == ("2.13.0", [])
    assert box.run() == (CU126, [CU126, "project"])
    assert json.loads((box.venv / ".installed").read_text()) == stamp


@pytest.mark.parametrize(
    ("working", "result"), [("2.11.0", ("2.11.0", ["project"])), (CU126, (CU126, [CU126, "project"]))]
)
def test_the_users_torch_is_used_if_it_works_and_is_never_touched(box, working, result):
    box.install(box.python, "2.11.0")
    box.driver(A100)
    assert box.run(WORKING=working) == result
    assert any(box.venv.rglob("your-torch.pth")) == (working == "2.11.0")
    assert any(box.python.parent.parent.rglob("torch-2.11.0.dist-info"))


@pytest.mark.slow
def test_a_torch_that_the_user_put_in_the_environment_stays(box):
    box.run()
    box.install(box.venv / "bin/python", "2.12.0+cpu")
    box.driver(A100)
    assert box.run() == ("2.12.0+cpu", [])
    assert COMMAND in box.log


def test_without_the_index_it_gives_the_command_and_goes_on(box):
    box.driver(A100)
    assert box.run(OFFLINE="1") == ("2.13.0", [CU126, "project"])
    assert f"`{box.venv}/bin/python {COMMAND}`" in box.log
    assert box.run(OFFLINE="1") == ("2.13.0", [])


@pytest.mark.slow
def test_a_driver_too_old_for_any_build_is_named(box):
    box.driver("NVIDIA A100, 515.105.01, 8.0")
    assert box.run() == ("2.13.0", ["project"])
    assert "Update the driver to 525" in box.log and COMMAND in box.log
