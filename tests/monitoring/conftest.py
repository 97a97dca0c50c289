import pytest

from tests.guards.texts import reader


@pytest.fixture
def job(processes, tmp_path):
    return reader(processes, tmp_path / "job")
