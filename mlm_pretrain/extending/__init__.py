"""Give a model more words and more positions."""
