"""The declaration and settings of `can`: cross-age face recognition."""

from typing import Annotated, Literal

from pydantic import Field

from ..config import CASE_INSENSITIVE, BaseSettings, NonNegativeFloat, PositiveFloat, PositiveInt
from .base import MethodCard, MethodSpec, MetricSpec, ScoreColumn, StageSpec
from .shared_settings import MethodSettings

CanLayerWidth = Annotated[int, Field(ge=1, le=20_000)]


class CanVariantSettings(BaseSettings):
    """The coupled autoencoders and the projection of their identity code. The default sizes are the paper's."""

    identity: CanLayerWidth = 2100
    """Number of units in the identity code of the autoencoders' hidden layer."""
    age: CanLayerWidth = 600
    """Number of units in the age code of the autoencoders' hidden layer."""
    noise: CanLayerWidth = 300
    """Number of units in the noise code of the autoencoders' hidden layer."""
    bridge: CanLayerWidth = 500
    """Number of hidden units in each bridge network, which ages or de-ages an age code."""
    max_gap_years: PositiveFloat = 20
    """Maximum age gap in years between the two photos of one person in a training pair."""
    identity_weight: NonNegativeFloat = 1
    """Weight of the distance between a pair's identity codes in the transfer loss, whose other terms have 1."""
    split_weight: NonNegativeFloat = 0
    """Weight of the loss that puts age in the age code, not the identity code; 0 disables it, as in the paper."""
    optimiser: Annotated[Literal["adam", "sgd"], CASE_INSENSITIVE] = "adam"
    """Optimizer: `adam` with warm-up and decay, or the paper's `sgd` with momentum 0.9."""
    learning_rate: PositiveFloat = 0.001
    """Learning rate of the autoencoders; with `adam`, its peak value."""
    batch_size: PositiveInt = 128
    """Number of photo pairs per training step."""
    epochs: PositiveInt = 8
    """Number of training epochs, each pairing every photo once; the best epoch on validation people is kept."""
    pca: CanLayerWidth = 400
    """Number of principal components of the identity code that PCA keeps."""
    lda: CanLayerWidth | None = 100
    """Number of dimensions that LDA keeps, capped at the number of people minus 1; null keeps all dimensions."""
    shrinkage: PositiveFloat = 0.1
    """LDA regularization added to each within-person variance, as a multiple of the mean of those variances."""
    power: PositiveFloat = 0.5
    """Whitening exponent: each dimension is divided by its within-person variance to this power; LDA uses 0.5."""
    age_aware: bool = False
    """Whether to calibrate a pair's cosine by its two estimated ages; true trains once per validation fold."""


class DeepCanSettings(CanVariantSettings):
    """The defaults of the variant whose input is a face embedding."""

    identity: CanLayerWidth = 512
    """Number of units in the identity code of the autoencoders' hidden layer."""
    age: CanLayerWidth = 512
    """Number of units in the age code of the autoencoders' hidden layer."""
    noise: CanLayerWidth = 32
    """Number of units in the noise code of the autoencoders' hidden layer."""
    bridge: CanLayerWidth = 64
    """Number of hidden units in each bridge network, which ages or de-ages an age code."""
    max_gap_years: PositiveFloat = 70
    """Maximum age gap in years between the two photos of one person in a training pair."""
    identity_weight: NonNegativeFloat = 10
    """Weight of the distance between a pair's identity codes in the transfer loss, whose other terms have 1."""
    split_weight: NonNegativeFloat = 100
    """Weight of the loss that puts age in the age code, not the identity code; 0 disables it, as in the paper."""
    pca: CanLayerWidth = 512
    """Number of principal components of the identity code that PCA keeps."""
    lda: CanLayerWidth | None = None
    """Number of dimensions that LDA keeps, capped at the number of people minus 1; null keeps all dimensions."""
    shrinkage: PositiveFloat = 3
    """LDA regularization added to each within-person variance, as a multiple of the mean of those variances."""
    power: PositiveFloat = 1
    """Whitening exponent: each dimension is divided by its within-person variance to this power; LDA uses 0.5."""
    age_aware: bool = True
    """Whether to calibrate a pair's cosine by its two estimated ages; true trains once per validation fold."""


class CanSettings(MethodSettings):
    seed: int = Field(default=0, ge=0)
    """Random seed for weight initialization and training."""
    most_photos: int = Field(default=20_000, ge=100)
    """Maximum number of photos to train one model on; a larger data set is subsampled by person."""
    pixels: CanVariantSettings = CanVariantSettings()
    """The variant whose input is the paper's 35×32 grayscale image."""
    deep: DeepCanSettings = DeepCanSettings()
    """The variant whose input is the face network's embedding."""

    def get_variants(self) -> dict[str, CanVariantSettings]:
        return {"pixels": self.pixels, "deep": self.deep}


METHOD = MethodSpec(
    name="can",
    settings_class=CanSettings,
    train=StageSpec(
        description="Train cross-age face recognition",
        modalities=("faces",),
        params=("can", "faces", "scoring.min_groups"),
    ),
    evaluate=StageSpec(
        description="Score retrieval and verification on unseen people",
        modalities=("faces",),
        params=("can", "faces", "scoring.min_groups", "scoring.seed"),
    ),
    study=StageSpec(
        description="The paper's protocol and optimizer, and ablations of the deep variant",
        modalities=("faces",),
        params=("can", "faces", "scoring.min_groups", "scoring.seed", "studies.paper_epochs"),
    ),
    metrics=(
        MetricSpec(
            name="deep.rank1",
            file="probes.csv",
            statistic="rank1",
            higher_is_better=True,
            baseline="embedding.rank1",
            needs_same_test_set=True,
        ),
        MetricSpec(
            name="deep.rank1_gap10",
            file="probes.csv",
            statistic="rank1_gap10",
            higher_is_better=True,
            dvc_display="hidden",
            needs_same_test_set=True,
        ),
        MetricSpec(
            name="deep.f_score",
            file="pairs.csv",
            statistic="pair_f_score",
            higher_is_better=True,
            baseline="embedding.f_score",
        ),
        MetricSpec(
            name="deep.age_mae_age_code",
            file="probes.csv",
            statistic="age_mae_age_code",
            higher_is_better=False,
            dvc_display="value",
        ),
    ),
    measures_seed_spread=False,
    card=MethodCard(
        task="Cross-age recognition",
        citation="Xu, Liu and Ye, Neurocomputing 2017",
        columns=(
            ScoreColumn("Rank-1", "rank1"),
            ScoreColumn("Rank-1, 10-year gap", "rank1_gap10"),
            ScoreColumn("mAP", "map"),
            ScoreColumn("Pair accuracy", "accuracy"),
            ScoreColumn("Pair F-score", "f_score"),
            ScoreColumn("Age MAE", "age_mae_age_code", 2),
        ),
        rows={
            "deep: on a face embedding": "deep.{}",
            "pixels: the paper's input": "pixels.{}",
            "whitened: the embedding, whitened": "whitened.{}",
            "embedding: the face network alone": "embedding.{}",
            "pca_lda: pixels with PCA and LDA": "pca_lda.{}",
        },
        published=(("CACD-VS", "Ten folds of pairs", "Accuracy 92.3"),),
        limits=(
            "Rank-1 falls as the gallery grows, and these galleries are small.",
            "A probability assumes prior odds of 1 to 1. In a search among many people, most matches are false.",
            "A match is not proof of identity.",
        ),
    ),
)
