"""Loads the results of a method from `metrics/`, and formats them as tables for the report and the model card."""

import json
from collections.abc import Iterator
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import pandas as pd

from ..datasets.file_io import read_json
from ..schemas.methods.base import MethodCard, MetricSpec, Scores, get_nested_value
from ..schemas.methods.registry import get_method
from ..schemas.workspace import Workspace
from ..training.metrics import BREAKDOWN_BIN_YEARS, compute_mean_with_interval

SAMPLE_RESULT_DTYPES = dict.fromkeys(("set", "key", "group", "true_bin", "estimated_bin"), str)
# `hits`, `claimed` and `real` are the counts of true positives, predicted positives and actual positives.
COLUMNS_BY_STATISTIC = {"age_f_score": ["true_bin", "estimated_bin"], "pair_f_score": ["hits", "claimed", "real"]}
BREAKDOWN_LABELS = ("age", "gender", "population")
MAX_BREAKDOWN_GROUPS = 20
TEST_SPLIT_PROTOCOL = "Test split, whose people are excluded from training"
CROSS_VALIDATION_PROTOCOL = "All splits, with each sample scored by a model trained without its group"
BENCHMARK_PAIRS_PROTOCOL = "The benchmark's predefined folds of pairs"

TableRows = list[tuple[str, ...]]


class EvaluationSetReport(NamedTuple):
    title: str
    protocol: str
    sample_count: int
    rejects_text: str
    """Continues the sentence with `sample_count`, if inputs of a fixed test split are rejected."""
    score_table: TableRows
    group_table: TableRows
    samples: pd.DataFrame
    """The manifest rows of the scored samples. The column `value` has their result for the method's first metric."""


class MethodReport(NamedTuple):
    name: str
    card: MethodCard
    test_sets: list[EvaluationSetReport]
    model_metadata: dict[str, Any]


def load_sample_results(workspace: Workspace, method_name: str, set_name: str, metric: MetricSpec) -> pd.DataFrame:
    """Return the `group` and the columns that `metric` is computed from, indexed by hashed key.

    Only the samples of the test set `set_name` that have no missing value are included.
    """
    columns = COLUMNS_BY_STATISTIC.get(metric.statistic, [metric.statistic])
    path = workspace.get_detail_directory(method_name) / metric.file
    table = _read_cached_csv(path, path.stat().st_mtime_ns).reindex(columns=["set", "key", "group", *columns])
    rows = table.loc[table["set"] == ".".join(filter(None, (set_name, metric.variant)))]
    return rows.dropna().drop(columns="set").drop_duplicates("key").set_index("key")


def load_method_report(workspace: Workspace, method_name: str, manifest: pd.DataFrame) -> MethodReport:
    method = get_method(method_name)
    scores_by_set = method.split_test_sets(read_json(workspace.get_scores_path(method_name)))
    test_sets = [
        _create_evaluation_set_report(workspace, method_name, set_name, scores, manifest)
        for set_name, scores in scores_by_set.items()
    ]
    model_metadata = read_json(workspace.get_model_directory(method_name) / "model.json")
    setting = get_nested_value(model_metadata, "settings.setting")
    if setting:
        test_sets = [
            test_set._replace(protocol=f"{test_set.protocol}, in the {setting} setting") for test_set in test_sets
        ]
    return MethodReport(method_name, method.card, test_sets, model_metadata)


@cache
def _read_cached_csv(path: Path, _mtime_ns: int) -> pd.DataFrame:
    """Read `path`. `_mtime_ns` is only part of the cache key, so that a modified file is read again."""
    return pd.read_csv(path, dtype=SAMPLE_RESULT_DTYPES, keep_default_na=False, na_values=[""])  # pyright: ignore


