"""Finds a table's header row, maps its columns to keys, and yields each row's cells by key.

It also detects errors in how rows are split, which the parser of a single cell cannot detect.
"""

import posixpath
import re
import unicodedata
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from ...schemas.config import format_unknown_value_error
from ...schemas.errors import AgelineError
from .coordinates import COORDINATE_COLUMN_NAMES, find_coordinate_columns, find_unknown_box_columns, get_box_format
from .formats import MAX_TABLE_ROWS, DelimitedSheet, NumberedRows, Sheet
from .labels import has_non_year_unit, is_non_year_unit, normalize_cell

NUMERIC_COLUMN_FRACTION = 0.9  # A column is numeric if more than this fraction of its cells are integers.
_LINE_BREAK_PATTERN = re.compile(r"\r\n?|\n")
_VALUE_TYPE_PATTERNS = {"number": re.compile(r"\d[\d.,/+-]*"), "file": re.compile(r".*(\.[A-Za-z]\w{2,3}|://.*)")}
_PLACEHOLDER_PATTERN = re.compile(r"\{([^{}]*)\}")
_BRACKETED_TEXT_PATTERN = re.compile(r"[(\[][^)\]]*[)\]]")
_TEXT_FORMULA_PATTERN = re.compile(r'="(.*)"')  # This formula stops a spreadsheet from converting text to a date.

ColumnAliases = Mapping[str, Sequence[str]]
"""Maps each column key to the alternative names that the column may have."""


class HeaderNotFoundError(AgelineError):
    """No row of the file has the required columns. The file may still be a table for another source kind."""


class ColumnMapping(NamedTuple):
    """The columns from which the value of one key is read."""

    indices: list[int]
    template_literals: list[str] | None = None
    """The text before, between and after the cells. If it is None, several cells form a list of coordinates."""

    def extract_value(self, cells: list[str]) -> str:
        """Return the value in the row `cells`. The value of a template is empty if any of its cells is empty."""
        values = [_unwrap_text_formula(cells[index]) if index < len(cells) else "" for index in self.indices]
        if self.template_literals is None:
            return values[0] if len(values) == 1 else " ".join(filter(normalize_cell, values))
        if not all(values):
            return ""
        return "".join(literal + value for literal, value in zip(self.template_literals, [*values, ""], strict=True))


@dataclass(frozen=True)
class ColumnSpec:
    """The columns to look for in a header."""

    aliases: ColumnAliases
    required_keys: Sequence[Sequence[str]]
    """Groups of keys. The header must have at least one key of each group."""
    overrides: Mapping[str, str] = field(default_factory=dict)
    """The source's `columns` setting: for each key, a column name or a template with column names in braces."""
    split_coordinates: bool = False
    """Whether a box or landmarks may be given with one number in each column."""

    def __post_init__(self) -> None:
        for key in self.overrides:
            if key not in self.aliases:
                raise AgelineError(f"columns: {format_unknown_value_error('column', key, self.aliases)}")

    def match_columns(self, header: Sequence[str]) -> dict[str, ColumnMapping]:
        """Return the columns of `header` by key.

        `overrides` take precedence, then a column named as the key, then `aliases`. A column that a key already uses,
        other than in a template, is not matched again.
        """
        names = [_normalize_column_name(cell) for cell in header]
        full_names = [_normalize_column_name(cell, keep_bracketed=True) for cell in header]
        columns: dict[str, ColumnMapping] = {}
        for key, override in self.overrides.items():
            parts = _PLACEHOLDER_PATTERN.split(override)
            requested_names = [_normalize_column_name(name, keep_bracketed=True) for name in parts[1::2] or parts]
            if all(name in full_names for name in requested_names):
                template_literals = parts[::2] if len(parts) > 1 else None
                columns[key] = ColumnMapping([full_names.index(name) for name in requested_names], template_literals)
        used_indices = {column.indices[0] for column in columns.values() if not column.template_literals}
        candidates = [(key, key.replace("_", "")) for key in self.aliases]
        candidates += [(key, alias) for key, aliases in self.aliases.items() for alias in aliases]
        for key, name in candidates:
            if key in columns or key in self.overrides or name not in names:
                continue
            index = names.index(name)
            if index not in used_indices:
                columns[key] = ColumnMapping([index])
                used_indices.add(index)
        if self.split_coordinates and len(names) > 4:
            for key in COORDINATE_COLUMN_NAMES:
                is_second_box = key != "landmarks" and columns.keys() & {"box", "box_xywh"}
                if key in self.aliases and key not in columns and not is_second_box:
                    unused_names = ["" if index in used_indices else name for index, name in enumerate(names)]
                    if indices := find_coordinate_columns(unused_names, key):
                        columns[key] = ColumnMapping(indices)
                        used_indices.update(indices)
        return columns

    def list_missing_keys(self, columns: Mapping[str, ColumnMapping]) -> list[str]:
        """Return the first key of each required group that `columns` lacks. Each key in `overrides` is required."""
        key_groups = (*self.required_keys, *([key] for key in self.overrides))
        return list({keys[0]: None for keys in key_groups if not columns.keys() & keys})


