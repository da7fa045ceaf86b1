"""`ageline add` and `check-kind`: read a source that is not yet in `params.yaml`, and report on it."""

import os
import posixpath
import re
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any, get_args

from ..datasets.file_io import write_bytes
from ..datasets.person_names import get_identity_key
from ..datasets.publishing.validation import count_unselected, get_max_loss, iter_reject_reason_messages, list_losses
from ..datasets.sources.collect import collect_inputs
from ..datasets.sources.contract import breaches
from ..datasets.sources.detection import UNKNOWN_KIND, infer_source_settings
from ..datasets.sources.input_record import SourceListing
from ..datasets.sources.official_splits import find_split_in_name
from ..datasets.sources.parquet import ParquetKind
from ..datasets.sources.registry import get_source_kind
from ..datasets.sources.table import Table
from ..datasets.storage.location import open_source_files
from ..datasets.tables.formats import TABLE_SUFFIXES, WORKBOOK_SUFFIXES
from ..datasets.tables.labels import EMPTY_AGE_MESSAGE
from ..schemas.errors import AgelineError
from ..schemas.params import Params, open_workspace, parse_params
from ..schemas.reasons import Reason
from ..schemas.record import Label, Split
from ..schemas.sources import Source, to_column_name
from ..schemas.workspace import Workspace
from .console import print_lines
from .params_file import add_source_to_params
from .paths import to_workspace_path

ROSTER_PATH = Path(__file__).with_name("roster.csv")
MAX_PREVIEW_ROWS = 3
MAX_ALLOWED_PATHS = 10  # Above this count, sibling directories in `allow_paths` are replaced by their parent.


def run_add(name: str, path: str | None, roster: bool, dry_run: bool, **source_options: Any) -> None:
    if roster and dry_run:
        raise AgelineError("--roster cannot be combined with --dry-run, because it writes the roster table.")
    workspace, params = open_workspace()
    if path is None:
        return add_roster(workspace, params, name)
    settings = {"kind": UNKNOWN_KIND, "path": to_workspace_path(path, workspace)}
    settings |= _parse_source_options(**source_options)
    _preview_and_add_source(workspace, name, _create_source_settings(params, name, **settings), dry_run)


def run_check_kind(directory: str, **source_options: Any) -> int:
    """Test a source kind against the plug-in contract on the example in `directory`. Return 1 on a violation."""
    workspace = Workspace.find()
    settings = _parse_source_options(**source_options) | {"path": to_workspace_path(directory, workspace)}
    violations = list(breaches(parse_params({"sources": {"example": settings}}).sources["example"], workspace))
    print_lines(*violations or [f"The kind {settings['kind']} satisfies the contract."])
    return int(bool(violations))


def add_roster(workspace: Workspace, params: Params, name: str) -> None:
    """Copy the built-in roster into the workspace, and add it as the source `name`.

    The source gets `max_loss=1`, because some of its videos will be unavailable in any build.
    """
    table_path = workspace.get_roster_path(name)
    source = _create_source_settings(
        params, name, kind="interviews", path=table_path.relative_to(workspace.root).as_posix(), max_loss=1
    )
    if table_path.exists() and table_path.read_bytes() != ROSTER_PATH.read_bytes():
        raise AgelineError(f"{source.path} already exists with other content. Choose another source name.")
    write_bytes(table_path, ROSTER_PATH.read_bytes())
    print_lines(f"Wrote {source.path}. It is model-compiled, and has not been run against the live sites: check it.")
    _preview_and_add_source(workspace, name, source)


def _parse_source_options(
    column: list[str] | None,
    given: list[str] | None,
    code: list[str] | None,
    extra_column: list[str] | None,
    **settings: Any,
) -> dict[str, Any]:
    """Return the source settings that the command-line options specify."""
    codes: dict[str, dict[str, str]] = {}
    for text in code or ():
        label, assignment = _split_option(text, ":", "--code gender:0=male")
        code_text, meaning = _split_option(assignment, "=", "--code gender:0=male")
        codes.setdefault(label, {})[code_text] = meaning
    settings["columns"] = dict(_split_option(text, "=", "--column age=Alter") for text in column or ())
    settings["given"] = dict(_split_option(text, "=", "--given age=20-24") for text in given or ())
    settings["codes"] = codes
    settings["extra_columns"] = {}
    for text in extra_column or ():
        name, separator, heading = text.partition("=")
        settings["extra_columns"] |= (
            {name.strip(): heading.strip()} if separator else {to_column_name(text): text.strip()}
        )
    return {name: value for name, value in settings.items() if value}


def _split_option(text: str, separator: str, example: str) -> tuple[str, str]:
    if separator not in text:
        raise AgelineError(f"The option value {text!r} lacks the separator {separator!r}. Example: {example}.")
    key, _, value = text.partition(separator)
    return key.strip().lower(), value.strip()


