"""Output path validation and error translation for the commands that write media files."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

import av

from ..schemas.errors import AgelineError
from ..schemas.reasons import Rejected


def check_outputs(input_path: Path, output_paths: Iterable[Path], overwrite: bool) -> None:
    """Raise `AgelineError` if `input_path` is not a file, or if one of `output_paths` must not be replaced."""
    if not input_path.is_file():
        raise AgelineError(f"The input file {input_path} does not exist.")
    for existing_path in filter(Path.exists, output_paths):
        if existing_path.is_dir():
            raise AgelineError(f"The output path {existing_path} is a directory. Choose another --output.")
        if existing_path.samefile(input_path):
            raise AgelineError(f"The output path {existing_path} is the input itself. Choose another --output.")
        if not overwrite:
            raise AgelineError(f"{existing_path} already exists. Choose another --output, or add --overwrite.")


@contextmanager
def translate_media_errors(input_path: Path, output_path: Path) -> Iterator[None]:
    """Convert `Rejected` and FFmpeg errors in the block to an `AgelineError` that names the input or output file."""
    try:
        yield
    except Rejected as rejected:
        raise AgelineError(f"{input_path}: {rejected.detail}.") from None
    except av.FFmpegError as error:
        raise AgelineError(f"Could not write {output_path}: {error.strerror}.") from error
