"""A request to end a run soon, with a short decay of the learning rate."""

from typing import Any, NamedTuple

from mlm_pretrain.common import log
from mlm_pretrain.run.folder import RunFolder, read_json, write_json


class Finish(NamedTuple):
    """The rate falls to zero over the `steps` that come after `from_step`."""

    from_step: int
    steps: int


def request(run: RunFolder, steps: int | None) -> None:
    write_json(run.finish, {"steps": steps})


def decay(request: dict[str, Any], step: int, *, ema: bool) -> Finish:
    """What a stored request comes to. One that the trainer has not accepted yet starts at `step`."""
    steps = usual_decay(step, ema=ema) if request["steps"] is None else request["steps"]
    return Finish(request.get("from_step", step), steps)


def usual_decay(step: int, *, ema: bool) -> int:
    return 0 if ema else max(1, step // 10)  # An EMA of the weights stands in for a decay.


def accept(run: RunFolder, step: int, *, ema: bool) -> Finish | None:
    """The request, if there is one. Its start is fixed on the disk first, so that a resume decays the same way."""
    if (values := read_json(run.finish)) is None:
        return None
    finish = decay(values, step, ema=ema)
    if "from_step" not in values:
        write_json(run.finish, finish._asdict())
        log.info("asked to finish: %s step %d", "the rate decays until" if finish.steps else "ending at", sum(finish))
    return finish
