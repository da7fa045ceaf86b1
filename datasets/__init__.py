"""Turns source photos and videos into WebDataset shards."""
