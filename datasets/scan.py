"""Writes `sources.lock.json`, which holds hashes of the stage inputs that DVC cannot track directly."""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from ..schemas.errors import AgelineError
from ..schemas.params import Params
from ..schemas.plugins import find_method_plugins
from ..schemas.sources import Source
from ..schemas.workspace import Workspace
from .faces.model_pack import hash_face_models
from .file_io import read_json, write_json
from .fingerprint import hash_stage_code, list_stages
from .hashing import hash_file, hash_json
from .overrides.corrections import Corrections, read_corrections
from .overrides.denylist import Denylist
from .plugins import hash_plugin
from .sources.collect import collect_inputs
from .sources.registry import get_source_kind, hash_kind
from .storage.archive import ArchiveFiles
from .storage.base import SourceFiles
from .storage.location import open_source_files

ABSENT_HASH = "absent"


def scan_workspace(workspace: Workspace, params: Params) -> None:
    """Hash the sources that are present, and update `sources.lock.json`.

    An absent source keeps its previous hash, so that a clone with pulled shards has nothing to rebuild.
    """
    lock = read_json(workspace.source_lock_path)
    read_corrections(workspace, params.sources)
    current_hashes = {name: _hash_source_if_present(name, source, workspace) for name, source in params.sources.items()}
    source_hashes = {
        name: current_hash or lock.get("sources", {}).get(name) for name, current_hash in current_hashes.items()
    }
    if lock.get("amendments") != hash_amendment_files(workspace):
        # Corrections and the denylist also apply to carried-over samples, so their sources' hashes must change.
        carried_sources = [
            name
            for name, current_hash in current_hashes.items()
            if not current_hash and source_hashes[name] not in (None, ABSENT_HASH)
        ]
        source_hashes |= dict.fromkeys(carried_sources, hash_carried_source(workspace))
    pending_counts = {name: count for name, count in lock.get("waiting", {}).items() if name in current_hashes}
    needs_retry = any(current_hashes[name] for name in pending_counts)
    write_sources_lock(workspace, params, source_hashes, pending_counts, needs_retry)


def write_sources_lock(
    workspace: Workspace,
    params: Params,
    source_hashes: dict[str, str | None],
    pending_counts: dict[str, int],
    needs_retry: bool = False,
) -> None:
    """Write `sources.lock.json`. `pending_counts` has each source's number of inputs with a retryable failure.

    `needs_retry` increments the key `retries`, which makes DVC rerun the build. The build also calls this function,
    with the hashes that it actually used, because it may have downloaded or skipped a source.
    """
    previous_lock = read_json(workspace.source_lock_path)
    lock: dict[str, Any] = {
        "sources": {name: source_hash or ABSENT_HASH for name, source_hash in source_hashes.items()},
        "order": " ".join(params.sources),
        "amendments": hash_amendment_files(workspace),
        "waiting": pending_counts,
        "retries": previous_lock.get("retries", 0) + int(needs_retry),
        "face_models": (
            hash_face_models(params.faces, workspace.cache_directory) or previous_lock.get("face_models") or ABSENT_HASH
        ),
        "code": {stage: hash_stage_code(stage) for stage in list_stages()},
    }
    if params.plugin_methods:
        lock["methods"] = {name: hash_method_plugin(workspace, name) for name in params.plugin_methods}
    write_json(workspace.source_lock_path, lock)


@contextmanager
def forbid_rule_changes(workspace: Workspace) -> Iterator[None]:
    """Raise AgelineError if the corrections, the denylist, a plug-in kind or the build's code changes in the block.

    A build hashes them when it ends, so DVC would record a change that the build has not applied.
    """

    def hash_rules() -> set[tuple[str, str]]:
        paths = filter(Path.is_file, _list_rule_paths(workspace))
        return {("Ageline's code", hash_stage_code("build")), *((path.name, hash_file(path)) for path in paths)}

    initial_hashes = hash_rules()
    yield
    if changes := initial_hashes ^ hash_rules():
        raise AgelineError(f"{min(changes)[0]} changed during the build. Run the build again.")


def hash_method_plugin(workspace: Workspace, name: str) -> str | None:
    location = find_method_plugins(workspace).get(name)
    return hash_plugin(location)[:16] if location else None


def hash_amendment_files(workspace: Workspace) -> str:
    """Return one hash of the corrections, the denylist, the plug-ins, and the tables and pins in `sources/`.

    The sources' hashes cover these files too, but can be computed only where the raw files are present.
    """
    paths = [
        *_list_rule_paths(workspace),
        *workspace.root.glob("sources/*.csv"),
        *workspace.root.glob("sources/*.pins.yaml"),
    ]
    contents_by_name: dict[str, str] = defaultdict(str)
    for path in filter(Path.is_file, paths):  # `sources/corrections.csv` can share its name with another of them.
        contents_by_name[path.name] += path.read_bytes().replace(b"\r\n", b"\n").hex()
    return hash_json(contents_by_name)[:16]


def hash_carried_source(workspace: Workspace) -> str:
    """Return the hash of a source that is carried over from the published shards.

    It differs from every hash of raw files, so the source is rebuilt once those are present again.
    """
    return f"carried-{hash_amendment_files(workspace)}"


def hash_source(name: str, source: Source, files: SourceFiles, workspace: Workspace) -> str:
    """Return a hash of a source's files, pins, corrections and plug-in, and of the denylist.

    Unless `files` is an archive, `collect_inputs` must have read it first.
    """
    pins_path = workspace.get_pins_path(name)
    amendments = (
        pins_path.is_file() and pins_path.read_bytes().replace(b"\r\n", b"\n").hex(),
        Corrections(workspace, name).list_canonical_rows(),
        sorted(Denylist(workspace).line_number_by_hash),
        hash_kind(source.kind, workspace),
    )
    return hash_json(files.hash_content(), *filter(None, amendments)) if any(amendments) else files.hash_content()


def _list_rule_paths(workspace: Workspace) -> list[Path]:
    return [workspace.corrections_path, workspace.denylist_path, *workspace.kinds_directory.glob("*.py")]


def _hash_source_if_present(name: str, source: Source, workspace: Workspace) -> str | None:
    get_source_kind(source.kind, workspace)  # Raises for an unknown kind, even if the source is absent.
    files = open_source_files(source.path, workspace)
    if not files:
        return None
    if not isinstance(files, ArchiveFiles):  # Which files a source uses is known only after reading it.
        collect_inputs(name, source, files, workspace)
    return hash_source(name, source, files, workspace)
