"""Hashes the code of each pipeline stage, so that DVC reruns a stage only if its logic or its libraries changed."""

import ast
import sys
from collections.abc import Iterable, Iterator
from functools import cache
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path

from ..schemas.methods.registry import METHOD_NAMES, STEPS, USER_METHOD_PACKAGE
from .hashing import hash_file, hash_json
from .syntax_tree import dump_logic

# The checkout, or the installed `ageline` directory: both have the same top-level packages.
SOURCE_ROOT = Path(__file__).parent.parent
# These list every method, so hashing them would rerun all stages whenever a method is added or changed.
EXCLUDED_FILES = ("schemas/params.py", "schemas/methods/registry.py")
# For each module that reads data files, their patterns, relative to its directory.
DATA_FILE_PATTERNS = {
    "datasets/faces/insightface_backend.py": ("*/*.npy",),
    "reports/html/page.py": ("*.html", "*.css"),
}
DISTRIBUTION_NAMES = {
    "PIL": "pillow",
    "cv2": "opencv-python-headless",
    "faiss": "faiss-cpu",
    "google": "protobuf",
    "ruamel": "ruamel.yaml",
}
OPTIONAL_LIBRARIES = {"ray", "prefect_ray"}  # They only schedule work, and not every clone installs them.


def list_stages() -> list[str]:
    """Return the names of the stages that have a code hash."""
    method_stages = (f"{step}-{method}" for method in METHOD_NAMES for step in STEPS)
    user_stages = (f"{step}-{USER_METHOD_PACKAGE}" for step in ("train", "evaluate"))
    return ["build", "report", *method_stages, *user_stages, "predictions"]


def hash_stage_code(stage: str, root: Path = SOURCE_ROOT) -> str:
    """Return the code hash of a stage of `list_stages`, for the source tree at `root`."""
    step, _, method = stage.partition("-")
    if method:
        return hash_modules([f"training.{method}.{step}", f"schemas.methods.{method}"], root)
    if stage == "report":
        declarations = (f"schemas.methods.{name}" for name in (*METHOD_NAMES, USER_METHOD_PACKAGE))
        return hash_modules(["cli.report", *declarations], root, True)
    if stage == "predictions":
        return hash_modules(["cli.predictions", f"schemas.methods.{USER_METHOD_PACKAGE}"], root)
    return hash_modules([f"cli.{stage}"], root)


def hash_modules(modules: Iterable[str], root: Path = SOURCE_ROOT, include_card_text: bool = False) -> str:
    """Hash the logic, data files and library versions of `modules` and of all that they import, also lazily."""
    files: dict[Path, bytes] = {}
    pending = [root.joinpath(*module.split(".")).with_suffix(".py") for module in modules]
    while pending:
        file = pending.pop()
        if file not in files and file.relative_to(root).as_posix() not in EXCLUDED_FILES:
            files[file] = file.read_bytes()
            pending += _list_imported_files(file, files[file])
    hashes = {
        file.relative_to(root).as_posix(): _hash_logic(source, include_card_text) for file, source in files.items()
    }
    for name in hashes.keys() & DATA_FILE_PATTERNS.keys():
        for pattern in DATA_FILE_PATTERNS[name]:
            data_files = (root / name).parent.glob(pattern)
            hashes |= {file.relative_to(root).as_posix(): _hash_data_file(file) for file in data_files}
    libraries = {name for file in files for name in list_imported_packages(file)} - OPTIONAL_LIBRARIES
    return hash_json(hashes, {name: get_library_version(name) for name in libraries})[:16]


def list_imported_packages(file: Path) -> set[str]:
    """Return the top-level names of a file's absolute imports, without the standard library."""
    names = []
    for node in _list_import_statements(file.read_bytes()):
        if isinstance(node, ast.Import):
            names += [alias.name for alias in node.names]
        elif not node.level:
            names.append(node.module or "")
    return {name.partition(".")[0] for name in names} - sys.stdlib_module_names


@cache
def get_library_version(package: str) -> str | None:
    """Return the version without a build tag such as `+cpu`, so that clones with other PyTorch builds agree."""
    try:
        return version(DISTRIBUTION_NAMES.get(package, package)).split("+")[0]
    except PackageNotFoundError:
        return None


@cache
def _hash_logic(source: bytes, include_card_text: bool) -> str:
    return hash_json(dump_logic(source, include_card_text))


def _hash_data_file(file: Path) -> str:
    """Text is read with universal newlines, so that a Windows checkout agrees."""
    return hash_file(file) if file.suffix == ".npy" else hash_json(file.read_text(encoding="utf-8"))


@cache
def _list_import_statements(source: bytes) -> list[ast.Import | ast.ImportFrom]:
    return [node for node in ast.walk(ast.parse(source)) if isinstance(node, ast.Import | ast.ImportFrom)]


@cache
def _list_imported_files(file: Path, source: bytes) -> list[Path]:
    """Return the files that `file`, whose content is `source`, imports relatively."""
    paths = _iter_relative_import_paths(file, source)
    candidates = ((path.with_suffix(".py"), path / "__init__.py") for path in paths)
    return [candidate for pair in candidates for candidate in pair if candidate.is_file()]


def _iter_relative_import_paths(file: Path, source: bytes) -> Iterator[Path]:
    for node in _list_import_statements(source):
        if isinstance(node, ast.ImportFrom) and node.level:
            target = file.parents[node.level - 1].joinpath(*(node.module or "").split("."))
            yield target
            yield from (target / alias.name for alias in node.names)
