"""Builds the parts of the report that show faces or file names, with images and clips embedded as `data:` URLs.

Every gallery has a maximum figure count, which bounds the size of the page.
"""

import base64
import io
import re
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from fractions import Fraction
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

import av
import numpy as np
import pandas as pd
from PIL import Image

from ...datasets.acquisition.url_photos import get_photo_download_directory
from ...datasets.clips.interview import Interview
from ...datasets.download.store import DownloadStore, compute_download_key
from ...datasets.erasure.cached_copies import zero_fill_cached_copies
from ...datasets.faces.crop import decode_crop
from ...datasets.file_io import FileSlice
from ...datasets.file_types import check_photo_size
from ...datasets.image import Photo
from ...datasets.overrides.denylist import Denylist
from ...datasets.publishing.publish import read_published_shards
from ...datasets.shards.reader import iter_tar_members, read_shard
from ...datasets.sources.base import Entry, Kind, PhotoLink
from ...datasets.sources.registry import get_source_kind
from ...datasets.storage.location import open_nested_files, open_source_files, resolve_local_path
from ...datasets.video.decoder import read_frames
from ...schemas.errors import AgelineError
from ...schemas.params import Params
from ...schemas.reasons import Reason, Rejected
from ...schemas.sources import Source
from ...schemas.workspace import Workspace
from ..method_results import MethodReport

THUMBNAIL_PX = 144
STRIP_PREVIEW_PX = 1024
CLIP_PREVIEW_PX = 160
MAX_PREVIEW_FRAMES = 250
MAX_FIGURES_PER_REASON = 8
MAX_CONFLICT_GROUPS = 12
MAX_FIGURES_PER_CONFLICT = 3
MAX_SUSPECT_FIGURES = 24
MAX_ERROR_FIGURES = 24
MAX_CLIP_FIGURES = 8
MAX_AGING_STRIPS = 6
# After one of these errors, a figure is shown without its thumbnail.
THUMBNAIL_ERRORS = (Rejected, AgelineError, OSError, av.FFmpegError, StopIteration)
_FRAME_SUFFIX_PATTERN = re.compile(r"\d+\.jpg")


class GalleryFigure(NamedTuple):
    title: str
    name: str
    note: str = ""
    image_url: str = ""
    video_url: str = ""


