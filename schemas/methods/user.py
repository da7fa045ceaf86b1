"""The declaration that users' own age models share, whether they are plug-in methods or tables of predictions."""

from pydantic import Field

from .base import AGE_METRICS, AGE_SCORE_COLUMNS, MethodCard, MethodSpec, PlotSpec, StageSpec
from .shared_settings import MethodSettings


class Settings(MethodSettings):
    """The base class of a plug-in method's settings, which is a pydantic model."""

    seed: int = Field(default=0, ge=0)
    """Random seed for training."""


def declare_user_method(name: str) -> MethodSpec:
    return MethodSpec(
        name=name,
        settings_class=Settings,
        train=StageSpec(description="Train your own age model", modalities=("faces",), params=(name,)),
        evaluate=StageSpec(
            description="Score it on photos and clips",
            modalities=("faces", "clips"),
            params=("scoring",),
            counts_rejects=True,
            plots=(PlotSpec(f"metrics/detail/{name}/by_age.json", "age", "mae", f"{name} error by age"),),
        ),
        study=None,
        metrics=AGE_METRICS,
        has_curves=False,
        measures_seed_spread=False,
        has_cross_dataset_study=True,
        card=MethodCard(
            task="Age estimation, your own model",
            citation="",
            columns=AGE_SCORE_COLUMNS,
            rows={name: "{}", "Median baseline": "baseline_{}"},
            published=(),
            limits=("An estimate is not proof of age.",),
        ),
    )
