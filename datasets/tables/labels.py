"""Parses ages, persons, genders and coordinates from text cells, and detects age units other than years."""

import math
import re
import unicodedata
from collections.abc import Mapping
from typing import Any, Literal

from ...schemas.reasons import Reason, Rejected
from ...schemas.record import MAX_AGE, Gender, Label

PERSON_COLUMNS = {
    "person": ("personid", "identity", "subject", "subjectid", "personname", "fullname"),
    "gender": ("sex",),
    "population": ("race", "ethnicity"),
}
# In the person column, these are names: programs spell a missing value in another letter case.
NULL_LIKE_NAMES = {"Na", "na", "Nan", "NAN", "Null"}
MISSING_VALUE_LOOKALIKES = {"NA", "nan", *NULL_LIKE_NAMES}
EMPTY_AGE_MESSAGE = "the age is empty"

_NON_YEAR_UNIT_REGEX = (
    "months?|mos?|mths?|mnths?|monate?n?|mois|meses|mesi|maanden|månader|мес\\w*"
    "|weeks?|wks?|wochen|semaines?|semanas?|settimane|weken|нед\\w*"
    "|days?|tagen?|jours?|d[ií]as|giorni|dagen|дн\\w*|hours?|hrs"
)
_COLUMN_UNIT_PATTERN = re.compile(
    rf"(?i)(?:(?<![^\W\d_])|^age(?:in)?)(?:{_NON_YEAR_UNIT_REGEX})(?![^\W\d_])"
    r"|[(\[]\s*(m|mon|w|d|[个ヶか]?月|개월|[周週天日])\.?\s*[)\]]|[ _-][mwd]$|[月周週日][齢龄]"
)
_PATH_UNIT_PATTERN = re.compile(r"(?i)(?<![a-z])(months?|weeks?|days)(?![a-z])")
_AGE_NUMBER_REGEX = r"(\d{1,6}(?:[.,]\d+)?|[.,]\d+)"
_YEAR_UNIT_REGEX = r"(?:\s*(?:years?|yrs?|y|y/?o|y\.o)\.?(?: old)?)?"
_EXACT_AGE_PATTERN = re.compile(rf"([+-]?){_AGE_NUMBER_REGEX}{_YEAR_UNIT_REGEX}")
_AGE_RANGE_PATTERN = re.compile(
    rf"{_AGE_NUMBER_REGEX}\s*(?:[-‐‑‒–—_~]|to|\.\.)\s*{_AGE_NUMBER_REGEX}{_YEAR_UNIT_REGEX}"
)
_AGE_INTERVAL_PATTERN = re.compile(r"[(\[]\s*(\d{1,3})\s*[,;-]\s*(\d{1,3})\s*[)\]]")
_MIN_AGE_PATTERN = re.compile(
    rf"(?:{_AGE_NUMBER_REGEX}{_YEAR_UNIT_REGEX}\s*(?:\+|plus|(?:and|or) (?:over|older|above|more|up))"
    rf"|(?:more than|older than|over|above|>=?|≥)\s*{_AGE_NUMBER_REGEX}){_YEAR_UNIT_REGEX}"
)
_MAX_AGE_PATTERN = re.compile(rf"(?:less than|younger than|under|below|<=?|≤)\s*{_AGE_NUMBER_REGEX}{_YEAR_UNIT_REGEX}")
_DECADE_PATTERN = re.compile(r"([1-9]0)'?s")
_AGE_IN_MONTHS_PATTERN = re.compile(rf"{_AGE_NUMBER_REGEX}\s*(?:months?|mos?)\.?(?: old)?")
_MONTH_NAME_REGEX = (
    r"(?:jan|ene|f[eé][bv]|m[aä]r|mrz|a[pbv]r|ma[yi]|ju[nli]|a[uo][gû]|ago|se[pt]|o[ckt]t|out|nov|d[eéi][cz])"
)
_DATE_LIKE_PATTERN = re.compile(
    rf"\d[-./ ]*{_MONTH_NAME_REGEX}[^\W\d]*\.?$|^{_MONTH_NAME_REGEX}[^\W\d]*[-./ ]*\d|\d月|\d+([/.-])\d+\1\d+"
)
_NULL_MARKERS = {"", "-", "?", "na", "n/a", "#n/a", "nan", "none", "null", "unknown", "<na>", "\\n", "--", "—", "–"}
_PLACEHOLDER_NAME_PATTERN = re.compile(r"(?i)[\W_]+|ditto|#(REF!|NAME\?|VALUE!|DIV/0!|NUM!|NULL!|SPILL!)")
_SCIENTIFIC_NOTATION_PATTERN = re.compile(r"\d(?:[.,]\d+)?[eE]\+\d{2,3}|\d[.,]\d+[eE]\d\d")
_SERIAL_DATE_PATTERN = re.compile(r"[1-7]\d{4}(?:[.,]0+)?")
_GENDER_ALIASES: dict[str, Gender] = {
    **dict.fromkeys(("f", "w", "female", "woman", "women", "girl"), "female"),
    **dict.fromkeys(("m", "male", "man", "men", "boy"), "male"),
    **dict.fromkeys(("x", "other", "diverse", "non-binary", "nonbinary"), "other"),
}


