"""The age network that `dldl` and `dcp` share: its layers, its input batches, and its training configuration.

The inputs are cached features if the backbone is frozen, and pixels if it is trained with the head.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor, nn

from ..datasets.file_io import FileSlice
from ..datasets.hardware import Device
from ..datasets.hashing import hash_bytes
from ..schemas.methods.shared_settings import NetworkTrainingSettings
from .backbone import Backbone, apply_head
from .loop import CheckpointStore, TrainingConfig, TrainingResult, TrainingTask, create_batch_rng, run_training_loop
from .torch_runtime import has_fast_bfloat16, load_weights

THREE_CONV_INPUT_PX = 64
# Each block's input channels, output channels, kernel size and stride.
THREE_CONV_BLOCKS = ((3, 96, 7, 4), (96, 256, 5, 1), (256, 384, 3, 1))
POOLED_GRID_SIZE = 2
DENSE_LAYER_WIDTH = 512

FEATURE_INFERENCE_BATCH_SIZE = 512
MAX_INFERENCE_BATCH_PIXELS = 2**19
FEATURE_TRAINING_BATCH_SIZE = 256
PIXEL_TRAINING_BATCH_SIZE = 32
# On a small training set, the batch size is reduced so that an epoch has about this many steps.
MIN_STEPS_PER_EPOCH = 16
SGD_MOMENTUM = 0.9


class ThreeConv(nn.Sequential):
    """The cross-population paper's network up to its first dense layer. The head's hidden layer is its second."""

    def __init__(self) -> None:
        super().__init__()
        for input_channels, output_channels, kernel_size, stride in THREE_CONV_BLOCKS:
            convolution = nn.Conv2d(input_channels, output_channels, kernel_size, stride, kernel_size // 2)
            self.extend([convolution, nn.ReLU(), nn.MaxPool2d(2)])
        self.extend(
            [
                nn.AdaptiveAvgPool2d(POOLED_GRID_SIZE),
                nn.Flatten(),
                nn.Linear(THREE_CONV_BLOCKS[-1][1] * POOLED_GRID_SIZE**2, DENSE_LAYER_WIDTH),
                nn.ReLU(),
            ]
        )
        for layer in self:
            if isinstance(layer, nn.Conv2d | nn.Linear):
                nn.init.kaiming_normal_(layer.weight)

    def forward(self, input: Tensor) -> Tensor:
        return super().forward(input.permute(0, 3, 1, 2) / 127.5 - 1)


class AgeNetwork(nn.Module):
    """A head on `backbone`, which is `nn.Identity` if the inputs are cached features."""

    mean: Tensor
    std: Tensor

    def __init__(
        self, backbone: nn.Module, feature_count: int, output_count: int, settings: NetworkTrainingSettings
    ) -> None:
        super().__init__()
        self.backbone = backbone
        self._dropout = settings.dropout
        self.register_buffer("mean", torch.zeros(feature_count))
        self.register_buffer("std", torch.ones(feature_count))
        layer_shapes = {1: (feature_count, settings.hidden)} if settings.hidden else {}
        layer_shapes[2] = (settings.hidden or feature_count, output_count)
        for index, (fan_in, fan_out) in layer_shapes.items():
            self.register_parameter(f"w{index}", nn.Parameter((2 * torch.rand(fan_in, fan_out) - 1) / fan_in**0.5))
            self.register_parameter(f"b{index}", nn.Parameter(torch.zeros(fan_out)))
        self.unfreeze_top_layers(settings.tuned_share if settings.is_pretrained else 1)

    def unfreeze_top_layers(self, fraction: float) -> None:
        """Make the last `fraction` of the backbone's parameter tensors trainable, and freeze the others."""
        parameters = list(self.backbone.parameters())
        for index, parameter in enumerate(reversed(parameters)):
            parameter.requires_grad = index < math.ceil(fraction * len(parameters))

    def fit_standardization(self, features: Tensor) -> None:
        """Set the buffers `mean` and `std` from `features`."""
        std, self.mean = torch.std_mean(features, dim=0)
        self.std = std + 0.01 * std.mean() + 1e-6  # The offset bounds the gain of a nearly constant feature.

    def train(self, mode: bool = True) -> AgeNetwork:
        super().train(mode)
        self.backbone.eval()  # Batches may be too small to update its batch normalization statistics.
        return self

    def forward(self, inputs: Tensor) -> tuple[Tensor, Tensor]:
        """Return the hidden activations and the outputs, as float32."""
        weights = dict((*self.named_parameters(recurse=False), *self.named_buffers(recurse=False)))
        device = inputs.device.type
        with torch.autocast(device, torch.bfloat16, enabled=self.training and has_fast_bfloat16(device)):
            hidden, outputs = apply_head(self.backbone(inputs), weights, self._apply_dropout)
        return hidden.float(), outputs.float()

    @torch.no_grad()
    def compute_outputs(self, inputs: np.ndarray) -> np.ndarray:
        """Return the outputs for a NumPy batch, without gradients."""
        return self(torch.from_numpy(inputs).to(self.mean.device))[1].cpu().numpy()

    def _apply_dropout(self, activations: Tensor, rate_factor: float) -> Tensor:
        """Apply dropout at `rate_factor` times the configured rate.

        Each row's mask is a random window of one longer mask. Independent masks would cost as much as the layer.
        """
        if not self.training:
            return activations
        row_count, width = activations.shape
        keep_probability = 1 - rate_factor * self._dropout
        mask = ((torch.rand(2 * width) < keep_probability) / keep_probability).to(activations.device, activations.dtype)
        offsets = torch.randint(width, (row_count,)).to(activations.device)
        return activations * mask.unfold(0, width, 1).index_select(0, offsets)


