import io
import json

import pyarrow as pa
import pyarrow.parquet as pq


def encode_hub_parquet(rows, **features):
    """Return `rows` as a Parquet file, with `features` in its metadata as Hugging Face Datasets stores them."""
    table = pa.Table.from_pylist(rows).replace_schema_metadata(
        {"huggingface": json.dumps({"info": {"features": features}})}
    )
    buffer = io.BytesIO()
    pq.write_table(table, buffer)
    return buffer.getvalue()