@dataclass
class DecimalCommaDetector:
    """Detects unquoted ages such as 2,5 in a comma-separated table, which give their rows one cell too many."""

    age_index: int
    column_count: int
    first_split: tuple[int, str] | None = None
    """The line number and the age of the first such row."""
    split_count: int = 0
    regular_count: int = 0
    """The count of rows with at most `column_count` cells."""
    numeric_count: int = 0
    """The count of regular rows that have an integer in the cell after the age."""
    has_extra_cells: bool = False
    """Whether a split row has a non-empty cell beyond `column_count`."""

    def add_row(self, line_number: int, cells: list[str]) -> None:
        age_cells = cells[self.age_index : self.age_index + 2]
        if len(cells) <= self.column_count:
            self.regular_count += 1
            if len(age_cells) == 2 and age_cells[1].isdigit():
                self.numeric_count += 1
            return
        age_text = ",".join(age_cells)
        if re.fullmatch(r"\d{1,3},\d{1,2}", age_text):
            self.first_split = self.first_split or (line_number, age_text)
            self.split_count += 1
            self.has_extra_cells = self.has_extra_cells or any(cells[self.column_count :])

    def find_split_age(self) -> tuple[int, str] | None:
        """Return `first_split`, unless every row ends in a comma or the column after the age is itself numeric."""
        is_numeric = self.numeric_count > max(self.split_count, NUMERIC_COLUMN_FRACTION * self.regular_count)
        return self.first_split if (self.has_extra_cells or self.regular_count) and not is_numeric else None


