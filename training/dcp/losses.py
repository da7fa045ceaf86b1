"""The losses and the decoder of ordinal age regression, in which output k predicts whether the age exceeds k."""

import torch
from torch import Tensor
from torch.nn import functional as F

from ...schemas.record import MAX_AGE

AGE_THRESHOLD_COUNT = MAX_AGE
SAME_AGE_TOLERANCE_YEARS = 1


def compute_ranking_loss(logits: Tensor, age_ranges: Tensor, cost_power: float) -> Tensor:
    """Return the binary cross-entropy, with each threshold weighted by its distance from the age to `cost_power`.

    Thresholds inside a sample's age range have weight 0.
    """
    thresholds = torch.arange(AGE_THRESHOLD_COUNT, device=logits.device)
    age_min, age_max = age_ranges.round().split(1, dim=1)
    distances = torch.where(age_min > thresholds, age_min - thresholds, thresholds - age_max + 1).clamp(min=0)
    costs = torch.where(distances > 0, distances**cost_power, 0)
    losses = F.binary_cross_entropy_with_logits(logits, (age_min > thresholds).float(), reduction="none")
    return (costs * losses).sum() / costs.mean().clamp(min=1e-6) / len(logits)


def decode_ordinal_age(logits: Tensor) -> Tensor:
    """Return the number of thresholds that each age exceeds, for `logits` of shape (faces, views, thresholds)."""
    return (logits.mean(dim=1) > 0).sum(dim=1).float()


def compute_feature_distances(features: Tensor, other_features: Tensor) -> Tensor:
    """Return the squared distances between L2-normalized rows. Unnormalized, scaling alone would reach any margin."""
    return (F.normalize(features) - F.normalize(other_features)).square().sum(dim=1)


def compute_alignment_loss(distances: Tensor, gap_years: Tensor, margin: float, tau: float) -> Tensor:
    """Return the contrastive loss: the distance for equal ages, else a hinge at `margin` weighted by the age gap."""
    repulsion = (1 - torch.exp(-(gap_years**2) / max(tau, 1e-6))) * F.relu(margin - distances)
    return torch.where(gap_years.abs() <= SAME_AGE_TOLERANCE_YEARS, distances, repulsion).mean()
