"""What the routes need of HTTP: the token, a body of bounded size, noticing that the client has left, and streams."""

import asyncio
import hmac
from collections.abc import AsyncIterator, Callable, Coroutine
from typing import Any, TypeVar

from fastapi import HTTPException, Request
from pydantic import BaseModel
from starlette.requests import ClientDisconnect

from mlm_pretrain.config.serving import MAX_BODY_BYTES

Result = TypeVar("Result")
Send = Callable[[BaseModel], object]

_TOO_LARGE = f"body: it is over the limit of {MAX_BODY_BYTES:,} bytes. Send a shorter text."


def has_token(request: Request, token: str | None) -> bool:
    scheme, _, given = request.headers.get("authorization", "").partition(" ")
    return not token or (scheme.lower() == "bearer" and hmac.compare_digest(given.encode("latin-1"), token.encode()))


async def read_body(request: Request) -> bytes:
    """Whatever its Content-Type says: `curl -d` calls JSON a form."""
    if int(request.headers.get("content-length", 0)) > MAX_BODY_BYTES:
        raise HTTPException(413, _TOO_LARGE)
    body = bytearray()
    async for chunk in request.stream():
        body += chunk
        if len(body) > MAX_BODY_BYTES:
            raise HTTPException(413, _TOO_LARGE)
    return bytes(body)


async def while_connected(request: Request, work: Coroutine[Any, Any, Result]) -> Result:
    """Await `work`, or cancel it when the client leaves. The body must have been read."""
    working, leaving = asyncio.ensure_future(work), asyncio.ensure_future(request.receive())
    try:
        await asyncio.wait([working, leaving], return_when=asyncio.FIRST_COMPLETED)
        if not working.done():
            raise ClientDisconnect
        return working.result()
    finally:
        working.cancel()
        leaving.cancel()


async def stream_from(request: Request, work: Callable[[Send], Coroutine[Any, Any, None]]) -> AsyncIterator[BaseModel]:
    """What `work` sends, from any thread, and then its error if it has one. A slow reader does not hold it up."""
    sent: asyncio.Queue[BaseModel | None] = asyncio.Queue()
    loop = asyncio.get_running_loop()

    def send(item: BaseModel | None) -> None:
        loop.call_soon_threadsafe(sent.put_nowait, item)

    running = asyncio.create_task(while_connected(request, work(send)))
    running.add_done_callback(lambda _: send(None))
    try:
        while item := await sent.get():
            yield item
        await running
    finally:
        running.cancel()
