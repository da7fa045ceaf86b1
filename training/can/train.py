"""`ageline train can`: fits each variant's auto-encoders, readouts and calibrator, without opening a test shard."""

import logging
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from ...datasets.hardware import select_device
from ...schemas.methods.can import CanSettings, CanVariantSettings
from ..loop import CheckpointStore, TrainingConfig, TrainingResult, TrainingTask, run_training_loop
from ..model_io import UntrainedModelError
from ..splits import TrainValSplit, create_train_val_splits
from ..stages import StageContext, TrainedModel
from .data import GenuinePairSampler, IdentityDataset, IdentityShardReader
from .metrics import evaluate_retrieval
from .model import (
    AgeRegressor,
    CanMetadata,
    CanModel,
    CoupledEncoders,
    FaceEmbeddings,
    PcaLdaProjection,
    ScoreCalibrator,
    to_log_age,
)
from .network import CoupledAutoEncoders

log = logging.getLogger(__name__)

CAN_SGD_MOMENTUM = 0.9
MAX_CAN_VALIDATION_PHOTOS = 1500
CAN_MISSING_DATA_MESSAGE = (
    "It needs photos of named people, each at two or more ages, in enough folds to train and validate on."
)


@dataclass(frozen=True)
class CanTrainingOutput:
    model: CanModel
    training_result: TrainingResult[CoupledAutoEncoders]


@dataclass(frozen=True)
class CanTrainer:
    photos: IdentityDataset
    settings: CanSettings
    min_groups: int
    checkpoints: CheckpointStore

    def create_splits(self, trainable_mask: np.ndarray) -> list[TrainValSplit]:
        """Return the splits of `trainable_mask` that are usable, each limited to the maximum photo counts.

        Training needs genuine pairs of at least two people. Validation needs both genuine and impostor pairs.
        """
        photos = self.photos
        max_gap_years = min(variant.max_gap_years for variant in self.settings.get_variants().values())
        labeled_mask = trainable_mask & (photos.person_indices >= 0)
        if self.settings.sources:  # A benchmark's photos are loaded even if their source is not trained on.
            labeled_mask &= photos.records["source"].isin(self.settings.sources).to_numpy()
        usable_splits = []
        for split in create_train_val_splits(photos.records, labeled_mask, self.min_groups):
            train_mask = photos.limit_rows(split.train, self.settings.most_photos)
            val_mask = photos.limit_rows(split.val, MAX_CAN_VALIDATION_PHOTOS)
            sampler = GenuinePairSampler(photos.person_indices, photos.ages, train_mask, 0, max_gap_years)
            pairable_person_count = len(set(photos.person_indices[sampler.pairable_mask]))
            val_person_count = len(set(photos.person_indices[val_mask]))
            if pairable_person_count > 1 and 1 < val_person_count < np.count_nonzero(val_mask):
                usable_splits.append(TrainValSplit(train_mask, val_mask))
        return usable_splits

    def train_variant(
        self, input_name: str, variant: CanVariantSettings, splits: list[TrainValSplit]
    ) -> CanTrainingOutput:
        """Train a model on `photos.inputs[input_name]`.

        Its auto-encoders are trained on `splits[0].train`, and its readouts also on `splits[0].val`. The calibrator is
        fitted on validation pairs, each scored by a model that was not fitted to their people. With
        `variant.age_aware` those pairs come from all `splits`, and otherwise from the first.
        """
        inputs = self.photos.inputs[input_name]
        calibration_splits = splits if variant.age_aware else splits[:1]
        calibration_pairs = []
        first_fit = None
        for split in calibration_splits:
            result = self._fit_autoencoders(input_name, variant, split)
            encoders = _export_encoders(result.network, inputs[split.train].mean(axis=0))
            first_fit = first_fit or (result, encoders)
            embeddings = self._fit_readouts(encoders, inputs, split.train, variant)(inputs[split.val])
            val_people = self.photos.person_indices[split.val]
            first, second = np.triu_indices(len(val_people), 1)
            cosines = (embeddings.vectors @ embeddings.vectors.T)[first, second]
            is_genuine = val_people[first] == val_people[second]
            calibration_pairs.append((cosines, embeddings.log_ages[first], embeddings.log_ages[second], is_genuine))
        assert first_fit
        result, encoders = first_fit
        model = self._fit_readouts(encoders, inputs, splits[0].train | splits[0].val, variant)
        cosines, first_log_ages, second_log_ages, is_genuine = map(np.concatenate, zip(*calibration_pairs, strict=True))
        calibrator = ScoreCalibrator.fit(cosines, first_log_ages, second_log_ages, is_genuine, variant.age_aware)
        return CanTrainingOutput(replace(model, judge=calibrator), result)

    def fit_projection(self, features: np.ndarray, mask: np.ndarray, variant: CanVariantSettings) -> PcaLdaProjection:
        """Fit the identity readout to `features`, which has one row for each photo in `mask`."""
        return PcaLdaProjection.fit(
            features, self.photos.person_indices[mask], variant.pca, variant.lda, variant.shrinkage, variant.power
        )

    def _fit_readouts(
        self, encoders: CoupledEncoders, inputs: np.ndarray, mask: np.ndarray, variant: CanVariantSettings
    ) -> CanModel:
        projection = self.fit_projection(encoders.encode_identity(inputs[mask]), mask, variant)
        age_regressor = AgeRegressor.fit(encoders.encode_age(inputs[mask]), self.photos.ages[mask])
        return CanModel(encoders, projection, age_regressor)

    def _fit_autoencoders(
        self, input_name: str, variant: CanVariantSettings, split: TrainValSplit
    ) -> TrainingResult[CoupledAutoEncoders]:
        photos = self.photos
        inputs = photos.inputs[input_name]
        seed = self.settings.seed
        input_mean = inputs[split.train].mean(axis=0)
        log_ages = to_log_age(photos.ages)
        age_targets = torch.tensor((log_ages - log_ages[split.train].mean()) / log_ages[split.train].std()).float()
        sampler = GenuinePairSampler(photos.person_indices, photos.ages, split.train, 0, variant.max_gap_years)
        network = CoupledAutoEncoders(inputs.shape[1], variant, seed).to(photos.device)
        parameter_groups = [{"params": list(network.parameters()), "peak": variant.learning_rate}]
        is_adam = variant.optimiser == "adam"
        if is_adam:
            optimizer = torch.optim.Adam(parameter_groups, fused=True)
        else:
            optimizer = torch.optim.SGD(parameter_groups, momentum=CAN_SGD_MOMENTUM)

        def train_on_batch(row_indices: np.ndarray) -> Tensor:
            """Take an optimizer step on the reconstruction loss, and return the transfer loss for the loop's step."""
            network.steps += 1
            pairs = sampler.sample_pairs(row_indices, np.random.default_rng([seed, int(network.steps)]))
            batch = torch.from_numpy(inputs[pairs] - input_mean).to(photos.device)
            network.compute_reconstruction_loss(batch).backward()
            optimizer.step()
            optimizer.zero_grad()
            return network.compute_transfer_loss(batch, age_targets[torch.from_numpy(pairs)].to(photos.device), variant)

        def compute_validation_error() -> float:
            """Return the negated mean average precision of retrieval among the validation photos."""
            encoders = _export_encoders(network, input_mean)
            projection = self.fit_projection(encoders.encode_identity(inputs[split.train]), split.train, variant)
            embeddings = FaceEmbeddings(projection(encoders.encode_identity(inputs[split.val])))
            full_mask = np.ones(np.count_nonzero(split.val), bool)
            results = evaluate_retrieval(
                embeddings, photos.person_indices[split.val], photos.ages[split.val], full_mask, full_mask
            )
            return -float(np.nanmean(results["map"].to_numpy()))

        config = TrainingConfig(
            optimizer=optimizer,
            batch_size=variant.batch_size,
            epochs=variant.epochs,
            seed=seed,
            cache_key=(variant.model_dump(), input_name, seed),
            anneal_learning_rate=is_adam,
            validate_initial_weights=False,
        )
        task = TrainingTask(sampler.pairable_mask, train_on_batch, compute_validation_error, split.cache_key)
        return run_training_loop(network, task, config, self.checkpoints)


