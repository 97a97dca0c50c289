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
from mlm_pretrain.serving.protocol import Body, Error, Health, Prediction, YuanFailure, YuanSuccess
from mlm_pretrain.serving.source import Source
from mlm_pretrain.serving.transport import check_token, read_body, stream_from, while_connected
from mlm_pretrain.serving.worker import Unavailable, Worker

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


class Routes:
    def __init__(self, source: Source, worker: Worker, flags: Serve) -> None:
        self._source, self._worker, self._flags = source, worker, flags
        self._answers = Answers(source, worker, log_prompts=flags.log_prompts)
        self.yuan_request, self.generate_request = protocol.causal_requests(flags)
        self._page = resources.files(__package__).joinpath("page.html").read_text(encoding="utf-8")

    async def yuan(self, request: Request) -> YuanSuccess | YuanFailure:
        """Continue a text, in the protocol of the Yuan 2.0 inference server. Failures also have the status 200."""
        check_token(request, self._flags.token)
        try:
            body = protocol.parse(self.yuan_request, await read_body(request))
            answer = await while_connected(request, self._answers.yuan(body))
            return YuanSuccess(resData=protocol.Output(output=[protocol.Continuation(ans=answer)]))
        except Exception as error:
            status, message = _explain(error)
            return YuanFailure(errCode=1 if status < 500 else 2, exceptionMsg=message)

    async def fill_mask(self, request: Request) -> Any:
        """Fill masks as transformers' pipeline does: a list of predictions, or with several masks a list for each."""
        return await self._answer(request, protocol.FillMaskRequest, self._answers.fill_mask)

    async def generate(self, request: Request) -> Response:
        """Continue a text as it is made, in lines of JSON: a start, pieces of text, and an end or an error."""
        check_token(request, self._flags.token)
        try:
            body = protocol.parse(self.generate_request, await read_body(request))
            lines = stream_from(request, partial(self._answers.generate, body))
            start = await anext(lines)  # Until then, a refusal can have its status.
            return StreamingResponse(_written(start, lines), media_type=_LINES, headers=_UNBUFFERED)
        except Exception as error:
            return _refusal(error)

    async def fill(self, request: Request) -> Any:
        """Fill masks, and say which step did it and what it could not read of the text."""
        return await self._answer(request, protocol.FillRequest, self._answers.fill)

    async def embeddings(self, request: Request) -> Any:
        """Give each text's vector, in the protocol of OpenAI's API."""
        return await self._answer(request, protocol.EmbeddingsRequest, self._answers.embeddings)

    async def classify(self, request: Request) -> Any:
        """Give a text's classes or its entities, as transformers' pipeline does."""
        return await self._answer(request, protocol.ClassifyRequest, self._answers.classify)

    async def _answer(
        self, request: Request, kind: type[Body], answer: Callable[[Body], Coroutine[Any, Any, Any]]
    ) -> Any:
        check_token(request, self._flags.token)
        try:
            return await while_connected(request, answer(protocol.parse(kind, await read_body(request))))
        except Exception as error:
            return _refusal(error)

    async def health(self) -> Health:
        """The model that is being served. It never waits for the queue."""
        model, step, _ = self._source.current
        return Health(
            model=self._source.name,
            step=step,
            kind=model.kind,
            context=model.context,
            requests=self._worker.requests,
            needs_token=bool(self._flags.token),
            takes_pairs=getattr(model, "takes_pairs", False),
            has_first=bool(self._source.run),
        )

    async def page(self) -> HTMLResponse:
        """A page to try the model in."""
        return HTMLResponse(self._page, headers={"Content-Security-Policy": _PAGE_POLICY})


async def _written(start: BaseModel, rest: AsyncIterator[BaseModel]) -> AsyncIterator[str]:
    yield start.model_dump_json() + "\n"
    try:
        async for line in rest:
            yield line.model_dump_json() + "\n"
    except Exception as error:
        yield Error(error=_explain(error)[1]).model_dump_json() + "\n"


def _refusal(error: Exception) -> Response:
    status, message = _explain(error)
    return JSONResponse({"error": message}, status)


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


async def _unauthorized(request: Request, error: Any) -> Response:
    return JSONResponse({"error": error.detail}, 401, {"WWW-Authenticate": "Bearer"})


def make_app(source: Source, worker: Worker, flags: Serve) -> FastAPI:
    routes = Routes(source, worker, flags)
    # FastAPI's own pages of documentation load scripts from other hosts.
    app = FastAPI(title="mlm-pretrain", version=metadata.version("mlm-pretrain"), docs_url=None, redoc_url=None)
    app.add_exception_handler(401, _unauthorized)

    def described(body: type[Any], errors: dict[int, str]) -> dict[str, Any]:
        errors = errors | ({401: "The token is missing or wrong."} if flags.token else {})
        return {
            "openapi_extra": {"requestBody": protocol.request_body(body)},
            "responses": {status: {"model": Error, "description": text} for status, text in errors.items()},
            "dependencies": [Security(HTTPBearer(auto_error=False))] if flags.token else [],
        }

    predictions = list[Prediction] | list[list[Prediction]]
    generate = described(routes.generate_request, _ERRORS)
    line = protocol.schema_of(protocol.Start | protocol.Piece | protocol.End | Error)
    generate["responses"][200] = {"description": "Each line is one of these.", "content": {_LINES: {"schema": line}}}
    app.put("/yuan", **described(routes.yuan_request, {}))(routes.yuan)
    app.post("/generate", response_class=StreamingResponse, **generate)(routes.generate)
    app.post("/fill-mask", response_model=predictions, **described(protocol.FillMaskRequest, _ERRORS))(routes.fill_mask)
    app.post("/fill", response_model=protocol.Filled, **described(protocol.FillRequest, _ERRORS))(routes.fill)
    embeddings = described(protocol.EmbeddingsRequest, _ERRORS | {404: "That `model` is no longer to be had."})
    app.post("/v1/embeddings", response_model=protocol.Embeddings, **embeddings)(routes.embeddings)
    found = list[protocol.Class | protocol.Entity | list[protocol.Class | protocol.Entity]]
    app.post("/classify", response_model=found, **described(protocol.ClassifyRequest, _ERRORS))(routes.classify)
    app.get("/health")(routes.health)
    app.get("/", response_class=HTMLResponse)(routes.page)
    return app
