"""`ageline evaluate aging`: scores each variant on clips and photos, and writes before-and-after montages.

Each person's clips are scored with a policy that is trained without that person and then discarded. The montages show
faces, so they are stored with the data and never in Git.
"""

import logging
import shutil
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import batched
from pathlib import Path
from typing import Any

import cv2
import numpy as np

from ...datasets.file_io import write_bytes
from ...datasets.hardware import select_device
from ...datasets.shards.reader import AgeLabeledReader, ClipReader
from ...schemas.methods.aging import AgingSettings, EvaluationSettings
from ..loop import CheckpointStore
from ..metrics import hash_sample_keys, write_sample_results
from ..model_io import UntrainedModelError, load_model
from ..results import write_predictions
from ..splits import get_trainable_mask, select_scored_rows
from ..stages import StageContext
from ..torch_runtime import load_weights
from .data import FaceSequence, list_stored_faces, load_clip_sequences, sample_round_robin, select_records_with_ages
from .gallery import load_model_gallery
from .metrics import AgeIdentityEvaluator, AgingMetricAccumulator, SequenceScorer
from .model import STUDENT_WEIGHTS_KEY, AgingMetadata
from .policy import NeighborPolicy
from .reinforce import MAX_POLICY_TRAINING_CLIPS, NeighborPolicyTrainer
from .student import FastFaceEditor, StudentNetwork
from .variants import NeighborVariants, invert_photos

log = logging.getLogger(__name__)

CAPTION_HEIGHT_PX = 22
MONTAGE_COLUMN_COUNT = 8
PHOTO_MONTAGE_COUNT = 3
AGING_DETAIL_COLUMNS = [
    "age",
    "error_years",
    "inconsistency",
    "misfit",
    "age_shift_years",
    "identity_cosine",
    "flicker",
    "realised_inconsistency",
    "flicker_gain",
    "reference_cosine",
]
AGING_PREDICTION_COLUMNS = [name for name in AGING_DETAIL_COLUMNS if name != "age"]  # The manifest has `age`.


class _SharedBackboneError(Exception):
    """The feature network has the same architecture as a network that scores its output."""


class AgingEvaluationContext:
    """The trained model with its gallery, evaluator and clip folds, for both the evaluation and the study."""

    def __init__(self, context: StageContext[AgingSettings]) -> None:
        workspace = context.workspace
        self.model, weights = load_model(workspace.get_model_directory("aging"), AgingMetadata)
        self.settings = context.settings.trial
        synthesis = self.model.settings.synthesis
        device = select_device()
        self.evaluator = AgeIdentityEvaluator(workspace, device)
        self.photos = context.open_shards(AgeLabeledReader)
        if self.evaluator.uses_architecture(synthesis.network):
            raise _SharedBackboneError(
                f"aging.synthesis.network={synthesis.network} has the same architecture as a network that scores its "
                "output. Choose a different one."
            )
        self.evaluator.model.check_crop(self.photos.index.crop)
        self.gallery = load_model_gallery(self.photos, self.model, workspace.cache_directory, device)
        self._student = load_weights(StudentNetwork(synthesis.input_px), weights[STUDENT_WEIGHTS_KEY]).to(device)
        clips = context.open_shards(ClipReader)
        self.folds = list_clip_folds(clips, self.settings, context.params.scoring.min_groups, synthesis.input_px)

    def predict_fast_residuals(self, sequence: FaceSequence) -> np.ndarray:
        editor = FastFaceEditor(self._student, self.model, sequence.create_request(self.settings.years))
        return editor(sequence.windows)

    def iter_clips_with_policies(
        self, checkpoints: CheckpointStore, **policy_overrides: Any
    ) -> Iterator[tuple[FaceSequence, NeighborPolicy | None]]:
        """Yield each test clip with a policy trained without its person, or None if too few people remain.

        `policy_overrides` replace fields of the policy's settings.
        """
        policy_settings = self.model.settings.policy.model_copy(update=policy_overrides)
        settings = self.model.settings.model_copy(update={"policy": policy_settings})
        trainer = NeighborPolicyTrainer(self.gallery, settings, checkpoints)
        results_by_keys = {}
        for test_clips, training_clips in self.folds:
            keys = tuple(clip.record.key for clip in training_clips)
            if keys not in results_by_keys:
                results_by_keys[keys] = trainer.fit(training_clips)
            result = results_by_keys[keys]
            for clip in test_clips:
                # Yield a copy, so that its cached windows are freed when the caller drops it.
                yield replace(clip), result.network if result else None


