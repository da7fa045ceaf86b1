"""Turns aligned inputs into samples: quality rules, deduplication, groups and splits."""
