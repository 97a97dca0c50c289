"""The model families: building, loading and saving them, and their forward passes."""
