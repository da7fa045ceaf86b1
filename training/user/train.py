"""`ageline train NAME` for a plug-in method: calls its `fit` with the training and validation photos."""

import logging
from typing import Any

import numpy as np

from ...datasets.plugins import wrap_plugin_errors
from ...datasets.shards.reader import AgeLabeledReader
from ...schemas.errors import AgelineError
from ...schemas.methods.user import Settings
from ..age_method import load_method_class
from ..model_io import ModelMetadata, UntrainedModelError, WeightArrays
from ..splits import TrainValSplit, split_train_val
from ..stages import StageContext, TrainedModel

log = logging.getLogger(__name__)

WEIGHTS_KEY = "model"


class UserModelMetadata(ModelMetadata):
    settings: dict[str, Any]


class PluginRunner:
    """Calls a plug-in method, and validates what it returns."""

    def __init__(self, context: StageContext[Settings]) -> None:
        self._description = f"method {context.method}"
        with wrap_plugin_errors(self._description):
            self._method = load_method_class(context.workspace, context.method)(context.settings)

    def fit_weights(self, photos: AgeLabeledReader, split: TrainValSplit) -> WeightArrays:
        with wrap_plugin_errors(self._description):
            weights = self._method.fit(photos.select_rows(split.train), photos.select_rows(split.val))
            if not (isinstance(weights, dict) and weights):
                raise AgelineError(f"The {self._description} must return a dict of arrays from `fit`.")
            arrays = {str(name): np.array(array, order="C") for name, array in weights.items()}
        for name, array in arrays.items():
            if array.dtype.kind not in "biuf":
                raise AgelineError(f"The {self._description} returned the weight {name!r}, which is not numeric.")
        return arrays

    def predict_ages(self, weights: WeightArrays, images: np.ndarray) -> np.ndarray:
        with wrap_plugin_errors(self._description):
            ages = np.asarray(self._method.predict(weights, images), float)
        if ages.size != len(images) or not np.isfinite(ages).all():
            raise AgelineError(
                f"The {self._description} must return {len(images)} finite ages from `predict`, but returned an array "
                f"of shape {ages.shape} with {np.isfinite(ages).sum()} finite values."
            )
        return ages.ravel()


def train(context: StageContext[Settings]) -> TrainedModel:
    photos = context.open_shards(AgeLabeledReader)
    split = split_train_val(photos.records.to_pandas())
    if not split.is_usable:
        raise UntrainedModelError(
            f"It needs face photos of enough people to train and to validate on; there are {len(photos)} photos."
        )
    weights = PluginRunner(context).fit_weights(photos, split)
    log.info("%s: trained on %s faces.", context.method, f"{split.train.sum():,}")
    metadata = UserModelMetadata(crop=photos.index.crop, settings=context.settings.model_dump(mode="json"))
    return TrainedModel(metadata, {WEIGHTS_KEY: weights})
