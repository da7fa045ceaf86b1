"""`ageline evaluate NAME` for a plug-in method: scores each source by the protocol of `dldl`.

The saved model scores the test splits. A model that is trained without them scores a small source's folds, and the
clips of people who are in the training photos.
"""

from collections.abc import Iterator, Sequence
from itertools import batched

import numpy as np
import pandas as pd

from ...datasets.faces.crop import decode_crop
from ...datasets.file_io import FileSlice
from ...datasets.shards.reader import AgeLabeledReader, ClipReader
from ...schemas.methods.base import Scores
from ...schemas.methods.user import Settings
from ..metrics import create_estimate_table
from ..model_io import WeightArrays
from ..results import score_age_estimates, write_age_predictions
from ..splits import (
    TrainValSplit,
    create_cross_validation_splits,
    exclude_groups,
    get_trainable_mask,
    iter_partition_masks,
    select_scored_rows,
    split_train_val,
)
from ..stages import StageContext
from .train import WEIGHTS_KEY, PluginRunner, UserModelMetadata

PREDICTION_BATCH_SIZE = 256


def evaluate(context: StageContext[Settings]) -> Scores:
    photos = context.open_shards(AgeLabeledReader)
    tables_by_source = {}
    saved_model = context.load_model(UserModelMetadata, photos)
    if saved_model:
        evaluator = _PluginEvaluator(context, photos, saved_model[1][WEIGHTS_KEY])
        clips = ClipReader(context.workspace.dataset_directory)
        tables = [*evaluator.iter_photo_estimates(), *evaluator.iter_clip_estimates(clips)]
        if tables:
            tables_by_source = {
                str(name): rows.sort_values("key") for name, rows in pd.concat(tables).groupby("source")
            }
    write_age_predictions(context.workspace, context.method, tables_by_source.values())
    return score_age_estimates(context.workspace, context.method, tables_by_source, context.params.scoring)


class _PluginEvaluator:
    def __init__(self, context: StageContext[Settings], photos: AgeLabeledReader, saved_weights: WeightArrays) -> None:
        self._runner = PluginRunner(context)
        self._photos = photos
        self._records = photos.records.to_pandas()
        self._saved_weights = saved_weights
        self._min_groups = context.params.scoring.min_groups

    def iter_photo_estimates(self) -> Iterator[pd.DataFrame]:
        records = self._records
        test_mask = select_scored_rows(records, self._min_groups, is_fold=False)
        if test_mask.any():
            yield self._estimate_photo_ages(self._saved_weights, test_mask, split_train_val(records))
        folds = records["fold"].to_numpy()
        small_source_mask = select_scored_rows(records, self._min_groups, is_fold=True)
        for test_mask in iter_partition_masks(small_source_mask, folds):
            trainable_mask = get_trainable_mask(records, test_mask, self._min_groups)
            split = split_train_val(records, trainable_mask & exclude_groups(records, small_source_mask))
            # The small sources' other folds are added, whatever their split. One of them is for validation.
            other_folds_mask = trainable_mask & ~exclude_groups(records, small_source_mask)
            for fold_split in create_cross_validation_splits(other_folds_mask, folds)[:1]:
                split = TrainValSplit(split.train | fold_split.train, split.val | fold_split.val)
            if split.is_usable:
                yield self._estimate_photo_ages(self._runner.fit_weights(self._photos, split), test_mask, split)

    def iter_clip_estimates(self, clips: ClipReader) -> Iterator[pd.DataFrame]:
        records = self._records
        clip_records = clips.records.to_pandas()
        is_scored = clip_records["age"].notna() & select_scored_rows(clip_records, self._min_groups)
        clip_records = clip_records.loc[is_scored]
        seen_mask = (records["group"].isin(clip_records["group"]) & (records["split"] != "test")).to_numpy()
        split = split_train_val(records, ~seen_mask)
        if len(clip_records) and split.is_usable:
            weights = self._runner.fit_weights(self._photos, split) if seen_mask.any() else self._saved_weights
            ages = [self._predict_ages(weights, clips.list_frames(row)).mean() for row in clip_records.index]
            yield create_estimate_table(clip_records, np.array(ages), records.loc[split.train])

    def _estimate_photo_ages(self, weights: WeightArrays, mask: np.ndarray, split: TrainValSplit) -> pd.DataFrame:
        ages = self._predict_ages(weights, self._photos.select_rows(mask).crops)
        return create_estimate_table(self._records.loc[mask], ages, self._records.loc[split.train])

    def _predict_ages(self, weights: WeightArrays, crops: Sequence[FileSlice]) -> np.ndarray:
        batches = batched(crops, PREDICTION_BATCH_SIZE, strict=False)
        image_batches = (np.stack([decode_crop(crop.read()) for crop in batch]) for batch in batches)
        return np.concatenate([self._runner.predict_ages(weights, images) for images in image_batches])
