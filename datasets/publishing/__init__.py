"""Validates and publishes a data set, and reads what earlier builds published."""
