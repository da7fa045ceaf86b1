"""Tests each kind of backbone, both frozen and fine-tuned."""

import numpy as np
import pytest
import torch

from ageline.datasets.faces.crop import encode_crop
from ageline.schemas.build_settings import CropSettings, FaceSettings
from ageline.schemas.errors import AgelineError
from ageline.schemas.methods.shared_settings import NetworkTrainingSettings
from ageline.training.backbone import Backbone
from ageline.training.network import AgeNetwork
from support.photos import load_astronaut_image

CROP_SETTINGS = CropSettings()
FEATURE_LAYERS = ((0.3, 0), (0.6, 2), (1.0, 3))


def create_backbone(settings, cache_directory):
    return Backbone(settings, FaceSettings(), CROP_SETTINGS, cache_directory, "cpu")


@pytest.mark.parametrize("network_name", ["face", "resnet18.a1_in1k"])
def test_fine_tuning_starts_from_frozen_features_and_updates_top_layers(tmp_path, network_name):
    settings = NetworkTrainingSettings(network=network_name, input_px=64, layers=FEATURE_LAYERS, tuned_share=0.25)
    backbone = create_backbone(settings, tmp_path)
    jpeg = encode_crop(np.asarray(load_astronaut_image().resize((224, 224))), CROP_SETTINGS)
    frozen_features = backbone.extractor.extract_from_jpegs([jpeg])[0]
    views = torch.from_numpy(backbone.viewer.decode_views_with_flips([jpeg])[0])
    network = AgeNetwork(backbone.create_module(), frozen_features.shape[1], 3, settings)
    with torch.no_grad():
        assert np.abs(network.backbone(views).numpy() - frozen_features).mean() < 0.03 * np.abs(frozen_features).mean()
    network.train()(views)[1].sum().backward()
    has_gradient = [weight.grad is not None and bool(weight.grad.any()) for weight in network.backbone.parameters()]
    assert has_gradient == sorted(has_gradient)
    assert np.mean(has_gradient) == pytest.approx(0.25, abs=0.02)


def test_unknown_network_is_reported(tmp_path):
    with pytest.raises(AgelineError, match="resnet81"):
        create_backbone(NetworkTrainingSettings(network="resnet81"), tmp_path)
