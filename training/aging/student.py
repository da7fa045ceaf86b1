"""The default, fast path: a small U-Net predicts each window's residual, which is smoothed along the optical flow."""

from collections.abc import Sequence
from itertools import chain, pairwise

import cv2
import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from ..torch_runtime import has_fast_bfloat16
from .model import AgingMetadata, AgingRequest
from .tensors import apply_face_mask, compute_step_length, tensor_to_residuals, windows_to_tensor
from .window import FaceWindow, get_pixel_grid, remap_pixels

STUDENT_CHANNEL_COUNTS = (24, 48, 96, 128)
STUDENT_INFERENCE_BATCH_SIZE = 4
CONDITIONING_AGE_OFFSET_YEARS = 45
CONDITIONING_AGE_SCALE_YEARS = 20
RESIDUAL_GAIN = 0.3
RESIDUAL_CHROMA_WEIGHT = 0.25  # The fraction of the predicted chroma that a full-color face keeps.
FULL_COLOR_CHROMA = 0.05  # A face counts as full-color from this mean difference between red and blue.
WARP_ERROR_SCALE = 12  # In gray levels. At this warp error, the previous residual's weight falls by a factor of e.


class StudentNetwork(nn.Module):
    """A U-Net that is conditioned on the current and the target age."""

    def __init__(self, input_px: int) -> None:
        super().__init__()
        channel_pairs = list(pairwise(STUDENT_CHANNEL_COUNTS))
        self.first = nn.Conv2d(3, STUDENT_CHANNEL_COUNTS[0], 6, 2, 2)
        self.down = nn.ModuleList(nn.Conv2d(narrow, wide, 3, 2, 1) for narrow, wide in channel_pairs)
        self.across = nn.ModuleList(nn.Conv2d(wide, wide, 3, 1, 1) for _, wide in channel_pairs)
        self.up = nn.ModuleList(nn.Conv2d(narrow, narrow, 3, 1, 1) for narrow, _ in channel_pairs)
        for layer in self.modules():
            if isinstance(layer, nn.Conv2d):
                nn.init.kaiming_normal_(layer.weight, a=0.5)
        self.narrow = nn.ModuleList(nn.Conv2d(wide, narrow, 1) for narrow, wide in channel_pairs)
        # Positional embeddings. Faces are aligned, so the position of a wrinkle can be learned directly.
        self.places = nn.ParameterList(
            torch.zeros(1, channel_count, input_px >> level, input_px >> level)
            for level, channel_count in enumerate(STUDENT_CHANNEL_COUNTS, 1)
        )
        self.by_ages = nn.Sequential(nn.Linear(3, 64), nn.SiLU(), nn.Linear(64, 2 * sum(STUDENT_CHANNEL_COUNTS)))
        self.by_face = nn.Linear(STUDENT_CHANNEL_COUNTS[-1], 2 * sum(STUDENT_CHANNEL_COUNTS))
        self.last = nn.Conv2d(STUDENT_CHANNEL_COUNTS[0], 12, 3, 1, 1)
        for parameter in self.last.parameters():
            nn.init.zeros_(parameter)
        self.to(memory_format=torch.channels_last)  # pyright: ignore[reportCallIssue]

    def forward(self, faces: Tensor, ages: Tensor, target_ages: Tensor) -> Tensor:
        """Return each face's residual. It scales with the age gap and the face's contrast, and is mostly luminance."""
        device_type = faces.device.type
        contrast = faces.mean(1, keepdim=True).std((2, 3), keepdim=True) + 0.03
        age_gaps = target_ages - ages
        age_inputs = [ages - CONDITIONING_AGE_OFFSET_YEARS, target_ages - CONDITIONING_AGE_OFFSET_YEARS, age_gaps]
        conditioning = torch.stack(age_inputs, dim=1) / CONDITIONING_AGE_SCALE_YEARS
        with torch.autocast(device_type, torch.bfloat16, enabled=has_fast_bfloat16(device_type)):
            residuals = self._run_unet((faces - faces.mean((2, 3), keepdim=True)) / contrast, conditioning).float()
        # Scale the chroma by the face's saturation, so that a grayscale photo stays grayscale.
        saturation = ((faces[:, 0] - faces[:, 2]).abs().mean((1, 2)) / FULL_COLOR_CHROMA).clamp(max=1)
        chroma_weights = RESIDUAL_CHROMA_WEIGHT * saturation.view(-1, 1, 1, 1)
        residuals = torch.lerp(residuals.mean(1, keepdim=True), residuals, chroma_weights)
        signed_steps = compute_step_length(age_gaps).copysign(age_gaps).view(-1, 1, 1, 1)
        return apply_face_mask(residuals * (RESIDUAL_GAIN * contrast * signed_steps))

    @torch.inference_mode()
    def predict_residuals(self, windows: np.ndarray, age: float, target_age: float) -> np.ndarray:
        faces = windows_to_tensor(windows, str(self.last.weight.device))
        ages = faces.new_full((len(faces),), age)
        target_ages = faces.new_full((len(faces),), target_age)
        return tensor_to_residuals(self(faces, ages, target_ages))

    def _run_unet(self, images: Tensor, conditioning: Tensor) -> Tensor:
        x = self.first(images)
        x = F.silu(x + self.places[0].to(x.dtype))
        skip_connections = []
        for level, (down, across) in enumerate(zip(self.down, self.across, strict=True), 1):
            skip_connections.append(x)
            x = F.silu(down(x) + self.places[level].to(x.dtype))
            x = x + F.silu(across(x))
        modulations = (self.by_ages(conditioning) + 0.1 * self.by_face(x.mean((2, 3)))).split(
            [2 * channel_count for channel_count in STUDENT_CHANNEL_COUNTS], dim=1
        )
        x = _modulate_features(x, modulations[-1])
        for level in reversed(range(len(skip_connections))):
            x = skip_connections[level] + F.interpolate(self.narrow[level](x), scale_factor=2, mode="bilinear")
            x = F.silu(_modulate_features(self.up[level](x), modulations[level]))
        return F.pixel_shuffle(self.last(x), 2)


