import logging

import pytest

from ageline.datasets.acquisition.source_files import fetch_source_files
from ageline.datasets.hashing import hash_bytes
from ageline.schemas.errors import AgelineError
from ageline.schemas.sources import Source
from support.files import write_files


@pytest.fixture
def archive_bytes(tmp_path_factory):
    return write_files(tmp_path_factory.mktemp("site") / "set.zip", {"001A02.JPG": "one"}).read_bytes()


def create_source(**settings):
    return Source(kind="fgnet", path="raw/set.zip", url="https://example.invalid/files/set.zip", **settings)


def test_missing_file_is_downloaded_once_after_transient_error(workspace, server, archive_bytes):
    server.routes["/set.zip"] = [503, archive_bytes]
    for _ in range(2):
        files = fetch_source_files("mine", create_source(sha256=hash_bytes(archive_bytes).upper()), workspace)
        assert files.names() == ["001A02.JPG"]
    assert len(server.requested_paths) == 2


@pytest.mark.parametrize(
    ("response", "settings", "message"),
    [
        (404, {}, "HTTP 404"),
        (b"<html>Sign in</html>", {}, "login or error page"),
        (b"PK", {"sha256": "0" * 64}, "checksum"),
    ],
)
def test_failed_download_leaves_no_file(workspace, server, response, settings, message):
    server.routes["/set.zip"] = response
    with pytest.raises(AgelineError, match=message):
        fetch_source_files("mine", create_source(**settings), workspace)
    assert list((workspace.root / "raw").iterdir()) == []


def test_absent_source_is_error_unless_optional(workspace, caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("ageline"), "propagate", True)
    with pytest.raises(AgelineError, match="absent, and not `optional`"):
        fetch_source_files("agfw", Source(kind="agfw", path="a.zip"), workspace)
    with caplog.at_level(logging.INFO, "ageline"):
        assert fetch_source_files("agfw", Source(kind="agfw", path="a.zip", optional=True), workspace) is None
    assert "is skipped" in caplog.text
    assert "Get it from https://" in caplog.text
