import pytest
import transformers

from benchmarks.serve_memory import measure
from mlm_pretrain.serving.conversation import printable
from tests.serving.samples import Peer
from tests.serving.servers import serving
from tests.support import TRAINER, soak

pytestmark = [pytest.mark.slow, pytest.mark.network]

GPT2, SMOL = "distilbert/distilgpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"


@pytest.mark.parametrize("name", [GPT2, soak(SMOL)])
def test_greedy_and_beam_answers_equal_transformers(name):
    peer = Peer(name)
    with serving(name, tokens_to_generate=16) as client:
        for text in ("The best thing about winter is", "冬至是"):
            for beams in (1, 3):
                assert client.ask(text, num_beams=beams) == peer.continuation(text, 16, num_beams=beams) != ""


@pytest.mark.parametrize(
    ("name", "text"),
    [("google-bert/bert-base-chinese", "巴黎是[MASK]国的首都。"), soak("FacebookAI/roberta-base", "A <mask>.")],
)
def test_masks_are_filled_as_by_the_pipeline(name, text):
    with serving(name) as client:
        assert client.fill(text).json() == transformers.pipeline("fill-mask", name, device="cpu")(text)


@pytest.mark.soak
def test_a_piped_conversation_equals_transformers(processes, tmp_path):
    peer, questions = Peer(SMOL), ["My name is Ada.", "What is my name?"]
    first = printable(peer.reply(questions[:1], 20))
    second = printable(peer.reply([questions[0], first, questions[1]], 20))
    (tmp_path / "typed").write_text("\n".join(questions))
    with (tmp_path / "typed").open() as typed:
        chat = processes.run(*TRAINER, "chat", "-p", SMOL, "--device=cpu", "--tokens-to-generate=20", stdin=typed)
    assert chat.out == f"{first}\n{second}\n"


@pytest.mark.soak
def test_the_low_memory_form_takes_a_third_less():
    full, small = (measure(SMOL, low_memory, tokens=12) for low_memory in (False, True))
    assert "Paris" in small.answer
    assert small.resident < 2 / 3 * full.resident
    assert small.peak < 2 / 3 * full.peak
