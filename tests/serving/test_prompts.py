"""What a text may cost, and what the model could not read of it."""

import json
from concurrent.futures import ThreadPoolExecutor

import pytest
import transformers
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import AddedToken, Tokenizer, models, normalizers

from mlm_pretrain.common import UserError
from mlm_pretrain.config.serving import MAX_BODY_BYTES
from mlm_pretrain.serving.causal import CausalModel
from mlm_pretrain.serving.fill_mask import MaskedModel
from mlm_pretrain.serving.prompts import PIECE, parts_of
from tests.models.samples import POSITIONS, save_peer
from tests.serving.samples import CONTEXT, byte_tokenizer
from tests.serving.servers import question, serving

ROOM = MAX_BODY_BYTES - 100


@pytest.fixture
def tokenized(monkeypatch):
    """The number of tokens that each call of a tokenizer made."""
    counts, call = [], transformers.PreTrainedTokenizerBase.__call__

    def counting(*arguments, **options):
        encoded = call(*arguments, **options)
        counts.append(len(encoded["input_ids"]))
        return encoded

    monkeypatch.setattr(transformers.PreTrainedTokenizerBase, "__call__", counting)
    return counts


@pytest.mark.parametrize("text", ["." * ROOM, " " * (ROOM // 2) + "." * (ROOM // 2)], ids=["dense", "dense at its end"])
def test_a_text_that_is_far_too_long_is_refused_after_few_tokens(causal_server, masked_server, tokenized, text):
    asks = [
        lambda: causal_server.yuan(json=question(text))["exceptionMsg"],
        lambda: causal_server.post("/generate", text).json()["error"],
        lambda: masked_server.fill("[MASK]" + text).json()["error"],
        lambda: masked_server.post("/fill", "[MASK]" + text).json()["error"],
    ]
    with ThreadPoolExecutor(len(asks)) as pool:
        assert all("has more than the" in message for message in pool.map(lambda ask: ask(), asks))
    assert 0 < sum(tokenized) < len(asks) * 2 * PIECE


@pytest.mark.parametrize("filling", [" " * PIECE, "x" * PIECE + " "], ids=["spaces", "long words"])
def test_a_large_text_of_few_tokens_is_answered(masked, masked_server, filling):
    text = filling * 20 + "w7 [MASK]"
    assert masked_server.fill(text).json() == transformers.pipeline("fill-mask", str(masked), device="cpu")(text)


def test_a_text_of_several_pieces_may_fill_the_context_exactly(masked_server):
    words = ["w100".rjust(PIECE + 1)] * (POSITIONS - 3)  # The first few are cut in two.
    assert masked_server.fill("".join(words) + " [MASK]").ok
    assert f"has {POSITIONS + 1} tokens" in masked_server.fill("".join(words) + " [MASK] w7").json()["error"]


def test_a_text_that_is_mostly_spaces_is_refused_without_being_tokenized_whole(masked_server):
    text = "[MASK]" + " " * (9 * PIECE) + "w7 " * 2 * POSITIONS
    assert f"more than the {POSITIONS} tokens" in masked_server.fill(text).json()["error"]


@pytest.mark.parametrize("side", ["lstrip", "rstrip"])
def test_spaces_that_a_token_takes_in_are_not_counted_and_those_on_its_other_side_are(side):
    tokenizer = byte_tokenizer(mask_token=AddedToken("<mask>", special=True, **{side: True}))
    causal, masked = CausalModel(None, tokenizer, CONTEXT), MaskedModel(None, tokenizer, CONTEXT)
    spaces, codes = " \n\u3000" * PIECE, "\x1c" * 3 * PIECE
    inside, outside = ("a{}<mask>b", "a<mask>{}b")[:: 1 if side == "lstrip" else -1]
    valid = inside.format(spaces)
    assert causal.encode(valid) == masked.checked(valid).ids == tokenizer("a<mask>b").input_ids
    for text in (outside.format(spaces), inside.format(codes)):
        with pytest.raises(UserError, match=f"more than the {CONTEXT} tokens"):
            masked.checked(text)


def test_the_masks_are_bounded_by_the_size_of_their_answer(tmp_path):
    save_peer(tmp_path, max_position_embeddings=512)
    with serving(tmp_path) as client:
        assert len(client.fill("[MASK]" * 78 + " w7" * 432).json()) == 78
        assert len(client.fill("[MASK]" * 199).content) < 1.5e6
        assert client.fill("[MASK]" * 200).status_code == 400
        for path in ("/fill-mask", "/fill"):
            message = client.post(path, "[MASK]" * 510).json()["error"]
            assert "has 510 masks, but a text of 512 tokens may have at most 78" in message


def test_fill_keeps_the_users_text_and_fills_both_kinds_of_mask(masked, masked_server):
    answer = masked_server.post("/fill", "W7  <mask>\n🙂 w9[MASK]").json()
    assert [tuple(part.values()) for part in answer["parts"]] == [
        ("text", "W7  "),
        ("mask", "[MASK]"),
        ("text", "\n"),
        ("unread", "🙂"),
        ("text", " w9"),
        ("mask", "[MASK]"),
    ]
    expected = transformers.pipeline("fill-mask", str(masked), device="cpu")("W7  [MASK]\n🙂 w9[MASK]")
    kept = ("score", "token", "token_str")
    assert answer["masks"] == [[{key: one[key] for key in kept} for one in mask] for mask in expected]


def without_an_unknown_token():
    backend = Tokenizer(models.BPE({"a": 0, "b": 1, " ": 2, "가": 3}, []))
    backend.normalizer = normalizers.NFC()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=backend)


@pytest.fixture(scope="module")
def tokenizers(masked):
    in_python = transformers.BertJapaneseTokenizer(masked / "vocab.txt", word_tokenizer_type="basic")
    assert not in_python.is_fast
    fast = transformers.AutoTokenizer.from_pretrained(masked)
    return {"fast": fast, "python": in_python, "dropping": without_an_unknown_token()}


@pytest.mark.parametrize(
    ("name", "text", "unread"),
    [
        ("fast", "w7 nope w8北京 [UNK]", ["nope", "北", "京"]),
        ("fast", "w7 \ue000 w8\u0301 \u200b\x00", ["\ue000"]),  # All four are dropped, but only one can be seen.
        ("python", "w7 nope w8北 [MASK] [UNK]", ["nope", "北"]),
        ("dropping", "a🙂b 北a", ["🙂", "北"]),
        ("dropping", "a\u1100\u1161b", []),  # Two letters that make one syllable.
    ],
    ids=lambda value: json.dumps(value),
)
def test_what_is_unknown_or_dropped_is_unread(tokenizers, name, text, unread):
    assert [part.text for part in parts_of(text, tokenizers[name]) if part.kind == "unread"] == unread


@pytest.mark.parametrize("name", ["fast", "python"])
@given(pieces=st.lists(st.sampled_from(["w7", " ", "\n", "[MASK]", "北", "🙂", "\u0301", "\ue000", "İ", "[UNK]"])))
def test_the_parts_are_the_whole_text_with_each_mask(tokenizers, name, pieces):
    tokenizer, text = tokenizers[name], "".join(pieces)
    parts = parts_of(text, tokenizer, tokenizer.mask_token_id)
    assert "".join(part.text for part in parts) == text
    assert [part.text for part in parts if part.kind == "mask"] == ["[MASK]"] * pieces.count("[MASK]")
