"""`ageline study dldl`: runs the paper's ablations on validation data, and its protocol on small sources."""

import logging
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from ...datasets.file_io import write_json
from ...datasets.hardware import select_device
from ...datasets.shards.reader import AgeLabeledReader
from ...schemas.methods.dldl import DldlSettings
from ...schemas.params import Params
from ..backbone import Backbone
from ..metrics import compute_age_errors, compute_mean_with_interval, describe_test_set, round_metrics
from ..network import AgeNetwork, create_network_inputs
from ..splits import is_in_small_source, iter_partition_masks, split_train_val
from ..stages import StageContext
from .model import compute_median_age
from .train import DldlTrainer

log = logging.getLogger(__name__)

TARGET_SIGMAS_YEARS = (0, 0.5, 1, 1.5, 2, 2.5, 3, 3.5, 4, 5)
# The settings `shape` and `cut_years` for each curve of the plot.
TARGET_SHAPES = {"gaussian": ("gaussian", 5), "gaussian, uncut": ("gaussian", None), "triangle": ("triangle", 5)}
RANDOM_SPLIT_FOLD_COUNT = 5  # One fold is the test set, as in the paper's 80/20 split.


def study(context: StageContext[DldlSettings]) -> dict[str, Any]:
    """Return the metrics of each small source and the best target, and write the plot of the target ablations."""
    workspace = context.workspace
    params = context.params
    shards = context.open_shards(AgeLabeledReader)
    settings = context.settings.apply_preset()
    records = shards.records.to_pandas()
    results = {}
    plot_points = []
    if split_train_val(records).is_usable:
        backbone = Backbone(settings, params.faces, shards.index.crop, workspace.cache_directory, select_device())
        checkpoints = context.open_checkpoints(shards, backbone)
        trainer = DldlTrainer(records, create_network_inputs(shards.crops, backbone, settings), settings, checkpoints)
        small_source_mask = is_in_small_source(records, params.scoring.min_groups)
        for source in dict.fromkeys(records.loc[small_source_mask, "source"]):
            source_mask = (records["source"] == source).to_numpy()
            results[source] = _evaluate_paper_protocols(trainer, source_mask, params)
            results[source] |= _evaluate_paper_preset(trainer, source_mask, shards, backbone, params)
            log.info("dldl on %s: %s", source, results[source])
        plot_points = list(_run_target_ablations(trainer))
        results["all"] = {"best_target": min(plot_points, key=lambda point: point["val_mae"])}
    else:
        log.info("The dldl study needs face photos of enough people to train and to validate on.")
    write_json(workspace.get_study_path("dldl-targets"), plot_points)
    return results


def _run_target_ablations(trainer: DldlTrainer) -> Iterator[dict[str, Any]]:
    """Yield the validation MAE of each target shape and width, for one member trained with the KL loss only."""
    split = split_train_val(trainer.records)
    errors_by_settings = {}
    for curve_name, (shape, cut_years) in TARGET_SHAPES.items():
        for sigma_years in TARGET_SIGMAS_YEARS:
            overrides: dict[str, Any] = {"sigma_years": sigma_years}
            if sigma_years:  # At 0, every shape is one-hot, so all curves share one training run.
                overrides |= {"shape": shape, "cut_years": cut_years}
            settings = trainer.settings.copy_with(expectation_weight=0, **overrides)
            if settings not in errors_by_settings:
                errors_by_settings[settings] = min(replace(trainer, settings=settings).fit(split).validation_errors)
            yield {"curve": curve_name, "sigma_years": sigma_years, "val_mae": round(errors_by_settings[settings], 3)}
        log.info("Evaluated the target shape %r at %d values of sigma_years.", curve_name, len(TARGET_SIGMAS_YEARS))


def _evaluate_paper_protocols(trainer: DldlTrainer, source_mask: np.ndarray, params: Params) -> dict[str, Any]:
    """Return the MAE over repeated random splits of the photos, and the leave-one-person-out (LOPO) MAE."""
    records = trainer.records
    base_networks, _ = trainer.train_excluding_groups(source_mask)
    groups = records["group"].to_numpy()
    folds = records["fold"].to_numpy()
    seed = params.scoring.seed
    lopo_errors = sum(
        _compute_fine_tuned_errors(trainer, base_networks, source_mask, test_mask, folds)
        for test_mask in iter_partition_masks(source_mask, groups)
    )
    split_results = [
        _evaluate_random_split(trainer, base_networks, source_mask, repetition)
        for repetition in range(params.studies.random_splits)
    ]
    split_errors = np.concatenate([errors for errors, _ in split_results])
    split_groups = np.concatenate([test_groups for _, test_groups in split_results])
    metrics = compute_mean_with_interval("mae_random_split", split_errors, split_groups, seed)
    metrics |= compute_mean_with_interval("mae_lopo", np.asarray(lopo_errors)[source_mask], groups[source_mask], seed)
    return round_metrics(metrics) | describe_test_set(records.loc[source_mask])


def _evaluate_paper_preset(
    trainer: DldlTrainer, source_mask: np.ndarray, shards: AgeLabeledReader, backbone: Backbone, params: Params
) -> dict[str, Any]:
    """Return the MAE of the `paper` preset on the first random split, trained on `source_mask` only."""
    epochs = params.studies.paper_epochs
    if not epochs:
        return {}
    settings = DldlSettings(preset="paper").apply_preset().copy_with(epochs=epochs, seed=trainer.settings.seed)
    paper_backbone = Backbone(
        settings, backbone.face_settings, backbone.crop_settings, backbone.cache_directory, backbone.device
    )
    trainer = replace(trainer, inputs=create_network_inputs(shards.crops, paper_backbone, settings), settings=settings)
    errors, groups = _evaluate_random_split(trainer, [], source_mask, 0)
    metrics = round_metrics(compute_mean_with_interval("mae_random_split", errors, groups, params.scoring.seed))
    return {"paper": metrics | {"epochs": epochs, "n": len(errors)}}


def _evaluate_random_split(
    trainer: DldlTrainer, base_networks: list[AgeNetwork], source_mask: np.ndarray, repetition: int
) -> tuple[np.ndarray, np.ndarray]:
    """Return the errors and the groups of a random fold of photos. This leaks: their people are in the other folds."""
    rng = np.random.default_rng([trainer.settings.seed, repetition])
    folds = np.zeros(len(source_mask), int)
    folds[source_mask] = rng.permutation(source_mask.sum()) % RANDOM_SPLIT_FOLD_COUNT
    test_mask = source_mask & (folds == 0)
    errors = _compute_fine_tuned_errors(trainer, base_networks, source_mask, test_mask, folds)
    return errors[test_mask], trainer.records["group"].to_numpy()[test_mask]


def _compute_fine_tuned_errors(
    trainer: DldlTrainer,
    base_networks: list[AgeNetwork],
    source_mask: np.ndarray,
    test_mask: np.ndarray,
    folds: np.ndarray,
) -> np.ndarray:
    """Return each row's error under networks fine-tuned on `source_mask` without `test_mask`.

    It is 0 outside `test_mask`, and NaN within it if no network can be trained.
    """
    errors = np.where(test_mask, np.nan, 0)
    if networks := trainer.fine_tune_members(base_networks, source_mask & ~test_mask, folds):
        ages = compute_median_age(trainer.predict_distributions(networks, test_mask))
        errors[test_mask] = compute_age_errors(trainer.records.loc[test_mask], ages)
    return errors
