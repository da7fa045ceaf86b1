"""`ageline train aging`: trains the student network and the neighbor policy.

Test clips are opened only to exclude their people from the gallery.
"""

import logging
from collections.abc import Sequence

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from ...datasets.hardware import select_device
from ...datasets.hashing import hash_bytes
from ...datasets.shards.reader import AgeLabeledReader, ClipReader
from ...schemas.methods.aging import NON_TRAINING_SETTINGS, AgingSettings
from ..loop import CheckpointStore, TrainingConfig, TrainingResult, TrainingTask, create_batch_rng, run_training_loop
from ..model_io import UntrainedModelError
from ..stages import StageContext, TrainedModel
from ..torch_runtime import export_weights
from .data import StoredFace, list_stored_faces, load_clip_sequences, sample_round_robin, select_records_with_ages
from .directions import AgePrototypes, FeatureTarget
from .gallery import (
    MIN_GALLERY_PHOTOS,
    AgingGallery,
    create_aging_gallery,
    hash_gallery_records,
    select_gallery_records,
)
from .model import POLICY_WEIGHTS_KEY, STUDENT_WEIGHTS_KEY, AgingMetadata
from .reinforce import MAX_POLICY_TRAINING_CLIPS, NeighborPolicyTrainer
from .student import StudentNetwork
from .tensors import compute_step_length, compute_total_variation, windows_to_tensor

log = logging.getLogger(__name__)

DISTILLATION_BATCH_SIZE = 8
TYPICAL_MAX_AGE_GAP_YEARS = 35
UNBOUNDED_AGE_GAP_FRACTION = 0.2  # This fraction of the samples may exceed TYPICAL_MAX_AGE_GAP_YEARS.
MAX_AGING_VALIDATION_PHOTOS = 64
MIN_AGE_SPAN_YEARS = 10  # Between the 10th and the 90th percentile of the gallery's ages.
AGING_REQUIREMENTS_MESSAGE = (
    f"It needs face photos: at least {MIN_GALLERY_PHOTOS} in the train split, with ages that span "
    f"{MIN_AGE_SPAN_YEARS} years, and at least one in the val split."
)


def train(context: StageContext[AgingSettings]) -> TrainedModel:
    workspace = context.workspace
    face_settings = context.params.faces
    photos = context.open_shards(AgeLabeledReader)
    clips = ClipReader(workspace.dataset_directory)
    settings = context.settings.apply_preset()
    curves = context.curves
    ages = select_gallery_records(photos, settings.synthesis.gallery_photos)["age"].to_numpy()
    clip_records = clips.records.to_pandas()
    val_records = select_records_with_ages(photos.records.to_pandas().query("split == 'val'"))
    val_records = val_records.loc[~val_records["group"].isin(clip_records["group"])]
    val_records = sample_round_robin(val_records, MAX_AGING_VALIDATION_PHOTOS)
    if (
        len(ages) < MIN_GALLERY_PHOTOS
        or val_records.empty
        or np.ptp(np.quantile(ages, (0.1, 0.9))) < MIN_AGE_SPAN_YEARS
    ):
        raise UntrainedModelError(AGING_REQUIREMENTS_MESSAGE)

    gallery = create_aging_gallery(
        photos, settings.synthesis, face_settings, workspace.cache_directory, select_device()
    )
    input_px = settings.synthesis.input_px
    allowed_mask = gallery.exclude_people(load_clip_sequences(clip_records, clips, input_px))
    checkpoints = context.open_checkpoints(photos, gallery)
    val_photos = list_stored_faces(val_records, photos.crops)
    student_result = distill_student(gallery, allowed_mask, val_records, val_photos, settings, checkpoints)
    networks = {STUDENT_WEIGHTS_KEY: export_weights(curves.log_result("fast", student_result, "fit").network)}

    policy_records = select_records_with_ages(clip_records.query("split != 'test'"))
    if settings.sources:
        policy_records = policy_records.loc[policy_records["source"].isin(settings.sources)]
    policy_clips = load_clip_sequences(sample_round_robin(policy_records, MAX_POLICY_TRAINING_CLIPS), clips, input_px)
    policy_result = NeighborPolicyTrainer(gallery, settings, checkpoints).fit(policy_clips)
    if policy_result:
        networks[POLICY_WEIGHTS_KEY] = export_weights(curves.log_result("policy", policy_result, "reward").network)
    else:
        log.info("The aging policy is not trained. It needs clips of at least two people outside the test split.")

    metadata = AgingMetadata(
        crop=gallery.crop_settings,
        faces=face_settings,
        settings=AgingSettings(**settings.model_dump(exclude=NON_TRAINING_SETTINGS)),
        ages=gallery.age_range,
        gallery=hash_gallery_records(gallery.records),
    )
    log.info("aging: trained on %s photos on %s.", f"{allowed_mask.sum():,}", gallery.device.upper())
    return TrainedModel(metadata, networks)


