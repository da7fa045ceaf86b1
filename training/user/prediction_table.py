"""Reads a table of a model's age estimates, and matches its rows to the samples of the manifest."""

import re
from collections import defaultdict
from collections.abc import Mapping
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import pandas as pd

from ...datasets.file_types import normalize_file_name
from ...datasets.sources.table import FILE_COLUMN_ALIASES, normalize_table_path
from ...datasets.tables.formats import check_table_size, read_sheets
from ...datasets.tables.header import ColumnSpec, HeaderNotFoundError, ParsedTable, find_table
from ...datasets.tables.labels import normalize_cell, parse_age
from ...schemas.errors import AgelineError
from ...schemas.reasons import Rejected
from ...schemas.record import MANIFEST_COLUMN_NAMES

PREDICTION_COLUMNS = {
    "key": ("samplekey",),
    "source": (),
    "origin": ("file", *FILE_COLUMN_ALIASES),
    # These precede `age`, which is the label in a table that is joined to the manifest.
    "age": (),
    "age_estimate": (
        *("estimate", "estimatedage", "prediction", "predicted", "predictedage", "ageprediction", "agepredicted"),
        *("pred", "predage", "agepred", "ypred"),
    ),
    "out_of_fold": (),
}
MAX_ESTIMATE_YEARS = 1000  # A regression may leave the range of ages, but a larger value is not an age.
_BOOLEANS = {"true": True, "yes": True, "1": True, "false": False, "no": False, "0": False}


class Prediction(NamedTuple):
    age: float | None
    is_out_of_fold: bool
    line_number: str


def read_predictions(path: Path, manifest: pd.DataFrame) -> tuple[dict[str, Prediction], list[str]]:
    """Return the predictions in `path` by sample key, and the names of the rows that match no sample."""
    table = _open_table(path)
    age_key = "age_estimate" if "age_estimate" in table.columns else "age"
    matcher = _SampleMatcher(manifest)
    predictions: dict[str, Prediction] = {}
    unmatched_names = []
    for cells in table.iter_rows():
        location = table.format_location_message(age_key, cells["row"])
        if cells["surplus"]:
            raise AgelineError(f"{location}: the row has more cells than the header. Quote ages with a decimal comma.")
        keys = matcher.find_keys(cells)
        name = cells.get("key") or cells.get("origin", "")
        if len(keys) > 1:
            raise AgelineError(f"{location}: {name} matches {len(keys)} samples. Add the column `source`, or `key`.")
        if not keys:
            unmatched_names.append(name)
            continue
        prediction = Prediction(_parse_estimate(cells[age_key], location), _parse_flag(cells, location), cells["row"])
        earlier = predictions.setdefault(keys[0], prediction)
        if earlier.age != prediction.age:
            raise AgelineError(f"{location}: {name} has another age in line {earlier.line_number}.")
    _check_not_labels(table, age_key, predictions, manifest)
    return predictions, unmatched_names


class _SampleMatcher:
    def __init__(self, manifest: pd.DataFrame) -> None:
        self._manifest = manifest
        self._keys = set(manifest["key"].tolist())

    @cached_property
    def _samples_by_origin(self) -> dict[str, list[tuple[str, str, str]]]:
        samples_by_origin = defaultdict(list)
        for key, source, origin in self._manifest[["key", "source", "origin"]].to_numpy():
            samples_by_origin[_normalize_origin(origin)].append((key, source, origin))
        return samples_by_origin

    def find_keys(self, cells: Mapping[str, str]) -> list[str]:
        """Return the keys of the samples that a row names. An origin's exact spelling takes precedence."""
        if cells.get("key"):
            return [cells["key"].lower()] if cells["key"].lower() in self._keys else []
        samples = self._samples_by_origin.get(_normalize_origin(cells.get("origin", "")), [])
        samples = [sample for sample in samples if cells.get("source", "").lower() in ("", sample[1])]
        return [key for key, _, origin in samples if origin == cells["origin"]] or [key for key, _, _ in samples]


def _open_table(path: Path) -> ParsedTable:
    if not path.is_file():
        raise AgelineError(f"The table of predictions {path} does not exist.")
    check_table_size(path.stat().st_size, path.name)
    column_spec = ColumnSpec(PREDICTION_COLUMNS, (("key", "origin"), ("age", "age_estimate")))
    try:
        return find_table(read_sheets(path.read_bytes(), path.name, None), path.name, column_spec)
    except HeaderNotFoundError as error:
        detail = str(error).partition(". If that is the header")[0].rstrip(".")
        raise AgelineError(f"{detail}. It needs `age`, and either `key`, or `source` and `origin`.") from None


def _check_not_labels(
    table: ParsedTable, age_key: str, predictions: dict[str, Prediction], manifest: pd.DataFrame
) -> None:
    """Raise AgelineError if the ages are the labels, and another column of `table` may hold the estimates."""
    unused_names = (name for index, name in enumerate(table.header) if index not in table.used_indices)
    other_names = [name for name in unused_names if name and name not in MANIFEST_COLUMN_NAMES]
    ages = [prediction.age for prediction in predictions.values()]
    labels = manifest.set_index("key").loc[list(predictions), "age"]
    if age_key == "age" and other_names and ages and labels.equals(pd.Series(ages, labels.index, float)):
        raise AgelineError(
            f"The column `age` of {table.name} holds the labels. If {other_names[0]!r} or another column holds the "
            "estimates, rename it to `estimate`."
        )


def _normalize_origin(origin: str) -> str:
    return normalize_file_name(normalize_table_path(origin))


def _parse_estimate(cell: str, location: str) -> float | None:
    text = normalize_cell(cell)
    if not text:
        return None
    try:
        age = float(text) if re.fullmatch(r"[+-]?[\d.]+(?:[eE][+-]?\d+)?", text) else parse_age(text).age
    except ValueError, Rejected:
        age = None
    if age is None or abs(age) > MAX_ESTIMATE_YEARS:
        raise AgelineError(f"{location}: {text[:100]!r} is not one age in years.")
    return age


def _parse_flag(cells: Mapping[str, str], location: str) -> bool:
    text = (normalize_cell(cells.get("out_of_fold", "")) or "false").lower()
    if text not in _BOOLEANS:
        raise AgelineError(f"{location}: out_of_fold is {text[:100]!r}, but must be true or false.")
    return _BOOLEANS[text]
