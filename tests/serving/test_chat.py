import io
import os
import pty
import select
import signal

import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st

from mlm_pretrain.cli import main
from mlm_pretrain.common.errors import UserError
from mlm_pretrain.config.serving import Decoding
from mlm_pretrain.serving.causal import CausalModel
from mlm_pretrain.serving.conversation import Conversation, TextStream, printable
from tests.serving import samples
from tests.serving.samples import CONTEXT, TEMPLATE, Peer
from tests.support import TRAINER


@pytest.fixture
def chat(monkeypatch, capsys):
    def run(model, typed, *flags, status=0):
        capsys.readouterr()
        monkeypatch.setattr("sys.stdin", io.StringIO(typed))
        assert main(["chat", "-p", str(model), "--device", "cpu", *map(str, flags)]) == status
        return capsys.readouterr()

    return run


def sentencepiece_tokenizer():
    """As Llama's: it marks spaces, drops the first of a text, and spells unknown characters in bytes."""
    pieces = ["<unk>", "<s>", "</s>", "▁", "a", "▁a", "好", *(f"<0x{byte:02X}>" for byte in range(256))]
    return transformers.LlamaTokenizer({piece: n for n, piece in enumerate(pieces)}, merges=[("▁", "a")])


BYTES, PIECES = (CausalModel(None, make(), CONTEXT) for make in (samples.byte_tokenizer, sentencepiece_tokenizer))


@pytest.mark.parametrize("model", [BYTES, PIECES], ids=["bytes", "pieces"])
@given(text=st.text("a 你好🙂é\n", max_size=12))
def test_a_stream_gives_each_character_as_soon_as_it_is_whole(model, text):
    def encode(text):
        return model.tokenizer.encode(text, add_special_tokens=False)

    prompt = encode("a你.")
    stream, shown = TextStream(model, prompt), ""
    for token in encode("a你." + text)[len(prompt) :]:
        shown += stream.add(token)
        assert text.startswith(shown)
    assert shown == text
    assert model.text_after(prompt, encode("a你." + text)[len(prompt) :]) == text


def test_a_stream_drops_broken_halves_and_control_codes():
    encode, stream = BYTES.tokenizer.encode, TextStream(BYTES, [])
    tokens = encode("你")[:2] + encode("a\x1b好") + encode("🙂")[:3]
    assert [printable(stream.add(token)) for token in tokens] == ["", "", "a", "", "", "", "好", "", "", ""]


def test_without_a_template_it_continues_each_line_until_exit(chat, tmp_path):
    samples.save(tmp_path, samples.make_reciter("ab你好🙂"))
    assert chat(tmp_path, "a\n\nab你\r\n exit \na\n").out == "b你好🙂\n好🙂\n"
    assert chat(tmp_path, "ab", "--tokens-to-generate", 8).out == "你好\n"  # That ends inside the emoji.


def test_with_a_template_it_keeps_the_conversation(chat, tmp_path):
    peer = Peer(samples.save(tmp_path, samples.make_causal("llama"), chat_template=TEMPLATE))
    first = printable(peer.reply(["one"], 16))
    second = printable(peer.reply(["one", first, "two"], 16))
    assert second != printable(peer.reply(["two"], 16))
    assert chat(tmp_path, "one\ntwo\n", "--tokens-to-generate", 16).out == f"{first}\n{second}\n"


def test_the_oldest_exchanges_make_way():
    model = CausalModel(None, samples.byte_tokenizer(chat_template=TEMPLATE), context=40)
    conversation = Conversation(model, answer_tokens=10)
    for number in "123":
        conversation.record(f"q{number}", f"r{number}")
    with pytest.raises(UserError, match="has 45 tokens"):
        conversation.prompt_for("x" * 40)
    assert model.decode(conversation.prompt_for("q4")) == "u:q2|a:r2|u:q3|a:r3|u:q4|a:"
    assert model.decode(conversation.prompt_for("x" * 30)) == f"u:{'x' * 30}|a:"


def test_it_uses_the_cache_even_if_the_model_was_saved_without():
    network, lengths = samples.make_causal(use_cache=False), []
    network.transformer.wte.register_forward_hook(lambda _, inputs, output: lengths.append(output.shape[1]))
    model = CausalModel(network, BYTES.tokenizer, CONTEXT)
    model.generate([1, 2, 3], Decoding(tokens_to_generate=4), lambda: False)
    assert lengths == [3, 1, 1, 1]


def test_a_masked_model_fills_masks_and_a_bad_line_does_not_end_it(chat, masked, masked_server):
    out, err = chat(masked, "no mask\nw7 [MASK]\n", status=2)
    assert "error: The text has no mask" in err
    expected = masked_server.fill("w7 [MASK]").json()
    assert [line.split()[:2] for line in out.splitlines()] == [[f"{p['score']:.1%}", p["token_str"]] for p in expected]


def test_threads_and_low_memory(chat, endless):
    before = torch.get_num_threads()
    try:
        out, err = chat(endless, "a\n", "-t", before + 1, "-l", "--tokens-to-generate", 3)
        assert torch.get_num_threads() == before + 1
    finally:
        torch.set_num_threads(before)
    assert out == "!!!\n"
    assert "8-bit weights" in err


@pytest.mark.slow
def test_at_a_terminal_ctrl_c_stops_only_the_answer_and_ctrl_d_leaves(processes, endless):
    ours, theirs = pty.openpty()
    flags = ["--device", "cpu", "--tokens-to-generate", 10**7]
    process = processes.start(
        *TRAINER, "chat", "-p", endless, *flags, stdin=theirs, stdout=theirs, env={"TERM": "dumb"}
    )

    def expect(text):
        seen = bytearray()

        def has_come():
            if select.select([ours], [], [], 0)[0]:
                seen.extend(os.read(ours, 2**16))
            return text in seen

        process.wait_for(has_come, text)

    expect(b"> ")
    for _ in range(2):
        os.write(ours, b"a\n")
        expect(b"!!")  # The answer never ends, so this is streamed.
        process.send_signal(signal.SIGINT)
        expect(b"> ")
    os.write(ours, b"\x04")
    process.finish()
    os.close(ours)
    os.close(theirs)
