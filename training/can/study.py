"""`ageline study can`: scores small sources by the paper's protocol, and runs ablations on unseen people."""

import logging
from collections.abc import Mapping
from typing import Any

import numpy as np

from ...datasets.hardware import select_device
from ...schemas.methods.can import CanSettings, CanVariantSettings
from ...schemas.params import Params
from ..splits import get_trainable_mask, iter_partition_masks, list_source_splits, rotate_splits
from ..stages import StageContext
from .data import IdentityDataset, IdentityShardReader
from .evaluate import MatchingMetricAccumulator, iter_method_embeddings
from .train import CAN_MISSING_DATA_MESSAGE, CanTrainer

log = logging.getLogger(__name__)

PHOTO_FOLD_COUNT = 10  # Approximates the paper's leave-one-photo-out protocol.
PAPER_OPTIMIZER_SETTINGS = {"optimiser": "sgd", "learning_rate": 1e-4, "batch_size": 10}
# Each ablation's overrides of the `deep` variant's settings.
CAN_ABLATIONS = {
    "deep_untrained": {"learning_rate": 1e-12, "epochs": 1},
    "deep_paper_losses": {"identity_weight": 1, "split_weight": 0},
}


def study(context: StageContext[CanSettings]) -> dict[str, Any]:
    """Return the metrics of both protocols for each small source that has enough data."""
    workspace = context.workspace
    params = context.params
    shards = context.open_shards(IdentityShardReader)
    results = {}
    if len(shards):
        photos = IdentityDataset(shards, params.faces, workspace.cache_directory, select_device())
        checkpoints = context.open_checkpoints(shards, photos)
        trainer = CanTrainer(photos, context.settings, params.scoring.min_groups, checkpoints)
        for source in sorted(set(photos.records.loc[photos.person_indices >= 0, "source"])):
            if list_source_splits(photos.records, source, trainer.min_groups)[0].is_fold:
                results[source] = _study_source(trainer, source, params)
    if not any(results.values()):
        log.info(
            "The can study has no usable source with fewer than scoring.min_groups=%d groups. %s",
            params.scoring.min_groups,
            CAN_MISSING_DATA_MESSAGE,
        )
    return {source: metrics for source, metrics in results.items() if metrics}


def _study_source(trainer: CanTrainer, source: str, params: Params) -> dict[str, Any]:
    records = trainer.photos.records
    settings = trainer.settings
    min_groups = trainer.min_groups
    seed = params.scoring.seed
    source_mask = (records["source"] == source).to_numpy()
    variants = settings.get_variants()
    if epochs := params.studies.paper_epochs:
        variants["pixels_sgd"] = settings.pixels.model_copy(update=PAPER_OPTIMIZER_SETTINGS | {"epochs": epochs})
    # Folds of photos leak identity: a probe is excluded from training, but other photos of its person are not.
    photo_folds = np.zeros(len(source_mask), int)
    photo_folds[source_mask] = np.random.default_rng(settings.seed).permutation(source_mask.sum()) % PHOTO_FOLD_COUNT
    trainable_mask = get_trainable_mask(records, np.zeros(len(source_mask), bool), min_groups)
    photo_fold_masks = [
        (test_mask, trainable_mask & ~test_mask) for test_mask in iter_partition_masks(source_mask, photo_folds)
    ]
    person_fold_masks = [
        (test_mask, get_trainable_mask(records, test_mask, min_groups))
        for test_mask, _ in list_source_splits(records, source, min_groups)
    ]
    ablations = {name: settings.deep.model_copy(update=overrides) for name, overrides in CAN_ABLATIONS.items()}
    results = {
        "leave_photos_out": _cross_validate_variants(trainer, variants, photo_fold_masks, source_mask, seed),
        "unseen_people": _cross_validate_variants(trainer, ablations, person_fold_masks, source_mask, seed),
    }
    return {protocol: metrics for protocol, metrics in results.items() if metrics}


def _cross_validate_variants(
    trainer: CanTrainer,
    variants: Mapping[str, CanVariantSettings],
    fold_masks: list[tuple[np.ndarray, np.ndarray]],
    source_mask: np.ndarray,
    seed: int,
) -> dict[str, Any]:
    """Return retrieval metrics over `fold_masks`, each a test mask and a trainable mask, or {} if one cannot train."""
    accumulator = MatchingMetricAccumulator(trainer.photos, seed)
    for fold_index, (test_mask, trainable_mask) in enumerate(fold_masks):
        splits = trainer.create_splits(trainable_mask)
        if not splits:
            return {}
        splits = rotate_splits(splits, fold_index)
        models = {
            name: trainer.train_variant(name.partition("_")[0], variant, splits).model
            for name, variant in variants.items()
        }
        for method, embeddings in iter_method_embeddings(trainer, models, splits[0].train | splits[0].val, source_mask):
            accumulator.add_retrieval(method, embeddings, test_mask, source_mask)
    return accumulator.compute_metrics(list(variants)) | accumulator.describe_test_data(source_mask)
