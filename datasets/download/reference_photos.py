"""Downloads reference photos by URL, and looks up a person's photo on Wikipedia."""

import asyncio
import html
import json
import re
from pathlib import Path
from typing import Any
from urllib.parse import urlencode

from ...schemas.reasons import Reason, Rejected
from ..file_io import FileSlice, write_bytes
from ..hashing import hash_bytes, hash_json
from ..tables.dates import YEAR_REGEX
from .address_guard import SourceAccess, TrustedHosts
from .errors import RetryLaterError, classify_download_error
from .file import resolve_mirror_url
from .http_client import HttpClient, HttpResponse
from .photos import MAX_REDIRECTS, REDIRECT_STATUSES, parse_web_url
from .pins import PinnedPhoto
from .site_throttle import SiteThrottle

MAX_REFERENCE_BYTES = 2**26
REFERENCE_TIMEOUT_S = 120
REFERENCE_WIDTH_PX = 960  # One of the thumbnail widths that Wikimedia pregenerates.
REFERENCE_REQUEST_INTERVAL_S = 1


class ReferenceDownloader:
    def __init__(
        self, wikipedia_url: str, downloads_directory: Path, throttle: SiteThrottle, access: SourceAccess
    ) -> None:
        self._wikipedia_url = wikipedia_url
        self._downloads_directory = downloads_directory
        self._throttle = throttle
        self._access = access

    def fetch_photo(self, url: str) -> FileSlice:
        """Return the photo at `url`, and download it unless it is already stored."""
        path = self._access.resolve_download_path(get_reference_path(self._downloads_directory, url))
        if not path.is_file():
            data = self._fetch_bytes(url)
            if data.lstrip().startswith(b"<"):
                raise Rejected(Reason.UNREADABLE, "the response is a web page, not a photo")
            write_bytes(path, data)
        data = path.read_bytes()
        return FileSlice(str(path), 0, len(data), hash_bytes(data), is_cached=True)

    def find_wikipedia_photo(self, person: str) -> PinnedPhoto:
        """Return the freely licensed lead image of the Wikipedia article whose title is `person`."""
        article = self._query_page(person, prop="pageimages", piprop="name", pilicense="free", redirects=1)
        image_name = article.get("pageimage")
        if image_name:
            file_page = self._query_page(
                f"File:{image_name}", prop="imageinfo", iiprop="url|extmetadata", iiurlwidth=REFERENCE_WIDTH_PX
            )
            image_info = (file_page.get("imageinfo") or [{}])[0]
            metadata = {
                key: _strip_html(str(field.get("value", "")))
                for key, field in (image_info.get("extmetadata") or {}).items()
            }
            url = image_info.get("thumburl") or image_info.get("url")
            license_name = metadata.get("LicenseShortName")
            if url and license_name:
                year_match = re.search(rf"\b{YEAR_REGEX}\b", metadata.get("DateTimeOriginal", ""))
                return PinnedPhoto(
                    url=url,
                    page=image_info.get("descriptionurl"),
                    licence=license_name,
                    author=metadata.get("Artist", "")[:200] or None,
                    year=int(year_match[0]) if year_match else None,
                )
        raise Rejected(Reason.NO_REFERENCE, "Wikipedia has no freely licensed photo under the person's name")

    def _query_page(self, title: str, **parameters: Any) -> dict[str, Any]:
        query = {"action": "query", "format": "json", "formatversion": 2, "titles": title.replace("|", " ")}
        body = self._fetch_bytes(f"{self._wikipedia_url}?{urlencode(query | parameters)}", allow_permanent=False)
        try:
            return json.loads(body)["query"]["pages"][0]
        except ValueError, LookupError, TypeError:
            raise Rejected(Reason.DOWNLOAD_FAILED, "the response from download.wikipedia cannot be parsed") from None

    def _fetch_bytes(self, url: str, allow_permanent: bool = True) -> bytes:
        def request_body() -> bytes:
            response = asyncio.run(_fetch_response(resolve_mirror_url(url), self._access.trusted_hosts))
            if response.status != 200:
                error_text = f"HTTP Error {response.status}"
                raise classify_download_error(error_text, allow_permanent)
            if response.is_truncated:
                raise Rejected(Reason.TOO_LARGE, f"the response exceeds the limit of {MAX_REFERENCE_BYTES >> 20} MB")
            return response.body

        return self._throttle.send_request(resolve_mirror_url(url), request_body, REFERENCE_REQUEST_INTERVAL_S)


def get_reference_path(downloads_directory: Path, url: str) -> Path:
    return downloads_directory / "references" / hash_json(url)[:32]


async def _fetch_response(url: str, trusted_hosts: TrustedHosts) -> HttpResponse:
    """Request `url`, following up to MAX_REDIRECTS redirects."""
    current_url = parse_web_url(url)
    async with HttpClient(trusted_hosts) as client:
        for _ in range(1 + MAX_REDIRECTS):
            response = await client.get(current_url, MAX_REFERENCE_BYTES, REFERENCE_TIMEOUT_S)
            if response.status not in REDIRECT_STATUSES or "Location" not in response.headers:
                return response
            current_url = parse_web_url(response.headers["Location"], current_url)
    raise RetryLaterError(Reason.DOWNLOAD_FAILED, f"the URL redirects more than {MAX_REDIRECTS} times")


def _strip_html(markup: str) -> str:
    return " ".join(html.unescape(re.sub(r"<[^>]*>", " ", markup)).split())
