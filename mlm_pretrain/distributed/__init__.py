"""Data parallelism on torchrun. Rank 0 is the trainer; the other ranks only compute their slices of its steps."""
