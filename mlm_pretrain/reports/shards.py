"""What the report says of a run's shards, from one pass over its ledger."""

from collections import Counter
from collections.abc import Iterator
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from mlm_pretrain.common import formatting
from mlm_pretrain.reports.columns import Column, Extremes, as_table, counts, numbers, pieces
from mlm_pretrain.reports.curves import Axis, Events, short
from mlm_pretrain.run.folder import RunFolder
from mlm_pretrain.run.journal import Line

_MOST_DRAWN, _SPANS = 4000, 1000  # Beyond so many shards, a few stand for each of so many spans of steps.
_HIGHEST = 10
_MOST_SOURCES = 20_000  # Further sources are only in the total.
_SUMS = ("shards", "samples", "tokens", "labels", "summed_loss")

_LINE = pa.schema(
    dict.fromkeys(("name", "outcome", "source", "flagged", "reason"), pa.string())
    | dict.fromkeys(("claim", "samples", "tokens", "labels", "first_step", "last_step"), pa.int64())
    | dict.fromkeys(("undone_samples", "undone_tokens", "more_files"), pa.int64())
    | {"loss": pa.float64(), "screened": pa.bool_(), "files": pa.list_(pa.string())}
)


class Shards:
    """The shards in the ledger up to the axis's last step, and the `partly` trained ones that it does not have."""

    def __init__(self, run: RunFolder, axis: Axis, partly: list[Line]) -> None:
        self._axis, self._reached = axis, 0
        self.whole = 0
        self.events = {kind: Events(axis) for kind in ("flagged", "screened", "quarantined")}
        self.highest = _LINE.empty_table()
        self.drawn = Extremes(_LINE, _MOST_DRAWN, self._span_and_flag)
        self._sources: dict[str | None, Column] = {}
        self.total = Counter[str]()

        unfinished = as_table([line | {"name": line["name"] or f"claim {line['claim']}"} for line in partly], _LINE)
        for piece in pieces(run.ledger, _LINE):
            trained = piece.filter(pc.less_equal(piece["last_step"], axis.last_step))
            self._add_quarantined(piece)
            self._add_trained(trained)
            self.whole += len(trained)
            unfinished = unfinished.filter(~np.isin(numbers(unfinished, "claim"), numbers(trained, "claim")))
        self._add_trained(unfinished)
        self.in_part = len(unfinished)

    def sources(self) -> Iterator[Line]:
        """From the most tokens to the fewest."""
        totals = ({"source": source, **dict(zip(_SUMS, sums, strict=True))} for source, sums in self._sources.items())
        for total in sorted(totals, key=lambda total: -total["tokens"]):
            yield total | {"loss": total["summed_loss"] / total["labels"] if total["labels"] else None}

    def to_json(self, coloured: int) -> dict[str, Any]:
        """The first few sources have a colour each, and the others share one. A shard in a table is always drawn."""
        listed = (*self.drawn.table.to_pylist(), *self.highest.to_pylist(), *self.events["flagged"].rows)
        lines = {(line["claim"], line["name"]): line for line in listed}.values()
        sources = [total["source"] for total in self.sources()]
        own = sources if len(sources) <= coloured else sources[: coloured - 1]
        places = {source: place for place, source in enumerate(dict.fromkeys(own + [s["source"] for s in lines]))}
        return {
            "sources": [formatting.short_paths(source or "not named") for source in places],
            "coloured": len(own),
            "isThinned": self.drawn.is_thinned,
            "shards": [
                [
                    *(line["first_step"], line["last_step"], short(line["loss"]), places[line["source"]]),
                    *(int(bool(line["flagged"])), int(line["outcome"] != "trained"), line["name"]),
                ]
                for line in lines
            ],
        }

    def _span_and_flag(self, shards: pa.Table) -> list[Column]:
        spans = numbers(shards, "last_step") * _SPANS // max(1, self._axis.last_step)
        return [spans, np.asarray(shards["flagged"].is_valid())]

    def _add_trained(self, shards: pa.Table) -> None:
        self.drawn.add(shards)
        self.highest = _highest(pa.concat_tables([self.highest, _highest(shards)]))
        self.events["flagged"].add(shards.filter(shards["flagged"].is_valid()), "last_step")

        samples, tokens = (counts(shards, key) - counts(shards, f"undone_{key}") for key in ("samples", "tokens"))
        labels, loss = counts(shards, "labels"), counts(shards, "loss")
        sources = shards["source"].unique()
        places = np.asarray(pc.index_in(shards["source"], sources))
        sums = [np.bincount(places, values) for values in (None, samples, tokens, labels, loss * labels)]
        for source, total in zip(sources.to_pylist(), np.transpose(sums), strict=True):
            if source in self._sources or len(self._sources) < _MOST_SOURCES:
                self._sources[source] = self._sources.get(source, 0) + total
        self.total.update({key: values.sum() for key, values in zip(_SUMS, sums, strict=True)})

    def _add_quarantined(self, piece: pa.Table) -> None:
        """Quarantined shards' lines have no step, but come after those of the shards that had been trained by then."""
        reached = np.fmax.accumulate(np.r_[self._reached, numbers(piece, "last_step")])
        self._reached = reached[-1]
        piece = piece.append_column("after", pa.array(np.minimum(reached[1:], self._axis.last_step).astype(int)))
        piece = piece.filter(pc.equal(piece["outcome"], "quarantined"))
        self.events["screened"].add(piece.filter(piece["screened"].is_valid()), "after")
        self.events["quarantined"].add(piece.filter(piece["screened"].is_null()), "after")


def _highest(shards: pa.Table) -> pa.Table:
    scored = shards.take(np.argsort(-numbers(shards, "loss"))[:_HIGHEST])  # NaN comes last.
    return scored.filter(scored["loss"].is_valid())
