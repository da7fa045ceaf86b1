"""`ageline study dsn`: runs ablations of each variant, and the `augmented` and `transfer` settings."""

import logging
from typing import Any

import numpy as np

from ...datasets.hardware import select_device
from ...datasets.summaries.reader import SummaryReader
from ...schemas.methods.dsn import DsnSettings
from ...schemas.params import Params
from ..stages import StageContext
from .data import SummaryDataset, explain_data_requirement, list_summary_folds
from .evaluate import aggregate_summary_metrics, cross_validate_variants, evaluate_random_baseline
from .train import DsnTrainer

log = logging.getLogger(__name__)

# For each variant, the name of each ablation and the settings that it overrides.
DSN_ABLATIONS: dict[str, dict[str, dict[str, Any]]] = {
    "paper": {
        "supervised": {"keyframes": 1},
        "diversity_alone": {"representativeness": 0},
        "diversity_of_all_pairs": {"representativeness": 0, "near_frames": None},
        "representativeness_alone": {"diversity": 0},
        "gru": {"cell": "gru"},
        "whole_videos": {"window": None},
        "all_epochs": {"patience": None},
    },
    "unsupervised": {
        "novelty_alone": {"novelty": 1, "middle": 0},
        "middle_alone": {"novelty": 0, "middle": 1},
        "no_context": {"context": False},
        "paper_rewards_too": {"diversity": 0.03, "representativeness": 0.03},
        "lstm": {"cell": "lstm", "hidden": 32, "learning_rate": 0.003, "weight_decay": 0.0003},
    },
    "supervised": {
        "no_context": {"context": False},
        "linear": {"cell": None, "learning_rate": 0.03, "weight_decay": 0.003},
    },
}


def study(context: StageContext[DsnSettings]) -> dict[str, Any]:
    """Return the metrics of every ablation and setting, for each source that has enough videos."""
    workspace = context.workspace
    params = context.params
    shards = context.open_shards(SummaryReader)
    videos = SummaryDataset(shards, context.settings, workspace.cache_directory, select_device())
    checkpoints = context.open_checkpoints(shards, videos)
    trainer = DsnTrainer(videos, context.settings, checkpoints)
    results = {}
    for source in sorted(set(videos.records["source"])):
        if metrics := _run_source_ablations(trainer, source, params):
            results[source] = metrics
    if not len(shards):
        log.info("The dsn study needs annotated videos.")
    return results


def _run_source_ablations(trainer: DsnTrainer, source: str, params: Params) -> dict[str, Any]:
    records = trainer.videos.records
    variants = trainer.settings.get_variants()
    min_groups = params.scoring.min_groups
    canonical_folds = list_summary_folds(records, source, "canonical", min_groups)
    if not canonical_folds:
        log.info("dsn %s is not studied. %s", source, explain_data_requirement("canonical"))
        return {}
    ablations = {
        f"{name}_{ablation}": variant.model_copy(update=overrides)
        for name, variant in variants.items()
        for ablation, overrides in DSN_ABLATIONS[name].items()
    }
    tables = cross_validate_variants(trainer, variants | ablations, canonical_folds)
    if list_summary_folds(records, source, "transfer", min_groups):
        for setting in ("augmented", "transfer"):
            renamed_variants = {f"{name}_{setting}": variant for name, variant in variants.items()}
            folds = list_summary_folds(records, source, setting, min_groups)
            tables |= cross_validate_variants(trainer, renamed_variants, folds)
    else:
        log.info("dsn %s is studied only in the canonical setting. %s", source, explain_data_requirement("transfer"))
    test_mask = np.logical_or.reduce([fold.test_mask for fold in canonical_folds])
    baseline_tables = {"random": evaluate_random_baseline(trainer, test_mask)}
    return aggregate_summary_metrics(trainer.videos, tables | baseline_tables, list(tables), params.scoring.seed)
