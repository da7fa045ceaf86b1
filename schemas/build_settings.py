"""The sections of `params.yaml` that control detection, cropping, clips, cleaning, splits and shards."""

from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from .config import CASE_INSENSITIVE, BaseSettings

SOURCE_NAME_PATTERN = r"^[a-z0-9][a-z0-9_-]{0,39}$"
TOTALS_KEY = "all"  # The key of the totals over all sources in the data set's metrics.
MIN_LUMINANCE = 20.0  # Mean gray level, 0 to 255. The darkest face in FG-NET and UTKFace has 28.

LayerPoolingSpecs = tuple[tuple[Annotated[float, Field(gt=0, le=1)], Annotated[int, Field(ge=0, le=7)]], ...]
"""Pairs of a relative depth in a network and the side length of an average-pooling grid; 0 is global max pooling."""


class FaceSettings(BaseSettings):
    backend: Annotated[Literal["insightface", "supplied"], CASE_INSENSITIVE] = "insightface"
    """Face backend: `insightface` detects faces; `supplied` uses each source's landmarks and a timm network."""
    pack: str = Field(default="buffalo_sc", pattern=r"^\w[\w.-]*$")
    """Name of the insightface model pack (licensed for non-commercial research only)."""
    pack_sha256: str | None = None
    """Expected SHA-256 of the downloaded model pack's zip; null uses the built-in checksum for `buffalo_sc`."""
    network: str = "resnet18.a1_in1k"
    """Name of the timm network that the `supplied` backend uses."""
    detect_px: tuple[Annotated[int, Field(ge=64, le=4096)], ...] = Field(default=(160, 640, 2048), min_length=1)
    """Detector input sizes in pixels, tried in ascending order until a face is detected reliably."""
    min_score: float = Field(default=0.5, gt=0, lt=1)
    """Minimum detector score, 0 to 1, for a detection to count as a face."""
    rival_share: float = Field(default=0.5, gt=0, le=1)
    """Size of a second face, as a fraction of the largest face's size, from which the label is ambiguous."""


class CropSettings(BaseSettings):
    size_px: int = Field(default=224, ge=64, le=1024)
    """Side length of the stored square crop, in pixels."""
    margin: float = Field(default=0.136, ge=0, le=1)
    """Margin added to each side of insightface's standard crop, as a fraction of that crop's side length."""
    jpeg_quality: int = Field(default=95, ge=50, le=100)
    """JPEG quality of the stored crop, 50 to 100."""


class ClipSettings(BaseSettings):
    frames: int = Field(default=200, ge=10, le=5000)
    """Number of consecutive frames in a clip. Shorter face tracks are never padded or joined."""
    per_video: int = Field(default=1, ge=1, le=100)
    """Maximum number of clips to extract from one video."""
    min_reference_cosine: float = Field(default=0.3, ge=-1, le=1)
    """Minimum cosine similarity, -1 to 1, between a clip's face and the most similar of its reference photos."""


class CleanSettings(BaseSettings):
    min_face_px: float = Field(default=24, ge=0)
    """Minimum face size (square root of the box area), in pixels of the original; smaller is `too_small`."""
    min_sharpness: float = Field(default=0.09, ge=0)
    """Minimum sharpness of a face (fine detail divided by contrast); lower is rejected as `blurred`."""
    min_luminance: float = Field(default=MIN_LUMINANCE, ge=0, le=255)
    """Minimum mean gray level of a face, 0 to 255; lower is rejected as `underexposed`."""
    max_cut_share: float = Field(default=0.1, ge=0, le=1)
    """Maximum fraction of a face's brows-to-lips region outside the photo; more is rejected as `cut_off`."""
    remove_duplicates: bool = True
    """Whether to reject duplicates; if false, all copies are kept and assigned to one group."""


class SplitSettings(BaseSettings):
    seed: int = 0
    """Seed of the hash that assigns groups to splits and folds."""
    val: float = Field(default=0.1, gt=0, lt=1)
    """Fraction of groups in the validation split, on which settings and epochs are selected."""
    test: float = Field(default=0.1, gt=0, lt=1)
    """Fraction of groups in the test split, which is used only for scoring."""
    folds: int = Field(default=5, ge=3, le=100)
    """Number of cross-validation folds, which score a source with fewer groups than `scoring.min_groups`."""

    @model_validator(mode="after")
    def _validate_split_fractions(self) -> Self:
        if self.val + self.test >= 1:
            raise ValueError(f"val={self.val:g} and test={self.test:g} must sum to less than 1")
        return self


class ShardSettings(BaseSettings):
    samples: int = Field(default=1000, ge=1)
    """Target number of photos per shard; a shard holds between half of this and about this many."""
    clips: int = Field(default=32, ge=1)
    """Target number of clips or annotated videos per shard; a shard holds between half and about this many."""
