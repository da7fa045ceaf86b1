"""The declaration of a method, from which its stages, settings, metrics and report section are generated."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from ..config import BaseSettings
from ..record import Modality

SEED_SD_SUFFIX = "_seed_sd"  # Appended to a score's key for its standard deviation across training seeds.
# The rejected inputs of a fixed test split, those of them without a face, and the rejected training copies.
REJECT_COUNT_KEYS = ("n_rejected", "n_no_face", "n_leaks")

Scores = dict[str, Any]


class PlotSpec(NamedTuple):
    """A DVC line plot of a JSON list of points."""

    path: str
    x: str
    y: str
    title: str


@dataclass(frozen=True, kw_only=True)
class StageSpec:
    """The dependencies and outputs of a stage, in addition to those common to every stage of its step."""

    description: str
    modalities: tuple[Modality, ...]
    params: tuple[str, ...]
    """The keys of `params.yaml` that the stage depends on. With `faces`, it also depends on the face models."""
    other_models: tuple[str, ...] = ()
    """The other methods whose trained models the stage reads."""
    counts_rejects: bool = False
    """Whether the stage reads `rejects.parquet`."""
    outputs: tuple[str, ...] = ()
    plots: tuple[PlotSpec, ...] = ()
    reads_own_model: bool = False
    """Whether a study reads its method's trained model. Evaluation always does."""


@dataclass(frozen=True, kw_only=True)
class MetricSpec:
    """A headline score: DVC shows it, and `diff` compares it sample by sample."""

    name: str
    """The metric's key in a test set's scores, as `score` or `variant.score`."""
    file: str
    """The table in `metrics/detail/<method>` that has a row for each test sample."""
    statistic: str
    """The column of `file` whose mean is the metric, or else `age_f_score` or `pair_f_score`."""
    higher_is_better: bool
    baseline: str | None = None
    """The key of the baseline's score in a test set's scores."""
    dvc_display: Literal["full", "value", "hidden"] = "full"
    """What `metrics/<method>.json` holds: the value with its interval and baseline, the value only, or nothing."""
    digits: int = 2
    protocol_params: tuple[str, ...] = ()
    """The keys of `params.yaml` that must be equal for two values of the metric to be comparable."""
    needs_same_test_set: bool = False
    """Whether a sample's result depends on the other test samples, as in retrieval."""
    measured_by: str | None = None
    """The other method whose model computes the metric."""

    @property
    def variant(self) -> str:
        return self.name.rpartition(".")[0]


class ScoreColumn(NamedTuple):
    """A column of a method's table of scores."""

    title: str
    key: str
    digits: int = 1


MAE_METRIC = MetricSpec(
    name="mae", file="errors.csv", statistic="error_years", higher_is_better=False, baseline="baseline_mae"
)
AGE_F_SCORE_METRIC = MetricSpec(
    name="f_score",
    file="errors.csv",
    statistic="age_f_score",
    higher_is_better=True,
    baseline="baseline_f_score",
    protocol_params=("scoring.age_groups",),
)
AGE_METRICS = (MAE_METRIC, AGE_F_SCORE_METRIC)
AGE_SCORE_COLUMNS = (ScoreColumn("MAE, years", "mae", 2), ScoreColumn("F-score", "f_score"))


class MethodCard(NamedTuple):
    """A method's text and table layout in the report and the model card. Only the stage `report` depends on it."""

    task: str
    citation: str
    columns: tuple[ScoreColumn, ...]
    rows: dict[str, str]
    """For each variant or baseline, by row label, the template that turns a column's `key` into a score's key."""
    published: tuple[tuple[str, str, str], ...]
    """The paper's results, each as (data set, protocol, result)."""
    limits: tuple[str, ...]
    breakdown_columns: tuple[str, ...] = ("age", "gender", "population")


@dataclass(frozen=True, kw_only=True)
class MethodSpec:
    """The declaration of one method: the constant `METHOD` in `schemas/methods/<name>.py`."""

    name: str
    settings_class: type[BaseSettings]
    train: StageSpec
    evaluate: StageSpec
    study: StageSpec | None
    metrics: tuple[MetricSpec, ...]
    card: MethodCard
    has_curves: bool = True
    has_cross_dataset_study: bool = False
    measures_seed_spread: bool = True
    """Whether evaluation measures the spread across training seeds. If not, the studies get a stage that does."""
    top_level_set: str | None = None
    """A test set whose scores are stored at the top level of the metrics, beside those of `nested_sets`."""
    nested_sets: tuple[str, ...] = ()

    def split_test_sets(self, scores: Scores) -> dict[str, Scores]:
        """Return the contents of `scores.json` by test set, such as a source or a transfer."""
        if not self.top_level_set:
            return scores
        top_level = {key: value for key, value in scores.items() if key not in self.nested_sets}
        test_sets = {self.top_level_set: top_level} | {name: scores.get(name) for name in self.nested_sets}
        return {name: set_scores for name, set_scores in test_sets.items() if set_scores}

    def select_headlines(self, scores: Scores) -> Scores:
        """Return the part of `scores` that DVC shows, under the same keys."""
        headlines: Scores = {}
        for set_name, set_scores in self.split_test_sets(scores).items():
            set_headlines = headlines if set_name == self.top_level_set else headlines.setdefault(set_name, {})
            count_key = "n" if "n" in set_scores else "n_pairs"
            for dotted_key in (*self._iter_displayed_keys(), count_key, *REJECT_COUNT_KEYS, "test_fingerprint"):
                value = get_nested_value(set_scores, dotted_key)
                if value is not None:
                    variant, _, key = dotted_key.rpartition(".")
                    variant_headlines = set_headlines.setdefault(variant, {}) if variant else set_headlines
                    variant_headlines[key] = value
        return headlines

    def _iter_displayed_keys(self) -> Iterator[str]:
        for metric in self.metrics:
            if metric.dvc_display != "hidden":
                yield metric.name
            if metric.dvc_display == "full":
                yield from (f"{metric.name}_low", f"{metric.name}_high", metric.baseline or "")


def get_nested_value(scores: Scores, dotted_key: str | None) -> Any:
    """Return the value under `dotted_key` in `scores`, or None if there is none."""
    value: Any = scores
    for key in (dotted_key or "").split("."):
        value = value.get(key) if isinstance(value, dict) else None
    return value