def evaluate(context: StageContext[AgingSettings]) -> dict[str, Any]:
    workspace = context.workspace
    clip_scores = AgingMetricAccumulator(context.params.scoring.seed)
    photo_scores = AgingMetricAccumulator(context.params.scoring.seed)
    montage_directory = workspace.aging_strips_directory
    shutil.rmtree(montage_directory, ignore_errors=True)
    montage_directory.mkdir(parents=True)
    evaluation = load_aging_evaluation_context(context)
    if evaluation:
        checkpoints = context.open_checkpoints(evaluation.photos, evaluation.gallery)
        for clip, policy in evaluation.iter_clips_with_policies(checkpoints):
            _evaluate_aged_clip(evaluation, clip, policy, clip_scores, montage_directory)
        _evaluate_aged_photos(evaluation, photo_scores, montage_directory)

    metrics: dict[str, Any] = clip_scores.count_samples() | clip_scores.aggregate_variants()
    photo_counts = photo_scores.count_samples()
    if photo_counts:
        metrics["photos"] = photo_counts | photo_scores.aggregate_variants()
    for set_name, set_metrics in (("clips", metrics), ("photos", metrics.get("photos", {}))):
        fast_metrics = set_metrics.get("fast")
        if fast_metrics:
            log.info(
                "aging, fast, on %d %s of %d people: age shift %+.1f years, MAE %.1f years, identity cosine %.2f.",
                set_metrics["n"],
                set_name,
                set_metrics["people"],
                fast_metrics["age_shift_years"],
                fast_metrics["mae"],
                fast_metrics["identity_cosine"],
            )
        elif evaluation:
            log.info(
                "aging is not scored on %s. It needs some with an age below aging.trial.under=%g.",
                set_name,
                evaluation.settings.under,
            )
    tables = (clip_scores.create_detail_table("clips"), photo_scores.create_detail_table("photos"))
    tables = [table for table in tables if len(table)]
    write_predictions(workspace, "aging", tables, ["set", *AGING_PREDICTION_COLUMNS])
    hashed_tables = (table.assign(key=hash_sample_keys(table)) for table in tables)
    write_sample_results(
        workspace.get_detail_directory("aging") / "errors.csv", hashed_tables, AGING_DETAIL_COLUMNS, "%.3f"
    )
    return metrics


def load_aging_evaluation_context(context: StageContext[AgingSettings]) -> AgingEvaluationContext | None:
    """Return the evaluation context, or log why the model cannot be scored and return None."""
    try:
        return AgingEvaluationContext(context)
    except (UntrainedModelError, _SharedBackboneError) as error:
        log.info("aging is not scored. %s", error)
        return None


def select_evaluation_photos(
    photos: AgeLabeledReader, split: str, settings: EvaluationSettings, input_px: int
) -> list[FaceSequence]:
    """Return up to `settings.photos` photos of `split` with an age below `settings.under`."""
    records = select_records_with_ages(photos.records.to_pandas())
    is_eligible = (records["split"] == split) & (records["age"] < settings.under)
    records = sample_round_robin(records.loc[is_eligible], settings.photos)
    return [
        FaceSequence(row, [face], input_px)
        for row, face in zip(records.itertuples(), list_stored_faces(records, photos.crops), strict=True)
    ]


def list_clip_folds(
    clips: ClipReader, settings: EvaluationSettings, min_groups: int, input_px: int
) -> list[tuple[list[FaceSequence], list[FaceSequence]]]:
    """Return one fold per person: that person's clips to score, and other people's clips to train on.

    In a source with at least `min_groups` groups, only the test split is scored.
    """
    records = select_records_with_ages(clips.records.to_pandas())
    is_eligible = (records["age"] < settings.under) & select_scored_rows(records, min_groups)
    folds = []
    for group, test_records in sample_round_robin(records.loc[is_eligible], settings.clips).groupby("group"):
        trainable_mask = get_trainable_mask(records, (records["group"] == group).to_numpy(), min_groups)
        training_records = sample_round_robin(records.loc[trainable_mask], MAX_POLICY_TRAINING_CLIPS)
        test_clips = load_clip_sequences(test_records, clips, input_px)
        training_clips = load_clip_sequences(training_records, clips, input_px)
        folds.append((test_clips, training_clips))
    return folds


