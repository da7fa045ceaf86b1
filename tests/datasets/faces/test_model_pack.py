"""Model pack loading and inference, compared with the insightface package."""

import hashlib
import shutil
import sys

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

from ageline.datasets.faces.crop import crop_face
from ageline.datasets.faces.insightface_backend import InsightBackend
from ageline.datasets.faces.model_pack import fetch_pack, hash_face_models
from ageline.datasets.image import Photo
from ageline.schemas.build_settings import CropSettings, FaceSettings
from ageline.schemas.errors import AgelineError
from ageline.schemas.record import Hint
from support.commands import run_command
from support.files import read_directory_files, write_files
from support.paths import TEST_MODELS_DIRECTORY, needs_real_data
from support.photos import encode_pil_image, load_astronaut_image, load_fgnet_photos

DETECTOR_PATH = TEST_MODELS_DIRECTORY / "scrfd_500m_bnkps.onnx"
RECOGNIZER_PATH = TEST_MODELS_DIRECTORY / "w600k_mbf.onnx"


@needs_real_data
def test_landmarks_and_embeddings_match_insightface(backend):
    from insightface.app import FaceAnalysis

    reference_model = FaceAnalysis(str(TEST_MODELS_DIRECTORY), providers=["CPUExecutionProvider"])
    reference_model.prepare(ctx_id=0)
    landmark_errors = []
    cosines = []
    for data in list(load_fgnet_photos().values())[::40]:
        photo = Photo(data)
        face = backend.find_labeled_face(photo, Hint())
        reference_face = reference_model.get(photo.get_pixels()[..., ::-1].copy())[0]
        eye_distance = np.linalg.norm(reference_face.kps[0] - reference_face.kps[1])
        landmark_errors.append(np.linalg.norm(face.landmarks - reference_face.kps, axis=1).mean() / eye_distance)
        cosines.append(
            backend.compute_embeddings(crop_face(photo, face, CropSettings()).view[None])[0]
            @ reference_face.normed_embedding
        )
    assert np.mean(landmark_errors) < 0.06
    assert np.mean(cosines) > 0.93


def test_output_is_independent_of_batch(backend):
    views = np.random.default_rng(0).integers(256, size=(3, 112, 112, 3), dtype=np.uint8)
    assert np.array_equal(backend.compute_embeddings(views)[2], backend.compute_embeddings(views[2:])[0])


def create_official_layout_detector():
    """Return the test detector with batch size 1 and two-dimensional outputs, as in the official insightface packs."""
    model = onnx.load(DETECTOR_PATH)
    model.graph.input[0].type.tensor_type.shape.dim[0].dim_value = 1
    output_names = [output.name for output in model.graph.output]
    del model.graph.output[:]
    for name, width in zip(output_names, np.repeat([1, 4, 10], 3).tolist(), strict=True):
        model.graph.initializer.append(numpy_helper.from_array(np.array([-1, width]), f"{name} shape"))
        model.graph.node.append(helper.make_node("Reshape", [name, f"{name} shape"], [f"{name} flat"]))
        model.graph.output.append(helper.make_tensor_value_info(f"{name} flat", onnx.TensorProto.FLOAT, [None, width]))
    return model


def create_unrelated_network(side_length):
    input_and_output = [
        [helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, [None, 3, side_length, side_length])]
        for name in "xy"
    ]
    return helper.make_model(helper.make_graph([helper.make_node("Relu", ["x"], ["y"])], "other", *input_and_output))


def test_pack_with_buffalo_l_layout_loads(backend, tmp_path):
    onnx.save(create_official_layout_detector(), tmp_path / "det_10g.onnx")
    shutil.copy(RECOGNIZER_PATH, tmp_path / "w600k_r50.onnx")
    for name, side_length in (("1k3d68", 192), ("2d106det", 192), ("genderage", 96)):
        onnx.save(create_unrelated_network(side_length), tmp_path / f"{name}.onnx")
    pack_backend = InsightBackend(sorted(tmp_path.iterdir()), FaceSettings(), "cpu")
    photo = Photo(encode_pil_image(load_astronaut_image()))
    assert pack_backend.network_id == backend.network_id
    assert np.allclose(
        pack_backend.find_labeled_face(photo, Hint()).landmarks,
        backend.find_labeled_face(photo, Hint()).landmarks,
        atol=0.5,
    )


