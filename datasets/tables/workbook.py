"""Reads a workbook in a child process with a memory limit.

Calamine allocates the bounding rectangle of a sheet's cells, and aborts the process if the allocation fails. One cell
in the last row of a 1 kB file makes that rectangle take gigabytes.
"""

import io
import json
import resource
import subprocess
import sys
import zipfile
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from functools import lru_cache
from typing import Any

from python_calamine import CalamineError, CalamineWorkbook, MergedCellsNotSupported

from ...schemas.errors import AgelineError
from .formats import TableLimitError, check_table_size, format_cell_value

# The memory limit is the base plus MEMORY_PER_UNPACKED_BYTE times the workbook's uncompressed size.
WORKBOOK_BASE_MEMORY_BYTES = 2**28
MEMORY_PER_UNPACKED_BYTE = 40


@lru_cache(1)  # `ageline add` reads the same table once for each candidate kind.
def read_workbook(data: bytes, file_name: str) -> dict[str, list[tuple[int, list[str]]]]:
    """Return each sheet's non-empty rows with their line numbers, by the sheet's title."""
    size_bytes = len(data)
    with suppress(zipfile.BadZipFile):
        size_bytes = sum(member.file_size for member in zipfile.ZipFile(io.BytesIO(data)).infolist())
    check_table_size(size_bytes, file_name)
    memory_limit_bytes = WORKBOOK_BASE_MEMORY_BYTES + MEMORY_PER_UNPACKED_BYTE * size_bytes
    command = [sys.executable, "-P", "-m", __name__, str(memory_limit_bytes)]
    process = subprocess.run(command, input=data, capture_output=True, check=False)
    result = None if process.returncode else json.loads(process.stdout)
    if result is None or result.get("error", "").startswith("Cell limit exceeded"):
        raise TableLimitError(
            f"{file_name} is over the memory limit for a workbook of its size: it is corrupt, or has a cell far below "
            "or beside the table on some sheet. Delete that cell (Ctrl+End selects it), or save the sheet as CSV."
        )
    if "error" in result:
        raise AgelineError(f"{file_name} is not a readable workbook ({result['error']}).")
    return result["sheets"]


def _read_worksheet_rows(sheet: Any) -> Iterator[tuple[int, list[str]]]:
    """Yield the non-empty rows. A vertically merged cell, such as a person's name, is copied to each of its rows."""
    grid = sheet.to_python(False)
    rows = {index: list(map(format_cell_value, row)) for index, row in enumerate(grid) if row.count("") < len(row)}
    merge_anchors_by_row = defaultdict(list)
    with suppress(MergedCellsNotSupported):
        for (top, left), (bottom, _) in sheet.merged_cell_ranges:
            if top in rows:
                for index in range(top + 1, min(bottom + 1, len(grid))):
                    merge_anchors_by_row[index].append((top, left))
    for index, cells in rows.items():
        for top, left in merge_anchors_by_row.get(index, ()):
            if left < len(cells):
                cells[left] = rows[top][left]
        yield index + 1, cells


def _print_sheets(memory_limit_bytes: int) -> None:
    """Read a workbook from stdin, and write its sheets or the error to stdout as JSON."""
    with suppress(ValueError):  # Not every operating system supports this limit.
        resource.setrlimit(resource.RLIMIT_DATA, (memory_limit_bytes, memory_limit_bytes))
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    try:
        workbook = CalamineWorkbook.from_filelike(io.BytesIO(sys.stdin.buffer.read()))
        sheets = (workbook.get_sheet_by_name(title, load_merged_cells=True) for title in workbook.sheet_names)
        result = {"sheets": {sheet.name: list(_read_worksheet_rows(sheet)) for sheet in sheets}}
    except CalamineError as error:
        result = {"error": str(error)}
    print(json.dumps(result))


if __name__ == "__main__":
    _print_sheets(int(sys.argv[1]))
