"""The sections `sources` and `download` of `params.yaml`."""

import re
from collections.abc import Collection
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from .config import CASE_INSENSITIVE, BaseSettings, format_unknown_value_error
from .record import MANIFEST_COLUMN_NAMES, Split

HTTP_URL_PATTERN = r"(?i)^https?://([\w.:@%~-]+|\[[0-9a-f:]+\](:\d+)?)([/?#].*)?$"
SOURCE_LABEL_NAMES = ("age", "age_min", "age_max", "birth", "taken", "person", "gender", "population", "split")
SPLIT_SPELLINGS: dict[str, Split] = {
    **dict.fromkeys(("train", "training", "trainval"), "train"),
    **dict.fromkeys(("val", "valid", "validation", "validate", "dev", "development"), "val"),
    **dict.fromkeys(("test", "testing", "holdout"), "test"),
}

CoercedString = Annotated[str, BeforeValidator(lambda value: "" if value is None else str(value))]
"""A string that YAML may have parsed as another type, such as a number."""


def _create_key_validator(valid_keys: Collection[str]) -> AfterValidator:
    def validate_keys[T](values: dict[str, T]) -> dict[str, T]:
        for key in values:
            if key not in valid_keys:
                raise ValueError(format_unknown_value_error("label", key, valid_keys))
        return values

    return AfterValidator(validate_keys)


def _wrap_string_in_list(value: Any) -> Any:
    return [value] if isinstance(value, str) else value


def to_column_name(heading: str) -> str:
    """Return the manifest's name for the extra column `heading`, such as `apparent_age` for `Apparent age`."""
    return re.sub(r"\W+", "_", heading.lower()).strip("_")


def _normalize_split(value: Any) -> Any:
    return SPLIT_SPELLINGS.get(value.strip().lower(), value.strip().lower()) if isinstance(value, str) else value


def _parse_extra_columns(value: Any) -> Any:
    """Accept one heading, a list of headings, or a mapping. A list's headings are converted to column names."""
    value = _wrap_string_in_list(value)
    if not isinstance(value, list):
        return value
    headings = {to_column_name(str(heading)): heading for heading in value}
    if len(headings) < len(set(map(str, value))):
        raise ValueError("two headings give the same column name; write `name: heading` for each")
    return headings


