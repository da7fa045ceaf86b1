"""Imports run only from higher layers to lower ones, as docs/developing.md describes."""

import ast

import pytest

from support.paths import REPOSITORY_ROOT

ALLOWED_IMPORTS = {
    "schemas": set(),
    "datasets": {"schemas"},
    "flows": {"schemas", "datasets"},
    "training": {"schemas", "datasets"},
    "reports": {"schemas", "datasets", "training"},
    "cli": {"schemas", "datasets", "flows", "training", "reports"},
}
# From the lowest to the highest.
DATASET_LAYERS = [
    *("hashing", "file_io", "file_types", "person_names", "hardware", "process_settings", "progress"),
    *(
        "syntax_tree",
        "fingerprint",
        "plugins",
        "cache",
        "image",
        "storage",
        "tables",
        "download",
        "faces",
        "video",
        "clips",
    ),
    *("shards", "summaries", "overrides", "sources", "cleaning", "publishing", "acquisition", "erasure"),
    *("scan", "demo"),
]


def iter_imports(package):
    """Yield the path components of each importing module in `package`, and of the module that it imports."""
    for path in (REPOSITORY_ROOT / package).rglob("*.py"):
        importer = path.relative_to(REPOSITORY_ROOT).with_suffix("").parts
        for node in ast.walk(ast.parse(path.read_bytes())):
            if isinstance(node, ast.ImportFrom) and node.level:
                base = (*importer[: -node.level], *(node.module.split(".") if node.module else ()))
                yield from ((importer, (*base, alias.name)) for alias in node.names)


@pytest.mark.parametrize("package", ALLOWED_IMPORTS)
def test_package_imports_only_lower_packages(package):
    assert {imported[0] for _, imported in iter_imports(package)} - {package} <= ALLOWED_IMPORTS[package]


def test_dataset_modules_import_only_lower_layers():
    upward_imports = [
        (importer, imported)
        for importer, imported in iter_imports("datasets")
        if imported[0] == "datasets" and DATASET_LAYERS.index(imported[1]) > DATASET_LAYERS.index(importer[1])
    ]
    assert upward_imports == []
