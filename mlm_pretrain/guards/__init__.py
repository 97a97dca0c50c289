"""What keeps bad data and a diverged model out of a run: the junk screen, spikes, divergence, blame and rollback."""
