"""Reads and applies `corrections.csv`, whose labels override those of the sources."""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable
from dataclasses import replace
from difflib import get_close_matches
from typing import Any

from ...schemas.config import format_unknown_value_error
from ...schemas.errors import AgelineError
from ...schemas.reasons import Rejected
from ...schemas.record import Label
from ...schemas.workspace import Workspace
from ..clips.interview import Interview, create_video_label
from ..file_types import normalize_file_name
from ..hashing import hash_json
from ..person_names import normalize_name_case
from ..tables.dates import parse_year
from ..tables.formats import read_sheets
from ..tables.header import ColumnSpec, find_table
from ..tables.labels import PERSON_COLUMNS, normalize_cell, normalize_person, parse_age, parse_person_fields

PERSON_LABEL_FIELDS = ("person", "gender", "population")
YEAR_FIELDS = ("birth_year", "interview_year")
CORRECTABLE_FIELDS = ("age", *PERSON_LABEL_FIELDS, *YEAR_FIELDS)
_CORRECTION_COLUMN_ALIASES = {
    "source": (),
    "origin": ("file", "url"),
    "who": (),
    **dict.fromkeys(CORRECTABLE_FIELDS, ()),
    **PERSON_COLUMNS,
    "person": ("name",),
    "note": ("notes", "why"),
}

VIDEO_AGE_MESSAGE = "a video's age is derived from its birth_year and interview_year; correct those instead"

CorrectionRow = dict[str, str]
"""The values of a row's nonempty cells by column, and its line number under `row`."""


class Corrections:
    """The corrections of one source. A row targets one input by `origin`, or all inputs of a person by `who`.

    Rows are keyed by their target: `("origin", normalized origin)` or `("who", normalized name)`.
    """

    def __init__(self, workspace: Workspace, source_name: str) -> None:
        self._source_name = source_name
        self._rows = {}
        for row in read_corrections(workspace):
            if row["source"] != source_name:
                continue
            key = _create_origin_key(row["origin"]) if "origin" in row else ("who", normalize_name_case(row["who"]))
            previous_row = self._rows.get(key, {})
            for field in CORRECTABLE_FIELDS:
                if field in row and previous_row.get(field, row[field]) != row[field]:
                    raise _create_correction_error(row, f"its {field} conflicts with line {previous_row['row']}")
            self._rows[key] = previous_row | row
        self._unused_rows = dict(self._rows)
        self._row_key_by_origin_key: dict[tuple[str, str], tuple[str, str]] = {}

    def list_canonical_rows(self) -> list[Any]:
        """Return the corrections in a form that depends neither on the order of the rows nor on their notes."""
        return sorted((key, [row.get(field, "") for field in CORRECTABLE_FIELDS]) for key, row in self._rows.items())

    def hash_cells(self) -> dict[str, str]:
        """Return a hash of each corrected value, keyed by a hash of its target and column."""
        cells = (
            (key, field, row[field]) for key, row in self._rows.items() for field in CORRECTABLE_FIELDS if field in row
        )
        return dict(sorted((hash_json(key, field)[:16], hash_json(value)[:16]) for key, field, value in cells))

    def list_cell_keys(self, origins: Iterable[str], people: Iterable[str]) -> set[str]:
        """Return the keys in `hash_cells` of the rows for `origins`, and for `people` by their corrected names."""
        origin_keys = set(map(_create_origin_key, origins))
        person_names = set(map(normalize_name_case, people))
        return {
            hash_json(key, field)[:16]
            for key, row in self._rows.items()
            if key in origin_keys
            or (key[0] == "who" and normalize_name_case(row.get("person", key[1])) in person_names)
            for field in CORRECTABLE_FIELDS
            if field in row
        }

    def skip_applied(self, applied_hashes: dict[str, str]) -> None:
        """Mark as used each row whose cells are all in `applied_hashes`, the `hash_cells` of an earlier build."""
        for key, row in list(self._rows.items()):
            if all(
                applied_hashes.get(hash_json(key, field)[:16]) == hash_json(row[field])[:16]
                for field in CORRECTABLE_FIELDS
                if field in row
            ):
                self._unused_rows.pop(key, None)
                # Never apply a `who` row twice: after a rename, its name may belong to another person or to none.
                if key[0] == "who":
                    del self._rows[key]

    def resolve_origins(self, list_origins: Callable[[], Iterable[str]]) -> None:
        """Match each row whose origin has no exact match to the one origin that differs only in letter case."""
        if not any(key[0] == "origin" for key in self._rows):
            return
        keys_by_normalized_origin = defaultdict(set)
        for origin in list_origins():
            key = _create_origin_key(origin)
            keys_by_normalized_origin[normalize_file_name(key[1])].add(key)
        for key, row in self._rows.items():
            target_type, target = key
            if target_type != "origin" or "://" in target:
                continue
            matching_keys = keys_by_normalized_origin.get(normalize_file_name(target), ())
            if len(matching_keys) == 1 and key not in matching_keys:
                (origin_key,) = matching_keys
                if origin_key in self._rows or origin_key in self._row_key_by_origin_key:
                    raise _create_correction_error(
                        row, f"another line also targets {origin_key[1]!r}. Merge the two lines"
                    )
                self._row_key_by_origin_key[origin_key] = key

    def is_pending(self, origin: str) -> bool:
        """Return whether a row targets `origin`, and has been neither used nor skipped."""
        return self._get_row_key(origin) in self._unused_rows

    def get_correction(self, origin: str, person: str | None) -> CorrectionRow:
        """Return the merged rows for `person` and `origin`, and mark them as used. The row for `origin` overrides."""
        if not self._rows:
            return {}
        merged_row: CorrectionRow = {}
        for key in (("who", person and normalize_name_case(person)), self._get_row_key(origin)):
            self._unused_rows.pop(key, None)
            merged_row |= self._rows.get(key, {})
        return {field: merged_row[field] for field in (*CORRECTABLE_FIELDS, "row") if field in merged_row}

    def check_all_used(self) -> None:
        """Raise `AgelineError` for the first row that has matched no input."""
        for row in self._unused_rows.values():
            description = f"input {row['origin']!r}" if "origin" in row else f"person {row['who']!r}"
            raise _create_correction_error(
                row, f"source {self._source_name} has no {description}. Correct the row, or delete it"
            )

    def _get_row_key(self, origin: str) -> tuple[str, str]:
        key = _create_origin_key(origin)
        return self._row_key_by_origin_key.get(key, key)


