"""What is in a file: bytes become rows here, for corpora, labelled files, test files and word lists alike."""
