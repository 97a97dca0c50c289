"""What `build_network` corrects in bert4torch. When a test here fails, that correction is no longer needed."""

from dataclasses import replace

from bert4torch.models import build_transformer_model

from mlm_pretrain.models.configs import of_size


def plain_network(**changes):
    settings = replace(of_size("tiny", 50), **changes).for_bert4torch()
    return build_transformer_model(**settings, with_mlm=True, layer_norm_mode="torch_buildin")


def test_the_heads_norm_ignores_the_settings():
    norm = plain_network(layer_norm_eps=1e-5).mlmLayerNorm
    assert (norm.eps, norm.norm_mode) == (1e-12, "normal")


def test_the_embeddings_ignore_the_pad_id():
    tables = plain_network(model_type="roberta", pad_token_id=1).embeddings
    assert (tables.word_embeddings.padding_idx, tables.position_embeddings.padding_idx) == (0, None)