def _create_evaluation_set_report(
    workspace: Workspace, method_name: str, set_name: str, scores: Scores, manifest: pd.DataFrame
) -> EvaluationSetReport:
    method = get_method(method_name)
    metric = method.metrics[0]
    sample_results = load_sample_results(workspace, method_name, set_name, metric)
    values = sample_results[metric.statistic].reindex(manifest["hashed_key"]).to_numpy()
    samples = manifest.assign(value=values).dropna(subset="value")
    if "n" not in scores:
        protocol = BENCHMARK_PAIRS_PROTOCOL
    elif set(samples["split"]) - {"test"}:
        protocol = CROSS_VALIDATION_PROTOCOL
    else:
        protocol = TEST_SPLIT_PROTOCOL
    sample_count = scores.get("n", scores.get("n_pairs", 0))
    if scores.get("n_leaks"):
        protocol += f" ({scores['n_leaks']:,} inputs of other splits are rejected as leaks)"
    rejects_text = ""
    if scores.get("n_rejected"):
        rejects_text = f" and {scores['n_rejected']:,} rejected, {scores['n_no_face']:,} of them without a face"
    score_table = _create_score_table(method.card, scores)
    group_table = _create_group_table(workspace, method_name, set_name, samples)
    return EvaluationSetReport(set_name, protocol, sample_count, rejects_text, score_table, group_table, samples)


def _create_score_table(card: MethodCard, scores: Scores) -> TableRows:
    """Return the table of `card.rows` by `card.columns`, without empty rows and columns."""
    rows = {
        label: {
            name: _format_score_cell(scores, key_template.format(key), digits) for name, key, digits in card.columns
        }
        for label, key_template in card.rows.items()
    }
    column_names = [name for name, _, _ in card.columns if any(row[name] for row in rows.values())]
    body = [(label, *(row[name] for name in column_names)) for label, row in rows.items() if any(row.values())]
    return [("", *column_names), *body]


def _format_score_cell(scores: Scores, key: str, digits: int) -> str:
    """Format the score `key` with its confidence interval.

    A zero-width interval is omitted: it results from a bootstrap over identical values, and does not imply certainty.
    """
    value, low, high = (get_nested_value(scores, key + suffix) for suffix in ("", "_low", "_high"))
    if value is None:
        return ""
    return f"{value:.{digits}f}" + ("" if low == high else f" ({low:.{digits}f} to {high:.{digits}f})")


def _create_group_table(workspace: Workspace, method_name: str, set_name: str, samples: pd.DataFrame) -> TableRows:
    """Return the method's first metric for the MAX_BREAKDOWN_GROUPS largest groups of each breakdown column."""
    method = get_method(method_name)
    column = next(column for column in method.card.columns if column.key == method.metrics[0].name.rpartition(".")[2])
    table: TableRows = [("By", "Group", "Samples", column.title)]
    for label in method.card.breakdown_columns:
        groups = list(_iter_group_scores(workspace, method_name, set_name, label, samples))
        min_size = min(sorted((group["n"] for group in groups), reverse=True)[:MAX_BREAKDOWN_GROUPS], default=0)
        for group in [group for group in groups if group["n"] >= min_size][:MAX_BREAKDOWN_GROUPS]:
            value = group[label]
            group_name = f"{value:g} to {value + BREAKDOWN_BIN_YEARS - 1:g}" if label == "age" else str(value)
            table.append((label, group_name, f"{group['n']:,}", _format_score_cell(group, "mae", column.digits)))
    return table if len(table) > 1 else []


def _iter_group_scores(
    workspace: Workspace, method_name: str, set_name: str, label: str, samples: pd.DataFrame
) -> Iterator[dict[str, Any]]:
    """Yield the sample count and the score, under the key `mae`, for each value of `label`.

    The age models write these to `by_<label>.json` during evaluation. Otherwise they are computed from `samples`.
    """
    path = workspace.get_detail_directory(method_name) / f"by_{label}.json"
    if path.is_file() and label in BREAKDOWN_LABELS:
        yield from (group for group in json.loads(path.read_bytes()) if group["set"] == set_name)
        return
    group_key = samples["years"] // BREAKDOWN_BIN_YEARS * BREAKDOWN_BIN_YEARS if label == "age" else label
    for value, rows in samples.groupby(group_key):
        scores = compute_mean_with_interval("mae", rows["value"].to_numpy(), rows["group"].to_numpy(), 0)
        yield {label: value, "n": len(rows)} | scores
