"""Typed settings, records and file layouts that every other package shares."""
