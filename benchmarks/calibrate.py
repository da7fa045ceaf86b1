"""Measures a recognition network's activation ranges, for 8-bit inference, and its mean embedding of non-faces.

    python benchmarks/calibrate.py DIRECTORY_OF_DIVERSE_FACE_PHOTOS

The files for `w600k_mbf` were computed from 120 FairFace photos, which are in no evaluation set.
"""

import io
import sys
from pathlib import Path

import numpy as np
from PIL import Image

from ageline.datasets.faces.backend import load_backend
from ageline.datasets.faces.crop import crop_face
from ageline.datasets.faces.insightface_backend import (
    ACTIVATION_RANGES_DIRECTORY,
    NON_FACE_EMBEDDINGS_DIRECTORY,
    create_network_input,
)
from ageline.datasets.image import Photo
from ageline.datasets.process_settings import disable_telemetry
from ageline.schemas.build_settings import CropSettings, FaceSettings
from ageline.schemas.record import Hint


def iter_calibration_views(backend, directory):
    """Yield three views of each face in `directory`: unchanged, tightly cropped with black padding, and grayscale."""
    for path in sorted(directory.iterdir()):
        photo = Photo(path.read_bytes())
        view = crop_face(photo, backend.find_labeled_face(photo, Hint(centred=True)), CropSettings()).view
        tight_view = np.zeros_like(view)
        tight_view[24:, 12:100] = view[24:, 12:100]
        yield from (view, tight_view, view.mean(axis=2, keepdims=True).astype(np.uint8).repeat(3, axis=2))


def measure_non_face_embedding(backend, directory):
    """Return the normalized mean embedding of the detector's false positives in upside-down photos.

    Its component along the mean of real faces is removed, so that real faces score around 0.
    """
    false_positive_views = []
    for path in sorted(directory.iterdir()):
        for transposition in (Image.Transpose.ROTATE_180, Image.Transpose.FLIP_TOP_BOTTOM):
            buffer = io.BytesIO()
            Image.open(path).transpose(transposition).save(buffer, "PNG")
            photo = Photo(buffer.getvalue())
            for margin in (0, 0.25, 0.5):
                region = np.array([-margin, -margin, 1 + margin, 1 + margin]) * ([photo.width, photo.height] * 2)
                faces = backend.detector.detect_faces(photo, region, 160 / (region[2] - region[0]), "")
                false_positive_views += [crop_face(photo, face, CropSettings()).view for face in faces[:1]]
    real_mean = backend.compute_embeddings(np.stack(list(iter_calibration_views(backend, directory)))).mean(axis=0)
    direction = backend.compute_embeddings(np.stack(false_positive_views)).mean(axis=0)
    direction -= real_mean * (direction @ real_mean) / (real_mean @ real_mean)
    return direction / np.linalg.norm(direction)


def main(photo_directory):
    disable_telemetry()
    import openvino

    from ageline.datasets.faces.openvino_runtime import list_pointwise_convolutions

    backend = load_backend(FaceSettings(), Path(".cache"), "cpu")
    core = openvino.Core()
    graph = core.read_model(backend.recognizer.SerializeToString())
    graph.reshape([1, 3, 112, 112])
    convolution_inputs = [node.input_value(0) for node in list_pointwise_convolutions(graph)]
    network = core.compile_model(
        openvino.Model(convolution_inputs, graph.get_parameters()), "CPU", {"INFERENCE_PRECISION_HINT": "f32"}
    )
    channel_statistics = []
    for view in iter_calibration_views(backend, photo_directory):
        activations = network(create_network_input([view])).to_tuple()
        channel_statistics.append(
            [
                np.concatenate([reduce(activation, axis=(0, 2, 3)) for activation in activations])
                for reduce in (np.min, np.max, np.mean)
            ]
        )
    minima, maxima, means = np.array(channel_statistics).transpose(1, 0, 2)
    ACTIVATION_RANGES_DIRECTORY.mkdir(exist_ok=True)
    np.save(
        ACTIVATION_RANGES_DIRECTORY / f"{backend.network_id[:16]}.npy",
        np.float16([minima.min(axis=0), maxima.max(axis=0), means.mean(axis=0)]),
    )
    NON_FACE_EMBEDDINGS_DIRECTORY.mkdir(exist_ok=True)
    np.save(
        NON_FACE_EMBEDDINGS_DIRECTORY / f"{backend.network_id[:16]}.npy",
        np.float16(measure_non_face_embedding(backend, photo_directory)),
    )


if __name__ == "__main__":
    main(Path(sys.argv[1]))
