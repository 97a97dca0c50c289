"""What the trainer learns from."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

Ids = NDArray[np.int64]


class Record(NamedTuple):
    """One sequence, without padding. A label is the original id at a chosen position, and 0 elsewhere."""

    ids: Ids
    labels: Ids
