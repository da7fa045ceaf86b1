"""The public interface for plug-in source kinds. `registry.py` lists the built-in kinds."""

from ...schemas.reasons import Reason, Rejected
from ...schemas.record import Hint, Label
from ..tables.labels import parse_age, parse_gender
from .base import About, Entry, Kind
from .pattern import Pattern
from .table import Table

__all__ = [
    "About", "Entry", "Hint", "Kind", "Label", "Pattern", "Reason", "Rejected", "Table", "parse_age", "parse_gender"
]  # fmt: skip
