"""Selects the samples for training, validation and testing, as boolean masks over the rows of `records`."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import pandas as pd

from ..datasets.hashing import hash_bytes

# Fewer groups than this cannot calibrate a prediction interval.
MIN_VALIDATION_GROUPS = 20
SPLIT_RULE_COLUMNS = ["source", "split", "split_basis", "fold", "group"]


class TrainValSplit(NamedTuple):
    """The masks of the training rows and the validation rows."""

    train: np.ndarray
    val: np.ndarray

    @property
    def is_usable(self) -> bool:
        return bool(self.train.any() and self.val.any())

    @property
    def cache_key(self) -> str:
        return hash_bytes(self.train.tobytes() + self.val.tobytes())


class EvaluationSplit(NamedTuple):
    """The mask of one test set."""

    test: np.ndarray
    is_fold: bool
    """If true, the saved model was trained on these rows, so evaluation must train another model without them."""


def iter_evaluation_splits(records: pd.DataFrame, mask: np.ndarray, min_groups: int) -> Iterator[EvaluationSplit]:
    """Yield the test sets by which the rows of `mask` are scored. This is the only implementation of that rule.

    If all of those rows are in small sources, the test sets are their folds. Otherwise there is one, their test split.
    """
    if (mask & ~is_in_small_source(records, min_groups)).any():
        yield EvaluationSplit(mask & (records["split"] == "test").to_numpy(), is_fold=False)
    else:
        for fold_mask in iter_partition_masks(mask, records["fold"].to_numpy()):
            yield EvaluationSplit(fold_mask, is_fold=True)


def list_source_splits(records: pd.DataFrame, source_name: str, min_groups: int) -> list[EvaluationSplit]:
    """Return the test sets by which the source `source_name` is scored."""
    return list(iter_evaluation_splits(records, (records["source"] == source_name).to_numpy(), min_groups))


def select_scored_rows(records: pd.DataFrame, min_groups: int, is_fold: bool | None = None) -> np.ndarray:
    """Return the union of all sources' evaluation splits, or of those with the given `is_fold`."""
    splits = (split for source in set(records["source"]) for split in list_source_splits(records, source, min_groups))
    masks = [split.test for split in splits if is_fold in (None, split.is_fold)]
    return np.logical_or.reduce([np.zeros(len(records), bool), *masks])


def get_trainable_mask(records: pd.DataFrame, test_mask: np.ndarray, min_groups: int) -> np.ndarray:
    """Return the rows that share no group with `test_mask`, nor with a test split on which a saved model is scored."""
    return exclude_groups(records, test_mask | select_scored_rows(records, min_groups, is_fold=False))


def split_train_val(records: pd.DataFrame, allowed_mask: np.ndarray | bool = True) -> TrainValSplit:
    """Return the rows of `allowed_mask` that are in the splits `train` and `val`.

    If `val` has fewer than MIN_VALIDATION_GROUPS groups and `train` has several folds, the first one moves to `val`.
    """
    train, val = ((records["split"] == split).to_numpy() & allowed_mask for split in ("train", "val"))
    folds = records["fold"].to_numpy()
    if len(set(records["group"].to_numpy()[val])) < MIN_VALIDATION_GROUPS and len(set(folds[train])) > 1:
        first_fold_mask = train & (folds == folds[train].min())
        return TrainValSplit(train & ~first_fold_mask, val | first_fold_mask)
    return TrainValSplit(train, val)


def is_in_small_source(records: pd.DataFrame, min_groups: int) -> np.ndarray:
    """Return a mask of the cross-validated rows, whose source has no fixed split and under `min_groups` groups."""
    has_few_groups = records.groupby("source")["group"].transform("nunique").to_numpy() < min_groups
    return has_few_groups & ~records["source"].isin(records.loc[records["split_basis"] == "fixed", "source"]).to_numpy()


def exclude_groups(records: pd.DataFrame, mask: np.ndarray) -> np.ndarray:
    """Return a mask of the rows, of any source, that share no group with the rows of `mask`."""
    return ~records["group"].isin(records.loc[mask, "group"]).to_numpy()


def iter_partition_masks(mask: np.ndarray, labels: np.ndarray) -> Iterator[np.ndarray]:
    """Yield the subset of `mask` for each distinct value of `labels`, such as each fold or each group."""
    return (mask & (labels == label) for label in np.unique(labels[mask]))


def create_cross_validation_splits(mask: np.ndarray, folds: np.ndarray) -> list[TrainValSplit]:
    """Return a split of `mask` for each of its folds, with that fold as the validation set."""
    splits = (TrainValSplit(mask & ~val, val) for val in iter_partition_masks(mask, folds))
    return [split for split in splits if split.is_usable]


def create_train_val_splits(records: pd.DataFrame, mask: np.ndarray, min_groups: int) -> list[TrainValSplit]:
    """Return cross-validation splits of `mask`, or a single split if one of its sources is not small.

    Groups in the test split are not counted, so that training does not depend on them.
    """
    non_test_records = records.loc[records["split"] != "test"]
    large_sources = non_test_records.loc[~is_in_small_source(non_test_records, min_groups), "source"]
    if not records.loc[mask, "source"].isin(large_sources).any():
        return create_cross_validation_splits(mask, records["fold"].to_numpy())
    split = split_train_val(records, mask)
    return [split] if split.is_usable else []


def rotate_splits(splits: list[TrainValSplit], offset: int) -> list[TrainValSplit]:
    """Return `splits` rotated left by `offset`, so that each evaluation round starts with another validation fold."""
    return splits[offset:] + splits[:offset]
