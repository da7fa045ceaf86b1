"""Loads the photos that have a `person` label or belong to a benchmark pair, and samples pairs of them."""

from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from ...datasets.file_io import FileSlice
from ...datasets.hardware import Device
from ...datasets.person_names import get_identity_key
from ...datasets.shards.reader import ShardReader
from ...schemas.build_settings import FaceSettings
from ...schemas.record import BenchmarkRole, parse_role
from .features import CanInputExtractor

# If fewer impostors than this have exactly the required age, the nearest ages on both sides are added.
MIN_IMPOSTOR_CANDIDATES = 4


class IdentityShardReader(ShardReader):
    """Reads the samples that have both a `person` and an age, and those of benchmark pairs, which have neither."""

    def get_benchmark_mask(self) -> np.ndarray:
        return np.array(["role.json" in files for files in self.files], bool)

    def _is_included(self, record: dict[str, Any], files: dict[str, FileSlice]) -> bool:
        return "role.json" in files if record["age_basis"] == "unknown" else bool(record["person"])


class IdentityDataset:
    """The labels and model inputs of each photo.

    `person_indices` is -1 for a photo of a benchmark pair. In `ages`, a range label counts as its midpoint.
    `inputs` has a feature matrix for each variant name.
    """

    def __init__(
        self, shards: IdentityShardReader, face_settings: FaceSettings, cache_directory: Path, device: Device
    ) -> None:
        self.records: pd.DataFrame = shards.records.to_pandas()
        extractor = CanInputExtractor(face_settings, shards.index.crop, cache_directory, device)
        self.id = extractor.network_id
        self.device: Device = device
        self.inputs = {
            "pixels": extractor.extract_pixel_features(shards.crops),
            "deep": extractor.extract_deep_features(shards.crops),
        }
        labels = zip(shards.records["source"].to_pylist(), shards.records["person"].to_pylist(), strict=True)
        identity_keys = [person and get_identity_key(source, person) for source, person in labels]
        self.person_indices = pd.factorize(np.array(identity_keys))[0]
        self.ages = self.records["age"].fillna((self.records["age_min"] + self.records["age_max"]) / 2).to_numpy(float)
        self.roles: list[BenchmarkRole | None] = [
            parse_role(files["role.json"].read()) if "role.json" in files else None for files in shards.files
        ]

    def limit_rows(self, mask: np.ndarray, max_count: int) -> np.ndarray:
        """Return `mask` reduced to as many complete people as fit in `max_count` rows, but at least two people.

        People with several photos come first, in round-robin order over the sources.
        """
        if np.count_nonzero(mask) <= max_count:
            return mask
        by_person = self.records.loc[mask].groupby(self.person_indices[mask])
        people = by_person.agg(source=("source", "min"), min_sha256=("sha256", "min"), photo_count=("key", "size"))
        people = people.assign(has_one_photo=people["photo_count"] == 1).sort_values(["has_one_photo", "min_sha256"])
        people = people.assign(rank_in_source=people.groupby("source").cumcount())
        people = people.sort_values(["has_one_photo", "rank_in_source", "min_sha256"])
        person_count = max(2, np.count_nonzero(people["photo_count"].cumsum() <= max_count))
        return mask & np.isin(self.person_indices, people.index[:person_count])


class GenuinePairSampler:
    """Pairs a photo in `mask` with another in `mask` of the same person, whose age gap is nonzero and within limits."""

    def __init__(
        self, person_indices: np.ndarray, ages: np.ndarray, mask: np.ndarray, min_gap_years: float, max_gap_years: float
    ) -> None:
        self._sorted_rows = np.flatnonzero(mask)[np.lexsort((ages[mask], person_indices[mask]))]
        # Two people's keys are further apart than `max_gap`, so a range search never crosses to another person.
        keys = 1000.0 * person_indices + ages
        min_gap = max(min_gap_years, 1e-3)
        max_gap = min(max_gap_years, 500)
        sorted_keys = keys[self._sorted_rows]
        # Each photo has two ranges in `_sorted_rows`: its younger partners, then its older ones.
        self._range_starts = np.array(
            [sorted_keys.searchsorted(keys - max_gap), sorted_keys.searchsorted(keys + min_gap)]
        )
        range_ends = np.array(
            [sorted_keys.searchsorted(keys - min_gap, "right"), sorted_keys.searchsorted(keys + max_gap, "right")]
        )
        self._range_lengths = (range_ends - self._range_starts).clip(0) * mask
        self.pairable_mask: np.ndarray = self._range_lengths.sum(axis=0) > 0
        """True for each photo that has at least one partner."""

    def sample_pairs(self, row_indices: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """Return each of `row_indices` with a random partner, in shape (2, n), with the younger photos first."""
        younger_counts = self._range_lengths[0, row_indices]
        offsets = rng.integers(self._range_lengths[:, row_indices].sum(axis=0))
        is_partner_younger = offsets < younger_counts
        starts = np.where(
            is_partner_younger, self._range_starts[0, row_indices], self._range_starts[1, row_indices] - younger_counts
        )
        partners = self._sorted_rows[starts + offsets]
        return np.where(is_partner_younger, [partners, row_indices], [row_indices, partners])


def sample_trial_pairs(
    person_indices: np.ndarray,
    ages: np.ndarray,
    mask: np.ndarray,
    min_gap_years: float,
    pairs_per_photo: int,
    seed: int,
) -> tuple[np.ndarray, np.ndarray]:
    """Return verification pairs of shape (2, n), and a mask of the genuine ones.

    Each photo in `mask` draws `pairs_per_photo` genuine pairs, and duplicates are dropped. Each genuine pair has an
    impostor pair, in which one photo is replaced by another person's of about the same age. The ages of a pair
    therefore do not predict its label.
    """
    sampler = GenuinePairSampler(person_indices, ages, mask, min_gap_years, np.inf)
    rng = np.random.default_rng(seed)
    if len(set(person_indices[mask])) < 2:
        return np.empty((2, 0), int), np.empty(0, bool)
    anchor_rows = np.flatnonzero(sampler.pairable_mask).repeat(pairs_per_photo)
    genuine_pairs = np.unique(sampler.sample_pairs(anchor_rows, rng), axis=1)
    impostor_pairs = genuine_pairs.copy()
    row_indices = np.flatnonzero(mask)
    for person in np.unique(person_indices[genuine_pairs[0]]):
        pair_indices = np.flatnonzero(person_indices[genuine_pairs[0]] == person)
        impostors = rng.permutation(row_indices[person_indices[row_indices] != person])
        impostors = impostors[np.argsort(ages[impostors], kind="stable")]
        replaced_sides = rng.integers(2, size=len(pair_indices))
        replaced_ages = ages[genuine_pairs[replaced_sides, pair_indices]]
        starts = ages[impostors].searchsorted(replaced_ages, "left")
        ends = ages[impostors].searchsorted(replaced_ages, "right")
        margins = np.where(ends - starts < MIN_IMPOSTOR_CANDIDATES, MIN_IMPOSTOR_CANDIDATES // 2, 0)
        choices = rng.integers((starts - margins).clip(0), (ends + margins).clip(max=len(impostors)))
        impostor_pairs[replaced_sides, pair_indices] = impostors[choices]
    genuine_count = genuine_pairs.shape[1]
    return np.hstack([genuine_pairs, impostor_pairs]), np.arange(2 * genuine_count) < genuine_count
