"""Settings that several methods share: evaluation, the studies, and the training of a backbone with a head."""

from itertools import pairwise
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, field_validator

from ..build_settings import LayerPoolingSpecs
from ..config import CASE_INSENSITIVE, BaseSettings, PositiveFraction, split_names

FACE_NETWORK = "face"
THREE_CONV_NETWORK = "three-conv"
DEFAULT_POOLING_LAYERS = (
    (0.33, 0),
    (0.33, 1),
    (0.5, 1),
    (0.58, 0),
    (0.67, 1),
    (0.83, 0),
    (0.83, 1),
    (0.92, 1),
    (1.0, 0),
    (1.0, 3),
)


def _split_names(value: Any) -> Any:
    return None if value is None else split_names(value)


class ScoringSettings(BaseSettings):
    age_groups: tuple[int, ...] = tuple(range(0, 61, 5))
    """Lowest age in years of each F-score age group. The default is AGFW's groups, extended to ages under 10."""
    min_groups: int = Field(default=200, ge=0)
    """Minimum number of groups to score a source on its test split; a smaller source is cross-validated."""
    seed: int = Field(default=0, ge=0)
    """Random seed of the bootstrap that computes each 95% confidence interval."""

    @field_validator("age_groups")
    @classmethod
    def _validate_age_groups(cls, start_ages: tuple[int, ...]) -> tuple[int, ...]:
        if start_ages[:1] != (0,) or any(age >= next_age for age, next_age in pairwise(start_ages)):
            raise ValueError("must start at 0 and be strictly increasing")
        return start_ages


class StudySettings(BaseSettings):
    random_splits: int = Field(default=5, ge=1, le=100)
    """Number of random 80/20 splits (the `dldl` paper's protocol) to evaluate on each small source."""
    paper_epochs: int = Field(default=2, ge=0)
    """Number of training epochs for the runs with a paper's original network or optimizer; 0 skips them."""
    target_shares: tuple[PositiveFraction, ...] = (0.01, 0.05, 0.2)
    """Values of `dcp.target_share` at which the `dcp` study measures the error."""


class MethodSettings(BaseSettings):
    """The settings that every method has."""

    sources: Annotated[Annotated[tuple[str, ...], Field(min_length=1)] | None, BeforeValidator(_split_names)] = None
    """Names of the sources to train on; the others are only scored. null trains on all sources."""


class NetworkTrainingSettings(MethodSettings):
    """A backbone with a head, and how the shared training loop trains them."""

    network: str = FACE_NETWORK
    """Backbone: `face` (the face backend's network), a timm model name, or `three-conv` (trained from scratch)."""
    input_px: int | None = Field(default=None, ge=32, le=1024)
    """Input size in pixels of a backbone other than `face`; null uses the backbone's default size."""
    layers: LayerPoolingSpecs = Field(default=DEFAULT_POOLING_LAYERS, min_length=1)
    """Feature layers, each as [relative depth 0 to 1, side of the average-pooling grid]; side 0 is max pooling."""
    tuned_share: float = Field(default=0, ge=0, le=1)
    """Fraction of the backbone's layers to fine-tune, from the output end; 0 freezes it and caches its features."""
    augmentation: float = Field(default=1, ge=0, le=3)
    """Strength of random rotation, translation and color jitter in fine-tuning; 0 leaves only mirroring."""
    hidden: int = Field(default=256, ge=0)
    """Number of units in the head's hidden layer; 0 omits the layer."""
    dropout: float = Field(default=0.4, ge=0, lt=1)
    """Dropout probability on the backbone's features; the head's hidden layer uses half of it."""
    optimiser: Annotated[Literal["adamw", "sgd"], CASE_INSENSITIVE] = "adamw"
    """Optimizer: `adamw`, or `sgd` with momentum 0.9. Both use a warm-up followed by cosine decay."""
    seed: int = Field(default=0, ge=0)
    """Random seed for weight initialization and training."""
    epochs: int = Field(default=12, ge=1)
    """Number of training epochs; the epoch with the lowest validation error is kept."""
    batch_size: int | None = Field(default=None, ge=1)
    """Samples per step, reduced to give an epoch 16 steps; null is 256 on cached features and 32 on pixels."""
    learning_rate: float = Field(default=0.001, gt=0)
    """Peak learning rate of the head, and of a backbone that is trained from scratch."""
    backbone_rate: PositiveFraction = 0.1
    """Learning rate for fine-tuning a pretrained backbone, as a fraction of the head's learning rate."""
    weight_decay: float = Field(default=2.0, ge=0)
    """Weight decay of the head's parameters; the backbone has none."""

    @property
    def is_pretrained(self) -> bool:
        return self.network != THREE_CONV_NETWORK

    @property
    def is_frozen(self) -> bool:
        return self.is_pretrained and not self.tuned_share
