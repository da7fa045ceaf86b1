"""`ageline evaluate dldl`: scores age estimates on held-out samples, and lists the labels most likely to be wrong.

A large source is scored on its test split, a small one by cross-validation, and a clip by the mean over its frames.
Suspect labels are only listed: no sample is dropped.
"""

import logging
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from itertools import batched
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from ...datasets.cache import CacheName, open_cache_directory
from ...datasets.file_io import write_bytes
from ...datasets.fingerprint import hash_stage_code
from ...datasets.hardware import select_device
from ...datasets.hashing import hash_file
from ...datasets.shards.reader import AgeLabeledReader, ClipReader
from ...schemas.methods.dldl import DldlSettings
from ...schemas.methods.shared_settings import ScoringSettings
from ..backbone import Backbone
from ..loop import CheckpointStore
from ..metrics import (
    compute_point_metrics,
    compute_seed_deviations,
    create_estimate_table,
    round_metrics,
)
from ..model_io import WeightArrays
from ..network import AgeNetwork, create_network_inputs
from ..results import score_age_estimates, write_age_predictions
from ..splits import (
    is_in_small_source,
    iter_evaluation_splits,
    iter_partition_masks,
    select_scored_rows,
    split_train_val,
)
from ..stages import StageContext
from .model import (
    DldlMetadata,
    average_distributions,
    compute_age_interval,
    compute_age_quantile,
    compute_median_age,
    compute_tail_mass,
)
from .train import DldlTrainer

log = logging.getLogger(__name__)

SUSPECT_LABEL_COLUMNS = ["source", "origin", "key", "split", "age_min", "age_max", "estimate", "chance"]
# A label is suspect if its tail probability is below the first value, and its error is above the second.
MAX_SUSPECT_PROBABILITY = 0.005
MIN_SUSPECT_ERROR_YEARS = 5
CLIP_SCORING_BATCH_SIZE = 4096  # In frames.