class AmbiguousColumnError(Rejected):
    """A systematic error in the column with the key `column`, which fails the source instead of rejecting rows.

    The affected rows are not a random sample. Rejecting them could, for example, remove all children from a data set.
    """

    def __init__(self, column: str, detail: str) -> None:
        super().__init__(Reason.BAD_LABEL, detail)
        self.column = column


def has_non_year_unit(column_name: str) -> bool:
    return bool(_COLUMN_UNIT_PATTERN.search(re.sub(r"(?<=[a-z])(?=[A-Z])", " ", column_name)))


def is_non_year_unit(cell: str) -> bool:
    return bool(re.fullmatch(rf"(?i)\W*(?:in )?(?:{_NON_YEAR_UNIT_REGEX})\W*", cell))


def path_has_non_year_unit(path: str) -> bool:
    return bool(_PATH_UNIT_PATTERN.search(path))


def normalize_cell(cell: str) -> str | None:
    """Return `cell` with whitespace collapsed and control codes removed, or None if it denotes a missing value."""
    if not cell:
        return None
    text = " ".join(re.sub(r"\x1b\[[0-9;]*m|[\x00-\x08\x0e-\x1b\x7f]", "", cell).split())
    return None if text.casefold() in _NULL_MARKERS else text


def normalize_person(cell: str) -> str | None:
    """Return `normalize_cell(cell)`, but keep the names that resemble a missing value, such as Nan and Na."""
    return cell.strip() if cell.strip() in NULL_LIKE_NAMES else normalize_cell(cell)


def classify_missing_value_name(person: str, other_names: set[str]) -> Literal["name", "missing", "ambiguous"]:
    """Return what a `person` in MISSING_VALUE_LOOKALIKES means, given the source's other person labels."""
    non_id_names = {name for name in other_names if not any(map(str.isdigit, name))}
    same_case_names = {name for name in non_id_names if (name.isupper() if person.isupper() else name.islower())}
    if person not in NULL_LIKE_NAMES:  # R and pandas write NA and nan for a missing value.
        return "ambiguous" if other_names and same_case_names == other_names else "missing"
    if not other_names or (non_id_names if person.istitle() else same_case_names):
        return "name"
    return "ambiguous" if person in ("Na", "Nan") else "missing"


def parse_person(cell: str) -> str | None:
    """Return the normalized name or id in `cell`. Raise AmbiguousColumnError for a placeholder or a rounded id."""
    person = normalize_person(cell)
    if person and _PLACEHOLDER_NAME_PATTERN.fullmatch(person):
        raise AmbiguousColumnError(
            "person",
            f"the person {person[:100]!r} is a ditto mark, a placeholder or a formula's error. Write the name in "
            "every row, or leave the cell empty",
        )
    check_not_scientific(person or "", "person")
    return person


def check_not_scientific(cell: str, column_key: str) -> None:
    """Raise AmbiguousColumnError if `cell` is an id in scientific notation, such as 1.23457E+11."""
    if _SCIENTIFIC_NOTATION_PATTERN.fullmatch(cell):
        raise AmbiguousColumnError(
            column_key,
            f"the {column_key} {cell!r} is a long id that a spreadsheet has rounded to scientific notation, so "
            "different ids may be equal. Restore the original table, and import that column as text",
        )


def create_exact_age_label(
    age: float, age_basis: Literal["stated", "estimated"] = "stated", **label_fields: Any
) -> Label:
    return Label(age=age, age_min=age, age_max=age, age_basis=age_basis, **label_fields)


def create_age_range_label(age_min: float, age_max: float, **label_fields: Any) -> Label:
    """Return a label with the basis `range`, or with an exact age if the bounds are equal."""
    if age_min == age_max:
        return create_exact_age_label(age_min, **label_fields)
    return Label(age=None, age_min=age_min, age_max=age_max, age_basis="range", **label_fields)


def create_unknown_age_label(**label_fields: Any) -> Label:
    return Label(age=None, age_min=0.0, age_max=float(MAX_AGE), age_basis="unknown", **label_fields)


