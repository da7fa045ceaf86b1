"""Fetches the photos of a URL list, with retries, honoring each host's opt-outs and rate limit at every redirect."""

import asyncio
import json
import re
import time
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager, suppress
from email.utils import mktime_tz, parsedate_tz
from fnmatch import fnmatchcase
from typing import Any
from urllib.parse import quote, urljoin, urlsplit

from protego import Protego
from yarl import URL

from ...schemas.reasons import Reason, Rejected
from ...schemas.sources import DownloadSettings
from .errors import RetryLaterError, classify_download_error, get_retry_delay
from .http_client import HostUnreachableError, HttpClient, HttpResponse
from .site_throttle import MAX_CONSECUTIVE_FAILURES, is_loopback_host

ROBOTS_USER_AGENT = "ageline"
ROBOTS_PATH = "/robots.txt"
TDMREP_PATH = "/.well-known/tdmrep.json"
MAX_CRAWL_RULES_BYTES = 2**19  # RFC 9309 requires parsing at least 500 KiB.
# The four X-Robots-Tag directives that img2dataset honors, and `none`, which implies `noindex`.
OPT_OUT_DIRECTIVES = {"noai", "noimageai", "noindex", "noimageindex", "none"}
# These are followed by a colon, like the name of a user agent.
_PARAMETERIZED_DIRECTIVES = {"unavailable_after", "max-snippet", "max-image-preview", "max-video-preview"}

DEFAULT_REQUESTS_PER_S = 10
DEFAULT_BACKOFF_S = 2  # Applies if Retry-After is missing or invalid.
MAX_BACKOFF_S = 60  # The longest Retry-After or Crawl-delay that a build waits for.

MAX_REDIRECTS = 8
REDIRECT_STATUSES = (301, 302, 303, 307, 308)
URL_SAFE_CHARACTERS = "%/:?[]@!$&'()*+,;=~"


class HostSuspendedError(RetryLaterError):
    """The request was not sent because its host is suspended, so the URL itself has not failed."""


class CrawlRules:
    """The rules in a site's robots.txt and tdmrep.json. Pass empty bytes for a missing file."""

    def __init__(self, robots_txt: bytes, tdmrep_json: bytes) -> None:
        self._robots = Protego.parse(robots_txt.decode("utf-8-sig", "replace")) if robots_txt.strip() else None
        self._reservations = _parse_tdm_reservations(tdmrep_json)
        self.crawl_delay_s = (self._robots and self._robots.crawl_delay(ROBOTS_USER_AGENT)) or 0.0

    def check_url(self, url: URL) -> None:
        """Raise `Rejected` if either file opts `url` out."""
        if self._robots and not self._robots.can_fetch(str(url), ROBOTS_USER_AGENT):
            raise Rejected(Reason.OPTED_OUT, "the site's robots.txt disallows the URL")
        for glob, is_reserved in self._reservations:  # The first matching rule applies.
            if any(fnmatchcase(path, glob) for path in (url.path_qs, url.raw_path_qs)):
                if is_reserved:
                    raise Rejected(Reason.OPTED_OUT, "the site's tdmrep.json reserves text and data mining")
                return


class HostRateLimiter:
    """Limits the rate and the concurrency of requests to one host, and holds the host's crawl rules."""

    def __init__(self, host: str, settings: DownloadSettings) -> None:
        self._host = host
        self._host_semaphore = asyncio.Semaphore(settings.host_connections)
        if settings.host_requests_per_s:
            self._interval_s = 1 / settings.host_requests_per_s
        else:
            self._interval_s = 0 if is_loopback_host(host) else 1 / DEFAULT_REQUESTS_PER_S
        self._next_request_s = 0.0
        self._failure_count = 0
        self._suspension_reason: Reason | None = None
        self.rules: dict[tuple[str, int | None], asyncio.Task[CrawlRules]] = {}
        """The tasks that fetch the crawl rules, by scheme and port."""
        self.backoff_until_s = 0.0
        """The Unix time before which the host has asked for no further request."""

    @asynccontextmanager
    async def acquire_slot(self, global_semaphore: asyncio.Semaphore) -> AsyncIterator[None]:
        """Wait until one request may be sent, or raise `HostSuspendedError`.

        `global_semaphore`, which all hosts share, is not held while waiting for this host's rate limit.
        """
        async with self._host_semaphore:
            while not self._suspension_reason:
                wait_s = self._next_request_s - time.monotonic()
                if wait_s > 0:
                    await asyncio.sleep(wait_s)
                    continue
                async with global_semaphore:
                    if self._next_request_s <= time.monotonic() and not self._suspension_reason:
                        self._next_request_s = time.monotonic() + self._interval_s
                        with self._count_failures():
                            yield
                        return
        raise HostSuspendedError(
            self._suspension_reason, f"skipped, because requests to {self._host} are suspended until a later build"
        )

    def apply_crawl_delay(self, delay_s: float) -> None:
        if delay_s > MAX_BACKOFF_S:
            raise Rejected(
                Reason.OPTED_OUT,
                f"the site's robots.txt has a Crawl-delay of {delay_s:g} s, which exceeds {MAX_BACKOFF_S} s",
            )
        self._interval_s = max(self._interval_s, delay_s)
        self._next_request_s = max(self._next_request_s, time.monotonic() + delay_s)

    def apply_retry_after(self, retry_after: str | None) -> None:
        self.back_off_until(time.time() + _parse_retry_after(retry_after))

    def back_off_until(self, until_s: float) -> None:
        """Delay all requests until the Unix time `until_s`. If the wait exceeds MAX_BACKOFF_S, suspend the host."""
        self.backoff_until_s = max(self.backoff_until_s, until_s)
        wait_s = until_s - time.time()
        if wait_s > MAX_BACKOFF_S:
            self.suspend_requests(Reason.RATE_LIMITED)
        else:
            self._next_request_s = max(self._next_request_s, time.monotonic() + wait_s)

    def suspend_requests(self, reason: Reason) -> None:
        self._suspension_reason = self._suspension_reason or reason

    @contextmanager
    def _count_failures(self) -> Iterator[None]:
        try:
            yield
        except HostUnreachableError:
            self._failure_count += 1
            if self._failure_count >= MAX_CONSECUTIVE_FAILURES:
                self.suspend_requests(Reason.DOWNLOAD_FAILED)
            raise
        self._failure_count = 0


