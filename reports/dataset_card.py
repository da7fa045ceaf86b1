"""Writes the data set cards beside the shards: `README.md` for Hugging Face, and `croissant.json`."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any, get_args

import pyarrow as pa
import pyarrow.parquet as pq

from ..datasets.file_io import write_bytes, write_json
from ..datasets.hashing import hash_file, hash_json
from ..datasets.publishing.publish import read_published_shards
from ..schemas.config import format_yaml
from ..schemas.dataset_files import REJECTS_SCHEMA, ShardMetadata
from ..schemas.params import Params
from ..schemas.record import MANIFEST_COLUMN_NAMES, MANIFEST_COLUMNS, Split
from ..schemas.workspace import Workspace
from . import markdown
from .dataset_info import SourceAttribution, get_source_attributions

CROISSANT_DATA_TYPES = {str: "sc:Text", int: "sc:Integer", float: "sc:Float"}
CROISSANT_TERMS = (
    "citeAs column equivalentProperty extract field fileProperty fileObject fileSet format includes isLiveDataset "
    "jsonPath key md5 parentField path recordSet references regex repeated replace samplingRate separator source "
    "subField transform"
)
CROISSANT_CONTEXT = {
    "@language": "en",
    "@vocab": "https://schema.org/",
    "sc": "https://schema.org/",
    "cr": "http://mlcommons.org/croissant/",
    "rai": "http://mlcommons.org/croissant/RAI/",
    "dct": "http://purl.org/dc/terms/",
    "conformsTo": "dct:conformsTo",
    "dataType": {"@id": "cr:dataType", "@type": "@vocab"},
    **{term: {"@id": f"cr:{term}", "@type": "@json"} for term in ("data", "examples")},
    **{term: f"cr:{term}" for term in CROISSANT_TERMS.split()},
}

DATASET_CARD_TITLE = "Aligned faces with ages"
HUB_SPLITS = {"train": "train", "val": "validation", "test": "test"}
HUB_TYPES = {str: {"dtype": "string"}, int: {"dtype": "int64"}, float: {"dtype": "float64"}}
AGE_BASIS_DESCRIPTIONS = {
    "stated": "The source gives the age",
    "estimated": "The source estimated the age from the photo",
    "range": "The source gives a range",
    "dates": "From the date of birth and the date of the photo",
    "declared_year": "From the year of birth and the recording year in the table",
    "described_year": "From the year of birth and a year in the video's title or description",
    "upload_date": "An upper bound, from the year of birth and the upload date",
    "unknown": "The source gives no age",
}
DATASET_CARD_INTRODUCTION = """\
Face crops, clips and annotated videos in WebDataset shards, built by Ageline. `manifest.parquet` has a row for each
sample, and `rejects.parquet` has a row for each rejected input. A named person's samples, near-duplicates and similar
faces form a group, and each group is in exactly one split. If a source has no person labels, one person's photos may
still be in several splits, especially if they were taken years apart.

```python
from datasets import load_dataset

faces = load_dataset("path/to/this/directory", split="train")
```"""
DATASET_CARD_LIMITATIONS = """\
Unless a source states otherwise, the images show real people and are personal data. Each source's terms apply to its
samples. The manifest and the rejects contain file names, and names of people where a source gives them.

