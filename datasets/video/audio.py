"""Reads an audio stream sequentially, aligned with the timestamps of the video's frames."""

from collections.abc import Iterator
from typing import Any

import av
import numpy as np

from .decoder import DISCONTINUITY_THRESHOLD_S, MAX_FRAME_GAP_S

AUDIO_SAMPLE_RATE = 48_000
MIN_AUDIO_GAP_S = 0.05  # A shorter gap is caused by the container's timestamp rounding.


class AudioReader:
    """Reads `stream` as stereo at AUDIO_SAMPLE_RATE. Missing or corrupt audio is read as silence.

    `time_origins_s` is the result of `VideoDecoder.read_time_origins_s`.
    """

    def __init__(self, stream: Any, time_origins_s: list[float]) -> None:
        self._blocks = _iter_audio_blocks(stream, time_origins_s)
        self._block = next(self._blocks, None)

    @property
    def next_block_end(self) -> int | None:
        """The sample index at which the next decoded block ends, or None after the last block."""
        if not self._block:
            return None
        block_start, block_samples = self._block
        return block_start + block_samples.shape[1]

    def read_samples(self, start: int, end: int) -> np.ndarray:
        """Return the samples from index `start` up to `end`, with shape (2, end - start).

        `start` must not be less than the previous call's `end`.
        """
        samples = np.zeros((2, end - start), np.float32)
        while self._block:
            block_start, block_samples = self._block
            block_end = block_start + block_samples.shape[1]
            overlap_start = max(block_start, start)
            overlap_end = min(block_end, end)
            if overlap_start < overlap_end:
                overlap_samples = block_samples[:, overlap_start - block_start : overlap_end - block_start]
                samples[:, overlap_start - start : overlap_end - start] = overlap_samples
            if block_end > end:
                break
            self._block = next(self._blocks, None)
        return samples


def _iter_audio_blocks(stream: Any, time_origins_s: list[float]) -> Iterator[tuple[int, np.ndarray]]:
    """Yield the index of each resampled block's first sample, and the block's samples."""
    origin_s, *remaining_origins_s = time_origins_s
    resampler = av.AudioResampler()
    resampler_format = None
    sample_index = None
    previous_time_s = None
    for frame in _decode_audio_frames(stream):
        frame_format = (frame.format.name, frame.layout.name, frame.sample_rate)
        if frame_format != resampler_format:
            resampler = av.AudioResampler("fltp", "stereo", AUDIO_SAMPLE_RATE)
            resampler_format = frame_format
        time_s = next(value for value in (frame.time, previous_time_s, origin_s) if value is not None)
        if (
            remaining_origins_s
            and previous_time_s is not None
            and not -MAX_FRAME_GAP_S <= time_s - previous_time_s <= DISCONTINUITY_THRESHOLD_S
        ):
            origin_s = remaining_origins_s.pop(0)
        previous_time_s = time_s
        timestamp_index = round((time_s - origin_s) * AUDIO_SAMPLE_RATE)
        if sample_index is None or timestamp_index > sample_index + MIN_AUDIO_GAP_S * AUDIO_SAMPLE_RATE:
            sample_index = timestamp_index
        for block in resampler.resample(frame):
            yield sample_index, block.to_ndarray()
            sample_index += block.samples


def _decode_audio_frames(stream: Any) -> Iterator[Any]:
    """Yield the frames of `stream`, skipping the packets that cannot be decoded."""
    packets = stream.container.demux(stream)
    while True:
        try:
            yield from next(packets).decode()
        except av.FFmpegError:
            continue
        except StopIteration:
            return
