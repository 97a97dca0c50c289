"""What every part needs: errors, durable files, locks, signals, the log and the model hub."""