class DldlEvaluator:
    """Produces tables of held-out estimates. Their column `alone` lists each ensemble member's own estimate."""

    def __init__(
        self,
        metadata: DldlMetadata,
        member_weights: list[WeightArrays],
        photos: AgeLabeledReader,
        backbone: Backbone,
        checkpoints: CheckpointStore,
        min_groups: int,
    ) -> None:
        self._metadata = metadata
        self._member_weights = member_weights
        self._photos = photos
        self._backbone = backbone
        self._records = photos.records.to_pandas()
        self._checkpoints = checkpoints
        self._min_groups = min_groups

    def iter_photo_estimates(self) -> Iterator[pd.DataFrame]:
        """Yield the saved model's estimates for the large sources' test splits, then those for each small fold."""
        records = self._records
        test_mask = select_scored_rows(records, self._min_groups, is_fold=False)
        if test_mask.any():
            distributions = self._trainer.predict_distributions(self._saved_networks, test_mask)
            age_low, age_high = compute_age_interval(distributions, self._metadata.tail)
            table = create_estimate_table(
                records.loc[test_mask], compute_median_age(distributions), records.loc[split_train_val(records).train]
            )
            member_ages = _estimate_ages_per_member(self._trainer, self._saved_networks, test_mask)
            yield table.assign(age_low=age_low, age_high=age_high, alone=member_ages)
        yield from iter_fold_estimates(self._trainer, self._min_groups)

    def iter_suspect_labels(self) -> Iterator[pd.DataFrame]:
        """Yield the table of suspect labels.

        A pretrained backbone is frozen for this, since fine-tuning it for each fold takes far longer than training.
        """
        settings = self._metadata.settings
        if settings.is_frozen or not settings.is_pretrained:
            yield find_suspect_labels(self._trainer)
            return
        frozen_settings = type(settings)(network=settings.network, input_px=settings.input_px, layers=settings.layers)
        frozen_trainer = replace(
            self._trainer,
            inputs=create_network_inputs(self._photos.crops, self._backbone, frozen_settings),
            settings=frozen_settings,
        )
        yield find_suspect_labels(frozen_trainer)

    def iter_clip_estimates(self, clips: ClipReader) -> Iterator[pd.DataFrame]:
        """Yield the estimates for the scored clips that have an age.

        No model is trained on clips, but a clip's person may be in the training photos. Such clips are scored by a
        new model that is trained without their groups.
        """
        clip_records = clips.records.to_pandas()
        photo_records = self._records
        is_scored = clip_records["age"].notna() & select_scored_rows(clip_records, self._min_groups)
        is_seen = clip_records["group"].isin(photo_records.loc[photo_records["split"] != "test", "group"])
        unseen_clips = clip_records.loc[is_scored & ~is_seen]
        if unseen_clips.size:
            train_mask = split_train_val(photo_records).train
            yield self._estimate_clip_ages(clips, unseen_clips, self._saved_networks, train_mask)
        seen_clips = clip_records.loc[is_scored & is_seen]
        if seen_clips.size:
            excluded_mask = photo_records["group"].isin(seen_clips["group"]).to_numpy()
            networks, train_mask = self._trainer.train_excluding_groups(excluded_mask)
            if networks:
                yield self._estimate_clip_ages(clips, seen_clips, networks, train_mask)

    @cached_property
    def _trainer(self) -> DldlTrainer:
        inputs = create_network_inputs(self._photos.crops, self._backbone, self._metadata.settings)
        return DldlTrainer(self._records, inputs, self._metadata.settings, self._checkpoints)

    @cached_property
    def _saved_networks(self) -> list[AgeNetwork]:
        inputs = create_network_inputs([], self._backbone, self._metadata.settings)
        return [inputs.load_network(weights, self._metadata.settings) for weights in self._member_weights]

    def _estimate_clip_ages(
        self, clips: ClipReader, clip_records: pd.DataFrame, networks: list[AgeNetwork], train_mask: np.ndarray
    ) -> pd.DataFrame:
        """Return each clip's mean and standard deviation over frames. `train_mask` selects the baseline's photos."""
        ensemble_batches = []
        member_batches = []
        clips_per_batch = max(1, CLIP_SCORING_BATCH_SIZE // int(clip_records["frames"].to_numpy().max()))
        for clip_rows in batched(clip_records.index.tolist(), clips_per_batch, strict=False):
            frames = [frame for row in clip_rows for frame in clips.list_frames(row)]
            inputs = create_network_inputs(frames, self._backbone, self._metadata.settings)
            frame_indices = np.arange(len(frames))
            member_logits = [inputs.run_network(network, frame_indices).numpy() for network in networks]
            ensemble_batches.append(compute_age_quantile(average_distributions(member_logits), 0.5))
            member_medians = [compute_age_quantile(average_distributions([logits]), 0.5) for logits in member_logits]
            member_batches.append(np.column_stack(member_medians))
        frame_ages = np.concatenate(ensemble_batches).reshape(len(clip_records), -1)
        member_ages = np.concatenate(member_batches).reshape(len(clip_records), -1, len(networks)).mean(axis=1)
        table = create_estimate_table(clip_records, frame_ages.mean(axis=1), self._records.loc[train_mask])
        return table.assign(spread_years=frame_ages.std(axis=1), alone=member_ages.tolist())


def evaluate(context: StageContext[DldlSettings]) -> dict[str, Any]:
    """Return the metrics of each source, and write the error details and the suspect labels."""
    workspace = context.workspace
    params = context.params
    photos = context.open_shards(AgeLabeledReader)
    clips = ClipReader(workspace.dataset_directory)
    estimates_by_source = {}
    suspects = pd.DataFrame(columns=SUSPECT_LABEL_COLUMNS)
    if saved_model := context.load_model(DldlMetadata, photos):
        estimates, suspects = _compute_estimates_and_suspects(context, *saved_model, photos, clips)
        for source in dict.fromkeys(shard.source for reader in (photos, clips) for shard in reader.index.shards):
            if estimates.size and (source_estimates := estimates.loc[estimates["source"] == source]).size:
                estimates_by_source[source] = source_estimates.sort_values("key")
            else:
                log.info("dldl on %s: not scored, since it has no held-out samples with an age label.", source)
    write_age_predictions(workspace, "dldl", estimates_by_source.values())
    metrics = score_age_estimates(workspace, "dldl", estimates_by_source, params.scoring)
    for source, table in estimates_by_source.items():
        metrics[source] |= _compute_ensemble_metrics(table, params.scoring)
    write_bytes(workspace.suspect_labels_path, suspects.to_parquet())
    if len(suspects):
        log.info(
            "%d age labels are suspect; see %s.",
            len(suspects),
            workspace.suspect_labels_path.relative_to(workspace.root),
        )
    return metrics


def find_suspect_labels(trainer: DldlTrainer) -> pd.DataFrame:
    """Return the labels that are improbable under a network trained without their fold, the least probable first."""
    records = trainer.records
    fold_tables = []
    for fold_mask in iter_partition_masks(np.ones(len(records), bool), records["fold"].to_numpy()):
        split = split_train_val(records, ~fold_mask)
        if not split.is_usable:
            continue
        labels = records.loc[fold_mask]
        distributions = trainer.predict_distributions([trainer.fit(split).network], fold_mask)
        # The bounds are swapped, to get the probability of an age at least as extreme as the label's nearer bound.
        probabilities = compute_tail_mass(
            distributions, labels["age_max"].to_numpy() + 0.5, labels["age_min"].to_numpy() - 0.5
        )
        ages = compute_median_age(distributions)
        has_large_error = np.abs(ages - ages.clip(labels["age_min"], labels["age_max"])) > MIN_SUSPECT_ERROR_YEARS
        is_suspect = has_large_error & (probabilities < MAX_SUSPECT_PROBABILITY)
        fold_tables.append(labels.assign(estimate=ages.round(1), chance=probabilities).loc[is_suspect])
    table = (pd.concat(fold_tables) if fold_tables else pd.DataFrame()).reindex(columns=SUSPECT_LABEL_COLUMNS)
    return table.sort_values(["chance", "key"], ignore_index=True)


def iter_fold_estimates(trainer: DldlTrainer, min_groups: int) -> Iterator[pd.DataFrame]:
    """Yield the estimates for each fold of the small sources, by networks fine-tuned on their other folds.

    The saved model has seen these people, so fine-tuning starts from networks trained only on the large sources.
    """
    records = trainer.records
    small_source_mask = is_in_small_source(records, min_groups)
    if not small_source_mask.any():
        return
    folds = records["fold"].to_numpy()
    base_networks, base_train_mask = trainer.train_excluding_groups(small_source_mask)
    for test_mask, _ in iter_evaluation_splits(records, small_source_mask, min_groups):
        tuning_mask = small_source_mask & ~test_mask
        if networks := trainer.fine_tune_members(base_networks, tuning_mask, folds):
            ages = compute_median_age(trainer.predict_distributions(networks, test_mask))
            table = create_estimate_table(records.loc[test_mask], ages, records.loc[base_train_mask | tuning_mask])
            yield table.assign(alone=_estimate_ages_per_member(trainer, networks, test_mask))


def _estimate_ages_per_member(trainer: DldlTrainer, networks: list[AgeNetwork], mask: np.ndarray) -> list[list[float]]:
    """Return each network's estimate for each face in `mask`, from which the deviation between seeds is computed."""
    return np.column_stack(
        [compute_median_age(trainer.predict_distributions([network], mask)) for network in networks]
    ).tolist()


def _compute_estimates_and_suspects(
    context: StageContext[DldlSettings],
    metadata: DldlMetadata,
    weights: dict[str, WeightArrays],
    photos: AgeLabeledReader,
    clips: ClipReader,
) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Return the table of estimates and the table of suspect labels.

    The results for photos are cached, so that adding a video does not retrain the networks of each fold.
    """
    workspace = context.workspace
    min_groups = context.params.scoring.min_groups
    backbone = metadata.load_backbone(metadata.settings, workspace.cache_directory, select_device())
    model_hashes = [hash_file(path) for path in sorted(workspace.get_model_directory("dldl").iterdir())]
    cache_settings = (photos.index.model_dump(), model_hashes, min_groups, backbone.device)
    # These estimates come from training runs, so any change of the stage's logic invalidates them.
    cache_directory = open_cache_directory(
        workspace.cache_directory, CacheName.ESTIMATES, cache_settings, hash_stage_code("evaluate-dldl")
    )
    checkpoints = context.open_checkpoints(photos, backbone)
    evaluator = DldlEvaluator(metadata, list(weights.values()), photos, backbone, checkpoints, min_groups)
    photo_estimates = _load_or_compute_table(cache_directory / "photos.parquet", evaluator.iter_photo_estimates)
    estimates = pd.concat([photo_estimates, *evaluator.iter_clip_estimates(clips)])
    return estimates, _load_or_compute_table(cache_directory / "suspects.parquet", evaluator.iter_suspect_labels)


def _load_or_compute_table(path: Path, compute_tables: Callable[[], Iterable[pd.DataFrame]]) -> pd.DataFrame:
    with suppress(OSError, ValueError):
        return pd.read_parquet(path)
    write_bytes(path, pd.concat(list(compute_tables()) or [pd.DataFrame()]).to_parquet())
    return pd.read_parquet(path)


def _compute_ensemble_metrics(table: pd.DataFrame, settings: ScoringSettings) -> dict[str, Any]:
    """Return the deviations between members, the intervals' coverage and width, and the spread over frames."""
    metrics = compute_seed_deviations(
        compute_point_metrics(table, member_ages, settings) for member_ages in np.array(table["alone"].tolist()).T
    )
    table = table.dropna(subset="error_years").dropna(axis="columns", how="all")
    if "age_low" in table:
        is_covered = (table["age_low"] <= table["age_min"]) & (table["age_max"] <= table["age_high"])
        metrics |= round_metrics(
            {"coverage": 100 * is_covered.mean(), "interval_years": (table["age_high"] - table["age_low"]).mean()}
        )
    if "spread_years" in table:
        metrics |= round_metrics({"spread_years": table["spread_years"].mean()})
    return metrics
