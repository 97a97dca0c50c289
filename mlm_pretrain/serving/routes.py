"""The server's routes."""

import asyncio
from importlib import metadata, resources
from typing import Any

from fastapi import FastAPI, HTTPException, Request, Response, Security
from fastapi.responses import HTMLResponse, JSONResponse
from fastapi.security import HTTPBearer
from starlette.requests import ClientDisconnect

from mlm_pretrain.common import UserError, cause_of, log
from mlm_pretrain.config.serving import MAX_BODY_BYTES, Serve
from mlm_pretrain.serving import protocol
from mlm_pretrain.serving.causal import CausalModel
from mlm_pretrain.serving.fill_mask import MaskedModel
from mlm_pretrain.serving.out_of_memory import OutOfMemory
from mlm_pretrain.serving.protocol import Error, Health, Prediction, YuanFailure, YuanSuccess
from mlm_pretrain.serving.source import Source
from mlm_pretrain.serving.transport import check_token, read_body, while_connected
from mlm_pretrain.serving.worker import Cancelled, Unavailable, Worker

_PAGE_POLICY = (
    "default-src 'none'; script-src 'unsafe-inline'; style-src 'unsafe-inline'; connect-src 'self'; img-src data:"
)
_FILL_MASK_ERRORS = {
    400: "Bad input, or the model is not a masked one.",
    413: f"The body is over {MAX_BODY_BYTES:,} bytes.",
    500: "The model failed.",
    503: "The queue is full, memory ran out, or the server is stopping.",
}


class Routes:
    """A request is checked before it queues, so that a refusal comes at once. It gets the newest model in its turn."""

    def __init__(self, source: Source, worker: Worker, flags: Serve) -> None:
        self._source, self._worker, self._flags = source, worker, flags
        self.yuan_request = protocol.yuan_request(flags)
        self._page = resources.files(__package__).joinpath("page.html").read_text(encoding="utf-8")

    async def yuan(self, request: Request) -> YuanSuccess | YuanFailure:
        """Continue a text, in the protocol of the Yuan 2.0 inference server. Failures also have the status 200."""
        check_token(request, self._flags.token)
        try:
            body = protocol.parse(self.yuan_request, await read_body(request))
            answer = await while_connected(request, self._continue(body))
            return YuanSuccess(resData=protocol.Output(output=[protocol.Continuation(ans=answer)]))
        except Exception as error:
            status, message = _explain(error)
            return YuanFailure(errCode=1 if status < 500 else 2, exceptionMsg=message)

    async def fill_mask(self, request: Request) -> Any:
        """Fill masks as transformers' pipeline does: a list of predictions, or with several masks a list for each."""
        check_token(request, self._flags.token)
        try:
            body = protocol.parse(protocol.FillMaskRequest, await read_body(request))
            masks = await while_connected(request, self._fill(body.inputs))
            return masks[0] if len(masks) == 1 else masks
        except Exception as error:
            status, message = _explain(error)
            return JSONResponse({"error": message}, status)

    async def health(self) -> Health:
        """The model that is being served. It never waits for the queue."""
        model, step = self._source.current
        return Health(
            model=self._source.name,
            step=step,
            kind=model.kind,
            context=model.context,
            requests=self._worker.requests,
            needs_token=bool(self._flags.token),
        )

    async def page(self) -> HTMLResponse:
        """A page to try the model in."""
        return HTMLResponse(self._page, headers={"Content-Security-Policy": _PAGE_POLICY})

    async def _continue(self, body: Any) -> str:
        text, field = body.ques_list[0].ques, "ques_list[0].ques"

        def job(cancelled: Cancelled) -> str:
            model = self._causal()
            prompt = model.encode(text, field)
            return model.text_after(prompt, model.generate(prompt, body, cancelled, num_beams=body.num_beams))

        self._admit(text)
        await asyncio.to_thread(self._causal().encode, text, field)
        return await self._worker.run(job)

    async def _fill(self, text: str) -> list[list[Prediction]]:
        self._admit(text)
        await asyncio.to_thread(self._masked().checked, text, "inputs")
        masks = await self._worker.run(lambda _: self._masked().fill(text))
        return [[Prediction(**one._asdict()) for one in mask] for mask in masks]

    def _admit(self, text: str) -> None:
        if self._flags.log_prompts:
            log.info("prompt: %r", text)
        self._worker.check_room()

    def _causal(self) -> CausalModel:
        if not isinstance(model := self._source.current.model, CausalModel):
            raise UserError(f"{self._source.name} is a masked model, and cannot continue a text. Use POST /fill-mask.")
        return model

    def _masked(self) -> MaskedModel:
        if not isinstance(model := self._source.current.model, MaskedModel):
            raise UserError(f"{self._source.name} is a causal model, and cannot fill masks. Use PUT /yuan.")
        return model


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
    fill_mask = described(protocol.FillMaskRequest, _FILL_MASK_ERRORS)
    app.put("/yuan", **described(routes.yuan_request, {}))(routes.yuan)
    app.post("/fill-mask", response_model=predictions, **fill_mask)(routes.fill_mask)
    app.get("/health")(routes.health)
    app.get("/", response_class=HTMLResponse)(routes.page)
    return app
