"""`mlm-pretrain serve`: the socket, the threads, and stopping."""

import asyncio
import dataclasses
import os
import signal
import socket
import threading
import time
from contextlib import nullcontext
from typing import Any

import uvicorn

from mlm_pretrain.common import UserError, log
from mlm_pretrain.common.signals import stop_requests
from mlm_pretrain.config.serving import CLIENT_SECONDS, MAX_SLOW_CLIENTS, TOKEN_VARIABLE, Serve
from mlm_pretrain.serving.hosts import TrustedHosts, is_loopback
from mlm_pretrain.serving.routes import make_app
from mlm_pretrain.serving.source import Source
from mlm_pretrain.serving.worker import Worker, on_temporary_thread

DEFAULT_PORT = 8000
_GRACE_SECONDS = 5  # for clients that are still sending or reading when the server stops


def serve(flags: Serve) -> None:
    flags = with_environment(flags)
    with listen(flags) as listener:  # Before the model, so that a port in use is known at once.
        signal.signal(signal.SIGINT, signal.SIG_DFL)  # KeyboardInterrupt would wait for a download on that thread.
        source = on_temporary_thread(lambda: Source(flags.model, flags))
        with stop_requests() as stop:
            run(source, flags, listener, stop)


def with_environment(flags: Serve) -> Serve:
    port = flags.port
    if port is None:
        stated = os.environ.get("PORT") or str(DEFAULT_PORT)
        if not stated.isdecimal() or (port := int(stated)) > 65535:
            raise UserError(f"$PORT is {stated!r}, but a port is a number up to 65535. Correct it, or pass --port.")
    return dataclasses.replace(flags, port=port, token=flags.token or os.environ.get(TOKEN_VARIABLE) or None)


def listen(flags: Serve) -> socket.socket:
    try:
        family = socket.AF_INET6 if ":" in flags.host else socket.AF_INET
        listener = socket.create_server((flags.host, flags.port), family=family)
    except (OSError, TypeError) as error:  # TypeError is for a name that cannot be encoded.
        cause = str(getattr(error, "strerror", error)).partition(" (while")[0]
        raise UserError(
            f"cannot listen on {flags.host}, port {flags.port}: {cause}. Choose another --host or --port."
        ) from None
    # Connections inherit TCP_NODELAY, without which an answer can wait 40 ms. asyncio sets it only on its own sockets.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    warn_if_open(listener.getsockname()[0], flags.token)
    return listener


def warn_if_open(address: str, token: str | None) -> None:
    if not token and not is_loopback(address):
        log.warning(
            "%s is open to the network, and anyone who reaches it can use the model. Set $%s, or pass --token.",
            address,
            TOKEN_VARIABLE,
        )


def run(source: Source, flags: Serve, listener: socket.socket, stop: threading.Event) -> None:
    """Serve until `stop`."""
    worker = Worker(stop)
    host, port = listener.getsockname()[:2]
    app = make_app(source, worker, flags)
    guarded = app if flags.token else TrustedHosts(app, flags, host)
    # asyncio accepts a whole backlog at once, and uvicorn's default is more than a process may usually open.
    config = uvicorn.Config(guarded, ws="none", backlog=MAX_SLOW_CLIENTS, log_config=None, access_log=False)
    follower = threading.Thread(target=source.follow, args=(stop,), name="reload")
    follower.start()
    log.info("serving %s on http://%s:%d", source.describe(), f"[{host}]" if ":" in host else host, port)
    try:
        _Server(config, stop).run([listener])
    finally:
        stop.set()
        worker.close()
        follower.join()


class _Server(uvicorn.Server):
    """Stops on an event. uvicorn's own handlers would wait for a generation, and then die of the signal."""

    def __init__(self, config: uvicorn.Config, stop: threading.Event) -> None:
        super().__init__(config)
        self._stop = stop
        self._waiting_since: dict[tuple[Any, Any], float] = {}  # by connection, and its latest request

    def capture_signals(self) -> Any:
        return nullcontext()

    async def on_tick(self, counter: int) -> bool:
        self._drop_slow_clients()
        return await super().on_tick(counter) or self._stop.is_set()

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        asyncio.get_running_loop().call_later(_GRACE_SECONDS, self._hang_up)
        await super().shutdown(sockets)

    def _drop_slow_clients(self) -> None:
        """uvicorn would wait for ever. Of too many, the longest-waiting go, so that they cannot lock others out."""
        now, connections = time.monotonic(), list[Any](self.server_state.connections)
        awaited = [(connection, connection.cycle) for connection in connections if _waits_for_client(connection)]
        since = self._waiting_since = {key: self._waiting_since.get(key, now) for key in awaited}
        for place, key in enumerate(sorted(since, key=since.__getitem__, reverse=True)):
            if place >= MAX_SLOW_CLIENTS or now - since[key] > CLIENT_SECONDS:
                key[0].transport.abort()

    def _hang_up(self) -> None:
        """Close all connections, as if their clients had left. uvicorn's own time limit logs a traceback for each."""
        for connection in list(self.server_state.connections):
            connection.transport.abort()


def _waits_for_client(connection: Any) -> bool:
    request = connection.cycle
    return bool(not request or request.more_body or request.response_complete or connection.flow.write_paused)
