"""Writes the results of an evaluation: its scores to `metrics/`, and its predictions to `data/predictions`."""

import logging
from collections.abc import Iterable
from typing import Any

import pandas as pd
import pyarrow.parquet as pq

from ..datasets.file_io import write_bytes, write_json
from ..datasets.hardware import PLATFORM_FILE, describe_platform
from ..schemas.methods.base import Scores
from ..schemas.methods.registry import get_method
from ..schemas.methods.shared_settings import ScoringSettings
from ..schemas.reasons import Reason
from ..schemas.workspace import Workspace
from .metrics import compute_age_metrics, write_age_error_details

log = logging.getLogger(__name__)

AGE_PREDICTION_COLUMNS = ["estimate", "age_low", "age_high", "error_years", "out_of_fold"]


def write_scores(workspace: Workspace, name: str, scores: Scores) -> None:
    write_json(workspace.get_scores_path(name), scores)
    write_json(workspace.get_detail_directory(name) / PLATFORM_FILE, describe_platform())
    write_json(workspace.get_metrics_path(name), get_method(name).select_headlines(scores))


def write_predictions(workspace: Workspace, name: str, tables: Iterable[pd.DataFrame], columns: list[str]) -> None:
    """Write `columns` of `tables` beside their `key`, which is that of the manifest."""
    table = pd.concat([*tables] or [pd.DataFrame()]).reindex(columns=["key", *columns]).astype({"key": str})
    table = table.sort_values("key", kind="stable")
    write_bytes(workspace.get_predictions_path(name), table.to_parquet(index=False))


def select_scorable_records(manifest: pd.DataFrame) -> pd.DataFrame:
    """Return the photos that have an age label, and the clips that have an exact age."""
    is_scorable = (manifest["age_basis"] != "unknown") & ((manifest["modality"] == "faces") | manifest["age"].notna())
    return manifest.loc[is_scorable].reset_index(drop=True)


def write_age_predictions(workspace: Workspace, name: str, tables: Iterable[pd.DataFrame]) -> None:
    """Write results of `create_estimate_table`, one for each source, in a form that `--predictions` reads."""
    columns = ["key", "source", "split", "modality", "age", "age_basis"]
    records = select_scorable_records(
        pq.read_table(workspace.dataset_directory / "manifest.parquet", columns=columns).to_pandas()
    )

    def is_scored_in_full(table: pd.DataFrame) -> bool:
        source_records = records.loc[records["source"].isin(table["source"])]
        return len(source_records) == len(table) and set(source_records["split"]) != {"test"}

    tables = (table.assign(out_of_fold=is_scored_in_full(table)) for table in tables)
    write_predictions(workspace, name, tables, AGE_PREDICTION_COLUMNS)


def score_age_estimates(
    workspace: Workspace, name: str, tables_by_source: dict[str, pd.DataFrame], settings: ScoringSettings
) -> Scores:
    """Return and log the scores of each result of `create_estimate_table`, and write the errors' details."""
    write_age_error_details(workspace.get_detail_directory(name), tables_by_source, settings)
    rejects = pq.read_table(workspace.dataset_directory / "rejects.parquet").to_pandas()
    scores = {}
    for source, table in tables_by_source.items():
        metrics = compute_age_metrics(table, table["estimate"].to_numpy(), table["guess"].to_numpy(), settings)
        scores[source] = metrics | _count_protocol_rejects(rejects.loc[rejects["source"] == source])
        log.info("%s on %s: %s.", name, source, _format_scores_message(scores[source]))
    return scores


def _count_protocol_rejects(rejects: pd.DataFrame) -> dict[str, int]:
    """Return how the inputs of a source's fixed splits deviate from them. It is empty if none is rejected."""
    rejects = rejects.reindex(columns=["reason", "split"]).dropna()
    test_reasons = rejects.loc[rejects["split"] == "test", "reason"]
    counts = {
        "n_rejected": len(test_reasons),
        "n_no_face": list(test_reasons).count(Reason.NO_FACE),
        "n_leaks": list(rejects["reason"]).count(Reason.LEAK),
    }
    return counts if len(rejects) else {}


def _format_scores_message(metrics: dict[str, Any]) -> str:
    message = f"MAE {metrics['mae']:.2f} (baseline {metrics['baseline_mae']:.2f}), " if "mae" in metrics else ""
    message += f"F-score {metrics['f_score']:.1f}, on {metrics['n']:,} samples"
    if metrics.get("n_rejected"):
        message += f"; {metrics['n_rejected']:,} test inputs are rejected, {metrics['n_no_face']:,} of them as no_face"
    return message
