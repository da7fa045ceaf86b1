"""`ageline study dcp`: scores two ablations, feature ordering, the fraction of labels, and the paper's network."""

import logging
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
from scipy.stats import spearmanr

from ...datasets.file_io import write_json
from ...datasets.hardware import select_device
from ...datasets.shards.reader import AgeLabeledReader
from ...schemas.methods.dcp import DcpSettings, TransferSettings
from ...schemas.methods.shared_settings import THREE_CONV_NETWORK
from ...schemas.params import Params
from ..backbone import Backbone
from ..metrics import round_metrics
from ..network import AgeNetwork, create_network_inputs
from ..stages import StageContext
from .data import TransferSplit, create_transfer_split, explain_missing_transfer_data
from .evaluate import DCP_BASELINES, compare_transfer_methods, compute_transfer_mae, compute_transfer_metrics
from .losses import compute_feature_distances
from .train import DcpTrainer

log = logging.getLogger(__name__)

DCP_ABLATIONS = {"mae_unit_costs": {"cost_power": 0}, "mae_unit_weights": {"tau": 0}}
PUBLISHED_METHOD_SETTINGS = {"cost_power": 1, "self_training_epochs": 0}
LABEL_CURVE_METHODS = ("dcp", "two_stages", "finetune", "target_only", "source_only")
PAPER_NETWORK_SETTINGS = {"network": THREE_CONV_NETWORK, "hidden": 512, "dropout": 0.1, "weight_decay": 0.05}
CORRELATION_PAIR_COUNT = 5000


def study(context: StageContext[DcpSettings]) -> dict[str, Any]:
    workspace = context.workspace
    params = context.params
    settings = context.settings
    dataset = context.open_shards(AgeLabeledReader)
    records = dataset.records.to_pandas()
    usable_transfers = {}
    for name, transfer in settings.transfers.items():
        if create_transfer_split(records, transfer, settings.target_share, settings.seed).is_usable:
            usable_transfers[name] = transfer
        else:
            log.info("dcp %s is not studied. %s", name, explain_missing_transfer_data(records, transfer))
    results = {}
    curve_points = []
    if usable_transfers:
        backbone = Backbone(settings, params.faces, dataset.index.crop, workspace.cache_directory, select_device())
        checkpoints = context.open_checkpoints(dataset, backbone)
        trainer = DcpTrainer(records, create_network_inputs(dataset.crops, backbone, settings), settings, checkpoints)
        paper_trainer = _create_paper_trainer(trainer, dataset, backbone, params.studies.paper_epochs)
        for name, transfer in usable_transfers.items():
            results[name] = _run_dcp_ablations(trainer, transfer, params)
            for method, point in _iter_label_fraction_points(trainer, transfer, params):
                curve_points.append({"curve": f"{name}: {method}"} | point)
            if paper_trainer:
                estimates_by_method = compare_transfer_methods(
                    paper_trainer, transfer, ("dcp", *DCP_BASELINES), params.scoring.min_groups
                )
                if estimates_by_method:
                    metrics = compute_transfer_metrics(estimates_by_method, params.scoring)
                    results[name]["paper"] = metrics | {"epochs": paper_trainer.settings.epochs}
            log.info("dcp %s: %s", name, results[name])
    write_json(workspace.get_study_path("dcp-shares"), curve_points)
    return results


def _run_dcp_ablations(trainer: DcpTrainer, transfer: TransferSettings, params: Params) -> dict[str, Any]:
    """Return the metrics of the published method and of each of DCP_ABLATIONS, on the configured backbone."""
    scoring = params.scoring
    trainer = replace(trainer, settings=trainer.settings.copy_with(**PUBLISHED_METHOD_SETTINGS))
    correlations = defaultdict(list)

    def record_correlation(method: str, network: AgeNetwork, split: TransferSplit, test_mask: np.ndarray) -> None:
        correlation = _correlate_distance_with_age_gap(trainer, network, split.source.val, test_mask)
        correlations[f"spearman_{method}"].append(correlation)

    estimates_by_method = compare_transfer_methods(
        trainer, transfer, ("dcp", "finetune", "source_only"), scoring.min_groups, on_network=record_correlation
    )
    if not estimates_by_method:
        return {}
    metrics = compute_transfer_metrics(estimates_by_method, scoring)
    metrics |= round_metrics(pd.DataFrame(correlations).mean().dropna().to_dict())
    for metric_name, overrides in DCP_ABLATIONS.items():
        ablated_trainer = replace(trainer, settings=trainer.settings.copy_with(**overrides))
        estimates = compare_transfer_methods(ablated_trainer, transfer, ["dcp"], scoring.min_groups)["dcp"]
        metrics |= compute_transfer_mae(metric_name, estimates, scoring)
    return metrics


def _correlate_distance_with_age_gap(
    trainer: DcpTrainer, network: AgeNetwork, source_mask: np.ndarray, target_mask: np.ndarray
) -> float:
    """Return the rank correlation of feature distance and age gap, over pairs of held-out source and target faces."""
    rng = np.random.default_rng(0)
    ages = trainer.records[["age_min", "age_max"]].to_numpy().mean(axis=1)
    source_rows = rng.choice(np.flatnonzero(source_mask), CORRELATION_PAIR_COUNT)
    target_rows = rng.choice(np.flatnonzero(target_mask), CORRELATION_PAIR_COUNT)
    features = []
    for rows in (source_rows, target_rows):
        unique_rows, inverse_indices = np.unique(rows, return_inverse=True)
        features.append(
            trainer.inputs.run_network(network, unique_rows, return_hidden=True).mean(dim=1)[inverse_indices]
        )
    distances = compute_feature_distances(*features).numpy()
    correlation: Any = spearmanr(distances, np.abs(ages[source_rows] - ages[target_rows]))
    return correlation.statistic


def _iter_label_fraction_points(
    trainer: DcpTrainer, transfer: TransferSettings, params: Params
) -> Iterator[tuple[str, dict[str, Any]]]:
    """Yield the MAE of each of LABEL_CURVE_METHODS at each fraction in `studies.target_shares`."""
    for label_fraction in params.studies.target_shares:
        fraction_trainer = replace(trainer, settings=trainer.settings.copy_with(target_share=label_fraction))
        estimates_by_method = compare_transfer_methods(
            fraction_trainer, transfer, LABEL_CURVE_METHODS, params.scoring.min_groups
        )
        for method, estimates in estimates_by_method.items():
            yield method, {"target_share": label_fraction} | compute_transfer_mae("mae", estimates, params.scoring)


def _create_paper_trainer(
    trainer: DcpTrainer, dataset: AgeLabeledReader, backbone: Backbone, epochs: int
) -> DcpTrainer | None:
    """Return a trainer for the paper's network, or None if `epochs` is 0.

    Training from pixels is slow, so it uses one seed and one learning rate.
    """
    if not epochs:
        return None
    settings = trainer.settings.copy_with(
        **PAPER_NETWORK_SETTINGS, **PUBLISHED_METHOD_SETTINGS, input_px=None, epochs=epochs, repeats=1, trials=(1,)
    )
    paper_backbone = Backbone(
        settings, backbone.face_settings, backbone.crop_settings, backbone.cache_directory, backbone.device
    )
    inputs = create_network_inputs(dataset.crops, paper_backbone, settings)
    return DcpTrainer(trainer.records, inputs, settings, trainer.checkpoints)
