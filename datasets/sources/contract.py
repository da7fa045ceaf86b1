"""Checks a source kind against the contract that built-in and plug-in kinds must satisfy."""

import json
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter, ValidationError

from ...schemas.errors import AgelineError
from ...schemas.reasons import Reason
from ...schemas.record import Label
from ...schemas.sources import Source
from ...schemas.workspace import Workspace
from ..file_types import PHOTO_SUFFIXES, VIDEO_SUFFIXES
from ..plugins import PluginError
from ..storage.location import open_local_files
from .collect import collect_inputs
from .input_record import SourceListing

SYSTEM_FILE_FIXTURES = ("Thumbs.db", ".DS_Store", "__MACOSX/._001.jpg", "._001.jpg")
MAX_EXAMPLE_FILES = 1000
MAX_EXAMPLE_BYTES = 2**28
MAX_CORRUPTED_FILES = 8


def breaches(source: Source, workspace: Workspace) -> Iterator[str]:
    """Yield a message for each way in which the kind of `source` violates the contract.

    `source.path` must be a directory with a small example. The checks run on a temporary copy of it:

    - Labels must be complete and consistent, and each reject must have a `Reason` and a detail.
    - The result must be the same from a directory, a zip and a tar, and when system files are present.
    - A corrupt file may raise `Rejected` or AgelineError, but no other exception.

    Raise AgelineError if the example is empty, or exceeds MAX_EXAMPLE_FILES or MAX_EXAMPLE_BYTES.
    """
    example_directory = workspace.root / source.path
    file_sizes = [path.stat().st_size for path in example_directory.rglob("*") if path.is_file()]
    if not file_sizes or len(file_sizes) > MAX_EXAMPLE_FILES or sum(file_sizes) > MAX_EXAMPLE_BYTES:
        raise AgelineError(
            f"{source.path} must be a directory with 1 to {MAX_EXAMPLE_FILES:,} files and at most "
            f"{MAX_EXAMPLE_BYTES >> 20} MB, but has {len(file_sizes):,} files and {sum(file_sizes) >> 20:,} MB."
        )
    with tempfile.TemporaryDirectory() as temporary_directory:
        test_workspace = _ContractWorkspace(source, workspace, Path(temporary_directory))
        directory = test_workspace.root / "example"
        shutil.copytree(example_directory, directory, copy_function=shutil.copyfile)
        listing = test_workspace.collect_inputs(directory)
        yield from _explain_listing_violations(listing)
        yield from _explain_container_violations(test_workspace, directory, _summarize_listing(listing))
        yield from _explain_corruption_violations(test_workspace, directory)


class _ContractWorkspace:
    """A workspace with the user's plug-in kinds, but without their cache, corrections and denylist."""

    def __init__(self, source: Source, workspace: Workspace, root: Path) -> None:
        self._source = source
        self.root = root
        if workspace.kinds_directory.is_dir():
            (root / "kinds").symlink_to(workspace.kinds_directory.absolute())

    def collect_inputs(self, path: Path) -> SourceListing:
        workspace = Workspace(self.root)
        return collect_inputs("example", self._source, open_local_files(path, workspace.cache_directory), workspace)


def _explain_listing_violations(listing: SourceListing) -> Iterator[str]:
    if len(listing.rejects) == listing.input_count:
        yield f"The kind rejects every input, such as {listing.rejects[0].origin} ({listing.rejects[0].detail})."
    for reject in listing.rejects:
        if not isinstance(reject.reason, Reason) or not reject.detail:
            yield f"{reject.origin} is rejected without a Reason and a detail."
    for record in listing.records:
        if isinstance(record.label, Label):
            message = _explain_label_violation(record.label)
            if message:
                yield f"{record.origin}: {message}."


def _explain_label_violation(label: Label) -> str | None:
    try:
        TypeAdapter(Label).validate_json(json.dumps(vars(label)), strict=True)
    except ValidationError as error:
        return f"the label has an invalid {error.errors()[0]['loc'][0]}"
    except TypeError:
        return "the label has a field of an invalid type"
    if (label.age is None) != (label.age_basis in ("range", "unknown", "upload_date")):
        return f"age={label.age} is not allowed with age_basis={label.age_basis}"
    if label.age is not None and not label.age_min <= label.age <= label.age_max:
        return f"age={label.age} is not between age_min={label.age_min} and age_max={label.age_max}"
    return None


def _explain_container_violations(
    test_workspace: _ContractWorkspace, directory: Path, expected_summary: list[Any]
) -> Iterator[str]:
    """Add system files to `directory`, and yield a message if it, its zip or its tar gives another listing."""
    for name in SYSTEM_FILE_FIXTURES:
        (directory / name).parent.mkdir(exist_ok=True)
        (directory / name).write_bytes(b"\0")
    archive_stem = str(test_workspace.root / "packed")
    paths = {
        "directory": directory,
        "zip": Path(shutil.make_archive(archive_stem, "zip", directory)),
        "tar": Path(shutil.make_archive(archive_stem, "gztar", directory)),
    }
    descriptions = {"directory": "With system files present", "zip": "In a zip", "tar": "In a tar"}
    for container, path in paths.items():
        try:
            if _summarize_listing(test_workspace.collect_inputs(path)) != expected_summary:
                yield (
                    f"{descriptions[container]}, the kind returns different inputs or labels. It must read only "
                    "`self.files`, in a deterministic order."
                )
        except AgelineError as error:
            yield f"{descriptions[container]}, the kind fails: {error}"


def _explain_corruption_violations(test_workspace: _ContractWorkspace, directory: Path) -> Iterator[str]:
    """Corrupt one file at a time, and yield a message for each exception other than `Rejected` or AgelineError."""
    paths = sorted(path for path in directory.rglob("*") if path.is_file() and not path.name.startswith("."))
    paths.sort(key=lambda path: path.name.lower().endswith((*PHOTO_SUFFIXES, *VIDEO_SUFFIXES)))  # Label files first.
    extra_path = directory / paths[-1].with_stem("Copy of é (1)").relative_to(directory)
    corruptions = []
    for path in paths[:MAX_CORRUPTED_FILES]:
        data = path.read_bytes()
        corruptions.append((path, "truncated", data[: len(data) // 2]))
    corruptions += [(path, "empty", b"") for path in paths[:MAX_CORRUPTED_FILES]]
    corruptions.append((extra_path, "added", b"\xff"))
    for path, state, corrupted_data in corruptions:
        original_data = path.read_bytes() if path.exists() else b""
        path.write_bytes(corrupted_data)
        try:
            test_workspace.collect_inputs(directory)
        except PluginError as error:
            relative_path = path.relative_to(directory)
            yield f"When {relative_path} is {state}, the kind must raise Rejected or AgelineError. {error}"
        except AgelineError:
            pass
        path.write_bytes(original_data)


def _summarize_listing(listing: SourceListing) -> list[Any]:
    """Return the values in `listing` that must not depend on where the source's files are stored."""
    return [
        *(
            (photo.key, photo.label, photo.hint, photo.sha256, photo.url, photo.role)
            for photo in (*listing.photos, *listing.url_photos)
        ),
        *((video.key, video.label.person, video.label.birth_year, video.label.year) for video in listing.videos),
        *(
            (video.key, video.label.checksum, video.label.annotation.scores.tobytes())
            for video in listing.annotated_videos
        ),
        *listing.rejects,
    ]
