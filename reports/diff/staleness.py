"""Finds the stale stages of a revision, as `dvc status` does, but without DVC or the data."""

import hashlib
import json
import posixpath
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ...datasets.file_io import read_json
from ...datasets.fingerprint import SOURCE_ROOT, hash_stage_code
from ...datasets.scan import hash_amendment_files, hash_method_plugin
from ...schemas.methods.base import get_nested_value
from .revision import Revision

CHECKED_STAGE_PREFIXES = ("build", "train-", "evaluate-", "predictions@")


def find_stale_stages(revision: Revision) -> dict[str, list[str]]:
    """Return the causes, by stage name, for which the metrics of `revision` do not match its code, settings or data."""
    stages = revision.load_yaml("dvc.yaml").get("stages") or {}
    if not stages and revision.locked_stages:
        return {"all": ["dvc.yaml has no stages"]}
    stages |= _expand_prediction_stages(revision, stages)
    output_checksums = {
        output["path"]: output.get("md5")
        for stage in revision.locked_stages.values()
        for output in stage.get("outs", ())
    }
    index_checksums = read_json(revision.workspace.get_detail_directory("dataset") / "indexes.json")
    for modality, checksum in index_checksums.items():
        output_checksums[f"data/dataset/{modality}/index.json"] = checksum
    for path in _get_prediction_paths(revision).values():  # The file is absent in a commit, and may be in a clone.
        if (revision.workspace.root / path).is_file():
            with (revision.workspace.root / path).open("rb") as file:
                output_checksums[path] = hashlib.file_digest(file, "md5").hexdigest()
    causes_by_stage = {
        name: list(_iter_staleness_causes(revision, name, stages[name], output_checksums))
        for name in stages
        if name.startswith(CHECKED_STAGE_PREFIXES)
    }
    return {name: causes for name, causes in causes_by_stage.items() if causes}


def _get_prediction_paths(revision: Revision) -> dict[str, str]:
    """Return the path of each declared table of predictions as `dvc.lock` spells it, by name."""
    paths = revision.params.get("predictions")
    return {str(name): posixpath.normpath(str(path)) for name, path in paths.items()} if isinstance(paths, dict) else {}


def _expand_prediction_stages(revision: Revision, stages: dict[str, Any]) -> dict[str, Any]:
    """Return the stage that DVC generates for each declared table of predictions."""
    template = json.dumps(stages.get("predictions", {}).get("do", {}))
    return {
        f"predictions@{name}": json.loads(
            template.replace("${key}", json.dumps(name)[1:-1]).replace("${item}", json.dumps(path)[1:-1])
        )
        for name, path in _get_prediction_paths(revision).items()
    }


def _iter_staleness_causes(
    revision: Revision, stage_name: str, stage: dict[str, Any], output_checksums: dict[str, str]
) -> Iterator[str]:
    locked_stage = revision.locked_stages.get(stage_name)
    if not locked_stage:
        yield "it has not run"
        return
    locked_paths = {dependency["path"] for dependency in locked_stage.get("deps", ())}
    if (stage.get("cmd"), {*stage.get("deps", ())}) != (locked_stage.get("cmd"), locked_paths):
        yield "its command or dependencies changed"
    source_lock = read_json(revision.workspace.source_lock_path)
    locked_params = locked_stage.get("params", {})
    for entry in stage.get("params", ()):
        keys_by_file = entry if isinstance(entry, dict) else {"params.yaml": [entry]}
        for file_name, keys in keys_by_file.items():
            for key in keys or ():
                locked_value = locked_params.get(file_name, {}).get(key)
                if key.startswith("code."):
                    if locked_value != _hash_revision_stage_code(revision, key.removeprefix("code.")):
                        yield "its code changed"
                elif key.startswith("methods."):
                    if locked_value != hash_method_plugin(revision.workspace, key.removeprefix("methods.")):
                        yield "its plug-in changed"
                elif file_name == "params.yaml":
                    if locked_value != get_nested_value(revision.params, key):
                        yield f"the setting {key} changed"
                elif file_name == revision.workspace.source_lock_path.name:
                    current_value = get_nested_value(source_lock, key)
                    if locked_value != current_value:
                        yield f"{key} changed in {file_name}"
    if stage_name == "build" and source_lock.get("amendments") != hash_amendment_files(revision.workspace):
        yield "corrections.csv, forgotten.txt, sources/ or kinds/ changed"
    if stage_name == "build" and source_lock.get("order") != " ".join(revision.params.get("sources") or ()):
        yield "the list of sources changed"
    for dependency in locked_stage.get("deps", ()):
        if dependency["path"] in output_checksums and output_checksums[dependency["path"]] != dependency.get("md5"):
            yield f"{dependency['path']} changed"
    for output in locked_stage.get("outs", ()):
        is_score = output["path"].startswith("metrics/") and not output["path"].endswith("-curves")
        if is_score and _compute_dvc_checksum(revision.workspace.root / output["path"]) != output.get("md5"):
            yield f"{output['path']} is not the version recorded in dvc.lock"


def _hash_revision_stage_code(revision: Revision, stage_name: str) -> str | None:
    """Hash the stage's code: from `revision` in Ageline's own repository, and otherwise from the installed package."""
    root = revision.workspace.root
    try:
        return hash_stage_code(stage_name, root if (root / "datasets/fingerprint.py").is_file() else SOURCE_ROOT)
    except KeyError, FileNotFoundError, SyntaxError:
        return None


def _compute_dvc_checksum(path: Path) -> str | None:
    """Return the checksum that `dvc.lock` has for `path`. CRLF is read as LF, since Git may convert line endings."""
    if path.is_dir():
        names = sorted(file.relative_to(path).as_posix() for file in path.rglob("*") if file.is_file())
        listing = json.dumps([{"md5": _compute_dvc_checksum(path / name), "relpath": name} for name in names])
        return hashlib.md5(listing.encode(), usedforsecurity=False).hexdigest() + ".dir"
    if not path.is_file():
        return None
    return hashlib.md5(path.read_bytes().replace(b"\r\n", b"\n"), usedforsecurity=False).hexdigest()
