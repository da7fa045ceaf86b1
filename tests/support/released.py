"""Reads a stored workspace through released interfaces only, so that it runs on 0.4.0 and later versions."""

import contextlib
import io
import json
import tempfile
from pathlib import Path

import numpy as np
from PIL import Image

from ageline.cli.main import main
from ageline.datasets.shards.reader import ClipReader, EpochSampler, ShardReader
from ageline.datasets.shards.views import Viewer
from ageline.datasets.summaries.reader import SummaryReader
from ageline.training.dldl.predict import Predictor

from .commands import read_method_scores
from .paths import REPOSITORY_ROOT

ARCHIVE = REPOSITORY_ROOT / "tests/released/workspace-0.4.0.tar.xz"
PHOTOS = [f"data/raw/albums/{name}.jpg" for name in ("0_10", "0_30", "0_55", "5_15", "5_35", "5_60")]


def run_in_process(root, *arguments):
    """Run `ageline` with `arguments`, which must succeed, and return its standard output."""
    with contextlib.chdir(root), contextlib.redirect_stdout(io.StringIO()) as output:
        assert not main(list(map(str, arguments)))
    return output.getvalue()


def get_channel_means(pixels):
    return np.reshape(pixels, (-1, 3)).mean(axis=0).tolist()


def read_records(root):
    readers = (reader_class(root / "data/dataset") for reader_class in (ShardReader, ClipReader, SummaryReader))
    return {record["key"]: record for reader in readers for record in reader.records.to_pylist()}


def read_photos(root):
    reader = ShardReader(root / "data/dataset", splits=["train"])
    samples = [reader[index] for index in EpochSampler(len(reader), seed=0)]
    views = Viewer.whole(reader.index.crop, px=64).augmented(reader.crops[:4], np.random.default_rng(0))
    outputs = {sample["key"]: [sample["age_min"], *get_channel_means(sample["image"])] for sample in samples}
    return outputs | {"order": [sample["row"] for sample in samples], "augmented": get_channel_means(views)}


def read_clips(root):
    return {
        clip["key"]: [*clip["frames"].shape, *get_channel_means(clip["frames"]), *clip["landmarks_xy"][-1].tolist()]
        for clip in ClipReader(root / "data/dataset")
    }


def read_annotated_videos(root):
    outputs = {}
    for video in SummaryReader(root / "data/dataset"):
        content = video["frames"] if "frames" in video else video["features"]
        outputs[video["key"]] = [*content.shape, float(content.mean()), float(video["annotation"].scores.sum())]
    return outputs


def predict_ages(root):
    predictor = Predictor(str(root))
    faces = {photo: predictor.predict(str(root / photo))[0] for photo in PHOTOS}
    return {photo: [face.age, face.age_low, face.age_high, *face.box_xyxy] for photo, face in faces.items()}


def match_photos(root):
    matches = {photo: json.loads(run_in_process(root, "match", PHOTOS[0], photo, "--json")) for photo in PHOTOS[1:]}
    return {photo: [match["cosine"], match["probability"]] for photo, match in matches.items()}


def summarize_video(root):
    outputs = {}
    with tempfile.TemporaryDirectory() as directory:
        for variant in ("paper", "unsupervised", "supervised"):
            output_path = Path(directory, f"{variant}.mp4")
            run_in_process(root, "summarize", "data/raw/stories/video/0.mp4", "-o", output_path, "--variant", variant)
            outputs[variant] = json.loads(output_path.with_suffix(".json").read_text())["scores"]
    return outputs


def age_photo(root):
    """Return the change in gray level along the image's middle columns, for the fast and the exact path."""
    outputs = {}
    with tempfile.TemporaryDirectory() as directory:
        for name, options in (("fast", ()), ("exact", ("--exact",))):
            output_path = Path(directory, f"{name}.png")
            run_in_process(root, "age", PHOTOS[0], "--from", 15, "--to", 60, "-o", output_path, *options)
            with Image.open(root / PHOTOS[0]) as original, Image.open(output_path) as aged:
                difference = np.asarray(aged, float) - np.asarray(original)
            outputs[name] = difference[:, 100:140].mean(axis=(1, 2))[::8].tolist()
    return outputs


def score_saved_networks(root):
    """Return the test scores of the networks that only `evaluate` opens."""
    for method in ("dcp", "can"):
        run_in_process(root, "evaluate", method)
    return {
        "dcp": [read_method_scores(root, "dcp")["male_to_female"]["mae"]],
        "can": [read_method_scores(root, "can")["albums"]["pixels"]["map"]],
    }


OUTPUT_READERS = {
    function.__name__: function
    for function in (
        *(read_records, read_photos, read_clips, read_annotated_videos),
        *(predict_ages, match_photos, summarize_video, age_photo, score_saved_networks),
    )
}
