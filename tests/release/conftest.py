"""What the release promised its users, checked against the release's own code from git history.

A later release may add flags, keys and fields. It may not remove or rename one, or change a default or a meaning.
These tests know nothing of the project's modules, so they need no change when those do.
"""

import os
import subprocess
import sys

import pytest

from tests.release.comparing import assert_kept
from tests.release.versions import COMMIT, HERE, Version
from tests.support import ROOT, Processes


@pytest.fixture(scope="session")
def released_code(tmp_path_factory):
    try:
        archive = subprocess.run(["git", "archive", COMMIT], cwd=ROOT, capture_output=True, check=True).stdout
    except (FileNotFoundError, subprocess.CalledProcessError):
        give_up = pytest.fail if os.environ.get("GITHUB_ACTIONS") else pytest.skip
        give_up(f"git finds no commit {COMMIT[:7]}, the release, here. Use a full clone, or `git fetch --unshallow`.")
    folder = tmp_path_factory.mktemp("release")
    subprocess.run(["tar", "-x", "-C", folder], input=archive, check=True)
    return folder


@pytest.fixture(scope="session")
def fork_server(released_code, tmp_path_factory):
    processes = Processes(tmp_path_factory.mktemp("logs"))
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    env = {"HF_HUB_OFFLINE": "1", "COLUMNS": "200"}
    with processes.start(sys.executable, "-P", HERE / "fork_server.py", env=env, **pipes) as server:
        yield server


@pytest.fixture
def released(released_code, processes, fork_server):
    return Version(released_code, processes, fork_server)


@pytest.fixture
def today(processes, fork_server):
    return Version(ROOT, processes, fork_server)


@pytest.fixture(scope="session")
def models(released_code, fork_server, tmp_path_factory):
    """A folder with a small pretrained model of each family, made by transformers."""
    folder, processes = tmp_path_factory.mktemp("models"), Processes(tmp_path_factory.mktemp("logs"))
    Version(released_code, processes, fork_server).ask("make_models", folder=folder)
    return folder


@pytest.fixture(autouse=True)
def work(tmp_path, monkeypatch):
    """Each test works in an empty directory."""
    (tmp_path / "work").mkdir()
    monkeypatch.chdir(tmp_path / "work")
    return tmp_path / "work"


@pytest.fixture
def same(released, today, work):
    """Do `scenario(version)` with each version, at the same path. Today must give all that the release gives."""

    def compare(scenario):
        expected = scenario(released)
        assert expected
        work.rename(work.with_name(f"released-{len(os.listdir(work.parent))}"))
        work.mkdir()
        os.chdir(work)
        assert_kept(expected, scenario(today))
        return expected

    return compare
