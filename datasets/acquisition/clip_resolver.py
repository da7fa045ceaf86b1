"""Resolves each row of an `interviews` table to clips, and reports which people still lack one.

A row's reference photos are loaded first. Its candidate videos are then tried in order, until one yields a clip.
"""

import logging
import re
from collections.abc import Generator, Iterator
from dataclasses import dataclass, replace
from typing import Any

from ...schemas.params import Params
from ...schemas.reasons import TRANSIENT_REASONS, Reason, Rejected, RejectRecord
from ...schemas.record import Label, Sample
from ...schemas.sources import HTTP_URL_PATTERN
from ...schemas.workspace import Workspace
from ..clips.extractor import AlignedClip, ClipJob
from ..clips.interview import Interview
from ..download.address_guard import SourceAccess
from ..download.pins import PinnedVideo, PinStore
from ..download.reference_photos import ReferenceDownloader
from ..download.site_throttle import SiteThrottle
from ..download.videos import VideoDownloader, VideoListing
from ..faces.aligner import AlignedFace, AlignmentResult
from ..file_io import FileSlice
from ..file_types import check_photo_size
from ..overrides.denylist import Denylist
from ..person_names import get_identity_key
from ..sources.input_record import FaceInput, InputRecord, SourceListing, VideoInput
from ..tables.dates import YEAR_REGEX

MAX_LISTED_PEOPLE = 200
# Each remedy completes the sentence "<person> needs ...".
DEFAULT_REMEDY = "another video"
UNDATED_CLIP_REMEDY = "a year; the clip has only an upload date, so it is not scored"
REMEDY_MESSAGES = {
    Reason.MISSING_FILE: "the file, a url or a query",
    Reason.BAD_LABEL: "a corrected row",
    Reason.IMPOSSIBLE_AGE: "corrected years",
    Reason.AGE_CONFLICT: "corrected years",
    Reason.NO_YEAR: "a year, in the table or the pins",
    Reason.NO_REFERENCE: "a reference photo with one clear face",
    Reason.WRONG_PERSON: "another video, or a better reference photo",
    Reason.NO_RESULTS: "another query, or a url",
    Reason.LOGIN_REQUIRED: "download.cookies",
    Reason.RATE_LIMITED: "another build, in about an hour",
    Reason.DOWNLOAD_FAILED: "another build",
    Reason.TOO_LARGE: "a smaller video, or higher download limits",
    Reason.BAD_CHECKSUM: "the expected video, or a corrected sha256",
}

# Matches a year, but not a decade, a price, an image size or part of a longer number.
_STANDALONE_YEAR_PATTERN = re.compile(rf"(?<![^\W_])(?<![$€£#]){YEAR_REGEX}(?![^\W_]|'s\b| ?[x×] ?\d{{3}})")
# Matches text whose years do not date the recording: URLs, dates of other events, and year ranges.
_UNRELATED_YEAR_PATTERN = re.compile(
    rf"\S+://\S+|\bwww\.\S+"
    rf"|(?:©|\(c\)|\b(?:copyright|born (?:in|on)|died|since|founded|uploaded|published|remastered)\b)"
    rf"[^\n]{{0,20}}?{YEAR_REGEX}"
    rf"|{YEAR_REGEX} ?[-–—] ?{YEAR_REGEX}",
    re.IGNORECASE,
)

ReferenceMetadata = dict[str, Any]
ResolvedClips = list[tuple[FaceInput, AlignmentResult]]
ClipResolution = Generator[ClipJob, list[AlignedClip] | Rejected, ResolvedClips]
"""Yields a job for each candidate video, and is sent its result. It returns the clips, or raises `Rejected`."""

log = logging.getLogger(__name__)


@dataclass
class ReferencePhoto:
    metadata: ReferenceMetadata
    photo: FileSlice | AlignmentResult
    """The file at first, and the result of its alignment afterward."""


