"""Photo downloads from URL lists, tested against loopback servers."""

import gzip
import hashlib
import threading
import time
from email.utils import formatdate

import pandas as pd
import pytest

from ageline.datasets.acquisition.url_photos import download_url_photos
from ageline.datasets.download import store
from ageline.datasets.download.address_guard import is_public_address
from ageline.schemas.sources import DownloadSettings, Source
from support.files import collect_test_source, write_files
from support.server import serve_mock_site

POLICY_PATHS = {"/robots.txt", "/.well-known/tdmrep.json"}


@pytest.fixture(autouse=True)
def shorten_retry_delay(monkeypatch):
    monkeypatch.setattr("ageline.datasets.download.errors.FIRST_RETRY_DELAY_S", 0.01)


@pytest.fixture
def download_photos(workspace, server):
    """Return a function that downloads `rows` and maps each URL path to its bytes or its reject reason.

    The function's `retryable_count` attribute is the number of retryable rejects of its last call.
    """

    def download_photos(*rows, allow_hosts=(server.url,), header="url", retry_failed=False, **settings):
        text = "".join(f"{server.url * row.startswith('/')}{row}\n" for row in rows)
        path = write_files(workspace.root, {"list.csv": f"{header}\n{text}"}) / "list.csv"
        source = Source(kind="urls", path=str(path), allow_hosts=list(allow_hosts))
        listing = collect_test_source(workspace, "urls", path)
        download_url_photos("mine", source, listing, DownloadSettings(**settings), workspace, retry_failed)
        download_photos.retryable_count = sum(reject.retryable for reject in listing.rejects)
        assert len(listing.photos) + len(listing.rejects) == len(rows)
        outcomes = {record.origin: record.blob.read() for record in listing.photos}
        outcomes |= {reject.origin: reject.reason for reject in listing.rejects}
        return {origin.removeprefix(server.url): outcome for origin, outcome in outcomes.items()}

    return download_photos


def create_handler(status=200, body=b"photo", **headers):
    def send_response(handler):
        handler.send_response(status)
        for name, value in (headers | {"Content_Length": len(body)}).items():
            handler.send_header(name.replace("_", "-"), value)
        handler.end_headers()
        handler.wfile.write(body)

    return send_response


def create_endless_handler(chunk, pause_s):
    def send_response(handler):
        handler.send_response(200)
        handler.end_headers()
        while True:
            handler.wfile.write(chunk)
            time.sleep(pause_s)

    return send_response


def list_photo_requests(server):
    return [path for path in server.requested_paths if path not in POLICY_PATHS]


@pytest.mark.parametrize(
    ("name", "data"),
    [
        ("l.txt", "# Found by search\n\nhttp://h.invalid/a,b\r\nhttp://h.invalid/c\n"),
        ("l.txt.gz", gzip.compress(b"http://h.invalid/a,b\nhttp://h.invalid/c", mtime=0)),
        ("l.csv", 'URL\nhttp://h.invalid/a,b\n"http://h.invalid/c"\n'),
        ("l.tsv", "caption\timage_url\nx\thttp://h.invalid/a,b\ny\thttp://h.invalid/c\n"),
        ("l.parquet", pd.DataFrame({"URL": ["http://h.invalid/a,b", "http://h.invalid/c"], "TEXT": "x"}).to_parquet()),
    ],
    ids=lambda value: value if len(value) < 12 else "",
)
def test_url_list_is_read_in_every_img2dataset_format(workspace, name, data):
    listing = collect_test_source(
        workspace, "urls", write_files(workspace.root, {name: data}) / name, given={"age": "20-24"}
    )
    assert [(record.url, record.label.age_max) for record in listing.url_photos] == [
        ("http://h.invalid/a,b", 24),
        ("http://h.invalid/c", 24),
    ]


def test_only_transient_failures_are_retried_after_row_reorder(server, download_photos):
    server.routes |= {"/a": b"a", "/b": [503, b"b"], "/c": [500, 500, b"c"], "/new": b"new", "/page": b"<html>"}
    outcomes = download_photos("/a", "/a", "/b", "/c", "/gone", "/page", retries=1)
    assert outcomes == {"/a": b"a", "/b": b"b", "/c": "download_failed", "/gone": "removed", "/page": "download_failed"}
    assert (
        download_photos.retryable_count,
        list_photo_requests(server).count("/a"),
        server.requested_paths.count("/robots.txt"),
    ) == (2, 1, 1)
    server.requested_paths.clear()
    assert download_photos("/new", "/a", "/b", "/c", "/gone")["/c"] == b"c"
    assert (sorted(list_photo_requests(server)), download_photos.retryable_count) == (["/c", "/new"], 0)
    server.routes["/gone"] = b"back"
    assert download_photos("/gone", retry_failed=True) == {"/gone": b"back"}


