"""Lists a source's inputs, each as a record with its label and file, or as a reject with its reason."""

import heapq
import posixpath
from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from itertools import batched
from typing import Any

from ...schemas.errors import AgelineError
from ...schemas.reasons import Reason, Rejected
from ...schemas.record import Hint, Label
from ...schemas.sources import Source
from ...schemas.workspace import Workspace
from ..clips.interview import Interview
from ..file_io import FileSlice
from ..file_types import check_photo_size
from ..hashing import hash_bytes, hash_json
from ..overrides.corrections import CORRECTABLE_FIELDS, CorrectionRow, Corrections, apply_correction
from ..overrides.denylist import Denylist
from ..person_names import normalize_name_case
from ..plugins import wrap_plugin_errors
from ..storage.base import SourceFiles
from ..storage.location import open_nested_files
from ..summaries.annotation import AnnotatedVideo
from ..tables.labels import (
    MISSING_VALUE_LOOKALIKES,
    AmbiguousColumnError,
    classify_missing_value_name,
    create_unknown_age_label,
    normalize_person,
)
from .base import Entry, Kind, PhotoLink
from .extra_columns import extract_extra_values
from .input_record import InputRecord, SourceListing, create_reject_record
from .official_splits import FixedSplitCollector
from .pattern import Pattern
from .registry import BUILTIN_KINDS, get_source_kind
from .table import TabularKind

MAX_COORDINATE_PX = 10**6
PREFETCH_BATCH_SIZE = 1024


def collect_inputs(
    source_name: str, source: Source, files: SourceFiles, workspace: Workspace, include_forgotten: bool = False
) -> SourceListing:
    """Return the listing of `source`, with corrections applied, and close `files`.

    Inputs in `forgotten.txt` or beyond `max_samples` are rejected unless `include_forgotten` is set. Raise AgelineError
    if the source has no inputs, or if a label column is ambiguous.
    """
    denylist = Denylist(workspace)
    if include_forgotten:
        denylist.line_number_by_hash = {}
    kind_class = get_source_kind(source.kind, workspace)
    listing = SourceListing()
    with wrap_plugin_errors(f"kind {source.kind}", is_builtin=kind_class in BUILTIN_KINDS.values()):
        kind = kind_class(source, open_nested_files(files, source, workspace))
        corrections = Corrections(workspace, source_name)
        collector = _InputCollector(source_name, kind, corrections, denylist, listing)
        corrections.resolve_origins(lambda: map(_get_entry_origin, kind.entries()))
        is_selected = _create_subset_filter(kind, None if include_forgotten else source.max_samples)
        for batch in batched(enumerate(kind.entries()), PREFETCH_BATCH_SIZE, strict=False):
            kind.files.prefetch([entry.file for index, entry in batch if is_selected(index)])
            for index, entry in batch:
                collector.add_entry(entry, is_selected(index))
        if not listing.input_count:
            raise AgelineError(
                f"Source {source_name}: {source.path} contains no input that the kind {source.kind} can read."
            )
        records = {record.key: record for record in (*listing.records, *listing.inputs_without_file.values())}
        labels = [record.label for record in records.values() if not isinstance(record.label, AnnotatedVideo)]
        collector.resolve_missing_value_names(labels)
        _unify_person_name_case(labels)
        listing.requested_files = kind.files.list_requested()
        if isinstance(kind, TabularKind):
            listing.table_names = list(kind.tables)
            listing.has_single_table = len(kind.tables) == 1 and not kind.has_table_pattern
        listing.explanation_lines = kind.explain_layout()
    files.close()
    if collector.ambiguity_messages:
        message = f"Source {source_name}: {collector.ambiguity_messages[0]}."
        other_row_count = len(collector.ambiguity_messages) - 1
        if other_row_count:
            message += f" {other_row_count:,} more rows have the same error."
        raise AgelineError(message)
    corrections.check_all_used()
    listing.assign_fixed_splits(collector.fixed_splits.get_splits_by_key())
    return listing


def _create_subset_filter(kind: Kind, max_count: int | None) -> Callable[[int], bool]:
    """Return whether the entry at an index is among the `max_count` whose origins have the smallest hashes."""
    if max_count is None:
        return lambda index: True
    hashes = ((hash_json("subset", _get_entry_origin(entry)), index) for index, entry in enumerate(kind.entries()))
    return {index for _, index in heapq.nsmallest(max_count, hashes)}.__contains__


