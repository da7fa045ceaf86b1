"""Compares the settings, the input statuses and the custom metric files of two revisions."""

import json
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from ...datasets.hashing import hash_bytes
from ...datasets.publishing.input_index import InputStatus, list_input_index_files, read_input_index
from ...schemas.methods.registry import METHOD_NAMES
from .revision import Revision

SAMPLE_CHANGE_TYPES = (
    "added",
    "removed",
    "now rejected",
    "now kept",
    "other reason",
    "other file",
    "relabelled",
    "moved",
)
UNSET = "unset"


@dataclass
class SampleChanges:
    counts: dict[tuple[str, str], Counter[str]] = field(default_factory=lambda: defaultdict(Counter))
    """Input counts by source and change type, and then by split or reject reason."""
    relabeled_keys: set[str] = field(default_factory=set)
    """The hashed keys of the samples whose age label changed."""

    def add_change(self, source: str, old: InputStatus | None, new: InputStatus | None) -> None:
        for change_type, detail in _iter_status_changes(old, new):
            self.counts[source, change_type][detail] += 1
            if old and new and change_type == "relabelled" and _has_age_changed(old, new):
                self.relabeled_keys.add(new.key)

    def iter_rows(self) -> Iterator[tuple[str, str, str, str]]:
        """Yield the source, change type, total count and breakdown of each entry of `counts`."""
        for source, change_type in sorted(self.counts, key=lambda key: (key[0], SAMPLE_CHANGE_TYPES.index(key[1]))):
            detail_counts = self.counts[source, change_type]
            sorted_counts = sorted(detail_counts.items(), key=lambda item: (-item[1], item[0]))
            breakdown = ", ".join(f"{count:,} {detail}" for detail, count in sorted_counts)
            yield source, change_type, f"{detail_counts.total():,}", breakdown


class CustomMetricChange(NamedTuple):
    file: str
    """The path relative to `metrics/`."""
    name: str
    old: str
    new: str

    @property
    def method(self) -> str:
        """The name under which `--accept` accepts this change."""
        return Path(self.file).stem

    @property
    def needs_acceptance(self) -> bool:
        """Whether an existing value changed or was removed. It is unknown whether a higher value is better."""
        return self.old not in (UNSET, self.new)


def iter_changed_settings(old: Revision, new: Revision) -> Iterator[tuple[str, str, str]]:
    return iter_differences("", old.params, new.params)


def iter_differences(key_path: str, old: Any, new: Any) -> Iterator[tuple[str, str, str]]:
    """Yield the dotted key, old value and new value of each difference, recursing into nested dicts."""
    if isinstance(old, dict) and isinstance(new, dict):
        for key in new | old:
            yield from iter_differences(f"{key_path}.{key}".lstrip("."), old.get(key, ...), new.get(key, ...))
    elif old != new:
        yield key_path, _format_setting_value(old), _format_setting_value(new)


def compute_sample_changes(old: Revision, new: Revision) -> SampleChanges:
    changes = SampleChanges()
    old_paths = list_input_index_files(old.workspace)
    new_paths = list_input_index_files(new.workspace)
    for source in old_paths | new_paths:
        old_path = old_paths.get(source)
        new_path = new_paths.get(source)
        if old_path and new_path and old_path.read_bytes() == new_path.read_bytes():
            continue
        old_inputs = _read_revision_input_index(old, old_path)
        new_inputs = _read_revision_input_index(new, new_path)
        for old_input, new_input in _pair_input_statuses(old_inputs, new_inputs):
            changes.add_change(source, old_input, new_input)
    return changes


def compare_custom_metrics(old: Revision, new: Revision) -> Iterator[CustomMetricChange]:
    """Yield each changed value of the custom metric files, and one "unchanged" row for each file without any."""
    old_metrics = _read_custom_metric_files(old)
    new_metrics = _read_custom_metric_files(new)
    for file_name in sorted(old_metrics | new_metrics):
        differences = list(iter_differences("", old_metrics.get(file_name, {}), new_metrics.get(file_name, {})))
        for difference in differences or [("", "unchanged", "unchanged")]:
            yield CustomMetricChange(file_name, *difference)


