"""The tables that cleaning keeps in the producer's state. Their rows go by `source` and `pass`."""

from producer.cleaning.copies import SEEN

TABLES = {"seen": SEEN}
