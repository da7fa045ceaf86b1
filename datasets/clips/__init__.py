"""Extraction of aligned face clips from videos."""
