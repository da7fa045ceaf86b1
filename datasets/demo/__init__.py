"""Synthetic sources for the demo workspace."""