class ReportGalleries:
    """Selects and encodes the figures that `report.html` requests."""

    def __init__(self, workspace: Workspace, params: Params, manifest: pd.DataFrame, rejects: pd.DataFrame) -> None:
        self._workspace = workspace
        self._manifest = manifest
        self._shards = read_published_shards(workspace.dataset_directory)
        self._get_shard_images = lru_cache(1)(self._read_shard_images)
        rejects = rejects.loc[rejects["reason"] != Reason.FORGOTTEN]
        self._sampled_rejects = _sample_evenly_by_source(
            rejects.loc[rejects["reason"] != Reason.AGE_CONFLICT], "reason", MAX_FIGURES_PER_REASON
        )
        conflicts = rejects.loc[rejects["reason"] == Reason.AGE_CONFLICT]
        conflict_keys = conflicts["duplicate_of"].drop_duplicates()
        stride = max(1, len(conflict_keys) // MAX_CONFLICT_GROUPS)
        is_sampled = conflicts["duplicate_of"].isin(conflict_keys.iloc[::stride][:MAX_CONFLICT_GROUPS])
        self._sampled_conflicts = conflicts.loc[is_sampled].groupby("duplicate_of").head(MAX_FIGURES_PER_CONFLICT)
        self._reject_thumbnails = {
            (source_name, origin): image_url
            for source_name, rows in pd.concat([self._sampled_rejects, self._sampled_conflicts]).groupby("source")
            if source_name in params.sources
            for origin, image_url in iter_input_thumbnails(
                workspace, str(source_name), params.sources[str(source_name)], set(rows["origin"])
            )
        }

    def create_reject_figures(self, reason: str) -> list[GalleryFigure]:
        return self._convert_rejects_to_figures(self._sampled_rejects.loc[self._sampled_rejects["reason"] == reason])

    def create_conflict_figures(self) -> list[tuple[str, list[GalleryFigure]]]:
        """Return the reject detail and the figures of each sampled set of duplicates with conflicting ages."""
        duplicate_sets = self._sampled_conflicts.groupby(["duplicate_of", "detail"])
        return [
            (str(detail), [figure._replace(note="") for figure in self._convert_rejects_to_figures(rows)])
            for (_, detail), rows in duplicate_sets
        ]

    def create_suspect_figures(self, suspects: pd.DataFrame) -> list[GalleryFigure]:
        rows = suspects[["key", "estimate"]].head(MAX_SUSPECT_FIGURES).merge(self._manifest, on="key")
        return self._create_face_figures(rows, "estimate {estimate:.0f}")

    def create_largest_error_figures(self, method: MethodReport) -> list[GalleryFigure]:
        """Return the samples with the largest errors, selected round-robin from the test sets of `method`."""
        if not method.test_sets:
            return []
        rows_per_set = [
            test_set.samples.nlargest(MAX_ERROR_FIGURES, "value").reset_index(drop=True)
            for test_set in method.test_sets
        ]
        rows = pd.concat(rows_per_set).sort_index(kind="stable").drop_duplicates("key").head(MAX_ERROR_FIGURES)
        return self._create_face_figures(rows.sort_values("value", ascending=False), "error {value:.0f}")

    def iter_clip_figures(self) -> Iterator[GalleryFigure]:
        rows = _sample_evenly_by_source(
            self._manifest.loc[self._manifest["modality"] == "clips"], "modality", MAX_CLIP_FIGURES
        )
        for row in _to_row_dicts(rows.sort_values("shard", kind="stable")):
            frames = self._get_sample_frames(row)[:MAX_PREVIEW_FRAMES]
            video_url = encode_video_data_url(map(decode_crop, frames), row["fps"])
            poster_url = encode_image_data_url(decode_crop(frames[0]))
            title = f"Age {_format_age_label(row)}"
            yield GalleryFigure(title, f"{row['source']}: {row['origin']}", "", poster_url, video_url)

    def encode_aging_strips(self) -> list[str]:
        """Return the `data:` URLs of the before-and-after strips. At most half of MAX_AGING_STRIPS show photos."""
        paths = sorted(self._workspace.aging_strips_directory.glob("*.png"))
        photo_paths = [path for path in paths if re.fullmatch(r"photos-\d", path.stem)][: MAX_AGING_STRIPS // 2]
        clip_keys = set(self._manifest.loc[self._manifest["modality"] == "clips", "key"])
        clip_paths = [path for path in paths if path.stem in clip_keys]
        return [encode_image_data_url(path, STRIP_PREVIEW_PX) for path in (photo_paths + clip_paths)[:MAX_AGING_STRIPS]]

    def _convert_rejects_to_figures(self, rows: pd.DataFrame) -> list[GalleryFigure]:
        return [
            GalleryFigure(
                row["source"],
                row["origin"],
                row["detail"],
                self._reject_thumbnails.get((row["source"], row["origin"]), ""),
            )
            for row in _to_row_dicts(rows)
        ]

    def _create_face_figures(self, rows: pd.DataFrame, caption_template: str) -> list[GalleryFigure]:
        """Return a figure for each manifest row. `caption_template` is formatted with the row's columns."""
        image_urls = {
            row["key"]: encode_image_data_url(decode_crop(self._get_sample_frames(row)[0]))
            for row in _to_row_dicts(rows.sort_values("shard"))  # Sorted so that each shard is read once.
        }
        return [
            GalleryFigure(
                f"{_format_age_label(row)}, {caption_template.format(**row)}",
                f"{row['source']}: {row['origin']}",
                "",
                image_urls[row["key"]],
            )
            for row in _to_row_dicts(rows)
        ]

    def _get_sample_frames(self, row: dict[str, Any]) -> list[bytes]:
        return self._get_shard_images(row["shard"])[row["key"]]

    def _read_shard_images(self, shard_path: str) -> dict[str, list[bytes]]:
        images_by_key: dict[str, list[bytes]] = {}
        shard = self._shards[shard_path]
        for member_name, _, data in iter_tar_members(read_shard(self._workspace.dataset_directory, shard)):
            key, _, suffix = member_name.partition(".")
            if suffix == "jpg" or _FRAME_SUFFIX_PATTERN.fullmatch(suffix):
                images_by_key.setdefault(key, []).append(data)
        return images_by_key


def encode_image_data_url(pixels_or_path: np.ndarray | Path, max_side_px: int = THUMBNAIL_PX) -> str:
    """Return a JPEG thumbnail as a `data:` URL. A file is always re-encoded, which removes its metadata."""
    image = Image.open(pixels_or_path) if isinstance(pixels_or_path, Path) else Image.fromarray(pixels_or_path)
    image.thumbnail((max_side_px, max_side_px))
    buffer = io.BytesIO()
    image.save(buffer, "JPEG", quality=80)
    return _format_data_url("image/jpeg", buffer.getvalue())


def encode_video_data_url(frames: Iterable[np.ndarray], fps: float) -> str:
    """Return `frames` as a `data:` URL in H.264, which every browser plays. A bit rate limit bounds its size."""
    buffer = io.BytesIO()
    with av.open(buffer, "w", "mp4") as container:
        frame_rate = Fraction(min(max(fps, 10), 120)).limit_denominator(1001)
        options = {"crf": "26", "maxrate": "200k", "bufsize": "200k", "preset": "veryfast", "threads": "1"}
        stream = container.add_stream("libx264", frame_rate, options)
        assert isinstance(stream, av.VideoStream)
        stream.cctx.width = CLIP_PREVIEW_PX
        stream.cctx.height = CLIP_PREVIEW_PX
        stream.cctx.pix_fmt = "yuv420p"
        for frame in frames:
            container.mux(stream.encode(av.VideoFrame.from_ndarray(frame, "rgb24")))
        container.mux(stream.encode())
    return _format_data_url("video/mp4", buffer.getvalue())


def iter_input_thumbnails(
    workspace: Workspace, source_name: str, source: Source, origins: Collection[str]
) -> Iterator[tuple[str, str]]:
    """Yield the origin and thumbnail URL of each of `origins` whose file is local and decodable.

    Rejected inputs are in no shard, so their files are read from `source`. Nothing is downloaded.
    """
    with suppress(*THUMBNAIL_ERRORS):
        if not resolve_local_path(source.path, workspace):
            return
        files = open_source_files(source.path, workspace)
        if not files:
            return
        kind = get_source_kind(source.kind, workspace)(source, open_nested_files(files, source, workspace))
        denylist = Denylist(workspace)
        for entry in {entry.origin: entry for entry in kind.entries() if entry.origin in origins}.values():
            with suppress(*THUMBNAIL_ERRORS):
                file = _find_input_file(workspace, source_name, kind, entry)
                if file:
                    denylist.check_input(source_name, entry.origin, sha256=file.sha256)
                    yield entry.origin, encode_image_data_url(_decode_thumbnail_pixels(file))
        if denylist.line_number_by_hash:  # Opening the source may have extracted denylisted files from an archive.
            zero_fill_cached_copies(workspace.cache_directory, denylist.has_file)


def _format_data_url(media_type: str, data: bytes) -> str:
    return f"data:{media_type};base64,{base64.b64encode(data).decode()}"


def _find_input_file(workspace: Workspace, source_name: str, kind: Kind, entry: Entry) -> FileSlice | None:
    with suppress(Rejected):
        parsed_input = kind.describe(entry)
        if isinstance(parsed_input, Interview):
            return parsed_input.video
        if isinstance(parsed_input, PhotoLink):
            download_directory = get_photo_download_directory(workspace, source_name)
            if not download_directory.is_dir():
                return None
            with DownloadStore(download_directory) as store:
                return store.get_photo(compute_download_key(parsed_input.url, parsed_input.checksum))
    return kind.files.blob(entry.file)


def _decode_thumbnail_pixels(file: FileSlice) -> np.ndarray:
    """Decode `file` as a photo or, if that fails, return its first video frame."""
    try:
        check_photo_size(file.size)
        photo = Photo(file.read())
    except Rejected:
        return next(read_frames(file)).get_pixels()
    return photo.get_pixels(THUMBNAIL_PX / max(photo.width, photo.height))


def _sample_evenly_by_source(rows: pd.DataFrame, column: str, max_count: int) -> pd.DataFrame:
    """Return up to `max_count` random rows for each value of `column`, selected round-robin from the sources."""
    shuffled_rows = rows.sample(frac=1, random_state=0)
    ranked_rows = shuffled_rows.assign(rank_in_source=shuffled_rows.groupby([column, "source"]).cumcount())
    return ranked_rows.sort_values("rank_in_source", kind="stable").groupby(column).head(max_count)


def _to_row_dicts(table: pd.DataFrame) -> list[dict[Any, Any]]:
    return table.to_dict("records")


def _format_age_label(row: dict[str, Any]) -> str:
    return f"{row['age_min']:.3g} to {row['age_max']:.3g}" if pd.isna(row["age"]) else f"{row['age']:.3g}"
