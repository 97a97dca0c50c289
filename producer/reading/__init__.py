"""From a file, however it was saved, to its documents. `documents.read` is the way in."""
