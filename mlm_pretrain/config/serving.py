"""The arguments of `serve` and `chat`, and the server's limits."""

from dataclasses import MISSING, dataclass

from mlm_pretrain.config.fields import setting

MAX_BODY_BYTES = 2**20
MAX_MASKS_TIMES_TOKENS = 40_000  # An answer has the whole text five times for each mask.
MAX_TEXTS = 2048  # in one request
MAX_CHARACTERS = 50_000  # of a text to classify or tag
MAX_BEAMS = 16
MAX_WAITING = 32  # requests, besides the one that has the model
MAX_SLOW_CLIENTS = 128  # that the server waits for, to send a request or to read an answer
CLIENT_SECONDS = 20  # for a request's headers, and again for its body
MAX_TEMPERATURE = 100
MAX_TOP_K = 1000

TOKEN_VARIABLE = "MLM_PRETRAIN_TOKEN"

_MODEL = "a hub name, a model folder or a run folder"


@dataclass(frozen=True, kw_only=True)
class Decoding:
    """How tokens are chosen. The names are those of the Yuan protocol."""

    tokens_to_generate: int = setting(256, "the most new tokens in an answer", least=1)
    do_sample: bool = setting(False, "sample each token, instead of taking the likeliest")
    temperature: float = setting(1.0, "the temperature of sampling", above=0, most=MAX_TEMPERATURE)
    top_k: int = setting(50, "sample among this many of the likeliest tokens; 0 is all", least=0, most=MAX_TOP_K)


@dataclass(frozen=True, kw_only=True)
class Loading:
    device: str = setting("auto", "auto, cpu, cuda or cuda:N")
    trust_remote_code: bool = setting(False, "run Python code that comes with the model")


@dataclass(frozen=True, kw_only=True)
class Serve(Loading, Decoding):
    """Answer HTTP requests with a model, or with a run's newest checkpoint. Requests can override the decoding."""

    num_beams: int = setting(1, "the beams of beam search", least=1, most=MAX_BEAMS)
    model: str = setting(MISSING, _MODEL, positional=True)
    host: str = setting("127.0.0.1", "the address to listen on")
    port: int | None = setting(None, "the port; 0 is any free one (default: $PORT, or 8000)", least=0, most=65535)
    token: str | None = setting(None, f"the bearer token that requests must carry (default: ${TOKEN_VARIABLE})")
    allow_host: tuple[str, ...] = setting((), "a name that a reverse proxy gives this server", metavar="NAME")
    log_prompts: bool = setting(False, "write each request's text to the log")


@dataclass(frozen=True, kw_only=True)
class Chat(Loading, Decoding):
    """Talk to a model in the terminal, have it continue a text, or have it fill masks."""

    model: str = setting(MISSING, _MODEL, short="-p")
    threads: int | None = setting(None, "CPU threads (default: torch's choice)", short="-t", least=1, most=1024)
    low_memory: bool = setting(False, "keep the weights in 8 bits; answers change a little", short="-l")
