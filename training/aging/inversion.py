"""The paper's feature inversion: optimizes the pixels of each frame to match its target features."""

import numpy as np
import torch
from torch import Tensor

from ..loop import use_deterministic_cudnn
from ..torch_runtime import map_in_threads
from .directions import FeatureTarget
from .gallery import AgingGallery
from .tensors import apply_face_mask, compute_total_variation, tensor_to_residuals, windows_to_tensor

INVERSION_ADAM_BATCH_SIZE = 4
INVERSION_ADAM_LEARNING_RATE = 0.008  # Decays linearly over the steps.
INVERSION_ADAM_BETAS = (0.8, 0.99)


def invert_features(
    gallery: AgingGallery, windows: np.ndarray, directions: Tensor, years: np.ndarray | float
) -> np.ndarray:
    """Return the residual that moves each window's features along its direction.

    A frame's residual must not depend on other frames, so L-BFGS, which couples a batch, uses a batch size of 1.
    """
    batch_size = INVERSION_ADAM_BATCH_SIZE if gallery.settings.solver == "adam" else 1
    device = gallery.device
    age_gaps = torch.tensor(np.broadcast_to(years, len(windows)), dtype=torch.float32, device=device)
    faces = windows_to_tensor(windows, device)
    batches = list(zip(faces.split(batch_size), directions.split(batch_size), age_gaps.split(batch_size), strict=True))
    with use_deterministic_cudnn():
        return np.concatenate(
            map_in_threads(lambda batch: tensor_to_residuals(_invert_batch(gallery, *batch)), batches, device)
        )


def match_color_statistics(images: Tensor, references: Tensor) -> Tensor:
    """Return `images`, each rescaled to the mean and standard deviation of its reference."""
    std, mean = torch.std_mean(images, (1, 2, 3), keepdim=True)
    reference_std, reference_mean = torch.std_mean(references, (1, 2, 3), keepdim=True)
    return (images - mean) * reference_std / std.clamp(min=1e-6) + reference_mean


def _invert_batch(gallery: AgingGallery, faces: Tensor, directions: Tensor, years: Tensor) -> Tensor:
    settings = gallery.settings
    residuals = torch.zeros(faces.shape, device=faces.device, requires_grad=True)
    target = FeatureTarget(gallery, faces, directions, years, settings.strength)

    def backpropagate_loss() -> Tensor:
        residuals.grad = None
        images = faces + residuals
        total_variation = compute_total_variation(residuals if settings.smooths == "change" else images)
        loss = (target.compute_squared_distances(images) + settings.smoothness * total_variation).sum()
        loss.backward()
        return loss

    if settings.solver == "lbfgs":
        lbfgs = torch.optim.LBFGS([residuals], max_iter=settings.steps, history_size=20, line_search_fn="strong_wolfe")
        lbfgs.step(backpropagate_loss)
    else:
        adam = torch.optim.Adam([residuals], betas=INVERSION_ADAM_BETAS)
        for step in range(settings.steps):
            adam.param_groups[0]["lr"] = INVERSION_ADAM_LEARNING_RATE * (1 - step / settings.steps)
            backpropagate_loss()
            adam.step()
    return apply_face_mask(match_color_statistics(faces + residuals.detach(), faces).clamp(0, 1) - faces)
