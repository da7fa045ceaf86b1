"""Reads the data set information that the report and the cards show: published tables and source attributions."""

from pathlib import Path
from typing import NamedTuple

import pandas as pd
import pyarrow as pa

from ..datasets.hashing import hash_sample_key
from ..datasets.sources.base import About
from ..datasets.sources.registry import get_source_kind
from ..schemas.dataset_files import load_index
from ..schemas.errors import AgelineError
from ..schemas.params import Params
from ..schemas.workspace import Workspace

REPORT_MANIFEST_COLUMNS = [
    *("key", "source", "origin", "modality", "shard", "split", "fold", "group", "sha256"),
    *("age", "age_min", "age_max", "age_basis", "gender", "population", "fps"),
]


class SourceAttribution(NamedTuple):
    title: str
    terms: str
    citation: str
    homepage_url: str


def read_report_manifest(dataset_directory: Path) -> pd.DataFrame:
    """Return the manifest's REPORT_MANIFEST_COLUMNS and two derived columns.

    `years` is the age, or the midpoint of its range. `hashed_key` identifies the sample in `metrics/`.
    """
    load_index(dataset_directory, "faces")  # Raises if the data set is missing or has an unsupported format.
    manifest = read_parquet_dataframe(dataset_directory / "manifest.parquet", REPORT_MANIFEST_COLUMNS)
    years = manifest["age"].fillna((manifest["age_min"] + manifest["age_max"]) / 2)
    hashed_keys = list(map(hash_sample_key, manifest["key"], manifest["sha256"], strict=True))
    return manifest.assign(years=years.where(manifest["age_basis"] != "unknown"), hashed_key=hashed_keys)


def read_parquet_dataframe(path: Path, columns: list[str] | None = None) -> pd.DataFrame:
    try:
        return pd.read_parquet(path, columns=columns)
    except (OSError, pa.ArrowException) as error:
        raise AgelineError(f"{path} is missing or damaged. Run `dvc checkout` or `dvc repro`.") from error


def get_source_attributions(
    workspace: Workspace, params: Params, source_names: list[str]
) -> dict[str, SourceAttribution]:
    """Return the attribution of each of `source_names` that is in `params.sources`.

    A source's `terms` and `citation` override those of its kind. Its `path` is omitted: it may contain a password.
    """
    attributions = {}
    for name in source_names:
        if name in params.sources:
            source = params.sources[name]
            dataset_info = get_source_kind(source.kind, workspace).about or About(name, "", "")
            terms = source.terms or dataset_info.terms or "Not stated"
            citation = source.citation or dataset_info.citation
            attributions[name] = SourceAttribution(dataset_info.title, terms, citation, dataset_info.home or "")
    return attributions
