"""Parses label tables: file formats, headers, and the ages, dates and coordinates in their cells."""
