"""Videos, reference photos and archives reach a private address only if it is trusted. All servers are on loopback."""

import pytest

from ageline.datasets.download.address_guard import SourceAccess
from ageline.datasets.download.file import download_file
from ageline.datasets.download.reference_photos import ReferenceDownloader
from ageline.datasets.download.site_throttle import SiteThrottle
from ageline.datasets.download.videos import VideoDownloader
from ageline.schemas.errors import AgelineError
from ageline.schemas.reasons import Rejected
from ageline.schemas.sources import DownloadSettings, Source
from support.commands import run_command, skip_without_namespaces
from support.files import collect_test_source, write_files
from support.server import serve_mock_site

DATA = bytes(range(256))


def create_redirect_handler(url):
    def send_redirect(handler):
        handler.send_response(302)
        handler.send_header("Location", url)
        handler.end_headers()

    return send_redirect


@pytest.fixture
def servers(monkeypatch):
    """Yield two servers. The first redirects and links to a file on the second."""
    monkeypatch.delenv("AGELINE_MIRROR")
    with serve_mock_site() as entry_server, serve_mock_site() as private_server:
        private_server.routes["/a.mp4"] = DATA
        entry_server.routes["/redirect.mp4"] = create_redirect_handler(f"{private_server.url}/a.mp4")
        entry_server.routes["/page.html"] = f'<html><video src="{private_server.url}/a.mp4"></video></html>'.encode()
        yield entry_server, private_server


def download_media(workspace, media_type, url, allow_hosts=(), source_name="mine"):
    settings = DownloadSettings(retries=0)
    access = SourceAccess.create(source_name, Source(kind="interviews", path="a", allow_hosts=allow_hosts), settings)
    if media_type == "video":
        return VideoDownloader(settings, workspace, SiteThrottle(0, 0), access).fetch_video(url)[0].read()
    return (
        ReferenceDownloader(settings.wikipedia, workspace.downloads_directory, SiteThrottle(0, 0), access)
        .fetch_photo(url)
        .read()
    )


@pytest.mark.parametrize("media_type", ["video", "photo"])
@pytest.mark.parametrize("host", ["127.0.0.1", "localhost"])
def test_private_host_needs_allow_hosts(workspace, servers, media_type, host):
    url = f"{servers[1].url}/a.mp4".replace("127.0.0.1", host)
    with pytest.raises(Rejected, match="forbidden_address"):
        download_media(workspace, media_type, url)
    assert servers[1].requested_paths == []
    assert download_media(workspace, media_type, url, [host]) == DATA
    with pytest.raises(Rejected, match="forbidden_address"):  # The download is not shared with other sources.
        download_media(workspace, media_type, url, source_name="other")


@pytest.mark.parametrize(
    ("media_type", "path"), [("video", "redirect.mp4"), ("video", "page.html"), ("photo", "redirect.mp4")]
)
def test_trusted_host_cannot_redirect_or_link_to_untrusted_host(workspace, servers, media_type, path):
    entry_server, private_server = servers
    with pytest.raises(Rejected, match="forbidden_address"):
        download_media(workspace, media_type, f"{entry_server.url}/{path}", [entry_server.url])
    assert private_server.requested_paths == []
    assert (
        download_media(workspace, media_type, f"{entry_server.url}/{path}", [entry_server.url, private_server.url])
        == DATA
    )


def test_private_address_is_not_requested_through_proxy(workspace, servers, monkeypatch):
    proxy, private_server = servers
    monkeypatch.setenv("http_proxy", proxy.url)
    for name in ("no_proxy", "NO_PROXY"):
        monkeypatch.delenv(name, raising=False)
    with pytest.raises(Rejected, match="forbidden_address"):
        download_media(workspace, "video", f"{private_server.url}/a.mp4")
    assert proxy.requested_paths == private_server.requested_paths == []


def test_archive_download_follows_no_redirect_to_private_address(tmp_path, servers):
    entry_server, private_server = servers
    with pytest.raises(AgelineError, match="private address"):
        download_file(f"{entry_server.url}/redirect.mp4", tmp_path / "a", None)
    assert private_server.requested_paths == []


HTTPS_UPGRADE_SCRIPT = """
import ssl, threading
from http.server import HTTPServer, SimpleHTTPRequestHandler
from pathlib import Path
from ageline.datasets.download.file import download_file

class RedirectHandler(SimpleHTTPRequestHandler):
    def do_GET(self):
        self.send_response(301)
        self.send_header("Location", "https://localhost" + self.path)
        self.end_headers()

http_server = HTTPServer(("127.0.0.1", 80), RedirectHandler)
https_server = HTTPServer(("127.0.0.1", 443), SimpleHTTPRequestHandler)
context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
context.load_cert_chain("certificate.pem", "key.pem")
https_server.socket = context.wrap_socket(https_server.socket, server_side=True)
for server in (http_server, https_server):
    threading.Thread(target=server.serve_forever, daemon=True).start()
download_file("http://localhost/labels.csv", Path("downloaded.csv"), None)
"""


@pytest.mark.slow
@skip_without_namespaces("-rn")
def test_archive_download_follows_https_upgrade_on_its_own_private_host(tmp_path):
    """The script runs in a separate network namespace, where it can bind ports 80 and 443."""
    write_files(tmp_path, {"labels.csv": DATA, "script.py": HTTPS_UPGRADE_SCRIPT})
    certificate_command = (
        "openssl req -x509 -newkey rsa:2048 -nodes -keyout key.pem -out certificate.pem -subj /CN=localhost "
        "-addext subjectAltName=DNS:localhost"
    )
    script = f"{certificate_command} && ip link set lo up && python script.py"
    environment = {"AGELINE_MIRROR": None, "REQUESTS_CA_BUNDLE": "certificate.pem", "no_proxy": "localhost"}
    run_command(tmp_path, "unshare", "-rn", "sh", "-c", script, **environment)
    assert (tmp_path / "downloaded.csv").read_bytes() == DATA


@pytest.mark.parametrize("parent_segment", ["..", "%2e%2e", "%2E.", "sub%2f..%2f.."])
def test_http_table_reads_nothing_above_its_directory(workspace, server, parent_segment):
    server.routes |= {
        "/set/t.csv": f"file,age\na.jpg,3\n{parent_segment}/private/b.jpg,4\n".encode(),
        "/set/a.jpg": DATA,
    }
    server.routes["/private/b.jpg"] = DATA
    listing = collect_test_source(workspace, "table", f"{server.url}/set/t.csv")
    assert [record.origin for record in listing.photos] == ["a.jpg"]
    assert [reject.reason for reject in listing.rejects] == ["forbidden_address"]
