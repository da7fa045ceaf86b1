"""Loads a plug-in's class, reports its exceptions, and hashes its code."""

import inspect
import sys
import sysconfig
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from importlib.metadata import packages_distributions, version
from importlib.util import find_spec
from pathlib import Path
from types import ModuleType
from typing import Any

from ..schemas.errors import AgelineError
from ..schemas.plugins import PluginLocation
from .fingerprint import SOURCE_ROOT, list_imported_packages
from .hashing import hash_bytes, hash_json

OWN_DIRECTORIES = tuple(str(SOURCE_ROOT / name) for name in ("datasets", "schemas", "training"))


class PluginError(AgelineError):
    """An unexpected exception in the code of a plug-in."""


def load_plugin_class[T](location: PluginLocation, base_class: type[T]) -> type[T]:
    """Return the concrete subclass of `base_class` that an entry point names, or that a file defines."""
    abstract_names = " and ".join(f"`{name}`" for name in sorted(vars(base_class)["__abstractmethods__"]))
    requirement = f"subclass of {base_class.__name__} that implements {abstract_names}"
    if not isinstance(location, Path):
        plugin_class = location.load()
        if not _is_concrete_subclass(plugin_class, base_class):
            raise AgelineError(f"The entry point {location.value} is not a {requirement}.")
        return plugin_class
    module = _execute_module(location, location.read_bytes())
    classes = [
        value
        for value in vars(module).values()
        if _is_concrete_subclass(value, base_class) and value.__module__ == module.__name__
    ]
    if len(classes) != 1:
        raise AgelineError(f"{location} must define one {requirement}, but defines {len(classes)}.")
    return classes[0]


@contextmanager
def wrap_plugin_errors(description: str, is_builtin: bool = False) -> Iterator[None]:
    """Convert an exception other than AgelineError to a PluginError with the plug-in's line, unless `is_builtin`.

    `description` names the plug-in, as in `kind studio`.
    """
    try:
        yield
    except Exception as error:
        if is_builtin or isinstance(error, AgelineError):
            raise
        plugin_frames = [
            frame
            for frame in traceback.extract_tb(error.__traceback__)
            if not frame.filename.startswith(OWN_DIRECTORIES)
            and "contextlib" not in frame.filename
            and "importlib" not in frame.filename
        ]
        message = f"The {description} failed"
        if plugin_frames:
            message += f" at {plugin_frames[0].filename}, line {plugin_frames[0].lineno}"
        raise PluginError(f"{message}: {type(error).__name__}: {error}") from error


def hash_plugin(location: PluginLocation) -> str:
    """Hash a plug-in's file or package, and all that it imports: installed libraries by version, others by text."""
    if isinstance(location, Path):
        plugin_package = ""
        fingerprints = {"": [_hash_source_file(location)]}
        pending = _list_imports(location)
    else:
        plugin_package = location.module.partition(".")[0]
        fingerprints = {}
        pending = {plugin_package}
    while pending:
        package = pending.pop()
        if package == "ageline" or package in fingerprints:
            continue
        locations = _locate_package(package)
        if package != plugin_package and any(map(_is_installed, locations)):
            fingerprints[package] = sorted(map(version, packages_distributions().get(package, ())))
            continue
        paths = []
        for location in locations:
            paths += sorted(location.rglob("*.py")) if location.is_dir() else [location]
        source_paths = [path for path in paths if path.suffix == ".py"]
        fingerprints[package] = list(map(_hash_source_file, source_paths))
        pending.update(*map(_list_imports, source_paths))
    return hash_json(fingerprints)


@cache
def _execute_module(path: Path, code: bytes) -> ModuleType:
    module = ModuleType(f"ageline_{path.parent.name}_{path.stem}")
    sys.modules[module.__name__] = module
    module.__file__ = str(path)
    exec(compile(code, path, "exec"), vars(module))
    return module


def _is_concrete_subclass(value: Any, base_class: type) -> bool:
    return isinstance(value, type) and issubclass(value, base_class) and not inspect.isabstract(value)


def _hash_source_file(path: Path) -> str:
    return hash_bytes(path.read_bytes().replace(b"\r\n", b"\n"))


def _list_imports(path: Path) -> set[str]:
    try:
        return set(list_imported_packages(path))
    except SyntaxError:  # Such a file cannot be imported, so its imports never run.
        return set()


def _locate_package(package: str) -> list[Path]:
    """Return a package's directories, or a module's file. The list is empty if it cannot be imported."""
    spec = find_spec(package)
    if spec is None:
        return []
    return [Path(path) for path in spec.submodule_search_locations or [spec.origin] if path]


def _is_installed(path: Path) -> bool:
    return any(path.is_relative_to(sysconfig.get_path(name)) for name in ("purelib", "platlib"))
