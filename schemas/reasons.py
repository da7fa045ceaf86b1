"""The reasons for rejecting an input, and the exception and the record that carry one."""

from dataclasses import dataclass, field
from enum import StrEnum


class Reason(StrEnum):
    """The reason why an input is rejected, as stored in `rejects.parquet`."""

    MISSING_FILE = "missing_file"
    BAD_LABEL = "bad_label"
    IMPOSSIBLE_AGE = "impossible_age"
    UNREADABLE = "unreadable"
    TOO_LARGE = "too_large"
    NO_FACE = "no_face"
    SEVERAL_FACES = "several_faces"
    TOO_SMALL = "too_small"
    CUT_OFF = "cut_off"
    UNDEREXPOSED = "underexposed"
    BLURRED = "blurred"
    DUPLICATE = "duplicate"
    NEAR_DUPLICATE = "near_duplicate"
    AGE_CONFLICT = "age_conflict"
    LOOKALIKE = "lookalike"
    LEAK = "leak"
    NOT_SELECTED = "not_selected"
    NO_YEAR = "no_year"
    TOO_SHORT = "too_short"
    SCENE_CUT = "scene_cut"
    STILL_PICTURE = "still_picture"
    WRONG_PERSON = "wrong_person"
    NO_REFERENCE = "no_reference"
    NO_RESULTS = "no_results"
    REMOVED = "removed"
    PRIVATE = "private"
    LOGIN_REQUIRED = "login_required"
    RATE_LIMITED = "rate_limited"
    DOWNLOAD_FAILED = "download_failed"
    NO_VIDEO = "no_video"
    BAD_CHECKSUM = "bad_checksum"
    OPTED_OUT = "opted_out"
    FORBIDDEN_ADDRESS = "forbidden_address"
    FORGOTTEN = "forgotten"


TRANSIENT_REASONS = (Reason.RATE_LIMITED, Reason.DOWNLOAD_FAILED)
"""The reasons that are retryable by default."""


class Rejected(Exception):
    """Raised by any step to exclude one input from the data set. The build continues without it."""

    def __init__(self, reason: Reason, detail: str, *, retryable: bool | None = None) -> None:
        """Store `reason` and its explanation `detail`. By default, only a transient `reason` is `retryable`."""
        super().__init__(reason, detail)
        self.reason = reason
        self.detail = detail
        self.retryable = reason in TRANSIENT_REASONS if retryable is None else retryable
        """Whether the next build should retry the input."""

    def copy(self) -> Rejected:
        """Return a copy without the traceback, whose frames may hold decoded images."""
        return Rejected(self.reason, self.detail, retryable=self.retryable)


@dataclass(frozen=True)
class RejectRecord:
    """One row of `rejects.parquet`. The fields with `compare=False` are not stored."""

    source: str
    origin: str
    reason: Reason
    detail: str
    duplicate_of: str | None = None
    """For a duplicate, `source: origin` of the kept copy. For an age conflict, that of the set's preferred copy."""
    split: str | None = None
    """The input's fixed split, or None if a hash would have assigned one."""
    key: str = field(default="", compare=False)
    """The key that the input would have had as a sample."""
    sha256: str = field(default="", compare=False)
    retryable: bool = field(default=False, compare=False)

    def __lt__(self, other: RejectRecord) -> bool:
        return self._get_sort_key() < other._get_sort_key()

    def _get_sort_key(self) -> tuple[str, ...]:
        return self.source, self.origin, self.reason, self.detail, self.duplicate_of or "", self.split or ""
