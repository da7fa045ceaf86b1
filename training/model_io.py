"""Saves and loads a trained model: `weights.safetensors`, and `model.json` with the settings its inputs must match."""

from pathlib import Path

import numpy as np
import safetensors.numpy
from pydantic import BaseModel, ValidationError
from safetensors import SafetensorError

from ..datasets.file_io import read_json, write_bytes, write_json
from ..schemas.build_settings import CropSettings
from ..schemas.errors import AgelineError

MODEL_FORMAT_VERSION = 1
MODEL_METADATA_FILE = "model.json"
MODEL_WEIGHTS_FILE = "weights.safetensors"

WeightArrays = dict[str, np.ndarray]


class UntrainedModelError(AgelineError):
    """The training stage ran, but the data set lacks the samples that the method needs."""


class ModelMetadata(BaseModel):
    """The fields of `model.json` that all methods share."""

    format_version: int = MODEL_FORMAT_VERSION
    crop: CropSettings

    def check_crop(self, crop_settings: CropSettings) -> None:
        """Raise `AgelineError` unless the model was trained on crops with `crop_settings`."""
        if crop_settings != self.crop:
            raise AgelineError(
                f"The model was trained on crops with {self.crop}, but the shards have {crop_settings}. "
                "Run `dvc repro`."
            )


def save_model(directory: Path, metadata: ModelMetadata, networks: dict[str, WeightArrays]) -> None:
    """Write `metadata` and the weights of `networks` to `directory`."""
    # The metadata file is deleted first and written last, so it never describes other weights.
    (directory / MODEL_METADATA_FILE).unlink(missing_ok=True)
    weights = {
        f"{network_name}/{weight_name}": array
        for network_name, arrays in networks.items()
        for weight_name, array in arrays.items()
    }
    write_bytes(directory / MODEL_WEIGHTS_FILE, safetensors.numpy.save(weights))
    write_json(directory / MODEL_METADATA_FILE, metadata.model_dump(mode="json"))


def save_untrained_marker(directory: Path, message: str) -> None:
    """Replace the model in `directory` by a `message` that names the missing data. DVC requires the output to exist."""
    write_json(directory / MODEL_METADATA_FILE, {"format_version": MODEL_FORMAT_VERSION, "missing": message})
    (directory / MODEL_WEIGHTS_FILE).unlink(missing_ok=True)


def load_model[D: ModelMetadata](directory: Path, metadata_class: type[D]) -> tuple[D, dict[str, WeightArrays]]:
    """Return the metadata of the model in `directory`, and its weights by network name.

    Raise `UntrainedModelError` for an untrained marker, and `AgelineError` for a missing, damaged or newer model.
    """
    metadata = read_json(directory / MODEL_METADATA_FILE)
    if not metadata:
        raise AgelineError(f"There is no model in {directory}. Run `dvc repro`, or `dvc pull`.")
    if metadata.get("format_version", 0) > MODEL_FORMAT_VERSION:
        raise AgelineError(
            f"The model in {directory} has format_version {metadata['format_version']}, which needs a newer Ageline."
        )
    if "missing" in metadata:
        raise UntrainedModelError(f"There is no {directory.name} model. {metadata['missing']}")
    try:
        networks: dict[str, WeightArrays] = {}
        for key, array in sorted(safetensors.numpy.load_file(directory / MODEL_WEIGHTS_FILE).items()):
            network_name, _, weight_name = key.partition("/")
            networks.setdefault(network_name, {})[weight_name] = array
        return metadata_class.model_validate(metadata), networks
    except (ValidationError, SafetensorError, FileNotFoundError) as error:
        raise AgelineError(f"The model in {directory} is damaged. Run `dvc checkout`, or `dvc repro`.") from error
