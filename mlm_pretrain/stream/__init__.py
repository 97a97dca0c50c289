"""What goes into a step: new records from a few shards, replayed ones, and the anchor's."""