class ClipResolver:
    def __init__(self, params: Params, workspace: Workspace, source_names: set[str]) -> None:
        settings = params.download
        throttle = SiteThrottle(settings.pause_s, settings.retries)
        self._video_downloaders: dict[str, VideoDownloader] = {}
        self._photo_downloaders: dict[str, ReferenceDownloader] = {}
        for source_name in source_names:
            access = SourceAccess.create(source_name, params.sources[source_name], settings)
            self._video_downloaders[source_name] = VideoDownloader(settings, workspace, throttle, access)
            self._photo_downloaders[source_name] = ReferenceDownloader(
                settings.wikipedia, workspace.downloads_directory, throttle, access
            )
        self._max_results = settings.results
        self._denylist = Denylist(workspace)
        self._min_reference_cosine = params.clips.min_reference_cosine
        self.pins = {source_name: PinStore(workspace.get_pins_path(source_name)) for source_name in source_names}
        self.retryable_keys: set[str] = set()
        """The keys of the rows whose result the next build may improve, because a transient failure affected it."""

    def iter_references(self, row: VideoInput) -> Iterator[ReferencePhoto]:
        """Yield the reference photos that `row` lists or, for a query without any, the person's Wikipedia photo."""
        interview = row.label
        pins = self.pins[row.source]
        for origin, file_slice in interview.references.items():
            yield self._load_reference(row, {"origin": origin}, file_slice)
        if interview.query and not interview.references:
            try:
                if interview.person not in pins.references:
                    pinned_photo = self._photo_downloaders[row.source].find_wikipedia_photo(interview.person)
                    pins.pin_reference(interview.person, pinned_photo)
            except Rejected as rejected:
                description = "the reference photo"
                yield ReferencePhoto({"origin": description}, rejected)
            else:
                metadata = pins.references[interview.person].model_dump()
                url = metadata.pop("url")
                yield self._load_reference(row, {"origin": url} | metadata, None)

    def resolve_clips(self, row: VideoInput, references: list[ReferencePhoto]) -> ClipResolution:
        """Try each candidate video of `row`, and return the clips of the first that has any.

        The photos in `references` must have been aligned.
        """
        interview = row.label
        usable_references = self._filter_usable_references(row, references)
        pins = self.pins[row.source]
        search_results = self._get_search_results(row, pins) if interview.query else [None]
        failures = []
        for search_result in search_results:
            url = search_result.url if search_result else interview.url
            try:
                video, label = self._fetch_video(row, url, search_result)
                embeddings = tuple(face.embedding for face, _ in usable_references)
                clips = yield ClipJob(
                    video, *interview.section_s, interview.hint, embeddings, require_motion=bool(search_result)
                )
                if isinstance(clips, Rejected):
                    raise clips.copy()
            except Rejected as rejected:
                failures.append(rejected)
                continue
            if label.age is None and any(failure.retryable for failure in failures):
                self.retryable_keys.add(row.key)  # A result that has a year may succeed in the next build.
            elif search_result and interview.query:
                pins.move_to_front(interview.query, search_result)
            # A photo dated before the interview identifies the person, but is not stored as a later reference.
            later_references = [
                (face, metadata)
                for face, metadata in usable_references
                if (metadata.get("year") or 9999) >= (label.interview_year or 0)
            ]
            resolved_clips: ResolvedClips = []
            for index, clip in enumerate(clips):
                key = f"{row.key}-{index}" if index else row.key
                record = InputRecord(
                    key,
                    row.source,
                    url or row.origin,
                    label,
                    interview.hint,
                    video,
                    fixed_split=row.fixed_split,
                    extra=row.extra,
                )
                matching_references = tuple(
                    (face, metadata) for face, metadata in later_references if self._matches_clip(face, clip)
                )
                resolved_clips.append((record, replace(clip, references=matching_references)))
            return resolved_clips
        primary_failure = next((failure for failure in failures if failure.retryable), failures[0])
        detail = primary_failure.detail
        if interview.query:
            detail = f"search results failed with: {', '.join(failure.reason for failure in failures)}; {detail}"
        raise Rejected(primary_failure.reason, detail, retryable=primary_failure.retryable)

    def _matches_clip(self, reference: AlignedFace, clip: AlignedClip) -> bool:
        return float(reference.embedding.astype(float) @ clip.embedding) >= self._min_reference_cosine

    def _load_reference(
        self, row: VideoInput, metadata: ReferenceMetadata, file_slice: FileSlice | None
    ) -> ReferencePhoto:
        """Return the photo at `metadata["origin"]` or its rejection. It is downloaded if `file_slice` is None."""
        origin = metadata["origin"]
        try:
            self._denylist.check_input(row.source, origin)
            if file_slice is None and not re.match(HTTP_URL_PATTERN, origin):
                raise Rejected(Reason.MISSING_FILE, "no such file within the source and its `allow_paths`")
            file_slice = file_slice or self._photo_downloaders[row.source].fetch_photo(origin)
            self._denylist.check_input(row.source, origin, sha256=file_slice.sha256)
            check_photo_size(file_slice.size)
        except Rejected as rejected:
            return ReferencePhoto(metadata, rejected)
        return ReferencePhoto(metadata | {"sha256": file_slice.sha256}, file_slice)

    def _filter_usable_references(
        self, row: VideoInput, references: list[ReferencePhoto]
    ) -> list[tuple[AlignedFace, ReferenceMetadata]]:
        """Return the references that have an aligned face.

        A row with a query is rejected if none has, because nothing else identifies the person in a search result.
        """
        usable_references = [
            (reference.photo, reference.metadata)
            for reference in references
            if isinstance(reference.photo, AlignedFace)
        ]
        for reference in references:
            if not isinstance(reference.photo, Rejected):
                continue
            failure = reference.photo
            detail = f"{reference.metadata['origin']}: {failure.detail}"
            if row.label.query and not usable_references:
                raise Rejected(failure.reason if failure.reason in TRANSIENT_REASONS else Reason.NO_REFERENCE, detail)
            if failure.retryable:
                self.retryable_keys.add(row.key)
            log.info("%s: %s is processed without the reference photo %s", row.source, row.origin, detail)
        return usable_references

    def _get_search_results(self, row: VideoInput, pins: PinStore) -> list[PinnedVideo]:
        """Return the pinned results of the row's query. A new search pins those with a matching year first."""
        interview = row.label
        query = interview.query or ""
        if query not in pins.searches:
            listings = self._video_downloaders[row.source].search_videos(query)
            listing_by_url = {listing.url: listing for listing in listings if re.match(HTTP_URL_PATTERN, listing.url)}
            results = [
                PinnedVideo(
                    url=url,
                    title=listing.title,
                    year=extract_recording_year(listing, interview.birth_year),
                    uploaded=listing.uploaded,
                )
                for url, listing in listing_by_url.items()
            ]
            results.sort(key=lambda result: not _matches_interview_year(result.year, interview))
            if results:  # An empty list is not pinned, because a throttled search may return no results.
                pins.pin_search(query, results[: self._max_results])
        if not pins.searches.get(query):
            raise Rejected(Reason.NO_RESULTS, "the search returned no results, or all its pinned results were deleted")
        return list(pins.searches[query])

    def _fetch_video(
        self, row: VideoInput, url: str | None, search_result: PinnedVideo | None
    ) -> tuple[FileSlice, Label]:
        interview = row.label
        self._denylist.check_input(row.source, url or row.origin)
        if interview.video:
            video = interview.video
            listing = None
        else:
            video, listing = self._video_downloaders[row.source].fetch_video(url or "")
        self._denylist.check_input(row.source, url or row.origin, sha256=video.sha256)
        if interview.sha256 and not search_result and video.sha256 != interview.sha256:
            raise Rejected(
                Reason.BAD_CHECKSUM, f"the video's sha256 is {video.sha256}, but {interview.sha256} is expected"
            )
        return video, _resolve_video_label(interview, listing, search_result)


