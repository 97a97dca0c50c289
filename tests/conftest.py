import atexit
import functools
import os
import random
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

from tests.support import ROOT, Processes, soak
from tests.trainers import Job

os.environ.setdefault("OMP_NUM_THREADS", "1")  # Tests run side by side, and spinning threads slow each other tenfold.
os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
if "PYTEST_XDIST_WORKER" not in os.environ:  # One cache of tokenizers for all the session's processes.
    os.environ["HF_ASSETS_CACHE"] = tempfile.mkdtemp(prefix="tokenizers-")
    atexit.register(shutil.rmtree, os.environ["HF_ASSETS_CACHE"], ignore_errors=True)

settings.register_profile("seeded", derandomize=True, database=None, deadline=None, suppress_health_check=HealthCheck)
settings.load_profile("seeded")


@functools.cache
def hub_answers():
    from huggingface_hub import get_hf_file_metadata, hf_hub_url

    try:
        get_hf_file_metadata(hf_hub_url("google-bert/bert-base-chinese", "config.json"), timeout=20)
    except Exception:
        return False
    return True


def pytest_runtest_setup(item):
    if item.get_closest_marker("network") and not hub_answers():
        pytest.skip("the model hub cannot be reached")


@pytest.fixture
def processes(tmp_path_factory):
    """Starts real programs, and ends those that are left when the test does."""
    started = Processes(tmp_path_factory.mktemp("logs"))
    yield started
    started.end_all()


@pytest.fixture
def job(processes, tmp_path):
    return Job(processes, tmp_path / "job")


@pytest.fixture
def nvidia_smi(tmp_path, monkeypatch):
    """Puts a shell script of that name first on the PATH."""

    def install(script):
        (path := tmp_path / "nvidia-smi").write_text(f"#!/bin/sh\n{script}\n")
        path.chmod(0o755)
        return path

    monkeypatch.setenv("PATH", f"{tmp_path}{os.pathsep}{os.environ['PATH']}")
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    return install


@pytest.fixture(params=["mlm", "causal"])
def objective(request):
    """For `Job`. Records without labels suit both."""
    return request.param


@pytest.fixture(params=["some", soak("all")])
def choose(request):
    """`choose(points, count)` gives one seeded point of each of `count` equal stretches, and in the soak all points."""

    def some(points, count):
        rng, count = random.Random(request.node.name), min(count, len(points))
        return [rng.choice(points[n * len(points) // count : (n + 1) * len(points) // count]) for n in range(count)]

    return some if request.param == "some" else lambda points, count: points


@pytest.fixture(params=[5, soak(1)], ids=["some", "all"])
def crash_everywhere(request, monkeypatch):
    """The command that kills the producer after every fifth durable operation, and in the soak after each."""
    monkeypatch.setenv("STRIDE", str(request.param))
    return [sys.executable, ROOT / "tests/producer/crash_everywhere.py"]


@pytest.fixture(scope="session")
def run_sh():
    """The command for run.sh, on the environment that runs these tests if run.sh made that, else on its own."""
    if (Path(sys.prefix) / ".installed").exists():
        return ["env", f"MLM_PRETRAIN_VENV={sys.prefix}", ROOT / "run.sh"]
    subprocess.run([ROOT / "run.sh", "--version"], check=True)
    return [ROOT / "run.sh"]
