"""The policy network, which outputs the probability of selecting each frame."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from ...datasets.hardware import Device
from ...schemas.methods.dsn import DsnVariantSettings
from ..torch_runtime import has_fast_bfloat16
from .features import FrameFeatures

WARMUP_FRAMES = 8  # The frames before each window that only initialize the RNN's hidden state.
RNN_CLASSES = {"lstm": nn.LSTM, "gru": nn.GRU}


class SummaryPolicy(nn.Module):
    """An optional bidirectional RNN and a linear layer. `ways` holds the forward and the backward RNN."""

    def __init__(self, example_frames: FrameFeatures, variant: DsnVariantSettings, seed: int, device: Device) -> None:
        """Create a policy for inputs as wide as `example_frames`.

        The weights depend only on `seed`, not on the global generator, so that threads can create policies in parallel.
        """
        super().__init__()
        self._variant = variant
        self._device = device
        input_width = self._get_inputs(example_frames).shape[1]
        rnn_class = RNN_CLASSES.get(variant.cell or "")
        self.ways = nn.ModuleList([rnn_class(input_width, variant.hidden) for _ in range(2)] if rnn_class else [])
        self.out = nn.Linear(2 * variant.hidden if rnn_class else input_width, 1)
        generator = torch.Generator().manual_seed(seed)
        for module, fan_in in ((self.ways, variant.hidden), (self.out, self.out.in_features)):
            for parameter in module.parameters():
                nn.init.uniform_(parameter, -(fan_in**-0.5), fan_in**-0.5, generator)
        self.to(device)

    def forward(self, frames: FrameFeatures, window_frames: int | None = None) -> Tensor:
        """Return a logit for each frame. With `window_frames`, the logits are approximate and take half the time."""
        activations = torch.from_numpy(self._get_inputs(frames)).to(self._device)
        if self.ways:
            forward_rnn, backward_rnn = self.ways
            use_bfloat16 = bool(window_frames and self._device == "cpu" and has_fast_bfloat16("cpu"))
            with torch.autocast("cpu", torch.bfloat16, enabled=use_bfloat16):
                inputs = activations.bfloat16() if use_bfloat16 else activations
                forward_states = _run_windowed_rnn(forward_rnn, inputs, window_frames)
                backward_states = _run_windowed_rnn(backward_rnn, inputs.flip(0), window_frames).flip(0)
                activations = torch.cat([forward_states, backward_states], dim=1).float()
        return self.out(activations)[:, 0]

    def _get_inputs(self, frames: FrameFeatures) -> np.ndarray:
        return frames.context_features if self._variant.context else frames.features


@torch.no_grad()
def predict_frame_scores(
    policies: Sequence[SummaryPolicy], frames: FrameFeatures, window_frames: int | None = None
) -> np.ndarray:
    """Return each frame's selection probability, averaged over `policies`."""
    return np.mean([policy(frames, window_frames).sigmoid().cpu().numpy() for policy in policies], axis=0, dtype=float)


def _run_windowed_rnn(rnn: nn.Module, inputs: Tensor, window_frames: int | None) -> Tensor:
    """Return the hidden state for each frame, computed on a batch of overlapping windows if `window_frames` is set.

    At batch size 1, an RNN is limited by the memory bandwidth for its weights. A batch of windows shares each load.
    """
    if not window_frames or len(inputs) <= window_frames + WARMUP_FRAMES:
        return rnn(inputs[:, None])[0][:, 0]
    window_count = math.ceil((len(inputs) - WARMUP_FRAMES) / window_frames)
    stride = math.ceil((len(inputs) - WARMUP_FRAMES) / window_count)
    padded = F.pad(inputs, (0, 0, 0, WARMUP_FRAMES + window_count * stride - len(inputs)))
    states = rnn(padded.unfold(0, WARMUP_FRAMES + stride, stride).permute(2, 0, 1))[0]
    return torch.cat([states[:WARMUP_FRAMES, 0], states[WARMUP_FRAMES:].transpose(0, 1).flatten(0, 1)])[: len(inputs)]
