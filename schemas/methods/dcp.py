"""The declaration and settings of `dcp`: cross-population age estimation."""

from dataclasses import replace
from typing import Annotated, Any, Self

from pydantic import BeforeValidator, Field, model_serializer, model_validator

from ..build_settings import SOURCE_NAME_PATTERN
from ..config import CASE_INSENSITIVE, BaseSettings, PositiveFraction
from ..record import Gender
from .base import (
    AGE_F_SCORE_METRIC,
    AGE_SCORE_COLUMNS,
    MAE_METRIC,
    MethodCard,
    MethodSpec,
    PlotSpec,
    StageSpec,
)
from .shared_settings import NetworkTrainingSettings

_SCALAR_TO_LIST_VALIDATOR = BeforeValidator(lambda value: value if isinstance(value, list | tuple) else [value])


class SampleFilter(BaseSettings):
    """Selects the samples that match every non-empty field."""

    source: Annotated[tuple[Annotated[str, CASE_INSENSITIVE], ...], _SCALAR_TO_LIST_VALIDATOR] = ()
    """Source name, or list of names, to match; an empty list matches every source."""
    gender: Annotated[tuple[Annotated[Gender, CASE_INSENSITIVE], ...], _SCALAR_TO_LIST_VALIDATOR] = ()
    """Gender label, or list of labels, to match; an empty list matches every sample."""
    population: Annotated[tuple[Annotated[str, CASE_INSENSITIVE], ...], _SCALAR_TO_LIST_VALIDATOR] = ()
    """Population label, or list of labels, to match; an empty list matches every sample."""

    @model_serializer
    def _serialize_filter(self) -> dict[str, Any]:
        return {name: values[0] if len(values) == 1 else list(values) for name, values in self if values}


class TransferSettings(BaseSettings):
    source: SampleFilter
    """Filter that selects the source population, all of whose labels may be used for training."""
    target: SampleFilter
    """Filter that selects the target population; it must not be empty or equal to the source filter."""

    @model_validator(mode="after")
    def _validate_target(self) -> Self:
        if self.target in (self.source, SampleFilter()):
            raise ValueError("target must set a source, gender or population, and must differ from source")
        return self


class DcpSettings(NetworkTrainingSettings):
    hidden: int = Field(default=256, ge=1)
    """Number of units in the head's hidden layer, in which the populations are aligned."""
    transfers: dict[Annotated[str, Field(pattern=SOURCE_NAME_PATTERN)], TransferSettings] = Field(
        default={
            "white_to_black": TransferSettings(
                source=SampleFilter(population=("white",)), target=SampleFilter(population=("black",))
            ),
            "white_to_asian": TransferSettings(
                source=SampleFilter(population=("white",)), target=SampleFilter(population=("asian",))
            ),
            "male_to_female": TransferSettings(
                source=SampleFilter(gender=("male",)), target=SampleFilter(gender=("female",))
            ),
        }
    )
    """Transfers by name; `source` and `target` each filter by source, gender or population (a value or a list)."""
    target_share: PositiveFraction = 0.05
    """Fraction of the target population's labels that may be used; a quarter of those are for validation."""
    repeats: int = Field(default=3, ge=1, le=100)
    """Number of evaluation seeds, each with its own sample of target labels; scores are averaged over them."""
    trials: tuple[Annotated[float, Field(gt=0)], ...] = Field(default=(1.0, 0.3), min_length=1)
    """Learning rate multipliers that each compared method tries; the best on target validation labels is kept."""
    tuning_rate: float = Field(default=0.0003, gt=0)
    """Peak learning rate of the second (alignment) stage, and of the fine-tuning baseline."""
    cost_power: float = Field(default=0, ge=0, le=2)
    """Exponent of a threshold's distance from the age in the ranking loss; 0 gives equal costs, the paper uses 1."""
    alignment_weight: float = Field(default=3, ge=0)
    """Weight of the pairwise alignment loss relative to the ranking loss; 0 disables it."""
    margin: float = Field(default=1, gt=0, le=4)
    """Squared distance up to which the alignment loss separates unit-length features of different ages."""
    tau: float = Field(default=50, ge=0)
    """Scale in squared years of a pair's repulsion weight, 1 - exp(-gap² / tau); 0 weights all age gaps equally."""
    self_training_epochs: int = Field(default=4, ge=0)
    """Number of epochs of a third stage that also trains on unlabeled target faces; 0 skips it, as in the paper."""


METHOD = MethodSpec(
    name="dcp",
    settings_class=DcpSettings,
    train=StageSpec(
        description="Train cross-population age estimation", modalities=("faces",), params=("dcp", "faces")
    ),
    evaluate=StageSpec(
        description="Score each transfer against its baselines",
        modalities=("faces",),
        params=("scoring",),
        plots=(PlotSpec("metrics/detail/dcp/by_age.json", "age", "mae", "dcp error by age"),),
    ),
    study=StageSpec(
        description="Ablations, the fraction of target labels, and the paper's network",
        modalities=("faces",),
        params=("dcp", "faces", "scoring", "studies"),
        plots=(PlotSpec("studies/dcp-shares.json", "target_share", "mae", "dcp by share of labels"),),
    ),
    metrics=(MAE_METRIC, replace(AGE_F_SCORE_METRIC, baseline=None, dvc_display="value")),
    card=MethodCard(
        task="Cross-population age estimation",
        citation="Li et al., CVPR 2018",
        columns=AGE_SCORE_COLUMNS,
        rows={
            "dcp": "{}",
            "The paper's two stages": "{}_two_stages",
            "Fine-tuning": "{}_finetune",
            "Both populations pooled": "{}_pooled",
            "Source only": "{}_source_only",
            "Target only": "{}_target_only",
            "Median baseline": "baseline_{}",
        },
        published=(("Two large benchmarks", "Transfer across race and gender", "No comparable figure"),),
        limits=(
            "Each network is valid only for the target population that it was trained for.",
            "Populations are the sources' own labels, and differ in their age distributions as well as in their faces.",
            "An estimate is not proof of age.",
        ),
    ),
)
