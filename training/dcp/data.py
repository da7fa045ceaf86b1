"""Splits the records for one transfer, and samples source faces to pair with target faces."""

from typing import NamedTuple

import numpy as np
import pandas as pd
import torch

from ...datasets.hashing import hash_to_fraction
from ...schemas.methods.dcp import SampleFilter, TransferSettings
from ..splits import TrainValSplit, exclude_groups, split_train_val
from .losses import SAME_AGE_TOLERANCE_YEARS

VALIDATION_GROUP_STRIDE = 4  # One in this many labeled target groups is used for validation.


class TransferSplit(NamedTuple):
    source: TrainValSplit
    target: TrainValSplit
    unlabeled: np.ndarray
    """A mask of the remaining target faces. Their images may be used, but not their ages."""

    @property
    def is_usable(self) -> bool:
        return self.source.is_usable and self.target.is_usable


class SourcePairSampler:
    """Pairs target faces with source faces. Random pairs seldom have equal ages, so half are sampled by age."""

    def __init__(self, ages: np.ndarray, source_mask: np.ndarray) -> None:
        source_rows = np.flatnonzero(source_mask)
        self._ages = ages
        self._source_rows = source_rows[ages[source_rows].argsort(kind="stable")]
        self._sorted_ages = ages[self._source_rows]

    def sample_source_rows(self, target_rows: np.ndarray) -> np.ndarray:
        """Return a source row of the same age for each of `target_rows`, followed by one of any age for each.

        If the source has no face of the same age, the next available age is used.
        """
        ages = self._ages[target_rows]
        source_count = len(self._source_rows)
        starts = self._sorted_ages.searchsorted(ages - SAME_AGE_TOLERANCE_YEARS)
        ends = self._sorted_ages.searchsorted(ages + SAME_AGE_TOLERANCE_YEARS, "right")
        same_age_draws, any_age_draws = torch.rand(2, len(target_rows), dtype=torch.float64).numpy()
        positions = np.concatenate([starts + same_age_draws * (ends - starts), any_age_draws * source_count])
        return self._source_rows[positions.astype(int).clip(max=source_count - 1)]


def match_population_filter(records: pd.DataFrame, sample_filter: SampleFilter) -> np.ndarray:
    """Return a mask of the records that match every nonempty field of `sample_filter`."""
    masks = (records[column].isin(values).to_numpy() for column, values in sample_filter if values)
    return np.logical_and.reduce([np.ones(len(records), bool), *masks])


def create_transfer_split(
    records: pd.DataFrame,
    transfer: TransferSettings,
    label_fraction: float,
    seed: int,
    held_out_mask: np.ndarray | None = None,
) -> TransferSplit:
    """Return a split that labels whole target groups, up to `label_fraction` of the target's faces.

    Validation labels count toward that fraction. The test split and the groups in `held_out_mask` are excluded. A face
    that matches both filters belongs to the target.
    """
    allowed_mask = (records["split"] != "test").to_numpy()
    if held_out_mask is not None:
        allowed_mask = allowed_mask & exclude_groups(records, held_out_mask)
    target_mask = match_population_filter(records, transfer.target)
    groups = records["group"]
    group_sizes = groups.loc[target_mask & allowed_mask].value_counts()
    shuffled_groups = sorted(group_sizes.index, key=lambda group: hash_to_fraction("labelled", seed, group))
    group_sizes = group_sizes.loc[shuffled_groups]
    is_within_budget = group_sizes.cumsum() <= label_fraction * group_sizes.sum()
    labeled_group_count = max(VALIDATION_GROUP_STRIDE, int(is_within_budget.sum()))
    labeled_groups = group_sizes.index[:labeled_group_count]
    labeled_mask = target_mask & groups.isin(labeled_groups).to_numpy()
    val_mask = target_mask & groups.isin(labeled_groups[::VALIDATION_GROUP_STRIDE]).to_numpy()
    source_mask = (
        match_population_filter(records, transfer.source)
        & allowed_mask
        & ~groups.isin(group_sizes.index).to_numpy()
        & ~target_mask
    )
    return TransferSplit(
        source=split_train_val(records, source_mask),
        target=TrainValSplit(labeled_mask & ~val_mask, val_mask),
        unlabeled=target_mask & allowed_mask & ~labeled_mask,
    )


def explain_missing_transfer_data(records: pd.DataFrame, transfer: TransferSettings) -> str:
    """Return a message that says which data `transfer` lacks."""
    for sample_filter in (transfer.source, transfer.target):
        if not match_population_filter(records, sample_filter).any():
            conditions = [(column, values) for column, values in sample_filter if values]
            description = " and ".join(f"{column} {' or '.join(values)}" for column, values in conditions)
            available_values = sorted({value for column, _ in conditions for value in records[column].dropna()})[:20]
            return (
                f"It needs face photos with {description or 'any label'}; "
                f"the data set has {', '.join(available_values) or 'none'}."
            )
    return "The source or the target has too few people for a training, a validation and a test set."