def parse_age(cell: str, **rest: Any) -> Label:
    """Return a `Label` with the age in `cell`, and with `rest` as its other fields, such as `person` and `gender`.

    `cell` may be an exact age (`34`, `2,5`, `18 months`) or a range (`25-32`, `(25, 32)`, `20s`, `60+`, `under 18`).
    Raise `Rejected` if it is empty, a date or any other text. The build checks later that the age is possible.
    """
    text = unicodedata.normalize("NFKC", normalize_cell(cell[:200]) or "").casefold().replace("−", "-").lstrip("'")
    if _SERIAL_DATE_PATTERN.fullmatch(text):
        raise AmbiguousColumnError(
            "age",
            f"the age {cell[:100]!r} is a serial day number; a spreadsheet may have converted a range such as 3-9. "
            "Restore the original table, or format that column as text and enter the ranges again",
        )
    if match := _EXACT_AGE_PATTERN.fullmatch(text):
        return create_exact_age_label(_parse_decimal(match[1] + match[2]), **rest)
    if re.fullmatch(r"\d[.,]\d+e[+-]\d\d", text):  # NumPy and spreadsheets write scientific notation.
        return create_exact_age_label(_parse_decimal(text), **rest)
    if match := _AGE_IN_MONTHS_PATTERN.fullmatch(text):
        return create_exact_age_label(round(_parse_decimal(match[1]) / 12, 2), **rest)
    if match := _AGE_RANGE_PATTERN.fullmatch(text) or _AGE_INTERVAL_PATTERN.fullmatch(text):
        return create_age_range_label(_parse_decimal(match[1]), _parse_decimal(match[2]), **rest)
    if match := _MIN_AGE_PATTERN.fullmatch(text):
        return create_age_range_label(_parse_decimal(match[1] or match[2]), float(MAX_AGE), **rest)
    if match := _MAX_AGE_PATTERN.fullmatch(text):
        return create_age_range_label(0.0, _parse_decimal(match[1]), **rest)
    if match := _DECADE_PATTERN.fullmatch(text):
        return create_age_range_label(_parse_decimal(match[1]), _parse_decimal(match[1]) + 9, **rest)
    if _DATE_LIKE_PATTERN.search(text):
        raise AmbiguousColumnError(
            "age",
            f"the age {cell[:100]!r} is a date; a spreadsheet may have converted a range such as 3-9 to 03-Sep. "
            "Restore the original table, or format that column as text and enter the ranges again",
        )
    detail = f"the age {cell[:100]!r} is not a number or a range" if text else EMPTY_AGE_MESSAGE
    raise Rejected(Reason.BAD_LABEL, detail)


def parse_gender(cell: str) -> Gender | None:
    """Return `female`, `male` or `other` for a word or letter such as `Woman`, `m` or `x`, or None if `cell` is empty.

    Raise `Rejected` for any other text. That includes numeric codes, whose meaning differs between data sets.
    """
    text = normalize_cell(cell)
    if text and text.casefold() not in _GENDER_ALIASES:
        raise Rejected(
            Reason.BAD_LABEL,
            f"the gender {cell[:100]!r} is not female, male or other; codes differ between data sets, so define "
            "them, as in --code gender:0=male",
        )
    return _GENDER_ALIASES[text.casefold()] if text else None


def parse_person_fields(cells: Mapping[str, str]) -> dict[str, Any]:
    """Return the `person`, `gender` and `population` in `cells`, as keyword arguments for `Label`."""
    population = normalize_cell(cells.get("population", ""))
    return {
        "person": parse_person(cells.get("person", "")),
        "gender": parse_gender(cells.get("gender", "")),
        "population": population and population.casefold(),
    }


def parse_numbers(cell: str, expected_count: int, description: str) -> tuple[float, ...] | None:
    """Return the `expected_count` finite numbers in `cell`, ignoring brackets and separators, or None if it is empty.

    `description` names the value in the detail of `Rejected`.
    """
    if not normalize_cell(cell):
        return None
    text = re.sub(r"[\s;()\[\]|]+", " ", cell)
    for tokens in (text.replace(",", " ").split(), text.split()):  # Try commas as separators, then as decimal marks.
        try:
            numbers = tuple(_parse_decimal(token) for token in tokens)
        except ValueError:
            continue
        if len(numbers) == expected_count and all(math.isfinite(number) for number in numbers):
            return numbers
    raise Rejected(Reason.BAD_LABEL, f"{description} must be {expected_count} numbers, not {cell[:100]!r}")


def _parse_decimal(text: str) -> float:
    return float(text.replace(",", ".")) + 0.0  # Adding 0.0 converts -0.0 to 0.0.
