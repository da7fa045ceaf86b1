"""`ageline train dldl`: fits an ensemble and calibrates its intervals, without opening a test shard."""

import copy
import logging
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import cycle

import numpy as np
import pandas as pd
import torch

from ...datasets.hardware import select_device
from ...datasets.shards.reader import AgeLabeledReader
from ...schemas.methods.dldl import DldlSettings
from ..backbone import Backbone
from ..loop import CheckpointStore, TrainingResult, TrainingTask
from ..metrics import compute_validation_error, is_narrow_age_range
from ..model_io import UntrainedModelError
from ..network import AgeNetwork, NetworkInputs, create_network_inputs, fit_age_network
from ..splits import TrainValSplit, create_cross_validation_splits, exclude_groups, split_train_val
from ..stages import StageContext, TrainedModel
from ..torch_runtime import export_weights
from .losses import AGE_BIN_COUNT, compute_dldl_loss, create_target_distributions
from .model import DldlMetadata, average_distributions, calibrate_tail_mass, compute_median_age

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class DldlTrainer:
    """Fits networks to subsets of `records`, which are given as masks."""

    records: pd.DataFrame
    inputs: NetworkInputs
    settings: DldlSettings
    checkpoints: CheckpointStore

    def fit(
        self, split: TrainValSplit, member_index: int = 0, base_network: AgeNetwork | None = None
    ) -> TrainingResult[AgeNetwork]:
        """Train a new network, or fine-tune a copy of `base_network`. `member_index` determines the seed."""
        settings = self.settings.copy_with(seed=1000 * self.settings.seed + member_index)
        if base_network is None:
            network = self.inputs.create_network(split.train, AGE_BIN_COUNT, settings)
        else:
            network = copy.deepcopy(base_network)
            settings = settings.copy_with(learning_rate=settings.tuning_rate)
        labels = torch.tensor(self.records[["age_min", "age_max"]].to_numpy(np.float32), device=self.inputs.device)
        val_records = self.records.loc[split.val]

        def compute_batch_loss(row_indices: np.ndarray) -> torch.Tensor:
            age_min, age_max = labels[row_indices].T
            target = create_target_distributions(
                age_min, age_max, settings.shape, settings.sigma_years, settings.cut_years
            )
            _, logits = network(self.inputs.augment_batch(row_indices))
            return compute_dldl_loss(logits, target, age_min, age_max, settings.expectation_weight)

        def compute_epoch_error() -> float:
            ages = compute_median_age(self.predict_distributions([network], split.val))
            return compute_validation_error(val_records, ages)

        task = TrainingTask(split.train, compute_batch_loss, compute_epoch_error, split.cache_key)
        return fit_age_network(network, task, settings, self.checkpoints)

    def train_members(self, split: TrainValSplit) -> Iterator[TrainingResult[AgeNetwork]]:
        """Yield the result of each ensemble member, training it on demand."""
        return (self.fit(split, member_index) for member_index in range(self.settings.members))

    def train_excluding_groups(self, excluded_mask: np.ndarray) -> tuple[list[AgeNetwork], np.ndarray]:
        """Return an ensemble trained without the groups in `excluded_mask`, and the mask of its training rows.

        The ensemble is empty if the remaining rows have no usable split.
        """
        split = split_train_val(self.records, exclude_groups(self.records, excluded_mask))
        networks = [result.network for result in self.train_members(split)] if split.is_usable else []
        return networks, split.train

    def fine_tune_members(
        self, base_networks: list[AgeNetwork], mask: np.ndarray, folds: np.ndarray
    ) -> list[AgeNetwork]:
        """Return `base_networks` fine-tuned on `mask`. The members take its folds in rotation for validation.

        Train new networks if `base_networks` is empty. Return `base_networks` unchanged if `mask` has no usable split.
        """
        initial_networks = base_networks or [None] * self.settings.members
        jobs = zip(initial_networks, cycle(create_cross_validation_splits(mask, folds)))
        networks = [self.fit(split, index, network).network for index, (network, split) in enumerate(jobs)]
        return networks or base_networks

    def predict_distributions(self, networks: list[AgeNetwork], mask: np.ndarray) -> np.ndarray:
        """Return the mean age distribution of `networks` for each row in `mask`."""
        return average_distributions(self.inputs.run_network(network, mask).numpy() for network in networks)


def train(context: StageContext[DldlSettings]) -> TrainedModel:
    """Train the ensemble. Raise `UntrainedModelError` if the shards have no usable split."""
    workspace = context.workspace
    params = context.params
    shards = context.open_shards(AgeLabeledReader)
    settings = context.settings.apply_preset()
    records = shards.records.to_pandas()
    curves = context.curves
    split = split_train_val(records)
    if not split.is_usable:
        raise UntrainedModelError(
            f"It needs face photos of enough people to train and to validate on; there are {len(records)} photos."
        )
    backbone = Backbone(settings, params.faces, shards.index.crop, workspace.cache_directory, select_device())
    checkpoints = context.open_checkpoints(shards, backbone)
    trainer = DldlTrainer(records, create_network_inputs(shards.crops, backbone, settings), settings, checkpoints)
    results = [curves.log_result(f"member{index}", result) for index, result in enumerate(trainer.train_members(split))]
    val_records = records.loc[split.val]
    distributions = trainer.predict_distributions([result.network for result in results], split.val)
    age_min, age_max = val_records[["age_min", "age_max"]].to_numpy().T
    is_narrow = is_narrow_age_range(age_min, age_max)
    metadata = DldlMetadata(
        crop=backbone.crop_settings,
        faces=params.faces,
        network_id=backbone.id,
        settings=settings,
        epochs=[result.best_epoch for result in results],
        val_error=round(compute_validation_error(val_records, compute_median_age(distributions)), 3),
        tail=calibrate_tail_mass(distributions[is_narrow], age_min[is_narrow], age_max[is_narrow], settings.coverage),
    )
    log.info(
        "dldl: trained on %s faces on %s; the validation error is %.2f years.",
        f"{split.train.sum():,}",
        backbone.device.upper(),
        metadata.val_error,
    )
    weights = {f"member{index:02d}": export_weights(result.network) for index, result in enumerate(results)}
    return TrainedModel(metadata, weights)