def test_persistent_failure_expires_but_rate_limit_does_not(server, download_photos, monkeypatch):
    monkeypatch.setattr(store, "RETRY_WINDOW_S", 1e-6)
    server.routes |= {"/a": 500, "/b": create_handler(429, Retry_After=0)}
    for expected_retryable_count in (2, 1):
        assert download_photos("/a", "/b", retries=0, host_connections=1) == {
            "/a": "download_failed",
            "/b": "rate_limited",
        }
        assert download_photos.retryable_count == expected_retryable_count


def test_slow_or_oversized_response_is_aborted(server, download_photos):
    gzip_bomb = create_handler(body=gzip.compress(bytes(10**7)), Content_Encoding="gzip")
    server.routes |= {
        "/stream": create_endless_handler(bytes(2**16), 0),
        "/drip": create_endless_handler(b"x", 0.05),
        "/bomb": gzip_bomb,
        "/a": b"a",
    }
    server.routes["/loop"] = create_handler(302, Location="/loop")
    server.routes["/cut"] = lambda handler: handler.wfile.write(b"HTTP/1.1 200 OK\r\nContent-Length: 99\r\n\r\nab")
    assert download_photos("/stream", "/drip", "/bomb", "/loop", "/cut", "/a", photo_max_mb=1, photo_max_s=1.5) == {
        **dict.fromkeys(("/stream", "/bomb"), "too_large"),
        **dict.fromkeys(("/drip", "/loop", "/cut"), "download_failed"),
        "/a": b"a",
    }


def test_url_is_sent_verbatim_and_invalid_url_is_isolated(server, download_photos):
    server.routes |= {"/a%2Fb?s=%3A%7E": b"a", "/caf%E9": b"b", "/%C3%A9%20x": b"c", "/busy": b'{"error": "busy"}'}
    server.routes |= {
        "/latin": create_handler(302, Location="/café"),
        "/broken": create_handler(302, Location="http://[]@"),
    }
    assert download_photos("/a%2Fb?s=%3A%7E", "/latin", "/é x", "/broken", "/busy") == {
        **{"/a%2Fb?s=%3A%7E": b"a", "/latin": b"b", "/é x": b"c"},
        **{"/broken": "bad_label", "/busy": "download_failed"},
    }


@pytest.mark.parametrize("response", [create_handler(503, Retry_After=0), lambda handler: None])
def test_failing_host_is_skipped(server, download_photos, response):
    server.routes["/a"] = response
    assert (
        len(download_photos(*(f"/a?{index}" for index in range(40)), host_connections=1))
        == download_photos.retryable_count
        == 40
    )
    assert len(list_photo_requests(server)) <= 16


def test_retry_after_is_respected(server, download_photos):
    request_times = []
    server.routes["/a"] = [
        lambda handler: request_times.append(time.time()) or create_handler(429, Retry_After=1)(handler),
        lambda handler: request_times.append(time.time()) or handler.reply(b"a"),
    ]
    assert download_photos("/a") == {"/a": b"a"}
    assert request_times[1] - request_times[0] >= 1


def test_long_retry_after_persists_across_builds(server, download_photos):
    server.routes |= {"/a": create_handler(503, Retry_After=formatdate(time.time() + 3600, usegmt=True)), "/b": b"b"}
    for _ in range(2):
        assert download_photos("/a", "/b", host_connections=1) == {"/a": "rate_limited", "/b": "rate_limited"}
        assert (list_photo_requests(server), download_photos.retryable_count) == (["/a"], 2)


def test_download_respects_host_connection_limit_and_sends_user_agent(server, download_photos):
    barrier = threading.Barrier(3, timeout=20)
    lock = threading.Lock()
    active_requests = []
    concurrency_samples = []
    user_agents = set()

    def send_response(handler):
        with lock:
            active_requests.append(1)
            concurrency_samples.append(len(active_requests))
        user_agents.add(handler.headers["User-Agent"].split("/")[0])
        barrier.wait()
        time.sleep(0.02)
        active_requests.pop()
        handler.reply(b"a")

    server.routes["/a"] = send_response
    assert set(download_photos(*(f"/a?{index}" for index in range(12)), host_connections=3).values()) == {b"a"}
    assert (max(concurrency_samples), user_agents) == (3, {"ageline"})


