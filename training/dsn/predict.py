"""Selects the shots that summarize a new video, with a trained model."""

import math
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from itertools import batched, groupby, pairwise
from pathlib import Path
from typing import TYPE_CHECKING

import av
import numpy as np

from ...datasets.faces.crop import encode_crop
from ...datasets.file_io import FileSlice
from ...datasets.hardware import Device, get_thread_count
from ...datasets.progress import track_progress
from ...datasets.summaries.frame_sampling import SAMPLING_FPS, iter_sampled_frames
from ...datasets.video.decoder import VideoDecoder, open_video
from ...schemas.errors import AgelineError
from ..model_io import load_model
from ..torch_runtime import load_weights
from .model import DsnMetadata, list_member_weights
from .shots import detect_shot_bounds, select_shots_by_sum

if TYPE_CHECKING:
    from ..features import FeatureExtractor

FRAME_ENCODER_BATCH_SIZE = 16


@dataclass(frozen=True)
class Shot:
    """A selected shot, or a run of consecutive ones. The field names are keys in the summary's JSON file."""

    start_s: float
    end_s: float
    score: float
    """The mean score of its sampled frames."""
    key_frame_s: float
    """The timestamp of its sampled frame with the highest score."""


@dataclass(frozen=True)
class VideoSummary:
    duration_s: float
    """The duration of the original video."""
    shots: list[Shot]
    scores: np.ndarray
    """The score of each sampled frame."""
    key_frames: list[bytes]
    """The key frame of each shot, as a square JPEG."""
    aspect_ratio: float


class Summarizer:
    def __init__(self, model_directory: Path, source: str | None, variant_name: str, device: Device) -> None:
        """Load the policies that were trained on `source`, by default the source with the most raw videos."""
        self.model, weights = load_model(model_directory, DsnMetadata)
        video_counts = {name: metadata.videos for name, metadata in self.model.sources.items() if metadata.raw}
        if not video_counts:
            raise AgelineError(
                "The dsn model was trained only on precomputed features. Add a tvsum or summe source of videos."
            )
        self.source = source or max(video_counts, key=video_counts.__getitem__)
        if self.source not in video_counts:
            raise AgelineError(
                f"No policy for raw videos was trained on --source {source!r}. "
                f"Available sources: {', '.join(video_counts)}."
            )
        self._variant = self.model.settings.get_variants()[variant_name]
        self._member_weights = list_member_weights(weights, self.source, variant_name)
        self._device: Device = device

    def summarize(self, video: FileSlice, summary_fraction: float) -> VideoSummary:
        """Return the shots with the highest total score that fit in `summary_fraction` of the duration of `video`."""
        jpegs, features, duration_s, aspect_ratio = self._extract_frame_features(video)
        from .features import FrameFeatures
        from .policy import SummaryPolicy, predict_frame_scores

        frames = FrameFeatures(features)
        policies = [
            load_weights(SummaryPolicy(frames, self._variant, 0, self._device), weights)
            for weights in self._member_weights
        ]
        scores = predict_frame_scores(policies, frames)
        max_frame_count = math.floor(summary_fraction * duration_s * SAMPLING_FPS)
        if not max_frame_count:
            raise AgelineError(
                f"A share of {summary_fraction:g} of {duration_s:.1f} s is shorter than the sampling interval of "
                f"{1 / SAMPLING_FPS:g} s. Increase --share."
            )
        # The limit comes from the duration, because the last sampled frame may cover less than a full interval.
        frame_fraction = (max_frame_count + 0.5) / len(frames)
        bounds = detect_shot_bounds(frames.features, self.model.settings.cut_cost, frame_fraction)
        shots = _merge_selected_shots(scores, bounds, select_shots_by_sum(scores, bounds, frame_fraction), duration_s)
        key_frames = [jpegs[round(shot.key_frame_s * SAMPLING_FPS)] for shot in shots]
        return VideoSummary(duration_s, shots, scores, key_frames, aspect_ratio)

    def _extract_frame_features(self, video: FileSlice) -> tuple[list[bytes], np.ndarray, float, float]:
        """Return the sampled frames as JPEGs, their features, the duration in seconds and the display aspect ratio.

        This thread decodes while a pool imports PyTorch and computes features. The features are computed from the
        JPEGs, like those of the frames in shards.
        """
        pool = ThreadPoolExecutor(get_thread_count(self._device))
        jpegs = []
        feature_futures = []
        try:
            with open_video(video) as container:
                decoder = VideoDecoder(container, get_thread_count("cpu"))
                extractor_future = pool.submit(self._create_extractor)

                def extract_batch(batch: list[bytes]) -> np.ndarray:
                    return extractor_future.result().extract_from_jpegs(batch)[:, 0]

                sampled_jpegs = (encode_crop(image, self.model.crop) for image in iter_sampled_frames(decoder))
                with track_progress("Reading", SAMPLING_FPS * (container.duration or 0) // av.time_base) as advance:
                    for batch in batched(sampled_jpegs, FRAME_ENCODER_BATCH_SIZE, strict=False):
                        if extractor_future.done():
                            extractor_future.result()  # Raise a loading error before the whole video is decoded.
                        jpegs += batch
                        feature_futures.append(pool.submit(extract_batch, list(batch)))
                        advance(len(batch))
            features = np.concatenate([future.result() for future in feature_futures])
            return jpegs, features, decoder.end_s, decoder.display_aspect
        finally:
            pool.shutdown(cancel_futures=True)

    def _create_extractor(self) -> FeatureExtractor:
        from .data import FrameEncoder

        settings = self.model.settings
        return FrameEncoder(settings.network, settings.input_px, self.model.crop, self._device).extractor


def _merge_selected_shots(
    scores: np.ndarray, bounds: np.ndarray, selected_mask: np.ndarray, duration_s: float
) -> list[Shot]:
    """Return a `Shot` for each run of consecutive shots in `selected_mask`."""
    shots = []
    spans_with_flags = zip(pairwise(bounds.tolist()), selected_mask, strict=True)
    for is_selected, run in groupby(spans_with_flags, key=lambda span_with_flag: span_with_flag[1]):
        if not is_selected:
            continue
        spans = [span for span, _ in run]
        start = spans[0][0]
        end = spans[-1][1]
        # A cut lies between two sampled frames. End at the earlier one, so that no frame of the next scene is included.
        if start + 2 < end < len(scores):
            end -= 1
        key_frame_index = start + int(scores[start:end].argmax())
        shots.append(
            Shot(
                start_s=start / SAMPLING_FPS,
                end_s=min(end / SAMPLING_FPS, round(duration_s, 3)),
                score=round(float(scores[start:end].mean()), 4),
                key_frame_s=key_frame_index / SAMPLING_FPS,
            )
        )
    return shots
