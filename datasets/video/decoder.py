"""Decodes videos into a stream of upright, progressive sRGB frames with square pixels.

All video decoding goes through this module. It does not rely on frame counts from container headers.
"""

import math
from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from fractions import Fraction
from functools import cached_property
from typing import Any

import av
import av.filter
import cv2
import numpy as np
from av.stream import Disposition
from av.video.reformatter import VideoReformatter

from ...schemas.reasons import Reason, Rejected
from ..file_io import FileSlice

# Code points of ITU-T H.273.
BT_709 = 1
UNSPECIFIED_COLORSPACE = 2
BT_601 = 5
HDR_TRANSFERS = (16, 18)  # PQ and HLG.
WIDE_PRIMARIES = (9, 11, 12)  # BT.2020, DCI-P3 and Display P3.

# The largest frame, in pixels, that counts as standard definition.
MAX_SD_WIDTH = 1279
MAX_SD_HEIGHT = 576

MAX_VIDEO_PIXELS = 8192 * 4320
MIN_DOWNSCALED_SIDE_PX = 640  # A frame is halved repeatedly while its long side stays at or above this length.
MAX_FRAME_GAP_S = 0.3
# In formats that can be concatenated, a longer timestamp jump is a boundary between two files rather than a pause.
DISCONTINUITY_THRESHOLD_S = 10
MAX_BUFFERED_PACKETS = 1000
TIMESTAMP_TOLERANCE_S = 0.001  # Some containers round their timestamps to this precision.
# Playlist formats are excluded, because FFmpeg would open any file or URL that they list.
DEMUXER_OPTIONS = {
    "format_whitelist": "mov,matroska,avi,mpegts,mpeg,flv,ogg,asf,mxf,dv,rm,gif,ivf,h264,hevc,m4v,yuv4mpegpipe",
    "protocol_whitelist": "subfile,file",
}


class ColorConverter:
    """Converts PyAV frames to RGB arrays with BT.709 primaries."""

    def __init__(self) -> None:
        self._reformatter = VideoReformatter()
        self._graphs: dict[tuple[Any, ...], av.filter.Graph] = {}

    def convert_to_rgb(self, frame: Any, width: int, height: int) -> np.ndarray:
        try:
            if frame.color_trc in HDR_TRANSFERS or frame.color_primaries in WIDE_PRIMARIES:
                return self._map_colors(frame, width, height)
            is_untagged_hd = frame.colorspace == UNSPECIFIED_COLORSPACE and get_colorspace(frame) == BT_709
            options: Any = {"src_colorspace": "ITU709"} if is_untagged_hd else {}
            return self._reformatter.reformat(frame, width, height, "rgb24", threads=1, **options).to_ndarray()
        except av.FFmpegError as error:
            detail = f"pixel format {frame.format.name} with H.273 matrix {frame.colorspace} cannot be converted to RGB"
            raise Rejected(Reason.UNREADABLE, detail) from error

    def _map_colors(self, frame: Any, width: int, height: int) -> np.ndarray:
        """Map HDR and wide-gamut colors to BT.709. A filter graph takes seconds to set up, so it is reused."""
        key = (*_get_frame_format(frame), width, height)
        if key not in self._graphs:
            scale_filter = ("scale", f"{width}:{height}:out_transfer=bt709:out_primaries=bt709")
            self._graphs[key] = _build_filter_graph(frame, scale_filter, ("format", "rgb24"))
        self._graphs[key].push(frame)
        rgb_frame: Any = self._graphs[key].pull()
        return rgb_frame.to_ndarray()


@dataclass
class DownscaledFrame:
    """An `ImageSource` for scales up to `max_scale`, which is sufficient for a large face.

    `width` and `height` are those of the full-size frame.
    """

    time_s: float
    width: int
    height: int
    max_scale: float
    rgb: np.ndarray

    def get_pixels(self, scale: float = 1.0) -> np.ndarray:
        return self.rgb


