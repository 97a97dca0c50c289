"""What `fill-mask`, `chat` and the server's routes answer."""

import re
import socket
from pathlib import Path

import pytest
import requests

from tests.release.runs import small_run
from tests.release.texts import WORDS
from tests.release.versions import flags

pytestmark = pytest.mark.slow

MASKED = [f"{WORDS[0]} [MASK].", f"<mask>, {WORDS[1].title()} <mask> 北京 unknown", f"[MASK]  {WORDS[2]}s"]
_PROSE = {"title", "summary", "description", "operationId", "examples", "version"}


class Server:
    def __init__(self, version, *words, env):
        self.process = version.start("serve", *words, "--device=cpu", env=env)
        self.process.wait_for(" on http://")
        self.url = re.search(r"http://127\.0\.0\.1:\d+", self.process.log)[0]

    def ask(self, method, route, body=None, token=None, **options):
        headers = {"Authorization": f"Bearer {token}"} if token else {}
        with requests.Session() as session:
            session.trust_env = False
            answer = session.request(method, self.url + route, json=body, headers=headers, timeout=120, **options)
        kind = answer.headers["content-type"].partition(";")[0]
        return {"status": answer.status_code, "type": kind, "body": answer.json() if "json" in kind else None}

    def describe(self):
        schema = self.ask("GET", "/openapi.json")["body"]
        pages = {route: self.ask("GET", route) for route in ("/", "/health")}
        return pages | {"schema": set(facts(schema["paths"], schema))}

    def stop(self):
        self.process.terminate()
        return self.process.finish(0).log


def facts(part, schema, path=()):
    """Each value in a part of a schema with the keys that lead to it, without prose and the names of classes."""
    if isinstance(part, list):
        for item in part:
            yield from facts(item, schema, path)
    elif not isinstance(part, dict):
        yield (*path, part)
    else:
        for key, value in part.items():
            if key == "$ref":
                yield from facts(schema["components"]["schemas"][value.rpartition("/")[2]], schema, path)
            elif key not in _PROSE:
                yield from facts(value, schema, (*path, key))


def question(text="ba be", **fields):
    return {"ques_list": [{"ques": text}], **fields}


def chat(version, model, lines, *words, status=0):
    Path("typed").write_text("".join(f"{line}\n" for line in lines))
    return version.run("chat", "-p", model, "--device=cpu", *words, stdin=Path("typed").absolute(), status=status).out


@pytest.mark.parametrize("family", ["bert", "roberta"])
def test_the_fill_mask_command(same, models, family):
    def scenario(version):
        found = [version.run("fill-mask", models / family, text, "--json").json for text in MASKED]
        return [*found, version.run("fill-mask", models / family, MASKED[1], "--top-k=2").out]

    assert [[len(mask) for mask in masks] for masks in same(scenario)[:3]] == [[5], [5, 5], [5]]


@pytest.mark.parametrize("family", ["bert", "roberta"])
def test_chat_fills_masks(same, models, family):
    lines = [*MASKED, "no mask", "exit", MASKED[0]]
    assert same(lambda version: chat(version, models / family, lines, status=2)).count("%") == 20


@pytest.mark.parametrize(("family", "words"), [("gpt2", ["-t", 1]), ("llama", ["-l", "--tokens-to-generate=6"])])
def test_chat_continues_and_talks(same, models, family, words):
    assert same(lambda version: chat(version, models / family, ["ba be", "bi"], *words)).strip()


@pytest.mark.parametrize("family", ["bert", "roberta"])
def test_a_server_of_the_releases_masked_run(same, released, models, family):
    def scenario(version):
        released.run("train", *flags(**small_run(models / family, max_steps=2)))
        server = Server(version, "run", "--port=0", env={"MLM_PRETRAIN_TOKEN": "secret"})
        bodies = [{"inputs": text} for text in [*MASKED, "no mask", "[MASK] " * 99, 7, "x" * 2**20]]
        found = server.describe() | {
            "answers": [server.ask("POST", "/fill-mask", body, "secret") for body in bodies],
            "no token": server.ask("POST", "/fill-mask", bodies[0]),
            "other route": server.ask("PUT", "/yuan", question(), "secret"),
        }
        return found | {"logged": WORDS[0] in server.stop()}

    expected = same(scenario)
    assert [answer["status"] for answer in expected["answers"]] == [200, 200, 200, 400, 400, 400, 413]
    assert (expected["no token"]["status"], expected["/health"]["body"]["step"]) == (401, 2)


def test_a_server_of_a_causal_model(same, models):
    good = [question(), question(tokens_to_generate=5, num_beams=3), question(do_sample=True, top_k=1, temperature=2)]
    bad = [question(""), question(temperature=0), question(num_beams=17), question("ba " * 99), {}]

    def scenario(version):
        with socket.create_server(("127.0.0.1", 0)) as free:
            port = free.getsockname()[1]
        server = Server(version, models / "gpt2", "--log-prompts", env={"PORT": str(port)})
        assert server.url.endswith(f":{port}")
        found = server.describe() | {
            "answers": [server.ask("PUT", "/yuan", body) for body in good + bad],
            "broken": server.ask("PUT", "/yuan", data="{"),
            "other route": server.ask("POST", "/fill-mask", {"inputs": MASKED[0]}),
        }
        return found | {"logged": "ba be" in server.stop()}

    expected = same(scenario)
    assert [answer["body"]["flag"] for answer in expected["answers"]] == [True] * len(good) + [False] * len(bad)
    assert expected["logged"] and any(
        fact[-3:] == ("tokens_to_generate", "default", 256) for fact in expected["schema"]
    )
