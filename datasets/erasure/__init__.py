"""Erases forgotten inputs from a workspace, for `ageline forget`."""
