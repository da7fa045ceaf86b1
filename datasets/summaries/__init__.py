"""Annotated videos for video summarization: annotations, sampled frames and their shard reader."""
