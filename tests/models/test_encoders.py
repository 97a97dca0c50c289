"""The encoders beyond BERT, each against transformers: DistilBERT and ModernBERT, and others through the adapter."""

import json

import pytest
import torch
import transformers
from bert4torch.models import build_transformer_model
from safetensors.torch import load_file, save_file

from mlm_pretrain.common.errors import UserError
from mlm_pretrain.models.batch import Layout
from mlm_pretrain.models.families import modernbert
from mlm_pretrain.models.forward_choice import choose_scoring_forward
from mlm_pretrain.models.loading import load_model
from mlm_pretrain.models.snapshot import Snapshot
from mlm_pretrain.models.tuned.attention import local_attention
from tests.causal.test_causal_step import Largest
from tests.models.encoders import ENCODERS, gradient_error, save_encoder
from tests.models.samples import POSITIONS, make_learner, make_records, run_peer, start, train, write_vocabulary

RECORDS = make_records([POSITIONS, 1, 17, 5, 33])


def assert_step_matches(folder, peer, tolerance=1e-4, **options):
    learner = make_learner(folder, **{"recipe": "stock", "dropout": 0.0, "batch_size": len(RECORDS)} | options)
    outcome, expected = train(learner, RECORDS), run_peer(peer, RECORDS).loss
    expected.backward()
    assert outcome.loss == pytest.approx(expected.item(), abs=tolerance)
    assert gradient_error(learner.model, peer) < tolerance
    return learner


@torch.no_grad()
def assert_encoder_and_head_apart(model, peer):
    batch, ids = model.batch(RECORDS[:1]).at_every_token(), torch.from_numpy(RECORDS[0].ids)[None]
    with model.in_mode(training=False):
        for forward in (model.architecture.reference(model.network), choose_scoring_forward(model, ids.device)):
            states = forward.encode(batch)
            torch.testing.assert_close(states, peer.base_model(ids).last_hidden_state[0], atol=1e-4, rtol=0)
            torch.testing.assert_close(forward.logits(states), peer(ids).logits[0], atol=1e-4, rtol=0)


@pytest.mark.parametrize("family", ENCODERS)
def test_the_first_step_matches_and_the_checkpoint_reloads_with_the_same_logits(tmp_path, family):
    learner = assert_step_matches(tmp_path, peer := save_encoder(tmp_path, family))
    assert ("tuned path" in learner.forward_name) == (family in ("distilbert", "modernbert"))

    (saved := tmp_path / "saved").mkdir()
    Snapshot.of(learner.model).write(saved)
    reloaded, report = transformers.AutoModelForMaskedLM.from_pretrained(saved, output_loading_info=True)
    assert type(reloaded) is type(peer) and not report["missing_keys"] and not report["unexpected_keys"]
    theirs, before = (run_peer(one, RECORDS[:1]).logits[0, RECORDS[0].labelled] for one in (reloaded, peer))
    assert not torch.allclose(theirs, before, atol=1e-3)
    for model in (learner.model, load_model(saved)):
        with model.in_mode(training=False):
            ours = model.architecture.reference(model.network)(model.batch(RECORDS[:1]))
        torch.testing.assert_close(ours, theirs, atol=1e-4, rtol=0)
    assert_encoder_and_head_apart(learner.model, reloaded.eval())
    assert model.max_length == POSITIONS
    assert (saved / "bert4torch_config.json").exists() == (family == "distilbert")


def test_modernbert_saves_its_rotation_under_the_names_of_transformers_4_too(tmp_path):
    save_encoder(tmp_path, "modernbert", global_rope_theta=300.0, local_rope_theta=50.0)
    (saved := tmp_path / "saved").mkdir()
    Snapshot.of(load_model(tmp_path)).write(saved)
    config = json.loads((saved / "config.json").read_text())
    assert (config["global_rope_theta"], config["local_rope_theta"]) == (300, 50)


