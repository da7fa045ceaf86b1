"""The sample record: one row of the manifest, and the `.json` file beside each sample in a shard.

Each column is declared once, with `define_column`. Its Arrow type, its expectations and its row in the docs are
generated from that declaration. The module also defines a source's face hint, and a photo's role in its source's
benchmark, which is stored as `<key>.role.json`.
"""

import types
import typing
from collections.abc import Mapping
from dataclasses import MISSING, dataclass, field, fields
from typing import Annotated, Any, Literal

from pydantic import BaseModel, Field, TypeAdapter

from .reasons import Reason, Rejected

MAX_AGE = 120  # Years.
SHA256_PATTERN = r"^[0-9a-f]{64}$"

Split = Literal["train", "val", "test"]
SplitBasis = Literal["hash", "fixed"]
Modality = Literal["faces", "clips", "summaries"]
Gender = Literal["female", "male", "other"]
AgeBasis = Literal["stated", "estimated", "range", "dates", "declared_year", "described_year", "upload_date", "unknown"]


@dataclass(frozen=True)
class ManifestColumn:
    """The name, description, type and constraints of one column of the manifest."""

    name: str
    description: str
    type: Any
    required: bool
    values: tuple[str, ...] = ()
    """The allowed values; empty if the column is not an enumeration."""
    min_value: float | None = None
    max_value: float | None = None
    pattern: str | None = None
    required_in: str | None = None
    """The modality in which an otherwise optional column must not be null."""


def define_column(description: str, *, default: Any = MISSING, **constraints: Any) -> Any:
    """Return a dataclass field that is a manifest column. `constraints` are fields of `ManifestColumn`."""
    return field(default=default, metadata={"description": description, **constraints})


def list_record_columns(record_class: Any) -> list[ManifestColumn]:
    """Return the fields of a dataclass that are declared with `define_column`."""
    columns = []
    for record_field in (record_field for record_field in fields(record_class) if record_field.metadata):
        value_type: Any = record_field.type
        is_optional = typing.get_origin(value_type) in (types.UnionType, typing.Union)
        if is_optional:
            value_type = typing.get_args(value_type)[0]
        allowed_values = typing.get_args(value_type) if typing.get_origin(value_type) is Literal else ()
        columns.append(
            ManifestColumn(
                record_field.name,
                type=str if allowed_values else value_type,
                required=not is_optional,
                values=allowed_values,
                **record_field.metadata,
            )
        )
    return columns


@dataclass(frozen=True)
class Hint:
    """A source's indication of which face its label refers to, in pixels of the upright photo."""

    landmarks_xy: tuple[float, ...] | None = None
    """The eyes, the nose tip and the mouth corners, from left to right, as x1, y1, ... x5, y5."""
    box_xyxy: tuple[float, ...] | None = None
    """The face's left, top, right and bottom edge."""
    centred: bool = False
    """Whether the photo is cropped around the face."""
    each_face: bool = False
    """Whether every face in the photo becomes a sample. The source's setting of that name sets it."""


@dataclass(kw_only=True)
class FaceMeasurements:
    """A face's position and quality. Coordinates are pixels of the upright photo, after EXIF rotation."""

    width: int = define_column("Width of the upright original, in pixels", min_value=1)
    height: int = define_column("Height of the upright original, in pixels", min_value=1)
    box_xyxy: list[float] = define_column("Face box in pixels of the original, as left, top, right, bottom")
    landmarks_xy: list[float] = define_column(
        "Eyes, nose tip and mouth corners in pixels of the original, left to right, as x1, y1, ... x5, y5"
    )
    det_score: float = define_column(
        "Face detector's score, 0 to 1; 1 for supplied landmarks", min_value=0, max_value=1
    )
    det_attempt: str = define_column("Detection pass that found the face, such as `160`, `160 padded` or `supplied`")
    transform: list[float] = define_column("2×3 affine matrix from the original to the crop, in row-major order")
    face_px: float = define_column("Face size in pixels of the original: the square root of its box area", min_value=0)
    padded_share: float = define_column(
        "Fraction of the crop that lies outside the original and is padded with black", min_value=0, max_value=1
    )
    cut_share: float = define_column(
        "Fraction of the face's brows-to-lips region that lies outside the original", min_value=0, max_value=1
    )
    sharpness: float = define_column(
        "Fine detail (standard deviation of the Laplacian) divided by contrast, in the brows-to-lips region",
        min_value=0,
    )
    luminance: float | None = define_column(
        "Mean gray level of the face's brows-to-lips region, 0 to 255", default=None, min_value=0, max_value=255
    )


