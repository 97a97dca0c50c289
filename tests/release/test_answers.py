"""The server's routes and the console answer as a release's did."""

import json
import re
import socket
from pathlib import Path

import pytest
import requests

from tests.release.comparing import assert_kept
from tests.release.runs import small_run
from tests.release.texts import WORDS
from tests.release.versions import flags

pytestmark = pytest.mark.slow

MASKED = [f"{WORDS[0]} [MASK].", f"<mask>, {WORDS[1].title()} <mask> 北京 unknown", f"[MASK]  {WORDS[2]}s"]
_PROSE = {"title", "summary", "description", "operationId", "examples", "version"}
_MESSAGES = {"error", "exceptionMsg"}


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
        lines = answer.text.splitlines() if "json" in kind else []
        body = [json.loads(line, object_hook=without_wording) for line in lines]
        return {"status": answer.status_code, "type": kind, "body": body}

    def describe(self):
        schema = self.ask("GET", "/openapi.json")["body"][0]
        pages = {route: self.ask("GET", route) for route in ("/", "/health")}
        return pages | {"schema": set(facts(schema["paths"], schema))}

    def stop(self):
        self.process.terminate()
        return self.process.finish(0).log


def without_wording(values):
    return {key: bool(value) if key in _MESSAGES and type(value) is str else value for key, value in values.items()}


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


@pytest.mark.parametrize(
    ("family", "lines", "words", "status"),
    [("bert", [*MASKED, "no mask", "exit", MASKED[0]], [], 2), ("llama", ["ba be", "bi"], ["-l", "-t", 6], 0)],
)
def test_chat(same, models, family, lines, words, status):
    def scenario(version):
        (typed := Path("typed").absolute()).write_text("".join(f"{line}\n" for line in lines))
        return version.run("chat", "-p", models / family, "--device=cpu", *words, stdin=typed, status=status).out

    assert same(scenario).strip()


def test_a_server_of_the_releases_masked_run(release, today, models):
    def scenario(version):
        server = Server(version, "run", "--port=0", env={"MLM_PRETRAIN_TOKEN": "secret"})
        bodies = [{"inputs": text} for text in [*MASKED, "no mask", "[MASK] " * 99, 7, "x" * 2**20]]
        found = server.describe() | {
            "answers": [server.ask("POST", "/fill-mask", body, "secret") for body in bodies],
            "no token": server.ask("POST", "/fill-mask", bodies[0]),
            "other route": server.ask("PUT", "/yuan", question(), "secret"),
        }
        if release.name != "first":
            found["fill"] = [server.ask("POST", "/fill", bodies[0] | {"first": one}, "secret") for one in (False, True)]
            assert [answer["body"][0]["step"] for answer in found["fill"]] == [2, 0]
        return found | {"logged": WORDS[0] in server.stop()}

    release.run("train", *flags(**small_run(models / "bert", max_steps=2, continual=release.name != "first" or None)))
    assert_kept(expected := scenario(release), scenario(today))
    assert [answer["status"] for answer in expected["answers"]] == [200, 200, 200, 400, 400, 400, 413]
    assert (expected["no token"]["status"], expected["/health"]["body"][0]["step"]) == (401, 2)


def test_a_server_of_a_causal_model(same, release, models):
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
        if release.name != "first":
            found["generate"] = server.ask("POST", "/generate", {"inputs": "ba be", "tokens_to_generate": 3})
            assert "end" in found["generate"]["body"][-1]
        return found | {"logged": "ba be" in server.stop()}

    expected = same(scenario)
    assert [answer["body"][0]["flag"] for answer in expected["answers"]] == [True] * len(good) + [False] * len(bad)
    assert expected["logged"]