def read_corrections(workspace: Workspace, source_names: Collection[str] | None = None) -> list[CorrectionRow]:
    """Return the validated rows of `corrections.csv`. If `source_names` is given, each row must name one of them."""
    path = workspace.corrections_path
    data = path.read_bytes() if path.is_file() else b""
    if not data.strip():
        return []
    column_spec = ColumnSpec(_CORRECTION_COLUMN_ALIASES, (("source",), ("origin", "who"), CORRECTABLE_FIELDS))
    table = find_table(read_sheets(data, path.name, None), path.name, column_spec)
    for index, column_name in enumerate(table.header):
        # A misspelled column is an error, because its corrections would otherwise be ignored silently.
        if index not in table.used_indices and get_close_matches(column_name.lower(), CORRECTABLE_FIELDS, cutoff=0.75):
            raise AgelineError(f"{path.name}: {format_unknown_value_error('column', column_name, CORRECTABLE_FIELDS)}")
    rows = [
        {column_name: cell for column_name, cell in row.items() if _has_correction_value(column_name, cell)}
        for row in table.iter_rows()
    ]
    for row in rows:
        row["source"] = row.get("source", "").lower()
        try:
            _validate_correction_row(row, source_names)
        except Rejected as rejected:
            raise _create_correction_error(row, rejected.detail) from None
    return rows


def apply_correction[T: (Label, Interview)](label: T, row: CorrectionRow) -> T:
    """Return a copy of `label` with the person fields of `row` and, for a photo, its age."""
    corrected_fields = {field: value for field, value in parse_person_fields(row).items() if field in row}
    if isinstance(label, Interview):
        if "age" in row:
            raise _create_correction_error(row, VIDEO_AGE_MESSAGE)
        return replace(label, **corrected_fields)
    if row.keys() & YEAR_FIELDS:
        raise _create_correction_error(row, "a photo has no birth_year or interview_year; correct its age instead")
    original_fields = {field: getattr(label, field) for field in PERSON_LABEL_FIELDS}
    if "age" in row:
        return parse_age(row["age"], **original_fields | corrected_fields)
    return replace(label, **corrected_fields)


def correct_published_label(label: Label, row: CorrectionRow, modality: str) -> Label:
    """Return `label` with `row` applied, for a published sample whose source cannot be read again."""
    if not row:
        return label
    if modality == "faces":
        return apply_correction(label, row)
    if "age" in row:
        raise _create_correction_error(row, VIDEO_AGE_MESSAGE)
    birth_year, interview_year = (parse_year(row.get(field, ""), f"the {field}") for field in YEAR_FIELDS)
    corrected_label = apply_correction(label, {field: row[field] for field in PERSON_LABEL_FIELDS if field in row})
    person_fields = {field: getattr(corrected_label, field) for field in PERSON_LABEL_FIELDS}
    age_basis = "declared_year" if interview_year else label.age_basis
    return create_video_label(
        birth_year or label.birth_year or 0, interview_year or label.get_video_year(), age_basis, **person_fields
    )


def _has_correction_value(column_name: str, cell: str) -> bool:
    """Return whether `cell` has an effect. `none` clears a label; other missing values, such as NA, change nothing."""
    if column_name not in CORRECTABLE_FIELDS:
        return bool(cell) and column_name != "note"
    if cell.casefold() == "none":
        return True
    normalize_value = normalize_person if column_name == "person" and cell.istitle() else normalize_cell
    return bool(normalize_value(cell))


def _validate_correction_row(row: CorrectionRow, source_names: Collection[str] | None) -> None:
    if source_names is not None and row["source"] not in source_names:
        raise _create_correction_error(row, format_unknown_value_error("source", row["source"], source_names))
    if "surplus" in row:
        raise _create_correction_error(
            row, "the row has more cells than the header; put quotes around a cell that contains the separator"
        )
    if ("origin" in row) == ("who" in row):
        raise _create_correction_error(row, "set either an origin, for one input, or who, for all inputs of a person")
    if not row.keys() & CORRECTABLE_FIELDS:
        raise _create_correction_error(row, f"the row sets none of {', '.join(CORRECTABLE_FIELDS)}")
    parse_person_fields(row)
    if "age" in row:
        parse_age(row["age"]).check_age()
    for field in YEAR_FIELDS:
        if field in row and normalize_cell(row[field]):
            parse_year(row[field], f"the {field}")


def _create_origin_key(origin: str) -> tuple[str, str]:
    return "origin", origin if "://" in origin else origin.replace("\\", "/").removeprefix("./")


def _create_correction_error(row: CorrectionRow, detail: str) -> AgelineError:
    terminator = "" if detail[-1] == "?" else "."
    return AgelineError(f"corrections.csv, line {row['row']}: {detail.removesuffix('.')}{terminator}")
