"""Writes and reads WebDataset shards, and decodes their crops into network inputs."""
