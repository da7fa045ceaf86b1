"""Video downloads, tested with the real yt-dlp against a loopback server."""

import json
import time

import pytest

from ageline.datasets.download.address_guard import SourceAccess
from ageline.datasets.download.errors import classify_download_error
from ageline.datasets.download.site_throttle import SiteThrottle
from ageline.datasets.download.videos import VideoDownloader, clear_video_failures
from ageline.datasets.download.ytdlp import require_js_runtime
from ageline.datasets.video.decoder import read_frames
from ageline.schemas.errors import AgelineError
from ageline.schemas.reasons import Rejected
from ageline.schemas.sources import DownloadSettings, Source
from support.videos import create_indexed_frames, decode_frame_index, write_video
from support.web import serve_search

DATA = bytes(range(256)) * 1000


def create_downloader(workspace, **settings):
    settings = DownloadSettings(**{"retries": 0} | settings)
    access = SourceAccess.create("mine", Source(kind="interviews", path="a", allow_hosts="127.0.0.1"), settings)
    return VideoDownloader(settings, workspace, SiteThrottle(settings.pause_s, settings.retries), access)


def get_reject_reason(downloader, url):
    with pytest.raises(Rejected) as exception_info:
        downloader.fetch_video(url)
    return exception_info.value.reason


def create_stream_handler(chunks, pause_s=0, content_length=None):
    def send_chunks(handler):
        handler.send_response(200)
        handler.send_header("Content-Type", "video/mp4")
        if content_length:
            handler.send_header("Content-Length", str(content_length))
        handler.end_headers()
        for chunk in chunks:
            handler.wfile.write(chunk)
            time.sleep(pause_s)

    return send_chunks


def serve_hls(server, tmp_path):
    (tmp_path / "hls").mkdir()
    write_video(
        tmp_path / "hls/low.m3u8",
        create_indexed_frames(150),
        g="25",
        container_options={"hls_time": "2", "hls_list_size": "0"},
    )
    server.routes |= {f"/{file.name}": file.read_bytes() for file in (tmp_path / "hls").iterdir()}
    server.routes["/high.m3u8"] = server.routes["/low.m3u8"].replace(b"low", b"high")
    variants = [("1920x1080", "high"), ("640x360", "low")]
    lines = (f"#EXT-X-STREAM-INF:BANDWIDTH={size[:3]}000,RESOLUTION={size}\n{name}.m3u8\n" for size, name in variants)
    server.routes["/all.m3u8"] = f"#EXTM3U\n{''.join(lines)}".encode()


def test_video_is_downloaded_once_and_kept_after_url_disappears(workspace, server):
    server.routes["/a.mp4"] = DATA
    assert create_downloader(workspace).fetch_video(f"{server.url}/a.mp4")[0].read() == DATA
    server.routes.clear()
    video, listing = create_downloader(workspace).fetch_video(f"{server.url}/a.mp4")
    assert (video.read(), listing.uploaded) == (DATA, None)


def test_page_provides_video_title_and_upload_year(workspace, server):
    server.routes["/a.mp4"] = DATA
    metadata = {
        "@context": "https://schema.org",
        "@type": "VideoObject",
        "name": "Talk, 1985",
        "uploadDate": "2020-05-01",
    }
    script = json.dumps(metadata | {"contentUrl": f"{server.url}/a.mp4"})
    server.routes["/watch.html"] = f'<html><script type="application/ld+json">{script}</script></html>'.encode()
    server.routes["/embed.html"] = b'<html><video src="a.mp4"></video><video src="gone.mp4"></video></html>'
    video, listing = create_downloader(workspace).fetch_video(f"{server.url}/watch.html")
    assert (video.read(), listing.title, listing.uploaded) == (DATA, "Talk, 1985", 2020)
    assert create_downloader(workspace).fetch_video(f"{server.url}/embed.html")[0].read() == DATA


def test_hls_respects_max_height_and_rejects_missing_fragment(workspace, server, tmp_path):
    serve_hls(server, tmp_path)
    server.routes["/low1.ts"] = [404, server.routes["/low1.ts"]]
    assert get_reject_reason(create_downloader(workspace), f"{server.url}/all.m3u8") == "download_failed"
    video, _ = create_downloader(workspace).fetch_video(f"{server.url}/all.m3u8")
    assert [decode_frame_index(frame) for frame in read_frames(video)] == list(range(150))
    assert (server.requested_paths.count("/low0.ts"), server.requested_paths.count("/high0.ts")) == (1, 0)
    assert get_reject_reason(create_downloader(workspace, max_height=240), f"{server.url}/all.m3u8") == "too_large"


def test_interrupted_download_resumes(workspace, server):
    range_headers = []

    def send_remainder(handler):
        range_headers.append(handler.headers["Range"])
        handler.reply(DATA)

    send_truncated = create_stream_handler([DATA[:200_000]], content_length=len(DATA))
    server.routes["/a.mp4"] = [DATA, send_truncated, DATA, send_remainder]
    assert get_reject_reason(create_downloader(workspace), f"{server.url}/a.mp4") == "download_failed"
    assert create_downloader(workspace).fetch_video(f"{server.url}/a.mp4")[0].read() == DATA
    assert range_headers[0].startswith("bytes=") and range_headers != ["bytes=0-"]


