"""`ageline evaluate can`: scores the variants and their baselines on people whom the model was not trained on.

The models that are trained for a small source's folds, or for a benchmark's own test people, are discarded.
"""

import logging
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pandas as pd

from ...datasets.hardware import select_device
from ...datasets.hashing import hash_json
from ...schemas.methods.can import CanSettings, CanVariantSettings
from ..features import l2_normalize
from ..metrics import (
    compute_age_errors,
    compute_mean_with_interval,
    hash_sample_keys,
    round_metrics,
    write_sample_results,
)
from ..results import write_predictions
from ..splits import TrainValSplit, get_trainable_mask, list_source_splits, rotate_splits
from ..stages import StageContext
from .data import GenuinePairSampler, IdentityDataset, IdentityShardReader, sample_trial_pairs
from .metrics import (
    classify_trials,
    compute_calibration_error,
    compute_verification_metrics,
    evaluate_retrieval,
    evaluate_retrieval_by_year,
    get_cacd_test_mask,
    iter_official_folds,
    score_official_trials,
)
from .model import AgeRegressor, CanMetadata, CanModel, FaceEmbeddings, from_log_age
from .train import CAN_MISSING_DATA_MESSAGE, CanTrainer

log = logging.getLogger(__name__)

# The projection of the `whitened` baseline, which keeps every dimension.
WHITENING_SETTINGS = {"pca": 10**6, "lda": None, "shrinkage": 1, "power": 0.5}
TRIALS_PER_PHOTO = 5
MAX_CALIBRATION_PHOTOS = 1500  # The calibration error is measured on all pairs of these photos.
# The metrics and the methods that `probes.csv` lists for each probe.
PROBE_METRIC_COLUMNS = ["rank1", "rank1_gap10", "rank1_gap20", "map", "age_mae_age_code"]
PROBE_DETAIL_METHODS = ("pixels", "deep", "whitened")

TablesByMethod = dict[str, list[pd.DataFrame]]
"""Tables of results, under the name of a variant or baseline."""


