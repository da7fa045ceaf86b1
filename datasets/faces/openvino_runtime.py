"""Compiles a model pack's ONNX networks: with single-threaded OpenVINO for the CPU, or with PyTorch for CUDA.

On the CPU, a recognition network's 1×1 convolutions, which take 80% of its run time, are quantized to 8-bit integers.
Each input channel has its own scale, from the activation ranges that `benchmarks/calibrate.py` measured. A network
without stored ranges is not quantized.
"""

import threading
from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np
import onnx
from onnx import numpy_helper
from openvino import opset13 as ops

from ..hardware import Device

# AVX2 adds pairs of products in 16 bits. Keeping typical values within 7 bits prevents those sums from saturating.
QUANTIZATION_LEVELS = 127
VECTOR_LANES = 8
# Workers provide the parallelism. CPU pinning would put all of them on the first core.
OPENVINO_OPTIONS = {"INFERENCE_NUM_THREADS": 1, "ENABLE_CPU_PINNING": False}

InferenceFunction = Callable[[np.ndarray], list[np.ndarray]]

_core_lock = threading.Lock()


def compile_network(
    model: onnx.ModelProto, input_shape: tuple[int, ...], device: Device, activation_ranges: np.ndarray | None = None
) -> InferenceFunction:
    """Return a function from one float32 NCHW batch of `input_shape` (-1 for a dynamic axis) to the model's outputs.

    With `activation_ranges`, the CPU runs most of the network in 8-bit integers.
    OpenVINO runs the rest in bfloat16 if the processor supports it.
    """
    if device == "cuda":
        from .torch_runtime import TorchGraph

        return TorchGraph(model, device).run_inference

    with _core_lock:
        core = _get_openvino_core()
    graph = core.read_model(_widen_groups(model).SerializeToString())
    graph.reshape(list(input_shape))
    if activation_ranges is not None:
        quantize_graph(graph, activation_ranges)
    return _create_inference_function(core, graph)


def list_pointwise_convolutions(graph: Any) -> list[Any]:
    convolutions = [node for node in graph.get_ordered_ops() if node.get_type_name() == "Convolution"]
    return [node for node in convolutions if list(node.input(1).get_shape())[2:] == [1, 1]]


def quantize_graph(graph: Any, activation_ranges: np.ndarray) -> None:
    """Quantize the 1×1 convolutions of `graph` in place.

    The rows of `activation_ranges` are the minimum, maximum and mean. Its columns are input channels, in layer order.
    """
    nodes = list_pointwise_convolutions(graph)
    end_columns = np.cumsum([node.input(0).get_shape()[1] for node in nodes])
    layer_ranges = np.split(activation_ranges.astype(np.float32), end_columns[:-1], axis=1)
    for node, (minimum, maximum, mean) in zip(nodes, layer_ranges, strict=True):
        input_scale = np.maximum(maximum - minimum, 1e-4) / QUANTIZATION_LEVELS
        weights = node.input_value(1).get_node().get_data()[:, :, 0, 0]
        weight_scale = np.abs(weights * input_scale).max(axis=1, keepdims=True) / QUANTIZATION_LEVELS + 1e-20
        quantized_weights = np.round(weights * input_scale / weight_scale)
        # The correction restores the inputs' offset, and cancels the mean rounding error of the weights.
        bias_correction = weights @ mean - (quantized_weights * weight_scale) @ ((mean - minimum) / input_scale)

        limits = (minimum, minimum + 255 * input_scale, np.zeros(1), np.full(1, 255))
        limit_nodes = (_create_channel_constant(values) for values in limits)
        weight_node = ops.convert(ops.constant(quantized_weights.astype(np.int8)[:, :, None, None]), "f32")
        consumers = (target.get_node() for target in node.output(0).get_target_inputs())
        bias_port = next(consumer for consumer in consumers if consumer.get_type_name() == "Add").input(1)
        _replace_input(node.input(0), ops.fake_quantize(node.input_value(0), *limit_nodes, 256))
        _replace_input(node.input(1), ops.multiply(weight_node, ops.constant(weight_scale[:, :, None, None])))
        _replace_input(bias_port, ops.add(bias_port.get_source_output(), _create_channel_constant(bias_correction)))


def _create_channel_constant(values: np.ndarray) -> Any:
    return ops.constant(values.astype(np.float32).reshape(1, -1, 1, 1))


def _replace_input(port: Any, node: Any) -> None:
    port.replace_source_output(node.output(0))


def _create_inference_function(core: Any, graph: Any) -> InferenceFunction:
    request = core.compile_model(graph, "CPU", OPENVINO_OPTIONS).create_infer_request()
    return lambda batch: list(request.infer(batch, share_inputs=True).to_tuple())


@cache
def _get_openvino_core() -> Any:
    """Return the process's only `openvino.Core`.

    Each Core installs a signal stack. Freeing several out of order leaves a dangling stack, and Ctrl-C then crashes.
    """
    import openvino
    from openvino import opset13 as ops

    core = openvino.Core()
    # The first inference initializes C++ tables and releases the GIL meanwhile, so two concurrent threads would
    # deadlock. Run it here, while the caller holds `_core_lock`.
    parameter = ops.parameter([1], np.float32)
    warmup_graph = openvino.Model(ops.relu(parameter), [parameter])  # pyright: ignore[reportGeneralTypeIssues]
    _create_inference_function(core, warmup_graph)(np.zeros(1, np.float32))
    return core


def _widen_groups(original_model: onnx.ModelProto) -> onnx.ModelProto:
    """Return a copy in which convolution groups of two or four channels are merged into zero-padded groups of eight.

    The outputs are the same, but the groups fill the SIMD lanes: `w600k_mbf` spends 20% of its time in one such layer.
    """
    model = onnx.ModelProto()
    model.CopyFrom(original_model)
    initializers = {tensor.name: tensor for tensor in model.graph.initializer}
    for node in model.graph.node:
        group_attribute = next((attribute for attribute in node.attribute if attribute.name == "group"), None)
        if node.op_type != "Conv" or group_attribute is None or node.input[1] not in initializers:
            continue
        weights = numpy_helper.to_array(initializers[node.input[1]])
        output_count, group_width = weights.shape[:2]
        merge_factor = VECTOR_LANES // group_width
        if group_width not in (2, 4) or group_attribute.i % merge_factor:
            continue
        wide_weights = np.zeros((output_count, merge_factor, *weights.shape[1:]), weights.dtype)
        channels = np.arange(output_count)
        wide_weights[channels, channels // (output_count // group_attribute.i) % merge_factor] = weights
        wide_weights = wide_weights.reshape(output_count, VECTOR_LANES, *weights.shape[2:])
        initializers[node.input[1]].CopyFrom(numpy_helper.from_array(wide_weights, node.input[1]))
        group_attribute.i //= merge_factor
    return model