@dataclass(kw_only=True)
class Label:
    """A source's labels for one input: the manifest's fields from `age` to `interview_year`, as keyword arguments.

    None of them is predicted by a model.
    """

    age: float | None = define_column(
        "Age in years; null if the label is a range, an upper bound or unknown", min_value=0, max_value=MAX_AGE
    )
    age_min: float = define_column("Lowest age that the label allows, in years", min_value=0, max_value=MAX_AGE)
    age_max: float = define_column("Highest age that the label allows, in years", min_value=0, max_value=MAX_AGE)
    age_basis: AgeBasis = define_column("How the age label was determined")
    person: str | None = define_column("Source's name or id for the person; null if it has none", default=None)
    gender: Gender | None = define_column("Source's gender label; null if it has none", default=None)
    population: str | None = define_column(
        "Source's population label, in lower case; null if it has none", default=None
    )
    birth_year: int | None = define_column(
        "Person's year of birth; required for clips, and otherwise null if unknown", default=None, required_in="clips"
    )
    interview_year: int | None = define_column(
        "Year in which a clip was filmed; null if only its upload date is known", default=None
    )

    def describe_age(self) -> str:
        """Return the age as text, such as `25`, `20 to 24` or `unknown`."""
        if self.age_basis == "unknown":
            return "unknown"
        return f"{self.age_min:g} to {self.age_max:g}" if self.age is None else f"{self.age:g}"

    def get_video_year(self) -> int:
        """Return the year in which a clip was filmed or, if that is unknown, uploaded."""
        return self.interview_year or (self.birth_year or 0) + int(self.age_max)

    def check_age(self) -> None:
        """Raise `Rejected` unless 0 <= `age_min` <= `age_max` <= MAX_AGE."""
        if not (0 <= self.age_min <= MAX_AGE and 0 <= self.age_max <= MAX_AGE):
            raise Rejected(Reason.IMPOSSIBLE_AGE, f"age {self.describe_age()} is not within 0 to {MAX_AGE}")
        if self.age_min > self.age_max:
            raise Rejected(Reason.IMPOSSIBLE_AGE, f"age_min {self.age_min:g} is greater than age_max {self.age_max:g}")


@dataclass(kw_only=True)
class SampleLocation:
    """A sample's origin, and its location in the data set."""

    key: str = define_column(
        "Unique name of the sample in the shards, derived from `source` and `origin`", pattern=r"^[a-z0-9_-]+$"
    )
    source: str = define_column("Name of the sample's source in `params.yaml`")
    origin: str = define_column("Path of the input inside its source, or its URL")
    modality: Modality = define_column("Type of sample: a face photo, a face clip or an annotated video")
    shard: str = define_column("Path of the tar file that holds the sample, relative to `data/dataset`")
    split: Split = define_column("Data split, which is the same for all samples of a `group`")
    split_basis: SplitBasis | None = define_column(
        "`fixed` if the sample's source determines its split, and otherwise `hash`; null in shards of Ageline 0.4",
        default="hash",
    )
    fold: int = define_column(
        "Cross-validation fold, 0 to `split.folds` - 1, which is the same for all samples of a `group`", min_value=0
    )
    group: str = define_column("Id shared by one person's samples and their near-duplicates")
    duplicate_of: str | None = define_column(
        "For a face that is kept although it is a copy, `source: origin` of another kept copy", default=None
    )
    sha256: str = define_column(
        "SHA-256 of the original file, or of the features that the source supplies for a video", pattern=SHA256_PATTERN
    )
    extra: Mapping[str, Any] = field(default_factory=dict)
    """The values of the source's `extra_columns`, by name."""

    def to_row(self) -> dict[str, Any]:
        """Return the sample's row of the manifest, which is also its `.json` member."""
        return {name: value for name, value in vars(self).items() if name != "extra"} | dict(self.extra)


@dataclass(kw_only=True)
class VideoTiming:
    """A clip's position in its video, or an annotation's length."""

    start_s: float | None = define_column(
        "Time of a clip's first frame in its video, in seconds; null for photos",
        default=None,
        required_in="clips",
        min_value=0,
    )
    fps: float | None = define_column(
        "Mean frame rate of a clip or an annotation, in frames per second; null for photos",
        default=None,
        required_in="clips",
        min_value=0,
    )
    frames: int | None = define_column(
        "Number of frames in a clip or an annotation; null for photos", default=None, required_in="clips", min_value=1
    )


@dataclass(kw_only=True)
class Sample(VideoTiming, FaceMeasurements, Label, SampleLocation):
    """A sample of the modality `faces` or `clips`."""


@dataclass(kw_only=True)
class AnnotatedSample(VideoTiming, SampleLocation):
    """A sample of the modality `summaries`, which has no face and no age."""


Record = Sample | AnnotatedSample
MANIFEST_COLUMNS = list_record_columns(Sample)
ANNOTATED_SAMPLE_COLUMNS = list_record_columns(AnnotatedSample)
MANIFEST_COLUMN_NAMES = frozenset(column.name for column in MANIFEST_COLUMNS)


def get_fixed_split(row: Mapping[str, Any]) -> Split | None:
    """Return the split of a published sample if its source fixes it, and None if a hash assigned it."""
    return row["split"] if row.get("split_basis") == "fixed" else None


def select_extra_values(row: Mapping[str, Any]) -> dict[str, Any]:
    """Return the items of a sample's `.json` member that come from its source's `extra_columns`."""
    return {name: value for name, value in row.items() if name not in MANIFEST_COLUMN_NAMES}


class VerificationPairRole(BaseModel):
    """The role of a photo in a verification pair, whose two photos show either one person or two."""

    role: Literal["pair"] = "pair"
    pair: int
    same: bool
    fold: int
    listed: list[tuple[int, int]]
    """For each fold, the source's counts of different-person and same-person pairs, including rejected photos."""


class RetrievalRole(BaseModel):
    """The role of a photo in a benchmark of retrieval across years."""

    role: Literal["dated"] = "dated"
    year: int
    rank: int | None = None
    """The person's rank among those born in the same year, by which the benchmark selects its test people."""


BenchmarkRole = VerificationPairRole | RetrievalRole
parse_role = TypeAdapter[BenchmarkRole](Annotated[BenchmarkRole, Field(discriminator="role")]).validate_json
