"""The names by which a client of /v1/embeddings tells one model's vectors from another's, and stays with one."""

import asyncio
import re
from pathlib import Path

from fastapi import HTTPException

from mlm_pretrain.serving.source import Loaded, Source

_PIN = re.compile(r"step-(\d+)(-[0-9a-f]{8})?|weights-[0-9a-f]{8}")
_MOST_KEPT = 3  # models in memory, the ones that answered last


def name_of(loaded: Loaded) -> str | None:
    vectors = getattr(loaded.model, "vectors", None)
    return vectors and ("weights" if loaded.step is None else f"step-{loaded.step}") + f"-{vectors.digest}"


class Versions:
    """For use from one event loop. A model that has answered stays, even when its checkpoint is pruned."""

    def __init__(self, source: Source) -> None:
        self._source, self._loading = source, asyncio.Lock()
        self._kept: dict[str | None, Loaded] = {}

    async def get(self, asked: str) -> Loaded:
        """Any name but one of ours stands for the newest model."""
        if not (pin := _PIN.fullmatch(asked)):
            return self._keep(self._source.current, is_pinned=False)
        if not self._find(asked) and pin[1] and (run := self._source.run):
            step = int(pin[1])
            places = [run.first] * (step == 0) + [run.checkpoints / f"step-{step}", run.milestones / f"step-{step}"]
            async with self._loading:
                if (folder := next(filter(Path.is_dir, places), None)) and not self._find(f"step-{step}"):
                    self._keep(Loaded(await self._source.load_copy(folder), step), is_pinned=True)
        if not (found := self._find(asked)):
            raise HTTPException(
                404,
                f"model: {asked} is not to be had here, where the newest is {name_of(self._source.current)}. Compute "
                "your stored vectors again with that, or serve an export of the earlier model.",
            )
        return self._keep(found, is_pinned=True)

    def _find(self, asked: str) -> Loaded | None:
        held = (self._source.current, *reversed(self._kept.values()))
        return next((one for one in held if f"{name_of(one)}-".startswith(f"{asked}-")), None)

    def _keep(self, loaded: Loaded, *, is_pinned: bool) -> Loaded:
        """All that nobody has asked for by name share one place, so that they do not displace the others."""
        key = name_of(loaded) if is_pinned else None
        self._kept.pop(key, None)
        self._kept = dict([*self._kept.items(), (key, loaded)][-_MOST_KEPT:])
        return loaded
