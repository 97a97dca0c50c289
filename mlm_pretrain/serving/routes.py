"""The server's routes."""

from collections.abc import AsyncIterator, Callable, Coroutine
from functools import partial
from importlib import metadata, resources
from typing import Any

from fastapi import FastAPI, HTTPException, Request, Response, Security
from fastapi.responses import HTMLResponse, JSONResponse, StreamingResponse
from fastapi.security import HTTPBearer
from pydantic import BaseModel
from starlette.requests import ClientDisconnect

from mlm_pretrain.common import UserError, cause_of, log
from mlm_pretrain.config.serving import MAX_BODY_BYTES, Serve
from mlm_pretrain.serving import protocol
from mlm_pretrain.serving.answers import Answers
from mlm_pretrain.serving.out_of_memory import OutOfMemory
from mlm_pretrain.serving.protocol import Error, YuanFailure
from mlm_pretrain.serving.source import Source
from mlm_pretrain.serving.transport import has_token, read_body, stream_from, while_connected
from mlm_pretrain.serving.worker import Unavailable, Worker

Answer = Callable[..., Coroutine[Any, Any, Any]]  # a method of Answers

_NEEDS_TOKEN = "This server needs its token. Send the header `Authorization: Bearer TOKEN`."
_PAGE_POLICY = (
    "default-src 'none'; script-src 'unsafe-inline'; style-src 'unsafe-inline'; connect-src 'self'; img-src data:"
)
_UNBUFFERED = {"X-Accel-Buffering": "no"}  # Or nginx, as a proxy, holds a stream back.
_LINES = "application/x-ndjson"
_ERRORS = {
    400: "Bad input, or the model is of the other kind.",
    413: f"The body is over {MAX_BODY_BYTES:,} bytes.",
    500: "The model failed.",
    503: "The queue is full, memory ran out, or the server is stopping.",
}
_GONE = {404: "That `model` is no longer to be had."}
_LINE = protocol.schema_of(protocol.Start | protocol.Piece | protocol.End | Error)
_STREAM = {200: {"description": "Each line is one of these.", "content": {_LINES: {"schema": _LINE}}}}


def make_app(source: Source, worker: Worker, flags: Serve) -> FastAPI:
    # FastAPI's own pages of documentation load scripts from other hosts.
    app = FastAPI(title="mlm-pretrain", version=metadata.version("mlm-pretrain"), docs_url=None, redoc_url=None)
    answers = Answers(source, worker, flags)
    html = resources.files(__package__).joinpath("page.html").read_text(encoding="utf-8")

    def add(method: str, path: str, kind: type[BaseModel], answer: Answer, errors: dict[int, str]) -> None:
        """A route that uses the model. /openapi.json takes its name, description and result from `answer`."""
        is_stream = answer == answers.generate

        async def route(request: Request) -> Any:
            if not has_token(request, flags.token):
                return JSONResponse({"error": _NEEDS_TOKEN}, 401, {"WWW-Authenticate": "Bearer"})
            try:
                work = partial(answer, protocol.parse(kind, await read_body(request)))
                return await (_streamed(request, work) if is_stream else while_connected(request, work()))
            except Exception as error:
                status, message = _explain(error)
                if answer == answers.yuan:
                    return YuanFailure(errCode=1 if status < 500 else 2, exceptionMsg=message)
                return JSONResponse({"error": message}, status)

        statuses = errors | ({401: "The token is missing or wrong."} if flags.token else {})
        responses: dict[Any, Any] = {status: {"model": Error, "description": text} for status, text in statuses.items()}
        app.add_api_route(
            path,
            route,
            methods=[method],
            name=answer.__name__,
            description=answer.__doc__,
            response_model=answer.__annotations__["return"],
            response_class=StreamingResponse if is_stream else JSONResponse,
            responses=responses | (_STREAM if is_stream else {}),
            dependencies=[Security(HTTPBearer(auto_error=False))] if flags.token else [],
            openapi_extra={"requestBody": protocol.request_body(kind)},
        )

    yuan_request, generate_request = protocol.causal_requests(flags)
    add("PUT", "/yuan", yuan_request, answers.yuan, {})
    add("POST", "/generate", generate_request, answers.generate, _ERRORS)
    add("POST", "/fill-mask", protocol.FillMaskRequest, answers.fill_mask, _ERRORS)
    add("POST", "/fill", protocol.FillRequest, answers.fill, _ERRORS)
    add("POST", "/v1/embeddings", protocol.EmbeddingsRequest, answers.embeddings, _ERRORS | _GONE)
    add("POST", "/classify", protocol.ClassifyRequest, answers.classify, _ERRORS)
    app.get("/health")(answers.health)

    @app.get("/", response_class=HTMLResponse)
    async def page() -> HTMLResponse:
        """A page to try the model in."""
        return HTMLResponse(html, headers={"Content-Security-Policy": _PAGE_POLICY})

    return app


async def _streamed(request: Request, work: Answer) -> Response:
    lines = stream_from(request, work)
    start = await anext(lines)  # Until then, a refusal can have its status.
    return StreamingResponse(_written(start, lines), media_type=_LINES, headers=_UNBUFFERED)


async def _written(start: BaseModel, rest: AsyncIterator[BaseModel]) -> AsyncIterator[str]:
    yield start.model_dump_json() + "\n"
    try:
        async for line in rest:
            yield line.model_dump_json() + "\n"
    except Exception as error:
        yield Error(error=_explain(error)[1]).model_dump_json() + "\n"


def _explain(error: Exception) -> tuple[int, str]:
    """The HTTP status and the message for a request that got no answer."""
    match error:
        case HTTPException():
            return error.status_code, error.detail
        case OutOfMemory():
            log.warning("%s", error)
            return 503, str(error)
        case UserError():
            return 400, str(error)
        case ClientDisconnect():
            return 400, "The client left."
        case Unavailable():
            return 503, str(error)
    message = f"The model failed ({type(error).__name__}: {cause_of(error)})."
    log.error("%s", message)
    return 500, message