@dataclass(frozen=True)
class ParsedTable:
    """A sheet of the file `name`, with its header and its columns by key."""

    name: str
    sheet: Sheet
    header_line_number: int
    """The 1-based line number of the header, or 0 if there is none."""
    header: list[str]
    columns: dict[str, ColumnMapping]
    required_keys: Collection[str] = ()
    """The keys that identify a row."""

    @property
    def used_indices(self) -> set[int]:
        return {index for column in self.columns.values() for index in column.indices}

    def iter_rows(self) -> Iterator[dict[str, str]]:
        """Yield each row's cells by key, skipping blank rows, comments and repeated headers.

        The extra key `row` is the line number. `surplus` joins the cells beyond the header's width, which indicate a
        misplaced separator.
        """
        column_count = len(self.header)
        first_line_number = self.header_line_number + 1
        is_comma_separated = isinstance(self.sheet, DelimitedSheet) and self.sheet.separator == ","
        age_column = self.columns.get("age")
        comma_detector = None
        if age_column and is_comma_separated:
            comma_detector = DecimalCommaDetector(age_column.indices[0], column_count)
        unit_indices = [
            index
            for index, column_name in enumerate(self.header)
            if _normalize_column_name(column_name) in ("ageunit", "ageunits")
        ]
        for line_number, cells in self._read_cells(self.used_indices | set(unit_indices)):
            if line_number > MAX_TABLE_ROWS + self.header_line_number:
                raise AgelineError(f"{self.name} is over the limit of {MAX_TABLE_ROWS:,} rows.")
            if not any(cells) or cells == self.header or (cells[0].startswith("#") and not any(cells[1:])):
                continue
            row = {key: column.extract_value(cells) for key, column in self.columns.items()}
            if comma_detector:
                comma_detector.add_row(line_number, cells)
            if age_column and (unit_indices or line_number == first_line_number):
                is_unit_row = line_number == first_line_number and not any(map(str.isdigit, "".join(cells)))
                units = (
                    cells if is_unit_row else [ColumnMapping([index]).extract_value(cells) for index in unit_indices]
                )
                self._check_units(line_number, units)
            yield row | {"row": str(line_number), "surplus": "".join(cells[column_count:])}
        split_age = comma_detector.find_split_age() if comma_detector else None
        if split_age:
            line_number, age_text = split_age
            raise AgelineError(
                f"{self.format_location_message('age', line_number)}: the row has more cells than the header, and "
                f"the age {age_text} appears to have a decimal comma. Quote such ages, or use a decimal point."
            )

    def format_location_message(self, key: str, line_number: int | str) -> str:
        """Return the location of the cell of `key` in a line, for an error message."""
        if key not in self.columns:
            return f"{self.name}, line {line_number}"
        index = self.columns[key].indices[0]
        column_name = self.header[index]
        if not self.sheet.uses_a1_notation:
            return f"{self.name}, row {line_number} (column {column_name!r})"
        cell_reference = f"{_format_column_letters(index)}{line_number}"
        return f"{self.name}, cell {cell_reference} (line {line_number}, column {column_name!r})"

    def explain_columns(self) -> str:
        """Return a line that lists the columns of each key, and the unused columns."""
        mappings = []
        for key, column in self.columns.items():
            column_names = " + ".join(self.header[index] for index in column.indices)
            mappings.append(key if column_names == key else f"{key} (from {column_names})")
        unused_names = [name for index, name in enumerate(self.header) if name and index not in self.used_indices]
        return f"Columns: {', '.join(mappings)}." + (
            f" Not used: {', '.join(unused_names[:20])}." if unused_names else ""
        )

    def _read_cells(self, column_indices: set[int]) -> NumberedRows:
        """Yield the rows below the header. Raise AgelineError if unmatched quotes merge several rows into one cell."""
        if not isinstance(self.sheet, DelimitedSheet):
            yield from self.sheet.iter_rows(self.header_line_number, column_indices)
            return
        key_indices = self._get_indices((*self.required_keys, "age"))
        coordinate_indices = self._get_indices(COORDINATE_COLUMN_NAMES)
        for line_number, cells in self.sheet.read_records(self.header_line_number):
            for index, cell in enumerate(cells):
                if "\n" not in cell and "\r" not in cell:
                    continue
                if index in coordinate_indices and not any(map(str.isalpha, cell)):
                    continue
                line_count = _count_misquoted_lines(cells, index, self.sheet.separator, key_indices)
                if line_count:
                    raise AgelineError(
                        f"{self.name}, lines {line_number} to {line_number + line_count}: a quote in the first line "
                        "and one in the last merge these rows into one cell. Remove stray quotes and ditto marks."
                    )
            yield line_number, [cell.strip() for cell in cells]

    def _get_indices(self, keys: Collection[str]) -> set[int]:
        return {index for key in keys if key in self.columns for index in self.columns[key].indices}

    def _check_units(self, line_number: int, cells: list[str]) -> None:
        unit = next(filter(is_non_year_unit, cells), None)
        if unit:
            raise AgelineError(
                f"{self.format_location_message('age', line_number)}: ages must be in years, but this row has the "
                f"unit {unit[:40]!r}. Convert the column."
            )


