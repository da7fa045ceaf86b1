"""Converts the paths that users type to the form in which `params.yaml` stores them."""

import os
from pathlib import Path

from ..schemas.workspace import Workspace


def to_workspace_path(path: str, workspace: Workspace) -> str:
    """Convert a `path` relative to the current directory into one relative to the workspace root.

    URLs and absolute paths are returned unchanged.
    """
    if "://" in path or Path(path).expanduser().is_absolute():
        return path
    return Path(os.path.relpath(path, workspace.root)).as_posix()
