"""The base class of all source kinds, the types that a kind returns, and helpers that several kinds use."""

import io
import posixpath
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from itertools import islice
from typing import Any, ClassVar, NamedTuple

from ...schemas.errors import AgelineError
from ...schemas.reasons import Rejected
from ...schemas.record import BenchmarkRole, Hint, Label, Split
from ...schemas.sources import Source
from ..clips.interview import Interview
from ..file_io import FileSlice
from ..file_types import PHOTO_SUFFIXES
from ..storage.base import SourceFiles
from ..summaries.annotation import AnnotatedVideo

ENTRY_SAMPLE_SIZE = 200
# Only some kinds read these settings. Any other kind raises an error for them instead of silently ignoring them.
KIND_SPECIFIC_SETTINGS = (
    *("sheet", "columns", "extra_columns", "dates", "pattern", "codes", "given", "centred", "unlabelled"),
    *("each_face", "allow_hosts"),
)


class Entry(NamedTuple):
    """One input of a source, as listed by `Kind.entries`. A build turns it into a sample or a reject."""

    origin: str
    """The name that identifies the input in the manifest, in rejects and in `corrections.csv`. Usually its path."""
    file: str
    """The name of the input's file in `Kind.files`."""
    cells: Mapping[str, str] = {}
    """The unparsed labels by column key, such as `age` or `person`. Values from `corrections.csv` are merged in."""


class PhotoLink(NamedTuple):
    """The label and URL of a photo that has not been downloaded yet."""

    label: Label
    hint: Hint
    url: str
    checksum: str | None
    """The expected checksum of the download, as `algorithm:digest`."""


class About(NamedTuple):
    """The metadata of a published data set."""

    title: str
    """The data set's name."""
    citation: str
    """The publication to cite."""
    terms: str
    """The license or terms of use."""
    home: str | None = None
    """The URL at which the data set is available."""


EntryDescription = tuple[Label, Hint] | PhotoLink | Interview | AnnotatedVideo


class Kind(ABC):
    """The base class of a source kind, which reads one file layout.

    A subclass must implement `describe`, and must read files only through `self.files`. It only lists and describes
    inputs: the caller counts them, applies corrections, validates labels and records rejects.
    """

    about: ClassVar[About | None] = None
    """The title, citation and terms, if the kind reads a published data set."""
    max_loss: ClassVar[float] = 0.25
    """The fraction of inputs that may be rejected before the build fails, unless the source sets `max_loss`."""
    supported_settings: ClassVar[tuple[str, ...]] = ()
    """The members of KIND_SPECIFIC_SETTINGS that this kind reads."""
    defaults: ClassVar[Mapping[str, Any]] = {}
    """Default settings, in the format of a source's block in `params.yaml`. Dictionaries are merged by key."""

    def __init__(self, source: Source, files: SourceFiles) -> None:
        """Store `source`, merged with `defaults`, as `self.source`, and `files` as `self.files`.

        Raise AgelineError if `source` has a kind-specific setting that is not in `supported_settings`.
        """
        settings = source.model_dump(exclude_defaults=True)
        for key in settings:
            if key in KIND_SPECIFIC_SETTINGS and key not in self.supported_settings:
                raise AgelineError(f"The kind {source.kind} does not support the setting `{key}`.")
        for key, default in self.defaults.items():
            settings[key] = default | settings.get(key, {}) if isinstance(default, dict) else settings.get(key, default)
        self.source = Source.model_validate(settings)
        self.files = files

    def entries(self) -> Iterator[Entry]:
        """Yield an entry for each input, in a deterministic order. By default, every photo file is an input."""
        return (Entry(name, name) for name in self.named(*PHOTO_SUFFIXES))

    def named(self, *endings: str) -> list[str]:
        """Return the sorted names of the source's files that, in lowercase, end with one of `endings`."""
        return [name for name in self.files.names() if name.lower().endswith(endings)]

    def get_role(self, entry: Entry) -> BenchmarkRole | None:
        """Return the role of `entry` in a benchmark protocol, or None. It is called only after `describe` succeeds."""
        return None

    def get_group_key(self, entry: Entry) -> str | None:
        """Return a key for `entry`, or None. Photos with equal keys share a split, but need not show one person."""
        return None

    def get_split(self, entry: Entry) -> Split | None:
        """Return the official split of `entry`: `train`, `val` or `test`. If it is None for all, paths may give one."""
        return None

    @abstractmethod
    def describe(self, entry: Entry) -> EntryDescription:
        """Return the description of `entry`: for a photo, its `Label` and a `Hint` that selects the labeled face.

        Raise `Rejected` if the label cannot be read.
        """

    def fits(self) -> bool:
        """Return whether `ageline add` may select this kind for the source's files.

        By default, it may if `describe` accepts at least half of `sample_entries()`.
        """
        sampled_entries = self.sample_entries()
        if not sampled_entries:
            return False
        return 2 * sum(map(self._can_describe, sampled_entries)) >= len(sampled_entries)

    def sample_entries(self) -> list[Entry]:
        """Return up to ENTRY_SAMPLE_SIZE entries, evenly spaced over the first 100 * ENTRY_SAMPLE_SIZE entries."""
        entries = list(islice(self.entries(), 100 * ENTRY_SAMPLE_SIZE))
        return entries[:: 1 + len(entries) // ENTRY_SAMPLE_SIZE]

    def explain_layout(self) -> list[str]:
        """Return the lines that `ageline add` prints about how the files are read. By default, there are none."""
        return []

    def _can_describe(self, entry: Entry) -> bool:
        try:
            self.describe(entry)
        except Rejected:
            return False
        return True


def get_stem(path: str) -> str:
    return posixpath.splitext(posixpath.basename(path))[0]


def read_matlab(file: FileSlice | None, *variable_names: str) -> dict[str, Any]:
    """Return variables from a MATLAB file older than version 7.3, or an empty dict if it is missing or corrupt."""
    from scipy.io import loadmat

    data = file.read() if file else b""
    try:
        return loadmat(io.BytesIO(data), variable_names=variable_names)
    except Exception:  # `loadmat` raises about a dozen exception types for corrupt input.
        return {}