def find_table(
    sheets: Sequence[Sheet], file_name: str, column_spec: ColumnSpec, sheet_title: str | None = None
) -> ParsedTable:
    """Return the table in `sheets` whose header has the required columns of `column_spec`, and the most others.

    `sheet_title` restricts the search to one worksheet. Raise HeaderNotFoundError if no row has the required columns.
    """
    if sheet_title:
        all_titles = [sheet.title for sheet in sheets if sheet.title]
        sheets = [sheet for sheet in sheets if sheet.title.casefold() == sheet_title.casefold()]
        if not sheets:
            raise AgelineError(f"{file_name}: {format_unknown_value_error('sheet', sheet_title, all_titles)}")
    required_keys = [key for keys in column_spec.required_keys for key in keys]
    candidates = []
    for sheet in sheets:
        rows = sheet.list_header_candidates()
        for line_number, header in enumerate(rows, 1):
            # A space-delimited header must be as wide as the next row, or a title line could be mistaken for it.
            is_as_wide_as_next_row = line_number < len(rows) and len(rows[line_number]) == len(header)
            if any(header) and (is_as_wide_as_next_row or not _is_space_delimited(sheet)):
                columns = column_spec.match_columns(header)
                candidates.append(ParsedTable(file_name, sheet, line_number, header, columns, required_keys))
    complete_tables = [table for table in candidates if not column_spec.list_missing_keys(table.columns)]
    if not complete_tables:
        raise _create_header_error(file_name, column_spec, candidates)
    matching_titles = list({table.sheet.title: None for table in complete_tables})
    if len(matching_titles) > 1:
        raise AgelineError(
            f"{file_name} has the required columns on several sheets ({', '.join(matching_titles)}). "
            "Select one with --sheet."
        )
    best_table = min(
        complete_tables,
        key=lambda table: (
            _is_space_delimited(table.sheet),
            -len(table.columns),
            table.header_line_number,
            -len(table.header),
        ),
    )
    _check_column_names(best_table, column_spec)
    return best_table


def _is_space_delimited(sheet: Sheet) -> bool:
    return isinstance(sheet, DelimitedSheet) and sheet.separator == " "


def _create_header_error(file_name: str, column_spec: ColumnSpec, candidates: list[ParsedTable]) -> HeaderNotFoundError:
    """Return an error that lists the columns that the closest of `candidates` lacks."""
    plausible_tables = (table for table in candidates if not _is_space_delimited(table.sheet))
    closest = max(plausible_tables, key=lambda table: (len(table.columns), len(table.header)), default=None)
    if not closest:
        return HeaderNotFoundError(f"{file_name} is empty: it contains no header.")
    missing_keys = column_spec.list_missing_keys(closest.columns)
    if not closest.columns and any(re.search(r"://|\.(?i:jpe?g|png|mp4)$", cell) for cell in closest.header):
        return HeaderNotFoundError(
            f"{file_name} has no column named {missing_keys[0]!r}. Add a header line with {', '.join(missing_keys)}."
        )
    missing_names = " or ".join(repr(column_spec.overrides.get(key, key)) for key in missing_keys)
    return HeaderNotFoundError(
        f"{file_name} has no column named {missing_names}; "
        f"line {closest.header_line_number} has {', '.join(repr(cell[:40]) for cell in closest.header[:20])}. "
        f"If that is the header, map its columns with {' '.join(f'--column {key}=HEADING' for key in missing_keys)}"
    )


