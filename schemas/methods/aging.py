"""The declaration and settings of `aging`: face aging."""

from typing import Annotated, Literal, Self

from pydantic import Field

from ..config import CASE_INSENSITIVE, BaseSettings
from .base import MethodCard, MethodSpec, MetricSpec, ScoreColumn, StageSpec
from .shared_settings import MethodSettings

PAPER_SYNTHESIS_PRESET = {
    "network": "vgg19.tv_in1k",
    "layers": ("features.11", "features.20", "features.29", "features.36"),
    "input_px": 208,
    "solver": "lbfgs",
    "steps": 500,
    "smooths": "picture",
}
PAPER_POLICY_PRESET = {"hidden": (4096, 2048), "fit_weight": 0, "discount": 1}
BASELINE_NETWORKS = {
    "resnet18.a1_in1k": ("layer1", "layer2", "layer3"),
    "vgg16.tv_in1k": ("features.11", "features.18", "features.25"),
}
NON_TRAINING_SETTINGS = {"trial", "rivals"}
"""The fields of `AgingSettings` that the trained model does not depend on."""

LayerNames = Annotated[tuple[str, ...], Field(min_length=3, max_length=4)]


class SynthesisSettings(BaseSettings):
    """How one frame is aged by feature inversion."""

    network: str = "inception_v4.tf_in1k"
    """Name of the convolutional timm network whose features are inverted."""
    layers: LayerNames = ("features.4", "features.5", "features.7")
    """3 or 4 module names of the network: the first 3 give the features, and the policy gets the last one's mean."""
    pretrained: bool = True
    """Whether to load the network's pretrained weights; false uses random weights, which suit only a smoke test."""
    input_px: int = Field(default=160, ge=32, le=512, multiple_of=16)
    """Side length in pixels, a multiple of 16, of the face window from forehead to chin."""
    gallery_photos: int = Field(default=8000, ge=100, le=100_000)
    """Maximum number of training photos in the gallery, sampled evenly across ages and genders."""
    neighbours: int = Field(default=100, ge=1, le=1000)
    """Number K of neighbors per age group, selected from 4K candidates; capped at 1/16 of the gallery."""
    strength: float = Field(default=2.0, gt=0, le=10)
    """Length of the feature step for 25 years, in units of a face's typical distance from the mean face."""
    solver: Annotated[Literal["adam", "lbfgs"], CASE_INSENSITIVE] = "adam"
    """Optimizer of the inversion: `adam` or `lbfgs`."""
    steps: int = Field(default=60, ge=1)
    """Number of optimizer iterations to invert one frame."""
    smoothness: float = Field(default=500, ge=0)
    """Weight of the total variation penalty in the inversion's loss; 0 disables it."""
    smooths: Annotated[Literal["change", "picture"], CASE_INSENSITIVE] = "change"
    """Input of the total variation penalty: `change` (output minus input) or `picture` (the output image)."""


class PolicySettings(BaseSettings):
    """The reinforcement learning policy that selects each frame's neighbors."""

    hidden: tuple[Annotated[int, Field(ge=1, le=8192)], ...] = Field(default=(64, 32), min_length=1)
    """Number of units in each hidden layer of the policy network."""
    fit_weight: float = Field(default=6, ge=0)
    """Reward penalty for neighbors unlike the frame; at 0, as in the paper, the best policy never replaces one."""
    discount: float = Field(default=0.5, ge=0, le=1)
    """Discount factor per step for future rewards, 0 to 1; 1 disables discounting."""
    learning_rate: float = Field(default=0.003, gt=0)
    """Peak learning rate of the policy network."""
    epochs: int = Field(default=4, ge=1)
    """Number of training epochs of 256 episodes; the epoch with the best reward on a validation person is kept."""


class FastSettings(BaseSettings):
    """The small network that approximates the inversion in one forward pass."""

    strength: float = Field(default=1.36, gt=0, le=10)
    """Length of the trained feature step for 25 years, in units of a face's typical distance from the mean face."""
    smoothness: float = Field(default=12, ge=0)
    """Weight of the total variation penalty on the predicted change; 0 disables it."""
    carried: float = Field(default=0.7, ge=0, lt=1)
    """Fraction of a frame's change that is warped from the previous frame by optical flow; 0 disables smoothing."""
    learning_rate: float = Field(default=0.003, gt=0)
    """Peak learning rate of the one-pass network."""
    epoch_photos: int = Field(default=1600, ge=8)
    """Number of gallery photos sampled per training epoch."""
    epochs: int = Field(default=6, ge=1)
    """Number of training epochs; the epoch with the lowest loss on validation photos is kept."""