@dataclass
class MatchingMetricAccumulator:
    """Collects the results of one source over its test sets, and aggregates them for each method."""

    photos: IdentityDataset
    seed: int
    min_gap_years: int = 0
    """The minimum age gap of a genuine verification pair."""
    retrieval_tables: TablesByMethod = field(default_factory=lambda: defaultdict(list))
    year_retrieval_tables: TablesByMethod = field(default_factory=lambda: defaultdict(list))
    trial_tables: TablesByMethod = field(default_factory=lambda: defaultdict(list))
    log_odds_tables: TablesByMethod = field(default_factory=lambda: defaultdict(list))

    def add_retrieval(
        self, method: str, embeddings: FaceEmbeddings, test_mask: np.ndarray, gallery_mask: np.ndarray
    ) -> None:
        self.retrieval_tables[method].append(
            evaluate_retrieval(embeddings, self.photos.person_indices, self.photos.ages, test_mask, gallery_mask)
        )

    def add_retrieval_by_year(self, method: str, embeddings: FaceEmbeddings, test_mask: np.ndarray) -> None:
        self.year_retrieval_tables[method].append(evaluate_retrieval_by_year(self.photos, embeddings, test_mask))

    def add_verification_pairs(self, method: str, embeddings: FaceEmbeddings, test_mask: np.ndarray) -> None:
        """Score sampled trials in each fold of `test_mask`. With a calibrator, also record log odds of all pairs."""
        photos = self.photos
        test_folds = photos.records["fold"].to_numpy()[test_mask]
        for fold in sorted(set(test_folds)):
            fold_mask = test_mask.copy()
            fold_mask[test_mask] = test_folds == fold
            pairs, is_genuine = sample_trial_pairs(
                photos.person_indices, photos.ages, fold_mask, self.min_gap_years, TRIALS_PER_PHOTO, self.seed
            )
            groups = np.tile(photos.records["group"].to_numpy()[pairs[0, is_genuine]], 2)
            columns = {"score": embeddings.score_pairs(*pairs), "same": is_genuine, "fold": fold, "group": groups}
            self.trial_tables[method].append(pd.DataFrame(columns))
        if embeddings.calibrator:
            rows = np.flatnonzero(photos.limit_rows(test_mask, MAX_CALIBRATION_PHOTOS))
            first, second = np.triu_indices(len(rows), 1)
            is_genuine = photos.person_indices[rows[first]] == photos.person_indices[rows[second]]
            log_odds = embeddings.compute_score_matrix(rows, rows)[first, second]
            self.log_odds_tables[method].append(pd.DataFrame({"log_odds": log_odds, "same": is_genuine}))

    def add_age_errors(self, method: str, model: CanModel, split: TrainValSplit, test_mask: np.ndarray) -> None:
        """Add the errors of regressing age from the input and from each code to the last retrieval table.

        The regressions are fitted on `split.val`, because the auto-encoders were fitted to the ages in `split.train`.
        """
        inputs = self.photos.inputs[method]
        val_ages = self.photos.ages[split.val]
        estimates: dict[str, Any] = {"guess": np.median(val_ages)}
        for representation, encode in (
            ("input", np.asarray),
            ("identity_code", model.codes.encode_identity),
            ("age_code", model.codes.encode_age),
        ):
            regressor = AgeRegressor.fit(encode(inputs[split.val]), val_ages)
            estimates[representation] = from_log_age(regressor(encode(inputs[test_mask])))
        errors = {
            f"age_mae_{representation}": compute_age_errors(self.photos.records.loc[test_mask], estimated_ages)
            for representation, estimated_ages in estimates.items()
        }
        self.retrieval_tables[method][-1] = self.retrieval_tables[method][-1].assign(**errors)

    def compute_metrics(self, methods_with_intervals: list[str]) -> dict[str, Any]:
        """Return the rounded metrics of each method that has any."""
        metrics_by_method = {
            method: self._compute_method_metrics(method, method in methods_with_intervals)
            for method in self.retrieval_tables | self.trial_tables
        }
        return {
            method: dict(sorted(round_metrics(metrics).items()))
            for method, metrics in metrics_by_method.items()
            if metrics
        }

    def describe_test_data(self, test_mask: np.ndarray) -> dict[str, Any]:
        """Return the counts of probes and pairs, and a fingerprint of the photos and labels in `test_mask`."""
        counts = {}
        records = self.photos.records.loc[test_mask]
        if retrieval_tables := self.retrieval_tables.get("embedding"):
            probe_counts = pd.concat(retrieval_tables).count()
            counts |= {
                "n": probe_counts["rank1"],
                "n_gap10": probe_counts["rank1_gap10"],
                "n_gap20": probe_counts["rank1_gap20"],
            }
        if trial_tables := self.trial_tables.get("embedding"):
            scores = pd.concat(trial_tables)["score"].to_numpy(float)
            counts |= {"n_pairs": len(scores), "n_pairs_lost": np.isinf(scores).sum()}
        person_indices = pd.Series(self.photos.person_indices[test_mask], records.index)
        labels = zip(
            records["sha256"].groupby(person_indices).transform("min"),
            records["sha256"],
            records["age_min"],
            records["age_max"],
            strict=True,
        )
        summary: dict[str, Any] = {name: int(count) for name, count in counts.items() if count}
        if "n_pairs" in counts and "n" in counts:
            summary["pairs_gap_years"] = self.min_gap_years
        return summary | {"test_fingerprint": hash_json(sorted(labels))[:12]}

    def _compute_method_metrics(self, method: str, with_intervals: bool) -> dict[str, Any]:
        metrics = {}
        groups = self.photos.records["group"].to_numpy()
        for tables in (self.retrieval_tables, self.year_retrieval_tables):
            table = pd.concat(tables.get(method) or [pd.DataFrame()])
            metrics |= table.mean().dropna().to_dict()
            if method == "deep" and tables is self.retrieval_tables and "whitened" in tables:
                gains = (table - pd.concat(tables["whitened"]))[["rank1_gap10", "map"]]
                table = table.join(gains.add_suffix("_over_whitened"))
            for name in table.columns:
                if with_intervals and not name.startswith("age_mae"):
                    metrics |= compute_mean_with_interval(name, table[name].to_numpy(), groups[table.index], self.seed)
        if method in self.trial_tables:
            trials = pd.concat(self.trial_tables[method])
            metrics |= compute_verification_metrics(trials, self.seed if with_intervals else None)
        if method in self.log_odds_tables:
            pairs = pd.concat(self.log_odds_tables[method])
            is_genuine = pairs["same"].to_numpy()
            if is_genuine.std() > 0:  # Calibration needs pairs of both classes.
                metrics["calibration_error"] = compute_calibration_error(pairs["log_odds"].to_numpy(), is_genuine)
        return metrics


