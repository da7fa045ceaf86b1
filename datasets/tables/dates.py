"""Parses years, dates and video timestamps, and computes ages from full or partial birth and capture dates."""

import calendar
import re
from collections.abc import Callable, Iterable
from datetime import date
from functools import lru_cache
from typing import Any, Literal, NamedTuple

from ...schemas.reasons import Reason, Rejected
from ...schemas.record import Label
from .labels import AmbiguousColumnError, normalize_cell

DateOrder = Literal["day-first", "month-first"]
DATE_ORDERS: tuple[DateOrder, ...] = ("day-first", "month-first")
DATE_COLUMN_DESCRIPTIONS = {"birth": "the date of birth", "taken": "the date of the photo"}
SPREADSHEET_NULL_DATES = {date(1899, 12, 30), date(1899, 12, 31), date(1900, 1, 1), date(1904, 1, 1)}
UNIX_EPOCH_DATES = {date(1969, 12, 31), date(1970, 1, 1)}  # The local date depends on the time zone.
MONTH_NAME_LANGUAGES = ["en", "de", "fr", "es", "it", "pt", "nl", "sv", "pl", "ru", "tr"]

YEAR_REGEX = r"(?:18|19|20)\d\d"
_COMPACT_YEAR_PATTERN = re.compile(rf"({YEAR_REGEX})(?:0[1-9]|1[0-2])[0-3]\d|([12])[,. ](\d{{3}})")
_YEAR_IN_DATE_PATTERN = re.compile(rf"(?<!\d){YEAR_REGEX}(?!\d)")
_APPROXIMATE_YEAR_PATTERN = re.compile(
    rf"{YEAR_REGEX}'?s\b|[?~<>]|\b(c|ca|circa|about|around|before|after|or)\b|^{YEAR_REGEX} ?[-–/] ?(1[3-9]|[2-9]\d)$"
)
_DURATION_NUMBER_REGEX = r"\d{1,6}(?:[.,]\d+)?"
_TIMECODE_PATTERN = re.compile(rf"(?:(?:(\d{{1,3}}):(?=\d\d?:))?(\d{{1,4}}):)?({_DURATION_NUMBER_REGEX})")
_DURATION_PATTERN = re.compile(
    rf"(?:({_DURATION_NUMBER_REGEX}) ?h)? ?(?:({_DURATION_NUMBER_REGEX}) ?m(?:in)?)? ?"
    rf"(?:({_DURATION_NUMBER_REGEX}) ?s(?:ec|econds)?)?"
)
_EXIF_DATE_PATTERN = re.compile(rf"^({YEAR_REGEX}):(\d\d):(\d\d)")
_COMPACT_DATE_PATTERN = re.compile(rf"^({YEAR_REGEX})(\d\d)(\d\d)$")
_TIME_OF_DAY_PATTERN = re.compile(
    r"(?:t|\s|^)\d\d?:\d\d(?::\d\d(?:[.,]\d+)?)?\s*(?:[ap]m)?\s*(?:z|utc|gmt)?\s*(?:[+-]\d\d(?::?\d\d)?)?"
)


class DateRange(NamedTuple):
    """The days that a possibly partial date covers."""

    first: date
    middle: date
    last: date

    @classmethod
    def from_parts(cls, year: int, month: int | None = None, day: int | None = None) -> DateRange:
        if month is None:
            return cls(date(year, 1, 1), date(year, 7, 1), date(year, 12, 31))
        days = (1, 15, calendar.monthrange(year, month)[1]) if day is None else (day, day, day)
        return cls(*(date(year, month, day_of_month) for day_of_month in days))