class PhotoFetcher:
    def __init__(self, client: HttpClient, settings: DownloadSettings) -> None:
        self._client = client
        self._settings = settings
        self._global_semaphore = asyncio.Semaphore(settings.connections)
        self.limiters: dict[str, HostRateLimiter] = {}

    def get_limiter(self, host: str) -> HostRateLimiter:
        if host not in self.limiters:
            self.limiters[host] = HostRateLimiter(host, self._settings)
        return self.limiters[host]

    async def fetch_photo(self, url: str) -> bytes:
        """Return the content at `url`, or raise `Rejected`."""
        max_mb = self._settings.photo_max_mb
        response = await self._get_with_retries(parse_web_url(url), int(1e6 * max_mb), is_photo=True)
        check_opt_out_headers(response.headers)
        if response.status != 200:
            error_text = f"HTTP Error {response.status}"
            raise classify_download_error(error_text)
        if response.is_truncated:
            raise Rejected(Reason.TOO_LARGE, f"the photo exceeds download.photo_max_mb={max_mb:g}")
        if _is_text_response(response):
            raise Rejected(Reason.DOWNLOAD_FAILED, "the response is text or empty, not a photo")
        return response.body

    async def _get_with_retries(self, url: URL, max_bytes: int, is_photo: bool) -> HttpResponse:
        attempt = 0
        while True:
            try:
                return await self._follow_redirects(
                    url, max_bytes, is_photo, is_last_attempt=attempt == self._settings.retries
                )
            except Rejected as rejected:
                delay_s = get_retry_delay(rejected, attempt, self._settings.retries)
                if delay_s is None:
                    raise
            await asyncio.sleep(delay_s)
            attempt += 1

    async def _follow_redirects(self, url: URL, max_bytes: int, is_photo: bool, is_last_attempt: bool) -> HttpResponse:
        """Return the final response for `url`. Opt-outs apply only if `is_photo`, which is False for crawl rules."""
        remaining_s = self._settings.photo_max_s
        for _ in range(1 + MAX_REDIRECTS):
            limiter = self.get_limiter(url.host or "")
            if is_photo:
                rules = await self._get_rules(limiter, url)
                rules.check_url(url)
            async with limiter.acquire_slot(self._global_semaphore):
                start_s = time.monotonic()
                response = await self._client.get(url, max_bytes, remaining_s)
                remaining_s -= time.monotonic() - start_s
            if response.status == 429 or (response.status == 503 and "Retry-After" in response.headers):
                limiter.apply_retry_after(response.headers.get("Retry-After"))
                if is_last_attempt:
                    limiter.suspend_requests(Reason.RATE_LIMITED)
                raise Rejected(Reason.RATE_LIMITED, f"HTTP Error {response.status}")
            if response.status == 408 or (response.status >= 500 and url.path != TDMREP_PATH):
                raise Rejected(Reason.DOWNLOAD_FAILED, f"HTTP Error {response.status}")
            if response.status not in REDIRECT_STATUSES or "Location" not in response.headers:
                return response
            if is_photo:
                check_opt_out_headers(response.headers)
            url = parse_web_url(response.headers["Location"], url)
        if is_photo:
            raise RetryLaterError(Reason.DOWNLOAD_FAILED, f"the URL redirects more than {MAX_REDIRECTS} times")
        return HttpResponse(404, {}, b"")  # A rules file behind too many redirects counts as missing.

    async def _get_rules(self, limiter: HostRateLimiter, url: URL) -> CrawlRules:
        if (url.scheme, url.port) not in limiter.rules:
            limiter.rules[url.scheme, url.port] = asyncio.create_task(self._fetch_rules(limiter, url.origin()))
        try:
            return await limiter.rules[url.scheme, url.port]
        except Rejected as rejected:  # A site whose rules cannot be read must not be crawled.
            detail = (
                f"the site's robots.txt cannot be read: {rejected.detail}" if rejected.retryable else rejected.detail
            )
            # The task raises the same exception for each URL of the site, so its traceback would keep growing.
            rejected.__traceback__ = None
            raise RetryLaterError(rejected.reason, detail) from None

    async def _fetch_rules(self, limiter: HostRateLimiter, origin: URL) -> CrawlRules:
        responses = [
            await self._get_with_retries(origin.with_path(path), MAX_CRAWL_RULES_BYTES, is_photo=False)
            for path in (ROBOTS_PATH, TDMREP_PATH)
        ]
        rules = CrawlRules(*(response.body for response in responses))
        limiter.apply_crawl_delay(rules.crawl_delay_s)
        return rules