def _create_source_settings(params: Params, name: str, **settings: Any) -> Source:
    if name in params.sources:
        raise AgelineError(f"sources.{name} already exists in params.yaml. Edit it there, or choose another name.")
    return parse_params({"sources": {name: settings}}).sources[name]


def _preview_and_add_source(workspace: Workspace, name: str, source: Source, dry_run: bool = False) -> None:
    files = open_source_files(source.path, workspace)
    if files is None:
        raise AgelineError(f"The source path {source.path} does not exist.")
    source = infer_source_settings(source, files, workspace)
    files.denied_directories.clear()
    listing = collect_inputs(name, source, files, workspace)
    kind_class = get_source_kind(source.kind, workspace)
    dataset_info = kind_class.about
    if files.denied_directories:
        outside_paths = _merge_directories(files.denied_directories, source, workspace)
        source = source.copy_with(allow_paths=[*source.allow_paths, *outside_paths])
        print_lines("The source lists files outside its path. Check these directories, which go into `allow_paths`:")
        print_lines(*(f"  {path}" for path in outside_paths))
        listing = collect_inputs(name, source, files, workspace)
    if _is_test_set(source, listing):
        source = source.copy_with(split="test")
        listing = collect_inputs(name, source, files, workspace)
    terms_text = f", {dataset_info.title}. Terms: {dataset_info.terms}" if dataset_info else ""
    print_lines(f"Kind: {source.kind}{terms_text}.")
    print_lines(*listing.explanation_lines)
    table_suffixes = (".csv", ".tsv", ".parquet", *WORKBOOK_SUFFIXES)
    tables = (file_name for file_name in files.names() if file_name.lower().endswith(table_suffixes))
    if not (listing.annotated_videos or (dataset_info and issubclass(kind_class, Table))):
        read_files = files.list_requested() if kind_class is ParquetKind else listing.requested_files
        unread_tables = [table for table in tables if table not in read_files]
        if unread_tables:
            print_lines(
                f"Not read: {', '.join(unread_tables[:MAX_PREVIEW_ROWS])}. "
                "To read the labels from a table, pass --labels and --kind table."
            )
    if listing.videos:
        _print_video_preview(name, listing)
    elif listing.annotated_videos:
        _print_annotated_preview(name, listing)
    else:
        _print_photo_preview(name, listing)
    print_lines(*_explain_splits(listing))
    losses = list_losses(listing.rejects, source)
    print_lines(*(f"Problem: {line}" for line in iter_reject_reason_messages(losses)))
    if forgotten_count := sum(reject.reason == Reason.FORGOTTEN for reject in listing.rejects):
        print_lines(f"{forgotten_count:,} inputs are in forgotten.txt, and are excluded.")
    if any(reject.detail.endswith(EMPTY_AGE_MESSAGE) for reject in losses):
        print_lines("To keep the photos without an age, pass --unlabelled.")
    if len(listing.rejects) == listing.input_count:
        raise AgelineError(f"No input is usable with the kind {source.kind}, so params.yaml is unchanged.")
    max_loss = get_max_loss(source, workspace)
    selected_count = listing.input_count - count_unselected(listing.rejects)
    if len(losses) > max_loss * selected_count:
        print_lines(
            f"{len(losses):,} of {selected_count:,} inputs are rejected, which exceeds "
            f"sources.{name}.max_loss={max_loss:g} and fails the build. Fix the inputs, or raise max_loss."
        )
    if dry_run:
        return print_lines("params.yaml is unchanged.")
    add_source_to_params(workspace.params_path, name, source)
    print_lines("Added to params.yaml. Next: dvc repro")


def _is_test_set(source: Source, listing: SourceListing) -> bool:
    """Return whether the source is one part of a data set, such as `test.csv`, which a hash would mostly train on."""
    if source.split or any(record.fixed_split for record in listing.records):
        return False

    def is_test_name(name: str) -> bool:
        is_single_word = re.fullmatch(r"(?i)[a-z]+([ _-]set)?(\..*)?", name)  # `test_run/` is not a test set.
        return find_split_in_name(name) == "test" and bool(is_single_word or name.lower().endswith(TABLE_SUFFIXES))

    paths = listing.table_names or {posixpath.dirname(record.origin) for record in listing.records}
    has_test_paths = bool(paths) and all(any(map(is_test_name, path.split("/"))) for path in paths)
    return has_test_paths or is_test_name(posixpath.basename(source.path.rstrip("/")))