def parse_year(cell: str, description: str) -> int | None:
    """Return the year in `cell`, which may be a date in any order, or None if `cell` is empty.

    `description` names the value in the detail of `Rejected`.
    """
    text = (normalize_cell(cell) or "").casefold()
    if not text:
        return None
    if match := _COMPACT_YEAR_PATTERN.fullmatch(text):
        text = "".join(filter(None, match.groups()))
    text_without_time_zone = re.sub(r"(?<=\d:\d\d)[.,\d:]* ?[+-]\d{4}$", "", text)
    years = _YEAR_IN_DATE_PATTERN.findall(text_without_time_zone)
    if len(years) == 1 and not _APPROXIMATE_YEAR_PATTERN.search(text):
        return int(years[0])
    if years:
        detail = "is not a single exact year"
    elif re.fullmatch(r"\d{5}([.,]\d+)?", text):
        detail = "looks like a spreadsheet's serial day number; format that column as dates"
    else:
        detail = "has no year of four digits"
    raise Rejected(Reason.BAD_LABEL, f"{description} {cell[:100]!r} {detail}")


def parse_seconds(cell: str, description: str) -> float | None:
    """Return the timestamp in `cell`, such as `75`, `1:15` or `1m 15s`, in seconds, or None if `cell` is empty.

    `description` names the value in the detail of `Rejected`.
    """
    text = (normalize_cell(cell) or "").casefold()
    if not text:
        return None
    if re.fullmatch(r"[1-9]\d{0,2},\d{3}", text):
        raise Rejected(
            Reason.BAD_LABEL,
            f"{description} {cell!r} could have a decimal or a thousands comma; write it without a comma",
        )
    match = _TIMECODE_PATTERN.fullmatch(text) or _DURATION_PATTERN.fullmatch(text)
    if not match:
        raise Rejected(Reason.BAD_LABEL, f"{description} {cell[:100]!r} is not a time such as 75, 1:15 or 0:01:15.5")
    hours, minutes, seconds = (float((group or "0").replace(",", ".")) for group in match.groups())
    return round(3600 * hours + 60 * minutes + seconds, 6)


def create_label_from_dates(birth: DateRange, taken: DateRange, **label_fields: Any) -> Label:
    """Return a label with the age in completed years at `taken`, and the bounds that the two ranges allow."""
    age = _count_completed_years(birth.middle, taken.middle)
    age_min = _count_completed_years(birth.last, taken.first)
    age_max = _count_completed_years(birth.first, taken.last)
    if age_max >= 0:  # If the ranges overlap, the birth must have preceded the photo.
        age = max(age, 0.0)
        age_min = max(age_min, 0.0)
    return Label(
        age=age, age_min=age_min, age_max=age_max, age_basis="dates", birth_year=birth.first.year, **label_fields
    )


def parse_age_from_dates(
    birth_cell: str, taken_cell: str, get_date_orders: Callable[[str], Iterable[DateOrder]], **label_fields: Any
) -> Label:
    """Return the label for a birth date and a capture date.

    `get_date_orders` is called with `birth` or `taken`, and only if the order of day and month changes the label.
    Raise AmbiguousColumnError if the orders that it returns still give several labels.
    """
    cells = {"birth": birth_cell, "taken": taken_cell}
    for key, cell in cells.items():
        check_not_null_date(cell, key)
    candidates = {key: parse_date_candidates(cell, DATE_COLUMN_DESCRIPTIONS[key]) for key, cell in cells.items()}

    def list_distinct_labels() -> list[Label]:
        labels = [
            create_label_from_dates(birth, taken, **label_fields)
            for birth in candidates["birth"].values()
            for taken in candidates["taken"].values()
        ]
        return [label for index, label in enumerate(labels) if label not in labels[:index]]

    if len(list_distinct_labels()) > 1:
        for key, range_by_order in candidates.items():
            if len(set(range_by_order.values())) > 1:
                candidates[key] = {order: range_by_order[order] for order in get_date_orders(key)}
    distinct_labels = list_distinct_labels()
    if len(distinct_labels) > 1:
        key = next(key for key, range_by_order in candidates.items() if len(set(range_by_order.values())) > 1)
        raise AmbiguousColumnError(
            key,
            f"{DATE_COLUMN_DESCRIPTIONS[key]} {cells[key]!r} could have its day or its month first, which changes "
            "the age. Pass --dates day-first or --dates month-first",
        )
    return distinct_labels[0]


