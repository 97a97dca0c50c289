"""Whole runs, and serving."""

import pytest

from mlm_pretrain.config.serving import Decoding, Loading
from mlm_pretrain.serving.loading import dtype_for
from mlm_pretrain.serving.source import Source
from tests.evaluation.test_evaluation import assert_a_whole_run_follows_fp32_on_the_cpu
from tests.models.samples import save_peer
from tests.serving import samples

pytestmark = pytest.mark.gpu


def test_a_whole_run_follows_the_cpu(processes, tmp_path, objective):
    assert_a_whole_run_follows_fp32_on_the_cpu(processes, tmp_path, objective, "cuda")


@pytest.mark.parametrize("small", [False, True])
def test_serving(tmp_path, gpu, small):
    samples.save(causal := tmp_path / "causal", samples.make_reciter("abcdef"))
    save_peer(masked := tmp_path / "masked")
    model, filler = (Source(str(f), Loading(device="cuda"), small=small).current.model for f in (causal, masked))
    assert (model.network.dtype, model.network.device) == (dtype_for(gpu, small=small), gpu)
    assert model.decode(model.generate(model.encode("ab"), Decoding(), lambda: False)) == "cdef"
    assert len(filler.fill("w7 [MASK]")[0]) == 5
