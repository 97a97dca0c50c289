"""How far a run has come: with the weights and the optimizer's state, all that a checkpoint has to hold."""

from dataclasses import dataclass
from typing import NamedTuple


@dataclass(frozen=True)
class Tally:
    """What has been done with one shard so far."""

    first_step: int
    samples: int = 0
    tokens: int = 0
    lost: int = 0  # records that were in skipped steps
    labels: int = 0  # in the other steps
    loss: float = 0.0  # summed over those labels


@dataclass(frozen=True)
class Progress:
    step: int = 0  # the steps done
    records: int = 0  # the records in them
    claim: int = 1  # the claim that the next record comes from; all before it have retired
    tally: Tally | None = None  # of that claim, if it is partly trained

    @property
    def offset(self) -> int:
        """The next record's place in its shard's shuffled order."""
        return self.tally.samples if self.tally else 0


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
