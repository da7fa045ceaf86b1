"""The declaration and settings of `dsn`: video summarization."""

from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from ..config import CASE_INSENSITIVE, BaseSettings, NonNegativeFloat, PositiveFloat, PositiveInt
from .base import MethodCard, MethodSpec, MetricSpec, ScoreColumn, StageSpec
from .shared_settings import MethodSettings

DsnLayerWidth = Annotated[int, Field(ge=1, le=4096)]
EnsembleSize = Annotated[int, Field(ge=1, le=100)]
RecurrentCellType = Annotated[Literal["lstm", "gru"] | None, CASE_INSENSITIVE]
ValidationMetric = Annotated[Literal["f_score", "spearman"], CASE_INSENSITIVE]


class DsnVariantSettings(BaseSettings):
    """A policy, its rewards and its training. The defaults are the paper's."""

    cell: RecurrentCellType = "lstm"
    """Cell type of the policy's bidirectional recurrent layer: `lstm` or `gru`; null omits the layer."""
    hidden: DsnLayerWidth = 256
    """Number of units per direction in the recurrent layer; unused if `cell` is null."""
    window: PositiveInt | None = 64
    """Maximum length in frames of the windows that training runs in parallel; null runs whole videos, as in scoring."""
    context: bool = False
    """Whether to center and smooth the features over time, and append each frame's novelty and position."""
    diversity: NonNegativeFloat = 1
    """Weight of the reward for dissimilarity between the selected frames; 0 disables it."""
    representativeness: NonNegativeFloat = 1
    """Weight of the reward for every frame having a similar selected frame; 0 disables it."""
    keyframes: NonNegativeFloat = 0
    """Weight of the supervised loss on annotated keyframes; 0 disables it, and 1 is the paper's supervised variant."""
    novelty: NonNegativeFloat = 0
    """Weight of the reward for selecting frames that differ from their nearest neighbors; 0 disables it."""
    middle: NonNegativeFloat = 0
    """Weight of the reward for selecting frames near the middle of the video; 0 disables it."""
    ratings: NonNegativeFloat = 0
    """Weight of the reward for selecting frames that the source's annotators rated highly; 0 disables it."""
    near_frames: Annotated[int, Field(ge=1, le=1000)] | None = 20
    """Distance in frames beyond which the diversity reward treats a pair as dissimilar; null compares all pairs."""
    episodes: int = Field(default=5, ge=1, le=1000)
    """Number of summaries sampled per training step for the diversity and representativeness rewards."""
    epochs: PositiveInt = 60
    """Maximum number of training epochs; the epoch with the best validation score is kept."""
    patience: PositiveInt | None = 5
    """Number of epochs without a better validation score before training stops; null disables early stopping."""
    chosen_by: ValidationMetric = "f_score"
    """Validation metric that selects the epoch to keep: `f_score` or `spearman`."""
    learning_rate: PositiveFloat = 1e-5
    """Learning rate of the policy; if `annealed` is true, its peak value."""
    annealed: bool = False
    """Whether the learning rate has a warm-up followed by cosine decay; false keeps it constant."""
    weight_decay: NonNegativeFloat = 1e-5
    """Weight decay (L2 penalty) of the policy's parameters."""
    members: EnsembleSize = 1
    """Number of policies in the ensemble, each with a different validation fold; their scores are averaged."""

    @model_validator(mode="after")
    def _validate_rewards(self) -> Self:
        if not (self.has_episode_rewards or self.has_frame_rewards):
            raise ValueError("needs a reward: set diversity, representativeness, novelty, middle or ratings above 0")
        return self

    @property
    def has_episode_rewards(self) -> bool:
        return bool(self.diversity or self.representativeness)

    @property
    def has_frame_rewards(self) -> bool:
        return bool(self.novelty or self.middle or self.ratings)


class _FrameRewardSettings(DsnVariantSettings):
    """The defaults shared by the variants that reward each selected frame separately."""

    window: PositiveInt | None = None
    """Maximum length in frames of the windows that training runs in parallel; null runs whole videos, as in scoring."""
    context: bool = True
    """Whether to center and smooth the features over time, and append each frame's novelty and position."""
    diversity: NonNegativeFloat = 0
    """Weight of the reward for dissimilarity between the selected frames; 0 disables it."""
    representativeness: NonNegativeFloat = 0
    """Weight of the reward for every frame having a similar selected frame; 0 disables it."""
    epochs: PositiveInt = 10
    """Maximum number of training epochs; the epoch with the best validation score is kept."""
    patience: PositiveInt | None = None
    """Number of epochs without a better validation score before training stops; null disables early stopping."""
    chosen_by: ValidationMetric = "spearman"
    """Validation metric that selects the epoch to keep: `f_score` or `spearman`."""
    annealed: bool = True
    """Whether the learning rate has a warm-up followed by cosine decay; false keeps it constant."""
    members: EnsembleSize = 4
    """Number of policies in the ensemble, each with a different validation fold; their scores are averaged."""


