"""GPT-2 and Llama: what they start from, what is saved, and the text that they continue."""

import json

import pytest
import torch
import transformers
from bert4torch.models import build_transformer_model
from safetensors.torch import load_file, save_file

from mlm_pretrain.common.errors import UserError
from mlm_pretrain.evaluation import samples
from mlm_pretrain.models.configs import of_size
from mlm_pretrain.models.loading import load_model
from mlm_pretrain.models.snapshot import Snapshot
from tests.causal.samples import (
    END,
    EOS,
    FAMILIES,
    POSITIONS,
    assert_both_libraries_load,
    backend,
    make_records,
    save_peer,
    write_tokenizer,
)
from tests.models.samples import start, write_vocabulary

IDS = torch.from_numpy(make_records([POSITIONS])[0].ids)[None]


def saved(model, folder):
    folder.mkdir()
    Snapshot.of(model).write(folder)
    return folder


def logits_of(model):
    with torch.no_grad():
        return model.network.eval()([IDS])


def edit_config(folder, **changes):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


@pytest.mark.parametrize("tied", [True, False], ids=["tied", "untied"])
@pytest.mark.parametrize("family", FAMILIES)
def test_both_libraries_load_what_is_saved_with_its_chat_template(tmp_path, family, tied):
    peer = save_peer(tmp_path, family, tie_word_embeddings=tied, eos_token_id=[EOS, 7])
    folder = saved(load_model(str(tmp_path)), tmp_path / "saved")
    again = assert_both_libraries_load(folder, IDS, peer(IDS).logits)
    assert again.generation_config.eos_token_id == [EOS, 7]
    assert load_file(folder / "model.safetensors").keys() == load_file(tmp_path / "model.safetensors").keys()

    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    assert tokenizer.apply_chat_template([{"role": "user", "content": "Hi"}], tokenize=False) == f"user: Hi{END}"
    assert tokenizer(f"Bada 12 kilo!{END}").input_ids == backend().encode(f"Bada 12 kilo!{END}").ids
    assert (tokenizer.eos_token_id, tokenizer.pad_token_id, len(tokenizer)) == (EOS, EOS, EOS + 1)

    (folder / "config.json").unlink()
    torch.testing.assert_close(logits_of(load_model(str(folder))), peer(IDS).logits, atol=1e-4, rtol=0)


def test_a_chat_template_in_its_own_file_is_kept(tmp_path):
    save_peer(tmp_path)
    (tmp_path / "chat_template.jinja").write_text("« {{ messages[0].content }} »", encoding="utf-8")
    tokenizer = transformers.AutoTokenizer.from_pretrained(saved(load_model(str(tmp_path)), tmp_path / "saved"))
    assert tokenizer.apply_chat_template([{"role": "user", "content": "Hi"}], tokenize=False) == "« Hi »"


@pytest.mark.parametrize(("model", "family"), [("tiny", "gpt2"), ("llama-tiny", "llama")])
@pytest.mark.parametrize("vocabulary", ["byte-level", "wordpiece"])
def test_a_size_is_a_model_of_both_libraries(tmp_path, model, family, vocabulary):
    write_tokenizer(tmp_path) if vocabulary == "byte-level" else write_vocabulary(tmp_path, size=EOS + 1)
    started = start(model, tokenizer=str(tmp_path), objective="causal", max_length=64)
    config = assert_both_libraries_load(saved(started, tmp_path / "saved"), IDS, logits_of(started)).config
    assert (config.model_type, config.num_hidden_layers, config.max_position_embeddings) == (family, 2, 64)
    assert config.eos_token_id == (EOS if vocabulary == "byte-level" else 3)


@pytest.mark.parametrize("family", FAMILIES)
def test_a_config_file_starts_with_weights_as_large_as_in_transformers(tmp_path, family):
    peer = transformers.AutoModelForCausalLM.from_config(save_peer(tmp_path, family).config)
    model = start(tmp_path / "config.json", max_length=POSITIONS)
    ours = load_file(saved(model, tmp_path / "saved") / "model.safetensors")
    for name, parameter in peer.named_parameters():
        assert ours[name].norm().item() == pytest.approx(parameter.norm().item(), rel=0.15), name


