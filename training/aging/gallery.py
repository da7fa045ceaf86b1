"""The gallery: the training photos from which each face's young and old neighbors are selected."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy.spatial.distance import cdist

from ...datasets.faces.backend import FaceBackend, load_backend, run_in_padded_batches
from ...datasets.file_io import FileSlice
from ...datasets.hardware import Device
from ...datasets.hashing import hash_bytes, hash_json
from ...datasets.shards.reader import AgeLabeledReader
from ...datasets.shards.views import Viewer
from ...schemas.build_settings import FaceSettings
from ...schemas.errors import AgelineError
from ...schemas.methods.aging import SynthesisSettings
from ..features import EXTRACTION_BATCH_SIZE, FeatureExtractor, l2_normalize
from ..inference import SAME_PERSON_COSINE
from ..torch_runtime import use_single_torch_thread
from .data import FaceSequence, StoredFace, list_stored_faces, sample_round_robin, select_records_with_ages
from .model import AgingMetadata, AgingRequest
from .network import COUNT_SKETCH_SIZE, FEATURE_LAYER_COUNT, FeatureNetwork
from .window import FaceWindow, compute_window_landmarks

DESCRIPTOR_CACHE_VERSION = 1  # Increment after any change to the face window or to its descriptor.
CANDIDATES_PER_NEIGHBOR = 4
MIN_PHOTOS_PER_NEIGHBOR = 16
MIN_GALLERY_PHOTOS = 32
GALLERY_AGE_BIN_YEARS = 5
AGE_RANGE_TAIL_QUANTILE = 0.01  # The supported age range excludes this fraction of the gallery at each end.
IDENTITY_FRAME_STRIDE = 25  # A clip's person is identified from one frame in this many.
GALLERY_DUPLICATE_COSINE = 0.7  # Replaces SAME_PERSON_COSINE if the face backend does not recognize identity.

# The terms of a photo's cost as a neighbor.
ATTRIBUTE_COSTS = {"gender": 10, "population": 1}  # For a label that differs from the request's.
UNLABELED_COST_FRACTION = 0.2  # A photo without the label gets this fraction of the attribute's cost.
POSE_COST = 35  # Per unit of distance between landmarks, where 1 is the window's side length.
COSINE_COST = 8  # Per unit of cosine distance between sketches.
GLASSES_COST = 2  # Per unit of difference between glasses scores.
YEAR_COST = 0.3  # Per year of age difference beyond AGE_TOLERANCE_YEARS.
AGE_TOLERANCE_YEARS = 3


class FaceDescriptors(NamedTuple):
    """The arrays by which faces are compared, each with one row per face."""

    sketches: np.ndarray
    """Count sketches of the features, centered on the gallery's mean and scaled to a typical norm of 1."""
    pooled_features: np.ndarray
    landmarks: np.ndarray
    glasses_scores: np.ndarray
    """Older people wear glasses more often, so aging adds glasses unless neighbors are matched on this score."""


