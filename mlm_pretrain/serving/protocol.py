"""The bodies of requests and answers. Validation and /openapi.json both come from these."""

from collections.abc import Callable
from typing import Annotated, Any, Literal, TypeVar

from pydantic import BaseModel, ConfigDict, Field, TypeAdapter, ValidationError, field_validator
from pydantic_core import PydanticCustomError

from mlm_pretrain.common import UserError
from mlm_pretrain.config.serving import MAX_BEAMS, MAX_TEMPERATURE, MAX_TEXTS, MAX_TOP_K, Serve

Body = TypeVar("Body", bound=BaseModel)


class _Request(BaseModel):
    model_config = ConfigDict(strict=True, allow_inf_nan=False, extra="ignore")


class Question(_Request):
    ques: str = Field(min_length=1, description="The text to continue, in fewer tokens than the model's context.")


class _Questions(_Request):
    ques_list: list[Question] = Field(min_length=1, max_length=1)


class FillRequest(_Request):
    inputs: str = Field(min_length=1, description="A text that fits the model's context.")
    first: bool = Field(False, description="Ask the model that the run began with.")


def causal_requests(flags: Serve) -> tuple[type[Any], type[Any]]:
    """For /yuan and /generate. They depend on the flags, so that /openapi.json shows this server's defaults."""

    class Decoding(_Request):
        tokens_to_generate: int = Field(
            flags.tokens_to_generate, ge=1, description="New tokens. The end of the context also ends the answer."
        )
        do_sample: bool = flags.do_sample
        temperature: float = Field(flags.temperature, gt=0, le=MAX_TEMPERATURE, description="Only for sampling.")
        top_k: int = Field(flags.top_k, ge=0, le=MAX_TOP_K, description="Only for sampling. 0 is off.")
        num_beams: int = Field(flags.num_beams, ge=1, le=MAX_BEAMS)

    class YuanRequest(Decoding, _Questions):
        pass

    class GenerateRequest(Decoding, FillRequest):
        pass

    return YuanRequest, GenerateRequest


class FillMaskRequest(_Request):
    inputs: str = Field(min_length=1, description="A text with at least one mask, which fits the model's context.")


Text = Annotated[str, Field(min_length=1)]


class EmbeddingsRequest(_Request):
    input: Text | Annotated[list[Text], Field(min_length=1, max_length=MAX_TEXTS)] = Field(
        description="Texts, not ids."
    )
    model: str = Field("", description="The `model` of an earlier answer, or step-N. Any other name is the newest.")
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: int | None = Field(None, description="Only the model's own.")
    input_type: Literal["query", "document"] | None = Field(None, description="Chooses the model's prompt.")

    @field_validator("input", mode="wrap")
    @classmethod
    def _in_one_message(cls, value: object, validate: Callable[[object], object]) -> object:
        try:
            return validate(value)
        except ValidationError:
            message = f"give a text, or a list of up to {MAX_TEXTS:,}. None may be empty, or a list of ids"
            raise PydanticCustomError("texts", message) from None


class Pair(_Request):
    text: Text
    text_pair: Text


class Parameters(_Request):
    top_k: int | None = Field(1, ge=1, description="How many classes to give. null is all.")


class ClassifyRequest(_Request):
    inputs: Text | Pair | Annotated[list[Text | Pair], Field(min_length=1, max_length=MAX_TEXTS)]
    parameters: Parameters = Field(default_factory=lambda: Parameters.model_validate({}))


class _Answer(BaseModel):
    model_config = ConfigDict(extra="forbid", json_schema_serialization_defaults_required=True)


class Continuation(_Answer):
    id: Literal["0"] = "0"
    ans: str = Field(description="The continuation alone, without special tokens.")


class Output(_Answer):
    output: list[Continuation]


class YuanSuccess(_Answer):
    flag: Literal[True] = True
    errCode: Literal["0"] = "0"
    errMessage: Literal["success"] = "success"
    exceptionMsg: Literal[""] = ""
    resData: Output


