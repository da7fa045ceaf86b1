"""The Prefect flow that turns source listings into a published data set, and the task runner that executes it."""

import logging
import os
import shutil
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from prefect import flow
from prefect.artifacts import create_markdown_artifact
from prefect.events.worker import EventsWorker
from prefect.logging.handlers import APILogWorker
from prefect.task_runners import ThreadPoolTaskRunner

from ..datasets.acquisition.clip_resolver import ClipResolver, iter_clip_coverage_messages
from ..datasets.acquisition.url_photos import download_url_photos
from ..datasets.cleaning.selection import SampleSelection, select_samples
from ..datasets.cleaning.summary_selection import add_annotated_samples
from ..datasets.clips.extractor import ClipExtractor
from ..datasets.faces.aligner import AlignmentResult, PhotoAligner
from ..datasets.hardware import Device, count_usable_cores
from ..datasets.publishing import publish
from ..datasets.publishing.carry_over import CarryOverCollector
from ..datasets.publishing.decisions import check_shards_pulled, load_committed_decisions
from ..datasets.publishing.provenance import create_provenance
from ..datasets.publishing.statistics import compute_dataset_metrics, format_build_summary, write_dataset_metrics
from ..datasets.publishing.validation import iter_max_loss_messages, validate_dataset
from ..datasets.shards.writer import assign_shards
from ..datasets.sources.extra_columns import convert_extra_values
from ..datasets.sources.input_record import FaceInput, SourceListing
from ..schemas.errors import AgelineError
from ..schemas.params import Params
from ..schemas.reasons import Reason, Rejected
from ..schemas.workspace import Workspace
from .executor import run_step
from .tasks import ClipCollectionResult, align_photos, collect_clips, sample_annotated_videos, write_changed_shards
from .worker_pool import open_local_pool

log = logging.getLogger(__name__)

MAX_CUDA_WORKERS = 8
MAX_LOGGED_SPLIT_CHANGES = 20
PREFECT_DRAIN_TIMEOUT_S = 30


@dataclass(frozen=True)
class BuildContext:
    """The inputs of one run of the build flow."""

    workspace: Workspace
    params: Params
    source_listings: dict[str, SourceListing]
    carried_sources: list[str]
    """The sources whose raw files are absent, and whose published samples are carried over."""
    aligner: PhotoAligner
    worker_count: int
    retry_failed_downloads: bool
    pending_counts: dict[str, int] = field(default_factory=dict)
    """The flow's output: each source's number of inputs with a retryable failure."""


# Not a parameter of the flow: Prefect would send every input and label to its server, and again with each task.
_build_context: ContextVar[BuildContext] = ContextVar("build_context")


@contextmanager
def open_task_runner(workspace: Workspace, worker_count: int | None, device: Device) -> Iterator[tuple[Any, int]]:
    """Yield a Prefect task runner and its worker count, which depends on the cores if `worker_count` is None.

    Tasks run on the Ray cluster at `AGELINE_RAY` if that variable is set, and otherwise in a local process pool.
    """
    ray_address = os.environ.get("AGELINE_RAY")
    if ray_address:
        try:
            from .ray_runner import open_ray_runner
        except ModuleNotFoundError as error:
            raise AgelineError("AGELINE_RAY needs Ray. Install Ageline with its extra: ageline[ray].") from error
        gpu_fraction = 1 / MAX_CUDA_WORKERS if device == "cuda" else 0.0
        with open_ray_runner(ray_address, workspace, gpu_fraction) as (task_runner, core_count):
            yield task_runner, worker_count or core_count
        return
    if not worker_count:
        worker_count = min(count_usable_cores(), MAX_CUDA_WORKERS) if device == "cuda" else count_usable_cores()
    with open_local_pool(worker_count):
        # With two tasks per worker, no worker is idle while Prefect records a task's state.
        yield ThreadPoolTaskRunner(max_workers=2 * worker_count), worker_count


