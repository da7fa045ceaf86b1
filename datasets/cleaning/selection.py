"""Selects the samples among the aligned inputs: applies quality rules, rejects duplicates, and assigns splits."""

from collections import defaultdict
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from scipy.cluster.hierarchy import DisjointSet

from ...schemas.build_settings import CleanSettings
from ...schemas.params import Params
from ...schemas.reasons import Reason, Rejected, RejectRecord
from ...schemas.record import AnnotatedSample, Record, Sample, Split
from ..faces.aligner import AlignedFace, AlignmentResult
from ..faces.quality import find_quality_violation
from ..file_io import FileSlice
from ..person_names import get_fuzzy_identity_key
from ..sources.input_record import FaceInput
from .deduplication import SampleCandidate, create_leak_rejection, find_duplicates, iter_rejected_duplicates
from .similarity_search import (
    SimilarPairs,
    find_closest_outside_group,
    find_similar_pairs,
    merge_pairs,
    uses_exact_search,
)
from .splits import (
    MIN_LINK_COSINE,
    SAME_PERSON_COSINE,
    SEPARATION_COSINE,
    CommittedDecisions,
    SplitAssignment,
    assign_split,
    compute_group_id,
    find_cross_group_lookalikes,
    group_faces,
    shift_thresholds,
)


@dataclass
class SampleSelection:
    """The samples and rejects of one build."""

    samples: list[Sample] = field(default_factory=list)
    annotated: list[AnnotatedSample] = field(default_factory=list)
    files: dict[str, dict[str, FileSlice | bytes]] = field(default_factory=dict)
    """Each sample's shard members, by key and then by suffix."""
    rejects: list[RejectRecord] = field(default_factory=list)
    same_person_pairs: list[tuple[str, str]] = field(default_factory=list)
    """The key pairs of samples above SAME_PERSON_COSINE. Validation checks that each pair shares a split."""

    @property
    def records(self) -> list[Record]:
        return [*self.samples, *self.annotated]


class _AssignedGroup(NamedTuple):
    id: str
    split: Split
    fold: int
    face_indices: list[int]
    """The group's faces that have at least one kept input."""


def select_samples(
    outcomes: list[tuple[FaceInput, AlignmentResult]], params: Params, committed: CommittedDecisions | None = None
) -> SampleSelection:
    """Return a sample or a reject for each input in `outcomes`."""
    selection = SampleSelection()
    committed = committed or CommittedDecisions()
    # Inputs with identical crops count as one face, so that 10,000 copies of a placeholder cost no more than one.
    candidates_by_checksum: dict[str, list[SampleCandidate]] = defaultdict(list)
    for record, outcome in sorted(outcomes, key=lambda pair: pair[0].key):
        if isinstance(outcome, Rejected):
            selection.rejects.append(record.create_reject(outcome))
        elif violation := _check_face_quality(record, outcome, params.clean, committed):
            selection.rejects.append(record.create_reject(violation))
        else:
            checksum = "".join(crop.sha256 for crop in outcome.list_comparison_crops())
            candidates_by_checksum[checksum].append(SampleCandidate(record, outcome))
    if candidates_by_checksum:
        candidates_by_face = [candidates_by_checksum[checksum] for checksum in sorted(candidates_by_checksum)]
        _SampleSelector(candidates_by_face, params, committed).add_to_selection(selection)
    return selection


