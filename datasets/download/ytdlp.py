"""Runs yt-dlp as a library, with size and time limits, no console output and no ffmpeg executable."""

import io
import math
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from pathlib import Path
from typing import Any
from urllib.request import getproxies

import yt_dlp
from yt_dlp.globals import supported_js_runtimes

from ...schemas.errors import AgelineError
from ...schemas.reasons import Reason, Rejected
from ...schemas.sources import DownloadSettings
from .address_guard import TrustedHosts, restrict_connections
from .errors import RetryLaterError, classify_download_error
from .file import FILE_DOWNLOAD_TIMEOUT_S
from .site_throttle import get_site_name

YT_DLP_VERSION: str = yt_dlp.version.__version__  # pyright: ignore[reportAttributeAccessIssue]


class _NullLogger:
    def __getattr__(self, _level: str) -> Callable[[str], None]:
        return lambda _message: None


class YtDlpSession:
    """A `YoutubeDL` instance. Do not reuse it once `has_timed_out` is set, because its thread may still be running."""

    def __init__(self, settings: DownloadSettings, workspace_root: Path, trusted_hosts: TrustedHosts) -> None:
        self._settings = settings
        self._trusted_hosts = trusted_hosts
        self._deadline_s = math.inf
        self.has_timed_out = False
        height_filter = f"[height<=?{settings.max_height}]"
        options: Any = {
            "logger": _NullLogger(),
            "noprogress": True,
            "color": "never",
            "cachedir": False,
            "noplaylist": True,
            "format": f"bv*{height_filter}/b{height_filter}",
            "format_sort": ["res", "fps:30", "vcodec:h264"],  # At equal resolution, these are the cheapest to decode.
            "geo_bypass": False,
            "socket_timeout": FILE_DOWNLOAD_TIMEOUT_S,
            "retries": settings.retries,
            "fragment_retries": settings.retries,
            "skip_unavailable_fragments": False,  # Otherwise a video with a missing fragment would count as complete.
            # The hook enforces max_mb, because yt-dlp's max_filesize reports success with a truncated or missing file.
            "progress_hooks": [self._check_progress],
            # Behind a proxy, only urllib exposes the URL of each redirect to the address guard.
            "compat_opts": {"prefer-legacy-http-handler"} if getproxies().keys() - {"no"} else set(),
            "js_runtimes": {name: {} for name in supported_js_runtimes.value},
        }
        self._ydl: Any = yt_dlp.YoutubeDL(options)
        if settings.cookies:
            self._load_cookies(workspace_root / Path(settings.cookies).expanduser())

    def search_videos(self, url: str) -> list[dict[str, Any]]:
        """Return up to `2 * settings.results` entries of the search page at `url`."""
        require_js_runtime(url)
        self._ydl.params.update(extract_flat="in_playlist", playlist_items=f"1:{2 * self._settings.results}")
        playlist = self._run_with_timeout(lambda: self._ydl.extract_info(url, download=False), allow_permanent=False)
        return [entry for entry in playlist.get("entries") or () if entry]

    def fetch_video_info(self, url: str) -> dict[str, Any]:
        """Return yt-dlp's info dict for the first video at `url`, with the format to download selected."""
        require_js_runtime(url)
        self._ydl.params.update(extract_flat=False, playlist_items="1")
        video_info = self._run_with_timeout(lambda: self._ydl.extract_info(url, download=False), allow_permanent=True)
        while video_info and "entries" in video_info:
            video_info = next(iter(video_info["entries"]), None)
        if not video_info:
            raise Rejected(Reason.NO_VIDEO, "the page has no video")
        if video_info.get("is_live"):
            raise Rejected(Reason.NO_VIDEO, "the video is a live stream")
        self._check_size(video_info.get("filesize"))
        return video_info

    def download_video(self, video_info: dict[str, Any], path: Path) -> None:
        """Download the video to `path`, resuming from the partial file of an earlier attempt if there is one."""
        self._run_with_timeout(lambda: self._ydl.dl(str(path), video_info), allow_permanent=False)
        if not path.is_file():
            raise Rejected(Reason.DOWNLOAD_FAILED, "the download ended without writing a file")
        self._check_size(path.stat().st_size)

    def _run_with_timeout[T](self, request: Callable[[], T], allow_permanent: bool) -> T:
        """Run `request` on a separate thread, and wait for it for up to `settings.max_minutes`.

        A server that sends bytes very slowly triggers neither the socket timeout nor a progress hook.
        """
        future: Future[T] = Future()

        def run_request() -> None:
            try:
                with restrict_connections(self._trusted_hosts):
                    result = request()
                future.set_result(result)
            except (Rejected, AgelineError) as error:
                future.set_exception(error)
            except Exception as error:  # An extractor may raise any exception on an unexpected page.
                future.set_exception(self._classify_error(error, allow_permanent))

        timeout_s = 60 * self._settings.max_minutes
        self._deadline_s = time.monotonic() + timeout_s
        thread = threading.Thread(target=run_request, daemon=True)
        thread.start()
        thread.join(timeout_s)
        if not future.done():
            self.has_timed_out = True
            self._check_progress({})
        return future.result()

    def _classify_error(self, error: Exception, allow_permanent: bool) -> Rejected:
        if "Requested format is not available" in str(error):
            return Rejected(
                Reason.TOO_LARGE, f"the site has no format within download.max_height={self._settings.max_height}"
            )
        return classify_download_error(str(error), allow_permanent)

    def _check_progress(self, progress: dict[str, Any]) -> None:
        self._check_size(progress.get("total_bytes") or progress.get("downloaded_bytes"))
        if self.has_timed_out or time.monotonic() > self._deadline_s:
            raise RetryLaterError(
                Reason.DOWNLOAD_FAILED, f"timed out after download.max_minutes={self._settings.max_minutes:g}"
            )

    def _check_size(self, size_bytes: int | None) -> None:
        if size_bytes and size_bytes > 1e6 * self._settings.max_mb:
            raise Rejected(Reason.TOO_LARGE, f"the video exceeds download.max_mb={self._settings.max_mb:g}")

    def _load_cookies(self, path: Path) -> None:
        """Load the cookies from an in-memory copy of `path`, because yt-dlp would otherwise write to that file."""
        try:
            self._ydl.cookiejar.load(io.StringIO(path.read_text(encoding="utf-8-sig"), newline=None))
        except (OSError, ValueError) as error:
            raise AgelineError(
                f"download.cookies: {path} is missing, or is not a cookies.txt in Netscape format."
            ) from error


def require_js_runtime(url: str) -> None:
    """Raise `AgelineError` if `url` is on YouTube and no supported JavaScript runtime is installed.

    Without a runtime, yt-dlp misses YouTube's formats: https://github.com/yt-dlp/yt-dlp/issues/15012
    """
    runtime_types: Any = supported_js_runtimes.value.values()
    runtimes = (runtime_type().info for runtime_type in runtime_types)
    if get_site_name(url) == "youtube.com" and not any(runtime and runtime.supported for runtime in runtimes):
        raise AgelineError(
            "YouTube needs a current JavaScript runtime, and there is none on PATH. Install Deno (`pip install deno`), "
            "or Node.js 22 or later."
        )
