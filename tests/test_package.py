"""The project as someone installs it."""

import re
import shutil
import subprocess
import sys
import sysconfig

import pytest

from tests.support import ROOT, read_lines

pytestmark = pytest.mark.slow


def run(*command, **options):
    subprocess.run([str(word) for word in command], check=True, **options)


def install(venv, requirement):
    """Into a new environment that borrows our dependencies, but not the checkout."""
    run(sys.executable, "-m", "venv", "--without-pip", venv)
    (packages,) = venv.glob("lib/*/site-packages")
    run(sys.executable, "-m", "pip", "--python", venv / "bin/python", "install", "--quiet", "--no-deps", requirement)
    borrowed = [path for path in sys.path if path.endswith("-packages")] or [sysconfig.get_path("purelib")]
    (packages / "borrowed.pth").write_text("\n".join(borrowed))
    ours = [path for name in ("mlm_pretrain", "producer") for path in (packages / name).rglob("*") if path.is_file()]
    return {path.relative_to(packages): path.read_bytes() for path in ours if path.suffix != ".pyc"}


@pytest.mark.network
def test_the_demo_runs_from_a_wheel_and_a_git_url_installs_the_same(processes, tmp_path):
    source = tmp_path / "source"
    shutil.copytree(ROOT, source, ignore=shutil.ignore_patterns(".*", "__pycache__", "*.egg-info", "runs", "build"))
    run("git", "init", "--quiet", source)
    run("git", "add", "mlm_pretrain", "producer", "pyproject.toml", "README.md", cwd=source)
    run(
        "git", "-c", "user.name=test", "-c", "user.email=test@example.com", "commit", "--quiet", "-m", "all", cwd=source
    )
    run(sys.executable, "-m", "build", "--outdir", tmp_path / "dist", source, stdout=subprocess.DEVNULL)
    (wheel,) = tmp_path.glob("dist/*.whl")

    installed = install(tmp_path / "from-wheel", wheel)
    assert install(tmp_path / "from-git", f"git+file://{source}") == installed
    tracked = [path for name in ("mlm_pretrain", "producer") for path in (source / name).rglob("*") if path.is_file()]
    assert set(installed) == {path.relative_to(source) for path in tracked}
    shutil.rmtree(source)
    assert processes.run(tmp_path / "from-git/bin/mlm-produce", "--help", cwd=tmp_path).out.startswith("usage")

    command = [tmp_path / "from-wheel/bin/mlm-pretrain", "demo", "--out", "demo"]
    demo = processes.start(*command, cwd=tmp_path, env={"HF_HUB_OFFLINE": "1"}).finish(timeout=580)
    loss, frequencies = map(float, re.findall(r"Held-out loss of .*: +([\d.]+)", demo.out))
    assert loss < frequencies - 1
    assert loss == pytest.approx(read_lines(tmp_path / "demo/run/eval.jsonl")[-1]["loss"], abs=1e-3)
    assert demo.log.index("waiting for shards") < demo.log.index("starting the producer")
    assert demo.out.count("[MASK]") == 3