class EvaluationSettings(BaseSettings):
    """Which subjects evaluation ages, and by how many years."""

    years: float = Field(default=25, gt=0, le=60)
    """Years added to each subject's labeled age to get the target age."""
    under: float = Field(default=50, gt=0)
    """Age limit in years; only younger subjects are scored."""
    photos: int = Field(default=200, ge=0)
    """Maximum number of photos to score, from as many different people as possible; 0 skips photos."""
    clips: int = Field(default=10, ge=0)
    """Maximum number of clips to score, from as many different people as possible; 0 skips clips."""
    inverted_frames: int = Field(default=8, ge=2)
    """Number of frames at the end of each clip that the inversion-based variants process."""


class AgingSettings(MethodSettings):
    preset: Annotated[Literal["paper"] | None, CASE_INSENSITIVE] = None
    """`paper` (VGG-19, L-BFGS and the paper's policy) overrides each setting at its default; null is no preset."""
    seed: int = Field(default=0, ge=0)
    """Random seed for training the policy and the one-pass network."""
    synthesis: SynthesisSettings = SynthesisSettings()
    """Aging of one frame by feature inversion."""
    policy: PolicySettings = PolicySettings()
    """The reinforcement learning policy that selects each frame's gallery neighbors."""
    fast: FastSettings = FastSettings()
    """The one-pass network: a small U-Net that approximates the inversion."""
    trial: EvaluationSettings = EvaluationSettings()
    """The evaluation protocol; changing it does not retrain the model."""
    rivals: dict[str, LayerNames] = BASELINE_NETWORKS
    """Other timm networks that the study compares with `synthesis.network`, each with its 3 or 4 module names."""

    def apply_preset(self) -> Self:
        """Return these settings with the values of `preset` applied and `preset` cleared."""
        sections = {
            "synthesis": self.synthesis.override_defaults(PAPER_SYNTHESIS_PRESET),
            "policy": self.policy.override_defaults(PAPER_POLICY_PRESET),
        }
        return self.copy_with(preset=None, **sections) if self.preset else self


METHOD = MethodSpec(
    name="aging",
    settings_class=AgingSettings,
    train=StageSpec(
        description="Train face aging for photos and videos",
        modalities=("faces", "clips"),
        params=(
            "aging.sources",
            "aging.preset",
            "aging.seed",
            "aging.synthesis",
            "aging.policy",
            "aging.fast",
            "faces",
        ),
    ),
    evaluate=StageSpec(
        description="Age test faces, and score their age, identity and flicker",
        modalities=("faces", "clips"),
        params=("aging.trial", "scoring.min_groups", "scoring.seed"),
        other_models=("dldl",),
        outputs=("data/aging-strips",),
    ),
    study=StageSpec(
        description="Inversion of whole clips, the paper's reward, and other feature networks",
        modalities=("faces", "clips"),
        params=("aging.trial", "aging.rivals", "scoring.min_groups", "scoring.seed"),
        reads_own_model=True,
        other_models=("dldl",),
    ),
    metrics=(
        MetricSpec(
            name="fast.mae",
            file="errors.csv",
            statistic="error_years",
            higher_is_better=False,
            baseline="unchanged.mae",
            protocol_params=("aging.trial.years",),
            measured_by="dldl",
        ),
        MetricSpec(
            name="fast.identity_cosine",
            file="errors.csv",
            statistic="identity_cosine",
            higher_is_better=True,
            dvc_display="hidden",
            digits=3,
            protocol_params=("aging.trial.years", "faces.pack"),
        ),
    ),
    measures_seed_spread=False,
    top_level_set="clips",
    nested_sets=("photos",),
    card=MethodCard(
        task="Face aging",
        citation="Duong et al., CVPR 2019",
        columns=(
            ScoreColumn("MAE, years", "mae", 2),
            ScoreColumn("Age shift", "age_shift_years"),
            ScoreColumn("Identity", "identity_cosine", 2),
            ScoreColumn("Flicker", "flicker", 2),
            ScoreColumn("Inconsistency", "inconsistency"),
        ),
        rows={
            "fast: one U-Net pass": "fast.{}",
            "policy: the paper's method": "policy.{}",
            "independent: each frame's nearest neighbors": "independent.{}",
            "smoothed: a moving average": "smoothed.{}",
            "frozen: the first frame's neighbors": "frozen.{}",
            "unchanged: the input": "unchanged.{}",
        },
        published=(("AGFW-v2's clips", "The policy against independent frames", "No comparable figure"),),
        limits=(
            "It changes the face, but not hair or head shape, so it fails on children.",
            "Its ages are measured by dldl, and inherit that model's errors.",
            "The result is synthetic, and is not a forecast of how someone will look.",
        ),
    ),
)
