"""Encodes the videos that commands write for the user: H.264, with audio that is copied or transcoded to AAC."""

import io
import math
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, suppress
from fractions import Fraction
from pathlib import Path
from typing import Any

import av
import numpy as np
from av.video.frame import PictureType
from av.video.reformatter import VideoReformatter

from ...schemas.reasons import Reason, Rejected
from ..file_io import FileSlice
from .audio import AUDIO_SAMPLE_RATE, AudioReader
from .decoder import DecodedFrame, VideoDecoder, open_video

CONTAINER_FORMATS = {".mp4": "mp4", ".m4v": "mp4", ".mov": "mov", ".mkv": "matroska"}
COLOR_TAGS = ("colorspace", "color_range", "color_primaries", "color_trc")
FULL_COLOR_RANGE = 2  # FFmpeg's AVCOL_RANGE_JPEG.

# Codec name prefixes, by container format. FFmpeg can mux more codecs into MP4 than players support.
PLAYABLE_AUDIO_CODECS = {
    "mp4": ("aac", "mp3", "ac3", "eac3", "alac"),
    "mov": ("aac", "mp3", "ac3", "eac3", "alac", "pcm"),
}
MAX_AUDIO_TRACKS = 64
AUDIO_PRIMING_S = 0.03  # Packets up to this long before time 0 are kept, because they prime the decoder.

MIN_EXCERPT_FPS = Fraction(2)
MAX_EXCERPT_FPS = Fraction(60)
AUDIO_FADE_S = 0.02  # Without a fade, each cut between two spans would be an audible click.
EXCERPT_ENCODER_OPTIONS = {"preset": "superfast", "crf": "22"}


