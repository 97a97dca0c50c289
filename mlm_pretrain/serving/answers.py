"""From a request's body to its answer: choose the model, check the text, and queue the work."""

import asyncio
from base64 import b64encode
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

from mlm_pretrain.common import UserError, log
from mlm_pretrain.config.serving import MAX_CHARACTERS, MAX_MASKS_TIMES_TOKENS, Serve
from mlm_pretrain.serving import prompts, protocol
from mlm_pretrain.serving.causal import CausalModel
from mlm_pretrain.serving.classifier import Classifier
from mlm_pretrain.serving.conversation import TextStream
from mlm_pretrain.serving.fill_mask import MaskedModel, MaskedText
from mlm_pretrain.serving.first_model import FirstModel
from mlm_pretrain.serving.protocol import Class, Entity, Prediction
from mlm_pretrain.serving.source import Loaded, Source
from mlm_pretrain.serving.transport import Send
from mlm_pretrain.serving.versions import Versions, name_of
from mlm_pretrain.serving.worker import Cancelled, Result, Worker

_KINDS = {
    "causal": ("a causal model", "PUT /yuan"),
    "masked": ("a masked model", "POST /fill-mask"),
    "embedding": ("an embedding model", "POST /v1/embeddings"),
    "classifier": ("a classifier", "POST /classify"),
    "tagger": ("a tagger", "POST /classify"),
}


class Answers:
    """A request is checked before it queues, so that a refusal comes at once. It gets the newest model in its turn."""

    def __init__(self, source: Source, worker: Worker, flags: Serve) -> None:
        self._source, self._worker, self._flags = source, worker, flags
        self._first, self._versions = FirstModel(source), Versions(source)
        # Long texts take turns, so that their memory does not add up, and short ones do not wait behind them.
        self._long_checks = ThreadPoolExecutor(1, thread_name_prefix="check")

    async def health(self) -> protocol.Health:
        """The model that is being served. It never waits for the queue."""
        model, step, _ = self._source.current
        return protocol.Health(
            model=self._source.name,
            step=step,
            kind=model.kind,
            context=model.context,
            requests=self._worker.requests,
            needs_token=bool(self._flags.token),
            takes_pairs=getattr(model, "takes_pairs", False),
            has_first=bool(self._source.run),
        )

    async def yuan(self, body: Any) -> protocol.YuanSuccess | protocol.YuanFailure:
        """Continue a text, in the protocol of the Yuan 2.0 inference server. Failures also have the status 200."""
        text = body.ques_list[0].ques

        def check(loaded: Loaded) -> list[int]:
            return self._causal(loaded).encode(text, "ques_list[0].ques")

        def job(loaded: Loaded, cancelled: Cancelled) -> str:
            model, prompt = self._causal(loaded), check(loaded)
            return model.text_after(prompt, model.generate(prompt, body, cancelled, num_beams=body.num_beams))

        continuation = protocol.Continuation(ans=await self._run(text, check, job))
        return protocol.YuanSuccess(resData=protocol.Output(output=[continuation]))

    async def generate(self, body: Any, send: Send) -> None:
        """Continue a text as it is made, in lines of JSON: a start, pieces of text, and an end or an error."""

        def check(loaded: Loaded) -> list[int]:
            return self._causal(loaded).encode(body.inputs)

        def job(loaded: Loaded, cancelled: Cancelled) -> protocol.End:
            model, prompt = self._causal(loaded), check(loaded)
            parts = _parts(body.inputs, model.tokenizer)
            send(protocol.Start(step=loaded.step, origin=loaded.origin, parts=parts, num_beams=body.num_beams))
            return _stream(model, prompt, body, cancelled, send)

        send(await self._run(body.inputs, check, job, first=body.first))

    async def fill_mask(self, body: protocol.FillMaskRequest) -> list[Prediction] | list[list[Prediction]]:
        """Fill masks as transformers' pipeline does: a list of predictions, or with several masks a list for each."""

        def check(loaded: Loaded) -> MaskedText:
            return _with_few_masks(self._masked(loaded).checked(body.inputs, "inputs"), "inputs")

        masks = await self._run(body.inputs, check, lambda loaded, _: self._masked(loaded).predict(check(loaded)))
        answer = [[Prediction(**one._asdict()) for one in mask] for mask in masks]
        return answer[0] if len(answer) == 1 else answer

    async def fill(self, body: protocol.FillRequest) -> protocol.Filled:
        """Fill masks, and say which step did it and what it could not read of the text."""

        def check(loaded: Loaded) -> MaskedText:
            return _with_few_masks(self._masked(loaded).checked(body.inputs), "The text")

        def job(loaded: Loaded, _: Cancelled) -> protocol.Filled:
            model, masked = self._masked(loaded), check(loaded)
            return protocol.Filled(
                step=loaded.step,
                origin=loaded.origin,
                parts=_parts(masked.text, model.tokenizer, model.tokenizer.mask_token_id),
                masks=[
                    [protocol.Candidate(score=one.score, token=one.token, token_str=one.token_str) for one in mask]
                    for mask in model.predict(masked)
                ],
            )

        return await self._run(body.inputs, check, job, first=body.first)

    async def embeddings(self, body: protocol.EmbeddingsRequest) -> protocol.Embeddings:
        """Give each text's vector, in the protocol of OpenAI's API."""
        texts = [body.input] if isinstance(body.input, str) else body.input
        self._admit(texts)
        loaded = await self._versions.get(body.model)
        if not (model := getattr(loaded.model, "vectors", None)):
            raise self._of_another_kind(loaded, "give vectors")
        vectors, tokens = await self._worker.run(partial(model.of, texts, body.input_type))
        if body.dimensions not in (None, width := vectors.shape[1]):
            raise UserError(f"dimensions: this model's vectors have {width}, not {body.dimensions}. Leave it out.")
        rows = (
            vectors.tolist()
            if body.encoding_format == "float"
            else [b64encode(one).decode() for one in vectors.astype("<f4")]
        )
        data = [protocol.Embedding(index=index, embedding=row) for index, row in enumerate(rows)]
        usage = protocol.Usage(prompt_tokens=tokens, total_tokens=tokens)
        return protocol.Embeddings(data=data, model=name_of(loaded) or "", usage=usage)

    async def classify(self, body: protocol.ClassifyRequest) -> list[Class | Entity | list[Class | Entity]]:
        """Give a text's classes or its entities, as transformers' pipeline does."""
        given = body.inputs if isinstance(body.inputs, list) else [body.inputs]
        self._admit(inputs := [one if isinstance(one, str) else one.model_dump() for one in given])
        if not isinstance(model := (loaded := self._source.current).model, Classifier):
            raise self._of_another_kind(loaded, "classify")
        if any(len(one if isinstance(one, str) else one.text + one.text_pair) > MAX_CHARACTERS for one in given):
            raise UserError(f"inputs: a text has over {MAX_CHARACTERS:,} characters. Send it in parts.")
        answers: list[Any] = await self._worker.run(partial(model.answers, inputs, body.parameters.top_k))
        if not isinstance(body.inputs, list):
            return list(answers[0])
        has_lists = model.task == "tags" or "top_k" in body.parameters.model_fields_set
        return answers if has_lists else [best for (best,) in answers]

    async def _run(
        self,
        text: str,
        check: Callable[[Loaded], object],
        job: Callable[[Loaded, Cancelled], Result],
        *,
        first: bool = False,
    ) -> Result:
        self._admit([text])
        fixed = await self._first.get() if first else None
        threads = self._long_checks if len(text) > prompts.PIECE else None
        await asyncio.get_running_loop().run_in_executor(threads, lambda: check(fixed or self._source.current))
        return await self._worker.run(lambda cancelled: job(fixed or self._source.current, cancelled))

    def _admit(self, texts: Sequence[object]) -> None:
        for text in texts if self._flags.log_prompts else ():
            log.info("prompt: %r", text)
        self._worker.check_room()

    def _causal(self, loaded: Loaded) -> CausalModel:
        if not isinstance(loaded.model, CausalModel):
            raise self._of_another_kind(loaded, "continue a text")
        return loaded.model

    def _masked(self, loaded: Loaded) -> MaskedModel:
        if not isinstance(loaded.model, MaskedModel):
            raise self._of_another_kind(loaded, "fill masks")
        return loaded.model

    def _of_another_kind(self, loaded: Loaded, asked: str) -> UserError:
        what, route = _KINDS[loaded.model.kind]
        return UserError(f"{self._source.name} is {what}, and cannot {asked}. Use {route}.")