class DecodedFrame:
    """An `ImageSource` that is converted to RGB lazily.

    `is_contiguous` is false if the preceding frames are corrupt or missing, or have a different size.
    """

    def __init__(
        self, raw_frame: Any, progressive_frame: Any, time_s: float, is_contiguous: bool, decoder: VideoDecoder
    ) -> None:
        self.progressive_frame = progressive_frame
        self.raw_frame = raw_frame
        self.time_s = time_s
        self.is_contiguous = is_contiguous
        self._decoder = decoder
        self.is_key_frame: bool = raw_frame.key_frame
        self.pixel_aspect = decoder.get_pixel_aspect(raw_frame.width, raw_frame.height)
        self._size = _compute_square_pixel_size(raw_frame.width, raw_frame.height, self.pixel_aspect)
        self.width, self.height = self._size[::-1] if decoder.orientation[0, 1] else self._size
        self._downscale_factor = 0.5 ** max(0, math.floor(math.log2(max(self._size) / MIN_DOWNSCALED_SIDE_PX)))

    def get_pixels(self, scale: float = 1.0) -> np.ndarray:
        return self.downscaled.rgb if scale <= self._downscale_factor else self._full_size_rgb

    @cached_property
    def downscaled(self) -> DownscaledFrame:
        rgb = self._full_size_rgb
        if self._downscale_factor != 1:
            size = math.ceil(self.width * self._downscale_factor), math.ceil(self.height * self._downscale_factor)
            rgb = cv2.resize(rgb, size, interpolation=cv2.INTER_AREA)
        return DownscaledFrame(self.time_s, self.width, self.height, self._downscale_factor, rgb)

    @cached_property
    def _full_size_rgb(self) -> np.ndarray:
        pixels = self._decoder.converter.convert_to_rgb(self.progressive_frame, *self._size)
        if self._decoder.orientation[0, 1]:
            pixels = cv2.transpose(pixels)
        column_step, row_step = self._decoder.orientation.sum(axis=0)
        return np.ascontiguousarray(pixels[::row_step, ::column_step])


