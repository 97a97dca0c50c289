import pytest
import torch

from mlm_pretrain.common.errors import UserError
from mlm_pretrain.models.loading import load_model
from mlm_pretrain.serving.fill_mask import Bert4torchFiller
from tests.models.samples import VOCABULARY, save_peer


@pytest.mark.parametrize("family", ["bert", "roberta"])
@pytest.mark.parametrize("text", ["w7 [MASK] w9 [MASK]", "w7 <mask> w9 <mask>", "w7 <mask> w9 [MASK]"])
def test_each_mask_gets_the_predictions_of_transformers(tmp_path, family, text):
    peer = save_peer(tmp_path, family)
    model = load_model(str(tmp_path))
    tokenizer = model.tokenizer
    model.network.train()
    first, second = Bert4torchFiller(model).fill(text, top_k=3)
    assert model.network.training

    ids = [tokenizer.cls_id, 7, tokenizer.mask_id, 9, tokenizer.mask_id, tokenizer.sep_id]
    scores, tokens = peer(torch.tensor([ids])).logits[0].softmax(-1).topk(3)
    for predictions, place in ((first, 2), (second, 4)):
        assert [prediction.token for prediction in predictions] == tokens[place].tolist()
        assert [prediction.score for prediction in predictions] == pytest.approx(scores[place].tolist(), rel=1e-4)
    assert first[0].token_str == f"w{first[0].token}"
    assert first[0].sequence == f"w7 w{first[0].token} w9 {tokenizer.mask_token}"


def test_only_tokens_that_the_tokenizer_has_are_offered(tmp_path):
    save_peer(tmp_path, vocab_size=VOCABULARY + 8)
    (predictions,) = Bert4torchFiller(load_model(str(tmp_path))).fill("[MASK]", top_k=1000)
    assert sorted(prediction.token for prediction in predictions) == list(range(VOCABULARY))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("w7 w8", r"Write \[MASK\]"),
        ("w7 " * 50 + "[MASK]", "53 tokens.*takes 40"),
        ("北京[MASK]".encode("gbk").decode(errors="surrogateescape"), "not UTF-8"),
    ],
)
def test_a_request_that_cannot_be_answered_says_why(tmp_path, text, message):
    save_peer(tmp_path)
    with pytest.raises(UserError, match=message):
        Bert4torchFiller(load_model(str(tmp_path))).fill(text)