class Source(BaseSettings):
    kind: Annotated[str, CASE_INSENSITIVE]
    """Name of the source kind, which defines the layout of the files and labels."""
    path: str = Field(min_length=1)
    """Directory, archive or table, as a path relative to the workspace, an absolute path or an fsspec URL."""
    url: str | None = Field(default=None, pattern=r"^https?://")
    """HTTP(S) URL to download to `path` if `path` does not exist; null downloads nothing."""
    sha256: str | None = None
    """Expected SHA-256 of the file that is downloaded from `url`; null specifies no checksum."""
    labels: str | None = None
    """Table or `.h5` file to read in the directory or archive; `*` and `?` match several tables; null detects it."""
    sheet: CoercedString | None = None
    """Name of the workbook sheet to read; null detects the sheet that has the required columns."""
    encoding: str | None = None
    """Encoding of a table without a byte-order mark, and of the file names in an archive, if it is not UTF-8."""
    columns: dict[str, CoercedString] = Field(default_factory=dict)
    """For each field with a nonstandard column name, that name, or a template with column names in braces."""
    dates: Annotated[Literal["day-first", "month-first"] | None, CASE_INSENSITIVE] = None
    """Order of ambiguous dates such as 01/02/2003: `day-first` or `month-first`; null infers it from the table."""
    pattern: str | None = None
    """For the kind `pattern`: the template that locates the labels in each file's path."""
    codes: Annotated[dict[str, dict[CoercedString, CoercedString]], _create_key_validator(SOURCE_LABEL_NAMES)] = Field(
        default_factory=dict
    )
    """For each label, a mapping from the source's codes to values, such as `gender: {0: male, 1: female}`."""
    given: Annotated[dict[str, CoercedString], _create_key_validator(SOURCE_LABEL_NAMES)] = Field(default_factory=dict)
    """For each label, the default value for photos that lack it, such as `age: 20-24`."""
    split: Annotated[Literal["official", "hash", Split] | None, BeforeValidator(_normalize_split)] = None
    """`official`, `hash`, or one split for all samples; null is `official` if the source has one, and else `hash`."""
    max_samples: Annotated[int, Field(ge=1, strict=True)] | None = None
    """Maximum number of inputs to use, selected by a hash of their origin; null uses all."""
    extra_columns: Annotated[dict[str, CoercedString], BeforeValidator(_parse_extra_columns)] = Field(
        default_factory=dict
    )
    """Further columns to copy into the manifest and each sample's JSON: a list of headings, or `name: heading`."""
    unlabelled: bool = False
    """Whether a photo may lack an age. It is then kept with an unknown age, instead of being rejected."""
    each_face: bool = False
    """Whether a photo without any label gives a sample for each of its faces."""
    centred: bool = False
    """Whether each photo is cropped around the labeled face, so that other faces in it are ignored."""
    allow_hosts: Annotated[list[str], BeforeValidator(_wrap_string_in_list)] = Field(default_factory=list)
    """For the kinds `urls` and `interviews`: hosts with private IP addresses that the table's URLs may name."""
    allow_paths: Annotated[list[str], BeforeValidator(_wrap_string_in_list)] = Field(default_factory=list)
    """Directories outside the source in which its table may name files, in the same format as `path`."""
    terms: str | None = None
    """Terms of use to show in the data set card; null uses those of the source kind, if it has any."""
    citation: str | None = None
    """Citation to show in the data set card; null uses that of the source kind, if it has one."""
    f_score_by: Annotated[Literal["mean", "max"] | None, CASE_INSENSITIVE] = None
    """Reduction of a video's F-scores over annotators: `mean` or `max`; null is the kind's (`eccv16` has none)."""
    optional: bool = False
    """Whether the build continues without the source if its files are absent."""
    max_loss: float | None = Field(default=None, ge=0, le=1)
    """Maximum fraction of inputs that may be rejected before the build fails; null uses the kind's default."""

    @model_validator(mode="after")
    def _validate_extra_columns(self) -> Self:
        for name, heading in self.extra_columns.items():
            if not re.fullmatch(r"[^\W_]\w{0,63}", name):
                raise ValueError(f"extra_columns: the name {name!r} must be up to 64 letters, digits and _")
            if name.lower() in MANIFEST_COLUMN_NAMES:
                raise ValueError(
                    f"extra_columns: the manifest already has a column {name!r}; give it another name, as in "
                    f"--extra-column source_{name}={heading}"
                )
        return self


class DownloadSettings(BaseSettings):
    max_height: int = Field(default=720, ge=144)
    """Maximum video height in pixels; where a site offers several formats, the best within it is downloaded."""
    max_mb: float = Field(default=1000, gt=0)
    """Maximum size of a video download in megabytes; a larger video is rejected."""
    max_minutes: float = Field(default=20, gt=0)
    """Timeout of one video download in minutes; an unfinished download resumes in the next build."""
    pause_s: float | None = Field(default=None, ge=0)
    """Minimum interval in seconds between requests to one video site; null is 6, or 0 for a loopback host."""
    retries: int = Field(default=2, ge=0, le=10)
    """Number of retries of a request after a transient failure; 0 disables retries."""
    cookies: str | None = None
    """Path of a cookies.txt for sites that need a login (keep it out of Git); null loads no cookies."""
    search: str = Field(
        default="https://www.youtube.com/results?search_query={query}", pattern=r"^https?://.*\{query\}"
    )
    """Video search URL with a `{query}` placeholder; yt-dlp must be able to read the page as a playlist."""
    results: int = Field(default=5, ge=1, le=50)
    """Number of search results to pin and try for each query."""
    wikipedia: str = Field(default="https://en.wikipedia.org/w/api.php", pattern=r"^https?://")
    """URL of the MediaWiki API that provides the reference photo of a person whose video is searched for."""
    photo_max_mb: float = Field(default=32, gt=0, le=512)
    """Maximum size of a photo in a URL list, in megabytes; a larger photo is rejected."""
    photo_max_s: float = Field(default=60, gt=0)
    """Timeout of one photo download in seconds, including its redirects."""
    connections: int = Field(default=64, ge=1, le=512)
    """Maximum number of concurrent photo downloads across all hosts."""
    host_connections: int = Field(default=4, ge=1, le=512)
    """Maximum number of concurrent photo downloads from one host."""
    host_requests_per_s: float | None = Field(default=None, gt=0)
    """Maximum photo requests per second per host; null is 10 (no limit on loopback). robots.txt may lower it."""