class NetworkInputs(ABC):
    """Provides the input batches of an `AgeNetwork`. Unless stated otherwise, `rows` is an index array or a mask."""

    device: Device
    max_standardization_rows: int

    @abstractmethod
    def create_backbone(self) -> nn.Module: ...

    @abstractmethod
    def augment_batch(self, rows: np.ndarray) -> Tensor:
        """Return one randomly augmented input for each index in `rows`."""

    @abstractmethod
    def iter_mirrored_batches(self, rows: np.ndarray) -> Iterator[Tensor]:
        """Yield the inputs of `rows` in batches of shape (n, 2, ...): each face and its horizontal flip."""

    def create_network(
        self, train_mask: np.ndarray, output_count: int, settings: NetworkTrainingSettings
    ) -> AgeNetwork:
        """Return a new network, seeded by `settings.seed`, for training on the rows of `train_mask`."""
        torch.manual_seed(settings.seed)
        backbone = self.create_backbone().to(self.device).eval()
        rows = np.flatnonzero(train_mask)
        features = self.compute_features(backbone, rows[:: len(rows) // self.max_standardization_rows + 1])
        network = AgeNetwork(backbone, features.shape[1], output_count, settings).to(self.device)
        if settings.hidden and settings.is_pretrained:  # The papers' heads do not standardize their features.
            network.fit_standardization(features)
        return network

    def load_network(self, weights: dict[str, np.ndarray], settings: NetworkTrainingSettings) -> AgeNetwork:
        """Return a network with the saved `weights`, in evaluation mode."""
        network = AgeNetwork(self.create_backbone(), len(weights["mean"]), len(weights["b2"]), settings)
        return load_weights(network, weights).to(self.device)

    @torch.no_grad()
    def compute_features(self, backbone: nn.Module, rows: np.ndarray) -> Tensor:
        """Return the features of each face and of its horizontal flip, with shape (2 * n, feature_count)."""
        return torch.cat([backbone(batch.flatten(0, 1)) for batch in self.iter_mirrored_batches(rows)]).float()

    @torch.no_grad()
    def run_network(self, network: AgeNetwork, rows: np.ndarray, return_hidden: bool = False) -> Tensor:
        """Return the outputs or, if `return_hidden`, the hidden activations, with shape (n, 2, width)."""
        results = (
            network(batch.flatten(0, 1))[0 if return_hidden else 1] for batch in self.iter_mirrored_batches(rows)
        )
        return torch.cat([result.cpu() for result in results]).unflatten(0, (-1, 2))


class FeatureInputs(NetworkInputs):
    """The cached features of a frozen backbone. The only augmentation is the horizontal flip."""

    max_standardization_rows = 4096

    def __init__(self, features: np.ndarray, device: Device) -> None:
        self._features = torch.from_numpy(features).to(device)
        self.device = device

    def create_backbone(self) -> nn.Module:
        return nn.Identity()

    def augment_batch(self, rows: np.ndarray) -> Tensor:
        flat_indices = 2 * torch.from_numpy(rows) + torch.randint(2, rows.shape)
        return self._features.flatten(0, 1).index_select(0, flat_indices.to(self.device))

    def iter_mirrored_batches(self, rows: np.ndarray) -> Iterator[Tensor]:
        for batch_rows in torch.arange(len(self._features))[rows].split(FEATURE_INFERENCE_BATCH_SIZE):
            yield self._features.index_select(0, batch_rows.to(self.device))


class PixelInputs(NetworkInputs):
    """Decoded views, for a backbone that is trained with the head."""

    max_standardization_rows = 128

    def __init__(self, crops: list[FileSlice], backbone: Backbone, augmentation_strength: float) -> None:
        self._crops = crops
        self._backbone = backbone
        self._augmentation_strength = augmentation_strength
        self.device = backbone.device

    def create_backbone(self) -> nn.Module:
        return self._backbone.create_module()

    def augment_batch(self, rows: np.ndarray) -> Tensor:
        crops = [self._crops[row] for row in rows]
        views = self._backbone.viewer.augmented(crops, create_batch_rng(), self._augmentation_strength)
        return torch.from_numpy(views).to(self.device)

    def iter_mirrored_batches(self, rows: np.ndarray) -> Iterator[Tensor]:
        viewer = self._backbone.viewer
        batch_size = max(1, MAX_INFERENCE_BATCH_PIXELS // viewer.px**2 // 2)
        for batch_rows in torch.arange(len(self._crops))[rows].split(batch_size):
            views = viewer.decode_views_with_flips([self._crops[row].read() for row in batch_rows.tolist()])
            yield torch.from_numpy(views).to(self.device)


def create_network_inputs(
    crops: list[FileSlice], backbone: Backbone, settings: NetworkTrainingSettings
) -> NetworkInputs:
    """Return the cached features of `crops` if `settings.is_frozen`, and their pixels otherwise."""
    if settings.is_frozen:
        return FeatureInputs(backbone.extractor.extract_from_crops(crops, backbone.cache_directory), backbone.device)
    return PixelInputs(crops, backbone, settings.augmentation)


def fit_age_network(
    network: AgeNetwork, task: TrainingTask, settings: NetworkTrainingSettings, checkpoints: CheckpointStore
) -> TrainingResult[AgeNetwork]:
    """Train `network` on `task`, with the optimizer, batch size and epoch count of `settings`."""
    default_batch_size = FEATURE_TRAINING_BATCH_SIZE if settings.is_frozen else PIXEL_TRAINING_BATCH_SIZE
    max_batch_size = math.ceil(np.count_nonzero(task.train_mask) / MIN_STEPS_PER_EPOCH)
    initial_output_weights = network.get_parameter("w2").detach().cpu().numpy()
    config = TrainingConfig(
        optimizer=_create_optimizer(network, settings),
        batch_size=min(settings.batch_size or default_batch_size, max_batch_size),
        epochs=settings.epochs,
        seed=settings.seed,
        cache_key=(settings.model_dump(), hash_bytes(initial_output_weights.tobytes())),
    )
    return run_training_loop(network, task, config, checkpoints)


def _create_optimizer(network: AgeNetwork, settings: NetworkTrainingSettings) -> torch.optim.Optimizer:
    head_parameters = list(network.parameters(recurse=False))
    backbone_parameters = [parameter for parameter in network.backbone.parameters() if parameter.requires_grad]
    backbone_learning_rate = settings.learning_rate * (settings.backbone_rate if settings.is_pretrained else 1)
    parameter_groups = [
        {"params": head_parameters, "peak": settings.learning_rate, "weight_decay": settings.weight_decay},
        {"params": backbone_parameters, "peak": backbone_learning_rate, "weight_decay": 0},
    ]
    if settings.optimiser == "sgd":
        return torch.optim.SGD(parameter_groups, momentum=SGD_MOMENTUM)
    return torch.optim.AdamW(parameter_groups, fused=True)
