"""An HTTP client with a timeout and a size limit, which reaches private addresses only on trusted hosts."""

import asyncio
import socket
from collections.abc import Callable
from functools import lru_cache
from typing import Any, NamedTuple, Self
from urllib.request import getproxies, proxy_bypass

import aiohttp
from yarl import URL

from ...schemas.reasons import Reason, Rejected
from .address_guard import TrustedHosts, create_private_address_error, is_public_address
from .errors import RetryLaterError
from .file import REQUEST_HEADERS

KEEP_ALIVE_S = 2  # Idle connections to thousands of hosts would exhaust the process's file descriptors.


class HttpResponse(NamedTuple):
    status: int
    headers: Any
    body: bytes
    """Empty unless `status` is 200."""
    is_truncated: bool = False
    """Whether reading stopped because the body exceeds the size limit."""


class HostUnreachableError(Rejected):
    """The host sent no response."""


class RequestTimeoutError(HostUnreachableError, RetryLaterError):
    pass


class _PrivateAddressError(Exception):
    pass


class HttpClient:
    def __init__(self, trusted_hosts: TrustedHosts) -> None:
        self._trusted_hosts = trusted_hosts
        self._proxies = getproxies()
        self._bypasses_proxy = lru_cache(1024)(proxy_bypass)

    async def __aenter__(self) -> Self:
        self._unrestricted_session = _create_session(None)
        self._restricted_session = _create_session(_create_public_socket)
        return self

    async def __aexit__(self, *_: object) -> None:
        await asyncio.gather(self._unrestricted_session.close(), self._restricted_session.close())

    async def get(self, url: URL | str, max_bytes: int, timeout_s: float) -> HttpResponse:
        """Send one GET request. Redirects are not followed, because the caller must check each target."""
        try:
            async with asyncio.timeout(timeout_s):
                return await self._send_request(URL(url), max_bytes)
        except _PrivateAddressError:
            raise create_private_address_error(URL(url).host) from None
        except aiohttp.InvalidURL:  # The host is an address in a nonstandard form, such as 127.1.
            raise Rejected(
                Reason.FORBIDDEN_ADDRESS, "the URL's host is neither a host name nor an IP address in standard form"
            ) from None
        except TimeoutError:
            raise RequestTimeoutError(Reason.DOWNLOAD_FAILED, "the request timed out") from None
        except (aiohttp.ClientError, ValueError, IndexError, OSError) as error:
            is_unreachable = isinstance(error, aiohttp.ClientConnectionError | OSError)
            error_type = HostUnreachableError if is_unreachable else Rejected
            raise error_type(Reason.DOWNLOAD_FAILED, type(error).__name__) from None

    async def _send_request(self, url: URL, max_bytes: int) -> HttpResponse:
        proxy = self._proxies.get(url.scheme) if self._proxies and not self._bypasses_proxy(url.host or "") else None
        is_restricted = not self._trusted_hosts.includes_host(url.host, url.port)
        if proxy and is_restricted:
            # The proxy opens the connection, so only the local resolution of the host name can be checked.
            address_infos = await asyncio.get_running_loop().getaddrinfo(url.raw_host, url.port)
            if not all(is_public_address(str(address_info[4][0])) for address_info in address_infos):
                raise _PrivateAddressError
        session = self._restricted_session if is_restricted and not proxy else self._unrestricted_session
        async with session.get(url, allow_redirects=False, proxy=proxy) as response:
            chunks = []
            size_bytes = 0
            while response.status == 200 and size_bytes <= max_bytes and (chunk := await response.content.readany()):
                chunks.append(chunk)
                size_bytes += len(chunk)
            return HttpResponse(response.status, response.headers, b"".join(chunks), size_bytes > max_bytes)


def _create_session(socket_factory: Callable[[Any], socket.socket] | None) -> aiohttp.ClientSession:
    return aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=KEEP_ALIVE_S, socket_factory=socket_factory),
        headers=REQUEST_HEADERS | {"Accept-Encoding": "identity"},
        cookie_jar=aiohttp.DummyCookieJar(),
        timeout=aiohttp.ClientTimeout(),
    )


def _create_public_socket(address_info: Any) -> socket.socket:
    """Create a socket if the address that it will connect to is public. No DNS response can bypass this check."""
    family, socket_type, protocol, _, (address, *_) = address_info
    if not is_public_address(address):
        raise _PrivateAddressError
    return socket.socket(family, socket_type, protocol)