def evaluate(context: StageContext[CanSettings]) -> dict[str, Any]:
    """Return the metrics of each source, and write `probes.csv` and `pairs.csv`."""
    workspace = context.workspace
    params = context.params
    shards = context.open_shards(IdentityShardReader)
    metrics = {}
    probe_tables = []
    pair_tables = []
    _, weights = context.load_model(CanMetadata, shards) or (None, {})
    if len(shards):
        photos = IdentityDataset(shards, params.faces, workspace.cache_directory, select_device())
        checkpoints = context.open_checkpoints(shards, photos)
        trainer = CanTrainer(photos, context.settings, params.scoring.min_groups, checkpoints)
        evaluator = _CanEvaluator(trainer, {name: CanModel.from_arrays(arrays) for name, arrays in weights.items()})
        labels = photos.records[["group", "fold"]].assign(
            key=hash_sample_keys(photos.records), sample_key=photos.records["key"]
        )
        # The sort is descending, so each group's smallest key is inserted last.
        min_key_by_group = dict(sorted(zip(labels["group"], labels["key"], strict=True), reverse=True))
        for source in sorted(set(photos.records["source"])):
            accumulator = MatchingMetricAccumulator(photos, params.scoring.seed)
            test_mask = evaluator.evaluate_source(source, accumulator)
            source_metrics = accumulator.compute_metrics(list(context.settings.get_variants()))
            if "embedding" not in source_metrics:
                log.info(
                    "can %s is not scored. %s A source needs two such test people.", source, CAN_MISSING_DATA_MESSAGE
                )
                continue
            is_cacd = source in params.sources and params.sources[source].kind == "cacd"
            if is_cacd and not accumulator.year_retrieval_tables:
                log.info("can %s: retrieval by year is not scored. It needs celebrity2000_meta.mat.", source)
            metrics[source] = source_metrics | accumulator.describe_test_data(test_mask)
            probe_tables += [
                pd.concat(accumulator.retrieval_tables[method]).join(labels).assign(set=f"{source}.{method}")
                for method in PROBE_DETAIL_METHODS
                if method in accumulator.retrieval_tables
            ]
            deep_trials = accumulator.trial_tables.get("deep")
            pair_tables += _count_pairs_by_group(deep_trials, f"{source}.deep", min_key_by_group)
            log.info("can %s, %s", source, _format_metrics_message(source_metrics))
    probe_tables = [
        table.dropna(how="all", subset=table.columns.intersection(PROBE_METRIC_COLUMNS)) for table in probe_tables
    ]
    prediction_tables = (table.assign(key=table["sample_key"]) for table in probe_tables)
    write_predictions(workspace, "can", prediction_tables, ["set", *PROBE_METRIC_COLUMNS])
    detail_directory = workspace.get_detail_directory("can")
    write_sample_results(detail_directory / "probes.csv", probe_tables, ["fold", *PROBE_METRIC_COLUMNS], "%.4g")
    write_sample_results(detail_directory / "pairs.csv", pair_tables, ["hits", "claimed", "real"], "%d")
    return metrics