class VideoDecoder:
    """Decodes the largest video stream of `container`. The stream can be read only once.

    `thread_count` defaults to 1, because a build's workers provide the parallelism.
    """

    def __init__(self, container: Any, thread_count: int = 1) -> None:
        streams = [
            stream
            for stream in container.streams.video
            if not stream.disposition & Disposition.attached_pic and stream.cctx
        ]
        if not streams:
            raise Rejected(Reason.UNREADABLE, "the file has no video stream that can be decoded")
        stream = max(streams, key=lambda stream: stream.cctx.width * stream.cctx.height)
        codec_context = stream.cctx
        self._container = container
        self._stream = stream
        self._pixel_aspects = {(codec_context.width, codec_context.height): stream.sample_aspect_ratio}
        # This call rejects an oversized video before any frame is decoded.
        _compute_square_pixel_size(codec_context.width, codec_context.height, stream.sample_aspect_ratio)
        codec_context.thread_count = thread_count
        codec_context.thread_type = "AUTO"
        codec_context.options = {"max_pixels": str(2 * MAX_VIDEO_PIXELS)}
        self.orientation = np.eye(2, dtype=int)
        self.converter = ColorConverter()
        self._start_time_s = (container.start_time or 0) / av.time_base
        self._time_base_s = float(stream.time_base)
        self.frame_rate = Fraction(stream.guessed_rate or 25)
        self._frame_duration_ticks = max(1, round(1 / self.frame_rate / stream.time_base))
        self._seek_time_s = 0.0
        self._display_time_s = -math.inf
        self._max_pts_s = -math.inf
        self._is_concatenable = container.format.name in ("mpegts", "mpeg")
        self._timestamp_offsets_s = [0.0]
        self.end_s = 0.0
        """The end time of the most recently read frame."""

    def get_pixel_aspect(self, width: int, height: int) -> Any:
        """Return the pixel aspect ratio of frames of this size.

        A frame does not carry it. It comes from the container for the first size, and from the codec for later ones.
        """
        return self._pixel_aspects.setdefault((width, height), self._stream.cctx.sample_aspect_ratio)

    @property
    def display_aspect(self) -> float:
        """The displayed width divided by the height. It is valid once a frame has been read."""
        coded_size = self._stream.cctx.width, self._stream.cctx.height
        width, height = _compute_square_pixel_size(*coded_size, self.get_pixel_aspect(*coded_size))
        return height / width if self.orientation[0, 1] else width / height

    def read_time_origins_s(self) -> list[float]:
        """Return, for each part of a concatenated file, the stored timestamp that corresponds to playback time 0.

        This consumes the stream.
        """
        if self._is_concatenable:
            for _ in self._iter_packets():
                pass
        return [self._start_time_s - offset_s for offset_s in self._timestamp_offsets_s]

    def iter_frames_at(self, times_s: Iterable[float]) -> Iterator[DecodedFrame]:
        """Yield the frame that a player displays at each of the increasing `times_s`, until the video ends."""
        frames = self.iter_frames(0, include_corrupt=True)
        next_frame = next(frames, None)
        displayed_frame = next_frame
        for time_s in times_s:
            self._seek_time_s = time_s
            self._display_time_s = time_s
            while next_frame and next_frame.time_s <= time_s + TIMESTAMP_TOLERANCE_S:
                displayed_frame = next_frame
                next_frame = next(frames, None)
            if not displayed_frame or (not next_frame and time_s + TIMESTAMP_TOLERANCE_S >= self.end_s):
                return
            yield displayed_frame

    def iter_frames(self, start_s: float, include_corrupt: bool = False) -> Iterator[DecodedFrame]:
        """Yield the frames from the last key frame before `start_s`. Skip corrupt ones unless `include_corrupt`."""
        self._seek_time_s = start_s
        previous_timestamp = None
        previous_size = None
        is_corrupt = False
        is_contiguous = False
        for raw_frame, progressive_frame in deinterlace_frames(self._decode_stream()):
            # Corruption propagates through inter-frame prediction until the next key frame.
            is_corrupt = raw_frame is None or raw_frame.is_corrupt or (is_corrupt and not raw_frame.key_frame)
            if raw_frame is None or (is_corrupt and not include_corrupt):
                is_contiguous = False
                continue
            if previous_timestamp is None and (side_data := raw_frame.side_data.get("DISPLAYMATRIX")):
                display_matrix = np.frombuffer(bytes(side_data), np.int32).reshape(3, 3)
                self.orientation = _round_display_matrix(display_matrix[:2, :2])
            extrapolated_timestamp = (previous_timestamp or 0) + self._frame_duration_ticks
            timestamp = next(
                value for value in (raw_frame.pts, raw_frame.dts, extrapolated_timestamp) if value is not None
            )
            gap_s = (timestamp - (previous_timestamp or 0)) * self._time_base_s
            size = (raw_frame.width, raw_frame.height)
            is_contiguous = is_contiguous and 0 < gap_s <= MAX_FRAME_GAP_S and size == previous_size
            self.end_s = self._to_seconds(timestamp + max(self._frame_duration_ticks, raw_frame.duration or 0))
            yield DecodedFrame(raw_frame, progressive_frame, self._to_seconds(timestamp), is_contiguous, self)
            previous_timestamp = timestamp
            previous_size = size
            is_contiguous = True

    def _decode_stream(self) -> Iterator[Any]:
        """Yield the frames from the last key frame before `_seek_time_s`, and None for each undecodable packet.

        Demuxing is cheap, and unlike a seek it reaches the same frame in every container format:
        https://github.com/PyAV-Org/PyAV/issues/210
        """
        buffered_packets: list[Any] = []
        for packet in self._iter_packets():
            timestamp = packet and (packet.dts if packet.pts is None else packet.pts)
            is_before_seek_time = packet and self._to_seconds(timestamp) < self._seek_time_s - MAX_FRAME_GAP_S
            if is_before_seek_time and packet.is_keyframe and buffered_packets:
                buffered_packets.clear()
                self._stream.cctx.flush_buffers()
            buffered_packets.append(packet)
            if not is_before_seek_time:
                self._seek_time_s = -math.inf
            while buffered_packets and (not is_before_seek_time or len(buffered_packets) > MAX_BUFFERED_PACKETS):
                try:
                    yield from self._decode_packet(buffered_packets.pop(0))
                except av.FFmpegError:
                    yield None

    def _decode_packet(self, packet: Any) -> list[Any]:
        """Decode `packet`. Skip a non-reference frame that a later frame supersedes by `_display_time_s`."""
        if packet and packet.pts is not None:
            time_s = self._to_seconds(packet.pts)
            self._max_pts_s = max(self._max_pts_s, time_s)
            is_superseded = time_s < self._max_pts_s <= self._display_time_s
            self._stream.cctx.skip_frame = "NONREF" if is_superseded else "DEFAULT"
        return self._stream.cctx.decode(packet)

    def _iter_packets(self) -> Iterator[Any]:
        """Yield the stream's packets, followed by None to flush the decoder.

        Timestamps are offset at each discontinuity, so that they do not restart within a concatenated file.
        """
        previous_dts = None
        offset_ticks = 0
        min_gap_ticks = -10 * self._frame_duration_ticks
        max_gap_ticks = DISCONTINUITY_THRESHOLD_S / self._time_base_s if self._is_concatenable else math.inf
        # The decoder outputs a frame this long after it receives the frame's packet.
        reorder_delay_ticks = self._stream.cctx.reorder_depth * self._frame_duration_ticks
        try:
            for packet in self._container.demux(self._stream):
                if not packet.size:
                    continue
                if self._container.format.name == "avi":  # AVI stores no PTS, and FFmpeg's estimates are not monotonic.
                    packet.pts = None
                    packet.dts = None if packet.dts is None else packet.dts - reorder_delay_ticks
                if packet.dts is not None:
                    if (
                        previous_dts is not None
                        and not min_gap_ticks <= packet.dts + offset_ticks - previous_dts <= max_gap_ticks
                    ):
                        offset_ticks = previous_dts - packet.dts + round(2 * MAX_FRAME_GAP_S / self._time_base_s)
                        self._timestamp_offsets_s.append(offset_ticks * self._time_base_s)
                    previous_dts = packet.dts + offset_ticks
                    packet.dts = previous_dts
                if packet.pts is not None:
                    packet.pts += offset_ticks
                elif packet.dts is None:
                    previous_dts = 0 if previous_dts is None else previous_dts + self._frame_duration_ticks
                    packet.dts = previous_dts
                yield packet
        except av.FFmpegError:  # The file is truncated. The packets before this point are valid.
            pass
        yield None

    def _to_seconds(self, timestamp: int) -> float:
        return round(timestamp * self._time_base_s - self._start_time_s, 6) + 0.0  # Adding 0.0 turns -0.0 into 0.0.


