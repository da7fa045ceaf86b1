"""Carries over published samples whose raw files or downloads are unavailable, as opposed to removed.

Each is restored from its shard to the form in which the build handles newly aligned inputs.
"""

import json
import logging
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, fields, replace
from functools import cached_property
from typing import Any, get_args

import numpy as np

from ...schemas.dataset_files import Provenance, SourceProvenance, load_index, load_provenance
from ...schemas.errors import AgelineError
from ...schemas.params import Params
from ...schemas.reasons import Reason, Rejected, RejectRecord
from ...schemas.record import (
    AnnotatedSample,
    FaceMeasurements,
    Hint,
    Label,
    Modality,
    get_fixed_split,
    parse_role,
    select_extra_values,
)
from ...schemas.workspace import Workspace
from ..clips.extractor import AlignedClip, encode_references
from ..clips.interview import Interview
from ..faces.aligner import AlignedFace, AlignmentResult
from ..faces.backend import compute_box_overlap, load_backend
from ..faces.crop import decode_standard_view
from ..faces.geometry import estimate_face_box, order_landmarks
from ..faces.locator import SAME_FACE_OVERLAP
from ..file_io import FileSlice
from ..hardware import Device, get_thread_count
from ..overrides.corrections import Corrections, correct_published_label
from ..overrides.denylist import Denylist, create_forgotten_reject
from ..shards.reader import read_stored_samples
from ..sources.input_record import FaceInput, InputRecord, SourceListing, create_reject_record
from .lineage import ManifestIndex
from .provenance import hash_settings
from .publish import check_dataset, is_source_published, read_published_checksums

log = logging.getLogger(__name__)

# A restored clip's embedding is the mean over frames at this stride.
CLIP_EMBEDDING_STEP = 25
UNAVAILABLE_REASONS = {
    Reason.DOWNLOAD_FAILED,
    Reason.RATE_LIMITED,
    Reason.REMOVED,
    Reason.PRIVATE,
    Reason.LOGIN_REQUIRED,
    Reason.NO_VIDEO,
    Reason.NO_REFERENCE,
    Reason.OPTED_OUT,
    Reason.FORBIDDEN_ADDRESS,
    Reason.BAD_CHECKSUM,
}
# A correction can reverse a rejection for one of these reasons.
LABEL_REASONS = (Reason.BAD_LABEL, Reason.IMPOSSIBLE_AGE, Reason.AGE_CONFLICT, Reason.NO_YEAR)
UNRECORDED_SOURCE_SETTINGS = ("split", "max_samples", "extra_columns", "each_face")
KEY_HASH_DIGITS = 16
TIME_TOLERANCE_S = 0.1  # The manifest rounds `start_s` and `fps`.

StoredSample = tuple[dict[str, Any], dict[str, FileSlice]]
"""A sample's record, and its other shard members by suffix."""


