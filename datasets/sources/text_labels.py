"""The base class of the kinds whose labels are text: in a table, a path or a sidecar file."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from functools import cached_property
from typing import Any, ClassVar, Literal

from ...schemas.reasons import Reason, Rejected
from ...schemas.record import MAX_AGE, Hint, Label, Split
from ..tables.dates import DATE_ORDERS, DateOrder, infer_date_orders, parse_age_from_dates
from ..tables.labels import (
    PERSON_COLUMNS,
    AmbiguousColumnError,
    create_age_range_label,
    create_unknown_age_label,
    normalize_cell,
    normalize_person,
    parse_age,
    parse_numbers,
    parse_person_fields,
)
from .base import Entry, Kind
from .official_splits import SPLIT_COLUMN_ALIASES, parse_split

BIRTH_COLUMN_ALIASES = ("birthdate", "dateofbirth", "dob", "birthday", "born", "birthyear", "yearofbirth")
LABEL_COLUMNS = {
    "age": ("ageyears", "ageinyears", "realage"),
    "age_group": ("agerange", "agebracket"),
    "age_min": ("minage", "agefrom"),
    "age_max": ("maxage", "ageto"),
    "birth": BIRTH_COLUMN_ALIASES,
    "taken": (
        *("datetaken", "phototaken", "takenon", "capturedate", "captured", "dateofcapture", "photodate"),
        *("dateofphoto", "imagedate", "datetimeoriginal", "captureyear", "photoyear", "yeartaken", "date", "year"),
    ),
    **PERSON_COLUMNS,
    "split": SPLIT_COLUMN_ALIASES,
    "landmarks": ("landmarksxy", "facelandmarks", "keypoints", "kps"),
    "box": ("bbox", "boxxyxy", "bboxxyxy", "facebox", "facebbox", "boundingbox"),
    "box_xywh": ("bboxxywh", "faceboxxywh", "facebboxxywh", "boundingboxxywh"),
}
AGE_KEYS = ("age", "age_group", "age_min", "birth")  # An age label can be derived from any of these columns.


class TextLabelKind(Kind):
    """The base class of kinds that parse labels from the text in `Entry.cells`."""

    supported_settings = ("dates", "codes", "given", "centred", "unlabelled", "each_face")
    age_basis: ClassVar[Literal["stated", "estimated"]] = "stated"
    """The `Label.age_basis` of an age that is given as a single number."""

    def parse_entry(self, entry: Entry) -> tuple[Label, Hint]:
        """Return the label and hint in `entry.cells`, after `decode_cells`. Raise `Rejected` if a cell is invalid."""
        cells = self.decode_cells(entry.cells)
        landmarks = parse_numbers(cells.get("landmarks", ""), 10, description="landmarks")
        hint = Hint(landmarks, _parse_box(cells), self.source.centred)
        return self._parse_label(cells, parse_person_fields(cells)), hint

    def get_split(self, entry: Entry) -> Split | None:
        cell = entry.cells.get("split") or self.source.given.get("split", "")
        return parse_split(self._codes.get("split", {}).get(_normalize_code(cell), cell))

    def decode_cells(self, cells: Mapping[str, str]) -> Mapping[str, str]:
        """Return `cells` with blanks filled from the source's `given`, and with its `codes` replaced by their values.

        `age_group` fills an empty `age`. Corrected cells are not decoded. Raise `Rejected` for an unknown numeric code.
        """
        if not (self.source.given or self.source.codes or "age_group" in cells):
            return cells
        cells = dict(cells)
        if "age_group" in cells and not normalize_cell(cells.get("age", "")):
            cells["age"] = cells["age_group"]
            if _normalize_code(cells["age"]).isdigit() and "age" not in self._codes:
                raise AmbiguousColumnError(
                    "age_group",
                    f"the age group {cells['age']!r} may be a code; define it, as in --code age:1=0-9, or pass "
                    "--column age=HEADING if it is an exact age",
                )
        cells |= {key: value for key, value in self.source.given.items() if _is_blank_cell(cells, key)}
        for key in sorted(self._codes.keys() - {"split", *cells.get("corrected", "").split()}):
            code = _normalize_code(cells.get(key, ""))
            if code in self._codes[key]:
                cells[key] = self._codes[key][code]
            elif code.isdigit():
                raise Rejected(Reason.BAD_LABEL, f"the {key} code {code} is not among the source's `codes`")
        return cells

    def _parse_label(self, cells: Mapping[str, str], person_fields: dict[str, Any]) -> Label:
        """Return the label from `age`, or else from `age_min` and `age_max`, or else from `birth` and `taken`."""
        age_text = normalize_cell(cells.get("age", ""))
        age_min_text = normalize_cell(cells.get("age_min", ""))
        age_max_text = normalize_cell(cells.get("age_max", ""))
        if not age_text and (age_min_text or age_max_text):
            age_min = parse_age(age_min_text).age_min if age_min_text else 0.0
            age_max = parse_age(age_max_text).age_max if age_max_text else float(MAX_AGE)
            return create_age_range_label(age_min, age_max, **person_fields)
        if self.source.unlabelled and not age_text and not normalize_cell(cells.get("birth", "")):
            return create_unknown_age_label(**person_fields)
        if not age_text and "birth" in cells and ("age" not in cells or normalize_cell(cells["birth"])):
            if "taken" not in cells:
                raise Rejected(Reason.BAD_LABEL, "no column has the photo's date; pass --column taken=HEADING")
            return parse_age_from_dates(cells["birth"], cells["taken"], self._get_date_orders, **person_fields)
        if not cells.keys() & AGE_KEYS:
            return create_unknown_age_label(**person_fields)
        label = parse_age(cells.get("age", ""), **person_fields)
        return label if label.age is None or self.age_basis == "stated" else replace(label, age_basis=self.age_basis)

    def _get_date_orders(self, key: str) -> Iterable[DateOrder]:
        """Return the possible orders of the column `key`: from `dates`, its own values, or the other date column's."""
        if self.source.dates:
            return [self.source.dates]
        return (
            self._inferred_date_orders[key]
            or self._inferred_date_orders["birth"] | self._inferred_date_orders["taken"]
            or DATE_ORDERS
        )

    @cached_property
    def _inferred_date_orders(self) -> dict[str, set[DateOrder]]:
        return {
            key: infer_date_orders({entry.cells.get(key, "") for entry in self.entries()}) for key in ("birth", "taken")
        }

    @cached_property
    def _codes(self) -> dict[str, dict[str, str]]:
        """The source's `codes`, with each code normalized."""
        return {
            key: {_normalize_code(code): value for code, value in codes.items()}
            for key, codes in self.source.codes.items()
        }


def _parse_box(cells: Mapping[str, str]) -> tuple[float, ...] | None:
    """Return the box in `box_xywh` or `box` as left, top, right and bottom, or None if both are empty."""
    box_xywh = parse_numbers(cells.get("box_xywh", ""), 4, description="box_xywh")
    if box_xywh:
        left, top, width, height = box_xywh
        return left, top, left + width, top + height
    return parse_numbers(cells.get("box", ""), 4, description="box")


def _is_blank_cell(cells: Mapping[str, str], key: str) -> bool:
    cell = cells.get(key, "")
    return not (normalize_person(cell) if key == "person" else normalize_cell(cell))


def _normalize_code(cell: str) -> str:
    """Return `cell` without case, leading zeros or `.0`. YAML and spreadsheets drop zeros; spreadsheets add `.0`."""
    code = cell.strip().casefold().removesuffix(".0")
    return (code.lstrip("0") or "0") if code.isdigit() else code
