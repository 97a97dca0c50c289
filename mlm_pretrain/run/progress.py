"""How far a run has come: with the weights and the optimizer's state, all that a checkpoint has to hold."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from typing import Any, NamedTuple, Self


@dataclass(frozen=True)
class Tally:
    """What has been done with one shard so far."""

    first_step: int
    samples: int = 0
    tokens: int = 0
    lost: int = 0  # records that were in skipped steps
    labels: int = 0  # in the other steps
    loss: float = 0.0  # summed over those labels

    @property
    def mean_loss(self) -> float | None:
        return self.loss / self.labels if self.labels else None


class Extent(NamedTuple):
    """How much of the files of a sample.Sample belongs to it."""

    lowest: int = 0  # level
    levels: tuple[tuple[int, int], ...] = ()  # the records and bytes of each, from that one up


@dataclass(frozen=True)
class Progress:
    step: int = 0  # the steps done
    records: int = 0  # the records in them, replayed ones too
    next_claim: int = 1  # Each claim before it has retired, or is open.
    open: Mapping[int, Tally] = field(default_factory=dict)  # the claims that are partly trained
    replay: Extent = Extent()

    def has_retired(self, claim: int) -> bool:
        return claim < self.next_claim and claim not in self.open

    def offset(self, claim: int) -> int:
        """The place of a claim's next record in its shuffled order."""
        return self.open[claim].samples if claim in self.open else 0

    def to_json(self, *, averaged: bool) -> dict[str, Any]:
        """In format 1, which has one open claim at most, if that can say it all."""
        claim = min(self.open, default=self.next_claim)
        tallies = {number: asdict(tally) for number, tally in self.open.items()}
        values = {
            "format_version": 1,
            "step": self.step,
            "records": self.records,
            "claim": claim,
            "tally": tallies.get(claim),
        }
        if not averaged and self.from_json(values) == self:
            return values
        return values | {"format_version": 2, "next_claim": self.next_claim, "open": tallies, "replay": self.replay}

    @classmethod
    def from_json(cls, values: Mapping[str, Any]) -> Self:
        if values["format_version"] == 1:
            claim, tally = values["claim"], values["tally"]
            values = {
                **values,
                "next_claim": claim + bool(tally),
                "open": {claim: tally} if tally else {},
                "replay": Extent(),
            }
        tallies = {int(number): Tally(**tally) for number, tally in values["open"].items()}
        lowest, levels = values["replay"]
        return cls(
            values["step"], values["records"], values["next_claim"], tallies, Extent(lowest, tuple(map(tuple, levels)))
        )


class Portion(NamedTuple):
    """One shard's part in one step."""

    claim: int
    name: str
    source: str | None
    sha256: str
    samples: int
    tokens: int
    labels: int
    retires: bool  # whether it has the shard's last record
    origin: Mapping[str, Any] = {}  # as its manifest has it
