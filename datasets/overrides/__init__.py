"""Reads the files in which users override their sources: `corrections.csv` and `forgotten.txt`."""