def iter_method_embeddings(
    trainer: CanTrainer, models: Mapping[str, CanModel], fit_mask: np.ndarray, embed_mask: np.ndarray
) -> Iterator[tuple[str, FaceEmbeddings]]:
    """Yield the name and the embeddings of each of `models`, and then of each baseline.

    Baselines are fitted on `fit_mask`. Rows outside `embed_mask` are zero and must not be compared. The part of a
    model's name before the first underscore selects its entry in `IdentityDataset.inputs`.
    """

    def scatter_rows(values: np.ndarray) -> np.ndarray:
        all_rows = np.zeros((len(embed_mask), *values.shape[1:]), values.dtype)
        all_rows[embed_mask] = values
        return all_rows

    inputs = trainer.photos.inputs
    for name, model in models.items():
        vectors, log_ages, calibrator = model(inputs[name.partition("_")[0]][embed_mask])
        embeddings = FaceEmbeddings(scatter_rows(vectors), scatter_rows(log_ages), calibrator)
        yield name, embeddings
        if name == "deep" and trainer.settings.deep.age_aware:
            yield "deep_cosine", FaceEmbeddings(embeddings.vectors)
    yield "embedding", FaceEmbeddings(scatter_rows(l2_normalize(inputs["deep"][embed_mask])))
    if fit_mask.any():
        for name, features, variant in (
            ("whitened", inputs["deep"], CanVariantSettings().model_copy(update=WHITENING_SETTINGS)),
            ("pca_lda", inputs["pixels"], trainer.settings.pixels),
        ):
            projection = trainer.fit_projection(features[fit_mask], fit_mask, variant)
            yield name, FaceEmbeddings(scatter_rows(projection(features[embed_mask])))


def choose_trial_age_gap(photos: IdentityDataset, mask: np.ndarray) -> int:
    """Return the largest of 10, 5 and 0 years that a genuine pair in `mask` spans. In CACD, none spans 10."""
    for gap_years in (10, 5):
        if GenuinePairSampler(photos.person_indices, photos.ages, mask, gap_years, np.inf).pairable_mask.any():
            return gap_years
    return 0


