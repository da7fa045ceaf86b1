"""Reads a Parquet file with embedded images, as Hugging Face writes it, as an archive of photos and a label table."""

import io
import json
import posixpath
import re
from collections.abc import Iterator
from typing import IO, Any

from ..file_types import PHOTO_SUFFIXES

LABEL_TABLE_NAME = "labels.parquet"
MEMBER_NAME_COLUMN = "embedded_image"  # The label table's column with the name of each row's photo.
IMAGE_BATCH_SIZE = 64


def find_image_column(file: IO[bytes]) -> str | None:
    """Return the name of the column of images, or None if there is none or `file` is not Parquet.

    Among several, the one called `image` is selected, or else the first.
    """
    import pyarrow as pa
    import pyarrow.parquet as pq

    try:
        schema = pq.read_schema(file)
    except pa.ArrowException, OSError:
        return None
    names = [
        field.name
        for field in schema
        if (pa.types.is_struct(field.type) and "bytes" in field.type.names)
        or (field.type in (pa.binary(), pa.large_binary()) and re.search(r"(?i)image|img|photo|jpe?g|png", field.name))
    ]
    return min(names, key=lambda name: name.lower() != "image", default=None)


def iter_parquet_members(file: IO[bytes]) -> Iterator[tuple[str, int, IO[bytes]]]:
    """Yield the name, size and content of each image, and then of a table with the other columns.

    The table is a member too, so that the labels stay readable after `forget` has zero-filled a cached copy of `file`.
    """
    import pyarrow as pa
    import pyarrow.parquet as pq

    image_column = find_image_column(file)
    if not image_column:
        raise ValueError("it has no column of images, or is truncated")
    parquet_file = pq.ParquetFile(file, buffer_size=2**20, pre_buffer=False)
    member_names: dict[str, None] = {}
    for batch in parquet_file.iter_batches(IMAGE_BATCH_SIZE, columns=[image_column]):
        for cell in batch[0].to_pylist():
            image = cell if isinstance(cell, dict) else {"bytes": cell}
            name = posixpath.basename(str(image.get("path")).replace("\\", "/"))
            if not (re.fullmatch(r"[^\W\d_].*|\d.*", name) and name.lower().endswith(PHOTO_SUFFIXES)):
                name = f"row{len(member_names) + 1}.jpg"
            while name in member_names:
                name = f"row{len(member_names) + 1}-{name}"
            member_names[name] = None
            if image["bytes"]:
                yield name, len(image["bytes"]), io.BytesIO(image["bytes"])
    label_names = [field.name for field in parquet_file.schema_arrow if not _has_binary_data(field.type)]
    labels = _decode_class_labels(parquet_file.read(label_names), parquet_file.schema_arrow.metadata or {})
    buffer = io.BytesIO()
    pq.write_table(pa.table({**labels, MEMBER_NAME_COLUMN: pa.array(list(member_names), pa.string())}), buffer)
    yield LABEL_TABLE_NAME, buffer.tell(), io.BytesIO(buffer.getvalue())


def _has_binary_data(column_type: Any) -> bool:
    return "binary" in str(column_type)


def _decode_class_labels(table: Any, metadata: dict[bytes, bytes]) -> dict[str, Any]:
    """Return the columns of `table`, with each `ClassLabel` index replaced by its name: class 1 may be ages 3-9."""
    features = json.loads(metadata.get(b"huggingface", "{}")).get("info", {}).get("features", {})
    columns = {name: table[name] for name in table.column_names}
    for name, feature in features.items():
        if name in columns and isinstance(feature, dict) and feature.get("_type") == "ClassLabel":
            class_names = dict(enumerate(feature.get("names", ())))
            columns[name] = [class_names.get(index, "") for index in columns[name].to_pylist()]
    return columns
