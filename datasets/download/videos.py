"""Searches for videos, and downloads each video once."""

import shutil
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path
from typing import TYPE_CHECKING, Any
from urllib.parse import quote_plus

from ...schemas.reasons import Reason, Rejected
from ...schemas.sources import DownloadSettings
from ...schemas.workspace import Workspace
from ..file_io import FileSlice, read_json, write_json
from ..hashing import hash_file, hash_json
from .address_guard import SourceAccess
from .errors import PERMANENT_REASONS
from .file import resolve_mirror_url
from .site_throttle import SiteThrottle

if TYPE_CHECKING:
    from .ytdlp import YtDlpSession


@dataclass(frozen=True)
class VideoListing:
    """The metadata that a site publishes for a video. The fields are stored in `video.json`."""

    url: str
    title: str
    description: str
    uploaded: int | None
    """The year of the upload."""


class VideoDownloader:
    def __init__(
        self, settings: DownloadSettings, workspace: Workspace, throttle: SiteThrottle, access: SourceAccess
    ) -> None:
        self._settings = settings
        self._workspace = workspace
        self._throttle = throttle
        self._access = access
        self._cached_session: YtDlpSession | None = None

    def search_videos(self, query: str) -> Iterator[VideoListing]:
        """Yield the search results for `query`, except channels, playlists and live streams."""
        url = resolve_mirror_url(self._settings.search.replace("{query}", quote_plus(query)))
        for entry in self._throttle.send_request(url, lambda: self._get_session().search_videos(url)):
            if entry.get("ie_key") != "YoutubeTab" and entry.get("live_status") not in ("is_live", "is_upcoming"):
                yield _parse_video_listing(entry.get("url") or entry.get("webpage_url") or "", entry)

    def fetch_video(self, url: str) -> tuple[FileSlice, VideoListing]:
        """Return the video at `url` and its listing, and download it unless it is already stored.

        A permanent failure is cached until `max_height`, `max_mb` or `cookies` changes.
        """
        settings = self._settings
        directory = self._access.resolve_download_path(get_video_directory(self._workspace, url, settings))
        failure_key = hash_json(directory.name, settings.max_mb, settings.cookies)[:32]
        failure_path = directory.parent / "gone" / f"{failure_key}.json"
        metadata = read_json(directory / "video.json")
        if not _is_download_complete(directory, metadata):
            cached_failure = read_json(failure_path)
            if cached_failure:
                raise Rejected(Reason(cached_failure["reason"]), cached_failure["detail"])
            if metadata:
                shutil.rmtree(directory)
            try:
                metadata = self._throttle.send_request(
                    resolve_mirror_url(url), lambda: self._download_video(url, directory)
                )
            except Rejected as rejected:
                if rejected.reason in PERMANENT_REASONS:
                    shutil.rmtree(directory, ignore_errors=True)
                    write_json(failure_path, {"url": url, "reason": rejected.reason, "detail": rejected.detail})
                raise
        video = FileSlice(str(directory / metadata["file"]), 0, metadata["size"], metadata["sha256"], is_cached=True)
        return video, VideoListing(**metadata["listing"])

    def _download_video(self, url: str, directory: Path) -> dict[str, Any]:
        """Download `url` into `directory`, then write and return the content of its `video.json`."""
        from .ytdlp import YT_DLP_VERSION

        video_info = self._get_session().fetch_video_info(resolve_mirror_url(url))
        if video_info.get("direct") and video_info["url"] == video_info["webpage_url"]:
            # The date of a directly linked file is when it was copied to the server, not an upload date.
            video_info.update(timestamp=None, upload_date=None, title="")
        # The name depends on the format, so that a partial download of another format is never resumed.
        path = directory / f"{hash_json(video_info.get('format_id'))[:8]}.{video_info['ext']}"
        directory.mkdir(parents=True, exist_ok=True)
        self._get_session().download_video(video_info, path)
        metadata = {
            "file": path.name,
            "size": path.stat().st_size,
            "sha256": hash_file(path),
            "listing": vars(_parse_video_listing(url, video_info)),
            "format_id": video_info.get("format_id"),
            "yt_dlp": YT_DLP_VERSION,
        }
        write_json(directory / "video.json", metadata)
        return metadata

    def _get_session(self) -> YtDlpSession:
        from .ytdlp import YtDlpSession

        if self._cached_session is None or self._cached_session.has_timed_out:
            self._cached_session = YtDlpSession(self._settings, self._workspace.main_root, self._access.trusted_hosts)
        return self._cached_session


def get_video_directory(workspace: Workspace, url: str, settings: DownloadSettings) -> Path:
    return workspace.downloads_directory / "videos" / hash_json(url, settings.max_height)[:32]


def clear_video_failures(workspace: Workspace) -> None:
    shutil.rmtree(workspace.downloads_directory / "videos" / "gone", ignore_errors=True)


def _is_download_complete(directory: Path, metadata: dict[str, Any]) -> bool:
    if not metadata:
        return False
    path = directory / metadata["file"]
    return path.is_file() and path.stat().st_size == metadata["size"]


def _parse_video_listing(url: str, video_info: dict[str, Any]) -> VideoListing:
    upload_date = video_info.get("upload_date")
    timestamp = video_info.get("timestamp")
    upload_year = None
    if upload_date:
        upload_year = int(upload_date[:4])
    elif timestamp:
        upload_year = datetime.fromtimestamp(timestamp, UTC).year
    return VideoListing(
        url.split("#__youtubedl_smuggle")[0],
        video_info.get("title") or "",
        video_info.get("description") or "",
        upload_year,
    )
