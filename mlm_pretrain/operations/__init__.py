"""Taking up a run again from a checkpoint: resuming, `rewind`, `release`, and the commands that messages suggest."""
