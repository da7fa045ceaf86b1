"""Infers a source's kind and settings from its files, or reports which option the user must pass."""

import posixpath
import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from ...schemas.errors import AgelineError
from ...schemas.sources import Source
from ...schemas.workspace import Workspace
from ..file_types import PHOTO_SUFFIXES, VIDEO_SUFFIXES, normalize_file_name
from ..plugins import wrap_plugin_errors
from ..storage.archive import is_archive
from ..storage.base import SourceFiles
from ..storage.location import open_nested_files, open_source_files
from ..tables.dates import YEAR_REGEX
from ..tables.formats import TABLE_SUFFIXES, TableLimitError
from ..tables.header import ColumnMapping, HeaderNotFoundError
from ..tables.labels import normalize_cell, path_has_non_year_unit
from .base import ENTRY_SAMPLE_SIZE, KIND_SPECIFIC_SETTINGS, Entry, get_stem
from .extra_columns import ExtraColumnError
from .official_splits import GENERIC_SPLIT_COLUMN_NAMES, find_split_in_name
from .parquet import ParquetKind
from .pattern import Pattern
from .photos import PhotosKind
from .registry import BUILTIN_KINDS, get_source_kind, list_source_kinds
from .table import Table, TabularKind
from .text_labels import AGE_KEYS
from .urls import UrlListKind

UNKNOWN_KIND = "?"
MIN_PATTERN_MATCH_FRACTION = 0.6  # The fraction of sampled photo paths that must give the same pattern.
# Matches a number that is marked as an age, as in `age_25` or `25yo`. An unmarked number may index people or photos.
_AGE_MARKER_PATTERN = re.compile(
    r"(?i)(?<![a-z])(?P<before>ages?[ _=-]?)(?P<age>(?<=^age.)\d\d?_\d\d?$|\d{1,3}(?:[.-]\d\d?)?\+?)"
    r"(?=$|[ _-](?!to(?![a-z])|mo|wk|week|day)[^\W\d_])"
    r"|(?<![\d.,-])\d{1,3}(?P<after>[ _-]?(?:yo|yrs?|years?))(?![a-z])"
)
# Matches a number below 100, unless it ends the file name as a counter does.
_POSSIBLE_AGE_PATTERN = re.compile(r"(?<!\d)\d\d?(?!\d|\)?$)")
_NOTE_NAME_PATTERN = re.compile(r"(?i)(^|/)(readme|licen[cs]e|notes?)[^/]*$")


def infer_source_settings(source: Source, files: SourceFiles, workspace: Workspace) -> Source:
    """Return `source` with the settings that `files` imply, including the kind if `source.kind` is UNKNOWN_KIND."""
    nested_files = open_nested_files(files, source, workspace)
    if source.kind == UNKNOWN_KIND:
        source = _infer_kind(source, nested_files, workspace)
    kind_class = get_source_kind(source.kind, workspace)
    if kind_class is Table or kind_class is UrlListKind or kind_class is ParquetKind:
        source = _infer_person_column(source, nested_files, kind_class)
        source = _infer_split_column(source, kind_class(source, nested_files))
        source = _infer_missing_ages(source, kind_class(source, nested_files))
    if kind_class is Table and "{" not in source.columns.get("file", ""):
        source = _infer_photo_directory(source, nested_files, workspace)
    return source


