import pytest

from mlm_pretrain.common import program
from mlm_pretrain.serving import source
from tests.browser import page  # noqa: F401
from tests.models.samples import save_peer
from tests.serving import samples
from tests.serving.servers import serving


@pytest.fixture(autouse=True)
def plain_environment(monkeypatch):
    for name in ("PORT", "MLM_PRETRAIN_TOKEN"):
        monkeypatch.delenv(name, raising=False)
    program.set_up_log()


@pytest.fixture(scope="session")
def causal(tmp_path_factory):
    return samples.save(tmp_path_factory.mktemp("causal"), samples.make_causal())


@pytest.fixture(scope="session")
def endless(tmp_path_factory):
    return samples.save(tmp_path_factory.mktemp("endless"), samples.make_endless())


@pytest.fixture(scope="session")
def masked(tmp_path_factory):
    save_peer(folder := tmp_path_factory.mktemp("masked"))
    return folder


@pytest.fixture
def run(tmp_path, monkeypatch):
    monkeypatch.setattr(source, "POLL_SECONDS", 0.02)
    return samples.Run(tmp_path / "run")


@pytest.fixture(scope="module")
def causal_server(causal):
    with serving(causal, tokens_to_generate=8) as client:
        yield client


@pytest.fixture(scope="module")
def masked_server(masked):
    with serving(masked) as client:
        yield client
