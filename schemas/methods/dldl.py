"""The declaration and settings of `dldl`: age estimation by label distribution learning."""

from typing import Annotated, Literal, Self

from pydantic import Field

from ..config import CASE_INSENSITIVE
from .base import (
    AGE_METRICS,
    AGE_SCORE_COLUMNS,
    MethodCard,
    MethodSpec,
    PlotSpec,
    StageSpec,
)
from .shared_settings import NetworkTrainingSettings

PAPER_DLDL_PRESET = {
    "network": "inception_v4.tf_in1k",
    "input_px": 224,
    "layers": ((1.0, 1),),
    "tuned_share": 1,
    "augmentation": 0,
    "hidden": 0,
    "dropout": 0.2,
    "optimiser": "sgd",
    "epochs": 80,
    "batch_size": 2,
    "backbone_rate": 1,
    "weight_decay": 0,
    "sigma_years": 1.5,
    "expectation_weight": 0,
    "members": 1,
    "tuning_rate": 0.001,
}


class DldlSettings(NetworkTrainingSettings):
    preset: Annotated[Literal["paper"] | None, CASE_INSENSITIVE] = None
    """`paper` (Inception-v4 at 224 px, fully fine-tuned) overrides each setting at its default; null is no preset."""
    members: int = Field(default=4, ge=1, le=100)
    """Number of networks in the ensemble, each with its own seed; their distributions are averaged."""
    shape: Annotated[Literal["gaussian", "triangle"], CASE_INSENSITIVE] = "gaussian"
    """Shape of the target distribution around each age label: `gaussian` or `triangle`."""
    sigma_years: float = Field(default=3.0, ge=0)
    """Standard deviation of the target distribution before truncation, in years; 0 gives a one-hot target."""
    cut_years: float | None = Field(default=5, ge=1)
    """Distance from the label, in years, beyond which the target distribution is zero; null disables truncation."""
    expectation_weight: float = Field(default=0.05, ge=0)
    """Weight of DLDL-v2's loss on the error of the expected age; 0 uses only the KL loss."""
    tuning_rate: float = Field(default=0.0003, gt=0)
    """Peak learning rate for fine-tuning a trained network on the cross-validation folds of a small source."""
    coverage: float = Field(default=0.9, gt=0, lt=1)
    """Fraction of validation ages that the prediction intervals are calibrated to contain."""

    def apply_preset(self) -> Self:
        """Return these settings with the values of `preset` applied and `preset` cleared."""
        return self.override_defaults(PAPER_DLDL_PRESET).copy_with(preset=None) if self.preset else self


METHOD = MethodSpec(
    name="dldl",
    settings_class=DldlSettings,
    train=StageSpec(
        description="Train age estimation by label distributions", modalities=("faces",), params=("dldl", "faces")
    ),
    evaluate=StageSpec(
        description="Score it on photos and clips, and list suspect labels",
        modalities=("faces", "clips"),
        params=("scoring",),
        counts_rejects=True,
        outputs=("data/suspects.parquet",),
        plots=(PlotSpec("metrics/detail/dldl/by_age.json", "age", "mae", "dldl error by age"),),
    ),
    study=StageSpec(
        description="Ablations of the target distribution, and the paper's protocol and network",
        modalities=("faces",),
        params=("dldl", "faces", "scoring", "studies"),
        plots=(PlotSpec("studies/dldl-targets.json", "sigma_years", "val_mae", "dldl targets"),),
    ),
    metrics=AGE_METRICS,
    has_cross_dataset_study=True,
    card=MethodCard(
        task="Age estimation",
        citation="Zhang, Zhang and Geng, Frontiers of Computer Science 2021",
        columns=AGE_SCORE_COLUMNS,
        rows={"dldl": "{}", "Median baseline": "baseline_{}"},
        published=(
            ("FG-NET", "Random 80/20 split, with the same people on both sides", "MAE 3.14"),
            ("MORPH", "Random 80/20 split", "MAE 2.15"),
        ),
        limits=(
            "It learns its sources' labels, which may be estimates or ranges.",
            "It is trained on photos, and its error may be large on compressed video, make-up and studio lighting.",
            "An estimate is not proof of age. Do not use it to decide whether someone is an adult.",
        ),
    ),
)