def check_opt_out_headers(headers: Any) -> None:
    """Raise `Rejected` if `headers` opt out by `tdm-reservation` or `X-Robots-Tag`."""
    if "1" in (value.strip() for value in headers.getall("tdm-reservation", ())):
        raise Rejected(Reason.OPTED_OUT, "tdm-reservation: 1")
    for value in headers.getall("X-Robots-Tag", ()):
        user_agent = "*"
        for rule in value.lower().split(","):  # In `otherbot: noindex, noai`, both directives apply only to otherbot.
            prefix_match = re.match(r"\s*([a-z*][\w*.-]*)\s*:(.*)", rule)
            if prefix_match:
                if prefix_match[1] in _PARAMETERIZED_DIRECTIVES:
                    continue
                user_agent, rule = prefix_match.groups()
            opt_outs = OPT_OUT_DIRECTIVES.intersection(rule.split())
            if user_agent in ("*", ROBOTS_USER_AGENT) and opt_outs:
                raise Rejected(Reason.OPTED_OUT, f"X-Robots-Tag: {min(opt_outs)}")


def parse_web_url(text: str, base_url: URL | None = None) -> URL:
    """Parse `text`, relative to `base_url`, as an http or https URL, or raise `Rejected`.

    Percent-escapes are not normalized, because a signature in the URL may cover them.
    """
    try:
        absolute_url = urljoin(str(base_url), text) if base_url else text
        url = URL(absolute_url)
        url_parts = urlsplit(absolute_url)
        if url.scheme in ("http", "https") and url.host and url.port:
            path = quote(url_parts.path, URL_SAFE_CHARACTERS, errors="surrogateescape")
            query = quote(url_parts.query, URL_SAFE_CHARACTERS, errors="surrogateescape")
            if "/." in path:  # `raw_path` has its dot segments resolved.
                path = url.raw_path
            return URL.build(
                scheme=url.scheme, authority=url.raw_authority, path=path, query_string=query, encoded=True
            )
    except ValueError, IndexError:
        raise Rejected(Reason.BAD_LABEL, f"{text[:100]!r} is not a valid URL") from None
    raise Rejected(Reason.FORBIDDEN_ADDRESS, f"the target {text[:100]!r} is not an http or https URL")


def _parse_tdm_reservations(data: bytes) -> list[tuple[str, bool]]:
    """Return a glob for each rule of a tdmrep.json, and whether the rule reserves text and data mining.

    Locations use the syntax of robots.txt. Invalid JSON has no rules, because many sites serve HTML for every path.
    """
    try:
        rules = [rule for rule in json.loads(data) if isinstance(rule, dict) and "location" in rule]
    except ValueError, TypeError, RecursionError:
        return []
    reservations = []
    for rule in rules:
        glob = re.sub(r"[?\[]", r"[\g<0>]", "/" + str(rule["location"]).removeprefix("/"))
        glob = glob[:-1] if glob.endswith("$") else f"{glob}*"
        reservations.append((glob, rule.get("tdm-reservation") in (1, "1")))
    return reservations


def _parse_retry_after(retry_after: str | None) -> float:
    """Return the seconds to wait for a Retry-After header, which holds either seconds or a date."""
    if re.fullmatch(r"\s*\d{1,9}(\.\d+)?\s*", retry_after or ""):
        return float(retry_after or 0)
    with suppress(ValueError, OverflowError):
        date_fields = parsedate_tz(retry_after)
        if date_fields:
            return mktime_tz(date_fields) - time.time()
    return DEFAULT_BACKOFF_S


def _is_text_response(response: HttpResponse) -> bool:
    """Return whether the body is empty or text, such as an error page or a captive portal's login page."""
    prefix = response.body[:256].lstrip()
    return prefix[:1] in b"<{[" or (prefix.isascii() and response.headers.get("Content-Type", "").startswith("text/"))