class _SampleSelector:
    """Deduplicates, groups and splits faces. A face is a distinct crop, shared by one or more candidates."""

    def __init__(
        self, candidates_by_face: list[list[SampleCandidate]], params: Params, committed: CommittedDecisions
    ) -> None:
        self._candidates_by_face = candidates_by_face
        self._params = params
        self._get_source_rank = list(params.sources).index
        self._assignment_by_key: dict[str, SplitAssignment] = {}
        self._constraints_by_face: dict[int, list[SplitAssignment]] = defaultdict(list)
        """Each face's committed assignments and fixed splits."""
        for index, candidates in enumerate(candidates_by_face):
            for record, _ in candidates:
                if assignment := committed.get_assignment(record.key, record.sha256, bool(record.fixed_split)):
                    self._assignment_by_key[record.key] = assignment
                    self._constraints_by_face[index].append(assignment)
                if record.fixed_split:
                    self._constraints_by_face[index].append(SplitAssignment(record.fixed_split, None))
        # A clip's sample includes its reference photos, so similarity to one of them counts as similarity to the clip.
        references = [
            (index, embedding)
            for index, candidates in enumerate(candidates_by_face)
            for _, face in candidates
            for embedding in face.list_reference_embeddings()
        ]
        face_embeddings = [candidates[0].face.embedding for candidates in candidates_by_face]
        self._face_index_by_embedding = np.array([*range(len(candidates_by_face)), *(index for index, _ in references)])
        self._embeddings = np.stack([*face_embeddings, *(embedding for _, embedding in references)])

    def add_to_selection(self, selection: SampleSelection) -> None:
        pairs = find_similar_pairs(self._embeddings, MIN_LINK_COSINE)
        crops = [candidates[0].face.list_comparison_crops() for candidates in self._candidates_by_face]
        committed_faces = {
            index
            for index, candidates in enumerate(self._candidates_by_face)
            if any(record.key in self._assignment_by_key for record, _ in candidates)
        }
        duplicate_sets = find_duplicates(crops, self._map_to_faces(pairs), self._params.crop, committed_faces)
        duplicate_rejects = dict(self._reject_duplicates(duplicate_sets))
        is_verified = np.zeros(len(self._face_index_by_embedding), bool)
        while True:  # Regroup until the exact search finds no new pair.
            groups, rejects = self._create_groups(self._map_to_faces(pairs), duplicate_sets, duplicate_rejects)
            assigned_groups = list(self._assign_group_splits(groups, rejects))
            merged_pairs = merge_pairs(pairs, self._find_missed_pairs(pairs, assigned_groups, is_verified))
            if len(merged_pairs.first) == len(pairs.first):
                break
            pairs = merged_pairs

        selection.rejects += rejects.values()
        for group in assigned_groups:
            for index in group.face_indices:
                for record, face in self._candidates_by_face[index]:
                    if record.key not in rejects:
                        _add_sample(selection, record, face, group)
        selection.samples.sort(key=lambda sample: sample.key)
        original_names = dict(self._link_kept_duplicates(duplicate_sets, rejects))
        for sample in selection.samples:
            sample.duplicate_of = original_names.get(sample.key)
        kept_keys = [
            [record.key for record, _ in candidates if record.key not in rejects]
            for candidates in self._candidates_by_face
        ]
        selection.same_person_pairs = [(keys[0], key) for keys in kept_keys for key in keys[1:]]
        for first, second, _ in self._map_to_faces(pairs).filter_above_cosine(SAME_PERSON_COSINE).iter_pairs():
            if kept_keys[first] and kept_keys[second]:
                selection.same_person_pairs.append((kept_keys[first][0], kept_keys[second][0]))

    def _find_missed_pairs(
        self, pairs: SimilarPairs, groups: list[_AssignedGroup], is_verified: np.ndarray
    ) -> SimilarPairs:
        """Return close pairs across groups that `pairs` may lack, and set `is_verified` for the queries without one.

        The search is exact. Its queries are the test faces if `pairs` come from the approximate index, and otherwise
        the faces that have reached MAX_NEIGHBORS.
        """
        group_ids = np.full(len(self._candidates_by_face), -1)
        is_test = np.zeros(len(self._candidates_by_face), bool)
        for group_index, group in enumerate(groups):
            group_ids[group.face_indices] = group_index
            is_test[group.face_indices] = group.split == "test"
        if uses_exact_search(len(self._face_index_by_embedding)):
            query_rows = pairs.get_saturated_rows()
        else:
            query_rows = np.flatnonzero(is_test[self._face_index_by_embedding])
        query_rows = query_rows[~is_verified[query_rows]]
        missed_pairs = find_closest_outside_group(
            self._embeddings, group_ids[self._face_index_by_embedding], query_rows, SEPARATION_COSINE
        )
        is_verified[np.setdiff1d(query_rows, [missed_pairs.first, missed_pairs.second])] = True
        return missed_pairs

    def _map_to_faces(self, pairs: SimilarPairs) -> SimilarPairs:
        """Convert pairs of embedding rows to pairs of face indices, omitting the pairs within one face."""
        first, second = np.sort(
            [self._face_index_by_embedding[pairs.first], self._face_index_by_embedding[pairs.second]], axis=0
        )
        return SimilarPairs(first, second, pairs.cosine).select_pairs(first != second)

    def _reject_duplicates(self, duplicate_sets: DisjointSet) -> Iterator[tuple[str, RejectRecord]]:
        if not self._params.clean.remove_duplicates:
            return
        committed_test_keys = {key for key, assignment in self._assignment_by_key.items() if assignment.split == "test"}
        for indices in duplicate_sets.subsets():
            duplicates = [
                candidate
                for index in sorted(indices)
                for candidate in self._candidates_by_face[index]
                if not candidate.input.is_paired
            ]
            if len(duplicates) > 1:
                for reject in iter_rejected_duplicates(duplicates, self._get_source_rank, committed_test_keys):
                    yield reject.key, reject

    def _link_kept_duplicates(
        self, duplicate_sets: DisjointSet, rejects: dict[str, RejectRecord]
    ) -> Iterator[tuple[str, str]]:
        """Yield the key of each kept copy, with the name of the copy that the rest of its set refers to."""
        for indices in duplicate_sets.subsets():
            copies = [candidate for index in indices for candidate in self._candidates_by_face[index]]
            kept_copies = [copy for copy in copies if copy.input.key not in rejects]
            if len(kept_copies) > 1:
                referenced_names = {rejects[record.key].duplicate_of for record, _ in copies if record.key in rejects}
                kept_copies.sort(
                    key=lambda copy: (copy.input.is_paired, self._get_source_rank(copy.input.source), copy.input.key)
                )
                original = min(kept_copies, key=lambda copy: copy.qualified_name not in referenced_names)
                yield from ((copy.input.key, original.qualified_name) for copy in kept_copies if copy is not original)

    def _create_groups(
        self, pairs: SimilarPairs, duplicate_sets: DisjointSet, duplicate_rejects: dict[str, RejectRecord]
    ) -> tuple[DisjointSet, dict[str, RejectRecord]]:
        """Return the groups, and the rejects by key: `duplicate_rejects` plus the lookalikes of other groups."""
        candidates_by_face = self._candidates_by_face
        rejects = dict(duplicate_rejects)
        labeling_sources = {
            index: source_names
            for index, candidates in enumerate(candidates_by_face)
            if (source_names := _list_labeling_sources(candidates))
        }
        committed = self._constraints_by_face
        grouping_keys = _iter_face_grouping_keys(candidates_by_face, duplicate_sets)
        face_embeddings = self._embeddings[: len(candidates_by_face)]
        groups = group_faces(face_embeddings, grouping_keys, labeling_sources, pairs, committed)
        is_kept = np.array([_has_kept_input(candidates, rejects) for candidates in candidates_by_face])
        kept_pairs = pairs.select_pairs(is_kept[pairs.first] & is_kept[pairs.second])
        for rejected_index, kept_index in find_cross_group_lookalikes(groups, kept_pairs, committed).items():
            detail = (
                f"cosine to {candidates_by_face[kept_index][0].qualified_name} exceeds {SEPARATION_COSINE:.2f}, "
                "but their groups cannot be merged"
            )
            for record, _ in candidates_by_face[rejected_index]:
                rejects.setdefault(record.key, record.create_reject(Rejected(Reason.LOOKALIKE, detail)))
        return groups, rejects

    def _assign_group_splits(self, groups: DisjointSet, rejects: dict[str, RejectRecord]) -> Iterator[_AssignedGroup]:
        """Yield each group with its split, and add the members whose fixed split is another one to `rejects`."""
        for indices in groups.subsets():
            members = [candidate for index in sorted(indices) for candidate in self._candidates_by_face[index]]
            kept_members = [member for member in members if member.input.key not in rejects]
            if not kept_members:
                continue
            group_id = self._compute_group_id(members, rejects)
            # A rejected copy passes its fixed split on to the kept one or, if the group has none, its committed split.
            fixed_splits = {
                record.fixed_split
                for record, _ in members
                if record.key not in rejects or rejects[record.key].reason in (Reason.DUPLICATE, Reason.NEAR_DUPLICATE)
            }
            committed_members = kept_members if any(fixed_splits) else members
            committed = filter(None, (self._assignment_by_key.get(record.key) for record, _ in committed_members))
            split, fold = assign_split(group_id, self._params.split, committed, fixed_splits)
            if fixed_splits - {None, split}:
                rejects.update(_reject_leaks(kept_members, split))
            kept_indices = [index for index in indices if _has_kept_input(self._candidates_by_face[index], rejects)]
            yield _AssignedGroup(group_id, split, fold, kept_indices)

    def _compute_group_id(self, members: list[SampleCandidate], rejects: dict[str, RejectRecord]) -> str:
        if published_ids := [record.published_group for record, _ in members if record.published_group]:
            return min(published_ids)
        kept = [member for member in members if member.input.key not in rejects]
        # The id ignores the checksums of rejected inputs. It ignores clips and paired photos if there are other photos.
        checksum_records = (
            [record for record, face in kept if face.modality == "faces" and not record.is_paired]
            or [record for record, _ in kept if not record.is_paired]
            or [record for record, _ in kept]
        )
        person_records = [record for record, face in members if face.modality == "faces" and not record.is_paired]
        person_records = person_records or checksum_records
        # It also ignores later sources, so that appending a source does not change the shards of the earlier ones.
        first_rank = min(self._get_source_rank(record.source) for record in checksum_records)
        checksums = {record.sha256 for record in checksum_records if self._get_source_rank(record.source) <= first_rank}
        identity_keys = {
            get_fuzzy_identity_key(record.source, record.label.person)
            for record in person_records
            if self._get_source_rank(record.source) <= first_rank and record.label.person
        }
        return compute_group_id(identity_keys, checksums)