class FastFaceEditor:
    """Computes the smoothed residuals of one face's frames. Call it with the frames in order."""

    def __init__(self, student: StudentNetwork, model: AgingMetadata, request: AgingRequest) -> None:
        self._student = student
        self._request = request.clamp_ages(model.ages)
        self._smoother = TemporalSmoother(model.settings.fast.carried)

    def __call__(self, windows: Sequence[FaceWindow]) -> np.ndarray:
        pixels = np.stack([window.pixels for window in windows])
        residuals = chain.from_iterable(
            self._student.predict_residuals(
                pixels[start : start + STUDENT_INFERENCE_BATCH_SIZE], self._request.age, self._request.target_age
            )
            for start in range(0, len(pixels), STUDENT_INFERENCE_BATCH_SIZE)
        )
        return np.stack([self._smoother(window, residual) for window, residual in zip(pixels, residuals, strict=True)])


class TemporalSmoother:
    """Blends each residual with the previous one, warped along the optical flow.

    The blend weight falls where the warp error is high, as where eyes or lips open or close.
    """

    def __init__(self, blend_weight: float) -> None:
        self._blend_weight = blend_weight
        self._flow_estimator = cv2.DISOpticalFlow.create(cv2.DISOPTICAL_FLOW_PRESET_FAST)
        self._flow_estimator.setFinestScale(1)
        self._previous: tuple[np.ndarray, np.ndarray] | None = None

    def __call__(self, window: np.ndarray, residual: np.ndarray) -> np.ndarray:
        gray = cv2.cvtColor(window, cv2.COLOR_RGB2GRAY)
        if self._previous:
            previous_gray, previous_residual = self._previous
            flow = self._flow_estimator.calc(gray, previous_gray, None)  # pyright: ignore
            source_coordinates = get_pixel_grid(len(gray)) + flow
            warped_gray = remap_pixels(previous_gray, source_coordinates)
            warped_residual = remap_pixels(previous_residual, source_coordinates)
            warp_error = cv2.blur(cv2.absdiff(warped_gray, gray), (5, 5)).astype(np.float32) / WARP_ERROR_SCALE
            weights = self._blend_weight * np.exp(-(warp_error**2))
            residual = residual + weights[..., None] * (warped_residual - residual)
        self._previous = gray, residual
        return residual


def _modulate_features(features: Tensor, modulation: Tensor) -> Tensor:
    scale, shift = modulation[..., None, None].chunk(2, dim=1)
    return torch.addcmul(shift, features, 1 + scale)
