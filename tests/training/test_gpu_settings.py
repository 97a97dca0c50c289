"""The process's settings for a GPU. torch keeps them without one too, so only the card is a stand-in."""

import pytest
import torch

from mlm_pretrain.config.serving import Loading
from mlm_pretrain.hardware.device import tune, without_tf32
from mlm_pretrain.serving import source
from tests.gpus import raising

GPU = torch.device("cuda", 0)
MATMUL, ONEDNN = torch.backends.cuda.matmul, torch.backends.mkldnn.matmul


@pytest.fixture(autouse=True)
def card(monkeypatch):
    monkeypatch.setattr(torch.cuda, "set_device", lambda _: None)
    for name in ("PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF"):
        monkeypatch.delenv(name, raising=False)
    before, allocator = ONEDNN.fp32_precision, []
    real = torch._C._accelerator_setAllocatorSettings
    monkeypatch.setattr(torch._C, "_accelerator_setAllocatorSettings", lambda it: real(it) or allocator.append(it))
    yield allocator
    MATMUL.allow_tf32, ONEDNN.fp32_precision = False, before
    torch.backends.cuda.enable_cudnn_sdp(True)


def test_tf32_goes_off_and_on_again_after_the_cpu_was_tuned():
    tune(GPU)
    ONEDNN.fp32_precision = "bf16"
    with without_tf32(GPU):
        assert not MATMUL.allow_tf32 and MATMUL.fp32_precision == "ieee"
    assert MATMUL.allow_tf32 and ONEDNN.fp32_precision == "bf16"


def test_torch_can_tell_the_precision_of_a_gpu_that_is_tuned_after_the_cpu():
    ONEDNN.fp32_precision = "bf16"
    tune(GPU)
    assert torch.get_float32_matmul_precision() == "high"


def test_the_allocators_segments_grow_unless_the_user_has_set_it_up(card, monkeypatch):
    tune(GPU)
    monkeypatch.setenv("PYTORCH_CUDA_ALLOC_CONF", "expandable_segments:False")
    tune(GPU)
    assert card == ["expandable_segments:True"]


def test_serve_and_chat_turn_cudnns_attention_off_before_they_load(tmp_path, monkeypatch):
    monkeypatch.setattr(source, "choose_device", lambda _: GPU)
    monkeypatch.setattr(source, "load", raising(NotImplementedError()))
    with pytest.raises(NotImplementedError):
        source.Source(str(tmp_path), Loading())
    assert not torch.backends.cuda.cudnn_sdp_enabled()
