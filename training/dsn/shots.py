"""Segments a video into shots, and selects the shots of a summary.

The segmentation is kernel temporal segmentation (Potapov et al., ECCV 2014), with a linear kernel on unit features.
`bounds` holds the index of each shot's first frame, followed by the frame count.
"""

import math
from functools import cache

import numpy as np

from ...datasets.summaries.frame_sampling import SAMPLING_FPS

MIN_SHOT_FRAMES = 2 * SAMPLING_FPS
MAX_SHOT_FRAMES = 30 * SAMPLING_FPS


def solve_knapsack(values: np.ndarray, lengths: np.ndarray, capacity: int) -> np.ndarray:
    """Return the mask of the shots with the highest total value whose `lengths` sum to at most `capacity`.

    The solution is exact. In a tie, the earlier shot is selected.
    """
    best_values = np.zeros(capacity + 1)  # Indexed by capacity.
    # For each shot, bit i is set if the shot improves the best value at capacity `length + i`.
    improvement_bits = []
    for value, length in zip(values, lengths.tolist(), strict=True):
        values_with_shot = best_values[: max(0, capacity + 1 - length)] + value
        improvement_bits.append(np.packbits(values_with_shot > best_values[length:], bitorder="little"))
        np.maximum(best_values[length:], values_with_shot, out=best_values[length:])
    selected_mask = np.zeros(len(values), bool)
    for shot in reversed(range(len(values))):
        remaining = capacity - int(lengths[shot])
        if remaining >= 0 and (improvement_bits[shot][remaining // 8] >> (remaining % 8)) & 1:
            selected_mask[shot] = True
            capacity = remaining
    return selected_mask


def select_shots_by_mean(scores: np.ndarray, bounds: np.ndarray, summary_fraction: float) -> np.ndarray:
    """Return a mask of shots, valuing each by its mean score. This is the benchmarks' rule, and favors short shots."""
    lengths = np.diff(bounds)
    mean_scores = np.add.reduceat(scores, bounds[:-1], dtype=float) / lengths
    return solve_knapsack(mean_scores, lengths, int(summary_fraction * bounds[-1]))


def select_shots_by_sum(scores: np.ndarray, bounds: np.ndarray, summary_fraction: float) -> np.ndarray:
    """Return the mask of the shots with the highest total score that fit in `summary_fraction` of the frames."""
    score_sums = np.add.reduceat(scores, bounds[:-1], dtype=float)
    return solve_knapsack(score_sums, np.diff(bounds), int(summary_fraction * bounds[-1]))


def detect_shot_bounds(features: np.ndarray, cut_cost: float, summary_fraction: float) -> np.ndarray:
    """Return the bounds of the shots, each short enough to fit in `summary_fraction` of the frames."""
    max_length = max(1, min(MAX_SHOT_FRAMES, int(summary_fraction * len(features))))
    return segment_features(features, cut_cost, min(MIN_SHOT_FRAMES, (max_length + 1) // 2), max_length)


def segment_features(features: np.ndarray, cut_cost: float, min_length: int, max_length: int) -> np.ndarray:
    """Return the bounds that exactly minimize within-shot scatter + cut_cost × m (ln(T/m) + 1), for m cuts in T frames.

    The usual dynamic program over m, starts and ends takes O(T³) time. The penalty is concave in m, so the optimal cuts
    are also optimal under a constant cost per cut: the penalty's slope at their own count. Solving for one such cost
    takes T × max_length steps, and a lower cost never gives fewer cuts, so only a few counts must be tried.
    """
    frame_count = len(features)
    scatter = _compute_scatter_table(features, min_length, max_length)

    @cache
    def solve_linearized(cut_count: int) -> np.ndarray:
        """Return the optimal bounds if each cut costs the penalty's slope at `cut_count`."""
        cost_per_cut = cut_cost * math.log(frame_count / cut_count) if cut_count else 2.0 * frame_count
        return _find_min_cost_bounds(scatter, cost_per_cut)

    def compute_objective(bounds: np.ndarray) -> float:
        cut_count = len(bounds) - 2
        total_scatter = scatter[bounds[1:], max_length - np.diff(bounds)].sum()
        penalty = cut_cost * cut_count * (math.log(frame_count / cut_count) + 1) if cut_count else 0
        return total_scatter + penalty

    # Narrow the range of cut counts by fixed-point iteration from both ends.
    min_cuts = 1
    max_cuts = frame_count
    while (cut_count := len(solve_linearized(min_cuts)) - 2) > min_cuts:
        min_cuts = cut_count
    while max_cuts > min_cuts and (cut_count := len(solve_linearized(max_cuts)) - 2) < max_cuts:
        max_cuts = max(cut_count, min_cuts)
    return min(map(solve_linearized, (0, *range(min_cuts, max_cuts + 1))), key=compute_objective)


def _compute_scatter_table(features: np.ndarray, min_length: int, max_length: int) -> np.ndarray:
    """Return a table with the scatter of frames `end - length` to `end - 1` at [end, max_length - length].

    The entry of a shot that is shorter than `min_length`, or starts before frame 0, is infinite.
    """
    scatter = np.full((len(features) + 1, max_length), np.inf)
    squared_norms = np.square(features).sum(axis=1, dtype=float)
    # For the shot of the current length at each start, these sum its kernel matrix's diagonal, all of its entries,
    # and its first row without the diagonal.
    diagonal_sums = squared_norms
    kernel_sums = squared_norms
    first_row_sums = np.zeros(len(features))
    for length in range(1, min(max_length, len(features)) + 1):
        if length > 1:  # Extend each shot by the frame before it.
            first_last_kernels = np.einsum("td,td->t", features[: 1 - length], features[length - 1 :])
            first_row_sums = first_row_sums[:-1] + first_last_kernels
            diagonal_sums = diagonal_sums[1:] + squared_norms[: 1 - length]
            kernel_sums = kernel_sums[1:] + squared_norms[: 1 - length] + 2 * first_row_sums
        if length >= min_length:
            scatter[length:, max_length - length] = diagonal_sums - kernel_sums / length
    return scatter


def _find_min_cost_bounds(scatter: np.ndarray, cost_per_cut: float) -> np.ndarray:
    """Return the bounds that minimize the total `scatter` plus `cost_per_cut` for each cut."""
    frame_count = len(scatter) - 1
    max_length = scatter.shape[1]
    min_costs = np.full(max_length + frame_count + 1, np.inf)  # The cost of the first t frames is at max_length + t.
    min_costs[max_length] = 0
    last_shot_starts = [0]
    for end in range(1, frame_count + 1):
        costs = min_costs[end : end + max_length] + scatter[end]
        best_index = int(costs.argmin())
        min_costs[max_length + end] = costs[best_index] + cost_per_cut
        last_shot_starts.append(end - max_length + best_index)
    bounds = [frame_count]
    while bounds[-1]:
        bounds.append(last_shot_starts[bounds[-1]])
    return np.array(bounds[::-1])