def run_build_flow(context: BuildContext, task_runner: Any) -> None:
    """Run `build_dataset` for `context`, with its tasks on `task_runner`."""
    _build_context.set(context)
    try:
        build_dataset.with_options(task_runner=task_runner)(list(context.source_listings))
    finally:  # Otherwise Prefect's background workers keep calling the stopped server for a minute.
        APILogWorker.drain_all(timeout=PREFECT_DRAIN_TIMEOUT_S)
        EventsWorker.drain_all(timeout=PREFECT_DRAIN_TIMEOUT_S)


@flow(name="ageline-build", persist_result=False)
def build_dataset(sources: list[str]) -> None:
    # The body is one call, because Prefect pickles it, and every object that it refers to, for each task.
    _run_build_steps(sources)


def _run_build_steps(source_names: list[str]) -> None:
    context = _build_context.get()
    workspace = context.workspace
    params = context.params
    listings = {name: context.source_listings[name] for name in source_names}
    selection, input_counts = _select_build_samples(context, listings)
    for reject in selection.rejects:
        if reject.retryable and reject.reason == Reason.UNREADABLE:
            log.info("%s: %r is rejected: %s. Each build retries it.", reject.source, reject.origin, reject.detail)
    convert_extra_values(selection.records)
    records_by_shard = assign_shards(selection.records, params.shards)
    manifest = publish.create_manifest_table(selection.records)
    try:
        violations = list(iter_max_loss_messages(input_counts, selection.rejects, params.sources, workspace))
        if violations:
            raise AgelineError("\n".join(violations))
        if selection.records or not any(reject.reason == Reason.FORGOTTEN for reject in selection.rejects):
            run_step("validate", partial(validate_dataset, manifest, selection, input_counts, params.split.folds))
    except AgelineError as error:
        publish.write_rejects(workspace.failed_rejects_path, selection.rejects)
        raise AgelineError(
            f"{error}\nEvery reject is in {workspace.failed_rejects_path.relative_to(workspace.root)}."
        ) from None

    shards = write_changed_shards(records_by_shard, selection.files, workspace.dataset_directory, context.worker_count)
    _log_split_changes(workspace, selection)
    provenance = create_provenance(workspace, params, selection)
    run_step(
        "publish",
        partial(
            publish.publish_dataset,
            workspace.dataset_directory,
            params.crop,
            shards,
            manifest,
            selection.rejects,
            provenance,
        ),
    )
    shutil.rmtree(workspace.failed_rejects_path.parent, ignore_errors=True)
    metrics = compute_dataset_metrics(selection, input_counts, list(params.sources))
    write_dataset_metrics(workspace, params, selection, metrics, provenance)
    summary_lines = format_build_summary(metrics)
    create_markdown_artifact(
        "\n".join(f"- `{line}`" for line in summary_lines), key="ageline-build", description="Inputs kept and rejected"
    )
    log.info("\n".join(summary_lines))


