"""Scores aged faces by age, identity and temporal consistency, and aggregates the scores into metrics."""

from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property, partial
from itertools import pairwise
from typing import Any, NamedTuple

import cv2
import numpy as np
import pandas as pd

from ...datasets.faces.backend import load_backend
from ...datasets.faces.crop import decode_crop, encode_crop
from ...datasets.faces.geometry import extract_standard_view
from ...datasets.hardware import Device, get_thread_count
from ...schemas.workspace import Workspace
from ..dldl.model import compute_age_quantile
from ..dldl.predict import Predictor
from ..features import l2_normalize
from ..metrics import bootstrap_metric, compute_mean_with_interval, describe_test_set, round_metrics
from .data import FaceSequence
from .gallery import AgingGallery
from .window import get_face_mask, get_pixel_grid, remap_pixels

MIN_WARP_ERROR = 0.25  # In gray levels: the quantization error of 8-bit frames.
MAX_EVALUATED_FRAMES = 20  # Per sequence, for age and identity.
FLICKER_CURVE_GAINS = (0.4, 0.7, 1)  # The residual scales at which flicker and age shift are sampled.
TIE_BREAK_YEARS = 1e-6  # Keeps the age shifts of a flicker curve strictly increasing, as `np.interp` requires.
AGING_INTERVAL_METRICS = ("mae", "age_shift_years", "identity_cosine", "flicker", "flicker_gain", "inconsistency")
GAIN_BASELINE_BY_METRIC = {"inconsistency": "independent", "misfit": "frozen"}
SEQUENCE_LABEL_COLUMNS = ["key", "sha256", "group", "age", "age_min", "age_max"]

AgingScores = dict[str, float]


class FlickerMetric:
    """The optical-flow warp error of the edited face, divided by that of the input.

    The flow is computed on the input, with a different algorithm from the one that `TemporalSmoother` uses.
    """

    def __init__(self, windows: np.ndarray) -> None:
        self._windows = windows
        gray_windows = [cv2.cvtColor(window, cv2.COLOR_RGB2GRAY) for window in windows]
        flows = (
            cv2.calcOpticalFlowFarneback(
                current, previous, np.zeros((*previous.shape, 2), np.float32), 0.5, 3, 11, 3, 5, 1.1, 0
            )
            for previous, current in pairwise(gray_windows)
        )
        self._source_coordinates = [get_pixel_grid(len(flow)) + flow for flow in flows]
        self._input_warp_error = self._compute_warp_error(windows)

    def compute_ratio(self, residuals: np.ndarray) -> float:
        return self._compute_warp_error(apply_residuals(self._windows, residuals)) / self._input_warp_error

    def _compute_warp_error(self, frames: np.ndarray) -> float:
        face_mask = get_face_mask(frames.shape[1])
        frame_pairs = pairwise(frames.astype(np.float32))
        errors = []
        for (previous, current), source_coordinates in zip(frame_pairs, self._source_coordinates, strict=True):
            warped = remap_pixels(previous, source_coordinates)
            errors.append((np.abs(current - warped) * face_mask).mean() / face_mask.mean())
        return max(float(np.mean(errors)), MIN_WARP_ERROR)


class AgeIdentityPredictions(NamedTuple):
    ages: np.ndarray
    embeddings: np.ndarray
    """One unit vector per face."""


class AgeIdentityEvaluator:
    """Predicts the age and identity of aged faces, with networks that were not used to age them."""

    def __init__(self, workspace: Workspace, device: Device) -> None:
        self._predictor = Predictor(workspace.root, device)
        self._executor = ThreadPoolExecutor(get_thread_count(device))
        self.model = self._predictor.model
        self._backend = load_backend(self.model.faces, workspace.cache_directory, device)

    def uses_architecture(self, network_name: str) -> bool:
        """Return whether the age or identity network has the architecture of `network_name`, with any weights."""
        network_ids = (self.model.network_id, self._backend.network_id)
        return network_name.partition(".")[0] in (network_id.partition(".")[0] for network_id in network_ids)

    def predict_crops(self, crops: Sequence[np.ndarray]) -> AgeIdentityPredictions:
        predictions = self._executor.map(self._predict_crop, crops)
        return AgeIdentityPredictions(*map(np.concatenate, zip(*predictions, strict=True)))

    def _predict_crop(self, crop: np.ndarray) -> AgeIdentityPredictions:
        distribution = self._predictor.predict_distribution(encode_crop(crop, self.model.crop))
        embedding = self._backend.compute_raw_embeddings(extract_standard_view(crop, self.model.crop)[None])
        median_age = compute_age_quantile(distribution[None], 0.5)
        return AgeIdentityPredictions(median_age, embedding / np.linalg.norm(embedding))


