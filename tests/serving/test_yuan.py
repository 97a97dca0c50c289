import json

import jsonschema
import pytest

from mlm_pretrain.config.serving import MAX_BEAMS, MAX_BODY_BYTES
from tests.serving import samples
from tests.serving.samples import CONTEXT, Peer
from tests.serving.servers import question, serving

BAD_VALUES = {
    "tokens_to_generate": [0, -1, 1.5, "8", True, None, [8]],
    "temperature": [0, -0.5, 100.01, "1", True, None],
    "top_k": [-1, 1001, 2.5, "5", False, None],
    "num_beams": [0, MAX_BEAMS + 1, 1.5, "2", True, None],
    "do_sample": [1, 0, "true", None],
    "ques_list": [[], [{"ques": "a"}, {"ques": "b"}], "a", {"ques": "a"}, None, ["a"]],
}
BAD_BODIES = [
    *((field, question("a") | {field: value}) for field, values in BAD_VALUES.items() for value in values),
    *(("ques_list[0].ques", question(value)) for value in ["", 5, None, ["a"]]),
    ("ques_list[0].ques", {"ques_list": [{"question": "a"}]}),
    ("ques_list", {}),
    ("body", [question("a")]),
]


def request_schema(client):
    return client.openapi["paths"]["/yuan"]["put"]["requestBody"]["content"]["application/json"]["schema"]


def refusal(answer, code=1):
    message = answer.pop("exceptionMsg")
    assert json.dumps(answer) == json.dumps({"flag": False, "errCode": code, "successMessage": "", "resData": {}})
    return message


def test_a_success_has_the_protocols_exact_form_and_only_the_continuation(tmp_path):
    with serving(samples.save(tmp_path, samples.make_reciter("冬至: 大如年"))) as client:
        answer = client.yuan(json={"ques_list": [{"id": "000", "ques": "冬至:"}], "top_p": 0.8, "random_seed": 1})
    output = [{"id": "0", "ans": " 大如年"}]
    expected = {
        "flag": True,
        "errCode": "0",
        "errMessage": "success",
        "exceptionMsg": "",
        "resData": {"output": output},
    }
    assert json.dumps(answer) == json.dumps(expected)


@pytest.mark.parametrize("family", ["gpt2", "llama"])
def test_greedy_and_beam_answers_equal_transformers(tmp_path, family):
    peer = Peer(samples.save(tmp_path, samples.make_causal(family)))
    with serving(tmp_path) as client:
        answers = [client.ask("Once 上", tokens_to_generate=20, num_beams=beams) for beams in (1, 4)]
    assert answers == [peer.continuation("Once 上", 20, num_beams=beams) for beams in (1, 4)]
    assert answers[0] != answers[1]


def test_flags_give_the_defaults_and_requests_override_them(causal):
    peer = Peer(causal)
    with serving(causal, tokens_to_generate=9, num_beams=3, top_k=7) as client:
        assert client.ask("abc") == peer.continuation("abc", 9, num_beams=3)
        assert client.ask("abc", tokens_to_generate=4, num_beams=1) == peer.continuation("abc", 4)
        defaults = {name: field.get("default") for name, field in request_schema(client)["properties"].items()}
    assert defaults.items() >= {"tokens_to_generate": 9, "num_beams": 3, "top_k": 7, "do_sample": False}.items()


def test_sampling_follows_temperature_and_top_k(causal_server):
    def answers(**fields):
        return {causal_server.ask("abc", **fields) for _ in range(3)}

    greedy = answers(temperature=100, top_k=0)
    assert len(greedy) == 1
    assert len(answers(do_sample=True, temperature=100, top_k=0)) == 3
    assert answers(do_sample=True, temperature=100, top_k=1) == greedy
    assert answers(do_sample=True, temperature=1e-300, top_k=1000) == greedy
    assert answers(do_sample=True, num_beams=MAX_BEAMS, top_k=1)


def test_an_answer_ends_with_the_context(causal, causal_server):
    text = "x" * (CONTEXT - 3)
    assert causal_server.ask(text, tokens_to_generate=10**30) == Peer(causal).continuation(text, 3)


def test_the_longest_prompt_leaves_room_for_one_token(causal_server):
    causal_server.ask("x" * (CONTEXT - 1))
    message = refusal(causal_server.yuan(json=question("x" * CONTEXT)))
    assert message.startswith(f"ques_list[0].ques has {CONTEXT} tokens")


@pytest.mark.parametrize(("field", "body"), BAD_BODIES, ids=str)
def test_a_bad_field_is_named_and_openapi_forbids_it_too(causal_server, field, body):
    assert refusal(causal_server.yuan(json=body)).startswith(field)
    assert not jsonschema.Draft202012Validator(request_schema(causal_server)).is_valid(body)


def test_openapi_allows_what_the_server_takes(causal_server):
    body = question("a", tokens_to_generate=1, temperature=100, top_k=1000, num_beams=MAX_BEAMS, do_sample=True, x=1)
    jsonschema.validate(body, request_schema(causal_server))
    assert causal_server.yuan(json=body)["flag"]
    routes = {"/", "/health", "/yuan", "/generate", "/fill-mask", "/fill", "/classify", "/v1/embeddings"}
    assert causal_server.openapi["paths"].keys() == routes


@pytest.mark.parametrize(
    ("field", "data"),
    [
        ("body", b""),
        ("body", b'{"ques_list": ['),
        ("body", b"\xff\xfe"),
        ("body", b"[" * 10_000),
        ("body", b'{"ques_list": [{"ques": "\\ud800"}]}'),
        ("temperature", b'{"ques_list": [{"ques": "a"}], "temperature": NaN}'),
    ],
    ids=["empty", "cut short", "not UTF-8", "deep", "half a surrogate", "NaN"],
)
def test_broken_json_is_bad_input(causal_server, field, data):
    assert refusal(causal_server.yuan(data=data)).startswith(field)


def test_a_body_may_reach_the_limit_but_not_pass_it(causal_server):
    body = json.dumps(question("a")).encode().ljust(MAX_BODY_BYTES)
    assert causal_server.yuan(data=body)["flag"]
    assert "1,048,576 bytes" in refusal(causal_server.yuan(data=iter([body, b" "])))  # in chunks, with no length


def test_a_large_body_is_refused_before_it_is_sent(causal_server):
    connection = causal_server.connect()
    connection.request("PUT", "/yuan", headers={"Content-Length": MAX_BODY_BYTES + 1})
    assert refusal(json.load(connection.getresponse())).startswith("body")
    connection.close()


def test_a_failed_generation_is_code_2_and_the_server_goes_on(tmp_path):
    network = samples.make_causal()
    network.transformer.wpe.weight.detach()[10] = float("nan")
    with serving(samples.save(tmp_path, network), do_sample=True, tokens_to_generate=2) as client:
        assert "The model failed" in refusal(client.yuan(json=question("x" * 12)), code=2)
        client.ask("x")


def test_a_masked_model_points_to_its_route(masked_server):
    assert "Use POST /fill-mask" in refusal(masked_server.yuan(json=question("a")))