def _parts(text: str, tokenizer: Any, mask_id: int | None = None) -> list[protocol.Part]:
    return [protocol.Part(**part._asdict()) for part in prompts.parts_of(text, tokenizer, mask_id)]


def _stream(model: CausalModel, prompt: list[int], body: Any, cancelled: Cancelled, send: Send) -> protocol.End:
    def say(text: str) -> None:
        if text:
            send(protocol.Piece(text=text))

    if body.num_beams > 1:  # The best beam is known only at the end.
        new = model.generate(prompt, body, cancelled, num_beams=body.num_beams)
        say(model.text_after(prompt, new))
    else:
        stream = TextStream(model, prompt)
        new = model.generate(prompt, body, cancelled, on_token=lambda token: say(stream.add(token)))
        say(stream.rest())
    if len(prompt) + len(new) == model.context:
        return protocol.End(end="context", tokens=len(new))
    return protocol.End(end="length" if len(new) == body.tokens_to_generate else "model", tokens=len(new))


def _with_few_masks(masked: MaskedText, label: str) -> MaskedText:
    masks, tokens = len(masked.places), len(masked.ids)
    if masks > (most := max(1, MAX_MASKS_TIMES_TOKENS // tokens)):
        raise UserError(
            f"{label} has {masks:,} masks, but a text of {tokens:,} tokens may have at most {most:,}. "
            "Use fewer masks, or a shorter text."
        )
    return masked
