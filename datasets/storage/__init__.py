"""Gives uniform access to the files of a source in a directory, an archive or a remote store."""
