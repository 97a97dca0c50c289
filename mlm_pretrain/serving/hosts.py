"""Keep other sites' pages, in the user's own browser, from a server that has no token.

Such a page names itself in `Origin`. If it has pointed its own name at this machine (DNS rebinding), `Host` has it.
"""

import ipaddress
from urllib.parse import urlsplit

from starlette.datastructures import Headers
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Receive, Scope, Send

from mlm_pretrain.config.serving import Serve


class TrustedHosts:
    """ASGI middleware. A server that listens on a network goes by names that it cannot know, so there any Host does."""

    def __init__(self, app: ASGIApp, flags: Serve, address: str) -> None:
        self._app, self._is_local = app, is_loopback(address)
        self._proxies = set(map(_host_name, flags.allow_host)) - {""}
        self._names = {"localhost", flags.host.lower(), *self._proxies}

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        app = self._app
        if scope["type"] == "http" and (header := self._foreign(Headers(scope=scope))):
            message = f"This request's {header} is another site. If that is your proxy, name it with --allow-host."
            app = JSONResponse({"error": message}, 403)
        await app(scope, receive, send)

    def _foreign(self, headers: Headers) -> str | None:
        host, origin = headers.get("host", "localhost"), headers.get("origin")
        if self._is_local and not (_host_name(host) in self._names or is_loopback(_host_name(host))):
            return "Host"
        if origin is not None and origin.partition("://")[2] != host and _host_name(origin) not in self._proxies:
            return "Origin"
        return None


def is_loopback(address: str) -> bool:
    try:
        return ipaddress.ip_address(address).is_loopback
    except ValueError:
        return False


def _host_name(site: str) -> str:
    """Of `NAME`, `NAME:PORT` or a URL. It is empty for anything else."""
    try:
        return urlsplit(site if "://" in site else f"//{site}").hostname or ""
    except ValueError:
        return ""
