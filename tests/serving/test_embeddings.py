"""POST /v1/embeddings, through OpenAI's own client and against sentence-transformers."""

import shutil

import numpy as np
import openai
import pytest
from playwright.sync_api import expect
from safetensors.torch import load_file, save_file
from sentence_transformers import SentenceTransformer

from mlm_pretrain.run.progress import Progress
from tests.embedders import save_embedder
from tests.serving.servers import serving
from tests.support import wait_until
from tests.topics import spelled

TEXTS = ["w5 w6 w7", spelled(range(5, 100)), "w9", "unknown <b>words</b>"]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return save_embedder(tmp_path_factory.mktemp("served") / "model", dense=True, include_prompt=False)


@pytest.fixture(scope="module")
def server(model):
    with serving(model) as client:
        yield client


def ask(server, model="any", key="none", **options):
    client = openai.OpenAI(base_url=f"{server.url}/v1", api_key=key, max_retries=0)
    answer = client.embeddings.create(**{"input": TEXTS} | options, model=model)
    return answer.model, np.array([one.embedding for one in answer.data])


@pytest.mark.parametrize("options", [{}, {"encoding_format": "float"}, {"dimensions": 16}], ids=str)
def test_the_vectors_are_those_of_sentence_transformers(server, model, options):
    """Unless it is told otherwise, the client asks for base64."""
    np.testing.assert_allclose(ask(server, **options)[1], SentenceTransformer(str(model)).encode(TEXTS), atol=1e-5)


@pytest.mark.parametrize("kind", ["query", "document"])
def test_a_kind_of_text_gets_its_prompt(server, model, kind):
    expected = SentenceTransformer(str(model)).encode(TEXTS[:1], prompt_name=kind)
    np.testing.assert_allclose(ask(server, input=TEXTS[0], extra_body={"input_type": kind})[1], expected, atol=1e-5)


@pytest.mark.parametrize(
    ("body", "status", "message"),
    [
        ({"input": [[5, 6]]}, 400, "input: give a text"),
        ({"input": []}, 400, "input: give a text"),
        ({"input": ["a"] * 2049}, 400, "input: give a text"),
        ({"input": "a", "dimensions": 8}, 400, "vectors have 16, not 8"),
        ({"input": "a", "model": "step-3"}, 404, "step-3 is not to be had here"),
        ({"input": "a" * 2**20}, 413, "over the limit"),
    ],
    ids=range(6),
)
def test_a_bad_request_gets_its_cause(server, body, status, message):
    response = server.call("post", "/v1/embeddings", json=body)
    assert response.status_code == status and message in response.json()["error"]


def test_each_kind_of_model_names_its_own_route(server, masked_server):
    assert "is an embedding model, and cannot fill masks. Use POST /v1/embeddings" in server.fill("[MASK]").text
    assert "cannot give vectors" in masked_server.call("post", "/v1/embeddings", json={"input": "a"}).text


def test_the_token_is_the_clients_key(model):
    with serving(model, token="secret") as server:
        with pytest.raises(openai.AuthenticationError):
            ask(server)
        assert ask(server, key="secret")[1].shape == (4, 16)


def test_a_client_sees_a_change_and_can_stay_with_a_step(model, run):
    def publish(step, keep):
        def fill(folder):
            shutil.copytree(model, folder, dirs_exist_ok=True)
            weights = load_file(folder / "model.safetensors")
            save_file(
                {name: tensor * (1 + step / 10) for name, tensor in weights.items()}, folder / "model.safetensors"
            )

        run.checkpoints.add(Progress(step), fill)
        run.checkpoints.prune(keep=keep, milestone_steps=100)

    publish(1, keep=1)
    with serving(run.path) as server:
        name, vectors = ask(server)
        for step in (2, 3, 4):
            publish(step, keep=2)
            wait_until(lambda step=step: server.health()["step"] == step)
            assert ask(server, name)[0] == name and (ask(server, name)[1] == vectors).all()
            newest, others = ask(server)
            assert newest.startswith(f"step-{step}-") and not np.allclose(others, vectors, atol=1e-3)
    with serving(run.path) as server:
        assert ask(server, "step-3")[0].startswith("step-3-")
        for gone in (name, "step-3-00000000"):
            with pytest.raises(openai.NotFoundError) as refusal:
                ask(server, gone)
            assert "Compute your stored vectors again" in refusal.value.body


def test_the_page_ranks_texts_by_their_likeness(page, server):
    page.goto(server.url)
    page.get_by_role("textbox", name="A query").fill("w5 w6\n<b>w90</b>\nw5 w6")
    page.get_by_role("button", name="Run").click()
    expect(page.locator("#newest .token")).to_have_count(2, timeout=60_000)
    assert set(page.locator("#newest .token").all_inner_texts()) == {"w5 w6", "<b>w90</b>"}
    scores = [*map(float, page.locator("#newest .score").all_inner_texts())]
    assert scores == sorted(scores, reverse=True)
