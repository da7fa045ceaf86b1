"""Writes `params.yaml` with each setting's description as a comment, and adds entries to an existing one."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ..schemas.config import BaseSettings, format_yaml
from ..schemas.methods.registry import METHOD_NAMES
from ..schemas.params import Params
from ..schemas.sources import Source
from .yaml_editor import KeyPath, YamlEditor, format_key_path


def format_params_yaml(params: Params) -> str:
    """Return `params` as YAML with every setting in use, since DVC tracks and overrides only those in the file."""
    sources = {name: source.model_dump(exclude_defaults=True) for name, source in params.sources.items()}
    sources_text = f"# {Params.model_fields['sources'].description}\n{format_yaml({'sources': sources})}"
    keys = [key for key in Params.model_fields if key != "sources" and key not in _list_unused_sections(params)]
    return "\n".join([sources_text, *(_format_setting(params, key) for key in keys)])


def add_source_to_params(path: Path, name: str, source: Source) -> None:
    editor = YamlEditor(path)
    entry = {name: source.model_dump(exclude_defaults=True)}
    if "sources" in (editor.document or {}):
        editor.append(("sources",), entry)
    else:
        editor.append((), {"sources": entry})
    editor.save()


def add_missing_settings(editor: YamlEditor, params: Params) -> list[str]:
    """Add each setting of `params` that is in use and that the file lacks. Return their dotted keys."""
    added_keys = []
    for key_path, section, key in list(_iter_missing_settings((), params, editor.document or {})):
        if (*key_path, key)[0] in _list_unused_sections(params):
            continue
        block_text = _format_setting(section, key)
        if not key_path:  # A blank line separates top-level settings.
            block_text = "\n" + block_text
        editor.append(key_path, {key: _to_json_value(section, key)}, block_text)
        added_keys.append(format_key_path((*key_path, key)))
    return added_keys


def remove_unused_sections(editor: YamlEditor, params: Params) -> list[str]:
    """Remove each deselected method's section, unless it has a value of the user's own. Return their keys."""
    unused_keys = (key for key in _list_unused_sections(params) if key in (editor.document or {}))
    removed_keys = [key for key in unused_keys if getattr(params, key) == Params.model_fields[key].default]
    for key in removed_keys:
        editor.remove((key,))
    return removed_keys


def _list_unused_sections(params: Params) -> list[str]:
    unused_methods = [name for name in METHOD_NAMES if name not in params.methods]
    return [*unused_methods, "studies"] if len(unused_methods) == len(METHOD_NAMES) else unused_methods


def _to_json_value(section: BaseSettings, key: str) -> Any:
    return section.model_dump(mode="json", include={key})[key]


def _iter_missing_settings(
    key_path: KeyPath, section: BaseSettings, file_values: Any
) -> Iterator[tuple[KeyPath, BaseSettings, str]]:
    for key, value in section:
        if key not in file_values:
            yield key_path, section, key
        elif isinstance(value, BaseSettings):
            yield from _iter_missing_settings((*key_path, key), value, file_values[key] or {})


def _format_setting(section: BaseSettings, key: str) -> str:
    """Return the lines of one setting, or of a nested section."""
    value = getattr(section, key)
    json_value = _to_json_value(section, key)
    lines = []
    if isinstance(value, BaseSettings):
        lines = [line for inner_key, _ in value for line in _format_setting(value, inner_key).splitlines()]
    elif isinstance(value, dict):
        lines = [f"{name}: {json.dumps(entry)}" for name, entry in json_value.items()]
    is_plain_text = isinstance(json_value, str) and format_yaml({"key": json_value}) == f"key: {json_value}\n"
    key_line = f"{key}:" if lines else f"{key}: {json_value if is_plain_text else json.dumps(json_value)}"
    field = type(section).model_fields.get(key)
    description = " ".join((field.description or "").split()) if field else "A method of your own."
    return "\n  ".join([f"{key_line}  # {description}" if description else key_line, *lines]) + "\n"
