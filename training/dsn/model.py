"""The saved model's metadata, and the names under which its policies' weights are stored."""

from pydantic import BaseModel

from ...schemas.methods.dsn import DsnSettings
from ..model_io import ModelMetadata, WeightArrays


class DsnSourceMetadata(BaseModel):
    videos: int
    """The number of training and validation videos."""
    raw: bool
    """False for a source of precomputed features, whose policies cannot be applied to new videos."""


class DsnMetadata(ModelMetadata):
    """The content of `model.json`. The weights beside it have a policy for each source, variant and ensemble member."""

    settings: DsnSettings
    sources: dict[str, DsnSourceMetadata]


def format_dsn_member_name(source: str, variant_name: str, member_index: int) -> str:
    return f"{source}.{variant_name}.{member_index:02d}"


def list_member_weights(weights: dict[str, WeightArrays], source: str, variant_name: str) -> list[WeightArrays]:
    return [arrays for name, arrays in weights.items() if name.startswith(f"{source}.{variant_name}.")]
