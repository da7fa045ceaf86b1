"""Resolves the kind names in `params.yaml` to built-in, workspace and entry-point classes."""

from ...schemas.config import format_unknown_value_error
from ...schemas.errors import AgelineError
from ...schemas.plugins import PluginLocation, find_kind_plugins
from ...schemas.workspace import Workspace
from ..plugins import hash_plugin, load_plugin_class, wrap_plugin_errors
from . import face_datasets
from .base import Kind
from .interviews import InterviewsKind
from .parquet import ParquetKind
from .pattern import Pattern
from .photos import PhotosKind
from .summary_datasets import Eccv16, Summe, Tvsum
from .table import Table
from .urls import UrlListKind
from .webdataset import WebdatasetKind

# `ageline add` selects the first kind that fits. So published tables precede generic ones, and kinds that read labels
# from files precede those that read them from paths.
BUILTIN_KINDS: dict[str, type[Kind]] = {
    "adience": face_datasets.Adience,
    "appa_real": face_datasets.AppaReal,
    "fairface": face_datasets.Fairface,
    "imdb_wiki": face_datasets.ImdbWiki,
    "megaage": face_datasets.Megaage,
    "morph": face_datasets.Morph,
    "tvsum": Tvsum,
    "summe": Summe,
    "eccv16": Eccv16,
    "parquet": ParquetKind,
    "interviews": InterviewsKind,
    "webdataset": WebdatasetKind,
    "urls": UrlListKind,
    "table": Table,
    "afad": face_datasets.Afad,
    "agedb": face_datasets.Agedb,
    "agfw": face_datasets.Agfw,
    "all_age_faces": face_datasets.AllAgeFaces,
    "fgnet": face_datasets.Fgnet,
    "utkface": face_datasets.Utkface,
    "cacd": face_datasets.Cacd,
    "cacd_vs": face_datasets.CacdVs,
    "pattern": Pattern,
    "photos": PhotosKind,
}


def list_source_kinds(workspace: Workspace) -> list[str]:
    """Return the names of all kinds: the workspace's first, then those of entry points, then the built-in ones."""
    return list(dict.fromkeys([*find_kind_plugins(workspace), *BUILTIN_KINDS]))


def get_source_kind(kind_name: str, workspace: Workspace) -> type[Kind]:
    """Return the class of the kind `kind_name`."""
    location = _locate_plugin(kind_name, workspace)
    if location:
        with wrap_plugin_errors(f"kind {kind_name}"):
            return load_plugin_class(location, Kind)
    if kind_name in BUILTIN_KINDS:
        return BUILTIN_KINDS[kind_name]
    detail = format_unknown_value_error("kind", kind_name, sorted(list_source_kinds(workspace)))
    raise AgelineError(f"There is an {detail}")


def hash_kind(kind_name: str, workspace: Workspace) -> str | None:
    """Return the hash of a plug-in kind's code, or None for a built-in kind, which the build's fingerprint covers."""
    location = _locate_plugin(kind_name, workspace)
    return hash_plugin(location) if location else None


def _locate_plugin(kind_name: str, workspace: Workspace) -> PluginLocation | None:
    """A plug-in takes precedence over a built-in kind of the same name, so that no later release can shadow it."""
    return find_kind_plugins(workspace).get(kind_name)