def test_gpt2s_first_files_with_no_prefix_and_with_masks_load_in_silence(tmp_path, caplog):
    peer = save_peer(tmp_path)
    tensors = peer.transformer.state_dict() | {"h.0.attn.bias": torch.ones(1, 1, 4, 4)}
    save_file(tensors, tmp_path / "model.safetensors")
    torch.testing.assert_close(logits_of(load_model(str(tmp_path))), peer(IDS).logits, atol=1e-4, rtol=0)
    assert not caplog.records


def test_each_of_gpt2s_dropout_rates_is_its_own(tmp_path):
    save_peer(tmp_path, embd_pdrop=0.3, resid_pdrop=0.2, attn_pdrop=0.0)
    for dropout, expected in ((None, (0.3, 0.2, 0.0)), (0.0, (0.0, 0.0, 0.0))):
        network = load_model(str(tmp_path), dropout).network
        assert (network.embeddings.dropout.p, network.dropout_rate, network.attention_probs_dropout_prob) == expected


@pytest.mark.parametrize(
    ("family", "changes", "message"),
    [
        ("gpt2", {"scale_attn_by_inverse_layer_idx": True}, "scale_attn_by_inverse_layer_idx = True is not supported"),
        ("gpt2", {"n_embd": None}, "does not give hidden_size"),
        ("gpt2", {"n_layer": 3}, r"no weights for transformer\.h\.2\."),
        ("gpt2", {"n_head": 0}, "num_attention_heads is 0"),
        ("llama", {"rope_parameters": {"rope_type": "llama3", "factor": 8.0}}, "rope_type = 'llama3'"),
        ("llama", {"rope_parameters": None, "rope_scaling": {"type": "linear", "factor": 2}}, "rope_type = 'linear'"),
        ("llama", {"attention_bias": True}, "attention_bias"),
        ("llama", {"num_key_value_heads": 3}, "not a multiple"),
        ("llama", {"head_dim": 7}, "even width"),
    ],
)
def test_a_config_that_does_not_fit_is_refused(tmp_path, family, changes, message):
    save_peer(tmp_path, family)
    edit_config(tmp_path, **changes)
    with pytest.raises(UserError, match=message):
        start(tmp_path)


def test_the_objective_follows_from_the_model_unless_it_is_a_size(tmp_path):
    save_peer(tmp_path)
    assert start(tmp_path).kind.name == "causal"
    for model in (tmp_path, tmp_path / "config.json", "llama-tiny"):
        with pytest.raises(UserError, match="objective causal, but --objective is mlm"):
            start(model, tokenizer=str(tmp_path), objective="mlm")
    with pytest.raises(UserError, match="or pass --objective causal"):
        start("tiny", tokenizer=str(tmp_path))


@pytest.mark.parametrize("family", FAMILIES)
def test_a_continuation_is_transformers_up_to_the_end_of_the_context(tmp_path, family):
    peer, model = save_peer(tmp_path, family), load_model(str(tmp_path))
    prompt = samples.encode_prompt(model, "Bada kilo!")
    expected = peer.generate(torch.tensor([prompt]), do_sample=False, max_length=POSITIONS)[0, len(prompt) :].tolist()
    assert len(expected) > 10
    assert samples.continuation(model, prompt, seed=0, top_k=1) == backend().decode(expected)
    assert len({samples.continuation(model, prompt, seed) for seed in (0, 0, 1)}) == 2


def test_a_continuation_ends_with_the_document(tmp_path):
    save_peer(tmp_path)
    model = load_model(str(tmp_path))
    with torch.no_grad():
        model.network.LayerNormFinal.bias += 10
        model.network.lm_head.weight[EOS] = 10
    assert samples.continuation(model, [5], seed=0) == ""


def test_workaround_bert4torch_takes_id_0_for_padding_and_has_no_rate_for_the_embeddings():
    """When this fails, `build_network` no longer has to correct that."""
    given = of_size("tiny", 50, "gpt2").for_bert4torch() | {"embedding_dropout_prob": 0.3}
    tables = build_transformer_model(**given).embeddings
    assert (tables.word_embeddings.padding_idx, tables.dropout.p) == (0, 0.1)
