"""The kind `interviews`: a table with one row per video of a known person, given as a file, URL or search query."""

import math
import re
from collections.abc import Iterator, Mapping

from ...schemas.reasons import Reason, Rejected
from ...schemas.record import SHA256_PATTERN, Hint
from ...schemas.sources import HTTP_URL_PATTERN
from ..clips.interview import Interview
from ..file_io import FileSlice
from ..file_types import PHOTO_SUFFIXES, VIDEO_SUFFIXES
from ..tables.dates import check_not_null_date, parse_seconds, parse_year
from ..tables.labels import PERSON_COLUMNS, normalize_cell, parse_numbers, parse_person_fields
from .base import Entry
from .official_splits import SPLIT_COLUMN_ALIASES
from .table import TabularKind, normalize_table_path
from .text_labels import BIRTH_COLUMN_ALIASES

INTERVIEW_COLUMNS = {
    **PERSON_COLUMNS,
    "person": ("name", *PERSON_COLUMNS["person"]),
    "birth_year": ("birth", *BIRTH_COLUMN_ALIASES),
    "interview_year": ("interviewdate", "recorded", "filmed", "year", "date"),
    "file": ("filename", "filepath", "path", "video"),
    "url": ("link", "videourl"),
    "query": ("search", "searchquery"),
    "start": ("starts", "starttime"),
    "end": ("ends", "endtime"),
    "reference": ("references", "referencephoto", "referencephotos"),
    "split": SPLIT_COLUMN_ALIASES,
    "sha256": (),
    "landmarks": (),
}


class InterviewsKind(TabularKind):
    # `dates` is accepted but has no effect, because only the year of a date is used.
    supported_settings = ("sheet", "columns", "extra_columns", "codes", "dates", "allow_hosts")
    column_aliases = INTERVIEW_COLUMNS
    required_keys = (("person",), ("birth_year",), ("file", "url", "query"))
    max_loss = 0.5  # Far more videos than photos lack a usable face.

    def fits(self) -> bool:
        """Return whether the table lists videos. A table of photos may have the same columns."""
        origins = [entry.origin.lower().partition("?")[0] for entry in self.sample_entries()]
        photo_count = sum(origin.endswith(PHOTO_SUFFIXES) for origin in origins)
        video_count = sum(origin.endswith(VIDEO_SUFFIXES) for origin in origins)
        has_ages = any(column_name.lower() == "age" for table in self.tables.values() for column_name in table.header)
        return video_count > photo_count or not (photo_count or has_ages or self.named(*PHOTO_SUFFIXES))

    def get_origin(self, cells: Mapping[str, str]) -> str:
        file_path, url, query = _parse_video_locations(cells)
        return file_path or url or query or ""

    def describe_row(self, entry: Entry) -> Interview:
        cells = self.decode_cells(dict.fromkeys(INTERVIEW_COLUMNS, "") | dict(entry.cells))
        file_path, url, query = _parse_video_locations(cells)
        video = self.files.blob(entry.file) if file_path else None
        for key in ("birth_year", "interview_year"):
            check_not_null_date(cells[key], key)
        person_fields = parse_person_fields(cells)
        birth_year = parse_year(cells["birth_year"], description="the birth year")
        interview_year = parse_year(cells["interview_year"], description="the interview year")
        checksum = normalize_cell(cells["sha256"].lower())
        start_s = parse_seconds(cells["start"], description="the start") or 0.0
        end_s = parse_seconds(cells["end"], description="the end")
        if not person_fields["person"]:
            raise Rejected(Reason.BAD_LABEL, "the person is empty")
        if birth_year is None:
            raise Rejected(Reason.NO_YEAR, "the birth year is empty")
        # Only a video that will be downloaded has an upload date to fall back on.
        if interview_year is None and file_path and (video or not (url or query)):
            raise Rejected(Reason.NO_YEAR, "the interview year is empty")
        if end_s is not None and end_s <= start_s:
            raise Rejected(Reason.BAD_LABEL, f"the end, {end_s:g} s, is not after the start, {start_s:g} s")
        if checksum and not re.match(SHA256_PATTERN, checksum):
            raise Rejected(Reason.BAD_LABEL, f"the sha256 {checksum[:100]!r} is not 64 hexadecimal digits")
        if not video and url and not re.match(HTTP_URL_PATTERN, url):
            raise Rejected(Reason.BAD_LABEL, f"the url {url[:100]!r} is not an http:// or https:// URL")
        if not (file_path or url or query):
            raise Rejected(Reason.MISSING_FILE, "the row has no file, url or query")
        interview = Interview(
            **person_fields,
            birth_year=birth_year,
            year=interview_year,
            video=video,
            url=None if video else url,
            query=None if video or url else query,
            sha256=checksum,
            section_s=(start_s, math.inf if end_s is None else end_s),
            hint=Hint(parse_numbers(cells["landmarks"], 10, description="landmarks")),
            references=dict(self._iter_references(entry.cells["table"], cells["reference"])),
        )
        if interview_year is not None:
            interview.create_label(interview_year, "declared_year")  # Rejects an impossible age before any download.
        return interview

    def _iter_references(self, table_name: str, cell: str) -> Iterator[tuple[str, FileSlice | None]]:
        """Yield each reference photo in `cell` with its file, which is None for a URL or an unavailable file."""
        references = (part.strip() for part in re.split(r"[;|\n]", cell) if normalize_cell(part))
        for reference in filter(None, references):
            if "://" in reference:
                yield reference, None
                continue
            path = normalize_table_path(reference)
            try:
                yield path, self.files.blob(self.resolve_path(table_name, path))
            except Rejected:
                yield reference, None


def _parse_video_locations(cells: Mapping[str, str]) -> tuple[str | None, str | None, str | None]:
    """Return the row's file path, URL and query. A URL may be in the column `file`, and may omit `https://`."""
    file_path = cells["file"] if normalize_cell(cells.get("file", "")) else None
    url = cells["url"] if normalize_cell(cells.get("url", "")) else None
    if file_path and "://" in file_path:
        url = url or file_path
        file_path = None
    if url and re.match(r"[\w-]+(\.[\w-]+)*\.[a-z]{2,}/", url, re.IGNORECASE):
        url = f"https://{url}"
    return file_path and normalize_table_path(file_path), url, normalize_cell(cells.get("query", ""))
