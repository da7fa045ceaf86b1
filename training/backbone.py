"""Creates the backbone that the settings name, and applies a head to its features.

The head accepts NumPy arrays as well as tensors, so `predict` with a frozen face network does not import PyTorch.
"""

from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ..datasets.faces.backend import load_backend
from ..datasets.hardware import Device
from ..datasets.shards.views import Viewer
from ..schemas.build_settings import CropSettings, FaceSettings
from ..schemas.errors import AgelineError
from ..schemas.methods.shared_settings import FACE_NETWORK, THREE_CONV_NETWORK, NetworkTrainingSettings
from .features import FeatureExtractor
from .model_io import ModelMetadata

if TYPE_CHECKING:
    import torch

DropoutFunction = Callable[[Any, float], Any]
"""Takes activations, and a factor for the configured dropout rate."""


class Backbone:
    """The feature network below a head, with the viewer that produces its input."""

    create_module: Callable[[], torch.nn.Module]
    """Creates a new trainable module that maps views to features."""
    extractor: FeatureExtractor
    """Extracts the features of the frozen, pretrained network. It is not set for THREE_CONV_NETWORK."""

    def __init__(
        self,
        settings: NetworkTrainingSettings,
        face_settings: FaceSettings,
        crop_settings: CropSettings,
        cache_directory: Path,
        device: Device,
    ) -> None:
        self.face_settings = face_settings
        self.crop_settings = crop_settings
        self.cache_directory = cache_directory
        self.id = settings.network
        self.device: Device = device
        layers = settings.layers
        if settings.network == FACE_NETWORK:
            backend = load_backend(face_settings, cache_directory, device)
            self.id = backend.network_id
            self.viewer = Viewer.from_standard_window(crop_settings)
            self.create_module = partial(backend.create_feature_module, layers)
            extract_features = partial(backend.extract_features, layers=layers)
        elif settings.network == THREE_CONV_NETWORK:
            from .network import THREE_CONV_INPUT_PX, ThreeConv

            self.viewer = Viewer.whole(crop_settings, settings.input_px or THREE_CONV_INPUT_PX)
            self.create_module = ThreeConv
            return
        else:
            from ..datasets.faces.timm_backend import TimmNetwork

            self.create_module = partial(TimmNetwork, settings.network, layers, device)
            network = TimmNetwork(settings.network, layers, device)
            self.viewer = Viewer.whole(crop_settings, settings.input_px or network.input_px)
            extract_features = network.extract_features
            if network.has_fixed_input_size and self.viewer.px != network.input_px:
                raise AgelineError(
                    f"{settings.network} has a fixed input size of {network.input_px} px, but input_px is "
                    f"{self.viewer.px}. Set input_px to null."
                )
        self.extractor = FeatureExtractor(extract_features, f"{self.id} {layers}", self.viewer, device)


class FaceModelMetadata(ModelMetadata):
    """The metadata of a model whose inputs are face crops."""

    faces: FaceSettings
    network_id: str

    def load_backbone(self, settings: NetworkTrainingSettings, cache_directory: Path, device: Device) -> Backbone:
        """Return the backbone that `settings` name, after checking that the model was trained on it."""
        backbone = Backbone(settings, self.faces, self.crop, cache_directory, device)
        self.check_network(backbone.id)
        return backbone

    def check_network(self, network_id: str) -> None:
        """Raise `AgelineError` unless the model was trained on the network `network_id`."""
        if network_id != self.network_id:
            raise AgelineError(
                f"The model was trained on another face network: its network_id is {self.network_id}, but the loaded "
                f"network's is {network_id}. Check AGELINE_FACE_MODELS, or run `dvc repro`."
            )


def apply_head(
    features: Any, weights: Mapping[str, Any], apply_dropout: DropoutFunction = lambda activations, _: activations
) -> tuple[Any, Any]:
    """Return the hidden activations and the outputs. A linear head's hidden activations are its standardized inputs."""
    hidden = (features - weights["mean"]) / weights["std"]
    if "w1" not in weights:
        return hidden, apply_dropout(hidden, 1) @ weights["w2"] + weights["b2"]
    hidden = apply_dropout(hidden, 1) @ weights["w1"] + weights["b1"]
    hidden = hidden * (hidden + 3).clip(0, 6) / 6  # Hard swish.
    return hidden, apply_dropout(hidden, 0.5) @ weights["w2"] + weights["b2"]