@dataclass
class CarryOverCollector:
    """Collects the published samples and rejects that one build carries over."""

    workspace: Workspace
    params: Params
    device: Device
    faces: list[tuple[FaceInput, AlignmentResult]] = field(default_factory=list)
    annotated: list[tuple[AnnotatedSample, dict[str, FileSlice]]] = field(default_factory=list)
    rejects: list[RejectRecord] = field(default_factory=list)
    replaced_keys: set[str] = field(default_factory=set)
    """The keys of the inputs whose new outcome is replaced by a carried-over sample or reject."""

    def add_source(self, source_name: str) -> None:
        """Carry over all samples and rejects of an absent source, applying the current corrections and denylist."""
        samples = self._read_samples(source_name)
        ignored_settings = {f"sources.{source_name}.path"} if self.params.sources[source_name].optional else set()
        self._check_settings(source_name, samples, ignored_settings)
        provenance = self._provenance.sources.get(source_name)
        corrections = Corrections(self.workspace, source_name)
        denylist = Denylist(self.workspace)
        corrections.resolve_origins(
            lambda: (entry.origin for entry in self._manifest_index.entries if entry.source == source_name)
        )
        if provenance:
            if provenance.corrections.keys() - corrections.hash_cells().keys() - set(provenance.unused_corrections):
                raise self._create_error(
                    source_name, "a correction was deleted from corrections.csv, and the shards lack the original label"
                )
            corrections.skip_applied(provenance.corrections)
        for entry in self._manifest_index.rejected_entries:
            if entry.source != source_name:
                continue
            if provenance and entry.reason in LABEL_REASONS and corrections.is_pending(entry.origin):
                raise self._create_error(source_name, f"the corrected input {entry.origin} is not in the shards")
            corrections.get_correction(entry.origin, None)  # Marks the correction as used.
            reject = entry.to_reject()
            if denylist.has_origin(source_name, entry.origin):
                reject = replace(create_forgotten_reject(source_name, entry.origin), split=entry.split)
            self.rejects.append(reject)
        self._add_samples(samples, corrections, {})
        if provenance:
            corrections.check_all_used()
        log.info("Source %s: %d published samples are carried over without its raw files.", source_name, len(samples))

    def add_unavailable_samples(self, source_name: str, listing: SourceListing, rejects: list[RejectRecord]) -> int:
        """Carry over the published samples that a present source still lists, but that `rejects` would drop.

        Return how many of them are an input's second or later clip or face, each of which counts as an input.
        """
        rejects_by_key = {reject.key: reject for reject in self.select_unavailable(source_name, listing, rejects)}
        if not rejects_by_key:
            return 0
        if not self._published_checksums and is_source_published(self.workspace.dataset_directory, source_name):
            check_dataset(self.workspace.dataset_directory)
        if rejects_by_key.keys().isdisjoint(map(_get_input_key, self._published_checksums)):
            return 0
        samples = [
            (record, files)
            for record, files in self._read_samples(source_name)
            if _get_input_key(record["key"]) in rejects_by_key
        ]
        input_keys = {_get_input_key(record["key"]) for record, _ in samples}
        forbidden_rejects = [
            rejects_by_key[key] for key in input_keys if rejects_by_key[key].reason == Reason.FORBIDDEN_ADDRESS
        ]
        if forbidden_rejects:
            reject = min(forbidden_rejects)
            raise AgelineError(
                f"Source {source_name}: {reject.origin} is in the published data set, but is now rejected as "
                f"{reject.reason} ({reject.detail}). Set the source's `allow_paths` or `allow_hosts`, or delete such "
                "rows. The data set is unchanged."
            )
        self._check_settings(source_name, samples, hash_settings(self.params, source_name, ()))
        self._check_repeated_rows(source_name, samples, rejects_by_key.values(), listing.inputs_without_file)
        for record, _ in samples:
            if not _is_still_selected(record, listing):
                raise self._create_error(
                    source_name, f"the row of {record['origin']} now selects another face or section"
                )
        self._add_samples(samples, Corrections(self.workspace, source_name), listing.inputs_without_file)
        self.replaced_keys |= input_keys
        log.info("Source %s: %d published samples are unavailable, and are carried over.", source_name, len(samples))
        return len(samples) - len(input_keys)

    def count_inputs(self) -> dict[str, int]:
        """Return the number of carried-over samples and rejects, by source name."""
        records = (*(record for record, _ in self.faces), *(sample for sample, _ in self.annotated), *self.rejects)
        return dict(Counter(record.source for record in records))

    def keep_age_conflicts(self, outcomes: Iterable[tuple[FaceInput, AlignmentResult]]) -> None:
        """Reject again each input in `outcomes` whose duplicate with a conflicting age is in an absent source."""
        duplicate_set_keys = {reject.duplicate_of for reject in self.rejects if reject.reason == Reason.AGE_CONFLICT}
        entries = self._manifest_index.rejected_entries if duplicate_set_keys else []
        conflicts = {
            (entry.source, entry.origin): entry for entry in entries if entry.duplicate_of in duplicate_set_keys
        }
        for input_record, _ in outcomes:
            if entry := conflicts.get((input_record.source, input_record.origin)):
                rejected = Rejected(Reason.AGE_CONFLICT, entry.detail)
                self.rejects.append(input_record.create_reject(rejected, entry.duplicate_of))
                self.replaced_keys.add(input_record.key)

    def select_unavailable(
        self, source_name: str, listing: SourceListing, rejects: list[RejectRecord]
    ) -> list[RejectRecord]:
        """Return the rejects of `source_name` whose file could not be obtained, as opposed to being unusable."""
        return [reject for reject in rejects if reject.source == source_name and self._is_unavailable(reject, listing)]

    @cached_property
    def _manifest_index(self) -> ManifestIndex:
        return ManifestIndex(self.workspace.dataset_directory)

    @cached_property
    def _published_checksums(self) -> dict[str, str]:
        return read_published_checksums(self.workspace.dataset_directory)

    @cached_property
    def _provenance(self) -> Provenance:
        return load_provenance(self.workspace.dataset_directory)

    def _is_unavailable(self, reject: RejectRecord, listing: SourceListing) -> bool:
        if reject.reason == Reason.MISSING_FILE:
            # If only some files are missing, the user has deleted them. If all are, only the table has been copied.
            return not listing.has_local_files
        if reject.reason in UNAVAILABLE_REASONS or reject.retryable:
            return True
        # A published sample's URL may now serve another file, such as a placeholder.
        is_download = bool(reject.sha256) and "://" in reject.origin
        return is_download and self._published_checksums.get(reject.key, reject.sha256) != reject.sha256

    def _read_samples(self, source_name: str) -> list[StoredSample]:
        directory = self.workspace.dataset_directory
        check_dataset(directory)
        return [
            sample
            for modality in get_args(Modality)
            for shard in load_index(directory, modality).shards
            if shard.source == source_name
            for sample in read_stored_samples(directory, shard)
        ]

    def _check_settings(self, source_name: str, samples: list[StoredSample], ignored_keys: Collection[str]) -> None:
        """Raise if a setting that affects `samples`, other than `ignored_keys`, has changed since their publication."""
        modalities = {record["modality"] for record, _ in samples}
        recorded_hashes = self._provenance.sources.get(source_name, SourceProvenance()).settings
        changed_keys = [
            key
            for key, current_hash in hash_settings(self.params, source_name, sorted(modalities)).items()
            if recorded_hashes.get(key, current_hash) != current_hash and key not in ignored_keys
        ]
        # These can be checked even in a data set without provenance.json, which predates the source's settings here.
        source_settings = self.params.sources[source_name].model_dump(exclude_defaults=True)
        if source_settings.get("split") == "hash":  # Such a data set has no other splits.
            del source_settings["split"]
        new_keys = (f"sources.{source_name}.{name}" for name in UNRECORDED_SOURCE_SETTINGS if name in source_settings)
        changed_keys += [key for key in new_keys if key not in recorded_hashes and key not in ignored_keys]
        has_crops = bool(modalities - {"summaries"})
        if has_crops and load_index(self.workspace.dataset_directory, "faces").crop != self.params.crop:
            changed_keys.append("crop")
        if any(record["modality"] == "clips" and record["frames"] != self.params.clips.frames for record, _ in samples):
            changed_keys.append("clips.frames")
        if changed_keys:
            raise self._create_error(source_name, f"{changed_keys[0]} has changed since its samples were published")

    def _check_repeated_rows(
        self,
        source_name: str,
        samples: list[StoredSample],
        rejects: Iterable[RejectRecord],
        listed_inputs: dict[str, InputRecord[Any]],
    ) -> None:
        """Raise if a label has changed for a file that has several table rows.

        Such rows are keyed by their order, so after an edit a key may belong to another face.
        """
        published_counts = Counter(
            entry.origin
            for entry in self._manifest_index.entries
            if entry.source == source_name and (not entry.key or _get_input_key(entry.key) == entry.key)
        )
        row_counts = published_counts | Counter(reject.origin for reject in rejects)
        for record, _ in samples:
            if row_counts[record["origin"]] > 1:
                label = _get_listed_label(record, listed_inputs)
                if label and label != create_from_fields(Label, record):
                    raise self._create_error(
                        source_name, f"the rows of {record['origin']} have changed in order or labels"
                    )

    def _create_error(self, source_name: str, detail: str) -> AgelineError:
        return AgelineError(
            f"Source {source_name} needs raw files that are unavailable: {detail}. Provide them, undo the change, or "
            "remove the source or its unavailable rows. The data set is unchanged."
        )

    def _add_samples(
        self, samples: list[StoredSample], corrections: Corrections, listed_inputs: dict[str, InputRecord[Any]]
    ) -> None:
        """Carry over `samples`. Those with a key in `listed_inputs` take its label; the others keep their own."""
        denylist = Denylist(self.workspace)
        pending = []
        for record, files in samples:
            key = record["key"]
            source = record["source"]
            origin = record["origin"]
            listed_input = listed_inputs.get(_get_input_key(key))
            if listed_input:
                fixed_split = listed_input.fixed_split
                extra = listed_input.extra
            else:
                fixed_split = get_fixed_split(record)
                extra = select_extra_values(record)
            try:
                denylist.check_input(source, origin, record.get("person"), record["sha256"])
                if record["modality"] == "summaries":
                    self.annotated.append((create_from_fields(AnnotatedSample, record), files))
                    continue
                label = _get_listed_label(record, listed_inputs) or _correct_label(record, corrections)
                denylist.check_input(source, origin, label.person)
            except Rejected as rejected:
                self.rejects.append(replace(create_reject_record(key, source, origin, rejected), split=fixed_split))
                continue
            role = parse_role(files["role.json"].read()) if "role.json" in files else None
            placeholder = FileSlice("", 0, 0, record["sha256"])  # Only the original file's checksum is known.
            input_record = InputRecord(
                key,
                source,
                origin,
                label,
                blob=placeholder,
                role=role,
                fixed_split=fixed_split,
                extra=extra,
                published_group=record["group"],
            )
            pending.append((input_record, (record, files)))
        faces = self._restore_faces([sample for _, sample in pending]) if pending else []
        for (input_record, _), face in zip(pending, faces, strict=True):
            if isinstance(face, AlignedClip):
                references = tuple(
                    (reference, metadata)
                    for reference, metadata in face.references
                    if not denylist.has_file(metadata["sha256"])
                )
                face = replace(face, references=references)
            self.faces.append((input_record, face))

    def _restore_faces(self, samples: list[StoredSample]) -> Iterator[AlignedFace]:
        backend = load_backend(self.params.faces, self.workspace.cache_directory, self.device)

        def embed_crops(crops: list[FileSlice]) -> np.ndarray:
            views = np.stack([decode_standard_view(crop.read(), self.params.crop) for crop in crops])
            embedding_sum = backend.compute_embeddings(views).sum(axis=0)
            return (embedding_sum / np.linalg.norm(embedding_sum)).astype(np.float16)

        with ThreadPoolExecutor(get_thread_count(self.device)) as pool:
            yield from pool.map(lambda sample: restore_face(sample[0], sample[1], embed_crops), samples)