class SequenceScorer:
    """Scores residuals for the frames `frame_slice` of one sequence, against a target age `years` above its label."""

    def __init__(
        self, evaluator: AgeIdentityEvaluator, sequence: FaceSequence, years: float, frame_slice: slice = slice(None)
    ) -> None:
        self._evaluator = evaluator
        self._target_age = sequence.record.age + years
        self._frames = sequence.frames[frame_slice]
        self._windows = sequence.windows[frame_slice]
        self._pixels = np.stack([window.pixels for window in self._windows])
        stride = -(-len(self._frames) // MAX_EVALUATED_FRAMES)  # Ceiling division.
        self._evaluated_indices = range(0, len(self._frames), stride)
        self._original_predictions = evaluator.predict_crops(
            [decode_crop(self._frames[index].crop.read()) for index in self._evaluated_indices]
        )
        reference_crops = [decode_crop(photo.read()) for photo in sequence.references]
        self._reference_predictions = evaluator.predict_crops(reference_crops) if reference_crops else None

    def render_crop(self, index: int, residuals: np.ndarray | None = None) -> np.ndarray:
        """Return the crop of frame `index`, with `residuals[index]` added if `residuals` is given."""
        frame = self._frames[index]
        if residuals is None:
            return decode_crop(frame.crop.read())
        return frame.apply_residual(residuals[index], self._windows[index])

    def score_original(self) -> AgingScores:
        scores = self._score_predictions(self._original_predictions)
        return {name: score for name, score in scores.items() if name.startswith(("mae", "reference"))}

    def score_residuals(self, residuals: np.ndarray) -> AgingScores:
        temporal_scores = {}
        if len(residuals) > 1:
            temporal_scores = {"flicker": self._flicker_metric.compute_ratio(residuals), "frames": len(residuals)}
        return self._score_predictions(self._predict_edited(residuals)) | temporal_scores

    def compute_flicker_gains(self, residuals_by_variant: Mapping[str, np.ndarray]) -> dict[str, AgingScores]:
        """Return each variant's reduction in flicker relative to `independent`, in percent.

        The two are compared at equal age shift: the one with the larger shift is scaled down to the other's.
        """
        curves = {name: self._compute_flicker_curve(residuals) for name, residuals in residuals_by_variant.items()}
        baseline_shifts, baseline_flickers = curves.pop("independent")
        gains = {}
        for name, (shifts, flickers) in curves.items():
            shift = min(shifts[-1], baseline_shifts[-1])
            ratio = np.interp(shift, shifts, flickers) / np.interp(shift, baseline_shifts, baseline_flickers)
            gains[name] = {"flicker_gain": float(100 * (1 - ratio))}
        return gains

    def compute_realized_inconsistency(self, gallery: AgingGallery, residuals: np.ndarray) -> float:
        """Return the inconsistency of the feature displacement that `residuals` cause. It is defined for `fast` too."""
        edited_windows = [
            window._replace(pixels=pixels)
            for window, pixels in zip(self._windows, apply_residuals(self._pixels, residuals), strict=True)
        ]
        return compute_inconsistency(
            gallery.describe_windows(edited_windows).sketches - gallery.describe_windows(self._windows).sketches
        )

    @cached_property
    def _flicker_metric(self) -> FlickerMetric:
        return FlickerMetric(self._pixels)

    def _compute_flicker_curve(self, residuals: np.ndarray) -> tuple[np.ndarray, list[float]]:
        """Return the age shifts and the flicker ratios of `residuals` at gain 0 and at each of FLICKER_CURVE_GAINS."""
        shifts = [0, *(self._compute_age_shift(gain * residuals) for gain in FLICKER_CURVE_GAINS)]
        flickers = [1, *(self._flicker_metric.compute_ratio(gain * residuals) for gain in FLICKER_CURVE_GAINS)]
        return np.maximum.accumulate(shifts) + TIE_BREAK_YEARS * np.arange(len(shifts)), flickers

    def _predict_edited(self, residuals: np.ndarray) -> AgeIdentityPredictions:
        return self._evaluator.predict_crops([self.render_crop(index, residuals) for index in self._evaluated_indices])

    def _compute_age_shift(self, residuals: np.ndarray) -> float:
        return self._score_predictions(self._predict_edited(residuals))["age_shift_years"]

    def _score_predictions(self, predictions: AgeIdentityPredictions) -> AgingScores:
        scores = {
            "age_shift_years": (predictions.ages - self._original_predictions.ages).mean(),
            "mae": np.abs(predictions.ages - self._target_age).mean(),
            "identity_cosine": (predictions.embeddings * self._original_predictions.embeddings).sum(axis=1).mean(),
        }
        if self._reference_predictions is not None:
            cosines = predictions.embeddings @ self._reference_predictions.embeddings.T
            scores["reference_cosine"] = cosines.max(axis=1).mean()
        return {name: float(score) for name, score in scores.items()}


class AgingMetricAccumulator:
    """Aggregates per-sequence scores into means with bootstrap confidence intervals."""

    def __init__(self, seed: int) -> None:
        self._seed = seed
        self._rows: list[dict[str, Any]] = []

    def add_scores(
        self,
        sequence: FaceSequence,
        scores_by_variant: dict[str, AgingScores],
        extra_scores_by_variant: dict[str, AgingScores] | None = None,
    ) -> None:
        labels = {name: getattr(sequence.record, name) for name in SEQUENCE_LABEL_COLUMNS}
        for variant, scores in scores_by_variant.items():
            extra_scores = (extra_scores_by_variant or {}).get(variant, {})
            self._rows.append(labels | {"variant": variant} | scores | extra_scores)

    def count_samples(self) -> dict[str, Any]:
        """Return the test set's counts and fingerprint, or an empty dict if nothing was scored."""
        if not self._rows:
            return {}
        sequences = pd.DataFrame(self._rows).drop_duplicates("key")
        counts = {name: value for name, value in describe_test_set(sequences).items() if name != "n_mae"}
        counts["people"] = len(set(sequences["group"]))
        reference_count = sum(row["variant"] == "unchanged" and "reference_cosine" in row for row in self._rows)
        if reference_count:
            counts["n_reference"] = reference_count
        return counts

    def aggregate_variants(self) -> dict[str, dict[str, Any]]:
        """Return the mean scores of each variant, with intervals for AGING_INTERVAL_METRICS."""
        table = pd.DataFrame(self._rows)
        metrics_by_variant = {}
        for variant in dict.fromkeys(row["variant"] for row in self._rows):
            rows = table.loc[table["variant"] == variant]
            score_columns = rows.drop(columns=[*SEQUENCE_LABEL_COLUMNS, "variant"]).dropna(axis=1, how="all")
            metrics = {}
            for name, values in score_columns.items():
                summary = compute_mean_with_interval(name, values.to_numpy(float), rows["group"].to_numpy(), self._seed)
                metrics |= summary if name in AGING_INTERVAL_METRICS else {name: summary[name]}
            if variant == "policy":
                metrics |= self._compute_gains(table, variant)
            metrics_by_variant[variant] = round_metrics(metrics)
        return metrics_by_variant

    def create_detail_table(self, set_name: str) -> pd.DataFrame:
        """Return one row per sequence and variant."""
        table = pd.DataFrame(self._rows)
        if table.empty:
            return table
        return table.assign(set=f"{set_name}." + table["variant"]).rename(columns={"mae": "error_years"})

    def _compute_gains(self, table: pd.DataFrame, variant: str) -> AgingScores:
        """Return the gains of `variant` over GAIN_BASELINE_BY_METRIC on the same clips, in percent of the baseline."""
        gains = {}
        for metric, baseline in GAIN_BASELINE_BY_METRIC.items():
            if metric not in table:
                continue
            scores = table.pivot(index=["key", "group"], columns="variant", values=metric)
            pairs = scores.reindex(columns=[variant, baseline])
            pairs = pairs.loc[pairs[variant].notna() & (pairs[baseline] > 0)]
            if len(pairs):
                compute_gain = partial(_compute_relative_gain, *pairs.to_numpy().T)
                groups = pairs.index.get_level_values("group").to_numpy()
                gains |= bootstrap_metric(f"{metric}_gain", compute_gain, groups, self._seed)
        return gains


def compute_inconsistency(directions: np.ndarray) -> float:
    """Return the mean frame-to-frame change of `directions`, in percent of their length."""
    return 100 * float(np.linalg.norm(np.diff(l2_normalize(directions), axis=0), axis=1).mean())


def apply_residuals(windows: np.ndarray, residuals: np.ndarray) -> np.ndarray:
    return (windows + residuals).round().clip(0, 255).astype(np.uint8)


def _compute_relative_gain(scores: np.ndarray, baseline_scores: np.ndarray, weights: np.ndarray) -> float:
    return float(100 * (1 - scores @ weights / (baseline_scores @ weights)))