def _format_setting_value(value: Any) -> str:
    return UNSET if value is ... else json.dumps(value, ensure_ascii=False, default=str)


def _read_revision_input_index(revision: Revision, path: Path | None) -> list[InputStatus]:
    if not path:
        return []
    with revision.translate_read_errors(path):
        return read_input_index(path)


def _pair_input_statuses(
    old: list[InputStatus], new: list[InputStatus]
) -> Iterator[tuple[InputStatus | None, InputStatus | None]]:
    """Pair the inputs by `key`, then by `id`. If the revisions' salts differ, pair the remaining rejects by reason."""
    has_same_salt = not {entry.id for entry in old if entry.id}.isdisjoint(entry.id for entry in new)
    key_functions: list[Callable[[InputStatus], str]] = [lambda entry: entry.key, lambda entry: entry.id]
    if not has_same_salt:
        key_functions.append(lambda entry: "" if entry.is_kept else entry.status)
    for get_match_key in key_functions:
        candidates = defaultdict(deque)
        unmatched_entries = []
        for entry in new:
            candidates[get_match_key(entry)].append(entry)
        for entry in old:
            if get_match_key(entry) and candidates[get_match_key(entry)]:
                yield entry, candidates[get_match_key(entry)].popleft()
            else:
                unmatched_entries.append(entry)
        old = unmatched_entries
        new = [entry for entries in candidates.values() for entry in entries]
    yield from ((entry, None) for entry in old)
    yield from ((None, entry) for entry in new)


def _has_age_changed(old: InputStatus, new: InputStatus) -> bool:
    return old.key == new.key and old.label.partition(".")[0] != new.label.partition(".")[0]


def _has_label_changed(old: InputStatus, new: InputStatus) -> bool:
    if not (old.label and new.label):
        return False
    return _has_age_changed(old, new) or (
        old.id == new.id and old.label.partition(".")[2] != new.label.partition(".")[2]
    )


def _iter_status_changes(old: InputStatus | None, new: InputStatus | None) -> Iterator[tuple[str, str]]:
    """Yield the change type and detail of each change to one input. None means that the revision lacks the input."""
    if old and new and old.is_kept and new.is_kept:
        if old.key != new.key:
            yield "other file", f"in {new.status}"
        if _has_label_changed(old, new):
            yield "relabelled", f"in {new.status}"
        if old.status != new.status:
            yield "moved", f"from {old.status} to {new.status}"
    elif old and new and old.status != new.status:
        change_type = "now rejected" if old.is_kept else "now kept" if new.is_kept else "other reason"
        yield change_type, f"from {old.status} to {new.status}"
    elif new and not old:
        yield "added", f"to {new.status}" if new.is_kept else f"rejected as {new.status}"
    elif old and not new:
        yield "removed", f"from {old.status}" if old.is_kept else f"rejected as {old.status}"


def _read_custom_metric_files(revision: Revision) -> dict[str, dict[str, Any]]:
    """Return the contents of the files under `metrics/` that no stage of Ageline writes, by relative path."""
    result_names = ("dataset", *METHOD_NAMES, *revision.list_user_models())
    stage_files = {f"{name}.json" for name in result_names}
    stage_directories = tuple(f"detail/{name}{suffix}/" for name in result_names for suffix in ("", "-curves"))
    directory = revision.workspace.root / "metrics"
    paths = {path.relative_to(directory).as_posix(): path for path in directory.rglob("[!.]*") if path.is_file()}
    return {
        name: _parse_metric_file(path.read_bytes())
        for name, path in paths.items()
        if name not in stage_files and not name.startswith(stage_directories)
    }


def _parse_metric_file(content: bytes) -> dict[str, Any]:
    """Return the JSON object in `content`. Any other content is represented by its checksum."""
    try:
        return {**json.loads(content)}
    except ValueError, TypeError, RecursionError:
        return {"checksum": hash_bytes(content.replace(b"\r\n", b"\n"))[:12]}
