"""`ageline evaluate dsn`: scores the variants and the untrained baselines on each source's test videos.

For a small source, new policies are trained for each fold, and then discarded.
"""

import logging
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from ...datasets.file_io import write_json
from ...datasets.hardware import select_device
from ...datasets.hashing import hash_json
from ...datasets.summaries.reader import SummaryReader
from ...schemas.methods.dsn import DsnSettings, DsnVariantSettings
from ..metrics import (
    compute_mean_with_interval,
    compute_seed_deviations,
    hash_sample_keys,
    round_metrics,
    write_sample_results,
)
from ..model_io import WeightArrays
from ..results import write_predictions
from ..splits import list_source_splits
from ..stages import StageContext
from ..torch_runtime import load_weights
from .data import SummaryDataset, SummaryFold, explain_data_requirement, list_summary_folds
from .metrics import SummaryEvaluator
from .model import DsnMetadata, list_member_weights
from .policy import SummaryPolicy, predict_frame_scores
from .train import DsnTrainer

log = logging.getLogger(__name__)

RANDOM_BASELINE_DRAWS = 20
# The metrics whose standard deviation between ensemble members is reported.
SEED_SPREAD_METRICS = {"f_score": SummaryEvaluator.compute_f_score, "kendall": SummaryEvaluator.compute_kendall}
TIMELINE_POINTS = 120  # The maximum length of each series in `timelines.json`.


def evaluate(context: StageContext[DsnSettings]) -> dict[str, Any]:
    """Return the metrics of each source, and write the results by video, by fold and over time."""
    workspace = context.workspace
    params = context.params
    shards = context.open_shards(SummaryReader)
    metrics = {}
    video_tables = []
    prediction_tables = []
    timelines = []
    if saved_model := context.load_model(DsnMetadata, shards):
        metadata, weights = saved_model
        videos = SummaryDataset(shards, metadata.settings, workspace.cache_directory, select_device())
        checkpoints = context.open_checkpoints(shards, videos)
        trainer = DsnTrainer(videos, metadata.settings, checkpoints)
        variant_names = list(metadata.settings.get_variants())
        for source in sorted(set(videos.records["source"])):
            tables = _evaluate_source(trainer, source, metadata, weights, params.scoring.min_groups)
            if not tables:
                log.info("dsn %s is not scored. %s", source, explain_data_requirement(metadata.settings.setting))
                continue
            source_metrics = aggregate_summary_metrics(videos, tables, variant_names, params.scoring.seed)
            for name in variant_names:
                source_metrics[name] |= compute_member_deviations(videos, tables[name])
            metrics[source] = source_metrics
            labels = videos.records[["group", "fold"]].assign(key=hash_sample_keys(videos.records))
            timelines += _iter_example_timelines(videos, tables["supervised"].join(labels), source)
            prediction_tables += [
                tables[name].assign(key=videos.records["key"], set=f"{source}.{name}") for name in variant_names
            ]
            video_tables += [
                tables[name].join(labels).assign(set=f"{source}.{name}") for name in (*variant_names, "random")
            ]
            message = ", ".join(
                f"{name} {source_metrics[name]['f_score']:.1f} ({source_metrics[name]['kendall']:.3f})"
                for name in tables
            )
            log.info("dsn %s, F-score (Kendall) on %d videos: %s.", source, source_metrics["n"], message)
    write_predictions(workspace, "dsn", prediction_tables, ["set", "scores", "f_score", "kendall"])
    _write_video_details(workspace.get_detail_directory("dsn"), video_tables)
    write_json(workspace.get_detail_directory("dsn") / "timelines.json", timelines, indent=None)
    return metrics


def evaluate_policies(videos: SummaryDataset, policies: Sequence[SummaryPolicy], mask: np.ndarray) -> pd.DataFrame:
    """Return the ensemble's metrics for each video in `mask`, indexed by its row.

    The column `scores` has the ensemble's frame scores, and `member_scores` has those of each of `policies`.
    """
    results = []
    for frames, evaluator in videos.select_examples(mask):
        scores = predict_frame_scores(policies, frames)
        member_scores = [predict_frame_scores([policy], frames) for policy in policies]
        results.append(evaluator.compute_metrics(scores) | {"scores": scores, "member_scores": member_scores})
    return pd.DataFrame(results, np.flatnonzero(mask))


