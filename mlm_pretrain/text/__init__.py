"""The tokenizer, and the one masking routine. Nothing here imports torch or transformers."""