def _check_face_quality(
    record: FaceInput, face: AlignedFace, settings: CleanSettings, committed: CommittedDecisions
) -> Rejected | None:
    """Return the quality rule that `face` violates, if any. A committed decision holds within QUALITY_TOLERANCE."""
    if record.is_benchmark_input:
        return None
    violation = find_quality_violation(face.measurements, settings)
    has_passed = committed.has_passed_quality(record.key, record.sha256)
    if has_passed is None or has_passed == (violation is None):
        return violation
    return find_quality_violation(face.measurements, shift_thresholds(settings, has_passed))


def _reject_leaks(members: list[SampleCandidate], split: Split) -> Iterator[tuple[str, RejectRecord]]:
    """Yield a reject for each member whose fixed split is not `split`. It names the most similar member that stays."""
    remaining = [member for member in members if member.input.fixed_split in (None, split)]
    embeddings = np.stack([member.face.embedding for member in remaining]).astype(np.float32)
    for record, face in members:
        if record.fixed_split not in (None, split):
            closest = remaining[int(np.argmax(embeddings @ face.embedding))]
            yield record.key, record.create_reject(create_leak_rejection(split, closest.qualified_name))


def _has_kept_input(candidates: list[SampleCandidate], rejects: dict[str, RejectRecord]) -> bool:
    return any(record.key not in rejects for record, _ in candidates)