def compute_member_deviations(videos: SummaryDataset, table: pd.DataFrame) -> dict[str, Any]:
    """Return the standard deviation of each of SEED_SPREAD_METRICS between members, for an `evaluate_policies` table.

    If the folds have different numbers of members, only as many are used as every fold has.
    """
    evaluators = [videos.examples[row].evaluator for row in table.index]
    scores_per_member = list(zip(*table["member_scores"], strict=False))
    if len(scores_per_member) < 2:
        return {}
    return compute_seed_deviations(
        {
            name: float(np.mean(list(map(compute_metric, evaluators, scores_per_video, strict=True))))
            for name, compute_metric in SEED_SPREAD_METRICS.items()
        }
        for scores_per_video in scores_per_member
    )


def cross_validate_variants(
    trainer: DsnTrainer, variants: Mapping[str, DsnVariantSettings], folds: list[SummaryFold]
) -> dict[str, pd.DataFrame]:
    """Train a temporary ensemble for each variant and fold, and return each variant's results for all test videos."""
    jobs = [(name, fold) for name in variants for fold in folds]
    fold_tables: dict[str, list[pd.DataFrame]] = {name: [] for name in variants}
    ensembles = trainer.train_ensembles([(variants[name], fold.train_val_splits) for name, fold in jobs])
    for (name, fold), results in zip(jobs, ensembles, strict=True):
        policies = [result.network.policy for result in results]
        fold_tables[name].append(evaluate_policies(trainer.videos, policies, fold.test_mask))
    return {name: pd.concat(tables).sort_index() for name, tables in fold_tables.items()}


def iter_summary_baselines(trainer: DsnTrainer, mask: np.ndarray) -> Iterator[tuple[str, pd.DataFrame]]:
    """Yield the name of each baseline, and its metrics for each video in `mask`.

    `untrained` is the paper's network with its initial weights. `middle` is a position-only baseline.
    """
    examples = trainer.videos.select_examples(mask)
    row_indices = np.flatnonzero(mask)
    untrained_policy = trainer.create_policy(trainer.settings.paper, examples[0])
    yield "untrained", evaluate_policies(trainer.videos, [untrained_policy], mask)
    yield "random", evaluate_random_baseline(trainer, mask)
    constant_metrics = [evaluator.compute_metrics(np.ones(len(frames))) for frames, evaluator in examples]
    yield "constant", pd.DataFrame(constant_metrics, row_indices)
    middle_metrics = [
        evaluator.compute_metrics(0.5 + frames.temporal_centrality / 20.0) for frames, evaluator in examples
    ]
    yield "middle", pd.DataFrame(middle_metrics, row_indices)
    human_metrics = [evaluator.compute_human_metrics() for _, evaluator in examples]
    human_table = pd.DataFrame(human_metrics, row_indices).dropna(how="all")
    if len(human_table):
        yield "human", human_table


def evaluate_random_baseline(trainer: DsnTrainer, mask: np.ndarray) -> pd.DataFrame:
    """Return each video's mean metrics over RANDOM_BASELINE_DRAWS draws of uniform scores, seeded by its checksum."""
    videos = trainer.videos
    mean_metrics = []
    for (frames, evaluator), checksum in zip(videos.select_examples(mask), videos.records["sha256"][mask], strict=True):
        rng = np.random.default_rng([trainer.settings.seed, int(checksum[:8], 16)])
        random_scores = rng.random((RANDOM_BASELINE_DRAWS, len(frames)))
        mean_metrics.append(pd.DataFrame(map(evaluator.compute_metrics, random_scores)).mean())
    return pd.DataFrame(mean_metrics, np.flatnonzero(mask))


