"""Shards and their life in the spool. Nothing here imports torch, or knows of models."""
