"""The face backend for an insightface model pack: SCRFD detects faces, and ArcFace computes embeddings.

The networks run without the insightface package, which needs a display library, ignores thread limits, and runs
every model on every face. Tests compare this backend's results with that package's.
"""

import threading
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING

import cv2
import numpy as np
import onnx
from google.protobuf.message import DecodeError

from ...schemas.build_settings import FaceSettings, LayerPoolingSpecs
from ...schemas.errors import AgelineError
from ..hardware import Device
from ..hashing import hash_file
from .backend import FACE_BATCH_SIZES, compute_pooling_window, get_block_at_depth, run_in_padded_batches
from .detector import ScrfdDetector
from .geometry import STANDARD_VIEW_PX
from .locator import FaceLocator
from .openvino_runtime import InferenceFunction, compile_network

if TYPE_CHECKING:
    import torch

ACTIVATION_RANGES_DIRECTORY = Path(__file__).with_name("ranges")
NON_FACE_EMBEDDINGS_DIRECTORY = Path(__file__).with_name("non_face")


class InsightBackend(FaceLocator):
    recognizes_identity = True

    def __init__(self, model_paths: list[Path], settings: FaceSettings, device: Device) -> None:
        _, detector_model = _find_onnx_model(model_paths, _is_detector, description="detector with landmarks")
        recognizer_path, self.recognizer = _find_onnx_model(
            model_paths, _is_recognizer, description="recognition network"
        )
        self.network_id = hash_file(recognizer_path)
        self.detector = ScrfdDetector(detector_model, device, settings.min_score)
        super().__init__(self.detector, settings, self._load_calibration(NON_FACE_EMBEDDINGS_DIRECTORY))
        self._device: Device = device
        self._input_shape = (FACE_BATCH_SIZES[device], 3, STANDARD_VIEW_PX, STANDARD_VIEW_PX)
        self._thread_local = threading.local()

    def compute_embeddings(self, views: np.ndarray) -> np.ndarray:
        if not hasattr(self._thread_local, "embedding_network"):
            activation_ranges = self._load_calibration(ACTIVATION_RANGES_DIRECTORY)
            self._thread_local.embedding_network = compile_network(
                self.recognizer, self._input_shape, self._device, activation_ranges
            )
        embeddings = self._run_network(self._thread_local.embedding_network, views)
        return embeddings / np.linalg.norm(embeddings, axis=1, keepdims=True)

    def compute_raw_embeddings(self, views: np.ndarray) -> np.ndarray:
        if not hasattr(self._thread_local, "raw_network"):
            self._thread_local.raw_network = compile_network(self.recognizer, self._input_shape, self._device)
        return self._run_network(self._thread_local.raw_network, views)

    def extract_features(self, views: np.ndarray, layers: LayerPoolingSpecs) -> np.ndarray:
        networks = vars(self._thread_local).setdefault("feature_networks", {})
        if layers not in networks:
            networks[layers] = compile_network(
                _add_pooled_outputs(self.recognizer, layers), self._input_shape, self._device
            )
        return self._run_network(networks[layers], views)

    def create_feature_module(self, layers: LayerPoolingSpecs) -> torch.nn.Module:
        from .torch_runtime import TunableGraph

        return TunableGraph(_add_pooled_outputs(self.recognizer, layers), self._device)

    def _load_calibration(self, directory: Path) -> np.ndarray | None:
        """Return the array that `benchmarks/calibrate.py` wrote to `directory` for this recognizer, or None."""
        path = directory / f"{self.network_id[:16]}.npy"
        return np.load(path) if path.is_file() else None

    def _run_network(self, network: InferenceFunction, views: np.ndarray) -> np.ndarray:
        def run_batch(batch: np.ndarray) -> np.ndarray:
            outputs = network(create_network_input(list(batch)))
            return np.concatenate([output.reshape(len(batch), -1) for output in outputs], axis=1)

        return run_in_padded_batches(run_batch, views, FACE_BATCH_SIZES[self._device])


def create_network_input(views: list[np.ndarray]) -> np.ndarray:
    """Return `views` as a float32 NCHW batch with values from -1 to 1."""
    return cv2.dnn.blobFromImages(views, 1 / 127.5, mean=(127.5, 127.5, 127.5))


def _find_onnx_model(
    model_paths: list[Path], is_match: Callable[[onnx.GraphProto], bool], description: str
) -> tuple[Path, onnx.ModelProto]:
    """Return the first path and model whose graph satisfies `is_match`. File names differ between packs."""
    for path in model_paths:
        try:
            model = onnx.load(path)
        except DecodeError as error:
            raise AgelineError(f"{path} is damaged. Delete it, and download the model pack again.") from error
        if model.graph.input and is_match(model.graph):
            return path, model
    raise AgelineError(f"The face model pack in {model_paths[0].parent} has no {description}.")


def _is_detector(graph: onnx.GraphProto) -> bool:
    return len(graph.output) == 9  # Scores, boxes and landmarks for each of three strides.


def _is_recognizer(graph: onnx.GraphProto) -> bool:
    input_size = [dimension.dim_value for dimension in graph.input[0].type.tensor_type.shape.dim[2:]]
    return input_size == [STANDARD_VIEW_PX, STANDARD_VIEW_PX] and len(graph.output) == 1


def _add_pooled_outputs(recognizer: onnx.ModelProto, layers: LayerPoolingSpecs) -> onnx.ModelProto:
    """Return a copy of `recognizer` that outputs the pooled residual blocks of `layers`, and ends at the deepest."""
    model = onnx.shape_inference.infer_shapes(recognizer)
    map_sizes = {value.name: value.type.tensor_type.shape.dim[-1].dim_value for value in model.graph.value_info}
    block_indices = [index for index, node in enumerate(model.graph.node) if node.op_type == "Add"]
    del model.graph.output[:]
    del model.graph.node[get_block_at_depth(block_indices, max(layers)[0]) + 1 :]
    for layer_index, (depth, grid_size) in enumerate(layers):
        input_name = model.graph.node[get_block_at_depth(block_indices, depth)].output[0]
        output_name = f"pooled {layer_index}"
        operator = "AveragePool" if grid_size else "MaxPool"
        kernel_size, stride = compute_pooling_window(map_sizes[input_name], grid_size)
        model.graph.node.append(
            onnx.helper.make_node(
                operator, [input_name], [output_name], kernel_shape=[kernel_size] * 2, strides=[stride] * 2
            )
        )
        model.graph.output.append(onnx.helper.make_tensor_value_info(output_name, onnx.TensorProto.FLOAT, None))
    return model