Gender and population come from each source's labels, never from a model. Ages are only as accurate as their source.
Faces that the detector misses are excluded, and its miss rate may differ between kinds of face."""


def write_dataset_cards(workspace: Workspace, params: Params) -> None:
    """Write `README.md` and `croissant.json` into the data set directory, if it has a manifest.

    The counts and checksums come only from the published files, so `forget` can update the cards without a build.
    """
    directory = workspace.dataset_directory
    if not (directory / "manifest.parquet").is_file():
        return
    manifest = pq.read_table(
        directory / "manifest.parquet", columns=["source", "split", "age_basis", "frames", "shard"]
    )
    rejects = pq.read_table(directory / "rejects.parquet", columns=["source", "reason"])
    split_counts = _count_values_by_source(manifest, "split")
    age_basis_counts = _count_values_by_source(manifest, "age_basis")
    reason_counts = _count_values_by_source(rejects, "reason")
    shards = list(read_published_shards(directory).values())
    source_names = [name for name in params.sources if name in split_counts | reason_counts]
    attributions = get_source_attributions(workspace, params, source_names)
    attribution_rows = [(name, *attribution) for name, attribution in attributions.items()]
    age_basis_rows = _iter_age_basis_rows(age_basis_counts)
    blocks = [
        f"---\n{format_yaml(_create_hub_header(directory, shards, manifest))}---",
        f"# {DATASET_CARD_TITLE}",
        DATASET_CARD_INTRODUCTION,
        "## Sources",
        markdown.format_markdown_table(_iter_source_rows(attributions, split_counts, reason_counts)),
        "## Terms and citations",
        markdown.format_markdown_table([("Source", "Title", "Terms", "Cite", "Home"), *attribution_rows]),
        "## How the ages were derived",
        markdown.format_markdown_table([("Source", "Basis", "Samples", "Meaning"), *age_basis_rows]),
        "## Personal data and limitations",
        DATASET_CARD_LIMITATIONS,
    ]
    write_bytes(directory / "README.md", ("\n\n".join(blocks) + "\n").encode())
    croissant_metadata = create_croissant_metadata(DATASET_CARD_TITLE, directory, shards, attributions)
    write_json(directory / "croissant.json", croissant_metadata)


def create_croissant_metadata(
    title: str, dataset_directory: Path, shards: list[ShardMetadata], attributions: dict[str, SourceAttribution]
) -> dict[str, Any]:
    """Return the JSON-LD description of the data set in MLCommons' Croissant 1.0 format."""
    table_checksums = {name: hash_file(dataset_directory / name) for name in ("manifest.parquet", "rejects.parquet")}
    files = [_create_file_object(name, "application/x-parquet", checksum) for name, checksum in table_checksums.items()]
    files += [_create_file_object(shard.path, "application/x-tar", shard.sha256) for shard in shards]
    sample_columns = _list_manifest_columns(dataset_directory)
    reject_columns = [(name, f"The input's {name}", str) for name in REJECTS_SCHEMA.names]
    citations = " ".join(f"{attribution.citation}." for attribution in attributions.values() if attribution.citation)
    return {
        "@context": CROISSANT_CONTEXT,
        "@type": "sc:Dataset",
        "conformsTo": "http://mlcommons.org/croissant/1.0",
        "name": title,
        "description": "WebDataset shards of faces with age labels. A sample's files are named by its key.",
        "license": [f"{name}: {attribution.terms}" for name, attribution in attributions.items()] or "Not stated",
        **({"citeAs": citations} if citations else {}),
        "version": f"1.0.0+{hash_json(files)[:12]}",
        "distribution": files,
        "recordSet": [
            _create_record_set("samples", "manifest.parquet", sample_columns),
            _create_record_set("rejects", "rejects.parquet", reject_columns),
        ],
    }


def _list_manifest_columns(dataset_directory: Path) -> list[tuple[str, str, Any]]:
    """Return the name, description and type of each column, including the sources' `extra_columns`."""
    columns = [(column.name, column.description, column.type) for column in MANIFEST_COLUMNS]
    return columns + [
        (field.name, "A further label from the sample's source", float if field.type == pa.float64() else str)
        for field in pq.read_schema(dataset_directory / "manifest.parquet")
        if field.name not in MANIFEST_COLUMN_NAMES
    ]


def _create_file_object(path: str, media_type: str, checksum: str) -> dict[str, str]:
    identifiers = dict.fromkeys(("@id", "name", "contentUrl"), path)
    return {"@type": "cr:FileObject", **identifiers, "encodingFormat": media_type, "sha256": checksum}


