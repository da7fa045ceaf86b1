"""`ageline evaluate --predictions`: scores a table of age estimates from a model outside Ageline."""

import logging
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pandas as pd

from ...datasets.publishing.lineage import ManifestIndex
from ...schemas.dataset_files import concatenate_record_tables, load_index
from ...schemas.errors import AgelineError
from ...schemas.methods.shared_settings import ScoringSettings
from ...schemas.workspace import Workspace
from ..metrics import ESTIMATE_LABEL_COLUMNS, create_estimate_table
from ..results import score_age_estimates, select_scorable_records, write_scores
from ..splits import EvaluationSplit, exclude_groups, list_source_splits, split_train_val
from .prediction_table import Prediction, read_predictions

log = logging.getLogger(__name__)

MANIFEST_COLUMNS = [*ESTIMATE_LABEL_COLUMNS, "origin", "modality", "split", "split_basis", "fold", "age_basis"]
MAX_LISTED_ROWS = 3


def evaluate_predictions(workspace: Workspace, path: Path, name: str, settings: ScoringSettings) -> None:
    """Score the table at `path` on each source that it has rows for, and on each fixed test split of photos."""
    manifest = _read_manifest(workspace)
    predictions, unmatched_names = read_predictions(path, manifest)
    if not predictions:
        detail = f", such as {unmatched_names[0]!r}" if unmatched_names else ""
        raise AgelineError(
            f"None of the {len(unmatched_names):,} rows of {path.name} names a sample{detail}. Take `key`, or `source` "
            "and `origin`, from data/dataset/manifest.parquet."
        )
    if unmatched_names:
        log.info("%d rows name no sample, such as %r, and are ignored.", len(unmatched_names), unmatched_names[0])
    records = select_scorable_records(manifest)
    tables_by_source = {}
    for source in sorted(set(records["source"])):
        tables = list(_iter_estimate_tables(records, source, predictions, path.name, settings.min_groups))
        if tables:
            tables_by_source[source] = pd.concat(tables).sort_values("key")
    if not tables_by_source:
        raise AgelineError(f"{path.name} has no row for a source with test samples, so there is nothing to score.")
    write_scores(workspace, name, score_age_estimates(workspace, name, tables_by_source, settings))


def _read_manifest(workspace: Workspace) -> pd.DataFrame:
    load_index(workspace.dataset_directory, "faces")  # Raises if the data set is missing or has a newer format.
    manifest = ManifestIndex(workspace.dataset_directory).manifest
    return concatenate_record_tables([manifest] if manifest else []).select(MANIFEST_COLUMNS).to_pandas()


def _iter_estimate_tables(
    records: pd.DataFrame, source: str, predictions: dict[str, Prediction], file_name: str, min_groups: int
) -> Iterator[pd.DataFrame]:
    """Yield the estimates for each test set of `source`. Raise AgelineError if some of them are missing.

    A small source is scored in full only if its rows are marked `out_of_fold`: one model has seen its train split.
    """
    source_mask = (records["source"] == source).to_numpy()
    source_predictions = [predictions[key] for key in records.loc[source_mask, "key"] if key in predictions]
    splits = list_source_splits(records, source, min_groups)
    if not any(split.test.any() for split in splits):
        return
    is_photo = (records["modality"] == "faces").to_numpy()
    has_fixed_photos = (records.loc[source_mask & is_photo, "split_basis"] == "fixed").any()
    if not (source_predictions or has_fixed_photos):
        log.info("%s is not scored, because %s has no row for it.", source, file_name)
        return
    if splits[0].is_fold and not any(prediction.is_out_of_fold for prediction in source_predictions):
        log.info("%s is scored on its test split only. To score all its folds, mark its rows out_of_fold.", source)
        splits = [EvaluationSplit(source_mask & (records["split"] == "test").to_numpy(), is_fold=False)]
    scored_records = records.loc[np.logical_or.reduce([split.test for split in splits])]
    _check_complete(scored_records, predictions, file_name, splits[0].is_fold)
    train_mask = split_train_val(records, is_photo).train
    for test_mask, is_fold in splits:
        if test_mask.any():
            baseline_mask = (train_mask | (source_mask & is_photo)) if is_fold else train_mask
            ages = np.array([predictions[key].age for key in records.loc[test_mask, "key"]])
            baseline_records = records.loc[baseline_mask & exclude_groups(records, test_mask)]
            yield create_estimate_table(records.loc[test_mask], ages, baseline_records)


def _check_complete(records: pd.DataFrame, predictions: dict[str, Prediction], file_name: str, is_fold: bool) -> None:
    def is_valid(key: str) -> bool:
        prediction = predictions.get(key)
        return prediction is not None and prediction.age is not None and (prediction.is_out_of_fold or not is_fold)

    missing = records.loc[[not is_valid(key) for key in records["key"]]]
    if len(missing):
        examples = (f"{key} ({origin})" for key, origin in missing[["key", "origin"]].to_numpy()[:MAX_LISTED_ROWS])
        detail = "an out-of-fold age" if is_fold else "an age"
        raise AgelineError(
            f"{file_name} lacks {detail} for {len(missing):,} of the {len(records):,} test samples of "
            f"{missing['source'].iloc[0]}, such as {', '.join(examples)}. Nothing is scored."
        )