def extract_recording_year(listing: VideoListing, birth_year: int) -> int | None:
    """Return the year after `birth_year` that the title names or, if the title names none, the description.

    Return None if that text names several years, or a year after the upload.
    """
    for text in (listing.title, listing.description):
        matches = _STANDALONE_YEAR_PATTERN.findall(_UNRELATED_YEAR_PATTERN.sub(" ", text))
        years = {year for year in map(int, matches) if year > birth_year}
        if years:
            year = min(years)
            return year if len(years) == 1 and year <= (listing.uploaded or year) else None
    return None


def iter_clip_coverage_messages(
    source_name: str,
    listing: SourceListing,
    samples: list[Sample],
    rejects: list[RejectRecord],
    origin_by_url: dict[str, str],
) -> Iterator[str]:
    """Yield a line with the number of people who have a clip, then a remedy for each person without a dated clip.

    `origin_by_url` maps the URL of a downloaded video to the origin of its row.
    """
    person_by_origin = listing.rejected_person_by_origin | {row.origin: row.label.person for row in listing.videos}
    people = (*listing.rejected_person_by_origin.values(), *(row.label.person for row in listing.videos))
    person_by_key = {get_identity_key(source_name, person): person for person in people}
    keyed_clips = [
        (get_identity_key(source_name, sample.person or ""), sample)
        for sample in samples
        if sample.source == source_name
    ]
    keys_with_clip = {key for key, _ in keyed_clips}
    keys_with_dated_clip = {key for key, sample in keyed_clips if sample.age is not None}
    remedy_by_key = dict.fromkeys(keys_with_clip, UNDATED_CLIP_REMEDY)
    for reject in sorted(reject for reject in rejects if reject.source == source_name):
        person = person_by_origin.get(origin_by_url.get(reject.origin, reject.origin))
        if person:
            remedy = f"{REMEDY_MESSAGES.get(reject.reason, DEFAULT_REMEDY)} ({reject.reason}: {reject.detail})"
            remedy_by_key.setdefault(get_identity_key(source_name, person), remedy)
    yield f"{source_name}: clips of {len(keys_with_clip)} of {len(person_by_key)} people."
    person_remedies = sorted(
        (person, remedy_by_key.get(key, DEFAULT_REMEDY))
        for key, person in person_by_key.items()
        if key not in keys_with_dated_clip
    )
    for person, remedy in person_remedies[:MAX_LISTED_PEOPLE]:
        yield f"  {person} needs {remedy}"
    if len(person_remedies) > MAX_LISTED_PEOPLE:
        yield f"  and {len(person_remedies) - MAX_LISTED_PEOPLE} more"


def _resolve_video_label(
    interview: Interview, listing: VideoListing | None, search_result: PinnedVideo | None
) -> Label:
    """Return the label from the declared year, or else the described year, or else the upload date."""
    if interview.year and not search_result:
        return interview.create_label(interview.year, "declared_year")
    if search_result and listing:
        # A search page shows only the start of each description, so the full listing may have a year that it lacked.
        year = search_result.year or extract_recording_year(
            replace(listing, title=listing.title or search_result.title), interview.birth_year
        )
        if year and _matches_interview_year(year, interview):
            return interview.create_label(year, "described_year")
    upload_year = (listing and listing.uploaded) or (search_result and search_result.uploaded)
    if upload_year:
        return interview.create_label(upload_year, "upload_date")
    if search_result:
        detail = f"the video's title and description do not confirm {interview.year or 'a year'}"
    else:
        detail = "the row has no interview_year"
    raise Rejected(Reason.NO_YEAR, f"{detail}, and the site provides no upload date")


def _matches_interview_year(year: int | None, interview: Interview) -> bool:
    return year is not None and interview.year in (None, year)