class _CanEvaluator:
    """Runs the protocol of each source, and trains new models where the saved ones have seen the test people."""

    def __init__(self, trainer: CanTrainer, saved_models: dict[str, CanModel]) -> None:
        self._trainer = trainer
        self._saved_models = saved_models
        self._photos = trainer.photos
        self._cached_split_keys: list[str] = []
        self._cached_models: dict[str, CanModel] = {}

    def evaluate_source(self, source: str, accumulator: MatchingMetricAccumulator) -> np.ndarray:
        """Add the results of `source` to `accumulator`, and return the mask of the rows that they depend on.

        No model is scored unless one can be trained for every test set.
        """
        photos = self._photos
        records = photos.records
        source_mask = (records["source"] == source).to_numpy()
        evaluation_splits = list_source_splits(records, source, self._trainer.min_groups)
        is_fixed = (records.loc[source_mask, "split_basis"] == "fixed").any()
        if is_fixed and not evaluation_splits[0].test.any():
            return source_mask
        if official_folds := list(iter_official_folds(photos, source_mask)):
            splits_per_test = [self._create_splits(test_mask) for _, test_mask in official_folds]
            for (fold, test_mask), splits in zip(official_folds, splits_per_test, strict=True):
                splits = splits if all(splits_per_test) else []
                for method, embeddings in iter_method_embeddings(
                    self._trainer, self._train_models(splits), self._get_train_val_mask(splits), test_mask
                ):
                    trials = score_official_trials(photos, embeddings, source_mask, fold)
                    accumulator.trial_tables[method].append(trials)
            return source_mask
        test_masks = [split.test for split in evaluation_splits]
        is_cross_validated = evaluation_splits[0].is_fold
        splits_per_test = [
            self._create_splits(test_mask if is_cross_validated else (records["split"] == "test").to_numpy())
            for test_mask in test_masks
        ]
        if not (all(splits_per_test) and test_masks[0].any() and (is_cross_validated or self._saved_models)):
            return source_mask
        cacd_test_mask = get_cacd_test_mask(photos, source_mask)
        accumulator.min_gap_years = choose_trial_age_gap(photos, np.logical_or.reduce(test_masks))
        for test_index, (test_mask, splits) in enumerate(zip(test_masks, splits_per_test, strict=True)):
            splits = rotate_splits(splits, test_index)
            models = self._train_models(splits) if is_cross_validated else self._saved_models
            gallery_mask = source_mask if is_cross_validated else test_mask
            for method, embeddings in iter_method_embeddings(
                self._trainer, models, self._get_train_val_mask(splits), gallery_mask
            ):
                accumulator.add_retrieval(method, embeddings, test_mask, gallery_mask)
                accumulator.add_verification_pairs(method, embeddings, test_mask)
                if method in models:
                    accumulator.add_age_errors(method, models[method], splits[0], test_mask)
        if cacd_test_mask.any() and (splits := self._create_splits(cacd_test_mask)):
            for method, embeddings in iter_method_embeddings(
                self._trainer, self._train_models(splits), self._get_train_val_mask(splits), cacd_test_mask
            ):
                accumulator.add_retrieval_by_year(method, embeddings, cacd_test_mask)
        return np.logical_or.reduce([*test_masks, cacd_test_mask])

    def _create_splits(self, test_mask: np.ndarray) -> list[TrainValSplit]:
        trainable_mask = get_trainable_mask(self._photos.records, test_mask, self._trainer.min_groups)
        return self._trainer.create_splits(trainable_mask)

    def _get_train_val_mask(self, splits: list[TrainValSplit]) -> np.ndarray:
        return splits[0].train | splits[0].val if splits else np.zeros(len(self._photos.ages), bool)

    def _train_models(self, splits: list[TrainValSplit]) -> dict[str, CanModel]:
        """Return a model of each variant. Consecutive calls with equal `splits` reuse the same models."""
        split_keys = [split.cache_key for split in splits]
        if split_keys != self._cached_split_keys:
            variants = self._trainer.settings.get_variants() if splits else {}
            self._cached_models = {
                name: self._trainer.train_variant(name, variant, splits).model for name, variant in variants.items()
            }
            self._cached_split_keys = split_keys
        return self._cached_models


def _format_metrics_message(metrics_by_method: dict[str, Any]) -> str:
    name = "rank1" if "rank1" in metrics_by_method["embedding"] else "accuracy"
    message = ", ".join(
        f"{method} {metrics[name]:.1f}" for method, metrics in metrics_by_method.items() if name in metrics
    )
    return f"{name}: {message}."


def _count_pairs_by_group(
    trial_tables: list[pd.DataFrame] | None, set_name: str, key_by_group: dict[Any, str]
) -> list[pd.DataFrame]:
    """Return a list of one table with a row for each group, or an empty list if the trials cannot be classified.

    The columns count true positives (`hits`), predicted positives (`claimed`) and actual positives (`real`).
    """
    if not trial_tables:
        return []
    trials = pd.concat(trial_tables)
    is_accepted = classify_trials(trials)
    if is_accepted is None:
        return []
    is_genuine = trials["same"].to_numpy()
    outcomes = pd.DataFrame({"hits": is_accepted & is_genuine, "claimed": is_accepted, "real": is_genuine})
    counts = pd.DataFrame(outcomes.groupby(trials["group"].to_numpy()).sum())
    keys = [key_by_group.get(group, group) for group in counts.index]  # An official pair is a group of its own.
    return [counts.assign(set=set_name, key=keys, group=keys)]