def _infer_kind(source: Source, files: SourceFiles, workspace: Workspace) -> Source:
    """Return `source` with the first kind that fits `files`, or else with a pattern inferred from the photo paths."""
    if source.pattern:
        return _copy_source_with(source, kind="pattern")
    if source.each_face:
        source = _copy_source_with(source, unlabelled=True)
    explicit_settings = source.model_dump(exclude_defaults=True).keys() & KIND_SPECIFIC_SETTINGS
    error_by_kind: dict[str, AgelineError] = {}
    for kind_name in list_source_kinds(workspace):
        kind_class = get_source_kind(kind_name, workspace)
        candidate = _copy_source_with(source, kind=kind_name)
        if kind_class is Pattern or not explicit_settings <= set(kind_class.supported_settings):
            continue
        try:
            with wrap_plugin_errors(f"kind {kind_name}", is_builtin=kind_class in BUILTIN_KINDS.values()):
                if kind_class(candidate, files).fits():
                    return candidate
        except AgelineError as error:
            # Falling back to labels in file names would hide the error in a malformed table.
            if kind_class is Table and not isinstance(error, HeaderNotFoundError):
                raise
            if isinstance(error, ExtraColumnError) or (isinstance(error, TableLimitError) and files.entry_file):
                raise
            error_by_kind[kind_name] = error
    paths = files.names()  # This raises for an unreadable archive, which is then the cause of all the errors above.
    photo_paths = [path for path in paths if path.lower().endswith(PHOTO_SUFFIXES)]
    sampled_paths = photo_paths[:: 1 + len(photo_paths) // ENTRY_SAMPLE_SIZE]
    pattern_counts = Counter(_infer_path_pattern(path) for path in sampled_paths if _count_age_markers(path) < 2)
    if pattern_counts and explicit_settings <= set(Pattern.supported_settings):
        pattern, path_count = pattern_counts.most_common(1)[0]
        if pattern and path_count >= MIN_PATTERN_MATCH_FRACTION * len(sampled_paths):
            candidate = _copy_source_with(source, kind="pattern", pattern=pattern)
            if not _has_ambiguous_ages(Pattern(candidate, files).sample_entries(), pattern):
                return candidate
    if photo_paths and explicit_settings <= set(PhotosKind.supported_settings):
        is_declared = source.unlabelled or source.each_face or source.given
        if is_declared or not _may_have_labels(paths, sampled_paths):
            return _copy_source_with(source, kind="photos", unlabelled=False)
    raise AgelineError(" ".join(_explain_unknown_layout(source, paths, photo_paths, error_by_kind)))


def _may_have_labels(paths: list[str], photo_paths: list[str]) -> bool:
    """Return whether the source has a table or sidecar files, or numbers in `photo_paths` that may be ages."""
    photo_stems = {path.rpartition(".")[0] for path in photo_paths}
    other_paths = [path for path in paths if not path.lower().endswith((*PHOTO_SUFFIXES, *VIDEO_SUFFIXES))]
    has_tables = any(
        path.lower().endswith((*TABLE_SUFFIXES, ".mat")) and not _NOTE_NAME_PATTERN.search(path) for path in other_paths
    )
    has_sidecars = any(path.rpartition(".")[0] in photo_stems for path in other_paths)
    has_numbers = any(_POSSIBLE_AGE_PATTERN.search(stem) for stem in photo_stems)
    return has_tables or has_sidecars or has_numbers or any(map(_count_age_markers, photo_paths))


def _count_age_markers(path: str) -> int:
    return sum(len(_AGE_MARKER_PATTERN.findall(component)) for component in path.rpartition(".")[0].split("/"))


def _has_ambiguous_ages(entries: list[Entry], pattern: str) -> bool:
    """Return whether the numbers that `pattern` reads may be months, ranges of file numbers or one anniversary."""
    matched_entries = [entry for entry in entries if entry.cells.get("age")]
    distinct_ages = {entry.cells["age"] for entry in matched_entries}
    is_anniversary = "year" in pattern.lower() and len(matched_entries) > 1 and len(distinct_ages) == 1
    is_batched = len(matched_entries) > 1 and all(map(_is_numbered_within_range, matched_entries))
    return is_anniversary or is_batched or any(path_has_non_year_unit(entry.origin) for entry in matched_entries)


def _is_numbered_within_range(entry: Entry) -> bool:
    """Return whether the file's number lies in the range that was read as its age, as in `1-50/17.jpg`."""
    bounds = re.fullmatch(r"(\d+)-(\d+)", entry.cells["age"])
    file_number = re.search(r"\d{1,9}$", get_stem(entry.origin))
    return bool(bounds and file_number and int(bounds[1]) <= int(file_number[0]) <= int(bounds[2]))


def _explain_unknown_layout(
    source: Source, paths: list[str], photo_paths: list[str], error_by_kind: dict[str, AgelineError]
) -> Iterator[str]:
    """Yield the sentences of the error message for a source that no kind fits."""
    has_videos = any(path.lower().endswith(VIDEO_SUFFIXES) for path in paths)
    has_tables = any(path.lower().endswith(TABLE_SUFFIXES) for path in paths)
    yield f"The layout of {source.path} is not recognized."
    if has_tables:
        table_error = error_by_kind.get("interviews" if has_videos and not photo_paths else "table", "")
        yield f"{table_error}.".replace("..", ".")
    if photo_paths:
        example_path = photo_paths[len(photo_paths) // 2]
        sidecar_prefix = example_path.rpartition(".")[0] + "."
        if any(path != example_path and path.startswith(sidecar_prefix) for path in paths):
            yield "If each photo has a sidecar file with the age, pass --kind webdataset --column age=NAME."
        pattern = _infer_path_pattern(example_path)
        if pattern:
            yield f"If paths such as {example_path} contain ages in years, pass an option like --pattern '{pattern}'."
        else:  # An unmarked number may index files or people, so no pattern is suggested for it.
            yield (
                f"If a number in paths such as {example_path} is the age, and not a file or person number, pass a "
                "--pattern that marks it. Otherwise write a table with the columns file and age."
            )
    elif has_videos:
        yield "Videos require a table with the columns file, person, birth_year and interview_year."
    elif not has_tables:
        yield "It contains no photo, video or table."
    if photo_paths:
        yield "If the photos have no ages, pass --unlabelled."
    if photo_paths or has_videos:
        yield "If it is a published data set, pass --kind."


def _infer_path_pattern(path: str) -> str | None:
    """Return a pattern that reads the age from `path`, or None if no number in `path` is marked as an age."""
    components = [*posixpath.dirname(path).split("/"), get_stem(path)]
    pattern_parts: list[str] = []
    for index, component in enumerate(components):
        is_directory = index < len(components) - 1
        has_age = any("{age" in part for part in pattern_parts)
        if re.fullmatch(r"(?i)(fe)?males?|(wo)?m[ae]n", component) and "{gender}" not in pattern_parts:
            pattern_parts.append("{gender}")
        elif has_age:
            pattern_parts.append("*")
        elif match := _AGE_MARKER_PATTERN.search(component):
            placeholder = "{age_min}_{age_max}" if "_" in (match["age"] or "") else "{age}"
            prefix = "*" if match.start() > 0 else ""
            suffix = "*" if match.end() < len(component) else ""
            pattern_parts.append(f"{prefix}{match['before'] or ''}{placeholder}{match['after'] or ''}{suffix}")
        elif is_directory and _is_age_range(component) and not re.search(YEAR_REGEX, path.partition(component)[0]):
            pattern_parts.append("{age}")
        elif pattern_parts:
            pattern_parts.append("*")
    return "/".join(pattern_parts) if any("{age" in part for part in pattern_parts) else None


def _is_age_range(directory_name: str) -> bool:
    """Return whether `directory_name` is an ascending range such as 25-32, and not a month and day such as 03-15."""
    bounds = re.fullmatch(r"(0|[1-9]\d?)-([1-9]\d?)", directory_name)
    return bool(bounds) and int(bounds[1]) < int(bounds[2])


def _infer_person_column(source: Source, files: SourceFiles, kind_class: type[TabularKind]) -> Source:
    """Return `source` with the column `name` as the person, unless it is part of a name or contains file names."""
    for table in kind_class(source, files).tables.values():
        name_columns = [
            column_name.lower()
            for index, column_name in enumerate(table.header)
            if "name" in column_name.lower() and index not in table.used_indices
        ]
        if "person" in table.columns or name_columns != ["name"]:
            return source
    candidate = _copy_source_with(source, columns=source.columns | {"person": "name"})
    sampled_entries = kind_class(candidate, files).sample_entries()
    has_file_names = any(re.search(r"\.\w{3,4}$", entry.cells["person"]) for entry in sampled_entries)
    return source if has_file_names else candidate


def _infer_split_column(source: Source, kind: TabularKind) -> Source:
    """Return `source` with a column such as `subset` as the split, if its values name several splits."""
    for table in kind.tables.values():
        if "split" in table.columns or source.split not in (None, "official"):
            return source
        for index, column_name in enumerate(table.header):
            if column_name.lower() in GENERIC_SPLIT_COLUMN_NAMES and index not in table.used_indices:
                values = {row["split"] for row in replace(table, columns={"split": ColumnMapping([index])}).iter_rows()}
                if len(set(map(find_split_in_name, values)) - {None}) > 1:
                    return _copy_source_with(source, columns=source.columns | {"split": column_name})
    return source


def _infer_missing_ages(source: Source, kind: TabularKind) -> Source:
    """Return `source` with `unlabelled` set if it has a column for the age, and no row has a value in it."""
    if source.given.keys() & AGE_KEYS or not any(table.columns.keys() & AGE_KEYS for table in kind.tables.values()):
        return source
    has_age = any(
        normalize_cell(entry.cells.get(key, "")) for entry in kind.entries() for key in (*AGE_KEYS, "age_max")
    )
    return source if has_age else _copy_source_with(source, unlabelled=True)


def _infer_photo_directory(source: Source, files: SourceFiles, workspace: Workspace) -> Source:
    """Return `source` with a `file` template that adds the directory and suffix that the table's file names omit.

    Raise AgelineError if several templates each resolve at least half of the sampled names.
    """
    kind = Table(source, files)
    sampled_entries = [entry for entry in kind.sample_entries() if entry.cells["file"]]
    if len(kind.tables) > 1 or not sampled_entries or any(files.has_file(entry.file) for entry in sampled_entries):
        return source
    ((table_name, table),) = kind.tables.items()
    nearby_files = open_source_files(posixpath.dirname(source.path) or ".", workspace) if files.entry_file else files
    listed_names = {normalize_file_name(TabularKind.get_origin(kind, entry.cells)) for entry in sampled_entries}
    match_counts: Counter[tuple[str, str]] = Counter()  # The key is the prefix and suffix to add to a listed name.
    for entry in sampled_entries:
        if files.has_file(kind.resolve_path(table_name, f"../{entry.origin}")):
            match_counts["../", ""] += 1
    nearby_paths = nearby_files.names() if nearby_files else []
    for path in nearby_paths:
        path_without_suffix, suffix = posixpath.splitext(path)
        if suffix.lower() not in PHOTO_SUFFIXES:
            continue
        for candidate, omitted_suffix in ((path, ""), (path_without_suffix, suffix)):
            for start in (0, *(slash.end() for slash in re.finditer("/", candidate))):
                if normalize_file_name(candidate[start:]) in listed_names:
                    directory = "/".join(part for part in candidate[:start].split("/") if not is_archive(part))
                    relative_directory = posixpath.relpath(f"/{directory}", f"/{posixpath.dirname(table_name)}")
                    prefix = "" if relative_directory == "." else f"{relative_directory}/"
                    match_counts[prefix, omitted_suffix] += 1
    column_name = table.header[table.columns["file"].indices[0]]
    templates = [
        f"{prefix}{{{column_name}}}{suffix}"
        for (prefix, suffix), match_count in match_counts.items()
        if 2 * match_count >= len(listed_names)
    ]
    if len(templates) > 1:
        options = " or ".join(f"--column 'file={template}'" for template in templates[:5])
        raise AgelineError(f"The files that {table_name} lists exist in several directories. Pass {options}.")
    return _copy_source_with(source, columns=source.columns | {"file": templates[0]}) if templates else source


def _copy_source_with(source: Source, **changes: Any) -> Source:
    return source.model_copy(update=changes)
