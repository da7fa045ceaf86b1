"""Obtains the files, photos and videos that the sources of a build refer to."""
