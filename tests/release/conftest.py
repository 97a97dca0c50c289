"""What each release promised its users, checked against that release's own code from git history.

Programs that follow its manual keep working, and what it stored keeps opening. Today's code may add flags, keys and
fields, and have other defaults and wording. These tests know nothing of the project's modules.
"""

import os
import subprocess
import sys

import pytest

from tests.release.comparing import assert_kept
from tests.release.versions import HERE, RELEASES, Version
from tests.support import ROOT, Processes


@pytest.fixture(scope="session")
def released_code(tmp_path_factory):
    folders = {name: tmp_path_factory.mktemp(f"{name}-release") for name in RELEASES}
    for name, commit in RELEASES.items():
        try:
            archive = subprocess.run(["git", "archive", commit], cwd=ROOT, capture_output=True, check=True).stdout
        except (FileNotFoundError, subprocess.CalledProcessError):
            give_up = pytest.fail if os.environ.get("GITHUB_ACTIONS") else pytest.skip
            give_up(f"git finds no commit {commit[:7]}, a release, here. Use a full clone, or `git fetch --unshallow`.")
        subprocess.run(["tar", "-x", "-C", folders[name]], input=archive, check=True)
    return folders


@pytest.fixture(scope="session")
def fork_server(released_code, tmp_path_factory):
    processes = Processes(tmp_path_factory.mktemp("logs"))
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    env = {"HF_HUB_OFFLINE": "1", "COLUMNS": "200"}
    command = [sys.executable, "-P", HERE / "fork_server.py", tmp_path_factory.mktemp("bytecode")]
    with processes.start(*command, env=env, **pipes) as server:
        yield server


@pytest.fixture(params=RELEASES)
def release(request, released_code, processes, fork_server):
    """Each in turn, unless the test is marked with `only`."""
    return Version(request.param, released_code[request.param], processes, fork_server)


@pytest.fixture
def today(processes, fork_server):
    return Version("today", ROOT, processes, fork_server)


@pytest.fixture(scope="session")
def models(fork_server, tmp_path_factory):
    """A folder with a small pretrained model of each family, made by transformers."""
    folder, processes = tmp_path_factory.mktemp("models"), Processes(tmp_path_factory.mktemp("logs"))
    Version("today", ROOT, processes, fork_server).ask("make_models", folder=folder)
    return folder


@pytest.fixture(autouse=True)
def work(tmp_path, monkeypatch):
    """Each test works in an empty directory."""
    (tmp_path / "work").mkdir()
    monkeypatch.chdir(tmp_path / "work")
    return tmp_path / "work"


@pytest.fixture
def same(release, today, work):
    """Do `scenario(version)` with each version, at the same path. Today must give all that the release gives."""

    def compare(scenario):
        expected = scenario(release)
        assert expected
        work.rename(work.with_name("released"))
        work.mkdir()
        os.chdir(work)
        assert_kept(expected, scenario(today))
        return expected

    return compare
