"""Finds or downloads an insightface model pack."""

import logging
import os
import shutil
import tempfile
from pathlib import Path

from ...schemas.build_settings import FaceSettings
from ...schemas.errors import AgelineError
from ..hashing import hash_json
from ..storage.archive import CORRUPT_ARCHIVE_ERRORS, iter_archive_members
from ..storage.local import get_cached_checksum

PACK_RELEASES_URL = "https://github.com/deepinsight/insightface/releases/download/model-zoo"
PACK_SHA256 = {"buffalo_sc": "57d31b56b6ffa911c8a73cfc1707c73cab76efe7f13b675a05223bf42de47c72"}

log = logging.getLogger(__name__)


def find_pack(settings: FaceSettings, cache_root: Path) -> list[Path]:
    """Return the paths of the pack's ONNX files, or an empty list if it has not been downloaded.

    A directory without ONNX files does not count as a pack.
    """
    configured_path = os.environ.get("AGELINE_FACE_MODELS")
    if configured_path:
        directory = Path(configured_path).expanduser().absolute()
        model_paths = _list_onnx_files(directory / settings.pack) or _list_onnx_files(directory)
        if not model_paths:
            raise AgelineError(f"AGELINE_FACE_MODELS is set to {directory}, which contains no .onnx files.")
        return model_paths
    model_paths = _list_onnx_files(cache_root / "face-models" / settings.pack)
    return model_paths or _list_onnx_files(Path.home() / ".insightface/models" / settings.pack)


def fetch_pack(settings: FaceSettings, cache_root: Path) -> list[Path]:
    """Return the paths of the pack's ONNX files, downloading the pack into `cache_root` if it is missing."""
    model_paths = find_pack(settings, cache_root)
    if model_paths:
        return model_paths
    from ..download.file import download_file

    log.info("Downloading insightface's %s models, which are for non-commercial research only.", settings.pack)
    pack_directory = cache_root / "face-models" / settings.pack
    pack_directory.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=pack_directory.parent) as temporary_directory:
        archive_path = Path(temporary_directory, "pack.zip")
        extraction_directory = Path(temporary_directory, "pack")
        extraction_directory.mkdir()
        try:
            checksum = settings.pack_sha256 or PACK_SHA256.get(settings.pack)
            download_file(f"{PACK_RELEASES_URL}/{settings.pack}.zip", archive_path, checksum)
            for member_name, _, content in iter_archive_members(archive_path):
                if member_name.endswith(".onnx") and not isinstance(content, str):
                    (extraction_directory / Path(member_name).name).write_bytes(content.read())
            if not _list_onnx_files(extraction_directory):
                raise AgelineError("The downloaded model pack contains no .onnx files.")
        except (AgelineError, *CORRUPT_ARCHIVE_ERRORS) as error:
            raise AgelineError(
                f"{error} Download and extract {settings.pack}.zip manually, "
                "and set AGELINE_FACE_MODELS to its directory."
            ) from error
        shutil.rmtree(pack_directory, ignore_errors=True)
        extraction_directory.rename(pack_directory)
    return _list_onnx_files(pack_directory)


def hash_face_models(settings: FaceSettings, cache_root: Path) -> str | None:
    """Return a string that identifies the face models, or None if the pack has not been downloaded."""
    if settings.backend == "supplied":
        return settings.network
    model_paths = find_pack(settings, cache_root)
    return hash_json(sorted(get_cached_checksum(path, cache_root) for path in model_paths)) if model_paths else None


def _list_onnx_files(directory: Path) -> list[Path]:
    """Return the ONNX files in `directory`, or else in its subdirectories: some archives add a directory level."""
    return sorted(directory.glob("[!.]*.onnx")) or sorted(directory.glob("*/[!.]*.onnx"))
