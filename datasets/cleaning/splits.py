"""Groups the faces that must share a split, and assigns each group its split and fold.

A group holds the faces of one person or one photo, and those with similar embeddings. A new group's split and fold
depend only on its members. Decisions that an earlier build committed to Git are kept, so that floating-point
differences between processors cannot change them.
"""

from collections import Counter
from collections.abc import Container, Hashable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from scipy.cluster.hierarchy import DisjointSet

from ...schemas.build_settings import CleanSettings, SplitSettings
from ...schemas.record import Split
from ..hashing import hash_json, hash_sample_key, hash_to_fraction
from .similarity_search import SimilarPairs

SAME_PERSON_COSINE = 0.7
# A new face's maximum cosine to another group. The margin keeps another processor's rounding from creating a leak.
SEPARATION_COSINE = SAME_PERSON_COSINE - 0.03
# Most pairs of one person's photos are below SAME_PERSON_COSINE. A threshold lower than this links few more of them.
MIN_LINK_COSINE = 0.45
# Infants have similar embeddings, and would chain into one very large group. So a pair merges two groups only up to a
# size that grows with its cosine, or if the mean cosine between the groups is as high as for one person.
MAX_GROUP_SIZE_BY_COSINE = ((SEPARATION_COSINE, 256), (0.6, 64), (-1, 32))
MIN_LARGE_GROUP_MEAN_COSINE = 0.5
# A committed quality decision changes only if the measurement passes its threshold by this fraction.
QUALITY_TOLERANCE = 0.1
# If a group spans several fixed splits, it stays in the first of them in this order.
SPLIT_PRIORITY: tuple[Split, ...] = ("test", "val", "train")


class SplitAssignment(NamedTuple):
    """The split and fold that a sample must keep. A field is None if it is still to be assigned."""

    split: Split | None
    fold: int | None


@dataclass(frozen=True)
class CommittedDecisions:
    """The decisions of the last build that Git holds. Both dictionaries are keyed by `hash_sample_key`."""

    assignments: dict[str, SplitAssignment] = field(default_factory=dict)
    passed_quality: dict[str, bool] = field(default_factory=dict)
    """Empty if the `clean` settings have changed."""

    def get_assignment(self, key: str, sha256: str, has_fixed_split: bool = False) -> SplitAssignment | None:
        """Return a sample's committed split and fold. If it `has_fixed_split`, only the fold still applies."""
        assignment = self.assignments.get(hash_sample_key(key, sha256)) if self.assignments else None
        return assignment._replace(split=None) if assignment and has_fixed_split else assignment

    def has_passed_quality(self, key: str, sha256: str) -> bool | None:
        """Return the committed result of the quality rules, or None if there is none."""
        return self.passed_quality.get(hash_sample_key(key, sha256)) if self.passed_quality else None


def group_faces(
    embeddings: np.ndarray,
    grouping_keys: Iterable[tuple[int, Hashable]],
    labeling_sources: dict[int, set[str]],
    pairs: SimilarPairs,
    committed: Mapping[int, Iterable[SplitAssignment]],
) -> DisjointSet:
    """Partition the face indices into groups, first by `grouping_keys` and then by `pairs`.

    Faces with an equal grouping key are always merged. `labeling_sources` maps a face to the sources that label its
    identity. `committed` maps a face to its committed or fixed assignments; groups that differ in those are merged only
    by a pair above SAME_PERSON_COSINE, which would otherwise be a leak.
    """
    groups = DisjointSet(range(len(embeddings)))
    first_face_by_key: dict[Hashable, int] = {}
    for face, key in grouping_keys:
        groups.merge(first_face_by_key.setdefault(key, face), face)

    # These three are keyed by the root of a group.
    embedding_sums: dict[int, np.ndarray] = {}
    sources: dict[int, set[Any]] = {}
    assignments: dict[int, set[Any]] = {}
    for face, source_names in labeling_sources.items():
        sources.setdefault(groups[face], set()).update(source_names)
    for face, face_assignments in committed.items():
        assignments.setdefault(groups[face], set()).update(face_assignments)

    def get_embedding_sum(root: int) -> np.ndarray:
        if root not in embedding_sums:
            embedding_sums[root] = embeddings[sorted(groups.subset(root))].sum(axis=0, dtype=float)
        return embedding_sums[root]

    def can_merge_groups(root_a: int, root_b: int, cosine: float) -> bool:
        are_committed = root_a in assignments and root_b in assignments
        if (
            cosine <= SAME_PERSON_COSINE
            and are_committed
            and _are_conflicting(assignments[root_a], assignments[root_b])
        ):
            return False
        if cosine <= SEPARATION_COSINE and sources.get(root_a, set()) & sources.get(root_b, set()):
            return False  # A source labels them as different people, which overrides a moderate cosine.
        size_a = groups.subset_size(root_a)
        size_b = groups.subset_size(root_b)
        max_size = next(size for min_cosine, size in MAX_GROUP_SIZE_BY_COSINE if cosine > min_cosine)
        if size_a + size_b <= max_size:
            return True
        cosine_sum = (get_embedding_sum(root_a) * get_embedding_sum(root_b)).sum()
        return cosine_sum >= MIN_LARGE_GROUP_MEAN_COSINE * size_a * size_b

    for first_face, second_face, cosine in pairs.iter_pairs():
        root_a = groups[first_face]
        root_b = groups[second_face]
        is_committed_leak = cosine > SAME_PERSON_COSINE and first_face in committed and second_face in committed
        if root_a == root_b or not (is_committed_leak or can_merge_groups(root_a, root_b, cosine)):
            continue
        has_cached_sum = root_a in embedding_sums or root_b in embedding_sums
        merged_sum = get_embedding_sum(root_a) + get_embedding_sum(root_b) if has_cached_sum else None
        groups.merge(root_a, root_b)
        for values_by_root in (sources, assignments):
            if merged_values := values_by_root.pop(root_a, set()) | values_by_root.pop(root_b, set()):
                values_by_root[groups[root_a]] = merged_values
        if merged_sum is not None:
            del embedding_sums[root_a], embedding_sums[root_b]
            embedding_sums[groups[root_a]] = merged_sum
    return groups


