"""The saved model's metadata, and the conversion of age distributions to estimates and intervals.

`distributions` has a row for each face, and a bin for each integer age. A bin's mass is uniform over ±0.5 years.
"""

import math
from collections.abc import Iterable

import numpy as np

from ...schemas.methods.dldl import DldlSettings
from ...schemas.record import MAX_AGE
from ..backbone import FaceModelMetadata


class DldlMetadata(FaceModelMetadata):
    """The content of `model.json`. The weights beside it have a network for each ensemble member."""

    settings: DldlSettings
    epochs: list[int]
    """The best epoch of each member."""
    val_error: float
    """The ensemble's mean validation error, in years."""
    tail: float
    """The probability mass that an interval excludes at each end."""


def average_distributions(member_logits: Iterable[np.ndarray]) -> np.ndarray:
    """Return the softmax, averaged over views and networks. Each network's logits have the shape (n, views, ages)."""
    exponentials = (np.exp(logits - logits.max(axis=2, keepdims=True)) for logits in member_logits)
    return np.mean([(values / values.sum(axis=2, keepdims=True)).mean(axis=1) for values in exponentials], axis=0)


def compute_median_age(distributions: np.ndarray) -> np.ndarray:
    """Return each median, rounded to whole years like a label. The median minimizes the expected absolute error."""
    return compute_age_quantile(distributions, 0.5).round()


def compute_age_quantile(distributions: np.ndarray, level: float) -> np.ndarray:
    """Return the age at which each cumulative distribution reaches `level`, interpolated within its bin."""
    p = distributions.astype(float)
    bin_fractions_below = ((level - (p.cumsum(axis=1) - p)) / p.clip(min=1e-30)).clip(0, 1)
    return (bin_fractions_below.sum(axis=1) - 0.5).clip(0, MAX_AGE)


def compute_tail_mass(distributions: np.ndarray, lower_ages: np.ndarray, upper_ages: np.ndarray) -> np.ndarray:
    """Return each distribution's mass below `lower_ages` or above `upper_ages`, whichever is smaller."""
    bin_ages = np.arange(distributions.shape[1])
    mass_below = (distributions * (lower_ages[:, None] - bin_ages + 0.5).clip(0, 1)).sum(axis=1)
    mass_above = (distributions * (bin_ages - upper_ages[:, None] + 0.5).clip(0, 1)).sum(axis=1)
    return np.minimum(mass_below, mass_above)


def calibrate_tail_mass(distributions: np.ndarray, age_min: np.ndarray, age_max: np.ndarray, coverage: float) -> float:
    """Return the mass to exclude at each end, so that a fraction `coverage` of labels lie wholly in their interval.

    This is split conformal prediction.
    """
    tail_masses = np.sort(compute_tail_mass(distributions, age_min, age_max))
    rank = math.floor((len(tail_masses) + 1) * (1 - coverage) + 1e-9)
    return float(tail_masses[rank - 1]) if rank else 0.0


def compute_age_interval(distributions: np.ndarray, tail_mass: float) -> tuple[np.ndarray, np.ndarray]:
    """Return the lower and upper ages that exclude `tail_mass` at each end."""
    lower_ages = compute_age_quantile(distributions, tail_mass)
    # Reverse the bins, because `1 - tail_mass` may round to 1.
    upper_ages = MAX_AGE - compute_age_quantile(distributions[:, ::-1], tail_mass)
    return lower_ages, upper_ages