def _list_labeling_sources(candidates: list[SampleCandidate]) -> set[str]:
    """Return the sources that label this face's identity. The published groups count as one such source."""
    source_names = {record.source for record, _ in candidates if record.label.person}
    return source_names | {"published groups" for record, _ in candidates if record.published_group}


def _iter_face_grouping_keys(
    candidates_by_face: list[list[SampleCandidate]], duplicate_sets: DisjointSet
) -> Iterator[tuple[int, Hashable]]:
    for index, candidates in enumerate(candidates_by_face):
        yield index, ("copy", duplicate_sets[index])
        for record, _ in candidates:
            yield index, ("file", record.sha256)
            if record.label.person:
                yield index, ("person", get_fuzzy_identity_key(record.source, record.label.person))
            if record.group_key:
                yield index, ("key", record.group_key)
            if record.published_group:
                yield index, ("published", record.published_group)


def _add_sample(selection: SampleSelection, record: FaceInput, face: AlignedFace, group: _AssignedGroup) -> None:
    role_files = {"role.json": record.role.model_dump_json().encode()} if record.role else {}
    selection.files[record.key] = {**face.get_shard_files(), **role_files}
    selection.samples.append(
        Sample(
            key=record.key,
            source=record.source,
            origin=record.origin,
            shard="",
            split=group.split,
            split_basis="fixed" if record.fixed_split else "hash",
            fold=group.fold,
            group=group.id,
            sha256=record.sha256,
            extra=record.extra or {},
            **vars(record.label),
            **face.get_manifest_columns(),
        )
    )
