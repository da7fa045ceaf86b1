"""The target distributions and the loss. A distribution has one bin for each integer age, which spans ±0.5 years."""

import math

import torch
from torch import Tensor
from torch.nn import functional as F

from ...schemas.record import MAX_AGE
from ..metrics import is_narrow_age_range

AGE_BIN_COUNT = MAX_AGE + 1


def create_target_distributions(
    age_min: Tensor, age_max: Tensor, shape: str, sigma_years: float, cut_years: float | None
) -> Tensor:
    """Return a Gaussian or triangular distribution for each label, truncated `cut_years` from the label.

    For a range label, the distribution is constant within the range and has the same falloff outside it.
    """
    distance = _compute_distance_to_range(_create_bin_ages(age_min), age_min[:, None], age_max[:, None])
    sigma = max(sigma_years, 1e-3)
    min_distance = distance.min(dim=1, keepdim=True).values  # It is nonzero for a fractional age such as 2.5.
    if shape == "gaussian":
        density = torch.exp((min_distance**2 - distance**2) / (2 * sigma**2))
    else:  # A triangle of half-width w has the standard deviation w / √6.
        density = F.relu(1 - (distance - min_distance) / (sigma * math.sqrt(6)))
    density = density * (distance <= (cut_years or math.inf))
    return density / density.sum(dim=1, keepdim=True)


def compute_dldl_loss(
    logits: Tensor, target: Tensor, age_min: Tensor, age_max: Tensor, expectation_weight: float
) -> Tensor:
    """Return KL(target ‖ softmax(logits)) up to a constant, plus the weighted error of the expected age.

    A wide range such as "60+" does not imply that 110 is as likely as 65. For those labels, the KL term is replaced
    by the negative log of the predicted mass in the range.
    """
    log_p = F.log_softmax(logits, dim=1)
    cross_entropy = -(target * log_p).sum(dim=1)
    range_loss = -(log_p + target.log() - target.amax(dim=1, keepdim=True).log()).logsumexp(dim=1)
    expectation_error = _compute_distance_to_range(log_p.exp() @ _create_bin_ages(logits), age_min, age_max)
    distribution_loss = torch.where(is_narrow_age_range(age_min, age_max), cross_entropy, range_loss)
    return (distribution_loss + expectation_weight * expectation_error).mean()


def _create_bin_ages(reference: Tensor) -> Tensor:
    """Return the age of each bin, with the dtype and device of `reference`."""
    return torch.arange(AGE_BIN_COUNT, dtype=reference.dtype, device=reference.device)


def _compute_distance_to_range(ages: Tensor, age_min: Tensor, age_max: Tensor) -> Tensor:
    return F.relu(age_min - ages) + F.relu(ages - age_max)
