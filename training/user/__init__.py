"""Trains and scores users' own age models: plug-in methods, and tables of predictions."""
