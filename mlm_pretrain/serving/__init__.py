"""Using a trained model: fill-mask, generation, the server and its page, and the console."""
