"""The comparison of two revisions that `ageline diff` prints."""