def _select_build_samples(
    context: BuildContext, listings: dict[str, SourceListing]
) -> tuple[SampleSelection, dict[str, int]]:
    """Download, align and clean the inputs. Return the selection, and each source's number of inputs."""
    workspace = context.workspace
    params = context.params
    committed_decisions = load_committed_decisions(workspace, params)
    carry_over = CarryOverCollector(workspace, params, context.aligner.device)
    sources_without_videos = [name for name, listing in listings.items() if listing.lacks_all_videos]
    carried_sources = context.carried_sources + [
        name for name in sources_without_videos if publish.is_source_published(workspace.dataset_directory, name)
    ]
    for name in carried_sources:
        carry_over.add_source(name)
    input_counts = carry_over.count_inputs()
    listings = {name: listing for name, listing in listings.items() if name not in carried_sources}

    for name, listing in listings.items():
        if listing.url_photos:
            source = params.sources[name]
            download_job = partial(
                download_url_photos, name, source, listing, params.download, workspace, context.retry_failed_downloads
            )
            run_step("download", download_job)
    outcomes, clip_result = _align_faces(context, listings)
    rejects = [*clip_result.rejects, *(reject for listing in listings.values() for reject in listing.rejects)]
    rejects += [face_input.create_reject(outcome) for face_input, outcome in outcomes if isinstance(outcome, Rejected)]
    other_faces = [
        (replace(face_input, key=f"{face_input.key}-{face_number}"), face)
        for face_input, outcome in outcomes
        if not isinstance(outcome, Rejected)
        for face_number, face in enumerate(outcome.other_faces, 2)
    ]
    outcomes += other_faces
    for name, listing in listings.items():
        input_counts[name] = (
            listing.input_count
            + sum(face_input.source == name for face_input, _ in other_faces)
            + clip_result.extra_clip_counts[name]
            + carry_over.add_unavailable_samples(name, listing, rejects)
        )
    faces = [(face_input, outcome) for face_input, outcome in outcomes if not isinstance(outcome, Rejected)]
    carry_over.keep_age_conflicts(faces)
    faces = [(face_input, face) for face_input, face in faces if face_input.key not in carry_over.replaced_keys]
    faces += carry_over.faces

    if faces:
        selection = run_step("clean", partial(select_samples, faces, params, committed_decisions))
    else:
        selection = SampleSelection()
    selection.rejects += carry_over.rejects
    selection.rejects += [reject for reject in rejects if reject.key not in carry_over.replaced_keys]

    for sample, files in carry_over.annotated:
        selection.annotated.append(sample)
        selection.files[sample.key] = {**files}
    annotated_inputs = [record for listing in listings.values() for record in listing.annotated_videos]
    video_files = [record.blob for record in annotated_inputs if record.blob]
    sampled_frames = sample_annotated_videos(video_files, workspace.cache_directory, context.worker_count)
    add_annotated_samples(selection, annotated_inputs, sampled_frames, params.split, committed_decisions)

    retryable_keys = {reject.key: reject.source for reject in (*rejects, *selection.rejects) if reject.retryable}
    context.pending_counts.update(sorted(Counter((retryable_keys | clip_result.retryable_keys).values()).items()))
    for name, listing in listings.items():
        if carry_over.select_unavailable(name, listing, rejects):
            check_shards_pulled(workspace, name, selection.records)
        if listing.videos:
            coverage_lines = iter_clip_coverage_messages(
                name, listing, selection.samples, selection.rejects, clip_result.row_origin_by_clip_origin
            )
            log.info("\n".join(coverage_lines))
    return selection, input_counts


def _align_faces(
    context: BuildContext, listings: dict[str, SourceListing]
) -> tuple[list[tuple[FaceInput, AlignmentResult]], ClipCollectionResult]:
    """Return the outcome of each photo and each clip, and the full result of clip extraction."""
    if not any(listing.has_faces for listing in listings.values()):
        return [], ClipCollectionResult()
    params = context.params
    crop_cache = context.aligner.open_cache()
    photos = [photo for listing in listings.values() for photo in listing.photos]
    video_rows = [row for listing in listings.values() for row in listing.videos]
    resolver = ClipResolver(params, context.workspace, {row.source for row in video_rows})
    extractor = ClipExtractor(context.aligner, params.clips, params.clean)
    clip_result = collect_clips(video_rows, resolver, extractor, crop_cache, context.worker_count)
    photo_outcomes = align_photos(
        [(photo.blob, photo.hint) for photo in photos if photo.blob], context.aligner, crop_cache, context.worker_count
    )
    return [*zip(photos, photo_outcomes, strict=True), *clip_result.clips], clip_result


def _log_split_changes(workspace: Workspace, selection: SampleSelection) -> None:
    """Log the first samples whose split differs from the published data set, and write all of them to a file."""
    change_lines = publish.list_split_change_messages(workspace.dataset_directory, selection.records)
    if not change_lines:
        return
    changes_path = workspace.cache_directory / "moved.txt"
    changes_path.write_text("\n".join(change_lines) + "\n", encoding="utf-8")
    detail = "\n  ".join(change_lines[:MAX_LOGGED_SPLIT_CHANGES])
    if len(change_lines) > MAX_LOGGED_SPLIT_CHANGES:
        detail += f"\n  The full list is in {changes_path}."
    log.info("%d samples moved between splits:\n  %s", len(change_lines), detail)
