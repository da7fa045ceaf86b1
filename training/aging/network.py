"""The frozen network in whose feature space faces are aged."""

import threading
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, cast

import numpy as np
import timm
import torch
from timm.layers import BatchNormAct2d, ConvNormAct
from torch import Tensor, nn

from ...datasets.faces.timm_backend import load_timm_model
from ...datasets.hardware import Device
from ...schemas.errors import AgelineError
from ...schemas.methods.aging import SynthesisSettings
from ..torch_runtime import has_fast_bfloat16
from .tensors import windows_to_tensor
from .window import compute_glasses_score

FEATURE_LAYER_COUNT = 3
COUNT_SKETCH_SIZE = 1024  # Dimensions per layer. The sketch preserves distances to about 2%.


class _StopForwardError(Exception):
    """Ends the forward pass once the last requested layer has run."""


class FeatureNetwork:
    """A frozen timm network with forward hooks on `settings.layers`."""

    def __init__(self, settings: SynthesisSettings, device: Device) -> None:
        self.device: Device = device
        self.input_px = settings.input_px
        self._thread_state = threading.local()
        # L-BFGS estimates curvature from small differences, which bfloat16 cannot resolve.
        self.dtype = torch.bfloat16 if settings.solver == "adam" and has_fast_bfloat16(device) else torch.float32
        self.id = f"{settings.network} {settings.layers} {settings.pretrained} {self.dtype}"
        self._network = _load_frozen_network(settings).to(device, self.dtype, memory_format=torch.channels_last)
        self._layer_count = len(settings.layers)
        config = self._network.pretrained_cfg
        self._mean = torch.tensor(config["mean"], device=device).view(3, 1, 1)
        self._std = torch.tensor(config["std"], device=device).view(3, 1, 1)
        try:
            for name in settings.layers:
                self._network.get_submodule(name).register_forward_hook(self._capture_output)
            blank_image = torch.zeros(1, 3, self.input_px, self.input_px, device=device)
            feature_maps = self._compute_feature_maps(blank_image, self._layer_count)
        except (AttributeError, RuntimeError, AssertionError) as error:
            raise AgelineError(
                f"{settings.network} cannot compute layers={list(settings.layers)} at input_px={self.input_px}: {error}"
            ) from error
        if len(feature_maps) < self._layer_count or any(
            not isinstance(feature_map, Tensor) or feature_map.ndim != 4 for feature_map in feature_maps
        ):
            raise AgelineError(
                f"Each of layers={list(settings.layers)} in {settings.network} must output one 4-D feature map."
            )
        self.layer_sizes = [feature_map.numel() for feature_map in feature_maps[:FEATURE_LAYER_COUNT]]
        generator = torch.Generator().manual_seed(0)
        self._sketch_signs = [
            (2.0 * torch.randint(2, (size,), generator=generator) - 1).to(device) for size in self.layer_sizes
        ]

    def __call__(self, images: Tensor) -> list[Tensor]:
        """Return the flattened features of each layer, with one row per image."""
        return _flatten_feature_maps(self._compute_feature_maps(images, FEATURE_LAYER_COUNT))

    @torch.no_grad()
    def compute_descriptors(self, windows: np.ndarray) -> np.ndarray:
        """Return one row per window: each layer's count sketch, the last layer's spatial mean, the glasses score."""
        feature_maps = self._compute_feature_maps(windows_to_tensor(windows, self.device), self._layer_count)
        layers = _flatten_feature_maps(feature_maps[:FEATURE_LAYER_COUNT])
        sketches = []
        for features, signs in zip(layers, self._sketch_signs, strict=True):
            signed_features = nn.functional.pad(features * signs, (0, -len(signs) % COUNT_SKETCH_SIZE))
            sketches.append(signed_features.unflatten(1, (-1, COUNT_SKETCH_SIZE)).sum(1))
        descriptors = torch.cat([*sketches, feature_maps[-1].float().mean((2, 3))], dim=1).cpu().numpy()
        glasses_scores = np.array([compute_glasses_score(window) for window in windows], np.float32)
        return np.column_stack([descriptors, glasses_scores])

    def _compute_feature_maps(self, images: Tensor, layer_count: int) -> list[Tensor]:
        self._thread_state.layer_count = layer_count
        self._thread_state.feature_maps = []
        with suppress(_StopForwardError):
            self._network(((images - self._mean) / self._std).to(self.dtype, memory_format=torch.channels_last))
        return vars(self._thread_state).pop("feature_maps")

    def _capture_output(self, module: nn.Module, inputs: Any, output: Tensor) -> None:
        self._thread_state.feature_maps.append(output)
        if len(self._thread_state.feature_maps) == self._thread_state.layer_count:
            raise _StopForwardError


def _flatten_feature_maps(feature_maps: Sequence[Tensor]) -> list[Tensor]:
    return [feature_map.permute(0, 2, 3, 1).flatten(1) for feature_map in feature_maps]


def _load_frozen_network(settings: SynthesisSettings) -> Any:
    """Return the network without gradients, and with batch normalization fused into its convolutions."""
    torch.manual_seed(0)
    if not timm.is_model(settings.network):
        raise AgelineError(f"timm has no network named {settings.network}.")
    network: Any = (load_timm_model if settings.pretrained else timm.create_model)(settings.network).eval()
    blocks: list[Any] = [block for block in network.modules() if isinstance(block, ConvNormAct)]
    for block in blocks:
        batch_norm = block.bn
        if type(batch_norm) is BatchNormAct2d:
            block.conv = nn.utils.fuse_conv_bn_eval(block.conv, cast(nn.BatchNorm2d, batch_norm))
            block.bn = batch_norm.act
    return network.requires_grad_(False)
