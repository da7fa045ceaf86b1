"""`ageline train dcp`: trains one network per transfer, for the first seed. It never opens a test shard.

`DcpTrainer` implements the paper's two stages, an added self-training stage, and the baselines.
"""

import copy
import logging
from collections.abc import Callable
from dataclasses import dataclass, field, replace

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from ...datasets.hardware import select_device
from ...datasets.hashing import hash_json
from ...datasets.shards.reader import AgeLabeledReader
from ...schemas.methods.dcp import DcpSettings
from ..backbone import Backbone, FaceModelMetadata
from ..loop import CheckpointStore, TrainingResult, TrainingTask
from ..metrics import compute_validation_error
from ..model_io import UntrainedModelError
from ..network import AgeNetwork, NetworkInputs, create_network_inputs, fit_age_network
from ..splits import TrainValSplit
from ..stages import StageContext, TrainedModel
from ..torch_runtime import export_weights
from .data import SourcePairSampler, TransferSplit, create_transfer_split, explain_missing_transfer_data
from .losses import (
    AGE_THRESHOLD_COUNT,
    compute_alignment_loss,
    compute_feature_distances,
    compute_ranking_loss,
    decode_ordinal_age,
)

log = logging.getLogger(__name__)

UNFROZEN_LAYER_FRACTION = 0.5  # In a network trained from scratch, later stages freeze the first two convolutions.
SOURCE_LOSS_WEIGHT = 0.25  # The weight of the source faces' ranking loss during alignment.
LABELED_LOSS_WEIGHT = 0.3  # The weight of the labeled target faces' ranking loss during self-training.
LABELED_BATCH_SIZE = 16  # Labeled target faces per self-training step.
SELF_TRAINING_BATCH_SIZE = 64
CENTERING_PAIR_COUNT = 2000  # The minimum number of pairs from which the offset between populations is estimated.

LossFunction = Callable[[AgeNetwork, np.ndarray], Tensor]


class DcpMetadata(FaceModelMetadata):
    settings: DcpSettings