def test_bert4torch_loads_a_distilbert_checkpoint(tmp_path):
    peer = save_encoder(tmp_path, "distilbert")
    (saved := tmp_path / "saved").mkdir()
    Snapshot.of(load_model(tmp_path)).write(saved)
    network = build_transformer_model(str(saved / "bert4torch_config.json"), str(saved), with_mlm=True, verbose=0)
    ids = torch.from_numpy(RECORDS[0].ids)[None]
    torch.testing.assert_close(network.eval()([ids])[-1], peer(ids).logits, atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("family", "variant"),
    [
        ("modernbert", {"num_hidden_layers": 2, "local_attention": 14}),  # Its last layer is local.
        ("modernbert", {"norm_bias": True, "mlp_bias": True, "attention_bias": True, "classifier_bias": True}),
        ("modernbert", {"tie_word_embeddings": False, "decoder_bias": False, "norm_eps": 0.1}),
        ("modernbert", {"hidden_activation": "silu", "classifier_activation": "relu", "global_attn_every_n_layers": 2}),
        ("modernbert", {"rope_scaling": {"rope_type": "linear", "factor": 3.0}, "local_rope_theta": 50.0}),
        ("distilbert", {"tie_word_embeddings": False, "activation": "relu", "sinusoidal_pos_embds": True}),
        ("deberta-v2", {"legacy": False}),
        ("albert", {"tie_word_embeddings": False}),
    ],
    ids=str,
)
def test_other_configs_match(tmp_path, caplog, family, variant):
    assert_step_matches(tmp_path, save_encoder(tmp_path, family, **variant))
    assert not caplog.records


@pytest.mark.parametrize("options", [{"dropout": 1e-12}, {"activation_checkpointing": True}], ids=str)
@pytest.mark.parametrize("family", ["modernbert", "distilbert", "deberta-v2"])
def test_the_paths_for_dropout_and_for_checkpointing_match(tmp_path, caplog, family, options):
    assert_step_matches(tmp_path, save_encoder(tmp_path, family), **options)
    assert not caplog.records


@pytest.mark.parametrize("family", ["modernbert", "distilbert", "mpnet"])
def test_half_precision_differs_only_by_rounding(tmp_path, caplog, family):
    assert_step_matches(tmp_path, save_encoder(tmp_path, family), 0.1, precision="bf16")
    assert not caplog.records


@pytest.mark.parametrize("family", ["modernbert", "distilbert", "electra"])
def test_dropout_acts_follows_the_seed_and_leaves_the_saved_rates_alone(tmp_path, family):
    save_encoder(tmp_path, family)
    learners = [make_learner(tmp_path, dropout=rate, recipe="fast") for rate in (0.0, 0.3, 0.3)]
    without, first, second = (train(learner, RECORDS).loss for learner in learners)
    assert without != first == second
    assert 0.3 not in learners[1].model.architecture.for_transformers().values()


@pytest.mark.parametrize("wrong", [-1, 1, 1000])
def test_the_start_up_check_finds_a_wrong_window(tmp_path, monkeypatch, caplog, wrong):
    monkeypatch.setattr(modernbert, "local_attention", lambda *call, window: local_attention(*call, window + wrong))
    learner = assert_step_matches(tmp_path, save_encoder(tmp_path, "modernbert", local_attention=56))
    assert "differs from transformers" in caplog.text and learner.forward_name == "transformers' forward pass"


def test_local_attention_needs_memory_in_proportion_to_the_length():
    def largest(length):
        rows, layout = torch.randn(3, length, 2, 8, requires_grad=True), Layout.of([length])
        with Largest() as seen:
            local_attention(*rows, layout, layout, 0.1, window=16).sum().backward()
        return seen.elements

    assert largest(4096) == 4 * largest(1024) < 4096 * 100


def test_a_size_of_modernbert_trains_with_8192_positions_and_loads_in_transformers(tmp_path):
    learner = make_learner("modernbert-tiny", tokenizer=str(write_vocabulary(tmp_path)), max_length=8192)
    assert "tuned path" in learner.forward_name and train(learner, make_records([8192, 300])).finite
    (saved := tmp_path / "saved").mkdir()
    Snapshot.of(learner.model).write(saved)
    peer, records = transformers.AutoModelForMaskedLM.from_pretrained(saved), make_records([300])
    assert learner.score(records)["loss"] == pytest.approx(run_peer(peer, records).loss.item(), abs=1e-4)


def rewrite(folder, change):
    path = folder / "model.safetensors"
    save_file(change(load_file(path)), path, {"format": "pt"})


