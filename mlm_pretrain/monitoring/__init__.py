"""How people and programs learn what a trainer is doing: its heartbeat, its activity and --notify."""
