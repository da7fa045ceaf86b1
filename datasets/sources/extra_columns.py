"""Reads a source's `extra_columns`, and gives each such column one type across all sources."""

import re
from collections.abc import Mapping, Sequence

from ...schemas.config import format_unknown_value_error
from ...schemas.errors import AgelineError
from ...schemas.record import Record
from ...schemas.sources import Source
from ..tables.formats import format_cell_value
from ..tables.header import ColumnMapping, ColumnSpec
from ..tables.labels import normalize_cell

EXTRA_KEY_PREFIX = "extra:"  # Precedes an extra column's name in `Entry.cells`.
# Ids stay text: a float would lose a leading zero, or the digits after the 15th. 1,234 may be a thousand.
_NUMBER_PATTERN = re.compile(r"[+-]?(?:(?:0|[1-9]\d{0,14})(?:\.\d*|,(?!\d{3}$)\d+)?|\.\d+)(?:[eE][+-]?\d{1,2})?")


class ExtraColumnError(AgelineError):
    """A label table lacks one of the source's `extra_columns`."""


def match_extra_columns(source: Source, header: Sequence[str]) -> dict[str, ColumnMapping]:
    """Return the extra columns of `source` that `header` has, by their key in `Entry.cells`."""
    overrides = {f"{EXTRA_KEY_PREFIX}{name}": heading for name, heading in source.extra_columns.items()}
    return ColumnSpec(dict.fromkeys(overrides, ()), (), overrides).match_columns(header)


def check_extra_columns(source: Source, header: Sequence[str], table_name: str) -> None:
    """Raise ExtraColumnError if `header` lacks an extra column of `source`."""
    columns = match_extra_columns(source, header)
    for name, heading in source.extra_columns.items():
        if f"{EXTRA_KEY_PREFIX}{name}" not in columns:
            detail = format_unknown_value_error("column", heading, [name for name in header if name][:50])
            raise ExtraColumnError(f"{table_name}: extra_columns has an {detail}")


def extract_extra_values(source: Source, cells: Mapping[str, str]) -> dict[str, str]:
    return {name: cells.get(f"{EXTRA_KEY_PREFIX}{name}", "") for name in source.extra_columns}


def convert_extra_values(samples: Sequence[Record]) -> None:
    """Convert each extra column of `samples` to numbers if all of its values are, and otherwise to text."""
    text_names = {
        name
        for sample in samples
        for name, value in sample.extra.items()
        if isinstance(value, str) and normalize_cell(value) and not _NUMBER_PATTERN.fullmatch(value)
    }
    for sample in samples:
        if sample.extra:
            sample.extra = {name: _convert_value(value, name in text_names) for name, value in sample.extra.items()}


def _convert_value(value: str | float | None, is_text: bool) -> str | float | None:
    text = format_cell_value(value)
    if is_text:
        return text or None
    return float(text.replace(",", ".")) if normalize_cell(text) else None
