"""Finds the duplicates of a photo or clip, and selects the one to keep."""

from collections import Counter, defaultdict
from collections.abc import Callable, Container, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import lru_cache, partial
from typing import NamedTuple

import cv2
import numpy as np
from scipy.cluster.hierarchy import DisjointSet

from ...schemas.build_settings import CropSettings
from ...schemas.reasons import Reason, Rejected, RejectRecord
from ...schemas.record import Split
from ..faces.aligner import AlignedFace
from ..faces.crop import decode_standard_view
from ..file_io import FileSlice
from ..hardware import count_usable_cores
from ..progress import track_progress
from ..sources.input_record import FaceInput
from .similarity_search import SimilarPairs
from .splits import select_fixed_split

MIN_DUPLICATE_COSINE = 0.7
# Resized, recompressed and recropped copies score above this. The closest two different photos in FG-NET score 0.961.
MIN_DUPLICATE_CORRELATION = 0.975
# Without a limit, a person with 1,000 photos would cost 500,000 comparisons.
MAX_FAILED_COMPARISONS_PER_FACE = 8
# Added to the threshold for two committed samples, so that rounding differences cannot turn them into duplicates.
COMMITTED_CORRELATION_MARGIN = 0.01
# Age labels that differ by at most this much do not conflict.
MAX_ROUNDING_YEARS = 1
ESTIMATED_AGE_BASES = ("estimated", "range", "described_year", "upload_date")


class SampleCandidate(NamedTuple):
    """An input with a usable face, before deduplication and grouping."""

    input: FaceInput
    face: AlignedFace

    @property
    def qualified_name(self) -> str:
        return f"{self.input.source}: {self.input.origin}"


def find_duplicates(
    crops: list[list[FileSlice]], pairs: SimilarPairs, crop_settings: CropSettings, committed_indices: Container[int]
) -> DisjointSet:
    """Partition the indices of `crops` into sets of duplicates. A photo has one crop to compare; a clip has several.

    Embeddings cannot distinguish a copy from another photo of the same person, so `pairs` are only candidates, which
    a pixel comparison confirms.
    """
    duplicate_sets = DisjointSet(range(len(crops)))
    close_pairs = pairs.filter_above_cosine(MIN_DUPLICATE_COSINE)
    find_matches = partial(_find_cluster_duplicates, crops, crop_settings, committed_indices)
    with (
        ThreadPoolExecutor(count_usable_cores()) as pool,
        track_progress("Duplicate candidates", len(close_pairs.first)) as advance,
    ):
        clusters = close_pairs.list_connected_components()
        for cluster, matches in zip(clusters, pool.map(find_matches, clusters), strict=True):
            for first, second in matches:
                duplicate_sets.merge(first, second)
            advance(len(cluster.first))
    return duplicate_sets


def iter_rejected_duplicates(
    duplicates: list[SampleCandidate], get_source_rank: Callable[[str], int], committed_test_keys: Container[str]
) -> Iterator[RejectRecord]:
    """Yield a reject for each of `duplicates` except the preferred one, and except those in a fixed test split.

    A copy in a fixed `test` split is preferred to all others, then one in `committed_test_keys`, then one in a fixed
    `val` split. Copies in another fixed split than the preferred one's are leaks.
    """
    split = select_fixed_split({candidate.input.fixed_split for candidate in duplicates})
    has_fixed_test_copy = split == "test"
    if split and not has_fixed_test_copy and any(record.key in committed_test_keys for record, _ in duplicates):
        split = "test"
        held_out = [candidate for candidate in duplicates if candidate.input.key in committed_test_keys]
    elif split in ("test", "val"):
        held_out = [candidate for candidate in duplicates if candidate.input.fixed_split == split]
    else:
        yield from _iter_unpreferred_copies(duplicates, get_source_rank)
        return
    rejects = [] if has_fixed_test_copy else list(_iter_unpreferred_copies(held_out, get_source_rank))
    yield from rejects
    preferred_names = {reject.duplicate_of for reject in rejects}
    preferred = min(held_out, key=lambda candidate: candidate.qualified_name not in preferred_names)
    held_out_keys = {record.key for record, _ in held_out}
    for record, _ in duplicates:
        if record.key in held_out_keys:
            continue
        if record.fixed_split:
            yield record.create_reject(create_leak_rejection(split, preferred.qualified_name), preferred.qualified_name)
        else:
            yield _reject_copy(record, preferred)


def create_leak_rejection(split: Split, other_name: str) -> Rejected:
    return Rejected(Reason.LEAK, f"it shares a group with {other_name}, which is in the split {split}")


def _reject_copy(record: FaceInput, preferred: SampleCandidate) -> RejectRecord:
    reason = Reason.DUPLICATE if record.sha256 == preferred.input.sha256 else Reason.NEAR_DUPLICATE
    return record.create_reject(Rejected(reason, f"a copy of {preferred.qualified_name}"), preferred.qualified_name)