class AgingGallery:
    """The gallery's photos and descriptors, with the feature network that computed them."""

    def __init__(
        self,
        photos: AgeLabeledReader,
        settings: SynthesisSettings,
        network: FeatureNetwork,
        backend: FaceBackend,
        cache_directory: Path,
    ) -> None:
        self.network = network
        self.settings = settings
        self.cache_directory = cache_directory
        self._backend = backend
        self.records = select_gallery_records(photos, settings.gallery_photos)
        self.crop_settings = photos.index.crop
        self.photos = list_stored_faces(self.records, photos.crops)
        self.device: Device = network.device
        self.id = network.id
        self.ages = self.records["age"].to_numpy(np.float32)
        self.neighbor_count = max(1, min(settings.neighbours, len(self.photos) // MIN_PHOTOS_PER_NEIGHBOR))
        min_age, max_age = np.quantile(self.ages, (AGE_RANGE_TAIL_QUANTILE, 1 - AGE_RANGE_TAIL_QUANTILE))
        self.age_range = float(np.floor(min_age)), float(np.ceil(max_age))
        """The supported ages. Outside this range, the gallery has too few photos."""
        self._labels = {name: self.records[name].fillna("").to_numpy(str) for name in ATTRIBUTE_COSTS}

        raw_descriptors = self._extract_raw_descriptors(self.photos)
        self._mean = raw_descriptors[:, :-1].mean(axis=0)
        variances = raw_descriptors[:, :-1].var(axis=0) + 1e-12
        sketch_variances, pooled_variances = np.split(variances, [FEATURE_LAYER_COUNT * COUNT_SKETCH_SIZE])
        self.layer_scales = np.sqrt(
            FEATURE_LAYER_COUNT * sketch_variances.reshape(FEATURE_LAYER_COUNT, COUNT_SKETCH_SIZE).sum(axis=1)
        )
        """The divisors that give all layers the same total variance."""
        self._descriptor_scales = np.concatenate(
            [self.layer_scales.repeat(COUNT_SKETCH_SIZE), np.sqrt(pooled_variances + pooled_variances.mean())]
        )
        self.descriptors = self._normalize_descriptors(raw_descriptors, self._list_window_landmarks(self.photos))
        self._unit_sketches = l2_normalize(self.descriptors.sketches)

    def describe_faces(self, faces: Sequence[StoredFace]) -> FaceDescriptors:
        """Return the descriptors of `faces`, through the feature cache."""
        return self._normalize_descriptors(self._extract_raw_descriptors(faces), self._list_window_landmarks(faces))

    def describe_windows(self, windows: Sequence[FaceWindow]) -> FaceDescriptors:
        """Return the descriptors of `windows`, without caching."""
        pixels = np.stack([window.pixels for window in windows])
        raw_descriptors = run_in_padded_batches(self.network.compute_descriptors, pixels, EXTRACTION_BATCH_SIZE)
        return self._normalize_descriptors(raw_descriptors, [window.landmarks for window in windows])

    def compute_costs(
        self, descriptors: FaceDescriptors, request: AgingRequest, allowed_mask: np.ndarray
    ) -> np.ndarray:
        """Return each photo's cost as a young and as an old neighbor of each face, in shape (faces, 2, gallery).

        Photos outside `allowed_mask` have infinite cost.
        """
        pool_size = CANDIDATES_PER_NEIGHBOR * self.neighbor_count
        if allowed_mask.sum() < pool_size:
            raise AgelineError(
                f"Only {allowed_mask.sum()} gallery photos remain after excluding the person to be aged, but "
                f"{pool_size} are required."
            )
        costs = np.where(allowed_mask, 0, np.inf) + POSE_COST * cdist(descriptors.landmarks, self.descriptors.landmarks)
        costs += COSINE_COST * (1 - l2_normalize(descriptors.sketches) @ self._unit_sketches.T)
        costs += GLASSES_COST * np.abs(descriptors.glasses_scores - self.descriptors.glasses_scores.T)
        for name, attribute_cost in ATTRIBUTE_COSTS.items():
            requested_label = getattr(request, name)
            if requested_label:
                labels = self._labels[name]
                costs += attribute_cost * np.where(labels == "", UNLABELED_COST_FRACTION, labels != requested_label)
        age_gaps = np.abs(self.ages - np.array([[request.age], [request.target_age]]))
        return (costs[:, None] + YEAR_COST * (age_gaps - AGE_TOLERANCE_YEARS).clip(0)).astype(np.float32)

    def exclude_people(self, sequences: Sequence[FaceSequence]) -> np.ndarray:
        """Return a mask of the photos that show none of the people in `sequences`.

        Embeddings are compared as well as groups: a source without names may hold the same person in another group.
        """
        allowed_mask = ~self.records["group"].isin([sequence.record.group for sequence in sequences]).to_numpy()
        crops = [frame.crop for sequence in sequences for frame in sequence.frames[::IDENTITY_FRAME_STRIDE]]
        return allowed_mask & self.exclude_identities(self.embed_crops(crops)) if crops else allowed_mask

    def exclude_identities(self, embeddings: np.ndarray) -> np.ndarray:
        """Return a mask of the photos whose group has no face that matches any of `embeddings`."""
        min_cosine = SAME_PERSON_COSINE if self._backend.recognizes_identity else GALLERY_DUPLICATE_COSINE
        is_match = (self._gallery_embeddings @ embeddings.T).max(axis=1) >= min_cosine
        return ~self.records["group"].isin(self.records.loc[is_match, "group"]).to_numpy()

    def embed_crops(self, crops: list[FileSlice]) -> np.ndarray:
        network_id = f"{self._backend.network_id} embedding"
        viewer = Viewer.from_standard_window(self.crop_settings)
        extractor = FeatureExtractor(self._backend.compute_embeddings, network_id, viewer, self.device, mirrored=False)
        return extractor.extract_from_crops(crops, self.cache_directory)[:, 0].astype(np.float32)

    @cached_property
    def _gallery_embeddings(self) -> np.ndarray:
        return self.embed_crops([photo.crop for photo in self.photos])

    def _extract_raw_descriptors(self, faces: Sequence[StoredFace]) -> np.ndarray:
        extractor = _WindowExtractor(
            self.network.compute_descriptors,
            self.id,
            Viewer.whole(self.crop_settings, self.network.input_px),
            self.device,
            mirrored=False,
            faces_by_hash={face.crop.sha256: face for face in faces},
            version=DESCRIPTOR_CACHE_VERSION,
        )
        crops = [face.crop for face in faces]
        with use_single_torch_thread():
            return extractor.extract_from_crops(crops, self.cache_directory)[:, 0].astype(np.float32)

    def _list_window_landmarks(self, faces: Sequence[StoredFace]) -> list[np.ndarray]:
        return [compute_window_landmarks(face.landmarks) for face in faces]

    def _normalize_descriptors(self, raw_descriptors: np.ndarray, landmarks: Sequence[np.ndarray]) -> FaceDescriptors:
        standardized = (raw_descriptors[:, :-1] - self._mean) / self._descriptor_scales
        sketches, pooled_features = np.split(standardized, [FEATURE_LAYER_COUNT * COUNT_SKETCH_SIZE], axis=1)
        return FaceDescriptors(
            sketches=np.ascontiguousarray(sketches),
            pooled_features=pooled_features,
            landmarks=np.reshape(landmarks, (len(landmarks), -1)),
            glasses_scores=raw_descriptors[:, -1:],
        )


def select_gallery_records(photos: AgeLabeledReader, max_count: int) -> pd.DataFrame:
    """Return up to `max_count` training records, balanced over age bins and genders."""
    records = select_records_with_ages(photos.records.to_pandas().query("split == 'train'"))
    records = records.assign(band=records["age"] // GALLERY_AGE_BIN_YEARS)
    return sample_round_robin(records, max_count, ["band", "gender"]).sort_index()


def hash_gallery_records(records: pd.DataFrame) -> str:
    return hash_json(records["sha256"].tolist())[:16]


def create_aging_gallery(
    photos: AgeLabeledReader,
    settings: SynthesisSettings,
    face_settings: FaceSettings,
    cache_directory: Path,
    device: Device,
) -> AgingGallery:
    network = FeatureNetwork(settings, device)
    backend = load_backend(face_settings, cache_directory, device)
    return AgingGallery(photos, settings, network, backend, cache_directory)


def load_model_gallery(
    photos: AgeLabeledReader, model: AgingMetadata, cache_directory: Path, device: Device
) -> AgingGallery:
    """Return the gallery that `model` was trained with. Raise `AgelineError` if `photos` no longer matches it."""
    settings = model.settings.synthesis
    model.check_crop(photos.index.crop)
    if hash_gallery_records(select_gallery_records(photos, settings.gallery_photos)) != model.gallery:
        raise AgelineError("The training photos have changed since the model was trained. Run `dvc repro`.")
    return create_aging_gallery(photos, settings, model.faces, cache_directory, device)


@dataclass(frozen=True)
class _WindowExtractor(FeatureExtractor):
    """Runs the network on each crop's face window instead of on the viewer's view."""

    faces_by_hash: dict[str, StoredFace] = field(default_factory=dict)

    def extract_from_jpegs(self, jpegs: list[bytes]) -> np.ndarray:
        windows = np.stack(
            [self.faces_by_hash[hash_bytes(jpeg)].extract_window(self.viewer.px, jpeg).pixels for jpeg in jpegs]
        )
        return run_in_padded_batches(self.network, windows, EXTRACTION_BATCH_SIZE)[:, None].astype(np.float16)
