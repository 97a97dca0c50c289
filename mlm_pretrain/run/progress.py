"""How far a run has come: with the weights and the optimizer's state, all that a checkpoint has to hold."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field
from typing import Any, NamedTuple, Self

FORMAT_VERSION = 3


@dataclass(frozen=True)
class ShardProgress:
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


class BufferExtent(NamedTuple):
    """How much of the files of a ReplayBuffer belongs to it."""

    lowest: int = 0  # level
    levels: tuple[tuple[int, int], ...] = ()  # the records and bytes of each, from that one up

    @classmethod
    def from_json(cls, values: Sequence[Any]) -> Self:
        lowest, levels = values
        return cls(lowest, tuple(map(tuple, levels)))


class Delivery(NamedTuple):
    """The records that have been new since the run last came to rest, which it may go over again."""

    before: BufferExtent  # the replay buffer without them
    records: int = 0
    repeated: int = 0  # the records in steps of replay alone, so far
    round_ends: tuple[int, ...] = ()  # the last step of each round; the new records are the first round

    @classmethod
    def from_json(cls, values: Sequence[Any]) -> Self:
        before, records, repeated, round_ends = values
        return cls(BufferExtent.from_json(before), records, repeated, tuple(round_ends))


@dataclass(frozen=True)
class Progress:
    step: int = 0  # the steps done
    records: int = 0  # the records in them, replayed ones too
    next_claim: int = 1  # Each claim before it has retired, or is open.
    open: Mapping[int, ShardProgress] = field(default_factory=dict)  # the claims that are partly trained
    replay: BufferExtent = BufferExtent()
    delivery: Delivery | None = None

    def has_retired(self, claim: int) -> bool:
        return claim < self.next_claim and claim not in self.open

    def offset(self, claim: int) -> int:
        """The place of a claim's next record in its shuffled order."""
        return self.open[claim].samples if claim in self.open else 0

    def steps_into(self, claim: int) -> int:
        """The steps done since a claim was begun: 0 for one that is not open."""
        return self.step - self.open[claim].first_step + 1 if claim in self.open else 0

    def to_json(self) -> dict[str, Any]:
        return {"format_version": FORMAT_VERSION, **asdict(self)}

    @classmethod
    def from_json(cls, values: Mapping[str, Any]) -> Self:
        if values["format_version"] == 1:  # It has one open claim at most, and no replay.
            claim, trained = values["claim"], values["tally"]
            values = {**values, "next_claim": claim + bool(trained), "open": {claim: trained} if trained else {}}
        open_claims = {int(number): ShardProgress(**trained) for number, trained in values["open"].items()}
        replay, delivery = BufferExtent.from_json(values.get("replay", BufferExtent())), values.get("delivery")
        delivery = delivery and Delivery.from_json(delivery)
        return cls(values["step"], values["records"], values["next_claim"], open_claims, replay, delivery)


class ShardSlice(NamedTuple):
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