def _explain_splits(listing: SourceListing) -> Iterator[str]:
    counts = Counter(record.fixed_split for record in listing.records)
    if not any(counts):
        yield "Split: by a hash of each group of faces."
        return
    parts = [f"{counts[split]:,} {split or 'by hash'}" for split in (*get_args(Split), None) if counts[split]]
    yield f"Split: {', '.join(parts)}. To split by a hash instead, pass --split hash."
    if not (counts["test"] or counts[None]):
        yield "It has no test split, so it is not scored."
    if not (counts["train"] or counts[None]):
        yield "It has no train split, so no method trains on it."


def _merge_directories(directories: set[str], source: Source, workspace: Workspace) -> list[str]:
    """Return paths that cover `directories`, replacing siblings by their parent while over MAX_ALLOWED_PATHS remain."""
    while len(directories) > MAX_ALLOWED_PATHS:
        child_counts = Counter(map(posixpath.dirname, directories))
        parents = {parent for parent, count in child_counts.items() if count > 1 and parent.strip("/")}
        if not parents:
            break
        directories = {path for path in directories if posixpath.dirname(path) not in parents} | parents
    is_relative = "://" not in source.path and not Path(source.path).expanduser().is_absolute()
    return sorted(os.path.relpath(path, workspace.root) if is_relative else path for path in directories)


def _print_photo_preview(name: str, listing: SourceListing) -> None:
    records = listing.records
    location_text = "a URL" if listing.url_photos else "a file"
    unselected_count = count_unselected(listing.rejects)
    subset_text = (
        f", of which max_samples selects {listing.input_count - unselected_count:,}" if unselected_count else ""
    )
    has_ages = any(record.label.age_basis != "unknown" for record in records)
    label_text = " and a label" if has_ages or not records else ""
    inputs_text = f"{listing.input_count:,} inputs{subset_text}"
    print_lines(f"{name}: {inputs_text}, {len(records):,} of them with {location_text}{label_text}.")
    labels = [record.label for record in records]
    if not labels:
        labels = [record.label for record in listing.inputs_without_file.values() if isinstance(record.label, Label)]
    if labels:
        people = {get_identity_key(name, label.person) for label in labels if label.person}
        age_labels = [label for label in labels if label.age_basis != "unknown"]
        ages_text = "unknown, so no age model can use these inputs"
        if age_labels:
            min_age = min(label.age_min for label in age_labels)
            max_age = max(label.age_max for label in age_labels)
            ages_text = f"{min_age:g} to {max_age:g}"
        people_text = f"{len(people):,}" if people else "no"
        rows_text = "" if records else f", in {len(labels):,} rows"
        print_lines(f"Ages {ages_text}; {people_text} people named{rows_text}.")
        if not (age_labels or people or any(record.hint.each_face or record.role for record in records)):
            print_lines("A photo with several prominent faces is rejected. For a sample of each, pass --each-face.")
    for record in records[:MAX_PREVIEW_ROWS]:
        label = record.label
        label_fields = (label.describe_age(), label.person, label.gender, label.population)
        print_lines(f"  {record.origin}: age {', '.join(filter(None, label_fields))}")


def _print_video_preview(name: str, listing: SourceListing) -> None:
    interviews = [record.label for record in listing.videos]
    local_count = sum(bool(interview.video) for interview in interviews)
    url_count = sum(bool(interview.url) for interview in interviews)
    query_count = sum(bool(interview.query) for interview in interviews)
    print_lines(
        f"{name}: {listing.input_count:,} videos; {local_count:,} local, {url_count:,} to download "
        f"and {query_count:,} to search for."
    )
    ages = [interview.year - interview.birth_year for interview in interviews if interview.year]
    ages_text = f"Ages {min(ages)} to {max(ages)}; " if ages else ""
    print_lines(f"{ages_text}{len({interview.person for interview in interviews})} people named.")
    for record in listing.videos[:MAX_PREVIEW_ROWS]:
        interview = record.label
        year_text = interview.year or "in an unknown year"
        print_lines(f"  {record.origin}: {interview.person}, born {interview.birth_year}, filmed {year_text}")


def _print_annotated_preview(name: str, listing: SourceListing) -> None:
    records = listing.annotated_videos
    aggregation = records[0].label.annotation.f_score_by
    print_lines(f"{name}: {listing.input_count:,} videos, {len(records):,} of them with a readable annotation.")
    print_lines(f"F-scores will be the {aggregation} over annotators. To change that, set sources.{name}.f_score_by.")
    for record in records[:MAX_PREVIEW_ROWS]:
        annotation = record.label.annotation
        shots_text = "shots to be detected" if annotation.bounds is None else f"{len(annotation.bounds) - 1} shots"
        print_lines(
            f"  {record.origin}: {annotation.frame_count:,} frames, {len(annotation.scores)} annotators, {shots_text}"
        )
