"""Finds plug-ins by name, without importing them: source kinds and methods."""

import sys
from functools import cache
from importlib.metadata import EntryPoint, EntryPoints, entry_points
from pathlib import Path

from .workspace import Workspace

PluginLocation = Path | EntryPoint


def find_kind_plugins(workspace: Workspace) -> dict[str, PluginLocation]:
    return _find_plugins(workspace.kinds_directory, "ageline.kinds")


def find_method_plugins(workspace: Workspace) -> dict[str, PluginLocation]:
    return _find_plugins(workspace.methods_directory, "ageline.methods")


def _find_plugins(directory: Path, entry_point_group: str) -> dict[str, PluginLocation]:
    """Return the files in `directory`, and then the entry points that none of them shadows, by lowercase name."""
    paths = (path for path in sorted(directory.glob("[!._]*.py")) if not path.name.startswith("test_"))
    plugins: dict[str, PluginLocation] = {path.stem.lower(): path for path in paths}
    for entry_point in _list_entry_points(tuple(sys.path)).select(group=entry_point_group):
        plugins.setdefault(entry_point.name.lower(), entry_point)
    return plugins


@cache
def _list_entry_points(_search_path: tuple[str, ...]) -> EntryPoints:
    """Read every installed package's metadata once. `_search_path` is `sys.path`, as the cache key."""
    return entry_points()
