"""The base class of the kinds that read a table, and the kind `table`, which has one row per photo."""

import posixpath
import re
from abc import abstractmethod
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from fnmatch import fnmatchcase
from functools import cached_property
from typing import ClassVar

from ...schemas.errors import AgelineError
from ...schemas.reasons import Reason, Rejected
from ...schemas.record import Hint, Label, Split
from ..file_types import normalize_file_name
from ..tables.formats import TABLE_SUFFIXES, Sheet, check_table_size, read_sheets
from ..tables.header import ColumnAliases, ColumnSpec, HeaderNotFoundError, ParsedTable, find_table
from ..tables.labels import AmbiguousColumnError, check_not_scientific
from .base import Entry, EntryDescription, get_stem
from .extra_columns import ExtraColumnError, check_extra_columns, match_extra_columns
from .official_splits import find_path_splits
from .text_labels import AGE_KEYS, LABEL_COLUMNS, TextLabelKind

MAX_CANDIDATE_TABLES = 20  # Applies to CSV and TSV files, and again to files of all other formats.
MAX_LISTED_TABLES = 6
FILE_COLUMN_ALIASES = (
    *("filename", "filepath", "path", "imagepath", "image", "photo", "imagename", "imagefile", "imagefilename"),
    *("img", "imgname", "imgpath", "photofile", "photopath", "picture", "fullpath"),
)
_ABSOLUTE_PATH_PATTERN = re.compile(r"(?i)[a-z]:/|/")


