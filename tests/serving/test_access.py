"""Who gets an answer, and who may hold a connection. Every request goes to the test's own server on loopback."""

import json
import select
import socket
from contextlib import ExitStack, closing

import pytest
from starlette.datastructures import Headers

from mlm_pretrain.config.serving import Serve
from mlm_pretrain.serving import server
from mlm_pretrain.serving.hosts import TrustedHosts
from tests.serving.servers import serving
from tests.support import wait_until

HEAD = b"POST /fill-mask HTTP/1.1\r\nHost: localhost\r\n"
BEGINNINGS = [b"", HEAD + b"X-More: ", HEAD + b"Content-Length: 99999\r\n\r\n{"]


def status(client, method="POST", path="/fill-mask", **headers):
    with closing(client.connect()) as connection:
        connection.request(method, path, json.dumps({"inputs": "[MASK]"}), headers)
        response = connection.getresponse()
        assert response.status != 403 or "--allow-host" in json.load(response)["error"]
        return response.status


def test_other_sites_are_refused_on_every_route(masked_server):
    routes = [(method.upper(), path) for path, methods in masked_server.openapi["paths"].items() for method in methods]
    foreign = [{"Host": name} for name in ("other.example", "localhost.other.example:80", "127.0.0.1.example", "[")]
    foreign += [{"Origin": name} for name in ("https://other.example", "null", "http://127.0.0.1:1", "")]
    foreign += [{"Host": "other.example:80", "Origin": "http://other.example:80"}]
    for route in [*routes, ("GET", "/openapi.json")]:
        assert {status(masked_server, *route, **headers) for headers in foreign} == {403}


@pytest.mark.parametrize("host", ["127.0.0.1:8000", "localhost:9000", "localhost", "[::1]:8000"])
def test_curl_and_our_page_are_answered_also_through_a_tunnel(masked_server, host):
    assert status(masked_server, Host=host) == status(masked_server, Host=host, Origin=f"http://{host}") == 200


def test_a_proxy_works_once_it_is_named_or_there_is_a_token(masked):
    page = {"Origin": "https://models.example"}
    with serving(masked, allow_host=("Models.example", "https://second.example:8443/")) as client:
        assert status(client, Host="models.example", **page) == status(client, **page) == 200
        assert status(client, Host="second.example:8443") == 200
        assert status(client, Host="models.example", Origin="https://other.example") == 403
    with serving(masked, token="sesame") as client:
        assert status(client, Host="models.example", Authorization="Bearer sesame", **page) == 200


def test_on_a_network_any_name_does_but_not_another_sites_page():
    foreign = TrustedHosts(None, Serve(model="m", host="0.0.0.0"), "0.0.0.0")._foreign
    assert foreign(Headers({"host": "box:8000", "origin": "http://box:8000"})) is None
    assert foreign(Headers({"host": "box:8000", "origin": "http://other.example"})) == "Origin"


def begin(stack, client, beginning):
    connection = stack.enter_context(socket.create_connection(("127.0.0.1", client.port)))
    connection.sendall(beginning)
    return connection


def is_dropped(connection):
    poll = select.poll()
    poll.register(connection, select.POLLIN)
    return bool(poll.poll(0))


def test_a_request_that_trickles_is_dropped_but_not_one_that_waits_for_its_answer(endless, monkeypatch, caplog):
    def trickle(connection):
        try:
            connection.sendall(b"a")
        except OSError:
            return True

    monkeypatch.setattr(server, "CLIENT_SECONDS", 0.5)
    with serving(endless) as client, ExitStack() as stack:
        running = stack.enter_context(closing(client.begin("a", tokens_to_generate=10**6)))
        client.wait_for_requests(1)
        second = b"GET /health HTTP/1.1\r\nHost: localhost\r\n\r\n" + BEGINNINGS[1]
        silent, *slow = (begin(stack, client, beginning) for beginning in [*BEGINNINGS, second])
        wait_until(lambda: all(list(map(trickle, slow))) and is_dropped(silent), "the server to hang up")
        assert not is_dropped(running.sock) and client.health()["requests"] == 1
    assert {record.levelname for record in caplog.records} <= {"INFO"}


def test_of_too_many_slow_clients_the_earliest_go_and_others_are_answered(masked, monkeypatch):
    monkeypatch.setattr(server, "MAX_SLOW_CLIENTS", 12)
    monkeypatch.setattr(server, "CLIENT_SECONDS", 10**6)
    with serving(masked) as client, ExitStack() as stack:
        early = [begin(stack, client, beginning) for beginning in BEGINNINGS * 6]
        wait_until(lambda: sum(map(is_dropped, early)) >= 6, "the server to keep twelve")
        late = begin(stack, client, HEAD)
        wait_until(lambda: sum(map(is_dropped, early)) >= 7, "the server to make room")
        late.sendall(b'Content-Length: 20\r\n\r\n{"inputs": "[MASK]"}')
        assert late.recv(12) == b"HTTP/1.1 200" and client.fill("[MASK]").ok
