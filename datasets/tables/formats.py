"""Reads a file in any supported table format as rows of text. `header.py` selects the header row."""

import codecs
import csv
import gzip
import io
import json
import re
import zlib
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterator
from datetime import time
from itertools import islice, zip_longest
from typing import Any

import webencodings

from ...schemas.errors import AgelineError

DELIMITED_SUFFIXES = (".csv", ".tsv", ".txt", ".tab")
JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
WORKBOOK_SUFFIXES = (".xlsx", ".xlsm", ".xlsb", ".xls", ".ods")
TABLE_SUFFIXES = (
    *(suffix + compression for suffix in (*DELIMITED_SUFFIXES, *JSON_SUFFIXES) for compression in ("", ".gz")),
    *WORKBOOK_SUFFIXES,
    ".parquet",
)
CELL_SEPARATORS = ",;\t| "
MAX_HEADER_SEARCH_LINES = 50
MAX_TABLE_BYTES = 2**30
MAX_TABLE_ROWS = 20_000_000
# A gzipped table may decompress to MAX_GZIP_EXPANSION times its size, or to MIN_GZIP_LIMIT_BYTES if that is more.
MAX_GZIP_EXPANSION = 100
MIN_GZIP_LIMIT_BYTES = 2**26

_LINE_PATTERN = re.compile(r"[^\r\n]*(?:\r\n?|\n)|[^\r\n]+")

NumberedRows = Iterator[tuple[int, list[str]]]
"""Pairs of a 1-based line number and the row's cells."""


class TableLimitError(AgelineError):
    """The table exceeds a size limit, so no source kind can read it."""


class Sheet(ABC):
    """One interpretation of a file as rows, such as text split at one separator, or one worksheet of a workbook."""

    title = ""
    uses_a1_notation = True
    """Whether messages refer to cells as A1, B1 and so on, as a spreadsheet program does."""

    @abstractmethod
    def list_header_candidates(self) -> list[list[str]]:
        """Return the leading rows, any of which could be the header."""

    @abstractmethod
    def iter_rows(self, skip_count: int, column_indices: Collection[int]) -> NumberedRows:
        """Yield the rows after the first `skip_count` lines. Cells outside `column_indices` may be left empty."""


class DelimitedSheet(Sheet):
    """Text whose cells are delimited by `separator`, with CSV quoting."""

    def __init__(self, text: str, file_name: str, separator: str) -> None:
        self._text = text
        self._file_name = file_name
        self.separator = separator

    def list_header_candidates(self) -> list[list[str]]:
        """Return the leading lines, each parsed alone, so that an unmatched quote in a title affects no other line."""
        lines = (line[: csv.field_size_limit()] for line in islice(self.iter_lines(), MAX_HEADER_SEARCH_LINES))
        return [[cell.strip() for cell in next(self._create_csv_reader([line.rstrip()]), [])] for line in lines]

    def iter_lines(self) -> Iterator[str]:
        return (match[0] for match in _LINE_PATTERN.finditer(self._text))

    def iter_rows(self, skip_count: int, column_indices: Collection[int]) -> NumberedRows:
        return ((line_number, [cell.strip() for cell in cells]) for line_number, cells in self.read_records(skip_count))

    def read_records(self, skip_count: int) -> NumberedRows:
        """Yield the same rows as `iter_rows`, but keep each cell's surrounding whitespace and line breaks."""
        line_number = skip_count + 1
        record_lines: list[str] = []

        def iter_tracked_lines() -> Iterator[str]:
            for line in islice(self.iter_lines(), skip_count, None):
                record_lines.append(line)
                yield line

        try:
            for cells in self._create_csv_reader(iter_tracked_lines()):
                if any(line.strip() for line in record_lines[1:]):
                    # The lenient reader merges all rows after an unclosed quote into one cell. The strict one raises.
                    list(self._create_csv_reader(record_lines, strict=True))
                yield line_number, cells
                line_number += len(record_lines)
                record_lines.clear()
        except csv.Error as error:
            raise AgelineError(f"{self._file_name}, line {line_number}: a quote is never closed ({error}).") from error

    def _create_csv_reader(self, lines: Any, strict: bool = False) -> Any:
        return csv.reader(lines, delimiter=self.separator, skipinitialspace=True, strict=strict)