def write_montage(path: Path, crops_by_caption: Mapping[str, Sequence[np.ndarray]]) -> None:
    """Write a PNG with one row of RGB crops below each caption."""
    rows = []
    for caption, crops in crops_by_caption.items():
        background = np.full((CAPTION_HEIGHT_PX, sum(crop.shape[1] for crop in crops), 3), 255, np.uint8)
        rows.append(cv2.putText(background, caption, (4, 16), cv2.FONT_HERSHEY_SIMPLEX, 0.5, (0, 0, 0), 1, cv2.LINE_AA))
        rows.append(np.hstack(crops))
    write_bytes(path, cv2.imencode(".png", cv2.cvtColor(np.vstack(rows), cv2.COLOR_RGB2BGR))[1].tobytes())


def _evaluate_aged_clip(
    evaluation: AgingEvaluationContext,
    clip: FaceSequence,
    policy: NeighborPolicy | None,
    accumulator: AgingMetricAccumulator,
    montage_directory: Path,
) -> None:
    """Score each variant on `clip`, and write its montage.

    Only the last frames are inverted: by then, `frozen` and `policy` have had time to drift from the nearest neighbors.
    """
    years = evaluation.settings.years
    tail = slice(-evaluation.settings.inverted_frames, None)
    variants = NeighborVariants(evaluation.gallery, clip, years)
    fast_residuals = evaluation.predict_fast_residuals(clip)
    weights = variants.compute_baseline_weights()
    if policy:
        weights["policy"] = variants.compute_policy_weights(policy)
    tail_residuals = variants.invert_variants(weights, tail) | {"fast": fast_residuals[tail]}
    clip_scorer = SequenceScorer(evaluation.evaluator, clip, years)
    tail_scorer = SequenceScorer(evaluation.evaluator, clip, years, tail)
    scores = {
        name: variants.score_weights(weights[name]) | tail_scorer.score_residuals(tail_residuals[name])
        for name in weights
    }
    scores["fast"] = clip_scorer.score_residuals(fast_residuals)
    for name, residuals in tail_residuals.items():
        inconsistency = tail_scorer.compute_realized_inconsistency(evaluation.gallery, residuals)
        scores[name]["realised_inconsistency"] = inconsistency
    accumulator.add_scores(
        clip, {"unchanged": clip_scorer.score_original()} | scores, tail_scorer.compute_flicker_gains(tail_residuals)
    )

    clip_indices = _select_montage_indices(len(fast_residuals))
    tail_indices = _select_montage_indices(len(fast_residuals[tail]))
    age = clip.record.age
    crops_by_caption = {
        f"whole clip, at {age:g}": [clip_scorer.render_crop(index) for index in clip_indices],
        f"fast, at {age + years:g}": [clip_scorer.render_crop(index, fast_residuals) for index in clip_indices],
        "last frames": [tail_scorer.render_crop(index) for index in tail_indices],
    }
    for name in weights:
        crops_by_caption[name] = [tail_scorer.render_crop(index, tail_residuals[name]) for index in tail_indices]
    write_montage(montage_directory / f"{clip.record.key}.png", crops_by_caption)


def _select_montage_indices(frame_count: int) -> np.ndarray:
    return np.linspace(0, frame_count - 1, MONTAGE_COLUMN_COUNT).round().astype(int)


def _evaluate_aged_photos(
    evaluation: AgingEvaluationContext, accumulator: AgingMetricAccumulator, montage_directory: Path
) -> None:
    gallery = evaluation.gallery
    years = evaluation.settings.years
    photos = select_evaluation_photos(evaluation.photos, "test", evaluation.settings, gallery.network.input_px)
    montage_columns = []
    for photo, inverted_residual in zip(photos, invert_photos(gallery, photos, years), strict=True):
        scorer = SequenceScorer(evaluation.evaluator, photo, years)
        variants = {"independent": inverted_residual[None], "fast": evaluation.predict_fast_residuals(photo)}
        scores = {"unchanged": scorer.score_original()}
        scores |= {name: scorer.score_residuals(residuals) for name, residuals in variants.items()}
        accumulator.add_scores(photo, scores)
        if len(montage_columns) < PHOTO_MONTAGE_COUNT * MONTAGE_COLUMN_COUNT:
            montage_columns.append([scorer.render_crop(0, residuals) for residuals in (None, *variants.values())])
    captions = ("before", f"independent, {years:g} years on", f"fast, {years:g} years on")
    for index, columns in enumerate(batched(montage_columns, MONTAGE_COLUMN_COUNT, strict=False)):
        rows = zip(*columns, strict=True)
        write_montage(montage_directory / f"photos-{index}.png", dict(zip(captions, rows, strict=True)))
