"""Compares a policy's frame scores with the annotations of one video."""

from collections.abc import Callable
from functools import cached_property
from itertools import combinations
from typing import Any

import numpy as np
from scipy.stats import kendalltau, rankdata

from ...datasets.hashing import hash_bytes, hash_json
from ...datasets.summaries.annotation import Annotation
from .features import standardize_values
from .shots import select_shots_by_mean, select_shots_by_sum


class SummaryEvaluator:
    """Computes the metrics of one video.

    `scores` has a value for each sampled frame, which applies to the original frames up to the next sampled one.
    """

    def __init__(self, annotation: Annotation, summary_fraction: float, detect_shots: Callable[[], np.ndarray]) -> None:
        """`detect_shots` returns shot bounds in sampled frames, and is called only if `annotation` has no bounds."""
        assert annotation.picks is not None
        self._annotation = annotation
        self._sampled_indices = annotation.picks
        self._summary_fraction = summary_fraction
        self._sample_bounds = np.concatenate([[0], self._sampled_indices[1:], [annotation.frame_count]])
        self._shot_bounds = (
            np.unique(self._sample_bounds[detect_shots()]) if annotation.bounds is None else annotation.bounds
        )
        self._aggregate_f_scores = np.max if annotation.f_score_by == "max" else np.mean
        sampled_scores = annotation.scores[:, self._sampled_indices]
        self.importance = sampled_scores.mean(axis=0) if annotation.importance is None else annotation.importance
        # The rank correlation with an annotator whose scores are constant is undefined.
        self._annotator_scores = sampled_scores[np.ptp(sampled_scores, axis=1) > 0]
        self._annotator_ranks = standardize_values(rankdata(self._annotator_scores, axis=1))

    @cached_property
    def keyframes(self) -> np.ndarray:
        """The source's keyframes, or else a mask of the sampled frames in the summary of the annotators' mean."""
        if self._annotation.keyframes is not None:
            return self._annotation.keyframes
        return self._compute_summary_mask(self._annotation.scores.mean(axis=0))[self._sampled_indices]

    def compute_f_score(self, scores: np.ndarray) -> float:
        """Return the F-score in percent of the summary that `scores` selects, aggregated over the annotators."""
        summary_mask = self._compute_summary_mask(self._upsample_scores(scores))
        return self._compare_summaries(summary_mask, self._annotator_summaries)

    def compute_kendall(self, scores: np.ndarray) -> float:
        """Return the mean of Kendall's tau over the annotators, or 0 if `scores` is constant."""
        if not np.ptp(scores):
            return 0.0
        return _compute_mean_or_zero([_compute_kendall_tau(scores, reference) for reference in self._annotator_scores])

    def compute_spearman(self, scores: np.ndarray) -> float:
        """Return the mean of Spearman's rho over the annotators, or 0 if `scores` is constant."""
        return _compute_mean_or_zero(self._annotator_ranks @ standardize_values(rankdata(scores)) / len(scores))

    def compute_metrics(self, scores: np.ndarray) -> dict[str, float]:
        """Return all metrics of `scores`.

        `xcorr` is their cosine with `importance`, in percent. `lift` is the mean rating of the frames that
        `ageline summarize` would select, in standard deviations above the video's mean rating.
        """
        standardized_ratings = standardize_values(self._annotation.scores.mean(axis=0))
        selected_shots = select_shots_by_sum(self._upsample_scores(scores), self._shot_bounds, self._summary_fraction)
        selected_frames = np.repeat(selected_shots, np.diff(self._shot_bounds))
        norm_product = float(np.linalg.norm(scores) * np.linalg.norm(self.importance))
        return {
            "f_score": self.compute_f_score(scores),
            "kendall": self.compute_kendall(scores),
            "spearman": self.compute_spearman(scores),
            "xcorr": 100 * float(scores @ self.importance) / (norm_product or 1),
            "lift": _compute_mean_or_zero(standardized_ratings[selected_frames]),
        }

    def compute_human_metrics(self) -> dict[str, float]:
        """Return the mean metrics of each annotator against the others, or {} if there are fewer than two."""
        summaries = self._annotator_summaries
        if len(summaries) < 2:
            return {}
        f_scores = [
            self._compare_summaries(summary, np.delete(summaries, index, 0)) for index, summary in enumerate(summaries)
        ]
        kendall_taus = [_compute_kendall_tau(*pair) for pair in combinations(self._annotator_scores, 2)]
        pair_indices = np.triu_indices(len(self._annotator_ranks), 1)
        spearman_rhos = (self._annotator_ranks @ self._annotator_ranks.T)[pair_indices] / len(self._sampled_indices)
        return {
            "f_score": _compute_mean_or_zero(f_scores),
            "kendall": _compute_mean_or_zero(kendall_taus),
            "spearman": _compute_mean_or_zero(spearman_rhos),
        }

    def compute_timeline(self, scores: np.ndarray, point_count: int) -> dict[str, list[int]]:
        """Return three series for plotting, each averaged over up to `point_count` equal spans and scaled to 0 to 100.

        They are `scores`, the annotators' mean (`people`), and the mask that the F-score is computed from (`summary`).
        """
        series = {"scores": self._upsample_scores(scores), "people": self._annotation.scores.mean(axis=0)}
        series["summary"] = self._compute_summary_mask(series["scores"])
        timeline = {}
        for name, values in series.items():
            span_means = np.array([span.mean() for span in np.array_split(values, min(point_count, len(values)))])
            if name != "summary":
                span_means = (span_means - span_means.min()) / (np.ptp(span_means) or 1)
            timeline[name] = (100 * span_means).round().astype(int).tolist()
        return timeline

    def compute_fingerprint(self) -> str:
        """Return a hash of the annotations and the protocol that the metrics depend on."""
        return hash_json(
            hash_bytes(self._annotation.scores.tobytes()),
            self._annotation.f_score_by,
            self._summary_fraction,
            self._sampled_indices.tolist(),
            self._shot_bounds.tolist(),
        )

    @cached_property
    def _annotator_summaries(self) -> np.ndarray:
        """A mask of original frames for each annotator. Ratings are converted to a summary like a policy's scores."""
        if self._annotation.rated:
            return np.array([self._compute_summary_mask(ratings) for ratings in self._annotation.scores])
        return self._annotation.scores > 0

    def _upsample_scores(self, scores: np.ndarray) -> np.ndarray:
        return np.repeat(scores, np.diff(self._sample_bounds))

    def _compute_summary_mask(self, frame_scores: np.ndarray) -> np.ndarray:
        selected_shots = select_shots_by_mean(frame_scores, self._shot_bounds, self._summary_fraction)
        return np.repeat(selected_shots, np.diff(self._shot_bounds))

    def _compare_summaries(self, summary_mask: np.ndarray, reference_masks: np.ndarray) -> float:
        """Return the F-score of `summary_mask` in percent, aggregated over `reference_masks`."""
        overlaps = reference_masks[:, summary_mask].sum(axis=1)
        total_lengths = reference_masks.sum(axis=1) + summary_mask.sum()
        return float(self._aggregate_f_scores(200 * overlaps / np.maximum(total_lengths, 1)))


def _compute_kendall_tau(first: np.ndarray, second: np.ndarray) -> float:
    result: Any = kendalltau(first, second)
    return result.statistic


def _compute_mean_or_zero(values: Any) -> float:
    return float(np.mean(values)) if len(values) else 0.0