def _are_conflicting(first: set[SplitAssignment], second: set[SplitAssignment]) -> bool:
    """Return whether both groups have a split and these differ, or both have a fold and these differ."""
    for first_values, second_values in zip(zip(*first, strict=True), zip(*second, strict=True), strict=True):
        first_set = set(first_values) - {None}
        second_set = set(second_values) - {None}
        if first_set and second_set and first_set != second_set:
            return True
    return False


def find_cross_group_lookalikes(groups: DisjointSet, pairs: SimilarPairs, committed: Container[int]) -> dict[int, int]:
    """Map the face to reject to the face to keep, for each pair above SEPARATION_COSINE that spans two groups.

    A face in `committed` is never rejected. Otherwise the face in the smaller group is.
    """
    lookalikes: dict[int, int] = {}
    for first, second, _ in pairs.filter_above_cosine(SEPARATION_COSINE).iter_pairs():
        if not groups.connected(first, second) and first not in lookalikes and second not in lookalikes:
            rejected, kept = sorted((first, second), key=lambda face: (face in committed, groups.subset_size(face)))
            if rejected not in committed:
                lookalikes[rejected] = kept
    return lookalikes


def compute_group_id(identity_keys: set[str], checksums: set[str]) -> str:
    """Return a hash of the smallest identity key or, if there is none, of the smallest checksum.

    Identity keys take precedence, so that adding photos of a person does not change the id.
    """
    return hash_json(min(identity_keys or checksums))[:16]


def assign_split(
    group_id: str,
    settings: SplitSettings,
    committed: Iterable[SplitAssignment] = (),
    fixed_splits: Container[Split | None] = (),
) -> tuple[Split, int]:
    """Return the most frequent split and fold in `committed`, or else those derived from a hash of `group_id`.

    The members' `fixed_splits` override any split but a committed `test`: a new source must not reduce a test set.
    """
    counts = Counter(committed)
    # Ties are broken alphabetically, so "test" is preferred to "train" and "val".
    ranked = sorted(counts, key=lambda assignment: (-counts[assignment], str(assignment)))
    split: Split | None = next((assignment.split for assignment in ranked if assignment.split), None)
    fold = next((assignment.fold for assignment in ranked if assignment.fold is not None), None)
    if split != "test":
        split = select_fixed_split(fixed_splits) or split
    if split is None:
        fraction = hash_to_fraction("split", settings.seed, group_id)
        split = "test" if fraction < settings.test else "val" if fraction < settings.test + settings.val else "train"
    if fold is None:
        fold = int(hash_to_fraction("fold", settings.seed, group_id) * settings.folds)
    return split, fold


def select_fixed_split(fixed_splits: Container[Split | None]) -> Split | None:
    """Return the split among `fixed_splits` whose samples are kept if a group spans all of them."""
    return next((split for split in SPLIT_PRIORITY if split in fixed_splits), None)


def shift_thresholds(settings: CleanSettings, has_passed: bool) -> CleanSettings:
    """Return `settings` with the thresholds relaxed by QUALITY_TOLERANCE if `has_passed`, and tightened otherwise."""
    factor = 1 - QUALITY_TOLERANCE if has_passed else 1 + QUALITY_TOLERANCE
    minima = {name: getattr(settings, name) * factor for name in ("min_face_px", "min_luminance", "min_sharpness")}
    return settings.copy_with(**minima, max_cut_share=settings.max_cut_share / factor)
