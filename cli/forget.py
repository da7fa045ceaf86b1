"""`ageline forget`: erases a person or a file from the shards and caches, and excludes it from later builds."""

from collections.abc import Iterator

from ..datasets.erasure.erase import check_affected_shards, erase_downloads, erase_from_cache, erase_from_shards
from ..datasets.erasure.inventory import InputInventory
from ..datasets.file_io import read_json, write_json
from ..datasets.hashing import hash_json
from ..datasets.overrides.denylist import (
    Denylist,
    format_denylist_checksum,
    hash_denylist_origin,
    hash_denylist_person,
    list_person_hashes,
)
from ..datasets.person_names import get_identity_key, normalize_name_case
from ..datasets.publishing.decisions import list_dvc_remotes
from ..datasets.publishing.lineage import (
    InputEntry,
    find_entries_by_input,
    find_entries_by_person,
    format_spelling_suggestions,
    hash_file_if_readable,
)
from ..datasets.publishing.publish import check_dataset, lock_workspace
from ..reports.dataset_card import write_dataset_cards
from ..schemas.errors import AgelineError
from ..schemas.params import Params, open_workspace
from ..schemas.workspace import Workspace
from .console import print_lines

MAX_LISTED_INPUTS = 20


def run_forget(query: str, dry_run: bool, unseen: bool) -> None:
    """Erase the inputs that match `query`, with their duplicates. With `unseen`, record it even if none matches."""
    workspace, params = open_workspace()
    with lock_workspace(workspace):
        check_dataset(workspace.dataset_directory)
        denylist = Denylist(workspace)
        inventory = InputInventory(workspace, params)
        matches, request_hashes = _resolve_forget_request(inventory.entries, params, query)
        journal_path = workspace.cache_directory / "forget.json"
        if not matches and not unseen:
            is_resumed = read_json(journal_path).get("request") == hash_json(query)
            if not (is_resumed or request_hashes & denylist.line_number_by_hash.keys()):
                raise AgelineError(
                    f"No source or shard has a person or file {query!r}, so nothing is changed."
                    f"{format_spelling_suggestions(inventory.entries, query)} "
                    "To exclude it from later builds anyway, add --unseen."
                )
            request_hashes = set()
        requested_entries = inventory.expand_duplicates(matches)
        # Inputs of an earlier request can reappear: with older shards, with a newer source, or after a crash.
        denylisted_entries = [
            entry
            for entry in inventory.entries
            if denylist.line_number_by_hash
            and denylist.line_number_by_hash.keys() & _get_input_and_person_hashes(entry)
        ]
        erased_entries = set(inventory.expand_duplicates(requested_entries + denylisted_entries))
        check_affected_shards(workspace.dataset_directory, inventory.manifest_index, erased_entries)
        input_names = _list_input_names(requested_entries)
        print_lines(f"{'Would forget' if dry_run else 'Forgetting'} {len(input_names):,} inputs, including duplicates:")
        print_lines(*_iter_truncated_lines(input_names))
        matched_people = {normalize_name_case(entry.person) for entry in matches if entry.person}
        other_people = {
            entry.person
            for entry in requested_entries
            if entry.person and normalize_name_case(entry.person) not in matched_people
        }
        if other_people:
            print_lines(
                f"The same files are also listed for {', '.join(sorted(other_people))}; those inputs are erased too."
            )
        if not dry_run:
            write_json(journal_path, {"request": hash_json(query)})
            denylist.add_hashes(request_hashes.union(*map(_get_input_hashes, erased_entries)))
            erase_downloads(workspace, params.download, inventory, erased_entries, denylist)
            erase_from_cache(workspace, inventory, erased_entries, denylist)
            removed_samples = erase_from_shards(workspace, inventory.manifest_index, erased_entries, denylist)
            write_dataset_cards(workspace, params)
            journal_path.unlink()
            print_lines(
                f"Removed {len(removed_samples):,} samples from the shards, "
                "and erased the inputs from the downloads and the cache."
            )
            print_lines(f"Commit {workspace.denylist_path.name}, which excludes them from later builds.")
        print_lines(
            *_iter_remaining_group_lines(inventory, requested_entries, erased_entries),
            "",
            *_iter_cleanup_instructions(workspace, params, inventory, requested_entries),
        )


