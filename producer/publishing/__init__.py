"""From records to shards in the spool, each committed with the position that it brings the producer to."""
