"""Text that a flag names, which a producer in a child process turns into records."""
