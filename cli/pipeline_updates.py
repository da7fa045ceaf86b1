"""Updates an existing `dvc.yaml`: adds the entries that it lacks, and removes those of deselected methods."""

import re
from collections.abc import Collection, Iterator
from typing import Any

from ..schemas.config import format_yaml
from ..schemas.errors import AgelineError
from ..schemas.methods.registry import STEPS, get_method
from ..schemas.params import Params
from ..schemas.workspace import Workspace
from .pipeline_files import PREDICTIONS_STAGE
from .yaml_editor import KeyPath, YamlEditor, format_key_path

# The lists that have entries for each method, in either pipeline file.
METHOD_LIST_PATHS = (
    ("plots",),
    *(("stages", "report", key) for key in ("deps", "outs")),
    *(("stages", name, "foreach") for name in ("seeds", "cross-dataset")),
)


def check_method_stages(workspace: Workspace, params: Params) -> None:
    """Raise AgelineError if `dvc repro` would ignore the settings `methods` or `predictions`."""
    stages = _get_stages(YamlEditor(workspace.root / "dvc.yaml"))
    staged_methods = set(_find_method_stages(stages).values())
    differences = sorted(staged_methods.difference(params.methods))
    if "methods" in params.model_fields_set:
        differences += [name for name in params.methods if f"train-{name}" not in stages]
    if PREDICTIONS_STAGE not in stages:
        differences += params.predictions
    if stages and differences:
        raise AgelineError(
            f"dvc.yaml and params.yaml disagree on whether to run {', '.join(differences)}. Run `ageline upgrade`, "
            "which updates the stages to match `methods` and `predictions`."
        )


def remove_method_entries(editor: YamlEditor, deselected_methods: Collection[str]) -> list[str]:
    """Remove the stages, dependencies and plots of `deselected_methods`, and return their names."""
    removed_names = []
    for stage_name, method in _find_method_stages(_get_stages(editor)).items():
        if method in deselected_methods:
            editor.remove(("stages", stage_name))
            removed_names.append(f"stages.{stage_name}")
    for key_path in METHOD_LIST_PATHS:
        entries = editor.get_value(key_path)
        for index in reversed(range(len(entries) if isinstance(entries, list) else 0)):
            entry_name = _get_entry_name(entries[index])
            if any(_belongs_to_method(entry_name, method) for method in deselected_methods):
                editor.remove((*key_path, index))
                removed_names.append(format_key_path((*key_path, entry_name)))
    return removed_names


def list_staged_methods(editor: YamlEditor) -> list[str]:
    return list(dict.fromkeys(_find_method_stages(_get_stages(editor)).values()))


def add_missing_entries(editor: YamlEditor, pipeline: dict[str, Any]) -> list[str]:
    """Add what the file lacks of `pipeline`, and return the names of those entries. No existing value changes."""
    added_names = []
    if editor.document is None:
        editor.append((), {"stages": {}})
    for key_path, entry in list(_iter_missing_entries((), editor.document, pipeline)):
        has_blank_line = key_path in ((), ("stages",))
        editor.append(key_path, entry, "\n" * has_blank_line + format_yaml(entry))
        added_names.append(
            format_key_path((*key_path, _get_entry_name(entry if isinstance(entry, dict) else entry[0])))
        )
    return added_names


def _iter_missing_entries(key_path: KeyPath, current: Any, expected: Any) -> Iterator[tuple[KeyPath, Any]]:
    if current is None and len(key_path) == 1:
        current = type(expected)()
    if isinstance(current, dict) and isinstance(expected, dict):
        for key, value in expected.items():
            if key in current:
                yield from _iter_missing_entries((*key_path, key), current[key], value)
            else:
                yield key_path, {key: value}
    elif isinstance(current, list) and isinstance(expected, list):
        indices = {_get_entry_name(entry): index for index, entry in enumerate(current)}
        for entry in expected:
            index = indices.get(_get_entry_name(entry))
            if index is None:
                yield key_path, [entry]
            else:
                yield from _iter_missing_entries((*key_path, index), current[index], entry)


def _get_entry_name(entry: Any) -> str:
    """A DVC list holds paths, or mappings from one path to its options."""
    return str(next(iter(entry), "") if isinstance(entry, dict) else entry)


def _get_stages(editor: YamlEditor) -> dict[str, Any]:
    stages = editor.get_value(("stages",))
    return stages if isinstance(stages, dict) else {}


def _find_method_stages(stages: dict[str, Any]) -> dict[str, str]:
    """Return the method of each stage that has the name and the command of a generated one, by stage name."""
    methods_by_stage = {}
    for stage_name, stage in stages.items():
        command = stage.get("cmd") if isinstance(stage, dict) else ""
        match = re.search(rf"\bageline ({'|'.join(STEPS)}) ([\w-]+)", str(command))
        if match and stage_name == (match[2] if match[1] == "study" else f"{match[1]}-{match[2]}"):
            methods_by_stage[stage_name] = match[2]
    return methods_by_stage


def _belongs_to_method(entry_name: str, method: str) -> bool:
    is_own_path = re.fullmatch(rf"(models|metrics/detail)/{method}(\.md|(-curves)?(/.*)?)", entry_name)
    return bool(is_own_path) or entry_name in (method, *get_method(method).evaluate.outputs)
