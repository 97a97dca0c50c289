import json

import pytest

from tests.serving import samples
from tests.serving.samples import CONTEXT, Peer
from tests.serving.servers import lines_of, serving


def generate(client, text, **fields):
    start, *pieces, end = lines_of(client.post("/generate", text, **fields))
    return start, [piece["text"] for piece in pieces], end


@pytest.mark.parametrize("beams", [1, 3])
@pytest.mark.parametrize("tokens", [1, 2, 7, 30])
def test_the_pieces_are_the_text_of_transformers_even_where_its_bytes_make_no_character(
    causal, causal_server, beams, tokens
):
    _, pieces, end = generate(causal_server, "Once 上", tokens_to_generate=tokens, num_beams=beams)
    assert "".join(pieces) == Peer(causal).continuation("Once 上", tokens, num_beams=beams)
    assert end == {"end": "length", "tokens": tokens}


def test_each_character_comes_whole_and_the_end_says_why(tmp_path):
    with serving(samples.save(tmp_path, samples.make_reciter(">冬\n🙂a"))) as client:
        start, pieces, end = generate(client, ">")
    assert start == {"step": None, "origin": None, "parts": [{"kind": "text", "text": ">"}], "num_beams": 1}
    assert (pieces, end) == (["冬", "\n", "🙂", "a"], {"end": "model", "tokens": 10})


def test_it_ends_with_the_context(causal_server):
    assert generate(causal_server, "x" * (CONTEXT - 2))[2] == {"end": "context", "tokens": 2}


@pytest.mark.parametrize("beams", [1, 2])
def test_lines_come_before_the_end_and_a_client_that_leaves_frees_the_model(endless, beams):
    with serving(endless) as client:
        with client.begin_stream("a", tokens_to_generate=10**6, num_beams=beams) as response:
            lines = map(json.loads, response.iter_lines())
            assert next(lines)["num_beams"] == beams
            assert beams > 1 or [next(lines), next(lines)] == [{"text": "!"}] * 2
            waiting = client.connect()
            waiting.request("POST", "/generate", json.dumps({"inputs": "a", "tokens_to_generate": 10**6}))
            client.wait_for_requests(2)
            waiting.close()
            client.wait_for_requests(1)
        assert client.ask("a", tokens_to_generate=2) == "!!"


@pytest.mark.parametrize(
    ("text", "fields", "message"),
    [
        ("x" * CONTEXT, {}, f"The text has {CONTEXT} tokens"),
        ("a", {"top_k": -1}, "top_k"),
        ("a", {"first": True}, "is not a run"),
    ],
    ids=["long", "field", "first"],
)
def test_a_refusal_has_its_status(causal_server, text, fields, message):
    response = causal_server.post("/generate", text, **fields)
    assert response.status_code == 400
    assert message in response.json()["error"]


def test_a_failure_on_the_way_is_the_last_line(tmp_path):
    network = samples.make_reciter(">abcdef")
    network.transformer.wpe.weight[3] = float("nan")
    with serving(samples.save(tmp_path, network), do_sample=True, top_k=1) as client:
        _, pieces, end = generate(client, ">")
    assert pieces == ["a", "b", "c"]
    assert end["error"].startswith("The model failed")
