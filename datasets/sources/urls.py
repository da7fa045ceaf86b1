"""The kind `urls`: a list of photo URLs in any format that img2dataset accepts. It never refers to a local file."""

import re
from collections.abc import Collection, Mapping

from ...schemas.reasons import Reason, Rejected
from ...schemas.sources import HTTP_URL_PATTERN
from ..tables.formats import DelimitedSheet, NumberedRows, Sheet
from ..tables.header import ColumnMapping, HeaderNotFoundError, ParsedTable
from ..tables.labels import normalize_cell
from .base import Entry, PhotoLink
from .table import FILE_COLUMN_ALIASES, TabularKind, normalize_table_path
from .text_labels import LABEL_COLUMNS

CHECKSUM_DIGITS = {"md5": 32, "sha1": 40, "sha256": 64, "sha512": 128}  # Ordered from weakest to strongest.
URL_COLUMN_ALIASES = (
    "imageurl",
    "imgurl",
    "photourl",
    "link",
    "imagelink",
    "contenturl",
    "src",
    "urls",
    *FILE_COLUMN_ALIASES,
)


class UrlListKind(TabularKind):
    supported_settings = (*TabularKind.supported_settings, "allow_hosts")
    column_aliases = {
        "url": URL_COLUMN_ALIASES,
        "file": FILE_COLUMN_ALIASES,
        **LABEL_COLUMNS,
        **dict.fromkeys(CHECKSUM_DIGITS, ()),
    }
    required_keys = (("url",),)
    max_loss = 0.5  # URLs expire, and search results include many photos without exactly one usable face.

    def get_origin(self, cells: Mapping[str, str]) -> str:
        return cells["url"]

    def resolve_path(self, table: str, path: str) -> str:
        return ""

    def describe_row(self, entry: Entry) -> PhotoLink:
        url = entry.cells["url"]
        if not re.match(HTTP_URL_PATTERN, url):
            reason = Reason.FORBIDDEN_ADDRESS if url else Reason.BAD_LABEL
            raise Rejected(reason, f"the url {url[:100]!r} is not an http:// or https:// URL")
        return PhotoLink(*self.parse_entry(entry), url, _parse_checksum_cells(entry.cells))

    def fits(self) -> bool:
        """Return whether most rows have a URL and none has a local file, whose URL would only record provenance."""
        sampled_entries = self.sample_entries()
        file_names = (
            TabularKind.resolve_path(self, entry.cells["table"], normalize_table_path(entry.cells.get("file", "")))
            for entry in sampled_entries
        )
        url_count = sum("://" in entry.origin for entry in sampled_entries)
        return 2 * url_count > len(sampled_entries) and not any(map(self.files.has_file, file_names))

    def select_table(self, sheets: list[Sheet], name: str) -> ParsedTable:
        """Return the table in `sheets`. In single-column text, commas belong to the URL and the header is optional."""
        if not isinstance(sheets[0], DelimitedSheet):
            return super().select_table(sheets, name)
        single_column_sheet = _SingleColumnSheet(sheets[0])
        try:
            table = super().select_table(sheets, name)
        except HeaderNotFoundError:
            first_rows = single_column_sheet.list_header_candidates()
            url_by_index = {index: row[0] for index, row in enumerate(first_rows) if "://" in row[0]}
            if not url_by_index:
                raise
            first_index = min(url_by_index)
            if not re.fullmatch(r"(?i)https?://\S+", url_by_index[first_index]):
                raise
            # A number at the end of every line is an age column, which requires a header.
            if all(re.search(r"[,;|]\d{1,3}(-\d+)?$", url) for url in url_by_index.values()):
                raise
            return ParsedTable(name, single_column_sheet, first_index, ["url"], {"url": ColumnMapping([0])})
        if len(table.header) == 1:
            return ParsedTable(name, single_column_sheet, table.header_line_number, table.header, table.columns)
        return table


class _SingleColumnSheet(Sheet):
    """Reads each line of a text file as one cell."""

    def __init__(self, sheet: DelimitedSheet) -> None:
        self._sheet = sheet

    def list_header_candidates(self) -> list[list[str]]:
        return [row for _, (_, row) in zip(self._sheet.list_header_candidates(), self.iter_rows(0, ()), strict=False)]

    def iter_rows(self, skip_count: int, column_indices: Collection[int]) -> NumberedRows:
        lines = enumerate(self._sheet.iter_lines(), 1)
        return ((line_number, [line.strip().strip('"')]) for line_number, line in lines if line_number > skip_count)


def _parse_checksum_cells(cells: Mapping[str, str]) -> str | None:
    """Return the strongest checksum in `cells` as `algorithm:digest`, or None if there is none."""
    for algorithm, digit_count in reversed(CHECKSUM_DIGITS.items()):
        digest = normalize_cell(cells.get(algorithm, "").lower())
        if digest:
            if not re.fullmatch(rf"[0-9a-f]{{{digit_count}}}", digest):
                raise Rejected(
                    Reason.BAD_LABEL, f"the {algorithm} {digest[:200]!r} is not {digit_count} hexadecimal digits"
                )
            return f"{algorithm}:{digest}"
    return None
