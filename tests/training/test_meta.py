"""The GPU's path, on the meta device: it has no values, so whatever would wait for a GPU raises there."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from mlm_pretrain.hardware.device import PRECISIONS
from tests.models.encoders import save_encoder
from tests.models.samples import VOCABULARY, make_learner, make_records, save_peer

META = torch.device("meta")


class Watcher(TorchDispatchMode):
    """Catches what the meta device lets pass: tensors left on the CPU, and products of mixed precision."""

    def __init__(self):
        super().__init__()
        self.operations, self.product_types, self.product_sizes = set(), set(), set()
        self.added_to = set()  # the shapes of the tables that had rows added to them

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        result = operation(*args, **kwargs or {})
        name = operation.overloadpacket.__name__
        inputs, outputs = ([t for t in tree_leaves(side) if torch.is_tensor(t)] for side in ((args, kwargs), result))
        is_upload = name == "_to_copy" and result.is_meta and kwargs.get("non_blocking")
        # Checkpointing makes an empty placeholder.
        assert is_upload or all(t.is_meta or not t.numel() for t in inputs + outputs), f"{name} has a CPU tensor"
        self.operations.add(name)
        if name in ("mm", "addmm", "_flash_attention_forward"):
            self.product_types |= {tensor.dtype for tensor in inputs[:3]}
            self.product_sizes |= {size for tensor in inputs[:3] for size in tensor.shape}
        if name == "index_add_":
            self.added_to.add(tuple(result.shape))
        if name == "_flash_attention_forward":
            assert args[3].dtype == args[4].dtype == torch.int32
        return result


@pytest.mark.parametrize("checkpointing", [False, True], ids=["plain", "checkpointed"])
@pytest.mark.parametrize("lengths", [[30, 8, 21, 13], [16] * 4], ids=["padded", "full"])
@pytest.mark.parametrize(
    ("family", "precision", "dropout", "attention", "dtype"),
    [
        ("bert", "bf16", 0.0, "variable-length", torch.bfloat16),
        ("roberta", "fp16", 0.0, "variable-length", torch.float16),
        ("roberta", "bf16", 0.1, "variable-length", torch.bfloat16),
        ("bert", "fp32", 0.1, "padded", torch.float32),
    ],
)
def test_forward_backward_and_clipping_stay_on_the_device(
    tmp_path, family, precision, dropout, attention, dtype, lengths, checkpointing
):
    save_peer(tmp_path, family)
    options = {"precision": precision, "dropout": dropout, "activation_checkpointing": checkpointing}
    learner = make_learner(tmp_path, META, batch_size=2, grad_accum=2, **options)
    prepared = learner.prepare(make_records(lengths), 0)
    with Watcher() as watcher:
        learner.accumulate(prepared)
        assert learner.clip().is_meta
    assert attention in learner.forward_name
    assert watcher.product_types == {dtype}
    assert "embedding_dense_backward" in watcher.operations and (VOCABULARY, 32) in watcher.added_to
    assert ("_flash_attention_backward" in watcher.operations) == (attention == "variable-length")


@pytest.mark.parametrize("precision", ["bf16", "fp32"])
def test_an_odd_vocabulary_is_multiplied_at_an_aligned_size(tmp_path, precision):
    save_peer(tmp_path, vocab_size=1001)
    learner = make_learner(tmp_path, META, precision=precision)
    prepared = learner.prepare(make_records([30, 8]), 0)
    with Watcher() as watcher:
        learner.accumulate(prepared)
    assert max(watcher.product_sizes) == 1024 and 1001 not in watcher.product_sizes


@pytest.mark.parametrize(
    "mistake",
    [
        lambda tensor: tensor.sum().item(),
        lambda tensor: tensor[tensor > 0],
        lambda tensor: tensor.gather(0, torch.tensor([0])),
        lambda tensor: torch.ones(3).to(META),
    ],
    ids=["read", "index by mask", "index on the CPU", "blocking copy"],
)
def test_such_mistakes_would_be_noticed(mistake):
    with pytest.raises((RuntimeError, AssertionError)), Watcher():
        mistake(torch.ones(3, device=META))


@pytest.mark.parametrize(("precision", "attention"), [("bf16", "variable-length"), ("fp32", "padded")])
def test_modernbert_stays_on_the_device(tmp_path, precision, attention):
    save_encoder(tmp_path, "modernbert")
    learner = make_learner(tmp_path, META, precision=precision)
    prepared = learner.prepare(make_records([30, 8, 21, 13]), 0)
    with Watcher() as watcher:
        learner.accumulate(prepared)
    assert attention in learner.forward_name and watcher.product_types == {PRECISIONS[precision]}
