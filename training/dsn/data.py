"""Loads annotated videos as frame features, and splits them for training, validation and testing."""

from functools import partial
from itertools import accumulate, pairwise
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
import timm
import torch

from ...datasets.faces.backend import run_in_padded_batches
from ...datasets.faces.timm_backend import load_timm_model
from ...datasets.hardware import Device
from ...datasets.shards.views import Viewer
from ...datasets.summaries.reader import SummaryReader
from ...schemas.build_settings import CropSettings
from ...schemas.errors import AgelineError
from ...schemas.methods.dsn import DsnSettings
from ..features import EXTRACTION_BATCH_SIZE, FeatureExtractor
from ..splits import (
    TrainValSplit,
    create_train_val_splits,
    exclude_groups,
    get_trainable_mask,
    list_source_splits,
    rotate_splits,
)
from ..torch_runtime import has_fast_bfloat16
from .features import FrameFeatures
from .metrics import SummaryEvaluator
from .shots import detect_shot_bounds

ENCODER_CACHE_VERSION = 1  # Increment after any change to `FrameEncoder` that alters a feature.
RAW_FRAME_SPACE = "frames"  # The feature space of the videos that `FrameEncoder` encodes.


class FrameEncoder:
    """Computes the pooled features of frames with a frozen timm network, through its `extractor`."""

    def __init__(self, network_name: str, input_px: int | None, crop_settings: CropSettings, device: Device) -> None:
        torch.set_num_threads(1)  # Batches run in parallel, one on each thread.
        try:
            registered_config = timm.get_pretrained_cfg(network_name)
        except RuntimeError as error:
            raise AgelineError(f"Could not load the timm network dsn.network={network_name}: {error}") from error
        needs_size = input_px and registered_config and registered_config.fixed_input_size
        size_arguments = {"img_size": input_px} if needs_size else {}
        self._dtype = torch.bfloat16 if has_fast_bfloat16(device) else torch.float32
        self._network = load_timm_model(network_name, num_classes=0, **size_arguments).eval()
        self._network.to(device, self._dtype, memory_format=torch.channels_last)
        self._device = device
        config = self._network.pretrained_cfg
        self._mean = torch.tensor(config["mean"], device=device)
        self._std = torch.tensor(config["std"], device=device)
        viewer = Viewer.whole(crop_settings, input_px or config["input_size"][-1])
        self.extractor = FeatureExtractor(
            self._extract_features,
            f"{network_name} {self._dtype}",
            viewer,
            device,
            mirrored=False,
            version=ENCODER_CACHE_VERSION,
        )

    def _extract_features(self, views: np.ndarray) -> np.ndarray:
        return run_in_padded_batches(self._encode_batch, views, EXTRACTION_BATCH_SIZE)

    @torch.inference_mode()
    def _encode_batch(self, views: np.ndarray) -> np.ndarray:
        pixels = (torch.from_numpy(views).to(self._device) / 255 - self._mean) / self._std
        try:
            return self._network(pixels.permute(0, 3, 1, 2).to(self._dtype)).float().cpu().numpy()
        except (RuntimeError, AssertionError) as error:
            raise AgelineError(
                f"dsn.network failed on inputs of {views.shape[1]} px; try another dsn.input_px. {error}"
            ) from error


class SummaryExample(NamedTuple):
    """The features and the annotations of one video."""

    frames: FrameFeatures
    evaluator: SummaryEvaluator


class SummaryDataset:
    """Has a `SummaryExample` for each row of `records`.

    The column `space` is RAW_FRAME_SPACE, or the width of a source's precomputed features. Only videos with the same
    `space` can be trained on together.
    """

    def __init__(self, shards: SummaryReader, settings: DsnSettings, cache_directory: Path, device: Device) -> None:
        torch.set_num_threads(1)  # Training runs are parallel, one on each thread, which is faster and deterministic.
        self.id = settings.network
        self.device: Device = device
        frames_per_video = [shards.list_frames(row) for row in range(len(shards))]
        precomputed_features = [shards.read_features(row) for row in range(len(shards))]
        all_frames = [frame for frames in frames_per_video for frame in frames]
        encoded_frames = np.empty((0, 0))
        if all_frames:
            encoder = FrameEncoder(settings.network, settings.input_px, shards.index.crop, device)
            encoded_frames = encoder.extractor.extract_from_crops(all_frames, cache_directory)[:, 0]
        self.examples = []
        for row, (start, end) in enumerate(pairwise(accumulate(map(len, frames_per_video), initial=0))):
            features = precomputed_features[row]
            frames = FrameFeatures(encoded_frames[start:end] if features is None else features)
            detect_shots = partial(detect_shot_bounds, frames.features, settings.cut_cost, settings.share)
            evaluator = SummaryEvaluator(shards.read_annotation(row), settings.share, detect_shots)
            self.examples.append(SummaryExample(frames, evaluator))
        spaces = [RAW_FRAME_SPACE if features is None else str(features.shape[1]) for features in precomputed_features]
        self.records = shards.records.to_pandas().assign(space=spaces)

    def select_examples(self, mask: np.ndarray) -> list[SummaryExample]:
        return [self.examples[row] for row in np.flatnonzero(mask)]


class SummaryFold(NamedTuple):
    test_mask: np.ndarray
    train_val_splits: list[TrainValSplit]
    """Ensemble members use these in rotation. The list is empty if there are too few videos."""


def list_summary_splits(
    records: pd.DataFrame, source: str, setting: str, min_groups: int, test_mask: np.ndarray
) -> list[TrainValSplit]:
    """Return the splits on which the policies of `source` are trained, without the groups in `test_mask`.

    The `setting` `canonical` uses only `source`, `augmented` also trains on the other sources of its feature space,
    and `transfer` trains and validates only on those.
    """
    source_mask = (records["source"] == source).to_numpy()
    trainable_mask = get_trainable_mask(records, test_mask, min_groups)
    is_same_space = records["space"].isin(records.loc[source_mask, "space"]).to_numpy()
    other_source_mask = trainable_mask & exclude_groups(records, source_mask) & is_same_space
    train_val_mask = other_source_mask if setting == "transfer" else source_mask & trainable_mask
    splits = create_train_val_splits(records, train_val_mask, min_groups)
    if setting == "augmented":
        return [TrainValSplit(split.train | other_source_mask, split.val) for split in splits]
    return splits


def list_summary_folds(records: pd.DataFrame, source: str, setting: str, min_groups: int) -> list[SummaryFold]:
    """Return folds that test each video of a small `source` once, or the test split of a large one.

    The list is empty if any fold lacks test videos or a usable training split.
    """
    test_masks = [split.test for split in list_source_splits(records, source, min_groups)]
    if setting == "transfer":
        test_masks = [np.logical_or.reduce(test_masks)]
    folds = []
    for fold_index, test_mask in enumerate(test_masks):
        splits = list_summary_splits(records, source, setting, min_groups, test_mask)
        folds.append(SummaryFold(test_mask, rotate_splits(splits, fold_index)))
    return folds if all(fold.test_mask.any() and fold.train_val_splits for fold in folds) else []


def explain_data_requirement(setting: str) -> str:
    """Return a message that says which videos `setting` needs."""
    if setting == "transfer":
        return "The transfer setting needs another source of the same kind of features, with videos in two folds."
    return "It needs videos in at least three folds, to train, validate and test on."
