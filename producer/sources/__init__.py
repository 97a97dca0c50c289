"""Where the files are, watching them, and how far each was taken. `reader.Reader` is the way in."""