class TabularKind(TextLabelKind):
    """The base class of kinds with one input per table row. Paths in a table are relative to the table's directory."""

    supported_settings = (*TextLabelKind.supported_settings, "sheet", "columns", "extra_columns")
    column_aliases: ClassVar[ColumnAliases]
    """Maps each column key to its alternative column names, in lowercase and without punctuation."""
    required_keys: ClassVar[tuple[tuple[str, ...], ...]]
    """Groups of column keys. The table must have at least one column of each group."""

    def entries(self) -> Iterator[Entry]:
        """Yield an entry for each row. Its cells include `table`, the table's name, and `row`, the line number."""
        for table_name, table in self.tables.items():
            for cells in table.iter_rows():
                cells["table"] = table_name
                origin = self.get_origin(cells) or f"row {cells['row']}"
                file_name = self.resolve_path(table_name, origin)
                if file_name and self.uses_source_relative_origins() and "://" not in origin:
                    origin = file_name
                yield Entry(origin, file_name, cells)

    def describe(self, entry: Entry) -> EntryDescription:
        """Return the result of `describe_row`. If it raises `Rejected`, prefix the detail with the row's location."""
        with self._locate_errors(entry):
            if entry.cells["surplus"]:
                raise Rejected(
                    Reason.BAD_LABEL,
                    "the row has more cells than the header; quote each cell that contains the separator",
                )
            check_not_scientific(get_stem(entry.file), "file")
            return self.describe_row(entry)

    def get_split(self, entry: Entry) -> Split | None:
        if entry.cells["surplus"]:  # The cells are misaligned, and `describe` rejects the row.
            return None
        with self._locate_errors(entry):
            return super().get_split(entry)

    @abstractmethod
    def describe_row(self, entry: Entry) -> EntryDescription:
        """Return the description of the row in `entry.cells`, or raise `Rejected`."""

    def fits(self) -> bool:
        """Return True if the source has a table with the required columns. Otherwise `tables` raises AgelineError."""
        return bool(self.tables)

    def explain_layout(self) -> list[str]:
        """Return lines that name the tables, and the used and unused columns of the first table."""
        names = list(self.tables)
        more_text = f" and {len(names) - MAX_LISTED_TABLES:,} more" if len(names) > MAX_LISTED_TABLES else ""
        return [f"Read {', '.join(names[:MAX_LISTED_TABLES])}{more_text}.", self.tables[names[0]].explain_columns()]

    def uses_source_relative_origins(self) -> bool:
        """Return whether origins are relative to the source, and not to their table."""
        return len(self.tables) > 1

    def get_origin(self, cells: Mapping[str, str]) -> str:
        """Return the origin of the row `cells`: its normalized `file` cell, which may be empty."""
        return normalize_table_path(cells.get("file", ""))

    def resolve_path(self, table: str, path: str) -> str:
        """Return the name in `self.files` for the `path` that the table named `table` lists.

        A relative `path` is joined to the table's directory. An absolute `path` that does not exist resolves to its
        longest suffix that exists under that directory. It stays unresolved if another row resolves by stripping only
        part of the same prefix, because the shorter suffix then names a different file.
        """
        if not _ABSOLUTE_PATH_PATTERN.match(path):
            return posixpath.join(posixpath.dirname(table), path)
        prefix, file_name = self._split_absolute_path(table, path)
        shorter_prefixes = (prefix[: slash.end()] for slash in re.finditer("/", prefix[:-1]))
        return file_name if self._stripped_prefixes.isdisjoint(shorter_prefixes) else path

    def select_table(self, sheets: list[Sheet], name: str) -> ParsedTable:
        """Return the table among `sheets`, read from the file `name`, whose header has the required columns."""
        optional_keys = {*self.source.given, *(AGE_KEYS if self.source.unlabelled else ())}
        required_keys = [keys for keys in self.required_keys if optional_keys.isdisjoint(keys)]
        # With `centred`, the photos are already cropped, and coordinate columns refer to the uncropped originals.
        column_spec = ColumnSpec(
            self.column_aliases, required_keys, self.source.columns, split_coordinates=not self.source.centred
        )
        return find_table(sheets, name, column_spec, self.source.sheet)

    @property
    def has_table_pattern(self) -> bool:
        """Whether the source's `labels` setting is a glob pattern, which may match several tables."""
        return not self.files.entry_file and bool(re.search(r"[*?]", self.source.labels or ""))

    @cached_property
    def tables(self) -> dict[str, ParsedTable]:
        """The source's tables by file name: those that `path` or `labels` names, or else the only usable one."""
        if self.files.entry_file:
            return {self.files.entry_file: self._read_table(self.files.entry_file)}
        if not self.source.labels:
            return self._find_tables()
        if not self.has_table_pattern:
            return {self.source.labels: self._read_table(self.source.labels)}
        labels_glob = normalize_file_name(self.source.labels)
        table_names = [
            name
            for name in self.files.names()
            if any(fnmatchcase(normalize_file_name(name), glob) for glob in (labels_glob, f"*/{labels_glob}"))
        ]
        if not table_names:
            raise HeaderNotFoundError(f"{self.source.path} contains no table that matches {self.source.labels}.")
        return {name: self._read_table(name) for name in table_names}

    @contextmanager
    def _locate_errors(self, entry: Entry) -> Iterator[None]:
        try:
            yield
        except AmbiguousColumnError as error:
            location = self.tables[entry.cells["table"]].format_location_message(error.column, entry.cells["row"])
            raise AmbiguousColumnError(error.column, f"{location}: {error.detail}") from None
        except Rejected as rejected:
            table_message = f"{entry.cells['table']}, " if len(self.tables) > 1 else ""
            raise Rejected(rejected.reason, f"{table_message}line {entry.cells['row']}: {rejected.detail}") from None

    def _split_absolute_path(self, table_name: str, path: str) -> tuple[str, str]:
        """Return the shortest prefix of `path` whose removal gives an existing file, and that file's name."""
        if self.files.has_file(path):
            return "", path
        for slash in re.finditer("/", path):
            file_name = posixpath.join(posixpath.dirname(table_name), path[slash.end() :])
            if self.files.has_file(file_name):
                return path[: slash.end()], file_name
        return "", path

    @cached_property
    def _stripped_prefixes(self) -> set[str]:
        """The prefixes that `_split_absolute_path` strips, determined from one path per directory."""
        path_by_directory = {}
        for table_name, table in self.tables.items():
            for cells in table.iter_rows():
                path = self.get_origin(cells | {"table": table_name})
                if _ABSOLUTE_PATH_PATTERN.match(path):
                    path_by_directory[table_name, posixpath.dirname(path)] = path
        return {self._split_absolute_path(name, path)[0] for (name, _), path in path_by_directory.items()} - {""}

    def _find_tables(self) -> dict[str, ParsedTable]:
        """Return the only file that has the required columns, or one for each split. Other files are ignored.

        CSV and TSV files take precedence, because a workbook may be the file that they were exported from.
        """
        names = sorted(self.named(*TABLE_SUFFIXES), key=lambda name: name.count("/"))
        csv_names = [name for name in names if name.lower().endswith((".csv", ".tsv"))]
        other_names = [name for name in names if not name.lower().endswith((".csv", ".tsv"))]
        errors: list[AgelineError] = []
        for candidate_names in (csv_names, other_names):
            tables = {}
            for name in candidate_names[:MAX_CANDIDATE_TABLES]:
                try:
                    tables[name] = self._read_table(name)
                except HeaderNotFoundError as error:
                    errors.append(error)
                except AgelineError as error:
                    if not name.lower().endswith((".txt", ".json")) or isinstance(
                        error, ExtraColumnError
                    ):  # The unreadable file may be the label table.
                        raise
                    errors.append(error)
            if len(tables) > 1 and len(set(find_path_splits(list(tables))) - {None}) < len(tables):
                raise AgelineError(
                    f"{self.source.path} contains several tables ({', '.join(list(tables)[:5])}). "
                    "Select one with --labels, or all of them with a glob such as --labels '*.csv'."
                )
            if tables:
                return tables
        message = f"{self.source.path} contains no usable table."
        if errors:
            message += f" {errors[0]}"
        raise HeaderNotFoundError(message)

    def _read_table(self, name: str) -> ParsedTable:
        try:
            file = self.files.blob(name)
        except Rejected as rejected:
            raise AgelineError(f"{name}: {rejected.detail}.") from None
        if file is None:
            raise AgelineError(f"{self.source.path} contains no file {name}.")
        check_table_size(file.size, name)
        table = self.select_table(read_sheets(file.read(), name, self.source.encoding), name)
        check_extra_columns(self.source, table.header, name)
        table.columns.update(match_extra_columns(self.source, table.header))
        return table


class Table(TabularKind):
    """Reads a table with one row per photo or face, and at least a `file` column and an age or birth date column.

    A subclass can fix settings such as `labels`, `columns` and `codes` in `defaults`.
    """

    column_aliases = {"file": FILE_COLUMN_ALIASES, **LABEL_COLUMNS}
    required_keys = (("file",), AGE_KEYS)

    def get_origin(self, cells: Mapping[str, str]) -> str:
        """Return the `file` cell of the row `cells`, normalized unless it is a URL."""
        return cells["file"] if "://" in cells["file"] else super().get_origin(cells)

    def describe_row(self, entry: Entry) -> tuple[Label, Hint]:
        """Return the label and hint in `entry.cells`. Raise `Rejected` if they are invalid or the file is a URL."""
        if "://" in entry.origin:
            raise Rejected(Reason.MISSING_FILE, "the file is a URL, which only the kind urls downloads")
        return self.parse_entry(entry)


def normalize_table_path(cell: str) -> str:
    """Return the path in `cell` with forward slashes and no redundant components. An empty cell stays empty."""
    return cell and posixpath.normpath(cell.replace("\\", "/"))
