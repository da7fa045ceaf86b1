"""`ageline why`: prints the status, label, duplicates and group of an input in the last build."""

from collections import Counter
from collections.abc import Iterator

from ..datasets.overrides.corrections import CORRECTABLE_FIELDS, Corrections
from ..datasets.overrides.denylist import Denylist, format_denylist_checksum, hash_denylist_origin, list_person_hashes
from ..datasets.publishing.lineage import (
    InputEntry,
    ManifestIndex,
    find_entries_by_input,
    find_entries_by_person,
    format_spelling_suggestions,
    hash_file_if_readable,
)
from ..schemas.errors import AgelineError
from ..schemas.params import Params, open_workspace
from ..schemas.record import Label
from ..schemas.workspace import Workspace
from .console import print_lines

MAX_DETAILED_INPUTS = 5  # With more matches, only one line per input is printed.
MAX_RELATED_INPUTS = 10  # Applies to the duplicates and to the group members of an input.


def run_why(query: str) -> None:
    workspace, params = open_workspace()
    manifest_index = ManifestIndex(workspace.dataset_directory)
    failed_build_index = ManifestIndex(workspace.dataset_directory, workspace.failed_rejects_path)
    entries = manifest_index.entries
    if not entries and not failed_build_index.entries:
        raise AgelineError("There is no data set yet. Run `dvc repro` or `dvc pull`.")
    matches = find_entries_by_input(entries, query) or find_entries_by_person(entries, query)
    failed_build_matches = find_entries_by_input(failed_build_index.entries, query)[:MAX_DETAILED_INPUTS]
    if failed_build_matches:
        print_lines("The last build failed and published nothing. It rejected:")
        print_lines(*(f"  {entry.qualified_name}: {entry.reason} ({entry.detail})" for entry in failed_build_matches))
    if len(matches) > MAX_DETAILED_INPUTS:
        print_lines(
            f"{len(matches):,} inputs match {query!r}. Specify one to see its details.",
            *_iter_input_status_lines(matches, manifest_index, 5 * MAX_RELATED_INPUTS),
        )
    elif matches:
        blocks = ("\n".join(_iter_input_detail_lines(entry, manifest_index, workspace)) for entry in matches)
        print_lines("\n\n".join(blocks))
    elif line_number := _find_denylist_line_number(workspace, params, query):
        print_lines(f"{query} is forgotten, by line {line_number} of {workspace.denylist_path.name}.")
    elif not failed_build_matches:
        raise AgelineError(
            f"The last build had no input, key or person {query!r}.{format_spelling_suggestions(entries, query)} "
            "A file is not an input if it was added after the build, is listed in no table, is not read by the "
            "source's kind, or is a reference photo."
        )


def _iter_input_detail_lines(entry: InputEntry, manifest_index: ManifestIndex, workspace: Workspace) -> Iterator[str]:
    yield entry.qualified_name
    record = manifest_index.get_record(entry)
    if record:
        yield f"  Kept as {record['key']}, in data/dataset/{record['shard']}"
        if record["age_basis"]:
            label = Label(**{name: record[name] for name in Label.__dataclass_fields__})
            label_fields = [f"age {label.describe_age()} ({label.age_basis})"]
            label_fields += [f"{name} {record[name]}" for name in ("person", "gender", "population") if record[name]]
            yield f"  Label: {', '.join(label_fields)}"
            yield (
                f"  Face: {record['face_px']:.0f} px in {record['width']}×{record['height']}, "
                f"score {record['det_score']:.2f}, sharpness {record['sharpness']:.2f}"
            )
        if record["start_s"] is not None:
            yield f"  Clip: {record['frames']} frames from {record['start_s']:g} s"
    else:
        yield f"  Rejected: {entry.reason} ({entry.detail})"
    corrections = Corrections(workspace, entry.source)
    corrections.resolve_origins(
        lambda: (other.origin for other in manifest_index.entries if other.source == entry.source)
    )
    correction = corrections.get_correction(entry.origin, None)
    if correction:
        changes = ", ".join(f"{name} {correction[name]}" for name in CORRECTABLE_FIELDS if name in correction)
        yield f"  Corrected by line {correction['row']} of {workspace.corrections_path.name}: {changes}"
    duplicates = manifest_index.list_duplicates(entry)
    yield f"  Duplicates: {len(duplicates) or 'none'}"
    yield from (f"  {line}" for line in _iter_input_status_lines(duplicates, manifest_index, MAX_RELATED_INPUTS))
    if record:
        members = [other for other in manifest_index.kept_entries if other.group == entry.group]
        count_by_source = Counter(member.source for member in members)
        counts_text = ", ".join(f"{count:,} of {source}" for source, count in count_by_source.items())
        yield f"  Group {entry.group}, in the split {record['split']} and fold {record['fold']}: {counts_text}"
        other_members = [member for member in members if member is not entry]
        yield from (f"  {line}" for line in _iter_input_status_lines(other_members, None, MAX_RELATED_INPUTS))


def _iter_input_status_lines(
    entries: list[InputEntry], manifest_index: ManifestIndex | None, max_count: int
) -> Iterator[str]:
    """Yield the names of at most `max_count` entries, with their status if `manifest_index` is given."""
    for entry in sorted(entries, key=lambda entry: entry.qualified_name)[:max_count]:
        if manifest_index:
            status = entry.reason or f"kept, {manifest_index.get_record(entry)['split']}"
            yield f"  {entry.qualified_name} ({status})"
        else:
            yield f"  {entry.qualified_name}"
    if len(entries) > max_count:
        yield f"  and {len(entries) - max_count:,} more"


def _find_denylist_line_number(workspace: Workspace, params: Params, query: str) -> int | None:
    """Return the line of the denylist that matches `query` as an origin, a person or a file, or None."""
    prefix, _, name = query.partition(":")
    targets = [(prefix, name.strip())] if prefix in params.sources else [(source, query) for source in params.sources]
    hashes = [digest for target in targets for digest in (hash_denylist_origin(*target), *list_person_hashes(*target))]
    line_number_by_hash = Denylist(workspace).line_number_by_hash
    hashes.append(format_denylist_checksum(hash_file_if_readable(query) or ""))
    return next((line_number_by_hash[digest] for digest in hashes if digest in line_number_by_hash), None)