def test_pack_is_downloaded_once_into_empty_directory(tmp_path, server, monkeypatch):
    expected_hash = hash_face_models(FaceSettings(), tmp_path)
    monkeypatch.delenv("AGELINE_FACE_MODELS")
    monkeypatch.setenv("HOME", str(tmp_path))
    (tmp_path / "face-models/buffalo_sc").mkdir(parents=True)
    with pytest.raises(AgelineError, match=r"HTTP 404.*AGELINE_FACE_MODELS"):
        fetch_pack(FaceSettings(), tmp_path)
    pack_files = {f"buffalo_sc/{name}": data for name, data in read_directory_files(TEST_MODELS_DIRECTORY).items()}
    server.routes["/buffalo_sc.zip"] = write_files(tmp_path / "pack.zip", pack_files).read_bytes()
    with pytest.raises(AgelineError, match="checksum"):
        fetch_pack(FaceSettings(pack_sha256="0" * 64), tmp_path)
    with pytest.raises(AgelineError, match=r"checksum.*57d31b56"):  # The default pack is pinned.
        fetch_pack(FaceSettings(), tmp_path)
    server.requested_paths.clear()
    settings = FaceSettings(pack_sha256=hashlib.sha256(server.routes["/buffalo_sc.zip"]).hexdigest())
    assert fetch_pack(settings, tmp_path) == fetch_pack(settings, tmp_path)
    assert len(server.requested_paths) == 1
    assert hash_face_models(FaceSettings(), tmp_path) == expected_hash


def test_invalid_model_directory_is_reported(tmp_path, monkeypatch):
    monkeypatch.setenv("AGELINE_FACE_MODELS", str(tmp_path))
    with pytest.raises(AgelineError, match=r"contains no \.onnx files"):
        fetch_pack(FaceSettings(), tmp_path)
    shutil.copy(DETECTOR_PATH, tmp_path)
    with pytest.raises(AgelineError, match="has no recognition network"):
        InsightBackend(fetch_pack(FaceSettings(), tmp_path), FaceSettings(), "cpu")
    (tmp_path / "w.onnx").write_bytes(RECOGNIZER_PATH.read_bytes()[:100000])
    with pytest.raises(AgelineError, match="is damaged"):
        InsightBackend(fetch_pack(FaceSettings(), tmp_path), FaceSettings(), "cpu")


def test_signal_is_safe_after_out_of_order_network_release(tmp_path):
    script = f"""
import onnx, signal
from ageline.datasets.faces.openvino_runtime import compile_network
first, second = (compile_network(onnx.load("{DETECTOR_PATH}"), (1, 3, 64, 64), "cpu") for _ in range(2))
del first, second
signal.signal(signal.SIGUSR1, lambda *_: print("handled"))
signal.raise_signal(signal.SIGUSR1)
"""
    assert run_command(tmp_path, sys.executable, "-c", script) == "handled\n"


def test_concurrent_first_inference_does_not_deadlock(tmp_path):
    script = f"""
import faulthandler, threading, numpy, onnx
from concurrent.futures import ThreadPoolExecutor
from ageline.datasets.faces.openvino_runtime import compile_network
faulthandler.dump_traceback_later(120, exit=True)
barrier = threading.Barrier(8)
def run_inference(_):
    network = compile_network(onnx.load("{DETECTOR_PATH}"), (1, 3, 64, 64), "cpu")
    barrier.wait()
    return len(network(numpy.zeros((1, 3, 64, 64), "float32")))
print(sum(ThreadPoolExecutor(8).map(run_inference, range(8))))
"""
    assert run_command(tmp_path, sys.executable, "-c", script) == f"{8 * 9}\n"