def open_video(video: FileSlice) -> Any:
    """Return a PyAV container for `video`. Raise `Rejected` if it is empty or cannot be opened."""
    if not video.size:
        raise Rejected(Reason.UNREADABLE, "the file is empty")
    url = f"subfile,,start,{video.offset},end,{video.offset + video.size},,:file:{video.path}"
    try:
        return av.open(url, container_options=DEMUXER_OPTIONS)
    except av.FFmpegError as error:
        detail = "the file is not in a supported video format, or is truncated before its index"
        raise Rejected(Reason.UNREADABLE, detail) from error


def read_frames(video: FileSlice, start_s: float = 0, end_s: float = math.inf) -> Iterator[DecodedFrame]:
    """Yield the frames of `video` whose playback time is at least `start_s` and less than `end_s`."""
    with open_video(video) as container:
        for frame in VideoDecoder(container).iter_frames(start_s):
            if frame.time_s >= end_s:
                break
            if frame.time_s >= start_s:
                yield frame


def get_colorspace(frame: Any) -> int:
    """Return the frame's YUV matrix. Players assume BT.709 for untagged HD video, and BT.601 for smaller video."""
    if frame.colorspace != UNSPECIFIED_COLORSPACE:
        return frame.colorspace
    return BT_709 if frame.width > MAX_SD_WIDTH or frame.height > MAX_SD_HEIGHT else BT_601