class VideoWriter:
    """Writes an H.264 stream to `container`, in the size and format of `first_frame`.

    Frames keep their stored orientation and colors, and the stream gets the same tags, so nothing is converted twice.
    """

    def __init__(
        self, container: Any, first_frame: DecodedFrame, frame_rate: Fraction, time_base: Fraction, options: dict
    ) -> None:
        self._container = container
        self._time_base = time_base
        self._reformatter = VideoReformatter()
        self._stream = container.add_stream("libx264", frame_rate, options)
        self._durations_by_pts = {}
        self._display_aspect = _get_display_aspect(first_frame)
        raw_frame = first_frame.raw_frame
        codec_context = self._stream.cctx
        codec_context.width = max(2, raw_frame.width // 2 * 2)
        codec_context.height = max(2, raw_frame.height // 2 * 2)
        yuv_frame = self.convert_frame(first_frame)
        codec_context.thread_type = "FRAME"
        codec_context.time_base = time_base
        for tag in COLOR_TAGS:
            setattr(codec_context, tag, getattr(yuv_frame, tag))
        if first_frame.pixel_aspect:
            codec_context.sample_aspect_ratio = first_frame.pixel_aspect
        display_matrix = raw_frame.side_data.get("DISPLAYMATRIX")
        if display_matrix:
            self._stream.set_display_matrix(np.frombuffer(bytes(display_matrix), np.int32).tolist())

    def convert_frame(self, frame: DecodedFrame) -> Any:
        """Return `frame` as a yuv420p frame of the stream's size.

        The result may be the decoder's reference frame for later frames, so copy it before modifying it.
        """
        options: Any = {"dst_colorspace": "ITU709", "dst_color_range": "MPEG"} if frame.raw_frame.format.is_rgb else {}
        content_size = self.get_content_size(frame)
        stream_size = (self._stream.cctx.width, self._stream.cctx.height)
        yuv_frame = self._reformatter.reformat(frame.progressive_frame, *content_size, "yuv420p", **options)
        return yuv_frame if content_size == stream_size else _letterbox_frame(yuv_frame, *stream_size)

    def get_content_size(self, frame: DecodedFrame) -> tuple[int, int]:
        """Return the width and height that `frame` fills in the output.

        A frame whose aspect ratio differs from the first frame's is letterboxed with two bars of even thickness.
        """
        relative_aspect = _get_display_aspect(frame) / self._display_aspect
        width = _compute_content_length(self._stream.cctx.width, relative_aspect)
        height = _compute_content_length(self._stream.cctx.height, 1 / relative_aspect)
        return width, height

    def write_frame(self, yuv_frame: Any, pts: int, duration_ticks: int) -> None:
        """Encode `yuv_frame`. `pts` and `duration_ticks` are in units of the writer's `time_base`."""
        yuv_frame.pts = pts
        yuv_frame.time_base = self._time_base
        yuv_frame.pict_type = PictureType.NONE
        self._durations_by_pts[pts] = duration_ticks
        self._mux_packets(self._stream.encode(yuv_frame))

    def flush(self) -> None:
        self._mux_packets(self._stream.encode())

    def _mux_packets(self, packets: list[Any]) -> None:
        for packet in packets:
            packet.duration = self._durations_by_pts.pop(packet.pts)
        self._container.mux(packets)


class AudioWriter:
    """Writes a stereo AAC stream to `container`."""

    def __init__(self, container: Any) -> None:
        self._container = container
        self.stream = container.add_stream("aac", AUDIO_SAMPLE_RATE, layout="stereo")
        self.sample_count = 0

    def write_samples(self, samples: np.ndarray) -> None:
        frame = av.AudioFrame.from_ndarray(samples, "fltp", "stereo")
        frame.sample_rate = AUDIO_SAMPLE_RATE
        frame.pts = self.sample_count
        frame.time_base = Fraction(1, AUDIO_SAMPLE_RATE)
        self._container.mux(self.stream.encode(frame))
        self.sample_count += frame.samples

    def flush(self) -> None:
        self._container.mux(self.stream.encode())


class AudioRemuxer:
    """Writes every audio track of `video` to `output_container`.

    A track is copied bit for bit if the output format supports its codec, and is otherwise transcoded to stereo AAC.
    `time_origins_s` is the result of `VideoDecoder.read_time_origins_s`. `exit_stack` closes the input containers.
    """

    def __init__(
        self, video: FileSlice, time_origins_s: list[float], output_container: Any, exit_stack: ExitStack
    ) -> None:
        with open_video(video) as container:
            track_indices = [track.index for track in container.streams.audio if track.cctx]
            # AVI timestamps are estimates, and those of a concatenated file need offsets.
            has_reliable_timestamps = len(time_origins_s) == 1 and container.format.name != "avi"
            if len(track_indices) > MAX_AUDIO_TRACKS:
                raise Rejected(
                    Reason.TOO_LARGE,
                    f"the video has {len(track_indices)} audio tracks, which exceeds the limit of {MAX_AUDIO_TRACKS}",
                )
            can_copy_by_index = {
                index: has_reliable_timestamps
                and _can_copy_audio_track(container.streams[index], output_container.format.name)
                for index in track_indices
            }
        self._track_writers: list[tuple[float, Iterator[float]]] = []
        """For each track, the time written so far, and an iterator that writes more and yields the new time."""
        for index, can_copy in can_copy_by_index.items():
            track = exit_stack.enter_context(open_video(video)).streams[index]
            if can_copy:
                output_stream = output_container.add_stream_from_template(track)
                track_writer = _copy_audio_track(track, time_origins_s[0], output_container, output_stream)
            else:
                audio_reader = AudioReader(track, time_origins_s)
                audio_writer = AudioWriter(output_container)
                output_stream = audio_writer.stream
                track_writer = _transcode_audio_track(audio_reader, audio_writer)
            output_stream.disposition = track.disposition
            output_stream.metadata.update({key: value for key, value in track.metadata.items() if key == "language"})
            self._track_writers.append((-math.inf, track_writer))

    def write_until(self, time_s: float) -> None:
        """Write every track up to `time_s`. Pass `math.inf` to write the remaining audio."""
        for index, (written_s, track_writer) in enumerate(self._track_writers):
            while written_s < time_s:
                written_s = next(track_writer, math.inf)
            self._track_writers[index] = written_s, track_writer


def open_output_video(path: Path, container_format: str) -> Any:
    options = {} if container_format == "matroska" else {"movflags": "faststart"}
    return av.open(f"file:{path}", "w", container_format, container_options=options)


def write_excerpt(
    video: FileSlice, spans_s: Sequence[tuple[float, float]], path: Path, container_format: str, thread_count: int
) -> Iterator[float]:
    """Write the `spans_s` of `video` consecutively to `path`, with audio, and yield each frame's duration in seconds.

    None of the source's metadata, such as its recording location, is copied.
    """
    with open_video(video) as container:
        time_origins_s = VideoDecoder(container).read_time_origins_s()
    with (
        open_video(video) as video_container,
        open_video(video) as audio_container,
        open_output_video(path, container_format) as output_container,
    ):
        decoder = VideoDecoder(video_container, thread_count)
        audio_track = audio_container.streams.best("audio")
        frame_rate = min(max(decoder.frame_rate, MIN_EXCERPT_FPS), MAX_EXCERPT_FPS).limit_denominator(1001)
        audio_reader = AudioReader(audio_track, time_origins_s) if audio_track and audio_track.cctx else None
        spans = [range(round(start_s * frame_rate), round(end_s * frame_rate)) for start_s, end_s in spans_s]
        requested_frames = [(span, frame_index) for span in spans for frame_index in span]
        frames = decoder.iter_frames_at(float((frame_index + 0.5) / frame_rate) for _, frame_index in requested_frames)
        video_writer = None
        audio_writer = None
        for output_index, ((span, frame_index), frame) in enumerate(zip(requested_frames, frames, strict=False)):
            if not video_writer:
                options = EXCERPT_ENCODER_OPTIONS | {"threads": str(thread_count)}
                video_writer = VideoWriter(output_container, frame, frame_rate, 1 / frame_rate, options)
                audio_writer = AudioWriter(output_container) if audio_reader else None
            video_writer.write_frame(video_writer.convert_frame(frame), output_index, 1)
            if audio_reader and audio_writer:
                span_start, frame_start, frame_end, span_end = (
                    int(index * AUDIO_SAMPLE_RATE / frame_rate)
                    for index in (span.start, frame_index, frame_index + 1, span.stop)
                )
                sample_indices = np.arange(frame_start, frame_end)
                edge_distances = np.minimum(sample_indices - span_start, span_end - sample_indices)
                gain = (edge_distances / (AUDIO_FADE_S * AUDIO_SAMPLE_RATE)).clip(max=1)
                audio_writer.write_samples(audio_reader.read_samples(frame_start, frame_end) * gain.astype(np.float32))
            yield float(1 / frame_rate)
        if video_writer:
            video_writer.flush()
        if audio_writer:
            audio_writer.flush()


def get_yuv_planes(yuv_array: np.ndarray, content_size: tuple[int, int]) -> list[np.ndarray]:
    """Return views of the Y, U and V planes of a yuv420p array, cropped to the centered region of `content_size`."""
    height = len(yuv_array) * 2 // 3
    width = yuv_array.shape[1]
    left = (width - content_size[0]) // 2
    top = (height - content_size[1]) // 2
    chroma_planes = yuv_array[height:].reshape(2, height // 2, width // 2)
    return [
        yuv_array[top : height - top, left : width - left],
        *chroma_planes[:, top // 2 : (height - top) // 2, left // 2 : (width - left) // 2],
    ]


def create_yuv_frame(yuv_array: np.ndarray, template_frame: Any) -> Any:
    """Return a yuv420p frame with the pixels of `yuv_array` and the color tags of `template_frame`."""
    yuv_frame = av.VideoFrame.from_ndarray(yuv_array, "yuv420p")
    for tag in COLOR_TAGS:
        setattr(yuv_frame, tag, getattr(template_frame, tag))
    return yuv_frame


def _get_display_aspect(frame: DecodedFrame) -> float:
    return frame.raw_frame.width * float(frame.pixel_aspect or 1) / frame.raw_frame.height


def _compute_content_length(length_px: int, filled_fraction: float) -> int:
    """Return about `filled_fraction` of `length_px`, from 1 to `length_px`, such that a multiple of 4 is left over."""
    return length_px - 4 * min(round(length_px * max(0, 1 - filled_fraction) / 4), (length_px - 1) // 4)


def _letterbox_frame(yuv_frame: Any, width: int, height: int) -> Any:
    content_size = (yuv_frame.width, yuv_frame.height)
    padded_array = np.full((height * 3 // 2, width), 128, np.uint8)
    padded_array[:height] = 0 if yuv_frame.color_range == FULL_COLOR_RANGE else 16
    target_planes = get_yuv_planes(padded_array, content_size)
    source_planes = get_yuv_planes(yuv_frame.to_ndarray(), content_size)
    for target_plane, source_plane in zip(target_planes, source_planes, strict=True):
        target_plane[:] = source_plane
    return create_yuv_frame(padded_array, yuv_frame)


def _can_copy_audio_track(track: Any, container_format: str) -> bool:
    """Return whether `track` can be muxed and played in `container_format`.

    The muxer is run in memory, because there is no other way to query its supported codecs and sample rates.
    """
    try:
        with av.open(io.BytesIO(), "w", container_format) as probe_container:
            probe_container.add_stream_from_template(track)
            probe_container.start_encoding()
    except ValueError, av.FFmpegError:
        return False
    return track.cctx.name.startswith(PLAYABLE_AUDIO_CODECS.get(container_format, ""))


def _copy_audio_track(track: Any, time_origin_s: float, output_container: Any, output_stream: Any) -> Iterator[float]:
    """Mux the packets of `track` into `output_stream`, and yield each one's time in seconds.

    A lossless trim leaves packets before time 0. MP4 hides them, but Matroska would play them, so they are dropped.
    """
    min_time_s = -AUDIO_PRIMING_S if output_container.format.name == "matroska" else -math.inf
    pts = -math.inf
    for packet in _iter_audio_packets(track):
        pts = max(packet.pts - round(time_origin_s / packet.time_base), pts + 1)  # The muxer needs increasing values.
        packet.pts = pts
        packet.dts = pts
        time_s = float(pts * packet.time_base)
        if time_s >= min_time_s:
            packet.stream = output_stream
            output_container.mux(packet)
            yield time_s


def _iter_audio_packets(track: Any) -> Iterator[Any]:
    with suppress(av.FFmpegError):  # The file is truncated. The packets before this point are valid.
        yield from (packet for packet in track.container.demux(track) if packet.size and packet.pts is not None)


def _transcode_audio_track(reader: AudioReader, writer: AudioWriter) -> Iterator[float]:
    """Transcode at most one second of audio per step, and yield the total duration written, in seconds."""
    while (block_end := reader.next_block_end) is not None:
        start = writer.sample_count
        end = min(max(block_end, start + 1), start + AUDIO_SAMPLE_RATE)
        writer.write_samples(reader.read_samples(start, end))
        yield writer.sample_count / AUDIO_SAMPLE_RATE
    writer.flush()
