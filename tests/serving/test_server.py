import json
import logging
import signal
import socket
import sys

import psutil
import pytest
import torch

from mlm_pretrain.cli import main
from mlm_pretrain.config.serving import MAX_WAITING, Serve
from mlm_pretrain.serving import server
from mlm_pretrain.serving.worker import on_temporary_thread
from tests.serving.servers import client_of, question, serving, start_server
from tests.support import wait_until

FOR_EVER = 10**6


def test_health_names_the_model(causal, causal_server):
    assert causal_server.health().items() >= {"model": str(causal), "step": None, "kind": "causal"}.items()


@pytest.mark.parametrize("beams", [1, 2])
def test_a_client_that_leaves_frees_the_model(endless, beams):
    with serving(endless) as client:
        running = client.begin("a", tokens_to_generate=FOR_EVER, num_beams=beams)
        client.wait_for_requests(1)
        waiting = client.begin("a", tokens_to_generate=3)
        client.wait_for_requests(2)
        running.close()
        assert json.load(waiting.getresponse())["resData"]["output"][0]["ans"] == "!!!"
        waiting.close()


def test_the_queue_is_bounded_and_nothing_else_waits_for_it(endless):
    with serving(endless) as client:
        running = client.begin("a", tokens_to_generate=FOR_EVER)
        client.wait_for_requests(1)
        assert client.yuan(json=question("a", top_k=-1))["errCode"] == 1
        waiting = [client.begin("a", tokens_to_generate=1) for _ in range(MAX_WAITING)]
        client.wait_for_requests(1 + MAX_WAITING)  # So none of these has had the model.

        refused = client.yuan(json=question("a"))
        assert (refused["errCode"], refused["exceptionMsg"][:17]) == (2, "The queue is full")
        waiting.pop().close()
        client.wait_for_requests(MAX_WAITING)

        running.close()
        for connection in waiting:
            assert json.load(connection.getresponse())["flag"]
            connection.close()


def test_a_token_guards_the_model_but_not_health_or_the_page(masked):
    with serving(masked, token="sesame") as client:
        for header in (None, "Bearer wrong", "Basic sesame", "sesame", "Bearer sésame"):
            response = client.fill("[MASK]", headers={"Authorization": header})
            assert (response.status_code, response.headers["WWW-Authenticate"]) == (401, "Bearer")
        assert client.call("put", "/yuan", json=question("a")).status_code == 401
        assert [client.post(path, "[MASK]").status_code for path in ("/generate", "/fill")] == [401, 401]
        assert client.fill("[MASK]", headers={"Authorization": "Bearer sesame"}).ok
        assert client.health()["needs_token"]
        assert client.call("get", "/").ok
        assert client.openapi["paths"]["/fill-mask"]["post"]["security"]


@pytest.mark.parametrize("logged", [False, True])
def test_prompts_are_logged_only_on_request(causal, capfd, logged):
    with serving(causal, log_prompts=logged, tokens_to_generate=1) as client:
        client.ask("private")
        client.yuan(json=question("private" * 100))
    assert ("private" in "".join(capfd.readouterr())) == logged


@pytest.mark.parametrize(
    ("address", "token", "warns"),
    [("0.0.0.0", None, True), ("::", None, True), ("0.0.0.0", "t", False), ("127.0.0.1", None, False)],
)
def test_it_warns_when_open_to_a_network_without_a_token(capsys, address, token, warns):
    server.warn_if_open(address, token)
    assert ("open to the network" in capsys.readouterr().err) == warns


def test_flags_win_over_the_environment(monkeypatch):
    def chosen(**flags):
        flags = server.with_environment(Serve(model="m", **flags))
        return flags.host, flags.port, flags.token

    assert chosen() == ("127.0.0.1", 8000, None)
    monkeypatch.setenv("PORT", "9000")
    monkeypatch.setenv("MLM_PRETRAIN_TOKEN", "a")
    assert chosen() == ("127.0.0.1", 9000, "a")
    assert chosen(port=0, token="b") == ("127.0.0.1", 0, "b")


@pytest.mark.parametrize("port", ["http", "-1", "70000"])
def test_a_bad_port_in_the_environment(monkeypatch, capsys, port):
    monkeypatch.setenv("PORT", port)
    assert main(["serve", "model"]) == 2
    assert f"$PORT is '{port}'" in capsys.readouterr().err


def test_a_port_in_use(causal, capsys):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert main(["serve", str(causal), "--port", str(taken.getsockname()[1])]) == 2
    assert "Choose another --host or --port" in capsys.readouterr().err


def test_without_the_extra_it_says_how_to_install_it(monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "uvicorn", None)
    assert main(["serve", "m"]) == 2
    assert "lacks uvicorn. In the project's folder, run `pip install '.[serve]'`" in capsys.readouterr().err


def test_work_on_a_temporary_thread_leaves_no_openmp_team_behind():
    def threads():
        return {thread.id for thread in psutil.Process().threads()}

    def compute():
        torch.set_num_threads(2)
        before = threads()
        torch.ones(10**6).exp()
        return threads() - before

    usual = torch.get_num_threads()
    try:
        team = on_temporary_thread(compute)
    finally:
        torch.set_num_threads(usual)
    assert team
    wait_until(lambda: team.isdisjoint(threads()), "the team to end")


@pytest.mark.parametrize("route", ["PUT /yuan", "POST /generate"])
def test_a_half_sent_body_neither_holds_up_a_stop_nor_logs_an_error(causal, monkeypatch, caplog, capfd, route):
    monkeypatch.setattr(server, "_GRACE_SECONDS", 0.05)
    with socket.socket() as sender:
        with serving(causal) as client:
            sender.connect(("127.0.0.1", client.port))
            sender.sendall(f"{route} HTTP/1.1\r\nHost: localhost\r\nContent-Length: 9\r\n".encode())
            sender.sendall(b"Expect: 100-continue\r\n\r\n")
            assert b"100 Continue" in sender.recv(100)  # So the route is reading.
            sender.sendall(b"{")
        assert sender.recv(100) == b""
    assert [record.message for record in caplog.records if record.levelno >= logging.WARNING] == []
    assert "error" not in capfd.readouterr().err


@pytest.mark.slow
def test_a_signal_ends_a_generation_and_the_server_cleanly(processes, endless):
    process = start_server(processes, endless)
    client = client_of(process)
    running = client.begin("a", tokens_to_generate=FOR_EVER)
    client.wait_for_requests(1)
    process.send_signal(signal.SIGTERM)
    assert json.load(running.getresponse())["exceptionMsg"] == "The server is stopping."
    running.close()
    process.finish()
