"""The PyTorch runtime that is used with CUDA. It is also tested on the CPU, to cover machines without a GPU."""

import numpy as np
import onnx
import onnxruntime
import pytest
import torch

from ageline.datasets.faces.torch_runtime import TorchGraph
from support.paths import TEST_MODELS_DIRECTORY
from support.photos import load_astronaut_image

needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="no CUDA device")


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=needs_cuda)])
@pytest.mark.parametrize(("file_name", "size"), [("scrfd_500m_bnkps.onnx", (320, 192)), ("w600k_mbf.onnx", (112, 112))])
def test_torch_graph_matches_onnx_runtime(device, file_name, size):
    batch = (np.asarray(load_astronaut_image().resize(size), np.float32).transpose(2, 0, 1)[None] / 127.5 - 1).copy()
    session = onnxruntime.InferenceSession(TEST_MODELS_DIRECTORY / file_name, providers=["CPUExecutionProvider"])
    expected_outputs = session.run(None, {session.get_inputs()[0].name: batch})
    outputs = TorchGraph(onnx.load(TEST_MODELS_DIRECTORY / file_name), device).run_inference(batch)
    for output, expected_output in zip(outputs, expected_outputs, strict=True):
        assert np.allclose(output, expected_output, atol=1e-3)
