"""Leaving out the other tokens' last feed-forward changes neither logits nor gradients."""

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode
from transformers import AutoConfig, AutoModelForSequenceClassification, AutoModelForTokenClassification

from mlm_pretrain.finetuning.first_token import only_first_token

SHAPE = {"vocab_size": 50, "hidden_size": 16, "num_attention_heads": 2, "num_hidden_layers": 2, "pad_token_id": 0}


def compute(network):
    ids = torch.tensor([[5, 6, 7, 8, 9, 10], [11, 12, 13, 0, 0, 0]])
    with FlopCounterMode(display=False) as counter:
        logits = network.eval()(input_ids=ids, attention_mask=(ids > 0).long()).logits
    return [logits, *torch.autograd.grad(logits.square().sum(), [*network.parameters()])], counter.get_total_flops()


@pytest.mark.parametrize(
    ("kind", "family", "settings", "gains"),
    [
        *(
            (AutoModelForSequenceClassification, family, {}, True)
            for family in ("bert", "roberta", "xlm-roberta", "distilbert")
        ),
        (AutoModelForSequenceClassification, "bert", {"chunk_size_feed_forward": 2}, False),
        (AutoModelForSequenceClassification, "modernbert", {"classifier_pooling": "mean"}, False),
        (AutoModelForSequenceClassification, "electra", {}, False),
        (AutoModelForTokenClassification, "bert", {}, False),
    ],
)
def test_the_result_is_that_of_the_whole_network(kind, family, settings, gains):
    network = kind.from_config(AutoConfig.for_model(family, initializer_range=0.2, **SHAPE, **settings)).double()
    with only_first_token(network):
        found, less = compute(network)
    expected, whole = compute(network)
    torch.testing.assert_close(found, expected)
    assert (less < 0.7 * whole) == gains
