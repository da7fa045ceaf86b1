"""Spaces and retries the requests to each site, and suspends a site that rate-limits them or keeps failing."""

import ipaddress
import logging
import math
import time
from collections import Counter
from collections.abc import Callable
from urllib.parse import urlsplit

from ...schemas.reasons import Reason, Rejected
from .errors import get_retry_delay

DEFAULT_REQUEST_INTERVAL_S = 6
MAX_CONSECUTIVE_FAILURES = 8
SITE_ALIASES = {"youtu.be": "youtube.com", "m.youtube.com": "youtube.com"}

log = logging.getLogger(__name__)


class SiteThrottle:
    def __init__(self, interval_s: float | None, max_retries: int) -> None:
        """An `interval_s` of None means DEFAULT_REQUEST_INTERVAL_S, or no delay for a loopback host."""
        self._interval_s = interval_s
        self._max_retries = max_retries
        self._last_request_s: dict[str, float] = {}
        self._failure_counts: Counter[str] = Counter()
        self._suspension_reasons: dict[str, Reason] = {}

    def send_request[T](self, url: str, request: Callable[[], T], max_interval_s: float = math.inf) -> T:
        """Return the result of `request`, called once the request interval of the site of `url` has elapsed."""
        site = get_site_name(url)
        suspension_reason = self._suspension_reasons.get(site)
        if suspension_reason:
            raise Rejected(suspension_reason, f"skipped, because requests to {site} are suspended until the next build")
        interval_s = self._interval_s
        if interval_s is None:
            interval_s = 0 if is_loopback_host(site) else DEFAULT_REQUEST_INTERVAL_S
        interval_s = min(max_interval_s, interval_s)
        attempt = 0
        delay_s = 0.0
        while True:
            time.sleep(max(0, self._last_request_s.get(site, -math.inf) + interval_s + delay_s - time.monotonic()))
            try:
                result = request()
                self._failure_counts[site] = 0
                return result
            except Rejected as rejected:
                # These sites do not report how long a rate limit lasts, so a rate-limited request is not retried.
                max_retries = 0 if rejected.reason == Reason.RATE_LIMITED else self._max_retries
                delay_s = get_retry_delay(rejected, attempt, max_retries)
                if delay_s is None:
                    self._record_failure(site, rejected)
                    raise
                attempt += 1
            finally:
                self._last_request_s[site] = time.monotonic()

    def _record_failure(self, site: str, rejected: Rejected) -> None:
        self._failure_counts[site] = self._failure_counts[site] + 1 if rejected.retryable else 0
        if rejected.reason == Reason.RATE_LIMITED or self._failure_counts[site] >= MAX_CONSECUTIVE_FAILURES:
            self._suspension_reasons[site] = rejected.reason
            log.info("Requests to %s are suspended until the next build: %s", site, rejected.detail)


def get_site_name(url: str) -> str:
    """Return the host of `url` without `www.`, mapped through SITE_ALIASES."""
    host = (urlsplit(url).hostname or "").removeprefix("www.")
    return SITE_ALIASES.get(host, host)


def is_loopback_host(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"
