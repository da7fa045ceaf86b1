"""A copy of Ageline's source, for tests that edit it."""

import shutil

from .paths import REPOSITORY_ROOT

PACKAGES = ("cli", "datasets", "flows", "reports", "schemas", "training")


def copy_source_tree(directory):
    """Copy the packages to `directory / "ageline"` and return that path. `directory` can then be the PYTHONPATH."""
    for package in PACKAGES:
        ignore = shutil.ignore_patterns("__pycache__")
        shutil.copytree(REPOSITORY_ROOT / package, directory / "ageline" / package, ignore=ignore)
    return directory / "ageline"
