import pytest

from tests.stream.runs import continual


@pytest.fixture
def job(processes, tmp_path):
    return continual(processes, tmp_path / "job")


@pytest.fixture
def noted(tmp_path):
    return tmp_path / "noted"
