"""Downloads one file from a direct URL."""

import os
import posixpath
import tarfile
import time
import zipfile
from importlib.metadata import version
from itertools import count
from pathlib import Path
from urllib.parse import urlsplit

import requests

from ...schemas.errors import AgelineError
from ...schemas.reasons import Reason, Rejected
from ..file_io import write_atomically
from ..hashing import hash_file
from ..storage.archive import is_archive
from .address_guard import TrustedHosts, restrict_connections
from .errors import get_retry_delay

MAX_FILE_RETRIES = 2
FILE_DOWNLOAD_TIMEOUT_S = 30  # For connecting and for each read, not for the whole download.
REQUEST_HEADERS = {"User-Agent": f"ageline/{version('ageline')} (builds research data sets)"}


def resolve_mirror_url(url: str) -> str:
    """Return the URL with the same file name and query under `AGELINE_MIRROR`, or `url` if that is not set."""
    mirror_url = os.environ.get("AGELINE_MIRROR", "").rstrip("/")
    url_parts = urlsplit(url)
    if not mirror_url or url.startswith(f"{mirror_url}/"):
        return url
    query_suffix = f"?{url_parts.query}" if url_parts.query else ""
    return f"{mirror_url}/{posixpath.basename(url_parts.path)}{query_suffix}"


def download_file(url: str, target_path: Path, sha256: str | None) -> None:
    """Download `url` to `target_path` atomically, and verify the checksum `sha256` if it is given."""
    url = resolve_mirror_url(url)
    with write_atomically(target_path) as temporary_path:
        for attempt in count():
            try:
                with restrict_connections(TrustedHosts([url, url.replace("http://", "https://", 1)])):
                    _stream_url_to_file(url, temporary_path)
                break
            except Rejected as rejected:
                raise AgelineError(f"Could not download {url}: it redirects to a private address.") from rejected
            except requests.RequestException as error:
                rejected = _classify_request_error(error)
                delay_s = get_retry_delay(rejected, attempt, MAX_FILE_RETRIES)
                if delay_s is None:
                    raise AgelineError(f"Could not download {url} ({rejected.detail}).") from error
                time.sleep(delay_s)
        if sha256:
            actual_sha256 = hash_file(temporary_path)
            if actual_sha256 != sha256.lower():
                raise AgelineError(f"{url} has the sha256 checksum {actual_sha256}, but {sha256} is expected.")
        if is_archive(target_path.name) and not (
            zipfile.is_zipfile(temporary_path) or tarfile.is_tarfile(temporary_path)
        ):
            raise AgelineError(f"The response from {url} is not a zip or tar archive. It may be a login or error page.")


def _stream_url_to_file(url: str, target_path: Path) -> None:
    with (
        requests.get(url, headers=REQUEST_HEADERS, stream=True, timeout=FILE_DOWNLOAD_TIMEOUT_S) as response,
        target_path.open("wb") as file,
    ):
        response.raise_for_status()
        for chunk in response.iter_content(2**20):
            file.write(chunk)


def _classify_request_error(error: requests.RequestException) -> Rejected:
    if error.response is None:
        return Rejected(Reason.DOWNLOAD_FAILED, type(error).__name__)
    status = error.response.status_code
    return Rejected(Reason.DOWNLOAD_FAILED, f"HTTP {status}", retryable=status >= 500 or status == 429)
