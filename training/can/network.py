"""The two auto-encoders, the bridge networks between their age codes, and their losses."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from ...schemas.methods.can import CanVariantSettings

YOUNGER_INDEX = 0
OLDER_INDEX = 1
SIGMOID_SLOPE = 0.25  # The derivative of the sigmoid at 0.


class CoupledAutoEncoders(nn.Module):
    """Activations have the shape (2, pairs, width): younger photos, then older ones. Each side has its own weights."""

    steps: Tensor

    def __init__(self, input_width: int, settings: CanVariantSettings, seed: int) -> None:
        """Initialize both sides as the same, nearly isometric auto-encoder, so that their codes agree."""
        super().__init__()
        self.code_widths = (settings.identity, settings.age, settings.noise)
        generator = torch.Generator().manual_seed(seed)

        def create_weights(*block_widths: int, row_count: int) -> Tensor:
            blocks = [nn.init.orthogonal_(torch.empty(row_count, width), generator=generator) for width in block_widths]
            return torch.cat(blocks, dim=1).repeat(2, 1, 1)

        encoder = create_weights(*self.code_widths, row_count=input_width)
        decoder = encoder.mT * input_width / encoder[0].square().sum().clamp(min=input_width) / SIGMOID_SLOPE
        layers = {
            "encoder": encoder,
            "decoder": decoder.contiguous(),
            "bridge_in": create_weights(settings.bridge, row_count=settings.age) / SIGMOID_SLOPE,
            "bridge_out": create_weights(settings.age, row_count=settings.bridge),
            "age_reader": torch.zeros(2, settings.age, 1),
        }
        self.weights = nn.ParameterDict(layers)
        self.biases = nn.ParameterDict({name: torch.zeros(2, 1, weight.shape[2]) for name, weight in layers.items()})
        self.register_buffer("steps", torch.tensor(0))

    def compute_reconstruction_loss(self, inputs: Tensor) -> Tensor:
        codes = self._apply_layer("encoder", inputs).sigmoid()
        return _compute_squared_distance(inputs, self._apply_layer("decoder", codes))

    def compute_transfer_loss(self, inputs: Tensor, ages: Tensor, settings: CanVariantSettings) -> Tensor:
        """Return the loss of reconstructing each photo from its identity code and its partner's bridged age code.

        It includes the distances between a pair's identity codes, and between actual and bridged age codes.
        `ages` are standardized, and are used only if `settings.split_weight` is nonzero.
        """
        identity_codes, age_codes, _ = self._apply_layer("encoder", inputs).sigmoid().split(self.code_widths, dim=2)
        bridge_hidden = self._apply_layer("bridge_in", age_codes).sigmoid()
        bridged_codes = self._apply_layer("bridge_out", bridge_hidden).sigmoid().flip(0)
        reconstructions = self._apply_layer(
            "decoder", torch.cat([identity_codes, bridged_codes], dim=2), input_width=sum(self.code_widths[:2])
        )
        identity_distance = _compute_squared_distance(
            identity_codes[YOUNGER_INDEX, None], identity_codes[OLDER_INDEX, None]
        )
        loss = (
            _compute_squared_distance(age_codes, bridged_codes)
            + settings.identity_weight * identity_distance
            + _compute_squared_distance(inputs, reconstructions)
        )
        if not settings.split_weight:
            return loss
        return loss + settings.split_weight * self._compute_disentanglement_loss(identity_codes, age_codes, ages)

    def _apply_layer(self, name: str, values: Tensor, input_width: int | None = None) -> Tensor:
        """Apply the affine layer `name`, using only its first `input_width` weight rows if that is given.

        Sigmoid codes are centered on 0.5, which only shifts the biases and improves the conditioning.
        """
        values = values if name == "encoder" else values - 0.5
        return torch.baddbmm(self.biases[name], values, self.weights[name][:, :input_width])

    def _compute_disentanglement_loss(self, identity_codes: Tensor, age_codes: Tensor, ages: Tensor) -> Tensor:
        """Return the MSE of predicting `ages` from `age_codes`, plus their squared covariance with `identity_codes`."""
        centered_codes = (identity_codes - identity_codes.mean(dim=(0, 1))).flatten(0, 1) / SIGMOID_SLOPE
        squared_covariance = (ages.flatten() @ centered_codes / len(centered_codes)).square().sum()
        predicted_ages = self._apply_layer("age_reader", age_codes)[..., 0] / SIGMOID_SLOPE
        return F.mse_loss(predicted_ages, ages) + squared_covariance


def _compute_squared_distance(first: Tensor, second: Tensor) -> Tensor:
    """Return the squared difference, summed over units and sides, and averaged over pairs."""
    return (first - second).square().sum() / first.shape[1]
