import pytest

from mlm_pretrain.hardware.device import choose_device


@pytest.fixture
def gpu():
    return choose_device("cuda")  # With no GPU these fail: they were asked for by name.
