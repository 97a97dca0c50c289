"""The claims that are open, and which of their records come next."""

import random
from collections import Counter
from collections.abc import Callable

from mlm_pretrain.run.progress import Progress
from mlm_pretrain.spool.supply import Claim, Supply


class Backlog:
    """Draws on `width` claims at a time, if the spool has that many to spare. With 1, it takes them in turn."""

    def __init__(
        self, supply: Supply, start: Progress, width: int, seed: int, on_claim: Callable[[Claim], None] = lambda _: None
    ) -> None:
        self.supply, self._start, self._width, self._seed, self._on_claim = supply, start, width, seed, on_claim
        self._claims: dict[int, Claim] = {}
        self._left: dict[int, range] = {}  # the places of each claim's untrained records
        self._newest = 0

    def __len__(self) -> int:
        return sum(map(len, self._left.values()))

    def gather(self, records: int, timeout: float = 0) -> bool:
        """Take claims, and say whether `records` can be dealt now.

        They cannot while a claim that belongs in the mix is still being checked, or the mix would depend on timing.
        """
        while len(self) < records or self._lacks_a_claim():
            if not (claim := self.supply.take(timeout)):
                return len(self) >= records and not self._lacks_a_claim()
            self._on_claim(claim)
            self._claims[claim.number], self._newest, timeout = claim, claim.number, 0
            self._left[claim.number] = range(self._start.offset(claim.number), claim.size)
        return True

    def deal(self, records: int, position: int) -> list[tuple[Claim, range]]:
        """The next records, as places in each claim's order. `position` is that of their step in the stream."""
        rng, counts = random.Random(f"{self._seed}:deal:{position}"), Counter[int]()
        for _ in range(records):
            mix = [number for number, left in self._left.items() if len(left) > counts[number]][: self._width]
            # Claims begin in the order of their numbers, so that a checkpoint can tell the retired from the unbegun.
            unbegun = [number for number in mix if not self._left[number].start + counts[number]]
            # An older one gets more, so that they retire one by one, and the supply need only be one ahead.
            counts[(unbegun or rng.choices(mix, range(len(mix), 0, -1)))[0]] += 1
        dealt = [(self._claims[number], self._left[number][:count]) for number, count in sorted(counts.items())]
        for number, count in counts.items():
            self._left[number] = self._left[number][count:]
            if not self._left[number]:
                del self._left[number], self._claims[number]
        return dealt

    def _lacks_a_claim(self) -> bool:
        if self._newest < max(self._start.open, default=0):
            return not self.supply.is_dry()
        return len(self._left) < self._width and self.supply.is_plentiful(self._width)
