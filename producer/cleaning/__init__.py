"""Which documents reach the spool. A stage removes no passage: it sets the `fate` of those that it drops."""
