"""From text to records: batch it, tokenize it, pack and mask it or cut it, and mix the sources."""