def _create_record_set(name: str, file_name: str, columns: list[tuple[str, str, Any]]) -> dict[str, Any]:
    fields = [
        {
            "@type": "cr:Field",
            "@id": f"{name}/{column_name}",
            "name": f"{name}/{column_name}",
            "description": description,
            **(
                {"dataType": CROISSANT_DATA_TYPES[column_type]}
                if column_type in CROISSANT_DATA_TYPES
                else {"dataType": "sc:Float", "repeated": True}
            ),
            "source": {"fileObject": {"@id": file_name}, "extract": {"column": column_name}},
        }
        for column_name, description, column_type in columns
    ]
    return {"@type": "cr:RecordSet", "@id": name, "name": name, "field": fields}


def _count_values_by_source(table: pa.Table, column: str) -> dict[str, dict[str, int]]:
    """Return the row counts of `table` by source and then by non-null value of `column`."""
    counts: dict[str, dict[str, int]] = {}
    non_null_rows = table.select(["source", column]).drop_null()
    rows = non_null_rows.group_by(["source", column]).aggregate([([], "count_all")]).to_pylist()
    for source, value, count in sorted((row["source"], row[column], row["count_all"]) for row in rows):
        counts.setdefault(source, {})[value] = count
    return counts


def _iter_source_rows(
    attributions: dict[str, SourceAttribution], split_counts: dict, reason_counts: dict
) -> Iterator[tuple[str, ...]]:
    yield "Source", "Train", "Val", "Test", "Left out"
    for name in attributions:
        split_cells = (f"{split_counts.get(name, {}).get(split, 0):,}" for split in get_args(Split))
        rejects_cell = ", ".join(f"{count:,} {reason}" for reason, count in reason_counts.get(name, {}).items())
        yield name, *split_cells, rejects_cell or "0"


def _iter_age_basis_rows(age_basis_counts: dict[str, dict[str, int]]) -> Iterator[tuple[str, ...]]:
    for source, counts in age_basis_counts.items():
        yield from ((source, basis, f"{count:,}", AGE_BASIS_DESCRIPTIONS[basis]) for basis, count in counts.items())


def _create_hub_header(dataset_directory: Path, shards: list[ShardMetadata], manifest: pa.Table) -> dict[str, Any]:
    """Return the YAML front matter that Hugging Face's `load_dataset` reads.

    It declares the features. Otherwise the library infers them from five samples, and fails on a label of another type.
    """
    configs = []
    dataset_infos = []
    for modality in ("faces", "clips"):
        modality_shards = [shard for shard in shards if shard.modality == modality]
        if not modality_shards:
            continue
        data_files = [
            {"split": hub_split, "path": f"{modality}/*-{split}-{'[0-9]' * 6}.tar"}
            for split, hub_split in HUB_SPLITS.items()
            if any(shard.split == split for shard in modality_shards)
        ]
        configs.append({"config_name": modality, "default": not configs, "data_files": data_files})
        if modality == "faces":
            image_names = ["jpg"]
        else:
            image_names = [f"{index:04d}.jpg" for index in range(_get_max_clip_frame_count(manifest))]
        dataset_infos.append(
            {"config_name": modality, "features": _create_hub_features(dataset_directory, image_names)}
        )
    header = {"pretty_name": DATASET_CARD_TITLE, "license": "other", "tags": ["webdataset", "face", "age-estimation"]}
    return header | ({"configs": configs, "dataset_info": dataset_infos} if configs else {})


def _get_max_clip_frame_count(manifest: pa.Table) -> int:
    rows = manifest.select(["shard", "frames"]).drop_null().to_pylist()
    return max(row["frames"] for row in rows if row["shard"].startswith("clips/"))


def _create_hub_features(dataset_directory: Path, image_names: list[str]) -> list[dict[str, Any]]:
    fields = [
        {"name": name} | HUB_TYPES.get(column_type, {"list": "float64"})
        for name, _, column_type in _list_manifest_columns(dataset_directory)
    ]
    return [
        *({"name": name, "dtype": "image"} for name in image_names),
        {"name": "json", "struct": fields},
        *({"name": name, "dtype": "string"} for name in ("__key__", "__url__")),
    ]