def create_from_fields[T](record_type: type[T], values: dict[str, Any]) -> T:
    """Return an instance of the dataclass `record_type` from `values`, ignoring keys that are not its fields."""
    record_fields = fields(record_type)  # pyright: ignore[reportArgumentType]
    return record_type(**{field.name: values[field.name] for field in record_fields if field.name in values})


def restore_face(
    record: dict[str, Any], files: dict[str, FileSlice], embed_crops: Callable[[list[FileSlice]], np.ndarray]
) -> AlignedFace:
    """Return a stored photo or clip. Shards hold no embeddings, so `embed_crops` computes the mean one of crops."""
    measurements = create_from_fields(FaceMeasurements, record)
    if record["modality"] == "faces":
        return AlignedFace(measurements, files["jpg"], embed_crops([files["jpg"]]))
    frames = [member for suffix, member in files.items() if suffix[0].isdigit()]
    references = []
    for index, metadata in enumerate(json.loads(files["references.json"].read())):
        crop = files[f"reference{index}.jpg"]
        reference = AlignedFace(create_from_fields(FaceMeasurements, metadata), crop, embed_crops([crop]))
        references.append((reference, metadata))
    embedding = embed_crops(frames[::CLIP_EMBEDDING_STEP])
    middle_frame = frames[len(frames) // 2]
    timeline = files["frames.json"]
    return AlignedClip(
        measurements, middle_frame, embedding, record["start_s"], record["fps"], timeline, frames, tuple(references)
    )


def remove_references(files: dict[str, bytes], is_removed: Callable[[str], bool]) -> dict[str, bytes]:
    """Return a sample's `files`, by suffix, without the reference photos for whose checksum `is_removed` is true."""
    references = json.loads(files.get("references.json", "[]"))
    kept_indices = [index for index, metadata in enumerate(references) if not is_removed(metadata["sha256"])]
    if len(kept_indices) == len(references):
        return files
    kept_files = {
        suffix: data for suffix, data in files.items() if not suffix.startswith("reference") and suffix != "json"
    }
    for new_index, old_index in enumerate(kept_indices):
        kept_files[f"reference{new_index}.jpg"] = files[f"reference{old_index}.jpg"]
    kept_files["references.json"] = encode_references([references[index] for index in kept_indices])
    return kept_files | {"json": files["json"]}


def _get_input_key(sample_key: str) -> str:
    """Return `sample_key` without the numeric suffix that an input's second and later clips or faces have."""
    prefix, _, suffix = sample_key.rpartition("-")
    return sample_key if len(suffix) == KEY_HASH_DIGITS else prefix


def _is_still_selected(record: dict[str, Any], listing: SourceListing) -> bool:
    """Return whether the published `record` lies within its row's current box, landmarks or time section."""
    input_record = listing.inputs_without_file.get(_get_input_key(record["key"]))
    if input_record and isinstance(input_record.label, Interview):
        start_s, end_s = input_record.label.section_s
        last_frame_s = record["start_s"] + (record["frames"] - 1) / record["fps"]
        return start_s - TIME_TOLERANCE_S <= record["start_s"] and last_frame_s <= end_s + TIME_TOLERANCE_S
    hint = input_record.hint if input_record else Hint()
    box_xyxy = estimate_face_box(order_landmarks(hint.landmarks_xy)) if hint.landmarks_xy else hint.box_xyxy
    return box_xyxy is None or compute_box_overlap(np.array(record["box_xyxy"]), np.array(box_xyxy)) > SAME_FACE_OVERLAP


def _get_listed_label(record: dict[str, Any], listed_inputs: dict[str, InputRecord[Any]]) -> Label | None:
    """Return the current label of the published `record`, or None if it is not in `listed_inputs`."""
    input_record = listed_inputs.get(_get_input_key(record["key"]))
    listed_label = input_record.label if input_record else None
    if not isinstance(listed_label, Interview):
        return listed_label
    if listed_label.year and not listed_label.query:
        return listed_label.create_label(listed_label.year, "declared_year")
    published_label = create_from_fields(Label, record)
    return listed_label.create_label(published_label.get_video_year(), published_label.age_basis)


def _correct_label(record: dict[str, Any], corrections: Corrections) -> Label:
    label = create_from_fields(Label, record)
    correction = corrections.get_correction(record["origin"], label.person)
    return correct_published_label(label, correction, record["modality"])
