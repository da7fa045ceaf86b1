"""Checks the repository's data set with insightface's own code: landmark error on FG-NET, and leakage between splits.

python benchmarks/accuracy.py     (after `dvc repro`)
"""

import os
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import stock
from measure import REPOSITORY_ROOT, fetch_pack_directory

from ageline.datasets.faces.backend import load_backend
from ageline.datasets.faces.crop import decode_standard_view
from ageline.datasets.hardware import count_usable_cores
from ageline.datasets.image import Photo
from ageline.datasets.shards.reader import ShardReader
from ageline.datasets.sources.collect import collect_inputs
from ageline.datasets.storage.location import open_source_files
from ageline.schemas.params import load_params
from ageline.schemas.reasons import Reason, Rejected
from ageline.schemas.record import Hint
from ageline.schemas.workspace import Workspace


def print_landmark_errors(workspace, params, face_analysis):
    backend = load_backend(params.faces, workspace.cache_directory, "cpu")
    source = params.sources["fgnet"]

    def detect_baseline_landmarks(photo, _hint):
        face = stock.get_largest_face(face_analysis.get(photo.get_pixels()[..., ::-1].copy()))
        if face is None:
            raise Rejected(Reason.NO_FACE, "insightface detected no face")
        return face.kps

    detectors = {
        "Ageline, with the annotated landmarks as a hint": (
            lambda photo, hint: backend.find_labeled_face(photo, hint).landmarks
        ),
        "Ageline, without a hint": lambda photo, _: backend.find_labeled_face(photo, Hint()).landmarks,
        "insightface": detect_baseline_landmarks,
    }
    records = collect_inputs("fgnet", source, open_source_files(source.path, workspace), workspace).photos
    for name, detect_landmarks in detectors.items():
        errors = []
        for record in records:
            expected = np.reshape(record.hint.landmarks_xy, (5, 2))
            try:
                detected = detect_landmarks(Photo(record.blob.read()), record.hint)
            except Rejected:
                continue
            interocular_distance = np.linalg.norm(expected[0] - expected[1])
            errors.append(np.linalg.norm(detected - expected, axis=1).mean() / interocular_distance)
        missed_count = len(records) - len(errors)
        print(f"{name}: mean error {np.mean(errors):.4f} of the interocular distance, {missed_count} faces missed")


def print_split_leakage(workspace, face_analysis):
    def compute_embeddings(split):
        reader = ShardReader(workspace.dataset_directory, [split])
        recognizer = face_analysis.models["recognition"]
        with ThreadPoolExecutor(count_usable_cores()) as pool:
            views = (decode_standard_view(crop.read(), reader.index.crop)[..., ::-1].copy() for crop in reader.crops)
            embeddings = np.concatenate(list(pool.map(recognizer.get_feat, views)))
        return embeddings / np.linalg.norm(embeddings, axis=1, keepdims=True)

    max_cosines = (compute_embeddings("test") @ compute_embeddings("train").T).max(axis=1)
    print(
        f"With insightface's embeddings, {(max_cosines > 0.7).sum()} of {len(max_cosines):,} test faces "
        "have a cosine above 0.7 with a training face"
    )
    print(f"The highest cosine is {max_cosines.max():.3f}")


def main():
    os.environ.update(stock.SINGLE_THREAD_ENVIRONMENT)
    workspace = Workspace(REPOSITORY_ROOT)
    face_analysis = stock.create_face_analysis(fetch_pack_directory())
    print_landmark_errors(workspace, load_params(workspace.params_path), face_analysis)
    print_split_leakage(workspace, face_analysis)


if __name__ == "__main__":
    main()
