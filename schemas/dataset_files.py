"""Schemas of the files in `data/dataset`: the manifest, the rejects, each modality's shard index and the provenance."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import fields
from pathlib import Path
from typing import Any

import pyarrow as pa
from pydantic import BaseModel, Field, ValidationError

from .build_settings import CropSettings
from .errors import AgelineError
from .reasons import RejectRecord
from .record import MANIFEST_COLUMN_NAMES, MANIFEST_COLUMNS, Split

SHARD_FORMAT_VERSION = 1
PROVENANCE_FILE = "provenance.json"

_ARROW_TYPES = {str: pa.string(), int: pa.int64(), float: pa.float64(), list[float]: pa.list_(pa.float64())}

MANIFEST_SCHEMA = pa.schema([(column.name, _ARROW_TYPES[column.type]) for column in MANIFEST_COLUMNS])
REJECTS_SCHEMA = pa.schema([(field.name, pa.string()) for field in fields(RejectRecord) if field.compare])


class ShardMetadata(BaseModel):
    """One shard's entry in a `ShardIndex`."""

    path: str
    """The tar file's path, relative to `data/dataset`."""
    source: str
    split: Split
    samples: int
    bytes: int
    sha256: str
    content: str
    """A hash of the shard's records and crops. The shard is rewritten only if it changes."""

    @property
    def modality(self) -> str:
        return self.path.split("/")[0]


class ShardIndex(BaseModel):
    """The contents of `data/dataset/<modality>/index.json`."""

    format_version: int = SHARD_FORMAT_VERSION
    crop: CropSettings
    shards: list[ShardMetadata]


class SourceProvenance(BaseModel):
    """What a later build needs to know about how one source was built."""

    settings: dict[str, str] = Field(default_factory=dict)
    """A hash of each setting that can be applied only to the raw files, by its key in `params.yaml`."""
    corrections: dict[str, str] = Field(default_factory=dict)
    """A hash of each corrected value, by a hash of its target and column."""
    unused_corrections: list[str] = Field(default_factory=list)
    """The keys of `corrections` whose inputs are on the denylist, and whose rows may therefore be deleted."""
    salt: str = ""
    """The salt of the hashes under `metrics/`. It is not in Git, so readers of the repository cannot test a name."""


class Provenance(BaseModel):
    """The contents of `data/dataset/provenance.json`."""

    sources: dict[str, SourceProvenance] = Field(default_factory=dict)


def create_record_table(rows: Sequence[Mapping[str, Any]]) -> pa.Table:
    """Return manifest rows as a table with MANIFEST_SCHEMA, followed by their extra columns in alphabetical order."""
    extra_names = sorted(set().union(*rows) - MANIFEST_COLUMN_NAMES)
    table = pa.Table.from_pylist(rows, MANIFEST_SCHEMA)
    for name in extra_names:
        table = table.append_column(name, pa.array([row.get(name) for row in rows]))
    return table


def concatenate_record_tables(tables: Iterable[pa.Table]) -> pa.Table:
    """Concatenate `tables`, with nulls for the columns that some of them, or those of an earlier release, lack."""
    return pa.concat_tables([MANIFEST_SCHEMA.empty_table(), *tables], promote_options="default")


def get_index_path(dataset_directory: Path, modality: str) -> Path:
    return dataset_directory / modality / "index.json"


def load_index(dataset_directory: Path, modality: str) -> ShardIndex:
    """Return the shard index of `modality`. Raise AgelineError if it is missing, damaged or of a newer format."""
    path = get_index_path(dataset_directory, modality)
    try:
        index = ShardIndex.model_validate_json(path.read_bytes())
    except FileNotFoundError:
        raise AgelineError(
            f"There is no finished data set in {dataset_directory}. Run `dvc repro`, or `dvc pull`."
        ) from None
    except ValidationError as error:
        raise AgelineError(f"{path} is damaged, or comes from a newer Ageline. Run `ageline build`.") from error
    if index.format_version > SHARD_FORMAT_VERSION:
        raise AgelineError(f"{path} has format version {index.format_version}, which needs a newer Ageline.")
    return index


def load_provenance(dataset_directory: Path) -> Provenance:
    """Return the data set's provenance, or an empty one if its file is missing or invalid."""
    try:
        return Provenance.model_validate_json((dataset_directory / PROVENANCE_FILE).read_bytes())
    except FileNotFoundError, ValidationError:
        return Provenance()
