"""Runs a model pack's ONNX graph with PyTorch.

This provides CUDA inference with the PyTorch that training already requires. ONNX Runtime's GPU package conflicts with
its CPU package, and silently falls back to the CPU: https://github.com/deepinsight/insightface/issues/2295
"""

from collections.abc import Callable
from typing import Any

import numpy as np
import onnx
import torch
from onnx import helper, numpy_helper
from torch.nn import functional as F

from ...schemas.errors import AgelineError

TARGET_WEIGHT_RMS = 0.3  # The root mean square to which each trainable tensor is rescaled.


def _run_resize_operator(attributes: dict[str, Any], x: Any, _roi: Any, scales: Any, sizes: Any = None) -> Any:
    if sizes is None:
        return F.interpolate(x, scale_factor=scales.tolist()[2:], mode="nearest")
    return F.interpolate(x, size=sizes.tolist()[2:], mode="nearest")


def _get_window_options(attributes: dict[str, Any]) -> dict[str, Any]:
    return {"stride": attributes.get("strides", 1), "padding": attributes.get("pads", [0, 0])[:2]}


def _create_pool_operator(pooling_function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda attributes, x: pooling_function(
        x, attributes["kernel_shape"], ceil_mode=bool(attributes.get("ceil_mode")), **_get_window_options(attributes)
    )


# The operators of insightface's detectors and recognizers. Each takes the node's attributes, then its inputs.
ONNX_OPERATORS: dict[str, Callable[..., Any]] = {
    "Add": lambda _, x, y: x + y,
    "AveragePool": _create_pool_operator(F.avg_pool2d),
    "BatchNormalization": lambda attributes, x, weight, bias, mean, variance: F.batch_norm(
        x, mean, variance, weight, bias, eps=attributes.get("epsilon", 1e-5)
    ),
    "Cast": lambda attributes, x: x.long() if attributes["to"] == onnx.TensorProto.INT64 else x.float(),
    "Concat": lambda attributes, *tensors: torch.cat(tensors, attributes["axis"]),
    "Constant": lambda attributes: attributes["value"],
    "Conv": lambda attributes, x, weight, bias=None: F.conv2d(
        x,
        weight,
        bias,
        dilation=attributes.get("dilations", 1),
        groups=attributes.get("group", 1),
        **_get_window_options(attributes),
    ),
    "Flatten": lambda attributes, x: x.flatten(attributes.get("axis", 1)),
    "Gather": lambda _, x, index: x[index],
    "Gemm": lambda attributes, x, weight, bias=None: F.linear(
        x, weight if attributes.get("transB") else weight.T, bias
    ),
    "MaxPool": _create_pool_operator(F.max_pool2d),
    "Mul": lambda _, x, y: x * y,
    "PRelu": lambda _, x, slope: F.prelu(x, slope.flatten().to(x.dtype)),
    "Relu": lambda _, x: F.relu(x),
    "Reshape": lambda _, x, shape: x.reshape(shape.tolist()),
    "Resize": _run_resize_operator,
    "Shape": lambda _, x: torch.tensor(x.shape),
    "Sigmoid": lambda _, x: x.sigmoid(),
    "Slice": lambda _, x, start, end, *_axes_and_steps: x[int(start) : int(end)],
    "Transpose": lambda attributes, x: x.permute(attributes["perm"]),
    "Unsqueeze": lambda attributes, x: x.unsqueeze(attributes["axes"][0]),
}


class TorchGraph:
    """Interprets an ONNX graph whose operators are all in ONNX_OPERATORS."""

    def __init__(self, model: onnx.ModelProto, device: str) -> None:
        unsupported_operators = {node.op_type for node in model.graph.node} - ONNX_OPERATORS.keys()
        if unsupported_operators:
            raise AgelineError(
                "The face model pack uses ONNX operators that are not implemented for PyTorch: "
                f"{', '.join(sorted(unsupported_operators))}. Set AGELINE_DEVICE=cpu."
            )
        self._device = device
        self.weights = {tensor.name: self._convert_tensor(tensor) for tensor in model.graph.initializer}
        self._input_name = model.graph.input[0].name
        self._output_names = [output.name for output in model.graph.output]
        self._operations = [
            (
                ONNX_OPERATORS[node.op_type],
                {attribute.name: self._convert_attribute(attribute) for attribute in node.attribute},
                list(node.input),
                node.output[0],
            )
            for node in model.graph.node
        ]

    @torch.inference_mode()
    def run_inference(self, batch: np.ndarray) -> list[np.ndarray]:
        with torch.backends.cudnn.flags(enabled=True, deterministic=True, allow_tf32=False):
            outputs = self.compute_outputs(torch.from_numpy(batch).to(self._device), self.weights)
        return [output.cpu().numpy() for output in outputs]

    def compute_outputs(self, batch: torch.Tensor, weights: dict[str, torch.Tensor]) -> list[torch.Tensor]:
        tensors = weights | {self._input_name: batch}
        for operator, attributes, input_names, output_name in self._operations:
            tensors[output_name] = operator(attributes, *(tensors[name] if name else None for name in input_names))
        return [tensors[name] for name in self._output_names]

    def _convert_attribute(self, attribute: onnx.AttributeProto) -> Any:
        value = helper.get_attribute_value(attribute)
        return self._convert_tensor(value) if isinstance(value, onnx.TensorProto) else value

    def _convert_tensor(self, onnx_tensor: onnx.TensorProto) -> torch.Tensor:
        tensor = torch.tensor(numpy_helper.to_array(onnx_tensor))
        # Integer tensors hold shapes, which are read on the CPU.
        return tensor.to(self._device) if tensor.is_floating_point() else tensor


class TunableGraph(torch.nn.Module):
    """Maps NHWC RGB views to a recognizer's concatenated outputs. Its parameters are ordered from input to output."""

    def __init__(self, model: onnx.ModelProto, device: str) -> None:
        super().__init__()
        self._graph = TorchGraph(model, device)
        input_names = (name for node in model.graph.node if node.op_type in ("Conv", "PRelu") for name in node.input)
        weights = {name: self._graph.weights[name] for name in input_names if name in self._graph.weights}
        # With batch normalization folded in, weight magnitudes differ by a factor of 100 between layers.
        # Rescaling lets all layers use the same learning rate.
        self._scales = {
            name: float(weight.square().mean().sqrt()) / TARGET_WEIGHT_RMS + 1e-6 for name, weight in weights.items()
        }
        self.scaled = torch.nn.ParameterList(weights[name] / scale for name, scale in self._scales.items())

    def forward(self, views: torch.Tensor) -> torch.Tensor:
        tuned_weights = {
            name: parameter * scale for (name, scale), parameter in zip(self._scales.items(), self.scaled, strict=True)
        }
        batch = views.permute(0, 3, 1, 2) / 127.5 - 1
        outputs = self._graph.compute_outputs(batch, self._graph.weights | tuned_weights)
        return torch.cat([output.flatten(1) for output in outputs], dim=1)
