"""Every forward pass computes the loss and the gradient that transformers computes."""

import pytest
import torch
import torch.nn.functional as F

from mlm_pretrain.models.families.bert import ReferenceBert, TunedBert
from mlm_pretrain.models.loading import load_model
from mlm_pretrain.models.tuned import cpu
from mlm_pretrain.models.tuned.attention import padded_attention
from tests.models.samples import FAMILIES, POSITIONS, gradient_error, make_records, run_peer, save_peer

PATHS = {
    "blockwise": lambda network, dtype: TunedBert(network, dtype, cpu.block_attention, cpu.dropout),
    "padded": lambda network, dtype: TunedBert(network, dtype, padded_attention),
    "reference": ReferenceBert,
}


def errors(folder, peer, records, path, dtype=torch.float32):
    model = load_model(str(folder), dropout=0.0)
    model.network.train()
    batch = model.batch(records)
    loss = F.cross_entropy(PATHS[path](model.network, dtype)(batch).float(), batch.labels)
    loss.backward()
    expected = run_peer(peer, records).loss
    expected.backward()
    return abs(loss.item() / expected.item() - 1), gradient_error(model, peer)


@pytest.mark.parametrize("path", PATHS)
@pytest.mark.parametrize("lengths", [[POSITIONS] * 3, [POSITIONS, 1, 17, 5]], ids=["full", "padded"])
@pytest.mark.parametrize("family", FAMILIES)
def test_loss_and_gradient_match_transformers(tmp_path, family, lengths, path):
    peer = save_peer(tmp_path, family)
    assert max(errors(tmp_path, peer, make_records(lengths), path)) < 1e-4


@pytest.mark.parametrize("path", PATHS)
@pytest.mark.parametrize("family", ["bert", "roberta"])
def test_id_0_and_the_pad_id_inside_a_record_are_treated_as_in_transformers(tmp_path, family, path):
    peer = save_peer(tmp_path, family)
    records = make_records([12, 9])
    records[0].ids[[0, 4]] = 0, 1
    assert max(errors(tmp_path, peer, records, path)) < 1e-4


@pytest.mark.parametrize(
    "variant",
    [
        {"tie_word_embeddings": False},
        {"num_hidden_layers": 1},
        {"layer_norm_eps": 0.1},
        *({"hidden_act": name} for name in ("gelu_new", "gelu_fast", "quick_gelu", "relu", "silu", "swish", "mish")),
    ],
    ids=str,
)
def test_other_configs_match_transformers(tmp_path, variant):
    peer = save_peer(tmp_path, **variant)
    assert max(errors(tmp_path, peer, make_records([20, 11]), "blockwise")) < 1e-4


@pytest.mark.parametrize("path", PATHS)
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.bfloat16, 5e-2), (torch.float16, 1e-2)])
def test_half_precision_differs_only_by_rounding(tmp_path, path, dtype, tolerance):
    peer = save_peer(tmp_path)
    assert 1e-5 < max(errors(tmp_path, peer, make_records([30, 11, 19]), path, dtype)) < tolerance
