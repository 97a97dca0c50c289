"""How good a model is: held-out sets, their scores, and sample continuations."""
