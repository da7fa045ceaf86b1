"""Enforces the rule of every download: a private address may be reached only under the name of a trusted host."""

import ipaddress
import os
import socket
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit
from urllib.request import getproxies

from ...schemas.reasons import Reason, Rejected
from ...schemas.sources import DownloadSettings, Source

DEFAULT_PORTS = {"http": 80, "https": 443}
_NAT64_NETWORK = ipaddress.ip_network("64:ff9b::/96")


class TrustedHosts:
    """The hosts that may resolve to private addresses. Each of `entries` is a host, a `host:port` or a URL."""

    def __init__(self, entries: Iterable[str] = ()) -> None:
        self._entries = set(filter(None, map(_parse_host_entry, entries)))

    def includes_host(self, host: str | None, port: int | None) -> bool:
        return not self._entries.isdisjoint({(host, port), (host, None)})

    def includes_address(self, address: str, port: int) -> bool:
        """Return whether the name of a host that is trusted on `port` resolves to `address`."""
        hosts = (host for host, allowed_port in self._entries if allowed_port in (port, None))
        return any(address in _resolve_host(host) for host in hosts)


@dataclass(frozen=True)
class SourceAccess:
    """The hosts that one source trusts for videos and reference photos, and the names of those downloads."""

    trusted_hosts: TrustedHosts
    name_suffix: str = ""
    """Appended to the name of each download, so that other sources cannot read what came from a private host."""

    @classmethod
    def create(cls, source_name: str, source: Source, settings: DownloadSettings) -> SourceAccess:
        """Trust `source.allow_hosts`, `settings.search`, `settings.wikipedia` and `AGELINE_MIRROR`."""
        service_urls = (settings.search, settings.wikipedia, os.environ.get("AGELINE_MIRROR", ""))
        name_suffix = f"-{source_name}" if source.allow_hosts else ""
        return cls(TrustedHosts([*source.allow_hosts, *service_urls]), name_suffix)

    def resolve_download_path(self, shared_path: Path) -> Path:
        """Return `shared_path`, which all sources may read, if it exists, or else this source's variant of it."""
        return shared_path if shared_path.exists() else shared_path.with_name(shared_path.name + self.name_suffix)


class _AddressGuard:
    """Checks the audit events of one `restrict_connections` block."""

    def __init__(self, trusted_hosts: TrustedHosts) -> None:
        proxy_urls = [url for scheme, url in getproxies().items() if scheme != "no"]
        self._trusted_hosts = trusted_hosts
        self._proxies = TrustedHosts(proxy_urls)
        self._has_proxy = bool(proxy_urls)
        self.error: Rejected | None = None

    def find_violation(self, event: str, arguments: tuple[Any, ...]) -> Rejected | None:
        if event == "socket.connect" and isinstance(arguments[1], tuple):
            address, port = arguments[1][:2]
            if not is_public_address(address) and not any(
                hosts.includes_address(address, port) for hosts in (self._trusted_hosts, self._proxies)
            ):
                return create_private_address_error(address)
        elif event == "urllib.Request" and self._has_proxy:
            # The proxy opens the connection, so only the local resolution of the host name can be checked.
            host, port = _parse_host_entry(arguments[0]) or ("", None)
            is_trusted = self._trusted_hosts.includes_host(host, port)
            if not is_trusted and not all(map(is_public_address, _resolve_host(host))):
                return create_private_address_error(host)
        elif event == "subprocess.Popen" and any("://" in str(argument) for argument in arguments[1]):
            return Rejected(Reason.NO_VIDEO, "the video can be downloaded only by an external program")
        return None


_active_guard: ContextVar[_AddressGuard | None] = ContextVar("address_guard", default=None)


def is_public_address(address: str) -> bool:
    """Return whether `address` is a global unicast IP address. An IPv4 address embedded in IPv6 is checked as IPv4."""
    try:
        ip = ipaddress.ip_address(address)
    except ValueError:  # A nonstandard form such as 0x7f.1, which the operating system would accept.
        return False
    if isinstance(ip, ipaddress.IPv6Address):
        ip = ip.ipv4_mapped or ip.sixtofour or (ipaddress.IPv4Address(ip.packed[-4:]) if ip in _NAT64_NETWORK else ip)
    return ip.is_global and not ip.is_multicast and not ip.is_reserved and not getattr(ip, "is_site_local", False)


def create_private_address_error(host: str | None) -> Rejected:
    return Rejected(
        Reason.FORBIDDEN_ADDRESS,
        f"{host} has a private address; add it to the source's allow_hosts if you trust the table",
    )


@contextmanager
def restrict_connections(trusted_hosts: TrustedHosts) -> Iterator[None]:
    """Raise `Rejected` if code in this thread tries to reach a private address outside `trusted_hosts`.

    Use it around libraries that follow redirects and embedded links themselves, and offer no hook for their sockets.
    """
    _install_audit_hook()
    guard = _AddressGuard(trusted_hosts)
    token = _active_guard.set(guard)
    try:
        yield
    except Exception:
        if guard.error:  # The library has wrapped the violation in its own exception type.
            raise guard.error from None
        raise
    finally:
        _active_guard.reset(token)


@cache
def _install_audit_hook() -> None:
    def check_audit_event(event: str, arguments: tuple[Any, ...]) -> None:
        guard = _active_guard.get()
        if not guard:
            return
        error = guard.find_violation(event, arguments)
        if error:
            guard.error = error
            raise PermissionError(error.detail)

    sys.addaudithook(check_audit_event)


def _parse_host_entry(entry: str) -> tuple[str, int | None] | None:
    """Return the host and port of `entry`, or None if it is invalid. A port of None matches every port."""
    entry = entry.strip().lower()
    with suppress(ValueError):
        return str(ipaddress.ip_address(entry)), None
    with suppress(ValueError):
        url_parts = urlsplit(entry if "://" in entry else f"//{entry}")
        if url_parts.hostname:
            return url_parts.hostname, url_parts.port or DEFAULT_PORTS.get(url_parts.scheme)
    return None


def _resolve_host(host: str) -> set[str]:
    try:
        return {str(address_info[4][0]) for address_info in socket.getaddrinfo(host, None, type=socket.SOCK_STREAM)}
    except OSError, UnicodeError:
        return set()
