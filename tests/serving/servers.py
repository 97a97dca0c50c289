"""Real servers on loopback, and a client that holds every answer to the server's own /openapi.json."""

import http.client
import json
import re
import threading
from contextlib import contextmanager

import jsonschema
import requests

from mlm_pretrain.config.serving import Serve
from mlm_pretrain.serving import server
from mlm_pretrain.serving.source import Source
from tests.support import TRAINER, wait_until


class Client:
    def __init__(self, port):
        self.port, self.url = port, f"http://127.0.0.1:{port}"
        self.openapi = self._send("get", "/openapi.json").json()

    def call(self, method, path, **options):
        response = self._send(method, path, **options)
        described = self.openapi["paths"][path][method]["responses"][str(response.status_code)]
        schema = described["content"][response.headers["content-type"].partition(";")[0]]["schema"]
        for value in [response.text] if path == "/" else lines_of(response):
            jsonschema.Draft202012Validator(schema | {"components": self.openapi["components"]}).validate(value)
        return response

    def health(self):
        return self.call("get", "/health").json()

    def yuan(self, **options):
        response = self.call("put", "/yuan", **options)
        assert response.status_code == 200
        return response.json()

    def ask(self, text, **fields):
        answer = self.yuan(json=question(text, **fields))
        assert answer["flag"], answer
        return answer["resData"]["output"][0]["ans"]

    def fill(self, text, **options):
        return self.call("post", "/fill-mask", json={"inputs": text}, **options)

    def post(self, path, text, **fields):
        return self.call("post", path, json={"inputs": text, **fields})

    def begin_stream(self, text, **fields):
        return self._send("post", "/generate", json={"inputs": text, **fields}, stream=True)

    def connect(self):
        return http.client.HTTPConnection("127.0.0.1", self.port, timeout=60)

    def begin(self, text, **fields):
        """Send a question, and return the open connection without waiting for the answer."""
        connection = self.connect()
        connection.request("PUT", "/yuan", json.dumps(question(text, **fields)))
        return connection

    def wait_for_requests(self, number):
        wait_until(lambda: self.health()["requests"] == number, f"{number} requests")

    def _send(self, method, path, **options):
        return requests.request(method, self.url + path, timeout=120, proxies={"http": ""}, **options)


def lines_of(response):
    return [json.loads(line) for line in response.content.splitlines()]


def question(text, **fields):
    return {"ques_list": [{"ques": text}], **fields}


@contextmanager
def serving(model, **options):
    """A server on a thread of this process, which saves the seconds that torch takes to import."""
    flags, stop = Serve(model=str(model), device="cpu", **{"port": 0} | options), threading.Event()
    with server.listen(flags) as listener:
        port = listener.getsockname()[1]
        thread = threading.Thread(target=server.run, args=(Source(flags.model, flags), flags, listener, stop))
        thread.start()
        try:
            yield Client(port)
        finally:
            stop.set()
            thread.join()


def start_server(processes, model, *flags, env=None):
    return processes.start(*TRAINER, "serve", model, "--device", "cpu", *flags, env={"PORT": "0"} | (env or {}))


def client_of(process):
    process.wait_for(" on http://")
    return Client(int(re.search(r" on http://127\.0\.0\.1:(\d+)", process.log)[1]))
