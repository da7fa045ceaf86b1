"""Computes the chart data of the report, and renders it as one HTML page without scripts or external resources."""

import json
from collections.abc import Iterator
from importlib.metadata import version
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa
from jinja2 import Environment, FileSystemLoader, StrictUndefined

from ...datasets.file_io import read_json
from ...datasets.publishing.lineage import migrate_rejects
from ...schemas.build_settings import TOTALS_KEY
from ...schemas.params import Params
from ...schemas.reasons import Reason
from ...schemas.workspace import Workspace
from ..dataset_info import SourceAttribution, read_parquet_dataframe
from ..method_results import MethodReport
from .galleries import ReportGalleries

HISTOGRAM_BIN_YEARS = 5
HISTOGRAM_BIN_COUNT = 20
MAX_HISTOGRAMS = 12  # Per manifest column.
MAX_REPORT_TIMELINES = 12
MAX_REPORT_TEXT_LENGTH = 240  # In characters.
REASONS_BY_FUNNEL_STEP = {
    "With a file and a label": (
        "missing_file bad_label impossible_age no_year no_results removed private login_required rate_limited "
        "download_failed no_video bad_checksum opted_out forbidden_address forgotten not_selected"
    ),
    "Readable": "unreadable too_large",
    "With the labeled face": "no_face several_faces wrong_person no_reference",
    "Passing quality checks": "too_small cut_off underexposed blurred too_short scene_cut still_picture",
    "Deduplicated and sharded": "duplicate near_duplicate age_conflict lookalike leak",
}


class FunnelStep(NamedTuple):
    title: str
    remaining_count: int
    reject_counts: dict[str, int]


class Histogram(NamedTuple):
    title: str
    counts: list[int]
    median: float


def render_report_page(
    workspace: Workspace,
    params: Params,
    manifest: pd.DataFrame,
    methods: list[MethodReport],
    attributions: dict[str, SourceAttribution],
    include_faces: bool,
) -> str:
    """Return the report's HTML. Without `include_faces`, it neither shows nor names any person or file."""
    rejects = migrate_rejects(
        pa.Table.from_pandas(read_parquet_dataframe(workspace.dataset_directory / "rejects.parquet"))
    ).to_pandas()
    dataset_scores = read_json(workspace.get_scores_path("dataset"))
    suspects_path = workspace.suspect_labels_path
    suspects = read_parquet_dataframe(suspects_path) if "dldl" in params.methods and suspects_path.is_file() else None
    timelines_path = workspace.get_detail_directory("dsn") / "timelines.json"
    attribution_rows = [(name, attribution.terms, attribution.citation) for name, attribution in attributions.items()]
    environment = Environment(
        loader=FileSystemLoader(Path(__file__).parent),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {"format_count": "{:,}".format, "sanitize_text": _sanitize_report_text}
    return environment.get_template("report.html").render(
        version=version("ageline"),
        totals=dataset_scores.get(TOTALS_KEY, {}),
        funnel=list(iter_funnel_steps(len(manifest), rejects)),
        source_table=create_source_count_table(dataset_scores),
        attribution_table=[("Source", "Terms", "Cite"), *attribution_rows],
        histograms_by_column={
            column: compute_age_histograms(manifest, column) for column in ("source", "split", "gender", "population")
        },
        bin_years=HISTOGRAM_BIN_YEARS,
        reason_counts=rejects["reason"].value_counts().to_dict(),
        suspects=suspects,
        methods=methods,
        timelines=json.loads(timelines_path.read_bytes())[:MAX_REPORT_TIMELINES] if timelines_path.is_file() else [],
        galleries=ReportGalleries(workspace, params, manifest, rejects) if include_faces else None,
    )


def iter_funnel_steps(kept_count: int, rejects: pd.DataFrame) -> Iterator[FunnelStep]:
    """Yield the input count, and then the count that remains after each step of REASONS_BY_FUNNEL_STEP."""
    remaining_count = kept_count + len(rejects)
    reason_counts = rejects["reason"].value_counts().to_dict()
    yield FunnelStep("Inputs", remaining_count, {})
    for title, reasons in REASONS_BY_FUNNEL_STEP.items():
        reject_counts = {
            str(reason): reason_counts[reason] for reason in map(Reason, reasons.split()) if reason in reason_counts
        }
        remaining_count -= sum(reject_counts.values())
        yield FunnelStep(title, remaining_count, reject_counts)


def create_source_count_table(dataset_scores: dict[str, Any]) -> list[tuple[str, ...]]:
    keys = ("inputs", "rejected", "train", "val", "test", "groups")
    rows = [
        (name, *(f"{counts[key]:,}" for key in keys)) if "inputs" in counts else (name, "absent", *[""] * len(keys[1:]))
        for name, counts in dataset_scores.items()
        if name != TOTALS_KEY
    ]
    return [("Source", *map(str.capitalize, keys)), *rows]


def compute_age_histograms(manifest: pd.DataFrame, column: str) -> list[Histogram]:
    """Return an age histogram for each of the most frequent values of `column`. The last bin has no upper limit."""
    rows_with_age = manifest.dropna(subset="years")
    histograms = []
    for value in rows_with_age[column].value_counts().index[:MAX_HISTOGRAMS]:
        years = rows_with_age.loc[rows_with_age[column] == value, "years"].to_numpy()
        bin_indices = np.minimum(years // HISTOGRAM_BIN_YEARS, HISTOGRAM_BIN_COUNT - 1).astype(int)
        counts = np.bincount(bin_indices, minlength=HISTOGRAM_BIN_COUNT)
        histograms.append(Histogram(str(value), counts.tolist(), float(np.median(years))))
    return histograms


def _sanitize_report_text(value: object) -> str:
    """Return `value` as text with spaces for unprintable characters. The middle of a long text is elided."""
    text = str(value)
    if len(text) > MAX_REPORT_TEXT_LENGTH:
        half_length = MAX_REPORT_TEXT_LENGTH // 2
        text = f"{text[:half_length]}…{text[-half_length:]}"
    return "".join(character if character.isprintable() else " " for character in text)