class _InputCollector:
    """Adds each entry of one source to `listing`, as a record or as a reject."""

    def __init__(
        self, source_name: str, kind: Kind, corrections: Corrections, denylist: Denylist, listing: SourceListing
    ) -> None:
        self.ambiguity_messages: list[str] = []
        self.fixed_splits = FixedSplitCollector(source_name, kind.source)
        self._source_name = source_name
        self._kind = kind
        self._corrections = corrections
        self._denylist = denylist
        self._listing = listing
        self._origin_counts: Counter[str] = Counter()
        self._missing_value_origins: dict[str, str] = {}
        """Maps each person cell in MISSING_VALUE_LOOKALIKES to the first origin that has it."""
        self._corrected_hints: dict[str, Hint] = {}
        """Maps each origin that has a correction to the hint of its first entry."""

    def add_entry(self, entry: Entry, is_selected: bool) -> None:
        origin = _get_entry_origin(entry)
        self._listing.input_count += 1
        self._origin_counts[origin] += 1
        key = f"{self._source_name}-{hash_bytes(f'{self._origin_counts[origin]} {origin}'.encode())[:16]}"
        correction = self._corrections.get_correction(origin, normalize_person(entry.cells.get("person", "")))
        if correction:
            # Merging the correction into the cells also recovers an input whose original label cannot be parsed.
            corrected_cells = {field: correction[field] for field in CORRECTABLE_FIELDS if field in correction}
            entry = entry._replace(cells={**entry.cells, **corrected_cells, "corrected": " ".join(corrected_cells)})
        person = normalize_person(entry.cells.get("person", ""))
        if entry.cells.get("person") in MISSING_VALUE_LOOKALIKES:
            self._missing_value_origins.setdefault(entry.cells["person"], origin)
        try:
            labeled_split = self._kind.get_split(entry) if self.fixed_splits.reads_official_split else None
            split_path = posixpath.join(entry.cells.get("table", ""), posixpath.dirname(entry.file))
            self.fixed_splits.add_input(key, labeled_split, split_path)
            self._denylist.check_input(self._source_name, origin, person)
            if not is_selected:
                raise Rejected(Reason.NOT_SELECTED, f"it is not among the max_samples={self._kind.source.max_samples}")
            self._add_record(
                self._apply_source_settings(self._create_record(key, origin, entry, correction), entry), entry
            )
        except Rejected as rejected:
            # A spreadsheet program cannot have altered labels in paths, so there the error rejects only one input.
            if isinstance(rejected, AmbiguousColumnError) and not isinstance(self._kind, Pattern):
                self.ambiguity_messages.append(rejected.detail)
                return
            self._listing.rejects.append(create_reject_record(key, self._source_name, origin, rejected))
            if person and rejected.reason != Reason.FORGOTTEN:
                self._listing.rejected_person_by_origin[origin] = person

    def resolve_missing_value_names(self, labels: list[Label | Interview]) -> None:
        """Clear each person such as NA or Nan in `labels` that the source's other names show to be a missing value."""
        other_names = {label.person for label in labels if label.person} - self._missing_value_origins.keys()
        person_codes = self._kind.source.codes.get("person", {})
        declared_names = {name.casefold() for name in (*person_codes, *person_codes.values())}
        missing_values = set()
        for person, origin in self._missing_value_origins.items():
            if person.casefold() in declared_names:
                continue
            category = classify_missing_value_name(person, other_names)
            if category == "missing":
                missing_values.add(person)
            elif category == "ambiguous":
                message = (
                    f"the person {person!r} of {origin} could be a name or a missing value. Pass "
                    f"--code person:{person}={person.title()} for a name, "
                    f"or --code person:{person}= for a missing value"
                )
                self.ambiguity_messages.append(message)
        for label in labels:
            if isinstance(label, Label) and label.person in missing_values:
                label.person = None
        self._reject_videos_of(missing_values)

    def _reject_videos_of(self, missing_values: set[str]) -> None:
        """Reject each interview whose person is in `missing_values`, as if that cell were empty."""
        listing = self._listing
        videos = {video.key: video for video in listing.videos if video.label.person in missing_values}
        listing.records = [record for record in listing.records if record.key not in videos]
        for key, video in videos.items():
            listing.inputs_without_file.pop(key, None)
            rejected = Rejected(Reason.BAD_LABEL, f"the person {video.label.person!r} is a missing value")
            listing.rejects.append(create_reject_record(key, self._source_name, video.origin, rejected))

    def _create_record(self, key: str, origin: str, entry: Entry, correction: CorrectionRow) -> InputRecord[Any]:
        """Return the record of `entry`, with `correction` applied."""
        source_name = self._source_name
        parsed = self._kind.describe(entry)
        if isinstance(parsed, AnnotatedVideo):
            if correction:
                raise AgelineError(
                    f"corrections.csv, line {correction['row']}: {origin} is an annotated video, which has no "
                    "correctable labels."
                )
            self._denylist.check_input(source_name, origin, sha256=parsed.checksum)
            video = parsed.content if isinstance(parsed.content, FileSlice) else None
            return InputRecord(key, source_name, origin, parsed, blob=video)
        if isinstance(parsed, Interview):
            interview = self._correct_and_validate_label(origin, parsed, parsed.hint, correction)
            return InputRecord(key, source_name, origin, interview, interview.hint, interview.video)
        label, hint = parsed[:2]
        label = self._correct_and_validate_label(origin, label, hint, correction)
        if isinstance(parsed, PhotoLink):
            return InputRecord(key, source_name, origin, label, hint, None, parsed.url, parsed.checksum)
        file = self._kind.files.blob(entry.file)
        role = self._kind.get_role(entry) if file else None
        group_key = self._kind.get_group_key(entry)
        if group_key:
            group_key = f"{source_name}:{group_key}"
        return InputRecord(key, source_name, origin, label, hint, file, role=role, group_key=group_key)

    def _apply_source_settings(self, record: InputRecord[Any], entry: Entry) -> InputRecord[Any]:
        """Return `record` with its `extra_columns` and, unless a label or box refers to one face, `each_face`."""
        source = self._kind.source
        if source.extra_columns:
            record = replace(record, extra=extract_extra_values(source, entry.cells))
        has_coordinates = record.hint.landmarks_xy or record.hint.box_xyxy
        if source.each_face and not has_coordinates and record.label == create_unknown_age_label():
            record = replace(record, hint=Hint(each_face=True))
        return record

    def _add_record(self, record: InputRecord[Any], entry: Entry) -> None:
        """Append `record` to the listing. Raise `Rejected` if its file is forgotten, too large or unobtainable."""
        label = record.label
        if record.blob:
            self._denylist.check_input(record.source, record.origin, sha256=record.sha256)
            if isinstance(label, Label):
                check_photo_size(record.blob.size)
        elif not isinstance(label, AnnotatedVideo):
            self._listing.inputs_without_file[record.key] = record
            is_video = isinstance(label, Interview)
            is_downloadable = bool((label.url or label.query) if is_video else record.url)
            if not is_downloadable:
                detail = "no such file"
                if is_video and "row" in entry.cells:
                    detail = f"line {entry.cells['row']}: {detail}"
                raise Rejected(Reason.MISSING_FILE, detail)
        self._listing.records.append(record)

    def _correct_and_validate_label[T: (Label, Interview)](
        self, origin: str, label: T, hint: Hint, correction: CorrectionRow
    ) -> T:
        origin_correction = self._corrections.get_correction(origin, None)
        if origin_correction and self._corrected_hints.setdefault(origin, hint) != hint:
            raise AgelineError(
                f"corrections.csv, line {origin_correction['row']}: {origin} has rows for several faces. "
                "Name the person in the column `who`, or correct the source's table."
            )
        if "person" not in correction:
            correction = self._corrections.get_correction(origin, label.person) | correction
        if correction:
            label = apply_correction(label, correction)
        self._denylist.check_input(self._source_name, origin, label.person)
        if isinstance(label, Label):
            label.check_age()
        _check_hint_coordinates(hint)
        return label


