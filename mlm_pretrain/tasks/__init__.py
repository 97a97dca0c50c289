"""The user's labelled task: reading its files, scoring answers, and the linear probe."""