def deinterlace_frames(frames: Iterator[Any]) -> Iterator[tuple[Any, Any]]:
    """Yield each frame with its progressive version. None, which marks an undecodable packet, gives (None, None)."""
    graph = None
    graph_format = None
    pending_frames: deque[Any] = deque()

    def pull_frames() -> Iterator[tuple[Any, Any]]:
        while graph and pending_frames:
            try:
                progressive_frame = graph.pull()
            except av.BlockingIOError, av.EOFError:  # The filter has a delay of one frame.
                return
            yield pending_frames.popleft(), progressive_frame

    def flush_graph() -> Iterator[tuple[Any, Any]]:
        if graph:
            graph.push(None)
        yield from pull_frames()

    for frame in frames:
        if graph and (frame is None or _get_frame_format(frame) != graph_format):
            yield from flush_graph()
            graph = None
        if graph is None and frame is not None and frame.interlaced_frame:
            graph = _build_filter_graph(frame, ("bwdif", "send_frame:auto:interlaced"))
            graph_format = _get_frame_format(frame)
        if graph is None:
            yield frame, frame
            continue
        pending_frames.append(frame)
        graph.push(frame)
        yield from pull_frames()
    yield from flush_graph()


def _get_frame_format(frame: Any) -> tuple[Any, ...]:
    return frame.width, frame.height, frame.format.name, frame.colorspace, frame.color_range


def _build_filter_graph(frame: Any, *filters: tuple[str, str]) -> av.filter.Graph:
    """Return a chain of `filters`, each a name and its options, for frames in the format of `frame`."""
    graph = av.filter.Graph()
    graph.threads = 1
    width, height, pixel_format, colorspace, color_range = _get_frame_format(frame)
    source = graph.add(
        "buffer",
        f"video_size={width}x{height}:pix_fmt={pixel_format}:time_base={frame.time_base or Fraction(1, 25)}"
        f":colorspace={colorspace}:range={color_range}",
    )
    nodes = [graph.add(name, options) for name, options in filters]
    graph.link_nodes(source, *nodes, graph.add("buffersink")).configure()
    return graph


def _compute_square_pixel_size(width: int, height: int, pixel_aspect: Any) -> tuple[int, int]:
    """Return the frame size with square pixels, shrinking neither side. Raise `Rejected` above MAX_VIDEO_PIXELS."""
    aspect = float(pixel_aspect or 1)
    size = round(width * max(aspect, 1)), round(height * max(1 / aspect, 1))
    if math.prod(size) > MAX_VIDEO_PIXELS:
        raise Rejected(
            Reason.TOO_LARGE, f"frame size {size[0]}×{size[1]} exceeds the limit of {MAX_VIDEO_PIXELS:,} pixels (8K)"
        )
    return size


def _round_display_matrix(matrix: np.ndarray) -> np.ndarray:
    """Return the right-angle rotation or reflection nearest to a 2×2 display matrix, which PyAV does not apply."""
    is_transposed = abs(int(matrix[0, 1])) > abs(int(matrix[0, 0]))
    return np.where(matrix < 0, -1, 1) * (1 - np.eye(2, dtype=int) if is_transposed else np.eye(2, dtype=int))
