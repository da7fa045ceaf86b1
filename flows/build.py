"""`ageline build`: lists the sources' inputs while the Prefect server starts, and then runs the build flow."""

import importlib
import logging

from ..datasets.acquisition.source_files import fetch_source_files
from ..datasets.download.videos import clear_video_failures
from ..datasets.erasure.cached_copies import zero_fill_cached_copies
from ..datasets.hardware import select_device
from ..datasets.overrides.corrections import read_corrections
from ..datasets.overrides.denylist import Denylist
from ..datasets.publishing.decisions import check_shards_pulled
from ..datasets.publishing.publish import is_source_published, lock_workspace
from ..datasets.publishing.validation import check_file_count
from ..datasets.scan import forbid_rule_changes, hash_carried_source, hash_source, write_sources_lock
from ..datasets.sources.collect import collect_inputs
from ..datasets.storage.base import SourceFiles
from ..schemas.dataset_files import Provenance
from ..schemas.params import Params
from ..schemas.workspace import Workspace
from .prefect_server import open_prefect_server

log = logging.getLogger(__name__)


def run_build_pipeline(
    workspace: Workspace, params: Params, worker_count: int | None, retry_failed_downloads: bool
) -> None:
    """Build and publish the data set, and record in `sources.lock.json` what it was built from."""
    with lock_workspace(workspace), forbid_rule_changes(workspace):
        read_corrections(workspace, params.sources)
        if retry_failed_downloads:
            clear_video_failures(workspace)
        source_files = {name: fetch_source_files(name, source, workspace) for name, source in params.sources.items()}
        present_files = {name: files for name, files in source_files.items() if files}
        absent_sources = [name for name in source_files if name not in present_files]
        carried_sources = [name for name in absent_sources if is_source_published(workspace.dataset_directory, name)]
        for name in absent_sources:
            check_shards_pulled(workspace, name)
        if present_files or carried_sources:
            pending_counts = _build_sources(
                workspace, params, present_files, carried_sources, worker_count, retry_failed_downloads
            )
        else:
            pending_counts = {}
            _publish_empty_dataset(workspace, params)
        source_hashes: dict[str, str | None] = dict.fromkeys(source_files)
        source_hashes |= dict.fromkeys(carried_sources, hash_carried_source(workspace))
        for name, files in present_files.items():
            source_hashes[name] = hash_source(name, params.sources[name], files, workspace)
        write_sources_lock(workspace, params, source_hashes, pending_counts)


def _build_sources(
    workspace: Workspace,
    params: Params,
    present_files: dict[str, SourceFiles],
    carried_sources: list[str],
    worker_count: int | None,
    retry_failed_downloads: bool,
) -> dict[str, int]:
    """Run the build flow, and return each source's number of inputs that the next build should retry."""
    with open_prefect_server(workspace.cache_directory) as wait_for_server:
        device = select_device()
        listings = {
            name: collect_inputs(name, params.sources[name], files, workspace) for name, files in present_files.items()
        }
        for name, listing in listings.items():
            if not listing.has_single_table:
                check_file_count(workspace, name, params.sources[name], listing.input_count)
        denylist = Denylist(workspace)
        if denylist.line_number_by_hash:  # Listing may have extracted denylisted files from an archive again.
            zero_fill_cached_copies(workspace.cache_directory, denylist.has_file)
        from ..datasets.faces.aligner import PhotoAligner
        from ..datasets.faces.backend import load_backend
        from .dataset_flow import BuildContext, open_task_runner, run_build_flow

        if any(listing.has_faces for listing in listings.values()):
            # Download and verify the face models once, before any worker needs them.
            load_backend(params.faces, workspace.cache_directory, device)
        # This import takes seconds. A core is idle while the server starts, but not once the workers run.
        importlib.import_module("..schemas.expectations", __package__)
        wait_for_server()
        aligner = PhotoAligner(params.faces, params.crop, workspace.cache_directory, device)
        with open_task_runner(workspace, worker_count, device) as (task_runner, worker_count):
            context = BuildContext(
                workspace, params, listings, carried_sources, aligner, worker_count, retry_failed_downloads
            )
            run_build_flow(context, task_runner)
        return context.pending_counts


def _publish_empty_dataset(workspace: Workspace, params: Params) -> None:
    from ..datasets.cleaning.selection import SampleSelection
    from ..datasets.publishing import publish
    from ..datasets.publishing.statistics import compute_dataset_metrics, write_dataset_metrics

    publish.reset_staging_directory(workspace.dataset_directory)
    publish.publish_dataset(
        workspace.dataset_directory, params.crop, [], publish.create_manifest_table([]), [], Provenance()
    )
    metrics = compute_dataset_metrics(SampleSelection(), {}, list(params.sources))
    write_dataset_metrics(workspace, params, SampleSelection(), metrics, Provenance())
    log.info("There is no source to read, so the data set is empty. Add one with `ageline add NAME PATH`.")
