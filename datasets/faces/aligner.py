"""Aligns batches of photos, and stores the aligned faces in the crop cache."""

import base64
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar, Literal

import numpy as np

from ...schemas.build_settings import CropSettings, FaceSettings
from ...schemas.reasons import Rejected
from ...schemas.record import FaceMeasurements, Hint
from ..cache import CacheName, Metadata, PackedCache, create_entry_id, open_cache_directory, write_pack
from ..file_io import FileSlice
from ..hardware import Device
from ..hashing import hash_file
from ..image import Photo
from .backend import load_backend
from .crop import crop_face
from .model_pack import hash_face_models
from .quality import measure_face

# Increment after any change to decoding, detection, cropping or measuring that alters a result.
CROP_CACHE_VERSION = 1
CROP_LIBRARIES = ("PIL", "pillow_heif", "simplejpeg", "cv2", "numpy", "openvino", "torch", "timm")


@dataclass(frozen=True)
class AlignedFace:
    measurements: FaceMeasurements
    crop: FileSlice
    embedding: np.ndarray
    other_faces: tuple[AlignedFace, ...] = field(default=(), kw_only=True)
    """With `Hint.each_face`, the photo's smaller faces."""

    modality: ClassVar[Literal["faces", "clips"]] = "faces"

    def get_shard_files(self) -> dict[str, FileSlice | bytes]:
        """Return the sample's shard members, by suffix."""
        return {"jpg": self.crop}

    def get_manifest_columns(self) -> dict[str, Any]:
        return vars(self.measurements) | {"modality": self.modality}

    def list_comparison_crops(self) -> list[FileSlice]:
        """Return the crops that a duplicate of this sample must match."""
        return [self.crop]

    def list_reference_embeddings(self) -> list[np.ndarray]:
        """Return the embeddings of the reference photos that are stored with the sample."""
        return []


AlignmentResult = AlignedFace | Rejected
AlignmentJob = tuple[str, FileSlice, Hint]
"""A cache entry id, the photo's file, and the source's hint."""


@dataclass(frozen=True)
class PhotoAligner:
    settings: FaceSettings
    crop_settings: CropSettings
    cache_directory: Path
    device: Device

    def get_cache_settings(self) -> list[object]:
        """Return everything that a result depends on, other than the photo and the code."""
        calibration_files = sorted(Path(__file__).parent.glob("*/*.npy"))
        return [
            self.settings.model_dump(),
            self.crop_settings.model_dump(),
            self.device,
            hash_face_models(self.settings, self.cache_directory),
            list(map(hash_file, calibration_files)),
        ]

    def open_cache(self) -> PackedCache[AlignedFace]:
        settings = self.get_cache_settings()
        directory = open_cache_directory(
            self.cache_directory, CacheName.CROPS, settings, CROP_CACHE_VERSION, CROP_LIBRARIES
        )
        return PackedCache(directory, decode_face)

    def align_batch(self, jobs: list[AlignmentJob], directory: Path) -> None:
        """Align the photos of `jobs`, and write their outcomes to one pack in `directory`."""
        backend = load_backend(self.settings, self.cache_directory, self.device)
        crops_by_entry = {}
        embeddings = {}
        pending_views = {}
        with write_pack(directory, (entry_id for entry_id, _, _ in jobs)) as pack:
            for entry_id, file, hint in jobs:
                try:
                    photo = Photo(file.read())
                    faces = backend.find_all_faces(photo, hint) if hint.each_face else []
                    faces = faces or [backend.find_labeled_face(photo, hint)]
                    crops = [crop_face(photo, face, self.crop_settings) for face in faces]
                except Rejected as rejected:
                    pack.add_rejection(entry_id, rejected)
                    continue
                crops_by_entry[entry_id] = []
                for face_index, (face, crop) in enumerate(zip(faces, crops, strict=True)):
                    measurements = measure_face(photo, face, crop.transform, crop.view, self.crop_settings)
                    crops_by_entry[entry_id].append((measurements, pack.write_part(crop.jpeg)))
                    if face.embedding is None:
                        pending_views[entry_id, face_index] = crop.view
                    else:
                        embeddings[entry_id, face_index] = face.embedding
            if pending_views:
                pending_embeddings = backend.compute_embeddings(np.stack([*pending_views.values()]))
                embeddings.update(zip(pending_views, pending_embeddings, strict=True))
            for entry_id, stored_crops in crops_by_entry.items():
                metadata, *other_faces = (
                    encode_face(measurements, embeddings[entry_id, face_index])
                    for face_index, (measurements, _) in enumerate(stored_crops)
                )
                if other_faces:
                    metadata["other_faces"] = other_faces
                pack.add_entry(entry_id, metadata, (location for _, location in stored_crops))


def compute_alignment_job_id(file: FileSlice, hint: Hint) -> str:
    """Return the cache entry's id, which is the same for a photo under any name and in any source."""
    return create_entry_id(file, hint.landmarks_xy, hint.box_xyxy, "each_face" if hint.each_face else hint.centred)


def encode_face(measurements: FaceMeasurements, embedding: np.ndarray) -> Metadata:
    """Return a face's cache metadata, with `embedding` as base64-encoded float16."""
    encoded_embedding = base64.b64encode(embedding.astype(np.float16).tobytes()).decode()
    return {"measures": vars(measurements), "embedding": encoded_embedding}


def decode_face(metadata: Metadata, parts: list[FileSlice]) -> AlignedFace:
    """Return the face whose crop is `parts[0]`. The crops of its `other_faces` follow."""
    embedding = np.frombuffer(base64.b64decode(metadata["embedding"]), np.float16)
    other_faces = tuple(
        decode_face(other, [part]) for other, part in zip(metadata.get("other_faces", ()), parts[1:], strict=False)
    )
    return AlignedFace(FaceMeasurements(**metadata["measures"]), parts[0], embedding, other_faces=other_faces)
