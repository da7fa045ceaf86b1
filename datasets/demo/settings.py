"""The demo's settings. They are small, because the demo shows that each stage works, not how well a method can do."""

from ...schemas.build_settings import ClipSettings, FaceSettings, SplitSettings
from ...schemas.methods.aging import AgingSettings, EvaluationSettings, FastSettings, PolicySettings, SynthesisSettings
from ...schemas.methods.can import CanSettings, CanVariantSettings, DeepCanSettings
from ...schemas.methods.dcp import DcpSettings
from ...schemas.methods.dldl import DldlSettings
from ...schemas.methods.dsn import DsnSettings, DsnVariantSettings, SupervisedDsnSettings, UnsupervisedDsnSettings
from ...schemas.methods.shared_settings import ScoringSettings
from ...schemas.params import Params
from ...schemas.sources import Source

SAMPLE_CLIP_FRAMES = 50


def create_sample_params(sources: dict[str, Source]) -> Params:
    """Return the parameters of a workspace with the demo's `sources`."""
    face_settings = FaceSettings(backend="supplied")
    return Params(sources=sources).copy_with(
        faces=face_settings,
        clips=ClipSettings(frames=SAMPLE_CLIP_FRAMES),
        split=SplitSettings(val=0.15, test=0.15),
        scoring=ScoringSettings(min_groups=50),
        dldl=DldlSettings(members=2),
        dcp=DcpSettings(epochs=6, target_share=0.1, repeats=2, trials=(1.0,)),
        can=CanSettings(
            pixels=CanVariantSettings(identity=420, age=120, noise=60, bridge=100, epochs=1),
            deep=DeepCanSettings(epochs=2),
        ),
        dsn=DsnSettings(
            network=face_settings.network,
            input_px=64,
            paper=DsnVariantSettings(epochs=2),
            unsupervised=UnsupervisedDsnSettings(members=2),
            supervised=SupervisedDsnSettings(members=2),
        ),
        aging=AgingSettings(
            # Synthesis uses a different network from the one that evaluates it.
            synthesis=SynthesisSettings(
                network="resnet50.a1_in1k",
                layers=("act1", "layer1.0", "layer2.0"),
                input_px=64,
                neighbours=8,
                steps=20,
                smoothness=50,
            ),
            policy=PolicySettings(epochs=1),
            fast=FastSettings(epoch_photos=320, epochs=3),
            trial=EvaluationSettings(photos=12, inverted_frames=4),
            rivals={},
        ),
    )
