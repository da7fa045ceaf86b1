"""Reads and extends `sources/<name>.pins.yaml`, preserving the user's edits and comments.

The file pins search results and Wikipedia photos, so that a rebuild uses the same videos and photos.
"""

import time
from pathlib import Path
from typing import Annotated, Any

from pydantic import BeforeValidator, Field
from ruamel.yaml import CommentedMap

from ...schemas.config import BaseSettings, create_round_trip_yaml, format_yaml, read_yaml, validate_settings
from ...schemas.sources import HTTP_URL_PATTERN, CoercedString
from ..file_io import write_bytes

PIN_SAVE_INTERVAL_S = 30
PIN_FILE_HEADER = """\
Pinned search results and Wikipedia photos. Commit this file, so that a rebuild uses the same videos and photos.
Results are tried in order, and the one that yields a clip moves to the top. You may delete, add or reorder them.
`year` comes from the title or description; you may correct it. Delete a whole entry to repeat its lookup."""

Year = Annotated[int, Field(ge=1800, le=2099)]


class PinnedVideo(BaseSettings):
    url: str = Field(pattern=HTTP_URL_PATTERN)
    title: CoercedString = ""
    year: Year | None = None
    """The recording year, from the title or description, or set by the user."""
    uploaded: Year | None = None


class PinnedPhoto(BaseSettings):
    url: str = Field(pattern=HTTP_URL_PATTERN)
    page: str | None = None
    licence: CoercedString | None = None
    author: CoercedString | None = None
    year: Year | None = None


class PinnedResults(BaseSettings):
    searches: Annotated[
        dict[CoercedString, Annotated[list[PinnedVideo], BeforeValidator(lambda value: value or [])]],
        BeforeValidator(lambda value: value or {}),
    ] = Field(default_factory=dict)
    references: Annotated[dict[CoercedString, PinnedPhoto], BeforeValidator(lambda value: value or {})] = Field(
        default_factory=dict
    )


class PinStore:
    """One source's pins: `searches` by query, and `references` by person. Call `save` after the last change."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._is_dirty = False
        self._last_save_s = time.monotonic()
        self._document: Any = (read_yaml(path, create_round_trip_yaml()) if path.is_file() else None) or CommentedMap()
        pinned_results = validate_settings(PinnedResults, self._document, path.name)
        self.searches = pinned_results.searches
        self.references = pinned_results.references
        if not self._document:
            self._document.yaml_set_start_comment(PIN_FILE_HEADER)

    def pin_search(self, query: str, results: list[PinnedVideo]) -> None:
        self.searches[query] = results
        self._set_entry("searches", query, [result.model_dump() for result in results])

    def pin_reference(self, person: str, photo: PinnedPhoto) -> None:
        self.references[person] = photo
        self._set_entry("references", person, photo.model_dump())

    def move_to_front(self, query: str, result: PinnedVideo) -> None:
        index = self.searches[query].index(result)
        if index == 0:
            return
        document_results = next(results for key, results in self._document["searches"].items() if str(key) == query)
        for results in (self.searches[query], document_results):
            results.insert(0, results.pop(index))
        self._is_dirty = True

    def save(self) -> None:
        if self._is_dirty:
            write_bytes(self._path, format_yaml(self._document).encode())
        self._is_dirty = False
        self._last_save_s = time.monotonic()

    def _set_entry(self, section: str, key: str, value: Any) -> None:
        self._document[section] = self._document.get(section) or {}
        self._document[section][key] = value
        self._is_dirty = True
        if time.monotonic() - self._last_save_s > PIN_SAVE_INTERVAL_S:
            self.save()