def check_not_null_date(cell: str, column_key: str) -> None:
    """Raise AmbiguousColumnError if `cell` is a date that spreadsheets or cameras write for an empty value."""
    if not re.search(r"1899|1900|1904|1969|1970", cell):
        return
    try:
        date_ranges = parse_date_candidates(cell, "").values()
    except Rejected:
        return
    exact_dates = {date_range.first for date_range in date_ranges if date_range.first == date_range.last}
    is_birth = column_key.startswith("birth")  # The Unix epoch is a plausible date of birth.
    if exact_dates & (SPREADSHEET_NULL_DATES if is_birth else SPREADSHEET_NULL_DATES | UNIX_EPOCH_DATES):
        raise AmbiguousColumnError(
            column_key,
            f"the date {cell[:100]!r} is a placeholder that programs write for an empty date. Clear the cell or, if "
            "the date is correct, write only its year",
        )


def infer_date_orders(cells: Iterable[str]) -> set[DateOrder]:
    """Return each order that is the only valid one for some cell, as day-first is for 31/01/2003."""
    orders: set[DateOrder] = set()
    for cell in cells:
        try:
            range_by_order = parse_date_candidates(cell, "")
        except Rejected:
            continue
        if len(range_by_order) == 1:
            orders |= range_by_order.keys()
    return orders


@lru_cache(2**16)
def parse_date_candidates(cell: str, description: str) -> dict[DateOrder, DateRange]:
    """Return the date in `cell` under each order in which it is valid. `description` names it in `Rejected`."""
    text = (normalize_cell(cell) or "").casefold()
    text = _EXIF_DATE_PATTERN.sub(r"\1-\2-\3", text)
    text = _COMPACT_DATE_PATTERN.sub(r"\1-\2-\3", text)
    year = parse_year(text, description)
    if year is None:
        raise Rejected(Reason.BAD_LABEL, f"{description} is empty")
    date_text = _TIME_OF_DAY_PATTERN.sub(" ", re.sub(r"^(\d{4})[.,]0$", r"\1", text))
    before_year, _, after_year = date_text.rpartition(str(year))
    text_without_year = f"{before_year} {after_year}" if str(year) in text else ""
    numbers = [int(digits) for digits in re.findall(r"\d{1,9}", text_without_year)]
    words = re.findall(r"[^\W\d_]{3,}", text_without_year)
    named_months = [month for month in map(_parse_month_name, words) if month][-1:]
    depends_on_order = len(numbers) == 2 and not named_months and before_year.strip()
    range_by_order: dict[DateOrder, DateRange] = {}
    for order in DATE_ORDERS:
        month_and_day = numbers[::-1] if depends_on_order and order == "day-first" else named_months + numbers
        if len(month_and_day) <= 2 and (named_months or not words or len(month_and_day) == 2):
            try:
                range_by_order[order] = DateRange.from_parts(year, *month_and_day)
            except ValueError:
                continue
    if not range_by_order:
        raise Rejected(Reason.BAD_LABEL, f"{description} {cell[:100]!r} is not a date; write it as 2003-01-31")
    return range_by_order


@lru_cache(1024)
def _parse_month_name(word: str) -> int | None:
    import dateparser

    parsed = dateparser.parse(f"15 {word} 2000", languages=MONTH_NAME_LANGUAGES, settings={"STRICT_PARSING": True})
    return parsed.month if parsed and (parsed.day, parsed.year) == (15, 2000) else None


def _count_completed_years(start: date, end: date) -> float:
    return float(end.year - start.year - ((end.month, end.day) < (start.month, start.day)))