@pytest.mark.parametrize("response", [DATA, create_stream_handler([DATA] * 100)])
def test_oversized_download_leaves_no_file(workspace, server, response):
    server.routes["/a.mp4"] = response
    assert get_reject_reason(create_downloader(workspace, max_mb=0.1), f"{server.url}/a.mp4") == "too_large"
    assert [file.parent.name for file in workspace.downloads_directory.rglob("*.*")] == ["gone"]
    assert create_downloader(workspace).fetch_video(f"{server.url}/a.mp4")


def test_slow_download_times_out(workspace, server):
    server.routes |= {"/slow.mp4": create_stream_handler([b"x"] * 3000, 0.1), "/a.mp4": DATA}
    downloader = create_downloader(workspace, max_minutes=0.03, retries=2)
    assert get_reject_reason(downloader, f"{server.url}/slow.mp4") == "download_failed"
    assert downloader.fetch_video(f"{server.url}/a.mp4")[0].read() == DATA


@pytest.mark.parametrize(
    ("response", "expected", "is_cached"),
    [
        (404, "removed", True),
        (b"<html>Nothing here</html>", "no_video", True),
        (401, "login_required", False),
        (429, "rate_limited", False),
        (503, "download_failed", False),
    ],
)
def test_only_permanent_failure_is_cached(workspace, server, response, expected, is_cached):
    server.routes["/a.html"] = response
    url = f"{server.url}/a.html"
    assert get_reject_reason(create_downloader(workspace), url) == expected
    server.routes |= {"/a.html": b'<html><video src="a.mp4"></video></html>', "/a.mp4": DATA}
    if is_cached:
        assert get_reject_reason(create_downloader(workspace), url) == expected
        clear_video_failures(workspace)
    assert create_downloader(workspace).fetch_video(url)[0].read() == DATA


def test_transient_error_is_retried_but_rate_limited_site_is_skipped(workspace, server):
    server.routes |= {"/a.mp4": [503, DATA], "/b.mp4": 429, "/c.mp4": DATA}
    downloader = create_downloader(workspace, retries=2)
    assert downloader.fetch_video(f"{server.url}/a.mp4")
    assert [get_reject_reason(downloader, f"{server.url}/{name}.mp4") for name in "bc"] == ["rate_limited"] * 2
    assert (server.requested_paths.count("/b.mp4"), server.requested_paths.count("/c.mp4")) == (1, 0)


def test_requests_respect_site_pause(monkeypatch):
    pauses = []
    monkeypatch.setattr(time, "sleep", pauses.append)
    throttle = SiteThrottle(None, 0)
    for host in ("a.invalid", "b.invalid", "www.a.invalid", "127.0.0.1", "127.0.0.1"):
        throttle.send_request(f"http://{host}/", lambda: None)
    assert [pause > 1 for pause in pauses] == [False, False, True, False, False]


def test_cookies_are_sent_without_modifying_cookie_file(workspace, server):
    server.routes["/a.mp4"] = lambda handler: (
        handler.reply(DATA) if handler.headers["Cookie"] == "id=7" else handler.send_error(401)
    )
    with pytest.raises(AgelineError, match="Netscape"):
        create_downloader(workspace, cookies="cookies.txt").fetch_video(f"{server.url}/a.mp4")
    cookie_bytes = b"# Netscape HTTP Cookie File\r\n127.0.0.1\tFALSE\t/\tFALSE\t0\tid\t7\r\n"
    (workspace.root / "cookies.txt").write_bytes(cookie_bytes)
    assert create_downloader(workspace, cookies="cookies.txt").fetch_video(f"{server.url}/a.mp4")[0].read() == DATA
    assert (workspace.root / "cookies.txt").read_bytes() == cookie_bytes


def test_search_query_is_escaped(workspace, server):
    query = "Zoë & co #1 {x} 100%"
    serve_search(server, {query: [{"link": "/a.mp4", "title": "T", "guid": "g", "pubDate": "1 May 2020 10:00:00 GMT"}]})
    (result,) = create_downloader(workspace).search_videos(query)
    assert (result.url, result.title, result.uploaded) == (f"{server.url}/a.mp4", "T", 2020)


@pytest.mark.parametrize(
    ("message", "expected"),
    [
        ("Sign in to confirm you’re not a bot. Use --cookies-from-browser", "rate_limited"),
        ("Video unavailable. This content isn't available, try again later.", "rate_limited"),
        ("Video unavailable. This content isn’t available.", "download_failed"),
        ("Video unavailable", "download_failed"),
        ("Private video. Sign in if you've been granted access to this video", "private"),
        ("Sign in to confirm your age. This video may be inappropriate for some users.", "login_required"),
        ("Video unavailable. This video has been removed by the uploader", "removed"),
        ("Unsupported URL: http://h.invalid/login/captcha", "no_video"),
    ],
)
def test_block_is_not_classified_as_removal(message, expected):
    assert classify_download_error(f"ERROR: [youtube] abc: {message}").reason == expected


def test_youtube_without_javascript_runtime_reports_single_error(monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path))
    require_js_runtime("http://127.0.0.1/a.mp4")
    with pytest.raises(AgelineError, match="JavaScript runtime"):
        require_js_runtime("https://youtu.be/abc")