def _resolve_forget_request(entries: list[InputEntry], params: Params, query: str) -> tuple[list[InputEntry], set[str]]:
    """Return the `entries` that match `query`, and the denylist hashes of `query`, which exist even without a match."""
    checksum = hash_file_if_readable(query)
    if checksum:
        return [entry for entry in entries if entry.sha256 == checksum], {format_denylist_checksum(checksum)}
    prefix, _, name = query.partition(":")
    has_prefix = bool(name) and (prefix in params.sources or any(entry.source == prefix for entry in entries))
    has_prefix = has_prefix and not name.startswith("//")
    matches = find_entries_by_person(entries, query)
    if matches:
        choices = {
            get_identity_key(entry.source, entry.person or ""): f"{entry.source}:{entry.person}" for entry in matches
        }
        _check_unambiguous(choices, query, "people")
        return matches, {hash_denylist_person(matches[0].source, matches[0].person or "", only_in_source=has_prefix)}
    matches = find_entries_by_input(entries, query, match_longer_paths=False)
    if matches:
        checksums = {entry.qualified_name: entry.sha256 for entry in matches if entry.sha256}
        choices = {
            checksums.get(entry.qualified_name, entry.qualified_name): f"{entry.source}:{entry.origin}"
            for entry in matches
        }
        _check_unambiguous(choices, query, "files")
        return matches, set()
    targets = [(prefix, name.strip())] if has_prefix else [(source, query) for source in params.sources or [""]]
    return [], {
        digest
        for target in targets
        for digest in (hash_denylist_origin(*target), hash_denylist_person(*target, has_prefix))
    }


def _check_unambiguous(choices: dict[str, str], query: str, plural_noun: str) -> None:
    """Raise if there are several `choices`, which map each distinct person or file to a query that selects it."""
    if len(choices) > 1:
        choices_text = "\n".join(_iter_truncated_lines(sorted(choices.values())))
        raise AgelineError(
            f"{query!r} matches several {plural_noun}, so nothing is changed. Specify one of:\n{choices_text}"
        )


def _get_input_hashes(entry: InputEntry) -> set[str]:
    hashes = {hash_denylist_origin(entry.source, entry.origin)}
    if entry.sha256:
        hashes.add(format_denylist_checksum(entry.sha256))
    return hashes


def _get_input_and_person_hashes(entry: InputEntry) -> set[str]:
    return _get_input_hashes(entry) | (list_person_hashes(entry.source, entry.person) if entry.person else set())


def _list_input_names(entries: list[InputEntry]) -> list[str]:
    return sorted({entry.qualified_name for entry in entries})


def _iter_truncated_lines(lines: list[str]) -> Iterator[str]:
    yield from (f"  {line}" for line in lines[:MAX_LISTED_INPUTS])
    if len(lines) > MAX_LISTED_INPUTS:
        yield f"  and {len(lines) - MAX_LISTED_INPUTS:,} more"


def _iter_remaining_group_lines(
    inventory: InputInventory, requested_entries: list[InputEntry], erased_entries: set[InputEntry]
) -> Iterator[str]:
    groups = {entry.group for entry in requested_entries}
    kept_entries = inventory.manifest_index.kept_entries
    names = _list_input_names(
        [entry for entry in kept_entries if entry.group in groups and entry not in erased_entries]
    )
    if names:
        yield f"\n{len(names):,} samples of the same group remain. Run `forget` on any that show the same person:"
        yield from _iter_truncated_lines(names)


def _iter_cleanup_instructions(
    workspace: Workspace, params: Params, inventory: InputInventory, requested_entries: list[InputEntry]
) -> Iterator[str]:
    yield "Remaining copies of the data, and how to delete them:"
    for name, source in params.sources.items():
        if any(entry.source == name for entry in requested_entries):
            pins_path = workspace.get_pins_path(name)
            pins_text = f", and their entries in sources/{pins_path.name}" if pins_path.is_file() else ""
            yield f"- Raw files: delete the files or rows of {name} listed above from {source.path}{pins_text}."
    for name, error in inventory.source_errors.items():
        yield f"- Source {name} was not searched ({error}). Rerun this command when it is readable."
    if workspace.corrections_path.is_file():
        yield f"- {workspace.corrections_path.name}: delete any row that names the person or file."
    model_paths = [f"models/{path.name}" for path in sorted(workspace.root.glob("models/*/"))]
    if model_paths:
        yield f"- Trained models ({', '.join(model_paths)}): run `dvc repro`, and commit."
    yield "- DVC's cache, which has the older shards and models: after the steps above, run `dvc gc --workspace`."
    yield "  This also deletes the data of every other commit and experiment."
    for remote in list_dvc_remotes(workspace):
        yield f"- The DVC remote {remote}: run `dvc push -r {remote}`, then `dvc gc --workspace --cloud -r {remote}`."
    yield "- Other clones, their caches, and shards, models or reports that you distributed: run this command there,"
    yield "  or notify their owners. Git's history has no images, but keeps the tables and pins that were committed."
