"""Pretrain masked language models on data that arrives while they train."""