class _Worksheet(Sheet):
    def __init__(self, title: str, rows: list[tuple[int, list[str]]]) -> None:
        self.title = title
        self._rows = rows

    def list_header_candidates(self) -> list[list[str]]:
        row_by_line_number = dict(self._rows[:MAX_HEADER_SEARCH_LINES])
        return [row_by_line_number.get(line_number, []) for line_number in range(1, MAX_HEADER_SEARCH_LINES + 1)]

    def iter_rows(self, skip_count: int, column_indices: Collection[int]) -> NumberedRows:
        return ((line_number, cells) for line_number, cells in self._rows if line_number > skip_count)


class _JsonSheet(Sheet):
    """JSON or JSON Lines. The header is the union of all records' keys."""

    uses_a1_notation = False

    def __init__(self, text: str, file_name: str) -> None:
        self._text = text
        self._file_name = file_name
        self._keys = list({key: None for _, record in self._iter_records() for key in record})

    def list_header_candidates(self) -> list[list[str]]:
        return [self._keys]

    def iter_rows(self, skip_count: int, column_indices: Collection[int]) -> NumberedRows:
        for row_number, record in self._iter_records():
            yield row_number, [format_cell_value(record.get(key)) for key in self._keys]

    def _iter_records(self) -> Iterator[tuple[int, dict[str, Any]]]:
        decoder = json.JSONDecoder()
        end = 0
        line_number = 1
        while match := re.compile(r"\S").search(self._text, end):
            start = match.start()
            line_number += self._text.count("\n", end, start)
            try:
                value, end = decoder.raw_decode(self._text, start)
            except (ValueError, RecursionError) as error:
                error_line_number = getattr(error, "lineno", line_number)
                raise AgelineError(f"{self._file_name}, line {error_line_number}, is not JSON.") from error
            for row_number, record in enumerate(_extract_json_records(value), line_number):
                if not isinstance(record, dict):
                    raise AgelineError(
                        f"{self._file_name} must contain an object for each row, but row {row_number} is not an object."
                    )
                yield row_number, record
            line_number += self._text.count("\n", start, end)


class _ParquetSheet(Sheet):
    uses_a1_notation = False

    def __init__(self, data: bytes, file_name: str) -> None:
        import pyarrow as pa
        import pyarrow.parquet as pq

        self._corrupt_file_error = AgelineError(f"{file_name} is truncated or is not a Parquet file.")
        try:
            self._file = pq.ParquetFile(pa.BufferReader(data))
        except pa.ArrowException, OSError, OverflowError:
            raise self._corrupt_file_error from None
        if self._file.metadata.num_rows > MAX_TABLE_ROWS:
            raise AgelineError(f"{file_name} is over the limit of {MAX_TABLE_ROWS:,} rows.")

    def list_header_candidates(self) -> list[list[str]]:
        return [self._file.schema_arrow.names]

    def iter_rows(self, skip_count: int, column_indices: Collection[int]) -> NumberedRows:
        import pyarrow as pa

        column_names = self._file.schema_arrow.names
        row_number = 0
        try:
            for batch in self._file.iter_batches(4096, columns=[column_names[index] for index in column_indices]):
                # Cast float32 to text directly: as a Python float, 30.1 would become 30.100000381.
                columns = {
                    name: (column.cast(pa.string()) if column.type == pa.float32() else column).to_pylist()
                    for name, column in zip(batch.schema.names, batch.columns, strict=True)
                }
                for index in range(len(batch)):
                    row_number += 1
                    cells = [
                        format_cell_value(columns[name][index]) if name in columns else "" for name in column_names
                    ]
                    yield row_number, cells
        except pa.ArrowException, OSError, OverflowError:
            raise self._corrupt_file_error from None


