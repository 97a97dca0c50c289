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


def decay(request: dict[str, Any], step: int) -> Finish:
    """What a stored request comes to. One that the trainer has not accepted yet starts at `step`."""
    return Finish(request.get("from_step", step), request["steps"] or max(1, step // 10))


def accept(run: RunFolder, step: int) -> Finish | None:
    """The request, if there is one. Its start is fixed on the disk first, so that a resume decays the same way."""
    if (values := read_json(run.finish)) is None:
        return None
    finish = decay(values, step)
    if "from_step" not in values:
        write_json(run.finish, finish._asdict())
        log.info("asked to finish: the rate decays until step %d", sum(finish))
    return finish
