"""Runs one pass of insightface's SCRFD detector over a region of a photo."""

import math

import cv2
import numpy as np
import onnx

from ..hardware import Device
from ..image import ImageSource
from .backend import Face
from .geometry import warp_image
from .openvino_runtime import InferenceFunction, compile_network

SCRFD_STRIDES = (8, 16, 32)
ANCHORS_PER_CELL = 2
NMS_IOU = 0.4
MAX_STATIC_SHAPE_PX = 192


class ScrfdDetector:
    def __init__(self, model: onnx.ModelProto, device: Device, min_score: float) -> None:
        self._model = model
        self._min_score = min_score
        self._device: Device = device
        self._networks: dict[tuple[int, int], InferenceFunction] = {}

    def detect_faces(
        self, photo: ImageSource, region_xyxy: np.ndarray, scale: float, pass_name: str, roll_degrees: float = 0
    ) -> list[Face]:
        """Return the faces in `region_xyxy`, highest score first, in the photo's coordinates.

        The region may extend beyond the photo. It is resized by `scale`, and rotated so that a face with
        `roll_degrees` appears upright. `pass_name` becomes each face's `detection_pass`.
        """
        cosine = math.cos(math.radians(roll_degrees))
        sine = math.sin(math.radians(roll_degrees))
        rotation = np.array([[cosine, sine], [-sine, cosine]])
        axis_order = [1, 0] if abs(sine) > abs(cosine) else [0, 1]
        view_size = (region_xyxy[2:] - region_xyxy[:2])[axis_order] * scale
        max_stride = SCRFD_STRIDES[-1]
        width, height = (max(1, math.ceil(round(length) / max_stride)) * max_stride for length in view_size)
        shift = (np.array([width, height]) - 1) / 2 - scale * rotation @ (region_xyxy[:2] + region_xyxy[2:] - 1) / 2
        view = warp_image(photo, np.column_stack([scale * rotation, shift]), (width, height))
        outputs = self._get_network(height, width)(cv2.dnn.blobFromImage(view, 1 / 128, mean=(127.5, 127.5, 127.5)))

        scores = []
        points = []
        for level, stride in enumerate(SCRFD_STRIDES):
            # Only some exports have a batch axis. With a batch of one, both layouts flatten to the same array.
            anchor_scores = outputs[level].ravel()
            anchor_indices = np.flatnonzero(anchor_scores >= self._min_score)
            if len(anchor_indices):
                rows, columns = np.divmod(anchor_indices // ANCHORS_PER_CELL, width // stride)
                corner_offsets = outputs[level + 3].reshape(-1, 2, 2)[anchor_indices] * ((-1,), (1,))
                landmark_offsets = outputs[level + 6].reshape(-1, 5, 2)[anchor_indices]
                offsets = np.concatenate([corner_offsets, landmark_offsets], axis=1)
                points.append(((offsets + np.stack([columns, rows], axis=1)[:, None]) * stride - shift) / scale)
                scores.append(anchor_scores[anchor_indices])
        faces = _merge_detections(np.concatenate(points), np.concatenate(scores), pass_name) if scores else []
        return [_rotate_to_photo(face, rotation, axis_order) for face in faces] if roll_degrees else faces

    def _get_network(self, height: int, width: int) -> InferenceFunction:
        # A static shape runs 20% faster on small inputs. For large inputs, compiling each shape costs more than that.
        shape = (height, width) if max(height, width) <= MAX_STATIC_SHAPE_PX else (-1, -1)
        if shape not in self._networks:
            self._networks[shape] = compile_network(self._model, (1, 3, *shape), self._device)
        return self._networks[shape]


def _rotate_to_photo(face: Face, rotation: np.ndarray, axis_order: list[int]) -> Face:
    """Undo the view's `rotation`. The box keeps its size and stays axis-aligned."""
    center = (face.box_xyxy[:2] + face.box_xyxy[2:]) / 2 @ rotation
    half_size = (face.box_xyxy[2:] - face.box_xyxy[:2])[axis_order] / 2
    box_xyxy = np.concatenate([center - half_size, center + half_size])
    return Face(box_xyxy, face.landmarks @ rotation, face.score, face.detection_pass)


def _merge_detections(points: np.ndarray, scores: np.ndarray, pass_name: str) -> list[Face]:
    """Apply weighted non-maximum suppression. Each detection in `points` has two box corners and five landmarks.

    Several anchors detect each face, and their score-weighted mean is more accurate than the best anchor alone.
    """
    faces = []
    while len(scores):
        best_index = scores.argmax()
        areas = (points[:, 1] - points[:, 0]).clip(1e-3).prod(axis=1)
        top_left = np.maximum(points[:, 0], points[best_index, 0])
        bottom_right = np.minimum(points[:, 1], points[best_index, 1])
        intersection_areas = (bottom_right - top_left).clip(0).prod(axis=1)
        is_same_face = intersection_areas > NMS_IOU * (areas + areas[best_index] - intersection_areas)
        is_same_face[best_index] = True
        weights = scores[is_same_face].astype(float)
        mean_points = (points[is_same_face] * weights[:, None, None]).sum(axis=0) / weights.sum()
        faces.append(Face(mean_points[:2].ravel(), mean_points[2:], float(scores[best_index]), pass_name))
        points = points[~is_same_face]
        scores = scores[~is_same_face]
    return faces
