"""The record of one input, and the listing of all inputs of a source."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

from ...schemas.reasons import Reason, Rejected, RejectRecord
from ...schemas.record import BenchmarkRole, Hint, Label, Split, VerificationPairRole
from ..clips.interview import Interview
from ..file_io import FileSlice
from ..overrides.denylist import create_forgotten_reject
from ..summaries.annotation import AnnotatedVideo


@dataclass(frozen=True, slots=True)
class InputRecord[T: (Label, Interview, AnnotatedVideo)]:
    """One input of a source. The type of `label` distinguishes a face, an interview video and an annotated video."""

    key: str
    source: str
    origin: str
    label: T
    hint: Hint = Hint()
    blob: FileSlice | None = None
    """The input's file, if it is available locally."""
    url: str | None = None
    """The download URL of a photo."""
    expected_checksum: str | None = None
    """The checksum that the download from `url` must have, as `algorithm:digest`."""
    role: BenchmarkRole | None = None
    group_key: str | None = None
    """Inputs with the same key share a group."""
    fixed_split: Split | None = None
    """The split that the source determines, or None if a hash does."""
    extra: Mapping[str, Any] | None = None
    """The values of the source's `extra_columns`, by name."""
    published_group: str | None = None
    """The group of a sample that is carried over from the published shards."""

    @property
    def sha256(self) -> str:
        return self.blob.sha256 if self.blob else ""

    @property
    def is_paired(self) -> bool:
        """Whether it is in a benchmark's fixed pair."""
        return isinstance(self.role, VerificationPairRole)

    @property
    def is_benchmark_input(self) -> bool:
        """Whether it is in a fixed pair or a fixed test split, to which no quality rule applies."""
        return self.is_paired or self.fixed_split == "test"

    def create_reject(self, cause: Rejected, duplicate_of: str | None = None) -> RejectRecord:
        reject = create_reject_record(self.key, self.source, self.origin, cause)
        # Only a face's checksum is recorded: it keys the committed decision of the quality rules.
        checksum = self.sha256 if isinstance(self.label, Label) else ""
        return replace(reject, duplicate_of=duplicate_of, split=self.fixed_split, sha256=checksum)


FaceInput = InputRecord[Label]
VideoInput = InputRecord[Interview]
AnnotatedInput = InputRecord[AnnotatedVideo]


@dataclass
class SourceListing:
    """All inputs of one source, as accepted `records` and as `rejects`."""

    input_count: int = 0
    records: list[InputRecord[Any]] = field(default_factory=list)
    rejects: list[RejectRecord] = field(default_factory=list)
    rejected_person_by_origin: dict[str, str] = field(default_factory=dict)
    """The person label of each rejected input that has one."""
    inputs_without_file: dict[str, InputRecord[Any]] = field(default_factory=dict)
    """The inputs whose file is missing or not downloaded yet, by key."""
    table_names: list[str] = field(default_factory=list)
    has_single_table: bool = False
    """Whether one table lists all inputs. If so, a shorter listing is the user's edit and not a partial copy."""
    explanation_lines: list[str] = field(default_factory=list)
    """The result of `Kind.explain_layout`."""
    requested_files: Collection[str] = ()
    """The names of the files that the kind requested."""

    def assign_fixed_splits(self, splits_by_key: Mapping[str, Split]) -> None:
        if splits_by_key:
            self.records = [replace(record, fixed_split=splits_by_key.get(record.key)) for record in self.records]
            self.rejects = [replace(reject, split=splits_by_key.get(reject.key)) for reject in self.rejects]
            for key, record in self.inputs_without_file.items():
                self.inputs_without_file[key] = replace(record, fixed_split=splits_by_key.get(key))

    @property
    def photos(self) -> list[FaceInput]:
        """The photos whose files are available locally."""
        return [record for record in self.records if isinstance(record.label, Label) and record.blob]

    @property
    def url_photos(self) -> list[FaceInput]:
        """The photos that have not been downloaded yet."""
        return [record for record in self.records if isinstance(record.label, Label) and not record.blob]

    @property
    def videos(self) -> list[VideoInput]:
        return [record for record in self.records if isinstance(record.label, Interview)]

    @property
    def annotated_videos(self) -> list[AnnotatedInput]:
        return [record for record in self.records if isinstance(record.label, AnnotatedVideo)]

    @property
    def has_faces(self) -> bool:
        return any(not isinstance(record.label, AnnotatedVideo) for record in self.records)

    @cached_property
    def has_local_files(self) -> bool:
        return any(record.blob or isinstance(record.label, AnnotatedVideo) for record in self.records)

    @property
    def lacks_all_videos(self) -> bool:
        """Whether the source has only annotations, whose origins differ from those of their missing videos."""
        has_inputs = self.records or self.inputs_without_file
        return not has_inputs and any(reject.reason == Reason.MISSING_FILE for reject in self.rejects)


def create_reject_record(key: str, source_name: str, origin: str, cause: Rejected) -> RejectRecord:
    """Return the row of `rejects.parquet` for an input. The row of a forgotten input does not identify it."""
    if cause.reason == Reason.FORGOTTEN:
        return replace(create_forgotten_reject(source_name, origin), key=key)
    return RejectRecord(source_name, origin, cause.reason, cause.detail, key=key, retryable=cause.retryable)
