"""Lists every input of a workspace: those in the published data set, and those that the sources contain now."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field

from ...schemas.errors import AgelineError
from ...schemas.params import Params
from ...schemas.reasons import Reason
from ...schemas.record import Hint
from ...schemas.workspace import Workspace
from ..acquisition.url_photos import get_photo_download_directory
from ..download.address_guard import SourceAccess
from ..download.pins import PinStore
from ..download.reference_photos import get_reference_path
from ..download.store import DownloadStore, compute_download_key
from ..file_io import FileSlice
from ..hashing import hash_file
from ..publishing.lineage import InputEntry, ManifestIndex
from ..sources.collect import collect_inputs
from ..sources.input_record import SourceListing, VideoInput
from ..storage.location import open_source_files


@dataclass
class InventoryItem:
    """An input that a source contains now."""

    entry: InputEntry
    blob: FileSlice | None = None
    hint: Hint | None = None
    """Set only for a photo."""
    video_urls: list[str] = field(default_factory=list)
    """The URLs of the videos that may have been downloaded for this input."""


class InputInventory:
    """`items` holds the current inputs. `entries` holds their entries, and the published ones not yet forgotten."""

    def __init__(self, workspace: Workspace, params: Params) -> None:
        self._workspace = workspace
        self._params = params
        self.manifest_index = ManifestIndex(workspace.dataset_directory)
        self.items: list[InventoryItem] = []
        self.source_errors: dict[str, str] = {}
        """The error message of each source that could not be read, by name."""
        for source_name, source in params.sources.items():
            try:
                files = open_source_files(source.path, workspace)
                if files:
                    listing = collect_inputs(source_name, source, files, workspace, include_forgotten=True)
                    self.items += self._iter_source_items(source_name, listing)
                else:
                    message = f"{source.path} does not exist"
                    self.source_errors[source_name] = message
            except AgelineError as error:  # An invalid source must not block an erasure request.
                self.source_errors[source_name] = str(error)
        published_entries = (entry for entry in self.manifest_index.entries if entry.reason != Reason.FORGOTTEN)
        self.entries = [*published_entries, *(item.entry for item in self.items)]

    def expand_duplicates(self, entries: list[InputEntry]) -> list[InputEntry]:
        """Return `entries` and, transitively, all their duplicates.

        If only one copy of a photo were erased, the next build would keep one of its duplicates instead.
        """
        entries_by_key: dict[object, list[InputEntry]] = defaultdict(list)
        for entry in self.entries:
            for key in self._list_duplicate_keys(entry):
                entries_by_key[key].append(entry)
        entries_by_key.pop(None, None)
        visited: dict[InputEntry, None] = {}  # An insertion-ordered set.
        pending = list(entries)
        while pending:
            entry = pending.pop()
            if entry not in visited:
                visited[entry] = None
                for key in self._list_duplicate_keys(entry):
                    pending += entries_by_key.pop(key, ())
        return list(visited)

    def _list_duplicate_keys(self, entry: InputEntry) -> tuple[object, ...]:
        """Return the keys of `entry`. Entries that share a key other than None are duplicates."""
        return entry.qualified_name, entry.sha256, ("copies", self.manifest_index.get_duplicate_set_key(entry))

    def _iter_source_items(self, source_name: str, listing: SourceListing) -> Iterator[InventoryItem]:
        for record in listing.photos:
            entry = InputEntry(source_name, record.origin, record.label.person, record.sha256)
            yield InventoryItem(entry, record.blob, record.hint)
        for record in listing.annotated_videos:
            yield InventoryItem(InputEntry(source_name, record.origin, sha256=record.label.checksum), record.blob)
        for reject in listing.rejects:
            person = listing.rejected_person_by_origin.get(reject.origin)
            yield InventoryItem(InputEntry(source_name, reject.origin, person))
        if listing.url_photos:
            with DownloadStore(get_photo_download_directory(self._workspace, source_name)) as store:
                for record in listing.url_photos:
                    photo = store.get_photo(compute_download_key(record.url, record.expected_checksum))
                    entry = InputEntry(source_name, record.origin, record.label.person, photo and photo.sha256)
                    yield InventoryItem(entry, photo, record.hint)
        pins = PinStore(self._workspace.get_pins_path(source_name))
        for row in listing.videos:
            yield from self._iter_video_items(row, pins)

    def _iter_video_items(self, row: VideoInput, pins: PinStore) -> Iterator[InventoryItem]:
        """Yield an item for the video of `row`, and one for each reference photo, attributed to the row's person."""
        interview = row.label
        person = interview.person
        if interview.url:
            video_urls = [interview.url]
        else:
            video_urls = [pinned_video.url for pinned_video in pins.searches.get(interview.query or "", ())]
        entry = InputEntry(row.source, row.origin, person, interview.video and interview.video.sha256)
        yield InventoryItem(entry, interview.video, video_urls=video_urls)
        pinned_references = {pins.references[person].url: None} if person in pins.references else {}
        access = SourceAccess.create(row.source, self._params.sources[row.source], self._params.download)
        for origin, photo in (interview.references | pinned_references).items():
            if not photo:
                path = access.resolve_download_path(get_reference_path(self._workspace.downloads_directory, origin))
                if path.is_file():
                    photo = FileSlice(str(path), 0, path.stat().st_size, hash_file(path), is_cached=True)
            yield InventoryItem(InputEntry(row.source, origin, person, photo and photo.sha256), photo, Hint())