def _check_column_names(table: ParsedTable, column_spec: ColumnSpec) -> None:
    """Raise AgelineError for a duplicate column name, an age unit other than years, or an unrecognized box.

    A duplicate date column is removed from `table.columns` instead if the table has an age column.
    """
    location_message = f"{table.name}, line {table.header_line_number}"
    for key, column in list(table.columns.items()):
        names = [_normalize_column_name(cell, keep_bracketed=key in column_spec.overrides) for cell in table.header]
        name = names[column.indices[0]]
        if names.count(name) > 1:
            if key in ("birth", "taken") and "age" in table.columns:
                del table.columns[key]
                continue
            raise AgelineError(f"{location_message}: two columns are named {name!r}. Rename one.")
        if key.startswith("age") and has_non_year_unit(table.header[column.indices[0]]):
            raise AgelineError(
                f"{table.format_location_message(key, table.header_line_number)}: ages must be in years, but the "
                "column name specifies months, weeks or days. Convert the column, and rename it."
            )
    has_coordinates = table.columns.keys() & COORDINATE_COLUMN_NAMES.keys()
    if not column_spec.split_coordinates or "box" not in column_spec.aliases or has_coordinates:
        return
    unused_names = {
        _normalize_column_name(column_name): column_name
        for index, column_name in enumerate(table.header)
        if index not in table.used_indices
    }
    box_names = [unused_names[name] for name in find_unknown_box_columns(list(unused_names))]
    if box_names:
        raise AgelineError(
            f"{location_message}: the columns {', '.join(box_names[:8])} appear to locate a face, but match no known "
            "spelling of a box. Pass --column 'box={LEFT} {TOP} {RIGHT} {BOTTOM}' or --column 'box_xywh={LEFT} {TOP} "
            "{WIDTH} {HEIGHT}' with their names, or rename them."
        )


def _normalize_column_name(column_name: str, keep_bracketed: bool = False) -> str:
    """Return `column_name` without case or punctuation and, unless `keep_bracketed`, without text in brackets."""
    text = unicodedata.normalize("NFKC", column_name[:200]).casefold()
    if not keep_bracketed and "box" in text:  # The bracketed text may declare the box format.
        text = _BRACKETED_TEXT_PATTERN.sub(lambda match: get_box_format(match[0]), text)
    return re.sub(r"[\W_]" if keep_bracketed else r"\(.*\)|\[.*\]|[\W_]", "", text)


def _format_column_letters(index: int) -> str:
    """Return the A1-notation letters of the 0-based column `index`: A to Z, then AA and so on."""
    letters = ""
    while index >= 0:
        letters = chr(ord("A") + index % 26) + letters
        index = index // 26 - 1
    return letters


def _unwrap_text_formula(cell: str) -> str:
    match = _TEXT_FORMULA_PATTERN.fullmatch(cell) if cell[:1] == "=" else None
    return match[1] if match else cell


def _count_misquoted_lines(cells: list[str], index: int, separator: str, key_indices: Collection[int]) -> int:
    """Return the count of line breaks in `cells[index]` if it contains rows between two stray quotes, or else 0.

    A line counts as a row if its cells at `key_indices` have the same types as those of the record's first line.
    """
    first_line, *continuation_lines = (line.split(separator) for line in _LINE_BREAK_PATTERN.split(cells[index]))
    for line_number, quoted_cells in enumerate(continuation_lines, 1):
        row = quoted_cells + (cells[index + 1 :] if line_number == len(continuation_lines) else [])
        has_key_cells = len(row) > 1 and len(quoted_cells) > min(index, max(key_indices, default=0))
        if has_key_cells and _has_similar_keys(cells[:index] + first_line, row, key_indices):
            return len(continuation_lines)
    return 0


def _has_similar_keys(first_row: list[str], second_row: list[str], key_indices: Collection[int]) -> bool:
    """Return whether the rows have the same value types at `key_indices`, or file names with the same suffix."""
    common_length = min(len(first_row), len(second_row))
    cell_pairs = [
        (first_row[index].strip(), second_row[index].strip()) for index in key_indices if index < common_length
    ]
    type_pairs = [(_get_value_type(first), _get_value_type(second)) for first, second in cell_pairs if first and second]
    has_sibling_file = any(
        _get_value_type(second) == "file" and " " not in second and _get_suffix(first) == _get_suffix(second) != ""
        for first, second in cell_pairs
    )
    has_equal_types = all(first == second for first, second in type_pairs) and any(first for first, _ in type_pairs)
    return has_sibling_file or has_equal_types


def _get_value_type(cell: str) -> str | None:
    return next((name for name, pattern in _VALUE_TYPE_PATTERNS.items() if pattern.fullmatch(cell)), None)


def _get_suffix(cell: str) -> str:
    return posixpath.splitext(cell)[1].lower()
