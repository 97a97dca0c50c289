"""The run folder: its lock, settings, metrics and ledger. Nothing here imports torch."""