@dataclass(frozen=True)
class DcpTrainer:
    """Trains the method and its baselines. All that use target labels get the same labels and learning-rate trials."""

    records: pd.DataFrame
    inputs: NetworkInputs
    settings: DcpSettings
    checkpoints: CheckpointStore
    _cached_results: dict[str, TrainingResult] = field(default_factory=dict)
    """The results that later stages start from."""

    def fit_source_only(self, split: TransferSplit) -> TrainingResult[AgeNetwork]:
        """Train the first stage. It uses no target label, not even to select the epoch."""
        key = hash_json(split.source.cache_key, self.settings.seed, self.settings.cost_power)
        if key not in self._cached_results:
            self._cached_results[key] = self._fit_network(split.source, self._create_ranking_loss(), None, 1, "source")
        return self._cached_results[key]

    def fit_target_only(self, split: TransferSplit) -> TrainingResult[AgeNetwork]:
        return self._search_learning_rate(split.target, self._create_ranking_loss(), None, "target")

    def fit_pooled(self, split: TransferSplit) -> TrainingResult[AgeNetwork]:
        pooled_split = TrainValSplit(split.source.train | split.target.train, split.target.val)
        return self._search_learning_rate(pooled_split, self._create_ranking_loss(), None, "pooled")

    def fit_finetune(self, split: TransferSplit) -> TrainingResult[AgeNetwork]:
        return self._search_learning_rate(
            split.target, self._create_ranking_loss(), self.fit_source_only(split).network, "finetune"
        )

    def fit_two_stages(self, split: TransferSplit) -> TrainingResult[AgeNetwork]:
        """Train the paper's method: ranking on the source, then alignment with the target."""
        key = hash_json(split.source.cache_key, split.target.cache_key, self.settings.model_dump())
        if key not in self._cached_results:
            compute_loss = self._create_alignment_loss(split, self._create_label_tensor())
            self._cached_results[key] = self._search_learning_rate(
                split.target, compute_loss, self.fit_source_only(split).network, "aligned"
            )
        return self._cached_results[key]

    def fit_dcp(self, split: TransferSplit) -> TrainingResult[AgeNetwork]:
        """Train all three stages. The third repeats the alignment on all target faces.

        The unlabeled faces get pseudo-labels from two teachers that were trained in different ways.
        """
        aligned_result = self.fit_two_stages(split)
        epochs = self.settings.self_training_epochs
        if not (epochs and split.unlabeled.any()):
            return aligned_result
        centered_result = self._search_learning_rate(
            split.target, self._create_ranking_loss(), self._create_centered_network(split), "centred"
        )
        teachers = (aligned_result.network, centered_result.network)
        pseudo_labels = decode_ordinal_age(
            torch.cat([self.inputs.run_network(teacher, split.unlabeled) for teacher in teachers], dim=1)
        )
        labels = self._create_label_tensor()
        labels[split.unlabeled] = pseudo_labels[:, None].to(labels.device)
        labeled_rows = np.flatnonzero(split.target.train)
        compute_unlabeled_loss = self._create_alignment_loss(split, labels)
        compute_labeled_loss = self._create_ranking_loss()

        def compute_loss(network: AgeNetwork, rows: np.ndarray) -> Tensor:
            labeled_batch = labeled_rows[torch.randint(len(labeled_rows), (LABELED_BATCH_SIZE,)).numpy()]
            unlabeled_loss = compute_unlabeled_loss(network, rows)
            return unlabeled_loss + LABELED_LOSS_WEIGHT * compute_labeled_loss(network, labeled_batch)

        student_settings = self.settings.copy_with(epochs=epochs, batch_size=SELF_TRAINING_BATCH_SIZE)
        return replace(self, settings=student_settings)._fit_network(
            TrainValSplit(split.unlabeled, split.target.val),
            compute_loss,
            self.fit_source_only(split).network,
            1,
            f"student of {aligned_result.validation_errors}",
        )

    def estimate_ages(self, network: AgeNetwork, rows: np.ndarray) -> np.ndarray:
        return decode_ordinal_age(self.inputs.run_network(network, rows)).numpy()

    def _create_ranking_loss(self) -> LossFunction:
        labels = self._create_label_tensor()

        def compute_loss(network: AgeNetwork, rows: np.ndarray) -> Tensor:
            _, logits = network(self.inputs.augment_batch(rows))
            return compute_ranking_loss(logits, labels[rows], self.settings.cost_power)

        return compute_loss

    def _create_alignment_loss(self, split: TransferSplit, labels: Tensor) -> LossFunction:
        """Return the second stage's loss. Both populations pass through one network, and both have a ranking loss."""
        settings = self.settings
        ages = labels.mean(dim=1)
        sampler = SourcePairSampler(ages.cpu().numpy(), split.source.train)

        def compute_loss(network: AgeNetwork, target_rows: np.ndarray) -> Tensor:
            source_rows = sampler.sample_source_rows(target_rows)
            target_count = len(target_rows)
            features, logits = network(self.inputs.augment_batch(np.concatenate([target_rows, source_rows])))
            distances = compute_feature_distances(features[:target_count].repeat(2, 1), features[target_count:])
            age_gaps = ages[target_rows].repeat(2) - ages[source_rows]
            target_loss = compute_ranking_loss(logits[:target_count], labels[target_rows], settings.cost_power)
            source_loss = compute_ranking_loss(logits[target_count:], labels[source_rows], settings.cost_power)
            return (
                target_loss
                + SOURCE_LOSS_WEIGHT * source_loss
                + settings.alignment_weight * compute_alignment_loss(distances, age_gaps, settings.margin, settings.tau)
            )

        return compute_loss

    def _create_centered_network(self, split: TransferSplit) -> AgeNetwork:
        """Return a copy of the source network that subtracts the mean target-minus-source offset at equal age."""
        torch.manual_seed(self.settings.seed)
        network = copy.deepcopy(self.fit_source_only(split).network)
        target_rows = np.flatnonzero(split.target.train)
        sampler = SourcePairSampler(self._create_label_tensor().mean(dim=1).cpu().numpy(), split.source.train)
        repeated_rows = np.tile(target_rows, CENTERING_PAIR_COUNT // len(target_rows) + 1)
        same_age_rows = np.split(sampler.sample_source_rows(repeated_rows), 2)[0]
        target_mean = self.inputs.compute_features(network.backbone, target_rows).mean(dim=0)
        source_mean = self.inputs.compute_features(network.backbone, same_age_rows).mean(dim=0)
        network.mean += target_mean - source_mean
        return network

    def _create_label_tensor(self) -> Tensor:
        return torch.tensor(self.records[["age_min", "age_max"]].to_numpy(np.float32), device=self.inputs.device)

    def _search_learning_rate(
        self, split: TrainValSplit, compute_loss: LossFunction, initial_network: AgeNetwork | None, task_name: str
    ) -> TrainingResult[AgeNetwork]:
        """Train once per multiplier in `settings.trials`, and return the result with the lowest validation error."""
        results = (
            self._fit_network(split, compute_loss, initial_network, rate_multiplier, task_name)
            for rate_multiplier in self.settings.trials
        )
        return min(results, key=lambda result: min(result.validation_errors))

    def _fit_network(
        self,
        split: TrainValSplit,
        compute_loss: LossFunction,
        initial_network: AgeNetwork | None,
        rate_multiplier: float,
        task_name: str,
    ) -> TrainingResult[AgeNetwork]:
        """Train a copy of `initial_network`, or a new network if it is None. `task_name` is part of the cache key."""
        base_rate = self.settings.learning_rate if initial_network is None else self.settings.tuning_rate
        settings = self.settings.copy_with(learning_rate=rate_multiplier * base_rate)
        val_records = self.records.loc[split.val]
        if initial_network is None:
            network = self.inputs.create_network(split.train, AGE_THRESHOLD_COUNT, settings)
        else:
            network = copy.deepcopy(initial_network)
            if not settings.is_pretrained:
                network.unfreeze_top_layers(UNFROZEN_LAYER_FRACTION)

        def compute_error() -> float:
            return compute_validation_error(val_records, self.estimate_ages(network, split.val))

        cache_key = (task_name, split.cache_key)
        task = TrainingTask(split.train, lambda rows: compute_loss(network, rows), compute_error, cache_key)
        return fit_age_network(network, task, settings, self.checkpoints)


def train(context: StageContext[DcpSettings]) -> TrainedModel:
    workspace = context.workspace
    face_settings = context.params.faces
    settings = context.settings
    dataset = context.open_shards(AgeLabeledReader)
    records = dataset.records.to_pandas()
    curves = context.curves
    splits_by_transfer = {}
    for name, transfer in settings.transfers.items():
        split = create_transfer_split(records, transfer, settings.target_share, settings.seed)
        if split.is_usable:
            splits_by_transfer[name] = split
        else:
            log.info("dcp %s is not trained. %s", name, explain_missing_transfer_data(records, transfer))
    if not splits_by_transfer:
        raise UntrainedModelError("No entry of dcp.transfers has enough source and target data.")

    backbone = Backbone(settings, face_settings, dataset.index.crop, workspace.cache_directory, select_device())
    checkpoints = context.open_checkpoints(dataset, backbone)
    trainer = DcpTrainer(records, create_network_inputs(dataset.crops, backbone, settings), settings, checkpoints)
    networks = {}
    for name, split in splits_by_transfer.items():
        curves.log_result(f"{name}/ranking", trainer.fit_source_only(split))
        curves.log_result(f"{name}/alignment", trainer.fit_two_stages(split))
        networks[name] = export_weights(curves.log_result(f"{name}/final", trainer.fit_dcp(split)).network)
        source_count = split.source.train.sum()
        label_count = (split.target.train | split.target.val).sum()
        log.info(
            "dcp %s: trained on %s source faces and %s target labels.", name, f"{source_count:,}", f"{label_count:,}"
        )
    metadata = DcpMetadata(crop=backbone.crop_settings, faces=face_settings, network_id=backbone.id, settings=settings)
    return TrainedModel(metadata, networks)
