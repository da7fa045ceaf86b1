"""Downloads the photos of a URL list that are not yet stored, from many hosts concurrently."""

import asyncio
import hashlib
import logging
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from pathlib import Path

from yarl import URL

from ...schemas.reasons import Reason, Rejected
from ...schemas.sources import DownloadSettings, Source
from ...schemas.workspace import Workspace
from ..download.address_guard import TrustedHosts
from ..download.http_client import HttpClient
from ..download.photos import HostSuspendedError, PhotoFetcher
from ..download.store import DownloadFailure, DownloadStore, compute_download_key
from ..file_io import FileSlice
from ..hashing import hash_json
from ..overrides.denylist import Denylist, create_forgotten_reject
from ..progress import track_progress
from ..sources.input_record import FaceInput, SourceListing

DownloadJob = tuple[str, FaceInput]
"""A download key, and the input to download."""
DownloadResults = dict[str, FileSlice | DownloadFailure]
"""The result of each download, by download key."""

log = logging.getLogger(__name__)


def get_photo_download_directory(workspace: Workspace, source_name: str) -> Path:
    """Return the directory of one source's downloaded photos.

    Sources do not share it, because an untrusted list could then read what another source fetched from a private host.
    """
    return workspace.downloads_directory / "photos" / source_name


def download_url_photos(
    source_name: str,
    source: Source,
    listing: SourceListing,
    settings: DownloadSettings,
    workspace: Workspace,
    retry_failed: bool = False,
) -> None:
    """Replace each of `listing.url_photos` by a record with its downloaded file, or by a reject.

    With `retry_failed`, URLs that have failed permanently are requested again too.
    """
    denylist = Denylist(workspace)
    records = listing.url_photos
    limits_hash = hash_json(settings.photo_max_mb, settings.photo_max_s, sorted(source.allow_hosts))[:8]
    with DownloadStore(get_photo_download_directory(workspace, source_name), limits_hash) as store:
        if retry_failed:
            store.clear_failures()
        keys = [compute_download_key(record.url, record.expected_checksum) for record in records]
        results = {key: result for key in keys if (result := store.get_photo(key) or store.get_failure(key))}
        pending = {key: record for key, record in zip(keys, records, strict=True) if _needs_download(results.get(key))}
        log.info("%s: downloading %s of %s photos.", source_name, f"{len(pending):,}", f"{len(keys):,}")
        # New URLs go first, so that URLs that always fail cannot get their host suspended before the new are tried.
        ordered_keys = sorted(pending, key=lambda key: getattr(results.get(key), "last_s", 0))
        with track_progress("Downloading", len(pending)) as advance_progress:
            scheduler = _DownloadScheduler(store, settings, denylist, results, advance_progress)
            asyncio.run(scheduler.download_all(((key, pending[key]) for key in ordered_keys), source.allow_hosts))
    listing.records = [record for record in listing.records if not record.url]
    for key, record in zip(keys, records, strict=True):
        result = results[key]
        if isinstance(result, DownloadFailure):
            listing.rejects.append(replace(record.create_reject(result.rejected), retryable=result.is_retryable))
        elif denylist.has_file(result.sha256):
            listing.rejects.append(create_forgotten_reject(source_name, record.origin))
        else:
            listing.records.append(replace(record, blob=result))


class _DownloadScheduler:
    """Runs download jobs, and writes the result of each to `store` and `results`."""

    def __init__(
        self,
        store: DownloadStore,
        settings: DownloadSettings,
        denylist: Denylist,
        results: DownloadResults,
        advance_progress: Callable[[float], None],
    ) -> None:
        self._store = store
        self._settings = settings
        self._denylist = denylist
        self._results = results
        self._advance_progress = advance_progress

    async def download_all(self, jobs: Iterable[DownloadJob], allowed_hosts: list[str]) -> None:
        """Run `jobs` in one queue per host, so that a slow host blocks no other. The longest queues start first."""
        queue_by_host: dict[str, list[DownloadJob]] = defaultdict(list)
        for key, record in jobs:
            queue_by_host[_get_url_host(record.url or "")].append((key, record))
        pending_queues = iter(sorted(queue_by_host.items(), key=lambda host_queue: -len(host_queue[1])))
        async with HttpClient(TrustedHosts(allowed_hosts)) as client:
            self._fetcher = PhotoFetcher(client, self._settings)
            for host, until_s in self._store.load_backoffs().items():
                self._fetcher.get_limiter(host).back_off_until(until_s)
            try:
                await asyncio.gather(
                    *(self._process_host_queues(pending_queues) for _ in range(self._settings.connections))
                )
            finally:
                for host, limiter in self._fetcher.limiters.items():
                    if limiter.backoff_until_s > time.time():
                        self._store.save_backoff(host, limiter.backoff_until_s)

    async def _process_host_queues(self, pending_queues: Iterator[tuple[str, list[DownloadJob]]]) -> None:
        for host, queue in pending_queues:
            jobs = iter(queue)
            worker_count = min(len(queue), self._settings.host_connections)
            await asyncio.gather(*(self._process_jobs(jobs) for _ in range(worker_count)))
            self._fetcher.get_limiter(host).rules.clear()  # The rules of a million hosts would exhaust the memory.

    async def _process_jobs(self, jobs: Iterator[DownloadJob]) -> None:
        for key, record in jobs:
            try:
                data = await self._fetcher.fetch_photo(record.url or "")
                self._verify_download(data, record.expected_checksum)
                self._results[key] = self._store.save_photo(key, data)
            except HostSuspendedError as error:  # The URL was not requested, so no failure is stored.
                self._results[key] = DownloadFailure(error.copy(), 0, 0)
            except Rejected as rejected:
                self._results[key] = self._store.save_failure(key, rejected)
            self._advance_progress(1)

    def _verify_download(self, data: bytes, expected_checksum: str | None) -> None:
        """Raise `Rejected` if `data` is denylisted or differs from `expected_checksum`, an `algorithm:digest`."""
        if expected_checksum:
            algorithm, _, expected_digest = expected_checksum.partition(":")
            digest = hashlib.new(algorithm, data, usedforsecurity=False).hexdigest()
            if digest != expected_digest:
                raise Rejected(
                    Reason.BAD_CHECKSUM, f"the photo's {algorithm} is {digest}, but {expected_digest} is expected"
                )
        if self._denylist.line_number_by_hash and self._denylist.has_file(hashlib.sha256(data).hexdigest()):
            raise Rejected(Reason.FORGOTTEN, "")


def _needs_download(result: FileSlice | DownloadFailure | None) -> bool:
    return result is None or (isinstance(result, DownloadFailure) and result.is_retryable)


def _get_url_host(url: str) -> str:
    try:
        return URL(url).host or ""
    except ValueError, IndexError:
        return ""