def read_sheets(data: bytes, file_name: str, encoding: str | None) -> list[Sheet]:
    """Return every interpretation of `data` as rows. The suffix of `file_name` selects the format."""
    lowercase_name = file_name.lower()
    if lowercase_name.endswith(".gz"):
        data = _decompress_table(data, file_name)
        lowercase_name = lowercase_name.removesuffix(".gz")
    if lowercase_name.endswith(WORKBOOK_SUFFIXES):
        from .workbook import read_workbook

        return [_Worksheet(title, rows) for title, rows in read_workbook(data, file_name).items()]
    if lowercase_name.endswith(".parquet"):
        return [_ParquetSheet(data, file_name)]
    text = decode_text(data, file_name, encoding)
    if lowercase_name.endswith(JSON_SUFFIXES):
        return [_JsonSheet(text, file_name)]
    return [DelimitedSheet(text, file_name, separator) for separator in CELL_SEPARATORS]


def check_table_size(size_bytes: int, file_name: str) -> None:
    if size_bytes > MAX_TABLE_BYTES:
        raise TableLimitError(f"{file_name} is over the limit of {MAX_TABLE_BYTES >> 30} GB for a table.")


def decode_text(data: bytes, file_name: str, encoding: str | None = None) -> str:
    """Return `data` decoded according to its byte-order mark, or else `encoding`, or else as UTF-8."""
    try:
        codec = codecs.lookup(encoding or "utf-8")
        return webencodings.decode(data, webencodings.Encoding(codec.name, codec), "strict")[0]
    except LookupError, TypeError:
        raise AgelineError(
            f"The encoding {encoding!r} is unknown. Valid encodings include cp1252, utf-16, shift_jis and gbk."
        ) from None
    except UnicodeError as error:
        raise AgelineError(
            f"{file_name} is not {encoding or 'UTF-8'} text. Save it as CSV UTF-8, or set the source's encoding "
            "(--encoding cp1252 for Excel's plain CSV in western languages)."
        ) from error


def format_cell_value(value: Any) -> str:
    """Return the cell text for a typed `value` from a workbook, JSON or Parquet."""
    if isinstance(value, float) and value.is_integer():
        return str(int(value)) if abs(value) < 1e15 else f"{value:E}"  # A spreadsheet keeps only 15 digits.
    if isinstance(value, dict) and "bytes" in value:
        return "(a picture inside the table, which is not read)"
    if isinstance(value, bytes):
        return value[:4096].decode(errors="replace").strip()
    if isinstance(value, time) and value.hour and not value.second:  # Spreadsheets parse 1:15 as hours and minutes.
        return f"{value} or 0:{value:%H:%M}"
    return "" if value is None else str(value).strip()


def _decompress_table(data: bytes, file_name: str) -> bytes:
    limit_bytes = min(MAX_TABLE_BYTES, max(MIN_GZIP_LIMIT_BYTES, MAX_GZIP_EXPANSION * len(data)))
    size_bytes = 0
    try:
        # Measure the size in chunks first, so that a decompression bomb cannot exhaust memory.
        with gzip.GzipFile(fileobj=io.BytesIO(data)) as file:
            while size_bytes <= limit_bytes and (chunk := file.read(2**22)):
                size_bytes += len(chunk)
    except (OSError, EOFError, zlib.error) as error:
        raise AgelineError(f"{file_name} is truncated or is not a gzip file.") from error
    check_table_size(size_bytes, file_name)
    if size_bytes > limit_bytes:
        raise TableLimitError(
            f"{file_name} is over the limit for a table: it decompresses to over {MAX_GZIP_EXPANSION} times its size."
        )
    return gzip.decompress(data)


def _extract_json_records(value: Any) -> list[Any]:
    """Return the records in one JSON `value`.

    It may be one record, a list of records at the top level or under one key, records keyed by file name, or columns
    as pandas writes them.
    """
    if not (isinstance(value, dict) and value):
        return value if isinstance(value, list) else [value]
    lists = [item for item in value.values() if isinstance(item, list)]
    record_lists = [items for items in lists if items and isinstance(items[0], dict)]
    if len(record_lists) == 1 and "age" not in value:
        return record_lists[0]
    if len(lists) == len(value):
        return [dict(zip(value, row, strict=True)) for row in zip_longest(*lists)]
    if not all(isinstance(item, dict) for item in value.values()):
        return [value]
    if all("." in key for key in value):
        return [{"file": key} | record for key, record in value.items()]
    row_keys = {row_key: None for column in value.values() for row_key in column}
    return [{column_name: column.get(row_key) for column_name, column in value.items()} for row_key in row_keys]
