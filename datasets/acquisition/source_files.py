"""Opens a source's files for a build, after downloading them if they are missing and the source has a `url`."""

import logging

from ...schemas.errors import AgelineError
from ...schemas.sources import Source
from ...schemas.workspace import Workspace
from ..download.file import download_file
from ..publishing.publish import is_source_published
from ..sources.registry import get_source_kind
from ..storage.base import SourceFiles
from ..storage.location import open_source_files, resolve_local_path

log = logging.getLogger(__name__)


def fetch_source_files(source_name: str, source: Source, workspace: Workspace) -> SourceFiles | None:
    """Return the files of `source`.

    If they are unavailable, return None if the source is optional or its published samples can be carried over, and
    raise `AgelineError` otherwise.
    """
    dataset_info = get_source_kind(source.kind, workspace).about
    files = open_source_files(source.path, workspace)
    if files:
        return files
    detail = f"{source.path} does not exist."
    if source.url:
        target_path = resolve_local_path(source.path, workspace)
        if target_path:
            log.info("Downloading source %s to %s.", source_name, source.path)
            try:
                download_file(source.url, target_path, source.sha256)
                return open_source_files(source.path, workspace)
            except AgelineError as error:
                detail += f" {error}"
    if is_source_published(workspace.dataset_directory, source_name):
        log.info("Source %s is absent. %s", source_name, detail)
        return None
    if dataset_info and dataset_info.home:
        remedy = f"Get it from {dataset_info.home}"
    else:
        remedy = f"Put the files there, or correct sources.{source_name}.path in params.yaml."
    if not source.optional:
        raise AgelineError(f"Source {source_name} is absent, and not `optional`. {detail} {remedy}")
    log.info("Source %s is skipped, because it is absent and `optional`. %s %s", source_name, detail, remedy)
    return None