def train(context: StageContext[CanSettings]) -> TrainedModel:
    """Train every variant. Raise `UntrainedModelError` if the shards have no usable split."""
    workspace = context.workspace
    params = context.params
    shards = context.open_shards(IdentityShardReader)
    if not len(shards):
        raise UntrainedModelError(CAN_MISSING_DATA_MESSAGE)
    photos = IdentityDataset(shards, params.faces, workspace.cache_directory, select_device())
    settings = context.settings
    trainer = CanTrainer(photos, settings, params.scoring.min_groups, context.open_checkpoints(shards, photos))
    splits = trainer.create_splits(np.ones(len(shards), bool))
    if not splits:
        raise UntrainedModelError(CAN_MISSING_DATA_MESSAGE)
    weights = {}
    for name, variant in settings.get_variants().items():
        output = trainer.train_variant(name, variant, splits)
        context.curves.log_result(name, output.training_result, "map")
        weights[name] = output.model.to_arrays()
    person_count = len(set(photos.person_indices[splits[0].train | splits[0].val]))
    metadata = CanMetadata(
        crop=shards.index.crop, faces=params.faces, network_id=photos.id, settings=settings, people=person_count
    )
    log.info("can: trained on %d people on %s.", person_count, photos.device.upper())
    return TrainedModel(metadata, weights)


def _export_encoders(network: CoupledAutoEncoders, input_mean: np.ndarray) -> CoupledEncoders:
    """Return the encoders as NumPy arrays, without their noise units."""
    identity_width, age_width, _ = network.code_widths
    weights = network.weights["encoder"][..., : identity_width + age_width].detach().cpu().numpy()
    biases = network.biases["encoder"][..., : identity_width + age_width].detach().cpu().numpy()
    return CoupledEncoders(input_mean, weights, biases, np.array([identity_width]))
