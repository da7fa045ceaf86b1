"""Searches a photo for faces over several scales and orientations, and selects the face that a label refers to."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from ...schemas.build_settings import MIN_LUMINANCE, FaceSettings
from ...schemas.reasons import Reason, Rejected
from ...schemas.record import Hint
from ..image import ImageSource
from .backend import Face, compute_box_overlap, compute_box_size
from .detector import ScrfdDetector
from .geometry import (
    LANDMARK_TEMPLATE,
    STANDARD_VIEW_PX,
    estimate_face_box,
    estimate_similarity_transform,
    get_roll_degrees,
    order_landmarks,
    warp_image,
)
from .quality import measure_luminance

# These sizes are in the detector's input. If a face reaches MIN_RELIABLE_FACE_PX, every prominent secondary face is
# large enough to be detected in the same pass.
MIN_RELIABLE_FACE_PX = 48
TRACKING_FACE_PX = 40
REFINEMENT_FACE_PX = 104
REFINEMENT_VIEW_PX = 192

PADDED_IMAGE_FRACTIONS = (0.75, 0.5)  # The fraction of the detector's input width that the photo fills.
SAME_FACE_OVERLAP = 0.5
CONFIDENT_DETECTION_SCORE = 0.65  # A small detection that refinement does not confirm is kept only from this score.
MAX_DETECTIONS = 1000

# The detector also responds to rotated faces, with wrong landmarks, and to animals and objects. Those detections score
# below UPRIGHT_SCORE, or have a roll above MAX_ROLL_DEGREES.
UPRIGHT_SCORE = 0.86
MAX_ROLL_DEGREES = 25

# A confidence is the detection score minus the cosine between the face's embedding and the non-face embedding.
UPRIGHT_CONFIDENCE = 0.58
MIN_CONFIDENCE = 0.42
MAX_NON_FACE_COSINE = 0.2
MIN_CONFIDENCE_GAIN = 0.1  # The margin by which a rotated detection must exceed the upright one.
SEARCH_ROTATIONS_DEGREES = (180, 90, -90)

DetectionPass = tuple[np.ndarray, float, str]
"""A region as an xyxy box, its scale, and the name of the pass."""


class FaceLocator(ABC):
    """Implements the detection methods of `FaceBackend`.

    If `non_face_embedding` is None, every detection below UPRIGHT_SCORE is tried in all four orientations.
    """

    def __init__(self, detector: ScrfdDetector, settings: FaceSettings, non_face_embedding: np.ndarray | None) -> None:
        self._detector = detector
        self._settings = settings
        self._non_face_embedding = non_face_embedding
        # Below this size relative to the largest face, a face cannot reach `rival_share` even after refinement.
        self._min_size_ratio = 0.8 * settings.rival_share

    @abstractmethod
    def compute_embeddings(self, views: np.ndarray) -> np.ndarray: ...

    def find_labeled_face(self, photo: ImageSource, hint: Hint) -> Face:
        if hint.landmarks_xy or hint.box_xyxy:
            return self._find_hinted_face(photo, hint)
        faces = self._search_faces(photo, exhaustive=False, min_size_ratio=0 if hint.centred else self._min_size_ratio)
        if hint.centred:
            center = np.array([photo.width, photo.height]) / 2
            central_faces = [
                face for face in faces if np.all((face.box_xyxy[:2] < center) & (center < face.box_xyxy[2:]))
            ]
            faces = central_faces[:1] or faces
        if not faces:
            raise Rejected(Reason.NO_FACE, "no human face was detected at any scale or orientation")
        return self._require_single_face(faces)

    def track_face(self, frame: ImageSource, expected: Face) -> Face:
        """Return the face near `expected`. Its size is known, so one pass detects it and any secondary face."""
        frame_size = np.array([frame.width, frame.height], dtype=float)
        face_px = max(expected.size_px, 1)
        scale = min(self._settings.detect_px) / frame_size.max()
        if face_px * scale < MIN_RELIABLE_FACE_PX:
            scale = min(TRACKING_FACE_PX / face_px, max(self._settings.detect_px) / frame_size.max())
        faces: list[Face] = []
        detection_pass = (np.array([0, 0, *frame_size]), scale, "followed")
        roll_degrees = _round_to_quarter_turn(expected.roll_degrees)
        self._add_faces(faces, frame, detection_pass, roll_degrees, self._min_size_ratio * face_px, verify=False)
        if _find_overlapping_face(faces, expected.box_xyxy):
            return self._require_single_face(faces)
        return self.find_labeled_face(frame, Hint())

    def find_all_faces(self, photo: ImageSource, hint: Hint) -> list[Face]:
        return self._search_faces(photo, exhaustive=True)

    def refine_detection(
        self, photo: ImageSource, box_xyxy: np.ndarray, pass_name: str, roll_degrees: float = 0
    ) -> Face | None:
        """Return the face in `box_xyxy`, detected at the scale that gives the most accurate landmarks, or None."""
        scale = REFINEMENT_FACE_PX / max(compute_box_size(box_xyxy), 1)
        region_xyxy = _create_square_box((box_xyxy[:2] + box_xyxy[2:]) / 2, REFINEMENT_VIEW_PX / scale)
        faces = self._detector.detect_faces(photo, region_xyxy, scale, pass_name, roll_degrees)
        return _find_overlapping_face(faces, box_xyxy)

    def _require_single_face(self, faces: list[Face]) -> Face:
        """Return the first of `faces`, which are sorted largest first. Raise `Rejected` if another is prominent."""
        prominent_count = sum(face.size_px >= self._settings.rival_share * faces[0].size_px for face in faces)
        if prominent_count > 1:
            raise Rejected(
                Reason.SEVERAL_FACES,
                f"{prominent_count} faces have at least faces.rival_share={self._settings.rival_share:g} of the "
                "largest face's size; supply landmarks or a box to select one",
            )
        return faces[0]

    def _find_hinted_face(self, photo: ImageSource, hint: Hint) -> Face:
        """Return the detection that overlaps the landmarks or box of `hint`.

        The hint only selects the face: landmark conventions differ between sources, and crops must be consistent.
        """
        if hint.landmarks_xy:
            landmarks = order_landmarks(hint.landmarks_xy)
            box_xyxy = estimate_face_box(landmarks)
            roll_degrees = _round_to_quarter_turn(get_roll_degrees(landmarks))
            face = self.refine_detection(photo, box_xyxy, "marked", roll_degrees)
        else:
            box_xyxy = np.array(hint.box_xyxy)
            face = self.refine_detection(photo, box_xyxy, "marked")
            if face is not None:
                face = self._verify_detection(photo, face)
        if face is None:
            face = _find_overlapping_face(self._search_faces(photo, exhaustive=True), box_xyxy)
        if face is None:
            raise Rejected(
                Reason.NO_FACE,
                "no face was detected at the source's landmarks or box; "
                "their coordinates must refer to the photo after EXIF rotation",
            )
        return face

    def _search_faces(self, photo: ImageSource, exhaustive: bool, min_size_ratio: float = 0) -> list[Face]:
        """Return the faces in `photo`, largest first.

        Unless `exhaustive`, the search stops at a scale that detects the largest face's prominent secondary faces.
        """
        sizes_px = sorted(self._settings.detect_px)
        faces = self._search_orientation(photo, exhaustive, min_size_ratio, 0, sizes_px)
        if faces:
            roll_degrees = _round_to_quarter_turn(faces[0].roll_degrees)
        else:
            roll_degrees = self._find_orientation(photo, sizes_px[:2])
        if roll_degrees:  # The photo is stored rotated, so the upright search has missed faces.
            rotated_faces = self._search_orientation(photo, exhaustive, min_size_ratio, roll_degrees, sizes_px)
            faces = rotated_faces + [face for face in faces if not _find_overlapping_face(rotated_faces, face.box_xyxy)]
            faces.sort(key=lambda face: -face.size_px)
        return faces

    def _find_orientation(self, photo: ImageSource, sizes_px: list[int]) -> int:
        """Return the first of SEARCH_ROTATIONS_DEGREES that gives a confident detection, or 0."""
        for roll_degrees in SEARCH_ROTATIONS_DEGREES:
            faces = self._search_orientation(
                photo, exhaustive=False, min_size_ratio=0, roll_degrees=roll_degrees, sizes_px=sizes_px
            )
            if any(
                face.score >= CONFIDENT_DETECTION_SCORE and self._get_confidence(face) >= UPRIGHT_CONFIDENCE
                for face in faces
            ):
                return roll_degrees
        return 0

    def _search_orientation(
        self, photo: ImageSource, exhaustive: bool, min_size_ratio: float, roll_degrees: int, sizes_px: list[int]
    ) -> list[Face]:
        faces: list[Face] = []
        for region_xyxy, scale, pass_name in self._iter_detection_passes(photo, faces, sizes_px):
            largest_face_px = 0 if exhaustive or not faces else faces[0].size_px
            if largest_face_px:
                scale = min(scale, (MIN_RELIABLE_FACE_PX + 1) / largest_face_px)
            min_face_px = min_size_ratio * largest_face_px
            self._add_faces(faces, photo, (region_xyxy, scale, pass_name), roll_degrees, min_face_px)
            if faces and not exhaustive and faces[0].size_px * scale >= MIN_RELIABLE_FACE_PX:
                break
        return faces

    def _add_faces(
        self,
        faces: list[Face],
        photo: ImageSource,
        detection_pass: DetectionPass,
        roll_degrees: int,
        min_face_px: float,
        verify: bool = True,
    ) -> None:
        """Run `detection_pass`, append its new detections to `faces`, and sort `faces` largest first."""
        region_xyxy, scale, pass_name = detection_pass
        for face in self._detector.detect_faces(photo, region_xyxy, scale, pass_name, roll_degrees)[:MAX_DETECTIONS]:
            if face.size_px < min_face_px or _find_overlapping_face(faces, face.box_xyxy):
                continue
            if face.size_px * scale < MIN_RELIABLE_FACE_PX:
                refined_face = self.refine_detection(photo, face.box_xyxy, f"{pass_name}+close", roll_degrees)
                if not refined_face and face.score < CONFIDENT_DETECTION_SCORE:
                    continue
                face = refined_face or face
            verified_face = self._verify_detection(photo, face, roll_degrees) if verify else face
            if verified_face:
                faces.append(verified_face)
        faces.sort(key=lambda face: -face.size_px)

    def _verify_detection(self, photo: ImageSource, face: Face, view_roll_degrees: float = 0) -> Face | None:
        """Return the detection in its best orientation, or None if it is not a human face in any orientation."""
        face = self._redetect_upright(photo, face, view_roll_degrees)
        if face.score >= UPRIGHT_SCORE:
            return face
        face = self._add_embedding(photo, face)
        if self._non_face_embedding is not None and self._get_confidence(face) >= UPRIGHT_CONFIDENCE:
            return face
        required_confidence = self._get_confidence(face) + MIN_CONFIDENCE_GAIN
        for rotation_degrees in SEARCH_ROTATIONS_DEGREES:
            roll_degrees = face.roll_degrees + rotation_degrees
            rotated_face = self.refine_detection(photo, face.box_xyxy, f"{face.detection_pass}+rotated", roll_degrees)
            if rotated_face:
                rotated_face = self._add_embedding(photo, self._redetect_upright(photo, rotated_face, roll_degrees))
                if self._get_confidence(rotated_face) >= max(required_confidence, UPRIGHT_CONFIDENCE):
                    return rotated_face
        confidence = self._get_confidence(face)
        if confidence >= MIN_CONFIDENCE or face.score - confidence <= MAX_NON_FACE_COSINE:
            return face
        # An underexposed face also resembles a non-face. Keep it, so that the quality rules reject it as underexposed.
        return face if measure_luminance(_extract_view(photo, face)) < MIN_LUMINANCE else None

    def _redetect_upright(self, photo: ImageSource, face: Face, view_roll_degrees: float) -> Face:
        """Detect again in a view that undoes the face's roll: landmarks are accurate only up to MAX_ROLL_DEGREES."""
        for _ in range(2):
            if abs((face.roll_degrees - view_roll_degrees + 180) % 360 - 180) <= MAX_ROLL_DEGREES:
                break
            view_roll_degrees = face.roll_degrees
            pass_name = face.detection_pass.removesuffix("+rotated") + "+rotated"
            face = self.refine_detection(photo, face.box_xyxy, pass_name, view_roll_degrees) or face
        return face

    def _add_embedding(self, photo: ImageSource, face: Face) -> Face:
        return replace(face, embedding=self.compute_embeddings(_extract_view(photo, face)[None])[0])

    def _get_confidence(self, face: Face) -> float:
        if face.embedding is None or self._non_face_embedding is None:
            return face.score
        return face.score - float(face.embedding @ self._non_face_embedding)

    def _iter_detection_passes(
        self, photo: ImageSource, detected_faces: list[Face], sizes_px: list[int]
    ) -> Iterator[DetectionPass]:
        """Yield passes from coarse to fine. The caller appends to `detected_faces` between passes."""
        photo_size = np.array([photo.width, photo.height], dtype=float)
        first_size_px, *larger_sizes_px = sizes_px
        long_side_px = float(photo_size.max())
        yield _create_square_box(photo_size / 2, long_side_px), first_size_px / long_side_px, str(first_size_px)
        # The detector misses faces that fill the image: https://github.com/deepinsight/insightface/issues/2782
        for fraction in PADDED_IMAGE_FRACTIONS:
            if not detected_faces:
                region_xyxy = _create_square_box(photo_size / 2, long_side_px / fraction)
                yield region_xyxy, first_size_px * fraction / long_side_px, f"{first_size_px} padded"
        previous_size_px = first_size_px
        for size_px in larger_sizes_px:
            if previous_size_px < long_side_px:
                yield np.array([0, 0, *photo_size]), min(size_px / long_side_px, 1.0), str(size_px)
            previous_size_px = size_px


def _create_square_box(center: np.ndarray, side_px: float) -> np.ndarray:
    return np.concatenate([center - side_px / 2, center + side_px / 2])


def _extract_view(photo: ImageSource, face: Face) -> np.ndarray:
    photo_to_view = estimate_similarity_transform(face.landmarks, LANDMARK_TEMPLATE)
    return warp_image(photo, photo_to_view, (STANDARD_VIEW_PX, STANDARD_VIEW_PX))


def _round_to_quarter_turn(roll_degrees: float) -> int:
    return 90 * round(roll_degrees / 90)


def _find_overlapping_face(faces: list[Face], box_xyxy: np.ndarray) -> Face | None:
    """Return the face closest in size to `box_xyxy` among those that overlap it by more than SAME_FACE_OVERLAP."""
    matches = [face for face in faces if compute_box_overlap(face.box_xyxy, box_xyxy) > SAME_FACE_OVERLAP]
    return min(matches, key=lambda face: abs(face.size_px - compute_box_size(box_xyxy)), default=None)