@pytest.mark.parametrize(
    ("robots_response", "settings"), [(b"User-agent: *\nCrawl-delay: 0.2", {}), (404, {"host_requests_per_s": 5})]
)
def test_download_respects_host_rate_limit(server, download_photos, robots_response, settings):
    server.routes |= {"/robots.txt": robots_response, "/a": b"a"}
    start_time = time.monotonic()
    assert len(download_photos(*(f"/a?{index}" for index in range(4)), **settings)) == 4
    assert time.monotonic() - start_time >= 0.6


def test_opt_outs_are_respected_after_redirect(server, download_photos):
    server.routes |= {
        "/robots.txt": b"User-agent: *\nDisallow: /*.gif$\nDisallow: /private/\nAllow: /private/ok",
        "/.well-known/tdmrep.json": b'[{"location": "/press/free", "tdm-reservation": 0},'
        b' {"location": "/press/*", "tdm-reservation": 1}]',
        "/noai": create_handler(X_Robots_Tag="max-snippet: 5, NoAI"),
        "/us": create_handler(X_Robots_Tag="ageline: noimageindex"),
        "/others": create_handler(X_Robots_Tag="otherbot: noindex, noai"),
        "/tdm": create_handler(tdm_reservation=1),
        "/via": create_handler(302, Location="/private/a"),
        **dict.fromkeys(("/private/ok", "/press/free"), b"photo"),
    }
    opted_out_paths = ["/a.gif", "/private/a", "/press/a", "/noai", "/us", "/tdm", "/via"]
    allowed_paths = ["/private/ok", "/press/free", "/others"]
    expected = dict.fromkeys(opted_out_paths, "opted_out") | dict.fromkeys(allowed_paths, b"photo")
    assert download_photos(*opted_out_paths, *allowed_paths) == expected
    assert not set(list_photo_requests(server)) & set(opted_out_paths[:3])


def test_host_with_unreadable_robots_txt_is_skipped(server, download_photos):
    server.routes |= {"/robots.txt": 500, "/a": b"a"}
    assert download_photos("/a") == {"/a": "download_failed"}
    assert (list_photo_requests(server), download_photos.retryable_count) == ([], 1)


def test_download_checksum_is_verified(server, download_photos):
    server.routes["/a"] = b"a"
    rows = (
        f"/a?{index},{checksum}" for index, checksum in enumerate((hashlib.md5(b"a").hexdigest().upper(), "0" * 32, ""))
    )
    assert download_photos(*rows, header="url,MD5") == {"/a?0": b"a", "/a?1": "bad_checksum", "/a?2": b"a"}


def test_url_list_cannot_reach_local_file_or_private_address(workspace, server, download_photos):
    photo_path = write_files(workspace.root, {"secret.jpg": "secret"}) / "secret.jpg"
    with serve_mock_site() as private_server:
        private_server.routes["/a"] = b"a"
        port = private_server.url.rpartition(":")[2]
        server.routes |= {
            "/via": create_handler(302, Location=f"{private_server.url}/a"),
            "/file": create_handler(302, Location=photo_path.as_uri()),
        }
        hosts = ("127.0.0.1", "localhost", "127.1", "2130706433", "[::ffff:127.0.0.1]")
        rows = ("/via", "/file", photo_path.as_uri(), "secret.jpg", *(f"http://{host}:{port}/a" for host in hosts))
        assert set(download_photos(*rows).values()) == {"forbidden_address"}
        assert (private_server.requested_paths, download_photos.retryable_count) == ([], 0)
        assert download_photos("/via", allow_hosts=["127.0.0.1"]) == {"/via": b"a"}


def test_proxy_does_not_bypass_private_address_check(server, download_photos, monkeypatch):
    with serve_mock_site() as proxy:
        monkeypatch.setenv("http_proxy", proxy.url)
        monkeypatch.setenv("no_proxy", "h.invalid")
        proxy.routes[f"{server.url}/a"] = b"by proxy"
        assert (download_photos("/a", allow_hosts=[]), proxy.requested_paths) == ({"/a": "forbidden_address"}, [])
        assert (download_photos("/a"), server.requested_paths) == ({"/a": b"by proxy"}, [])


def test_only_global_addresses_are_public():
    private_addresses = (
        "10.0.0.1",
        "192.168.0.1",
        "169.254.0.1",
        "100.64.0.1",
        "0.0.0.0",
        "224.0.0.1",
        "::1",
        "fd00::1",
        "0x7f.1",
    )
    assert not any(
        map(is_public_address, (*private_addresses, "fe80::1", "::ffff:10.0.0.1", "64:ff9b::a00:1", "2002:a00:1::"))
    )
    assert all(map(is_public_address, ("93.184.215.14", "2606:2800::1", "::ffff:93.184.215.14")))