class UnsupervisedDsnSettings(_FrameRewardSettings):
    cell: RecurrentCellType = None
    """Cell type of the policy's bidirectional recurrent layer: `lstm` or `gru`; null omits the layer."""
    novelty: NonNegativeFloat = 1
    """Weight of the reward for selecting frames that differ from their nearest neighbors; 0 disables it."""
    middle: NonNegativeFloat = 0.5
    """Weight of the reward for selecting frames near the middle of the video; 0 disables it."""
    learning_rate: PositiveFloat = 0.03
    """Learning rate of the policy; if `annealed` is true, its peak value."""
    weight_decay: NonNegativeFloat = 0.02
    """Weight decay (L2 penalty) of the policy's parameters."""


class SupervisedDsnSettings(_FrameRewardSettings):
    hidden: DsnLayerWidth = 32
    """Number of units per direction in the recurrent layer; unused if `cell` is null."""
    ratings: NonNegativeFloat = 1
    """Weight of the reward for selecting frames that the source's annotators rated highly; 0 disables it."""
    learning_rate: PositiveFloat = 0.003
    """Learning rate of the policy; if `annealed` is true, its peak value."""
    weight_decay: NonNegativeFloat = 0.0003
    """Weight decay (L2 penalty) of the policy's parameters."""


class DsnSettings(MethodSettings):
    network: str = "vit_small_patch14_dinov2.lvd142m"
    """Name of the timm network that extracts frame features; unused for a source that supplies its own features."""
    input_px: int | None = Field(default=112, ge=32, le=1024)
    """Input size of the feature network, in pixels; null uses the network's default size."""
    setting: Annotated[Literal["canonical", "augmented", "transfer"], CASE_INSENSITIVE] = "canonical"
    """Training data for a source: itself (`canonical`), all sources (`augmented`) or only the others (`transfer`)."""
    share: float = Field(default=0.15, gt=0, lt=1)
    """Maximum length of a summary, as a fraction of the video's length."""
    cut_cost: float = Field(default=0.35, gt=0)
    """Penalty per cut in shot detection, for sources without shot boundaries; higher values give longer shots."""
    seed: int = Field(default=0, ge=0)
    """Random seed for weight initialization and training."""
    paper: DsnVariantSettings = DsnVariantSettings()
    """The variant that reproduces DR-DSN as published."""
    unsupervised: UnsupervisedDsnSettings = UnsupervisedDsnSettings()
    """The tuned variant that trains without labels, and uses them only to select the epoch."""
    supervised: SupervisedDsnSettings = SupervisedDsnSettings()
    """The tuned variant that trains on the annotators' ratings."""

    def get_variants(self) -> dict[str, DsnVariantSettings]:
        return {name: value for name, value in self if isinstance(value, DsnVariantSettings)}


def _declare_variant_metrics(variant: str) -> tuple[MetricSpec, ...]:
    return (
        MetricSpec(
            name=f"{variant}.f_score",
            file="videos.csv",
            statistic="f_score",
            higher_is_better=True,
            baseline="random.f_score",
            protocol_params=("dsn.share", "dsn.cut_cost"),
        ),
        MetricSpec(
            name=f"{variant}.kendall",
            file="videos.csv",
            statistic="kendall",
            higher_is_better=True,
            dvc_display="hidden",
            digits=3,
        ),
    )


METHOD = MethodSpec(
    name="dsn",
    settings_class=DsnSettings,
    train=StageSpec(
        description="Train video summarization", modalities=("summaries",), params=("dsn", "scoring.min_groups")
    ),
    evaluate=StageSpec(
        description="Score the summaries against the annotations",
        modalities=("summaries",),
        params=("scoring.min_groups", "scoring.seed"),
    ),
    study=StageSpec(
        description="Each reward alone, other policy networks, and the settings that use other sources",
        modalities=("summaries",),
        params=("dsn", "scoring.min_groups", "scoring.seed"),
    ),
    metrics=(*_declare_variant_metrics("supervised"), *_declare_variant_metrics("unsupervised")),
    card=MethodCard(
        task="Video summarization",
        citation="Zhou, Qiao and Xiang, AAAI 2018",
        columns=(ScoreColumn("F-score", "f_score"), ScoreColumn("Kendall", "kendall", 3)),
        rows={
            "supervised: trained on ratings": "supervised.{}",
            "unsupervised: trained without ratings": "unsupervised.{}",
            "paper: the paper's rewards": "paper.{}",
            "middle: position-only baseline": "middle.{}",
            "random: random scores": "random.{}",
            "human: each annotator against the others": "human.{}",
        },
        published=(
            ("TVSum", "Five 80/20 splits", "F-score 57.6; supervised 58.1"),
            ("SumMe", "Five 80/20 splits", "F-score 41.4; supervised 42.1"),
        ),
        limits=(
            "Random scores also get a high F-score. Only Kendall's correlation shows that a policy uses content.",
            "It uses only the frames, and ignores the audio.",
        ),
        breakdown_columns=("fold",),
    ),
)
