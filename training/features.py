"""Extracts a frozen network's features from stored crops, and caches them by crop checksum."""

import logging
import tempfile
import zipfile
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import astuple, dataclass, field
from functools import partial
from itertools import batched, repeat
from pathlib import Path

import numpy as np

from ..datasets.cache import CacheName, open_cache_directory
from ..datasets.file_io import FileSlice, write_atomically
from ..datasets.hardware import Device, get_thread_count
from ..datasets.hashing import hash_json
from ..datasets.progress import track_progress
from ..datasets.shards.views import Viewer

log = logging.getLogger(__name__)

# Increment after any change to `Viewer`, to a face backend's networks or to `TimmNetwork` that alters a feature.
FEATURE_CACHE_VERSION = 1
FEATURE_LIBRARIES = ("cv2", "numpy", "openvino", "torch", "timm")
FEATURE_CACHE_BATCH_SIZE = 256  # Crops per cache file.
EXTRACTION_BATCH_SIZE = 8  # Crops per forward pass.
MAX_IN_MEMORY_FEATURE_BYTES = 2**30


@dataclass(frozen=True)
class FeatureExtractor:
    """Runs a frozen network on views of stored crops."""

    network: Callable[[np.ndarray], np.ndarray]
    """Maps a batch of views to their features."""
    name: str
    """Identifies the network's weights and layers in the cache key."""
    viewer: Viewer
    device: Device
    mirrored: bool = True
    """Whether the features of each view's horizontal flip are extracted too."""
    version: int = field(default=0, kw_only=True)
    """The cache version of a `network` that FEATURE_CACHE_VERSION does not cover."""

    def extract_from_jpegs(self, jpegs: list[bytes]) -> np.ndarray:
        """Return float16 features of shape (n, 2, feature_count), or (n, 1, feature_count) unless `mirrored`."""
        decode_views = self.viewer.decode_views_with_flips if self.mirrored else self.viewer.decode_views
        view_batches = map(decode_views, batched(jpegs, EXTRACTION_BATCH_SIZE, strict=False))
        features = np.concatenate([self.network(np.concatenate(views)) for views in view_batches])
        return features.reshape(len(jpegs), 1 + self.mirrored, -1).astype(np.float16)

    def extract_from_crops(self, crops: list[FileSlice], cache_root: Path) -> np.ndarray:
        """Return the features of `crops` as `extract_from_jpegs` does, computing only those that are not cached."""
        settings = self.name, astuple(self.viewer), self.mirrored, self.device
        version = FEATURE_CACHE_VERSION, self.version
        directory = open_cache_directory(cache_root, CacheName.FEATURES, settings, version, FEATURE_LIBRARIES)
        table = _FeatureTable(crops, cache_root)
        for path in sorted(directory.glob("*.npz")):
            try:
                with path.open("rb") as file, np.load(file) as arrays:
                    checksums = arrays["checksums"].tolist()
                    if not table.missing_rows.keys().isdisjoint(checksums):
                        table.fill_rows(checksums, arrays["features"])
            except zipfile.BadZipFile, EOFError, ValueError, KeyError:
                path.unlink(missing_ok=True)

        pending_crops = [crops[rows[0]] for rows in table.missing_rows.values()]
        if pending_crops:
            log.info("Computing features of %s images on %s.", f"{len(pending_crops):,}", self.device.upper())
        batches = batched(pending_crops, FEATURE_CACHE_BATCH_SIZE, strict=False)
        pool = ThreadPoolExecutor(get_thread_count(self.device))
        try:
            with track_progress("Features", len(pending_crops)) as advance:
                for checksums, features in pool.map(partial(self._extract_and_cache_batch, directory), batches):
                    table.fill_rows(checksums, features)
                    advance(len(checksums))
        finally:
            pool.shutdown(cancel_futures=True)
        return table.features

    def _extract_and_cache_batch(self, directory: Path, crops: Sequence[FileSlice]) -> tuple[list[str], np.ndarray]:
        checksums = [crop.sha256 for crop in crops]
        features = self.extract_from_jpegs([crop.read() for crop in crops])
        path = directory / f"{hash_json(checksums)[:24]}.npz"
        with write_atomically(path) as temporary_path, temporary_path.open("wb") as file:
            np.savez(file, checksums=checksums, features=features)
        return checksums, features


def l2_normalize(vectors: np.ndarray) -> np.ndarray:
    """Return `vectors` scaled to unit length along the last axis."""
    return vectors / np.linalg.norm(vectors, axis=-1, keepdims=True).clip(1e-12)


class _FeatureTable:
    """An array with one row of features per crop, which can be filled in any order."""

    def __init__(self, crops: list[FileSlice], cache_root: Path) -> None:
        self.features = np.empty((len(crops), 2, 0), np.float16)
        self._cache_root = cache_root
        self.missing_rows: dict[str, list[int]] = {}
        """The indices of the unfilled rows, by crop checksum."""
        for row, crop in enumerate(crops):
            self.missing_rows.setdefault(crop.sha256, []).append(row)

    def fill_rows(self, checksums: list[str], features: np.ndarray) -> None:
        if not self.features.size:
            self.features = _allocate_feature_array(len(self.features), features[0], self._cache_root)
        for checksum, row_values in zip(checksums, features, strict=True):
            self.features[self.missing_rows.pop(checksum, [])] = row_values


def _allocate_feature_array(row_count: int, example_row: np.ndarray, directory: Path) -> np.ndarray:
    """Allocate `row_count` rows like `example_row`. A large array is mapped from an anonymous file in `directory`."""
    shape = (row_count, *example_row.shape)
    if row_count * example_row.nbytes <= MAX_IN_MEMORY_FEATURE_BYTES:
        return np.empty(shape, example_row.dtype)
    with tempfile.TemporaryFile(dir=directory) as file:
        # Write every byte now. With a sparse file, a full disk would crash the process on a later page fault.
        file.writelines(repeat(example_row.tobytes(), row_count))
        file.flush()
        return np.asarray(np.memmap(file, example_row.dtype, "r+", shape=shape))
