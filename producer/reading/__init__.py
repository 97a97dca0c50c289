"""Where the text is, and each format as documents. `reader.Reader` is the way in, and `documents.read` for one file."""
