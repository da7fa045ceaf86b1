"""Loads the committed decisions from the input index, and records the settings under which they hold.

It also reads DVC's files, without importing DVC, to determine whether the committed shards can be restored.
"""

import configparser
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML

from ...schemas.build_settings import CleanSettings
from ...schemas.config import read_yaml
from ...schemas.errors import AgelineError
from ...schemas.params import Params
from ...schemas.reasons import Reason
from ...schemas.record import Record
from ...schemas.workspace import Workspace
from ..cleaning.splits import CommittedDecisions, SplitAssignment
from ..faces.quality import QUALITY_REASONS
from ..file_io import read_json, write_json
from ..hashing import hash_sample_key
from .input_index import InputStatus, list_input_index_files, read_input_index
from .lineage import ManifestIndex
from .publish import read_published_folds


def list_dvc_remotes(workspace: Workspace) -> list[str]:
    """Return the names of the remotes in `.dvc/config` and `.dvc/config.local`."""
    config = configparser.ConfigParser(strict=False, interpolation=None)
    with suppress(configparser.Error):
        config.read([workspace.root / ".dvc" / name for name in ("config", "config.local")], encoding="utf-8")
    return [section.split('"')[1] for section in config.sections() if 'remote "' in section]


def read_dvc_lock_build_stage(workspace: Workspace) -> dict[str, Any]:
    """Return the entry of the stage `build` in `dvc.lock`, or an empty dictionary if there is none."""
    with suppress(OSError, AgelineError, LookupError, TypeError):
        return read_yaml(workspace.root / "dvc.lock", YAML(typ="safe"))["stages"]["build"]
    return {}


def is_dataset_stored(workspace: Workspace) -> bool:
    """Return whether `dvc pull` or `dvc checkout` could restore the data set that `dvc.lock` names."""
    for output in read_dvc_lock_build_stage(workspace).get("outs", ()):
        if output["path"] == "data/dataset":
            cache_path = workspace.main_root / ".dvc/cache/files/md5" / output["md5"][:2] / output["md5"][2:]
            return cache_path.is_file() or bool(list_dvc_remotes(workspace))
    return False


def load_committed_decisions(workspace: Workspace, params: Params) -> CommittedDecisions:
    """Return the committed splits, folds and quality decisions whose settings are unchanged in `params`."""
    recorded_settings = read_json(_get_decision_settings_path(workspace))
    if not recorded_settings:  # A workspace of Ageline 0.4 has them only in dvc.lock.
        recorded_settings = read_dvc_lock_build_stage(workspace).get("params", {}).get("params.yaml", {})
    split_settings = params.split.model_dump()
    recorded_split_settings = split_settings | recorded_settings.get("split", {})
    changed_names = {name for name in split_settings if recorded_split_settings[name] != split_settings[name]}
    keeps_split = changed_names.isdisjoint(("seed", "val", "test"))
    keeps_fold = changed_names.isdisjoint(("seed", "folds"))
    keeps_quality = CleanSettings().model_dump() | recorded_settings.get("clean", {}) == params.clean.model_dump()
    recorded_source_splits = recorded_settings.get("source_splits", {})
    resplit_sources = {
        name
        for name, source in params.sources.items()
        if source.split != recorded_source_splits.get(name, source.split)
    }
    entries = [
        (source, entry)
        for source in params.sources
        for entry in read_source_input_index(workspace, source)
        if entry.key
    ]
    has_folds = all(entry.fold for _, entry in entries if entry.is_kept)
    published_folds = {} if has_folds else read_published_folds(workspace.dataset_directory)
    decisions = CommittedDecisions()
    for source, entry in entries:
        if entry.is_kept:
            fold = int(entry.fold) if entry.fold else published_folds.get(entry.key)
            split: Any = entry.status if keeps_split and source not in resplit_sources else None
            decisions.assignments[entry.key] = SplitAssignment(split, fold if keeps_fold else None)
        if keeps_quality and (entry.is_kept or entry.status in QUALITY_REASONS):
            decisions.passed_quality[entry.key] = entry.is_kept
    return decisions


def read_source_input_index(workspace: Workspace, source_name: str) -> list[InputStatus]:
    """Return the input index of `source_name`, which is empty if that source has not been built."""
    path = list_input_index_files(workspace).get(source_name)
    try:
        return read_input_index(path) if path else []
    except ValueError as error:
        raise AgelineError(
            f"{path}, which holds the committed splits, is damaged, possibly by a merge conflict. Restore either "
            "version with `git checkout`, or delete the file to reassign this source's splits."
        ) from error


def check_shards_pulled(workspace: Workspace, source_name: str, selected_samples: Iterable[Record] = ()) -> None:
    """Raise if a source with unavailable inputs would lose committed samples that DVC could restore.

    Those are the samples in neither `selected_samples` nor the local shards, which may belong to another commit.
    """
    input_index = read_source_input_index(workspace, source_name)
    if not input_index or not is_dataset_stored(workspace):
        return
    manifest_index = ManifestIndex(workspace.dataset_directory)
    available_keys = {
        hash_sample_key(sample.key or "", sample.sha256 or "")
        for sample in (*manifest_index.kept_entries, *selected_samples)
        if sample.source == source_name
    }
    missing_count = sum(entry.is_kept and entry.key not in available_keys for entry in input_index)
    # `forget` updates the shards immediately, but the input index only at the next build.
    forgotten_count = sum(
        entry.source == source_name and entry.reason == Reason.FORGOTTEN for entry in manifest_index.rejected_entries
    )
    forgotten_count -= sum(entry.status == Reason.FORGOTTEN for entry in input_index)
    if missing_count > max(forgotten_count, 0):
        raise AgelineError(
            f"Source {source_name} has {missing_count:,} committed samples with neither raw files nor shards in this "
            "workspace. Run `dvc pull` or `dvc checkout`, or remove the source from params.yaml."
        )


def write_decision_settings(workspace: Workspace, params: Params, samples: Iterable[Record]) -> None:
    """Record the settings of the input index. Call this after `write_input_index`.

    The `split` of each source with a fixed split is recorded too: if it changes, that source's splits are not kept.
    """
    fixed_sources = {sample.source for sample in samples if sample.split_basis == "fixed"}
    source_splits = {name: source.split for name, source in params.sources.items() if name in fixed_sources}
    settings = {"split": params.split.model_dump(), "clean": params.clean.model_dump(), "source_splits": source_splits}
    write_json(_get_decision_settings_path(workspace), settings)


def _get_decision_settings_path(workspace: Workspace) -> Path:
    return workspace.get_detail_directory("dataset") / "settings.json"