def _iter_unpreferred_copies(
    duplicates: list[SampleCandidate], get_source_rank: Callable[[str], int]
) -> Iterator[RejectRecord]:
    """Yield a reject for each of `duplicates` except the preferred one.

    If one of the most reliable age labels conflicts with the preferred duplicate's label, reject all of them.
    """

    def get_preference_key(candidate: SampleCandidate) -> tuple[object, ...]:
        record = candidate.input
        measurements = candidate.face.measurements
        age_span = record.label.age_max - record.label.age_min
        area = measurements.width * measurements.height
        file_size = record.blob.size if record.blob else 0
        source_rank = get_source_rank(record.source)
        is_unlabeled = record.label.age_basis == "unknown"
        return is_unlabeled, source_rank, age_span, -area, -file_size, len(record.origin), record.origin, record.key

    eligible = _select_most_reliable_labels(duplicates, get_source_rank) if _get_age_gap(duplicates) > 0 else duplicates
    preferred = min(eligible, key=get_preference_key)
    if any(_get_age_gap([preferred, candidate]) > MAX_ROUNDING_YEARS for candidate in eligible):
        youngest = min(eligible, key=lambda candidate: candidate.input.label.age_max)
        oldest = max(eligible, key=lambda candidate: candidate.input.label.age_min)
        detail = f"duplicates have conflicting ages: {_format_age_message(youngest)} and {_format_age_message(oldest)}"
        for candidate in duplicates:
            yield candidate.input.create_reject(Rejected(Reason.AGE_CONFLICT, detail), preferred.qualified_name)
        return
    yield from (_reject_copy(candidate.input, preferred) for candidate in duplicates if candidate is not preferred)


def _find_cluster_duplicates(
    crops: list[list[FileSlice]], crop_settings: CropSettings, committed_indices: Container[int], cluster: SimilarPairs
) -> list[tuple[int, int]]:
    """Return the pairs of `cluster` whose pixels match. A cache per cluster decodes each crop about once."""
    duplicate_sets = DisjointSet({*cluster.first.tolist(), *cluster.second.tolist()})
    failure_counts = Counter[int]()
    matches = []

    @lru_cache(4096)
    def load_filtered_view(crop: FileSlice) -> np.ndarray:
        return _apply_bandpass_filter(decode_standard_view(crop.read(), crop_settings))

    def is_match(min_correlation: float, first_crop: FileSlice, second_crop: FileSlice) -> bool:
        return any(
            _compute_aligned_correlation(load_filtered_view(first_crop), second_view) >= min_correlation
            for second_view in (load_filtered_view(second_crop), cv2.flip(load_filtered_view(second_crop), 1))
        )

    for first, second, _ in cluster.iter_pairs():
        if len(crops[first]) != len(crops[second]) or duplicate_sets.connected(first, second):
            continue
        if min(failure_counts[first], failure_counts[second]) >= MAX_FAILED_COMPARISONS_PER_FACE:
            continue
        min_correlation = MIN_DUPLICATE_CORRELATION
        if first in committed_indices and second in committed_indices:
            min_correlation += COMMITTED_CORRELATION_MARGIN
        if all(map(partial(is_match, min_correlation), crops[first], crops[second], strict=True)):
            duplicate_sets.merge(first, second)
            matches.append((first, second))
        else:
            failure_counts.update((first, second))
    return matches


def _select_most_reliable_labels(
    duplicates: list[SampleCandidate], get_source_rank: Callable[[str], int]
) -> list[SampleCandidate]:
    """Return the `duplicates` with stated ages or, if there are none, those with the earliest source's estimates.

    A source whose own labels conflict is ignored, unless that holds for every source.
    """
    labeled = [candidate for candidate in duplicates if candidate.input.label.age_basis != "unknown"]
    stated = [candidate for candidate in labeled if candidate.input.label.age_basis not in ESTIMATED_AGE_BASES]
    candidates_by_rank = defaultdict(list)
    for candidate in stated or labeled:
        candidates_by_rank[get_source_rank(candidate.input.source)].append(candidate)
    source_lists = [candidates_by_rank[rank] for rank in sorted(candidates_by_rank)]
    consistent_lists = [candidates for candidates in source_lists if _get_age_gap(candidates) <= MAX_ROUNDING_YEARS]
    source_lists = consistent_lists or source_lists
    return [candidate for candidates in source_lists for candidate in candidates] if stated else source_lists[0]


def _get_age_gap(candidates: list[SampleCandidate]) -> int:
    """Return the completed years between the two most distant labels, which is at most 0 if one age fits all."""
    labels = [candidate.input.label for candidate in candidates]
    return int(max(label.age_min for label in labels)) - int(min(label.age_max for label in labels))


def _format_age_message(candidate: SampleCandidate) -> str:
    return f"{candidate.input.label.describe_age()} ({candidate.qualified_name})"


def _apply_bandpass_filter(view: np.ndarray) -> np.ndarray:
    """Return the middle spatial frequencies of `view`, which are robust to resizing, compression and tone changes."""
    gray = cv2.resize(cv2.cvtColor(view, cv2.COLOR_RGB2GRAY), (56, 56), interpolation=cv2.INTER_AREA).astype(np.float32)
    return cv2.GaussianBlur(gray, (0, 0), 0.7) - cv2.GaussianBlur(gray, (0, 0), 2.5)


def _compute_aligned_correlation(first_view: np.ndarray, second_view: np.ndarray) -> float:
    """Return the correlation of the brows-to-lips regions, after an affine registration removes detection jitter."""
    template = first_view[19:51, 14:42]
    initial_transform = np.array([[1, 0, 14], [0, 1, 19]], np.float32)
    criteria = (cv2.TERM_CRITERIA_COUNT | cv2.TERM_CRITERIA_EPS, 20, 1e-3)
    mask = np.ones(second_view.shape, np.uint8)
    try:
        return cv2.findTransformECC(template, second_view, initial_transform, cv2.MOTION_AFFINE, criteria, mask, 1)[0]
    except cv2.error:  # ECC does not converge on uncorrelated images.
        return 0.0
