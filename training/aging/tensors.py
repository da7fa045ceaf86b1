"""Tensor operations that inversion and the student have in common. Images are channels-first, with values 0 to 1."""

import numpy as np
import torch
from torch import Tensor

from .window import get_face_mask

UNIT_STEP_YEARS = 25  # The age gap whose step length is 1.
SMALL_AGE_GAP_EXPONENT = 0.55  # Applies below UNIT_STEP_YEARS.
LARGE_AGE_GAP_EXPONENT = 0.25  # Applies above UNIT_STEP_YEARS.


def windows_to_tensor(windows: np.ndarray, device: str) -> Tensor:
    return torch.from_numpy(windows).to(device).permute(0, 3, 1, 2) / 255


def apply_face_mask(residuals: Tensor) -> Tensor:
    return residuals * torch.from_numpy(get_face_mask(residuals.shape[-1])[..., 0]).to(residuals.device)


def tensor_to_residuals(residuals: Tensor) -> np.ndarray:
    """Return `residuals` as a channels-last array in gray levels."""
    return (255 * residuals.detach()).permute(0, 2, 3, 1).contiguous().cpu().numpy()


def compute_total_variation(images: Tensor) -> Tensor:
    """Return the total variation of each image, with exponent 2."""
    return images.diff(dim=2).square().mean((1, 2, 3)) + images.diff(dim=3).square().mean((1, 2, 3))


def compute_step_length(years: Tensor) -> Tensor:
    """Return the length of the step in feature space for an age gap of `years`.

    It is sublinear in `years`, because doubling the step more than doubles the apparent age shift.
    """
    relative_gap = years.abs() / UNIT_STEP_YEARS
    return torch.minimum(relative_gap**SMALL_AGE_GAP_EXPONENT, relative_gap**LARGE_AGE_GAP_EXPONENT)