def _get_entry_origin(entry: Entry) -> str:
    return entry.origin.encode(errors="backslashreplace").decode()  # File names need not be valid Unicode.


def _check_hint_coordinates(hint: Hint) -> None:
    landmarks = hint.landmarks_xy
    box = hint.box_xyxy
    if landmarks and not max(max(landmarks[axis::2]) - min(landmarks[axis::2]) for axis in (0, 1)) >= 1:
        raise Rejected(
            Reason.BAD_LABEL, "the landmarks span less than one pixel; they must be in pixels, not fractions"
        )
    if box and not (box[2] - box[0] > 1 and box[3] - box[1] > 1):
        raise Rejected(Reason.BAD_LABEL, f"the box {box} must be left, top, right and bottom, in pixels")
    if any(abs(coordinate) > MAX_COORDINATE_PX for coordinate in (*(landmarks or ()), *(box or ()))):
        raise Rejected(Reason.BAD_LABEL, f"a landmark or box coordinate is outside ±{MAX_COORDINATE_PX:,} pixels")


def _unify_person_name_case(labels: list[Label | Interview]) -> None:
    """Set each person in `labels` to the letter case that occurs most often for that name."""
    spelling_counts = Counter(label.person for label in labels if label.person)
    least_frequent_first = sorted(sorted(spelling_counts, reverse=True), key=spelling_counts.__getitem__)
    preferred_spellings = {normalize_name_case(spelling): spelling for spelling in least_frequent_first}
    for label in labels:
        if label.person:
            label.person = preferred_spellings[normalize_name_case(label.person)]
