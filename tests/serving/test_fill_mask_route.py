import pytest
import transformers

from mlm_pretrain.config.serving import MAX_BODY_BYTES
from mlm_pretrain.models.loading import load_model
from mlm_pretrain.serving.fill_mask import Bert4torchFiller
from tests.models.samples import POSITIONS, save_peer
from tests.serving.servers import serving


def test_one_mask_gives_a_list_and_several_a_list_each_as_in_the_pipeline(masked, masked_server):
    pipeline = transformers.pipeline("fill-mask", str(masked), device="cpu")
    for text in ("w7 [MASK] unknown w9", "[MASK] w8 [MASK]"):
        assert masked_server.fill(text).json() == pipeline(text)


def test_it_predicts_what_the_fill_mask_command_does(masked, masked_server):
    (expected,) = Bert4torchFiller(load_model(str(masked))).fill("w7 [MASK] w9")
    found = masked_server.fill("w7 <mask> w9").json()
    assert [(one["token"], one["token_str"], one["sequence"], one["score"]) for one in found] == [
        (one.token, one.token_str, one.sequence, pytest.approx(one.score, rel=1e-3)) for one in expected
    ]


@pytest.mark.parametrize("body", [{}, {"inputs": ""}, {"inputs": 5}, {"inputs": ["[MASK]"]}, {"inputs": "w7"}], ids=str)
def test_bad_inputs_are_named(masked_server, body):
    response = masked_server.call("post", "/fill-mask", json=body)
    assert response.status_code == 400
    assert response.json()["error"].startswith("inputs")


@pytest.mark.parametrize(("data", "status"), [(b"{", 400), (b" " * (MAX_BODY_BYTES + 1), 413)], ids=["broken", "large"])
def test_bad_bodies(masked_server, data, status):
    response = masked_server.call("post", "/fill-mask", data=data)
    assert response.status_code == status
    assert response.json()["error"].startswith("body")


@pytest.mark.parametrize("family", ["bert", "roberta"])
def test_a_text_may_fill_the_positions_but_not_pass_them(tmp_path, masked, family):
    save_peer(tmp_path, family)
    transformers.AutoTokenizer.from_pretrained(masked).save_pretrained(tmp_path)
    with serving(tmp_path) as client:
        assert client.fill("w7 " * (POSITIONS - 3) + "[MASK]").ok
        assert f"inputs has {POSITIONS + 1} tokens" in client.fill("w7 " * (POSITIONS - 2) + "[MASK]").json()["error"]


def test_a_causal_model_points_to_its_route(causal_server):
    response = causal_server.fill("a [MASK]")
    assert response.status_code == 400
    assert "Use PUT /yuan" in response.json()["error"]