def distill_student(
    gallery: AgingGallery,
    allowed_mask: np.ndarray,
    val_records: pd.DataFrame,
    val_photos: Sequence[StoredFace],
    settings: AgingSettings,
    checkpoints: CheckpointStore,
) -> TrainingResult[StudentNetwork]:
    """Train the student on the gallery photos in `allowed_mask`.

    It minimizes the inversion loss directly, so no frame has to be inverted to provide a training target.
    """
    fast_settings = settings.fast
    device = gallery.device
    input_px = gallery.network.input_px
    prototypes = AgePrototypes(gallery, allowed_mask)
    photos = [*gallery.photos, *val_photos]
    photo_ages = np.concatenate([gallery.ages, val_records["age"].to_numpy(np.float32)])
    val_descriptors = gallery.describe_faces(val_photos)
    poses = np.concatenate([prototypes.assign_poses(gallery.descriptors), prototypes.assign_poses(val_descriptors)])
    min_age, max_age = gallery.age_range
    torch.manual_seed(settings.seed)
    student = StudentNetwork(input_px).to(device)

    def compute_loss(indices: np.ndarray, rng: np.random.Generator) -> Tensor:
        ages = photo_ages[indices].clip(min_age, max_age)
        max_gaps = np.where(rng.random(len(indices)) < UNBOUNDED_AGE_GAP_FRACTION, np.inf, TYPICAL_MAX_AGE_GAP_YEARS)
        target_ages = rng.uniform((ages - max_gaps).clip(min_age), (ages + max_gaps).clip(max=max_age))
        windows = np.stack([photos[index].extract_window(input_px).pixels for index in indices])
        faces = windows_to_tensor(windows, device)
        directions = torch.stack(
            [
                prototypes.compute_direction(pose_index, age, target_age)
                for pose_index, age, target_age in zip(poses[indices], ages, target_ages, strict=True)
            ]
        )
        age_tensor = faces.new_tensor(ages)
        target_age_tensor = faces.new_tensor(target_ages)
        age_gaps = target_age_tensor - age_tensor
        target = FeatureTarget(gallery, faces, directions, age_gaps, fast_settings.strength)
        residuals = student(faces, age_tensor, target_age_tensor)
        distances = target.compute_squared_distances(faces + residuals)
        losses = distances + fast_settings.smoothness * compute_total_variation(residuals)
        # Normalize by the squared step length, so that large age gaps do not dominate the loss.
        return (losses / (0.5 + compute_step_length(age_gaps) ** 2)).mean()

    def compute_batch_loss(indices: np.ndarray) -> Tensor:
        rng = create_batch_rng()
        return compute_loss(rng.choice(np.flatnonzero(allowed_mask), len(indices)), rng)

    @torch.no_grad()
    def compute_validation_error() -> float:
        rng = np.random.default_rng(0)
        val_indices = np.arange(len(gallery.photos), len(photos))
        losses = [
            compute_loss(val_indices[start : start + DISTILLATION_BATCH_SIZE], rng).item()
            for start in range(0, len(val_indices), DISTILLATION_BATCH_SIZE)
        ]
        return float(np.mean(losses))

    parameter_groups = [{"params": student.parameters(), "peak": fast_settings.learning_rate}]
    config = TrainingConfig(
        optimizer=torch.optim.AdamW(parameter_groups, betas=(0.9, 0.98), fused=True),
        batch_size=DISTILLATION_BATCH_SIZE,
        epochs=fast_settings.epochs,
        seed=settings.seed,
        cache_key=settings.model_dump(exclude={"policy", *NON_TRAINING_SETTINGS}),
        max_gradient_norm=0.1,
    )
    task = TrainingTask(
        np.ones(fast_settings.epoch_photos, bool),
        compute_batch_loss,
        compute_validation_error,
        hash_bytes(allowed_mask.tobytes()),
    )
    return run_training_loop(student, task, config, checkpoints)
