"""`ageline evaluate dcp`: scores each transfer against its baselines, with the same labels, over every seed.

The baselines and all seeds except the first are trained here and then discarded.
"""

import logging
from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from ...datasets.hardware import select_device
from ...datasets.shards.reader import AgeLabeledReader
from ...schemas.methods.dcp import DcpSettings, TransferSettings
from ...schemas.methods.shared_settings import ScoringSettings
from ..metrics import (
    average_errors_per_face,
    bootstrap_metric,
    compute_age_metrics,
    compute_mean_with_interval,
    compute_point_metrics,
    compute_seed_deviations,
    create_estimate_table,
    describe_test_set,
    round_metrics,
    write_age_error_details,
)
from ..network import AgeNetwork, create_network_inputs
from ..results import write_predictions
from ..splits import iter_evaluation_splits
from ..stages import StageContext
from .data import TransferSplit, create_transfer_split, explain_missing_transfer_data, match_population_filter
from .train import DcpMetadata, DcpTrainer

log = logging.getLogger(__name__)

# The keys are stored, as the suffixes of metric keys.
FIT_FUNCTIONS = {
    "dcp": DcpTrainer.fit_dcp,
    "two_stages": DcpTrainer.fit_two_stages,
    "source_only": DcpTrainer.fit_source_only,
    "target_only": DcpTrainer.fit_target_only,
    "finetune": DcpTrainer.fit_finetune,
    "pooled": DcpTrainer.fit_pooled,
}
DCP_BASELINES = ("two_stages", "source_only", "target_only", "finetune", "pooled")


def evaluate(context: StageContext[DcpSettings]) -> dict[str, Any]:
    workspace = context.workspace
    scoring = context.params.scoring
    dataset = context.open_shards(AgeLabeledReader)
    metrics_by_transfer = {}
    estimates_by_transfer = {}
    saved_model = context.load_model(DcpMetadata, dataset)
    if saved_model:
        metadata, weights = saved_model
        settings = metadata.settings
        records = dataset.records.to_pandas()
        backbone = metadata.load_backbone(settings, workspace.cache_directory, select_device())
        checkpoints = context.open_checkpoints(dataset, backbone)
        trainer = DcpTrainer(records, create_network_inputs(dataset.crops, backbone, settings), settings, checkpoints)
        for name, transfer in settings.transfers.items():
            if name not in weights:
                continue
            saved_network = trainer.inputs.load_network(weights[name], settings)
            estimates_by_method = compare_transfer_methods(
                trainer, transfer, ("dcp", *DCP_BASELINES), scoring.min_groups, saved_network
            )
            if not estimates_by_method:
                log.info("dcp %s is not scored. %s", name, explain_missing_transfer_data(records, transfer))
                continue
            estimates_by_transfer[name] = estimates_by_method["dcp"]
            seed_deviations = compute_seed_deviations(
                compute_point_metrics(rows, rows["estimate"].to_numpy(), scoring)
                for _, rows in estimates_by_method["dcp"].groupby("seed")
            )
            metrics = compute_transfer_metrics(estimates_by_method, scoring) | seed_deviations
            metrics_by_transfer[name] = metrics
            mae_message = ""
            if "mae" in metrics:
                mae_message = f"MAE {metrics['mae']:.2f} (fine-tuning {metrics['mae_finetune']:.2f}), "
            log.info("dcp %s: %sF-score %.1f, on %d faces.", name, mae_message, metrics["f_score"], metrics["n"])
    write_age_error_details(workspace.get_detail_directory("dcp"), estimates_by_transfer, scoring)
    tables = (table.assign(set=name) for name, table in estimates_by_transfer.items())
    write_predictions(workspace, "dcp", tables, ["set", "seed", "estimate", "error_years"])
    return metrics_by_transfer


def compare_transfer_methods(
    trainer: DcpTrainer,
    transfer: TransferSettings,
    methods: Iterable[str],
    min_groups: int,
    saved_network: AgeNetwork | None = None,
    on_network: Callable[[str, AgeNetwork, TransferSplit, np.ndarray], None] = lambda *_: None,
) -> dict[str, pd.DataFrame]:
    """Return each method's estimates, with one row per test face and seed. It is empty if there are too few people.

    `saved_network` replaces the training of `dcp` for the first seed on the test split. `on_network` is called with
    each method's name, network, split and test mask.
    """
    records = trainer.records
    settings = trainer.settings
    target_mask = match_population_filter(records, transfer.target)
    tables_by_method: dict[str, list[pd.DataFrame]] = {method: [] for method in methods}
    for seed in range(settings.seed, settings.seed + settings.repeats):
        seeded_trainer = replace(trainer, settings=settings.copy_with(seed=seed))
        for test_mask, is_fold in iter_evaluation_splits(records, target_mask, min_groups):
            split = create_transfer_split(records, transfer, settings.target_share, seed, test_mask)
            if not (split.is_usable and test_mask.any()):
                continue
            labeled_records = records.loc[split.target.train | split.target.val]
            for method, tables in tables_by_method.items():
                if saved_network is not None and method == "dcp" and seed == settings.seed and not is_fold:
                    network = saved_network
                else:
                    network = FIT_FUNCTIONS[method](seeded_trainer, split).network
                on_network(method, network, split, test_mask)
                ages = trainer.estimate_ages(network, test_mask)
                table = create_estimate_table(records.loc[test_mask], ages, labeled_records)
                tables.append(table.assign(labels=len(labeled_records), seed=seed))
    return {method: pd.concat(tables) for method, tables in tables_by_method.items() if tables}


def compute_transfer_mae(metric_name: str, estimates: pd.DataFrame, scoring: ScoringSettings) -> dict[str, Any]:
    """Return the MAE of `estimates` and its confidence interval, under `metric_name`."""
    errors = estimates["error_years"].to_numpy()
    return round_metrics(compute_mean_with_interval(metric_name, errors, estimates["group"].to_numpy(), scoring.seed))


def compute_transfer_metrics(estimates_by_method: dict[str, pd.DataFrame], scoring: ScoringSettings) -> dict[str, Any]:
    """Return the age metrics of `dcp`, the MAE of each baseline, and the gain over `finetune` in percent."""
    estimates = estimates_by_method["dcp"]
    metrics = compute_age_metrics(estimates, estimates["estimate"].to_numpy(), estimates["guess"].to_numpy(), scoring)
    if "mae" in metrics:
        metrics |= round_metrics(
            {f"mae_{name}": rows["error_years"].mean() for name, rows in estimates_by_method.items() if name != "dcp"}
        )
        errors = np.nan_to_num(estimates["error_years"].to_numpy())
        finetune_errors = np.nan_to_num(estimates_by_method["finetune"]["error_years"].to_numpy())

        def compute_gain(weights: np.ndarray) -> float:
            return 100 * float((finetune_errors - errors) @ weights) / max(float(finetune_errors @ weights), 1e-9)

        metrics |= round_metrics(bootstrap_metric("gain", compute_gain, estimates["group"].to_numpy(), scoring.seed))
    label_count = round(estimates["labels"].to_numpy().mean())
    return metrics | describe_test_set(average_errors_per_face(estimates)) | {"n_labels": label_count}