class Nothing(_Answer):
    pass


class YuanFailure(_Answer):
    flag: Literal[False] = False
    errCode: Literal[1, 2] = Field(description="1: bad input. 2: generation failed, or the server is busy.")
    successMessage: Literal[""] = ""
    exceptionMsg: str
    resData: Nothing = Nothing()


class Candidate(_Answer):
    score: float = Field(allow_inf_nan=False, description="The probability.")
    token: int
    token_str: str


class Prediction(Candidate):
    sequence: str = Field(description="The text with this one mask filled.")


class Part(_Answer):
    kind: Literal["text", "unread", "mask"] = Field(description="unread: unknown to the tokenizer, or dropped by it.")
    text: str


class _Reading(_Answer):
    step: int | None = Field(description="Of the checkpoint that answers; null for another model.")
    origin: str | None = Field(description="What a first model was built again from, if the run kept no copy.")
    parts: list[Part] = Field(description="The whole text, in order.")


class Filled(_Reading):
    masks: list[list[Candidate]] = Field(description="For each mask, the likeliest tokens, best first.")


class Start(_Reading):
    num_beams: int = Field(description="With more than one, all the text comes at the end.")


class Piece(_Answer):
    text: str


class End(_Answer):
    end: Literal["model", "length", "context"] = Field(description="Which of them ended the text.")
    tokens: int


class Embedding(_Answer):
    object: Literal["embedding"] = "embedding"
    index: int
    embedding: list[float] | str = Field(description="In base64, the floats have 32 bits and are little-endian.")


class Usage(_Answer):
    prompt_tokens: int
    total_tokens: int


class Embeddings(_Answer):
    object: Literal["list"] = "list"
    data: list[Embedding]
    model: str = Field(description="It changes with the weights. Only vectors of one `model` can be compared.")
    usage: Usage


class Class(_Answer):
    label: str
    score: float


class Entity(_Answer):
    entity_group: str
    score: float
    word: str
    start: int = Field(description="In code points of the text.")
    end: int


class Error(_Answer):
    error: str


class Health(_Answer):
    status: Literal["ok"] = "ok"
    model: str
    step: int | None = Field(description="Of the checkpoint that is being served; null for another model.")
    kind: str = Field(description="causal, masked, embedding, classifier or tagger.")
    context: int = Field(description="The model's context, in tokens.")
    requests: int = Field(description="Running or waiting.")
    needs_token: bool
    takes_pairs: bool = Field(description="Whether it is a classifier of pairs of texts.")
    has_first: bool = Field(description="Whether the model is of a run, so that a request may ask for `first`.")


def parse(kind: type[Body], body: bytes) -> Body:
    try:
        return kind.model_validate_json(body)
    except ValidationError as error:
        problems = (f"{_field(problem['loc'])}: {problem['msg']}." for problem in error.errors())
        raise UserError(" ".join(problems).replace(" after validation", "")) from None


def _field(location: tuple[int | str, ...]) -> str:
    return "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in location)[1:] or "body"


def request_body(kind: type[BaseModel]) -> dict[str, Any]:
    """OpenAPI's description of a body that a route reads for itself."""
    return {"required": True, "content": {"application/json": {"schema": schema_of(kind)}}}


def schema_of(kind: Any) -> dict[str, Any]:
    """Without references, which would point into the schema itself and not into the document around it."""
    schema = TypeAdapter(kind).json_schema()
    definitions = schema.pop("$defs", {})

    def inlined(node: Any) -> Any:
        if isinstance(node, list):
            return [inlined(item) for item in node]
        if not isinstance(node, dict):
            return node
        node = definitions[node["$ref"].rpartition("/")[2]] if "$ref" in node else node
        return {key: inlined(value) for key, value in node.items()}

    return dict(inlined(schema))