def aggregate_summary_metrics(
    videos: SummaryDataset, tables: Mapping[str, pd.DataFrame], variant_names: Sequence[str], seed: int
) -> dict[str, Any]:
    """Return the means over videos of each of `tables`, with the video count and a fingerprint of the test set.

    Those in `variant_names` also get bootstrap intervals, and their paired gain in F-score over `tables["random"]`.
    """
    metrics: dict[str, Any] = {}
    for name, table in tables.items():
        means = table.mean(numeric_only=True).to_dict()
        if name in variant_names:
            groups = videos.records["group"].to_numpy()[table.index]
            table = table.assign(over_random=table["f_score"] - tables["random"]["f_score"])
            for metric_name in ("f_score", "kendall", "over_random"):
                means |= compute_mean_with_interval(metric_name, table[metric_name].to_numpy(), groups, seed)
        # Adding 0.0 turns -0.0 into 0.0.
        metrics[name] = {key: value + 0.0 for key, value in sorted(round_metrics(means).items())}
    test_rows = tables["random"].index
    video_fingerprints = sorted(
        (videos.records["sha256"][row], videos.examples[row].evaluator.compute_fingerprint()) for row in test_rows
    )
    return metrics | {"n": len(test_rows), "test_fingerprint": hash_json(video_fingerprints)[:12]}


def _evaluate_source(
    trainer: DsnTrainer, source: str, metadata: DsnMetadata, weights: dict[str, WeightArrays], min_groups: int
) -> dict[str, pd.DataFrame]:
    """Return a table of results by video for each variant and baseline, or {} if `source` has too few videos."""
    videos = trainer.videos
    variants = trainer.settings.get_variants()
    records = videos.records
    test_mask, is_fold = list_source_splits(records, source, min_groups)[0]
    if is_fold:
        folds = list_summary_folds(records, source, trainer.settings.setting, min_groups)
        if not (folds and source in metadata.sources):
            return {}
        test_mask = np.logical_or.reduce([fold.test_mask for fold in folds])
        tables = cross_validate_variants(trainer, variants, folds)
    else:
        # A source without policies of its own is scored by those of the largest source with the same features.
        is_same_space = records["space"].isin(records.loc[test_mask, "space"])
        candidates = sorted(metadata.sources.keys() & set(records.loc[is_same_space, "source"]))
        if not candidates:
            return {}
        model_source = max(candidates, key=lambda name: (name == source, metadata.sources[name].videos))
        tables = {}
        example = videos.select_examples(test_mask)[0]
        for name, variant in variants.items():
            saved_policies = [
                load_weights(trainer.create_policy(variant, example), member_weights)
                for member_weights in list_member_weights(weights, model_source, name)
            ]
            tables[name] = evaluate_policies(videos, saved_policies, test_mask)
    return tables | dict(iter_summary_baselines(trainer, test_mask))


def _iter_example_timelines(videos: SummaryDataset, table: pd.DataFrame, source: str) -> Iterator[dict[str, Any]]:
    """Yield the timelines of the videos with the median, the lowest and the highest F-score, each video once."""
    ranked_results = table.sort_values(["f_score", "key"]).reset_index(names="row").to_dict("records")
    for rank, label in {len(ranked_results) // 2: "median", 0: "worst", len(ranked_results) - 1: "best"}.items():
        result = ranked_results[rank]
        metadata = {"set": source, "key": result["key"], "which": label, "f_score": round(result["f_score"], 1)}
        yield metadata | videos.examples[result["row"]].evaluator.compute_timeline(result["scores"], TIMELINE_POINTS)


def _write_video_details(directory: Path, video_tables: list[pd.DataFrame]) -> None:
    table = write_sample_results(directory / "videos.csv", video_tables, ["fold", "f_score", "kendall"], "%.3f")
    fold_means = table.groupby(["set", "fold"], as_index=False).agg(
        n=("key", "size"), f_score=("f_score", "mean"), kendall=("kendall", "mean")
    )
    write_json(directory / "by_fold.json", fold_means.round(3).to_dict("records"))