def test_a_body_without_its_head_gets_a_new_one_and_keeps_its_pooler(tmp_path, caplog):
    config = save_encoder(tmp_path, "albert").config
    (body := transformers.AutoModel.from_config(config)).save_pretrained(tmp_path)
    first, second = (Snapshot.of(start(tmp_path)).tensor_files["model.safetensors"] for _ in range(2))
    assert "of the MLM head, which start anew" in caplog.text
    assert all(first[f"albert.{name}"].equal(tensor) for name, tensor in body.state_dict().items())
    assert all(first[name].equal(second[name]) for name in first)


@pytest.mark.parametrize(
    ("change", "said"),
    [
        (lambda tensors: {n: t for n, t in tensors.items() if "layer.1.output.dense" not in n}, "would stay random"),
        (lambda tensors: tensors | {"electra.embeddings.LayerNorm.bias": torch.ones(3)}, r"has shape \(3,\)"),
    ],
    ids=["missing", "wrong shape"],
)
def test_weights_that_do_not_fit_are_refused(tmp_path, change, said):
    save_encoder(tmp_path, "electra")
    rewrite(tmp_path, change)
    with pytest.raises(UserError, match=said):
        start(tmp_path)


def test_weights_that_the_config_has_no_place_for_are_named(tmp_path, caplog):
    peer = save_encoder(tmp_path, "electra")
    peer.config.num_hidden_layers = 1
    peer.config.save_pretrained(tmp_path)
    start(tmp_path)
    assert "the config has no place for encoder.layer.1." in caplog.text


def test_of_two_different_biases_the_one_that_transformers_uses_is_trained(tmp_path):
    """As in the published ALBERT."""
    save_encoder(tmp_path, "albert")
    rewrite(tmp_path, lambda tensors: tensors | {"predictions.decoder.bias": torch.randn(120)})
    assert_step_matches(tmp_path, transformers.AutoModelForMaskedLM.from_pretrained(tmp_path))


@pytest.mark.parametrize("kind", ["bart", "reformer", "perceiver", "t5"])
def test_what_is_no_encoder_of_any_text_is_refused(tmp_path, kind):
    (write_vocabulary(tmp_path) / "config.json").write_text(json.dumps({"model_type": kind}))
    with pytest.raises(UserError, match=f"'{kind}' is not supported"):
        start(tmp_path, from_scratch=True)


def test_a_published_shape_takes_a_smaller_tokenizer_from_scratch(tmp_path):
    save_encoder(tmp_path, "modernbert", pad_token_id=119)
    model = start(tmp_path, from_scratch=True, tokenizer=str(write_vocabulary(tmp_path / "own", size=50)))
    assert (model.vocab_size, model.network.config.pad_token_id) == (50, 0)


@pytest.mark.parametrize("family", ["modernbert", "distilbert", "electra"])
def test_a_checkpoints_tokenizer_gives_only_what_its_model_takes(tmp_path, family):
    save_encoder(tmp_path, family)
    (saved := tmp_path / "saved").mkdir()
    Snapshot.of(start(tmp_path)).write(saved)
    assert ("token_type_ids" in transformers.AutoTokenizer.from_pretrained(saved)("w7")) == (family == "electra")


def test_a_head_of_its_own_is_kept_though_the_config_calls_it_tied(tmp_path):
    peer = save_encoder(tmp_path, "modernbert", tie_word_embeddings=False)
    peer.config.tie_word_embeddings = True
    peer.config.save_pretrained(tmp_path)
    assert not assert_step_matches(tmp_path, peer).model.architecture.for_transformers()["tie_word_embeddings"]


@pytest.mark.parametrize("kind", ["electra", "own"])
def test_a_models_own_code_is_never_run(tmp_path, kind):
    save_encoder(tmp_path, "electra")
    (tmp_path / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    own = {"model_type": kind, "auto_map": {"AutoConfig": "own.Config", "AutoModelForMaskedLM": "own.Model"}}
    (tmp_path / "config.json").write_text(json.dumps(json.loads((tmp_path / "config.json").read_text()) | own))
    with pytest.raises(UserError, match="code"):
        start(tmp_path)
    assert not (tmp_path / "ran").exists()


def test_nor_are_kernels_from_the_hub(tmp_path):
    save_encoder(tmp_path, "modernbert")
    assert not make_learner(tmp_path).model.network.use_kernels
